"""Walks a graph of ATen operators, and has each built; see `_dispatch`.

Symbolic sizes become numbers here, and whatever depends on no input and no weight, such as a mask or a range,
is worked out. Operators that work in place are followed here too, since PyTorch's pass for that drops
`detach` and `no_grad`."""

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tegula import _activity
from tegula.errors import InvalidError, UnsupportedError
from tegula.torch._anchors import name_result
from tegula.torch._builder import Builder, Operand, Value, numbered
from tegula.torch._control.regions import MERGED, loop_around
from tegula.torch._control.translation import Control
from tegula.torch._dispatch import complete, concrete, typed
from tegula.torch._geometry import Geometry, shares_memory
from tegula.torch._graph import Place
from tegula.torch._operators import note_loss
from tegula.torch._operators.complex import as_complex, as_reals
from tegula.torch._operators.losses import refuse_weighted_loss
from tegula.torch._operators.table import Operator
from tegula.torch._tensors import leaves_of
from tegula.torch._tracer import PLACE, REGION, RESULT, WITHOUT_GRADIENTS, works_in_place
from tegula.torch._traps import trap

aten = torch.ops.aten

_IGNORED = re.compile(r"_assert_tensor_metadata|sym_constrain.*|_record_function.*")
_DEEPEST_DECOMPOSITION = 16
_SHOWN_BY_OUT = "dtype", "layout", "device", "pin_memory"


def _place_of(node: fx.Node, builder: Builder) -> Place:
    line, module = node.meta[PLACE]
    source = line or f"module '{module}'"
    name = str(getattr(node.target, "overloadpacket", node.target))
    return Place(name, source, module, len(builder.blocks), builder.segment)


@functools.cache
def _without_writing(op: Operator) -> Operator:
    """The operator that gives what an in-place or `out=` operator writes."""
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    wanted = [str(argument.type) for argument in op._schema.arguments if not argument.is_out]
    packet = getattr(aten, f"{name}_functional", None) or getattr(aten, name, None)
    for other in [getattr(packet, overload) for overload in packet.overloads()] if packet else []:
        first, rest = other._schema.arguments[: len(wanted)], other._schema.arguments[len(wanted) :]
        is_like = [str(a.type) for a in first] == wanted and all(a.name in _SHOWN_BY_OUT for a in rest)
        if is_like and not other._schema.is_mutable:
            return other
    raise UnsupportedError(f"{op} works in place, and has no form that does not")


def _fake(node: Any) -> Any:
    return node.meta.get(RESULT) if isinstance(node, fx.Node) else None


class Translation:
    """Of one fx graph. `depth` counts the decompositions that it lies in."""

    def __init__(self, builder: Builder, graph: fx.Graph, depth: int = 0) -> None:
        self._builder, self._graph, self._depth = builder, graph, depth
        self._numbers = builder.sizes.copy()  # for arguments, which may also be read from constants
        self._control = Control(builder, self._numbers, self._follow_decomposition, self._read)
        self._values: dict[fx.Node, Any] = {}
        self._refusals: dict[str, None] = {}
        self._unknown: set[fx.Node] = set()  # refused, or computed from one that is, and of no known shape
        self._bases: dict[fx.Node, fx.Node] = {}  # of the nodes that are views
        self._detached: set[fx.Node] = set()  # the views through which no gradient passes
        self._written: dict[fx.Node, fx.Node] = {}  # an in-place node is another name for what it wrote

    def run(self, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Gives the outputs, and the inputs as the graph left them."""
        placeholders = self._graph.find_nodes(op="placeholder")
        self._values.update(zip(placeholders, inputs, strict=True))
        self._control.note_equalities(self._graph)
        with _activity.activity():
            for done, node in enumerate(self._graph.nodes):
                if node.op == "call_function":
                    _activity.show(b"translating, at operator", done, len(self._graph.nodes))
                    self._visit(node)
        if self._refusals:
            raise UnsupportedError("\n".join(self._refusals))
        returned = self._graph.output_node().args[0]
        if self._depth == 0:
            self._builder.lengths = self._control.lengths(leaves_of(returned))
        outputs = fx.node.map_aggregate(returned, self._argument)
        return outputs, [self._read(node) for node in placeholders]

    def _visit(self, node: fx.Node) -> None:
        if self._depth == 0 and node.target is not operator.getitem:
            self._builder.place = _place_of(node, self._builder)
        if self._refusals and self._is_unknown(node):
            self._unknown.add(node)
            return
        place = self._builder.place
        try:
            self._control.within(node.meta.get(REGION), self._step, node)
        except (InvalidError, UnsupportedError) as error:
            if self._depth:
                raise
            message = f"{place.operator} at {place.source}: {error}"
            if isinstance(error, UnsupportedError):
                self._refusals[message] = None
            elif not self._refusals:
                raise InvalidError(message) from None
            self._stand_in(node)
        except Exception:
            if not self._refusals:  # or else it may come of a stand-in
                raise
            self._stand_in(node)

    def _is_unknown(self, node: fx.Node) -> bool:
        numbers = leaves_of([*node.args, *node.kwargs.values()])
        return not self._unknown.isdisjoint(node.all_input_nodes) or not all(
            map(self._control.knows, numbers)
        )

    def _stand_in(self, node: fx.Node) -> None:
        """For a node that is refused, so that the others are tried too, and all refusals come at once."""
        self._written.pop(node, None)
        try:
            self._values[node] = concrete(self._builder, _fake(node))
        except UnsupportedError:
            self._unknown.add(node)

    def _step(self, node: fx.Node) -> None:
        op = node.target
        is_operator = isinstance(op, torch._ops.OpOverload)
        if is_operator and works_in_place(op) and torch.Tag.inplace_view not in op.tags:
            outs = [node.kwargs.get(argument.name) for argument in op._schema.arguments if argument.is_out]
            if len(outs) > 1:
                raise UnsupportedError("only one result can be written with out=")
            target = outs[0] if outs else node.args[0]
            self._written[node] = target = self._written.get(target, target)
            self._write(
                target, self._evaluate(node), node.meta.get(WITHOUT_GRADIENTS) or target in self._detached
            )
            if MERGED in node.meta:
                region, old = node.meta[MERGED]
                new = self._read(self._bases.get(target, target))
                self._control.note_merge(region, new, old and self._read(old))
            return
        self._values[node] = self._evaluate(node)
        source = node.args[0] if node.args else None
        if isinstance(source, fx.Node) and shares_memory(_fake(node), _fake(source)):
            source = self._written.get(source, source)
            self._bases[node] = self._bases.get(source, source)
            if op is aten.detach.default or source in self._detached:
                self._detached.add(node)

    def _argument(self, x: Any) -> Any:
        return self._read(x) if isinstance(x, fx.Node) else self._control.counts.argument(x)

    def _read(self, node: fx.Node) -> Any:
        node = self._written.get(node, node)
        if node not in self._values:  # a view of something that has since been written
            self._values[node] = self._control.within(node.meta.get(REGION), self._evaluate, node)
        return self._values[node]

    def _write(self, target: fx.Node, value: Any, is_unrecorded: bool) -> None:
        base = self._bases.get(target, target)
        is_unrecorded = is_unrecorded and not base.meta.get(WITHOUT_GRADIENTS)
        new = value if base is target else self._merged(base, _fake(target), value)
        new = self._control.written(base, lambda: self._read(base), new)
        value = new if base is target else value
        self._values[base] = self._with_gradient_of(self._read(base), new) if is_unrecorded else new
        for view in [view for view, its_base in self._bases.items() if its_base is base]:
            self._values.pop(view, None)
        if not is_unrecorded and self._control.region is target.meta.get(REGION):
            self._values[target] = value

    def _with_gradient_of(self, old: Any, new: Any) -> Any:
        """A write that autograd does not see changes the elements, and leaves the gradient as it was."""
        b = self._builder
        if isinstance(new, list):
            return [self._with_gradient_of(*pair) for pair in zip(old, new, strict=True)]
        if new is not old and new.dtype.is_complex:
            return as_complex(self._with_gradient_of(as_reals(old), as_reals(new)))
        if new is old or not new.dtype.is_floating_point:
            return new
        if not isinstance(old, Value):
            return new if isinstance(new, Tensor) else typed(b.op("tegula.Detach", new), new)
        upstream = b.op("tegula.Upstream", name := b.name(new))
        return typed(b.op("tegula.CustomGradient", name, upstream, old, upstream), old)

    def _merged(self, base: fx.Node, view: Geometry, value: Any) -> Any:
        """The base, after a view of it has taken a new value."""
        old, whole = self._read(base), _fake(base)
        if isinstance(whole, tuple | list):  # one of an operator's several results
            return [
                self._overwritten(part, fake, view, value) if shares_memory(fake, view) else part
                for part, fake in zip(old, whole, strict=True)
            ]
        return self._overwritten(old, whole, view, value)

    def _overwritten(self, old: Any, whole: Geometry, view: Geometry, value: Any) -> Any:
        if whole.dtype.is_complex or view.dtype.is_complex:
            new = self._overwritten(as_reals(old), whole.as_reals(), view.as_reals(), as_reals(value))
            return as_complex(new) if whole.dtype.is_complex else new
        if view.dtype != whole.dtype:
            raise UnsupportedError("a view in another type cannot be written; work out of place")
        self._control.require_static_view(whole, view)
        sizes, counts = self._numbers, self._control.counts
        outer, inner = ((counts.capacities(x.shape), counts.capacities(x.strides)) for x in (whole, view))
        if outer == inner:
            return value
        offset = sizes.number(view.offset) - sizes.number(whole.offset)
        places = (
            torch.empty_strided(*outer, dtype=torch.int64).copy_(numbered(old)).as_strided(*inner, offset)
        )
        if isinstance(old, Tensor) and isinstance(value, Tensor):
            return old.put(places, value)
        return typed(self._builder.overwrite(old, places, value), old)

    def _evaluate(self, node: fx.Node) -> Any:
        op: Any = node.target
        if op is not operator.getitem and _IGNORED.fullmatch(op.overloadpacket.__name__):
            return None
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), self._argument)
        if op is operator.getitem:
            part = args[0][args[1]]
            if isinstance(part, UnsupportedError) and node.users:
                raise part
            return part
        arguments = complete(op, args, kwargs)
        if works_in_place(op):
            read = [arguments[argument.name] for argument in op._schema.arguments if not argument.is_out]
            op = _without_writing(op)
            arguments = complete(op, read, {})
        self._builder.geometries = _fake(node.args[0] if node.args else None), _fake(node)
        result = self._control.apply(node, op, arguments)
        if self._depth == 0 and isinstance(result, Value) and loop_around(self._control.region):
            refuse_weighted_loss(self._builder, node, result)
        elif self._depth == 0 and isinstance(result, Value):
            note_loss(self._builder, node, result)
            name_result(self._builder, result)
            if (
                self._builder.has_traps
                and not self._control.region
                and not self._control.counts.sizes(_fake(node))
            ):
                trap(self._builder, op, leaves_of(list(arguments.values())), result)
        return result

    def _follow_decomposition(self, graph: fx.Graph, operands: Sequence[Operand]) -> tuple[Any, list[Any]]:
        if self._depth >= _DEEPEST_DECOMPOSITION:
            raise UnsupportedError("PyTorch's decomposition of it does not end")
        return Translation(self._builder, graph, self._depth + 1).run(operands)
