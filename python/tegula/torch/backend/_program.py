"""A capture, translated: the library's model, and what its arrays and weights are to PyTorch."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from tegula.errors import UnsupportedError
from tegula.state import InPlaceVariable, InPlaceVariables
from tegula.torch import _buffers
from tegula.torch._builder import Builder, Operand, Value
from tegula.torch._symbols import Sizes
from tegula.torch._tensors import device_type, leaves_of
from tegula.torch._tracer import PLACE, RESULT, overwritten_by
from tegula.torch._translate import Translation
from tegula.torch.backend._capture import Capture, Results, label_of
from tegula.torch.backend._dependence import Dependence
from tegula.torch.backend._memory import Layout, guard_of
from tegula.torch.backend._nodes import Lacking
from tegula.torch.backend._views import View, lineage, replayed, view_of

# Each takes its running statistics as the fourth and fifth arguments, and then whether it trains, if it asks.
_TRACKING_NORMS = [
    getattr(torch.ops.aten, name).default
    for name in (
        "batch_norm",
        "instance_norm",
        "native_batch_norm",
        "_native_batch_norm_legit",
        "_batch_norm_with_update",
    )
]


def blamed(calls: Sequence[fx.Node], error: Exception) -> Lacking:
    """The calls that an error's message names."""
    by_label = {label_of(node): node for node in calls}
    lines = str(error).splitlines()
    causes = {by_label[x]: line for line in lines for x in re.findall(r"<\w+>", line) if x in by_label}
    return Lacking(causes or dict.fromkeys(calls if len(calls) == 1 else (), repr(error)))


@dataclass
class Input:
    """One of the tensors among the arguments. A weight is read where it lies, and any other is copied in."""

    name: str
    index: int  # among the tensors
    layout: Layout
    requires_grad: bool
    variable: Any = None  # of a weight


class Output(NamedTuple):
    name: str
    layout: Layout  # as the program writes it
    dtype: torch.dtype
    requires_grad: bool
    leaf: int | None  # a result that is this tensor or a view of it
    is_viewed: bool
    overwrites: int | None  # or else the tensor that takes its values


class _Leaf(NamedTuple):
    """How a result is made: by views of an output, or of one of the tensors."""

    is_output: bool
    source: int
    views: list[View]


def _advanced_statistics(graph: fx.Graph) -> set[fx.Node]:
    """Those that batch norms change in place, although their schema does not say so."""
    norms = [node for op in _TRACKING_NORMS for node in graph.find_nodes(op="call_function", target=op)]
    users = {norm for norm in norms if norm.args[5] is not False and norm.args[3] is not None}
    for norm in users:
        if not all(users.issuperset(x.users) for x in norm.args[3:5]):
            raise UnsupportedError(f"at {norm.meta[PLACE][0]}: its running statistics have another use")
    return {x for norm in users for x in norm.args[3:5]}


def _written_bases(graph: fx.Graph) -> set[fx.Node]:
    written = (x for node in graph.nodes for x in leaves_of(overwritten_by(node)) if isinstance(x, fx.Node))
    return {lineage(x)[0] for x in written}


class Program:
    def __init__(self, capture: Capture, results: Results, arguments: Sequence[Any]) -> None:
        self.places = [at for at, x in enumerate(arguments) if isinstance(x, Tensor)]
        self.other_places = [at for at, x in enumerate(arguments) if not isinstance(x, Tensor)]
        self.inference_tensors = [
            at for at, x in enumerate(self.tensors_among(arguments)) if x.is_inference()
        ]
        self._structure = results.structure
        self._is_flat = results.structure == pytree.tree_structure([0] * len(results.leaves))
        self._builder = builder = Builder(Sizes({}))
        builder.has_whole_batch = True
        graph = capture.tracer.graph
        placeholders = graph.find_nodes(op="placeholder")[: len(self.places)]
        statistics, written = _advanced_statistics(graph), _written_bases(graph)
        self.statistics = [at for at, node in enumerate(placeholders) if node in statistics]
        self.inputs: list[Input] = []
        sources = [
            self._add_input(arguments[at], node in statistics, node in written)
            for at, node in zip(self.places, placeholders, strict=True)
        ]
        computed = self._find_leaves(graph, placeholders, results.leaves)
        graph.output_node().args = ([node for node, *_rest in computed],)
        with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            constants = [x.detach() for x in capture.tracer.constants]
            values, after = Translation(builder, graph).run([*sources, *constants])
        _buffers.assign(builder, {}, (), averages=True)
        self.outputs: list[Output] = []
        for value, (node, leaf, is_viewed, requires_grad) in zip(values, computed, strict=True):
            geometry = node.meta[RESULT]
            layout = Layout.nearest(geometry.shape, geometry.strides, geometry.dtype)
            self._add_output(value, layout, requires_grad, leaf, is_viewed, None)
        for at, (old, new) in enumerate(zip(sources, after, strict=False)):
            if new is not old:
                self._add_output(new, self.inputs[at].layout, at in capture.recorded_writes, None, False, at)
        self.overwritten = [y.overwrites for y in self.outputs if y.overwrites is not None]
        self._finish(self.tensors_among(arguments))
        del self._builder

    def tensors_among(self, arguments: Sequence[Any]) -> list[Tensor]:
        return list(map(arguments.__getitem__, self.places))

    def _add_input(self, x: Tensor, is_statistic: bool, is_written: bool) -> Value:
        index, graph = len(self.inputs), self._builder.graph
        name, layout = f"input:{index}", Layout.nearest(x.shape, x.stride(), x.dtype)
        self.inputs.append(Input(name, index, layout, x.requires_grad))
        can_stay = x.dtype is torch.float32 and layout.strides == x.stride() and x.numel() > 0
        if can_stay and (
            is_statistic or (type(x) is nn.Parameter and not is_written and not x.is_inference())
        ):
            graph.weights[name] = x.dtype
        else:
            graph.inputs[name] = x.dtype, layout.stored_shape
        stored = Value(name, layout.stored_shape, x.dtype)
        back = [layout.order.index(axis) for axis in range(x.ndim)]
        return Value(self._builder.transpose(stored, back), layout.shape, x.dtype)

    def _find_leaves(
        self, graph: fx.Graph, placeholders: list[fx.Node], leaves: list[Any]
    ) -> list[tuple[fx.Node, int, bool, bool]]:
        """Gives the nodes to compute, each with a result, whether that is a view, and `requires_grad`."""
        self._leaves = list(leaves)
        indices = [at for at, x in enumerate(leaves) if isinstance(x, Tensor)]
        groups = collections.defaultdict(list)
        for at, node in zip(indices, leaves_of(graph.output_node().args[0]), strict=True):
            base, views = lineage(node)
            groups[base].append((at, node, views))
        computed: list[tuple[fx.Node, int, bool, bool]] = []
        for base, members in groups.items():
            is_output = base not in placeholders
            is_viewed = not is_output or len({node for _at, node, _views in members}) > 1
            index = len(computed) if is_output else placeholders.index(base)
            for at, _node, views in members:
                self._leaves[at] = _Leaf(is_output, index, list(map(view_of, views)) if is_viewed else [])
            if is_output:
                at, node, _views = max(members, key=lambda member: leaves[member[0]].requires_grad)
                computed.append((base if is_viewed else node, at, is_viewed, leaves[at].requires_grad))
        return computed

    def _add_output(self, value: Operand, layout: Layout, *rest: Any) -> None:
        name, builder = f"output:{len(self.outputs)}", self._builder
        builder.node("Identity", [builder.transpose(value, layout.order)], [name])
        self.outputs.append(
            Output(name, replace(layout, dtype=device_type(layout.dtype)), layout.dtype, *rest)
        )

    def _finish(self, tensors: Sequence[Tensor]) -> None:
        builder, graph = self._builder, self._builder.graph
        self.differentiable = tuple(at for at, y in enumerate(self.outputs) if y.requires_grad)
        on_path = graph.reached_by_gradient(*(self.outputs[at].name for at in self.differentiable))
        for name in on_path & builder.unknown.keys():
            raise UnsupportedError(builder.unknown[name])
        if not self.outputs:
            return
        heads = {at: self.outputs[at].name for at in self.differentiable}
        wanted = [x.index for x in self.inputs if x.requires_grad]
        self.dependence = Dependence(graph, heads, [x.name for x in self.inputs], wanted)
        names = [*(y.name for y in self.outputs), *builder.assertions]
        self.is_random = any(node.is_random for node in graph.live_nodes([*names, *graph.effects]))
        needed = graph.needed_by([*names, *graph.effects])
        used = [x for x in self.inputs if x.name in needed]
        self.streamed = [x for x in used if x.name in graph.inputs]
        self.weights = [x for x in used if x.name in graph.weights]
        self.differentiated = [x for x in self.streamed if x.requires_grad and self.differentiable]
        self.trained = [x for x in self.weights if x.requires_grad and self.differentiable]
        for x in self.weights:
            x.variable = InPlaceVariable(x.layout.stored_shape, tensors[x.index].data_ptr())
        # Each backward pass first moves them.
        gradients = [
            InPlaceVariable(x.layout.stored_shape, tensors[x.index].data_ptr()) for x in self.trained
        ]
        for x, gradient in zip(self.trained, gradients, strict=True):
            x.variable.set_gradient(gradient)
        self.weight_variables = InPlaceVariables([x.variable for x in self.weights])
        self.trained_variables = InPlaceVariables([x.variable for x in self.trained])
        self.gradient_variables = InPlaceVariables(gradients)
        self.weight_guard = guard_of([tensors[x.index] for x in self.weights])
        weights: dict[str, Any] = {x.name: x for x in self.weights}
        self.model = graph.to_model("the compiled graph", names, weights, {x.name for x in self.trained}, {})

    def writes_an_alias(self, arguments: Sequence[Any]) -> bool:
        """A program takes its inputs to lie apart, which matters if it changes one."""
        storages = [torch._C._storage_address(arguments[at]) for at in self.places]
        counts = collections.Counter(storages)
        return any(counts[storages[at]] > 1 for at in (*self.overwritten, *self.statistics))

    def results(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Any]:
        """Those of the partition. The tensors that it changes in place change now."""
        for about, output in zip(self.outputs, outputs, strict=True):
            if about.overwrites is not None:
                changed = tensors[about.overwrites]
                (changed if about.requires_grad else changed.detach()).copy_(output)
        leaves = [
            replayed((outputs if x.is_output else tensors)[x.source], x.views) if type(x) is _Leaf else x
            for x in self._leaves
        ]
        return leaves if self._is_flat else pytree.tree_unflatten(leaves, self._structure)

    def outputs_among(
        self, tensors: Sequence[Tensor], results: list[Any], heads: Sequence[int]
    ) -> list[Tensor]:
        """The reverse, for a run in PyTorch."""
        leaves, outputs = pytree.tree_leaves(results), []
        for about in (self.outputs[at] for at in heads):
            y = tensors[about.overwrites or 0] if about.leaf is None else leaves[about.leaf]
            if about.is_viewed and y._base is not None:
                y = y._base.as_strided(about.layout.shape, about.layout.strides)
            outputs.append(y)
        return outputs
