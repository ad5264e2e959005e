"""A capture, translated for one micro-batch's shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, dtype

from tegula.errors import UnsupportedError
from tegula.options import Head
from tegula.torch import _buffers
from tegula.torch._anchors import add_anchors
from tegula.torch._arguments import Arguments, Results
from tegula.torch._batches import Batch
from tegula.torch._builder import Builder, Operand, Value
from tegula.torch._capture import UNNAMED, Capture
from tegula.torch._control.unused import mark_uses
from tegula.torch._graph import Graph
from tegula.torch._host import Weight
from tegula.torch._loss import Heads, Labels, find_losses
from tegula.torch._means import Shares, StepInput, find_means
from tegula.torch._operators.complex import as_reals
from tegula.torch._origins import lost_gradient
from tegula.torch._overwrites import refuse_late_writes
from tegula.torch._symbols import Shape, Sizes
from tegula.torch._tracer import RESULT
from tegula.torch._translate import Translation
from tegula.torch.blocks import Layout, lay_out
from tegula.torch.options import Options, OutputMode, ReductionType


@dataclass
class Program:
    """All that is needed to compile and call a model, but for its weights."""

    batch: Batch
    results: Results
    graph: Graph
    outputs: list[tuple[str, dtype]] = field(default_factory=list)
    overwritten: dict[int, str] = field(default_factory=dict)  # inputs that forward changes in place
    counters: dict[str, int] = field(default_factory=dict)  # buffers that each forward adds to
    assertions: list[str] = field(default_factory=list)  # outputs that nobody reads
    names: list[str] = field(default_factory=list)  # of the values that can be anchored
    anchors: dict[str, tuple[str, dtype]] = field(default_factory=dict)  # the outputs for those that are
    lengths: list[tuple[int, int, str]] = field(default_factory=list)  # by output and axis, of selections
    heads: list[Head] = field(default_factory=list)
    labels: list[Labels] = field(default_factory=list)
    step_inputs: list[StepInput] = field(default_factory=list)  # the last of the graph's inputs
    layout: Layout = field(default_factory=Layout)
    recomputes: bool = False
    differentiated: set[str] = field(default_factory=set)  # the inputs that a gradient reaches
    reached: set[str] = field(default_factory=set)  # the weights that one does

    @property
    def known_ahead(self) -> list[str]:
        """What the labeller computes."""
        computed = [labels.name for labels in self.labels if labels.input is None]
        return [*computed, *(made.source for made in self.step_inputs)]

    @property
    def network_outputs(self) -> list[str]:
        returned = [name for name, _dtype in self.outputs if name != "loss"]
        heads = [str(head.output) for head in self.heads]
        anchors = [name for name, _dtype in self.anchors.values()]
        lengths = [name for _output, _axis, name in self.lengths]
        return [*returned, *lengths, *self.overwritten.values(), *self.assertions, *anchors, *heads]


def _add_input(builder: Builder, name: str, kind: dtype, shape: Shape, rows: int | None) -> Value:
    """The library wants the same rows in every input, so one with more has them in groups."""
    declared = shape if rows is None or shape[0] == rows else (rows, shape[0] // rows, *shape[1:])
    builder.graph.inputs[name] = kind, declared
    return Value(builder.reshape(Value(name, declared, kind), shape), shape, kind)


class Purpose(NamedTuple):
    trains: bool
    advances: bool  # the buffers that forward changes
    trained: frozenset[str]
    optimized: frozenset[int]  # the ids of the optimiser's parameters
    is_traced: bool  # the optimiser


def _add_constant(builder: Builder, name: str, tensor: Tensor, purpose: Purpose) -> Operand:
    called = "a tensor that the model lacks" if name.startswith(UNNAMED) else f"'{name}'"
    if not (cause := lost_gradient(called, tensor, purpose.optimized)):
        return tensor.detach()
    value = builder.op("Identity", tensor.detach())
    builder.unknown[value] = cause
    return Value(value, tuple(tensor.shape), tensor.dtype)


def _sources(
    program: Program,
    builder: Builder,
    capture: Capture,
    weights: Mapping[str, Weight],
    inputs: list[Value],
    purpose: Purpose,
) -> list[tuple[str, Operand]]:
    """What each placeholder stands for, with its name unless it is an input."""
    remaining = iter(inputs)
    sources: list[tuple[str, Operand]] = []
    placeholders = capture.graph.find_nodes(op="placeholder")
    for (name, constant), placeholder in zip(capture.sources, placeholders, strict=True):
        if not name:
            sources.append((name, next(remaining)))
        elif constant is not None:
            sources.append((name, _add_constant(builder, name, constant, purpose)))
        elif (fake := placeholder.meta[RESULT]).dtype.is_floating_point:
            tensor = weights[name].tensor
            if not tensor.is_leaf and (cause := lost_gradient(f"'{name}'", tensor, purpose.optimized)):
                builder.unknown[name] = cause
            builder.graph.weights[name] = fake.dtype
            sources.append((name, Value(name, tuple(fake.shape), fake.dtype)))
        elif fake.dtype.is_complex and purpose.trains and weights[name].tensor.requires_grad:
            raise UnsupportedError(
                f"'{name}' is complex, and only reals are trained; keep it with a last axis of two, and use "
                "torch.view_as_complex in forward"
            )
        elif (integers := weights[name].integers) is None:
            sources.append((name, _buffers.read_integers(builder, name, fake)))
        else:
            sources.append((name, integers))
            if name.endswith("num_batches_tracked"):
                program.counters[name] = _buffers.counted_by(name, placeholder)
    return sources


def _find_changes(
    program: Program,
    builder: Builder,
    weights: Mapping[str, Weight],
    sources: list[tuple[str, Operand]],
    after: list[Any],
    aliased: set[str],
) -> dict[str, Operand]:
    """Gives the new values of the model's own tensors."""
    index, changes = -1, {}
    for (name, old), new in zip(sources, after, strict=True):
        index += not name
        if new is old or name in program.counters:
            continue
        if not name:
            program.overwritten[index] = builder.node("Identity", [new], [f"overwritten:{index}"])[0]
        elif new.dtype.is_complex and name in weights:
            raise UnsupportedError(f"forward changes '{name}', which is complex; keep its two parts as reals")
        elif name in weights:
            changes[name] = new
        elif not name.startswith(UNNAMED):
            raise UnsupportedError(
                f"forward changes '{name}' in place; make it a buffer, with register_buffer"
            )
    if shared := builder.replaced.keys() - (weights.keys() - aliased):
        raise UnsupportedError(
            f"forward replaces {sorted(shared)}, which has another name too; change it in place"
        )
    return changes | builder.replaced


def _add_heads(
    program: Program, builder: Builder, outputs: list[Operand], options: Options, purpose: Purpose
) -> list[Operand | str | None]:
    """Gives what to return for each output, with None for the library's own "loss"."""
    graph, batch = builder.graph, program.batch
    wanted = purpose.trained.union(options.anchored_gradients.values())
    losses, means = find_losses(builder, program.results, outputs, wanted), find_means(builder)
    mark_uses(builder, losses, purpose.trained, purpose.is_traced)
    adds_up = options.Training.accumulation_and_replication_reduction_type == ReductionType.Sum
    weight = batch.micro_batches if adds_up else 1
    is_averaged = batch.micro_batches > weight
    shares = Shares(builder, means if is_averaged else {}, batch.rows or 1, wanted | graph.statistics)
    heads = Heads(builder, shares, batch.rows)
    for loss in losses:
        shares.require(loss.name)
        if loss.ndim or weight > 1:
            heads.add_sum(loss, weight)
        else:
            heads.add_terms(loss.name, weight)
    program.heads, program.labels, program.step_inputs = heads.heads, heads.labels, shares.inputs
    # Shares mean something only together, so a last micro-batch that is returned alone has its own means.
    is_last_alone = batch.accumulate > 1 and options.output_mode in (OutputMode.Default, OutputMode.Final)
    is_same = len(losses) == 1 and losses[0].ndim == 0 and weight == 1
    is_same &= not (is_last_alone and heads.reads_shares)

    def returned(x: Value) -> str | None:
        if is_same and graph.origin(x.name, "Identity", "tegula.Detach") == graph.origin(
            losses[0].name, "Identity"
        ):
            return None
        return x.name if is_last_alone else shares.of(x.name)

    return [returned(x) if isinstance(x, Value) else x for x in outputs]


def _add_lengths(program: Program, builder: Builder, options: Options) -> None:
    """The host cuts an output that is a selection to its size."""
    has_pieces = program.batch.iterations * program.batch.micro_batches > 1
    for index, lengths in builder.lengths.items():
        if has_pieces and (lengths.keys() != {0} or options.output_mode == OutputMode.Sum):
            raise UnsupportedError(
                "forward returns a tensor whose size depends on values, so its micro-batches cannot be "
                "joined; pad it, as total_length does, or do not return it"
            )
        for axis, length in lengths.items():
            [name] = builder.node("Identity", [length], [f"length:{index}:{axis}"])
            program.lengths.append((index, axis, name))


def _drop_unread_step_inputs(program: Program) -> None:
    needed = program.graph.needed_by(program.network_outputs)
    for unread in [made for made in program.step_inputs if made.name not in needed]:
        program.step_inputs.remove(unread)
        del program.graph.inputs[unread.name]


def _busy_blocks(graph: Graph, outputs: list[str]) -> set[int]:
    idle = ("Identity", "Reshape", "Transpose", "Cast", "tegula.Detach")
    return {node.place.block for node in graph.live_nodes(outputs) if node.op_type not in idle}


def translate(
    weights: Mapping[str, Weight],
    arguments: Arguments,
    batch: Batch,
    options: Options,
    purpose: Purpose,
    capture: Capture,
    sizes: Sizes,
) -> Program:
    builder = Builder(sizes)
    inputs = [
        _add_input(builder, f"{name} (argument)" if name in weights else name, kind, shape, batch.rows)
        for name, kind, shape in zip(arguments.names, arguments.dtypes, batch.shapes, strict=True)
    ]
    program = Program(batch, capture.results, builder.graph)
    first_read = len(builder.graph.nodes)
    sources = _sources(program, builder, capture, weights, inputs, purpose)
    reads = builder.graph.nodes[first_read:]
    builder.named.update(zip(builder.graph.inputs, inputs, strict=True))
    builder.named.update((name, x) for name, x in sources if name in weights and isinstance(x, Value))
    builder.has_traps = options.Precision.floating_point_exceptions
    outputs, after = Translation(builder, capture.graph).run([source for _name, source in sources])
    builder.place = replace(builder.place, block=len(builder.blocks))
    if capture.seeds and any(node.is_random for node in builder.graph.nodes):
        raise UnsupportedError(
            f"forward sets PyTorch's generator at {capture.seeds[0]}, which would not repeat the "
            "devices' numbers; draw them once and use them again, or seed with Options.randomSeed"
        )
    program.recomputes, program.assertions = builder.recomputes, builder.assertions
    changes = _find_changes(program, builder, weights, sources, after, capture.aliased)
    for name in capture.deciding & changes.keys():
        raise UnsupportedError(
            f"a branch or a Python number depends on '{name}', which forward changes; use torch.where, or if "
            "it changes only once, call the model in PyTorch first"
        )
    if changes and purpose.trains:
        names = (name for name, _source in sources)
        placeholders = dict(zip(names, capture.graph.find_nodes(op="placeholder"), strict=True))
        changed = {name: placeholders[name] for name in changes}
        refuse_late_writes(capture.graph, changed, [placeholders[name] for name in purpose.trained])
    for name, value in builder.cached.items():
        if builder.graph.needed_by([value.name]) & (purpose.trained | changes.keys()):
            raise UnsupportedError(
                f"forward makes the buffer '{name}' of values that change; make it in __init__ as it will be"
            )
    if compiled_in := [name for name in changes if weights[name].integers is not None]:
        for name in compiled_in:
            weights[name].make_variable()
        return translate(weights, arguments, batch, options, purpose, capture, sizes)
    program.counters = {name: count for name, count in program.counters.items() if count and purpose.advances}
    if purpose.advances:
        _buffers.assign(builder, changes, purpose.trained, options.broadcast_buffers)
    else:
        builder.graph.statistics.clear()
    if options.replication_factor > 1 and not options.broadcast_buffers and purpose.advances:
        _buffers.notice_read_back(builder, changes, outputs)
    program.names = list(builder.named)
    program.anchors = add_anchors(builder, options, batch, purpose.trained, purpose.trains)
    builder.graph.delay(reads)
    returned = _add_heads(program, builder, outputs, options, purpose) if purpose.trains else outputs
    on_path = builder.graph.reached_by_gradient(*(str(head.output) for head in program.heads))
    program.differentiated = on_path & builder.graph.inputs.keys()
    program.reached = on_path & purpose.trained
    for name in on_path & builder.unknown.keys():
        raise UnsupportedError(builder.unknown[name])
    for index, (output, value) in enumerate(zip(outputs, returned, strict=True)):
        value = as_reals(value) if isinstance(value, Tensor) else value
        name = "loss" if value is None else builder.node("Identity", [value], [f"output:{index}"])[0]
        program.outputs.append((name, output.dtype))
    _add_lengths(program, builder, options)
    _drop_unread_step_inputs(program)
    busy = _busy_blocks(builder.graph, [*program.network_outputs, *builder.graph.effects])
    program.layout = lay_out(builder.blocks, busy, options.execution_strategy)
    return program
