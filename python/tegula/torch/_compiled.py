"""A translated program as the library's model, and calling it on tensors."""

import ctypes
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import tegula
from tegula.arrays import Array
from tegula.errors import InvalidError
from tegula.executor import Executor, OutputMode
from tegula.ranks import DeferredOutput
from tegula.torch._arguments import Arguments
from tegula.torch._deferred import DeferredTensor
from tegula.torch._host import Weight
from tegula.torch._labeller import Labeller
from tegula.torch._latency import Timing
from tegula.torch._nests import Assembly, Walk
from tegula.torch._program import Program
from tegula.torch._stepwise import Step, StepwiseCall
from tegula.torch._tensors import numpy_type, to_tensor
from tegula.torch._watch import Watch
from tegula.torch.options import Options
from tegula.torch.options import OutputMode as PopOutputMode

_PARALLEL_COPY = 32768  # elements, ATen's grain size
_OUTPUT_MODES: dict[PopOutputMode, OutputMode] = {
    PopOutputMode.Default: "default",
    PopOutputMode.All: "all",
    PopOutputMode.Final: "final",
    PopOutputMode.Sum: "sum",
    PopOutputMode.EveryN: "every",
}


def matmul_precision() -> Any:
    """PyTorch's own setting. It refuses to say once a backend has been given one of its own."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return {"tf32": "high", "bf16": "medium"}.get(torch.backends.mkldnn.matmul.fp32_precision, "highest")


def layout_of(options: Options) -> dict[str, Any]:
    """As fields of `tegula.Options`."""
    locations = options.TensorLocations._layout()
    if options.execution_strategy.is_phased:
        locations["offload"] = "optimizer,weights,activations"
    return locations | options.compiler


def _settings(program: Program, options: Options) -> tegula.Options:
    """All but the optimiser's."""
    layout = program.layout
    settings = tegula.Options(
        mode="training" if program.heads else "inference",
        heads=program.heads,
        machine=options.machine,
        matmul_precision=matmul_precision(),
        micro_batch=program.batch.rows or tegula.WHOLE_ARRAYS,
        accumulate=program.batch.accumulate,
        replicas=options.replication_factor,
        seed=(options.random_seed or 0) % 2**64,
        return_outputs=True,
        gradients=list(options.anchored_gradients.values()) if program.heads else [],
        devices=layout.devices,
        chunks=layout.chunks,
        schedule=layout.schedule,
        split=layout.split,
        recompute=program.recomputes,
    )
    return dataclasses.replace(settings, **layout_of(options))


def _copier(view: Tensor, dtype: torch.dtype) -> Callable[[], Tensor]:
    """PyTorch's own copy of a large tensor would wake its threads, which then spin on the workers' cores."""
    if view.numel() < _PARALLEL_COPY and view.dtype is dtype:
        return view.clone

    def copy() -> Tensor:
        result = torch.empty_like(view)
        ctypes.memmove(result.data_ptr(), view.data_ptr(), view.nbytes)
        if dtype.is_complex:  # the scalars of several micro-batches come end to end
            result = torch.view_as_complex(
                result.view(-1, 2) if result.shape[1:] == () and len(result) > 2 else result
            )
        return result.to(dtype)

    return copy


def _made_up(likes: Sequence[Tensor], kind: str, seed: int) -> list[Tensor]:
    tensors, generator = [torch.zeros_like(x) for x in likes], torch.Generator().manual_seed(seed)
    for x in tensors:
        if x.is_floating_point() and kind != "zeros":
            x.normal_(generator=generator) if kind == "normal" else x.uniform_(generator=generator)
    return tensors


class Compiled:
    def __init__(
        self,
        name: str,
        program: Program,
        arguments: Arguments,
        options: Options,
        weights: Mapping[str, Weight],
        trained: frozenset[str],
        watch: Watch,
    ) -> None:
        """It holds for as long as `watch` does."""
        self.watch = watch
        self.is_decided_alike: Callable[[Sequence[Tensor]], bool] | None = None  # see `_decisions`
        self.program, self.arguments, self._options = program, arguments, options
        graph = program.graph
        self.settings = _settings(program, options)
        if missing := set(self.settings.gradients) - graph.needed_by(program.network_outputs):
            raise InvalidError(f"no parameter or input that the model uses is called {sorted(missing)}")
        self.model = graph.to_model(name, program.network_outputs, weights, trained, program.layout.layers)
        self.variables = {name: weights[name].variable for name in self.model}
        self.trained = trained.intersection(self.model)
        self.reached = self.trained & program.reached
        self.changing = self.trained | graph.statistics.intersection(self.model) | program.counters.keys()
        self.differentiated = [  # the places and names of the arguments that a gradient reaches
            (at, f"the argument {name}")
            for at, name in zip(arguments.order, graph.inputs, strict=False)
            if name in program.differentiated
        ]
        self._pack = program.results.packer()
        given = self._input_signature()[: len(arguments.order)]
        self._make_labeller = functools.partial(Labeller, name, program, weights, self.settings, given)
        self._labeller: Labeller | None = None
        self.is_prepared = False
        self._synthetic: list[Tensor] | None = None
        self._layout: object = None
        self._deferred: Mapping[str, DeferredOutput] = {}  # of the last run, until they are returned
        self._copies: list[Callable[[], Tensor]] = []

    def holds_for(self, tensors: Sequence[Tensor]) -> bool:
        """For a call's, which have the shapes that it was compiled for."""
        return self.watch.holds() and (self.is_decided_alike is None or self.is_decided_alike(tensors))

    @property
    def _pieces(self) -> int:
        return self.program.batch.pieces

    def _signature(
        self, name: str, dtype: torch.dtype, shape: Sequence[int]
    ) -> tuple[str, Any, Sequence[int]]:
        return name, numpy_type(dtype), (shape[0] * self._pieces, *shape[1:]) if self._pieces > 1 else shape

    def _input_signature(self) -> list[tuple[str, Any, Sequence[int]]]:
        return [self._signature(name, *declared) for name, declared in self.program.graph.inputs.items()]

    def prepare(self, executor: Executor, is_trainers: bool) -> None:
        """The call's arrays are the inputs, and then the labels, each from an input or the labeller."""
        graph, options = self.program.graph, self._options
        signature = self._input_signature()
        if self.program.known_ahead:
            self._labeller = self._make_labeller()
        self._sources: list[Any] = [*self.arguments.order, *(made.name for made in self.program.step_inputs)]
        places = dict(zip(graph.inputs, self._sources, strict=True))
        for labels in self.program.labels:
            dtype = graph.inputs[labels.input][0] if labels.input else torch.int64
            signature.append(self._signature(labels.name, dtype, labels.shape))
            self._sources.append(places[labels.input] if labels.input else labels.name)
        iterations, mode = self.program.batch.iterations, _OUTPUT_MODES[options.output_mode]
        period = options.output_return_period
        if is_trainers and mode == "default":  # also where it does not train
            mode = "final"
        if iterations < options.device_iterations:  # a short batch
            period = math.gcd(period, iterations)
        own_rows = self.program.batch.parts > 1
        cut = {index for index, _axis, _name in self.program.lengths}
        outputs = enumerate(self.program.outputs)
        deferred = [name for index, (name, dtype) in outputs if index not in cut and not dtype.is_complex]
        self._call = executor.prepare(signature, iterations, mode, period, own_rows, deferred)
        self._call.is_long |= self.program.graph.has_loops
        self.is_prepared = True
        of_weights = [f"{name}.grad" for name in self.settings.gradients if name in self.model]
        self._stepwise = StepwiseCall(
            executor, signature, iterations, mode, period, of_weights, own_rows, deferred
        )
        self._outputs: Callable[[], Mapping[str, Array]] = self._call.outputs

    def check_layouts(self, tensors: Sequence[Tensor]) -> None:
        """The capture took every argument as contiguous."""
        if (place := self.program.graph.reads_strides) and not all(x.is_contiguous() for x in tensors):
            raise InvalidError(
                f"{place.operator} at {place.source} depends on how the arguments lie in memory; make them "
                "contiguous"
            )

    def run(self, dense: Sequence[Tensor], step: Step | None = None) -> None:
        """`step` is the host's part in each step."""
        if kind := self._options.synthetic_data:
            dense = self._synthetic = self._synthetic or _made_up(dense, kind, self.settings.seed or 0)
        try:
            self._run(dense, step)
        except InvalidError as error:  # the library checks arrays before the step, and knows only their names
            named = re.match(r"array '(.+?)' of the call", str(error))
            if places := named and self.program.graph.places_indexing_by(named[1]):
                lines = dict.fromkeys(f"{place.operator} at {place.source}" for place in places)
                error.args = (f"{', '.join(lines)}: {error}",)
            raise

    def _run(self, dense: Sequence[Tensor], step: Step | None) -> None:
        if self._labeller:
            made = self._labeller.run([dense[at].data_ptr() for at in self.arguments.order])
            addresses = [made[at] if isinstance(at, str) else dense[at].data_ptr() for at in self._sources]
        else:
            addresses = [dense[at].data_ptr() for at in self._sources]
        if step is None:
            self._call.run(addresses)
            self._outputs, self._deferred = self._call.outputs, self._call.deferred()
        else:
            self._stepwise.run(addresses, step)
            self._outputs, self._deferred = self._stepwise.outputs, self._stepwise.deferred
            self._stepwise.deferred = {}

    def _with_deferred(self) -> list[Tensor]:
        deferred, self._deferred = self._deferred, {}
        return [
            DeferredTensor(deferred[name], dtype) if name in deferred else copy()
            for (name, dtype), copy in zip(self.program.outputs, self._copies, strict=True)
        ]

    def results(self, tensors: Sequence[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        """What forward returned in the last run. Inputs that it changed in place change too."""
        outputs = self._outputs()
        if outputs is not self._layout:
            self._layout = outputs
            self._copies = [_copier(to_tensor(outputs[name]), dtype) for name, dtype in self.program.outputs]
        results = self._with_deferred() if self._deferred else [copy() for copy in self._copies]
        for index, axis, name in self.program.lengths:
            lengths = outputs[name].ravel().tolist()
            pieces = zip(results[index].tensor_split(len(lengths)), lengths, strict=True)
            results[index] = torch.cat([piece.narrow(axis, 0, length) for piece, length in pieces])
        for index, name in self.program.overwritten.items():
            given = tensors[self.arguments.order[index]]
            if outputs[name].shape == given.shape:
                given.detach().copy_(to_tensor(outputs[name]))
        if not self.program.results.needs_arguments:
            return self._pack(results)
        if self._pieces > 1:  # each has its own copy of the arguments, so the call's stay as they are
            walk = Walk()
            args, kwargs = Assembly(walk.tensors).value(walk.nest((args, kwargs)))
        return self.program.results.pack(results, self.arguments.containers(args, kwargs))

    def timing(self, moments: tuple[float, float, float, float], is_trainers: bool) -> Timing:
        options, pieces = self._options, self._pieces
        replicas = options.replication_factor // self.program.batch.parts
        returned = {
            PopOutputMode.All: pieces,
            PopOutputMode.Default: replicas if is_trainers else pieces,
            PopOutputMode.EveryN: pieces // options.output_return_period,
        }.get(options.output_mode, replicas)
        return Timing(moments, (len(self.arguments.order), pieces), (len(self.program.outputs), returned))

    def output(self, name: str) -> Tensor:
        return to_tensor(self._outputs()[name].copy())
