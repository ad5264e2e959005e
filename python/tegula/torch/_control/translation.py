"""Translating the nodes that lie in a region, or meet a size or a number that depends on values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from tegula.errors import UnsupportedError
from tegula.torch._builder import Builder, Merge, Operand, Value
from tegula.torch._control import selected, selecting  # noqa: F401 (importing them fills the tables)
from tegula.torch._control.counts import Counts, Number, Selection, bare, where
from tegula.torch._control.regions import Region, lies_in, loop_around
from tegula.torch._control.step import ON_SELECTIONS, SELECTING, Step
from tegula.torch._dispatch import Arguments, Follow, apply, complete, concrete, typed
from tegula.torch._geometry import RESULT, Geometry
from tegula.torch._graph import CLOSES_LOOP, OPENS_LOOP
from tegula.torch._symbols import SYMBOLIC, Sizes, node_of
from tegula.torch._tensors import leaves_of
from tegula.torch._tracer import REGION

aten = torch.ops.aten

_DEEPEST_GUARD = 16
_ITEMS = aten.item.default, aten._local_scalar_dense.default
_OF_NUMBERS = *_ITEMS, aten._assert_scalar.default
_FILLS = "scalar_tensor", "full", "full_like", "new_full", "fill"
_LASTING = "replace", "print", "loss", "replica_mean", "block"  # of Tegula's markers


def _filled(number: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return number.to(dtype).expand(shape)


def _item(x: Tensor) -> Tensor:
    return x.detach().reshape(()).to(torch.float32 if x.is_floating_point() else torch.int64)


def _check(holds: Tensor, predicate: Tensor, message: str) -> None:
    """With the predicate, one that is known to fail does not fail when compiling."""
    torch._assert_async(holds.bool() | ~predicate, message)


def _with_tensors(op: Any, names: set[str]) -> Any:
    """The overload that takes tensors for these arguments."""
    wanted = [(a.name, a.name in names or "Tensor" in str(a.type)) for a in op._schema.arguments]
    for other in (op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())):
        own = [(a.name, "Tensor" in str(a.type)) for a in other._schema.arguments]
        is_like = len(own) == len(wanted) and all(x[1] >= y[1] for x, y in zip(own, wanted, strict=True))
        if is_like and all(x[1] == y[1] or x[0] in ("min", "max") for x, y in zip(own, wanted, strict=True)):
            return other
    raise UnsupportedError(f"its {', '.join(sorted(names))} cannot depend on a tensor's values")


class Control:
    """Of one graph. `read` gives a node's value."""

    def __init__(
        self, builder: Builder, numbers: Sizes, follow: Follow, read: Callable[[fx.Node], Any]
    ) -> None:
        self.counts, self._builder, self._read = Counts(builder, numbers, follow), builder, read
        self._predicates: dict[Region | None, Value | None] = {None: None}
        # A decomposition starts with the guards of its operator.
        self._guards: dict[Region | None, tuple[str, ...]] = {None: builder.guards}
        self.region: Region | None = None

    def note_equalities(self, graph: fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default, sort=False):
            if (condition := node_of(node.args[0])) and condition.expr.is_Equality:
                left, right = map(self.counts.numbers.evaluate, condition.expr.args)
                self.counts.equalities += [(left, right), (right, left)]

    def _enter(self, region: Region | None) -> None:
        if region not in self._predicates and region is not None:
            self._enter(region.parent)
            own, outer = self._read(region.condition), self._predicates[region.parent]
            both = own if outer is None or region.is_loop else self.counts.run(torch.logical_and, outer, own)
            self._predicates[region] = Value(name := self._builder.name(both), (), torch.bool)
            # A predicate includes those around it, so it can do without them past the library's limit.
            is_deep = len(self._builder.guards) >= _DEEPEST_GUARD and not region.is_loop
            self._guards[region] = *self._guards[loop_around(region) if is_deep else region.parent], name
        self.region, self._builder.guards = region, self._guards[region]

    def within(self, region: Region | None, work: Callable[[fx.Node], Any], node: fx.Node) -> Any:
        if region is (before := self.region):
            return work(node)
        try:
            self._enter(region)
            return work(node)
        finally:
            self._enter(before)

    def knows(self, number: Any) -> bool:
        return self.counts.numbers.knows(number) or self.counts.knows(self.counts.expression(number))

    def lengths(self, outputs: list[Any]) -> dict[int, dict[int, Operand]]:
        """By output and axis, those that depend on values."""
        sizes = {
            at: self.counts.sizes(x.meta[RESULT]) for at, x in enumerate(outputs) if isinstance(x, fx.Node)
        }
        return {
            at: {axis: self.counts.value(n) for axis, n in own.items()} for at, own in sizes.items() if own
        }

    def written(self, base: fx.Node, old: Callable[[], Any], new: Any) -> Any:
        """What a tensor holds after a write in the present region."""
        if lies_in(home := base.meta.get(REGION), self.region):
            return new
        if loop_around(home) is not loop_around(self.region):
            raise UnsupportedError("a loop's body changes a tensor from outside it")
        predicate, before = self._predicates[self.region], old()
        new = self.within(home, lambda _: self.counts.run(where, predicate, new, before), base)
        region = self.region
        while region and region is not home and not region.is_pythons:
            region = region.parent
        if region and region is not home:
            self.note_merge(region, new, old())
        return new

    def note_merge(self, region: Region, new: Any, old: Any) -> None:
        """`new` equals `old` where PyTorch skips the region."""
        if loop_around(region):
            raise UnsupportedError("a loop's body has a block that may be skipped")
        predicate, otherwise = self._predicates.get(region), old.name if isinstance(old, Value) else None
        if isinstance(predicate, Value) and isinstance(new, Value) and new.name != otherwise:
            self._builder.merges.setdefault(new.name, Merge(predicate.name, otherwise))

    def require_static_view(self, whole: Geometry, view: Geometry) -> None:
        counts = self.counts
        sizes = [sorted(map(str, counts.sizes(x).values())) for x in (whole, view)]
        if sizes[0] != sizes[1] or not counts.numbers.knows(view.offset):
            raise UnsupportedError(
                "it writes through a view whose place or size depends on values; use index_put or torch.where"
            )

    def _with_values(self, step: Step) -> Step:
        """Numbers that are no sizes or indices become tensors."""
        kinds = {a.name: str(a.real_type) for a in step.op._schema.arguments}
        names = {
            name
            for name, x in step.arguments.items()
            if isinstance(x, Number) and "int" not in kinds[name].lower()
        }
        if not names or (step.name == "arange" and names == {"end"}):
            return step
        op = _with_tensors(step.op, names)
        values = {name: Selection(self.counts.value(step[name].expression)) for name in names}
        for name in {"min", "max"} & step.arguments.keys() - names:
            values[name] = step[name] if step[name] is None else Selection(torch.tensor(step[name]))
        return Step(
            self.counts, op, dict(complete(op, list((step.arguments | values).values()), {})), step.fake
        )

    def _on_numbers(self, step: Step) -> Any:
        """For operators that take or give a Python number that depends on values."""
        counts, first = self.counts, next(iter(step.arguments.values()))
        if step.op in _ITEMS and isinstance(first.operand, Value) and node_of(step.fake):
            return counts.define(step.fake, counts.run(_item, first))
        if isinstance(step.fake, SYMBOLIC) and not counts.numbers.knows(step.fake) and step.op not in _ITEMS:
            return None
        if step.name in ("_assert_scalar", "_assert_async"):
            if first is True or (isinstance(first, Number) and not counts.knows(first.expression)):
                return None  # what an operator says of a size that it is about to give
            holds = (
                counts.value(first.expression) if isinstance(first, Number) else first or torch.tensor(False)
            )
            predicate = self._predicates[self.region] or torch.tensor(True)
            return counts.run(_check, holds, predicate, step["assert_msg"] or "")
        last = [step[name] for name in ("s", "fill_value", "value") if step[name] is not None]
        if step.name in _FILLS and isinstance(last[0], Number):
            return counts.run(_filled, counts.value(last[0].expression), step.shape, step.fake.dtype)
        return NotImplemented

    def _refuse_lasting(self, step: Step) -> None:
        updates = step["running_mean"] and (step["training"] or step["use_input_stats"])
        if step.op is torch.ops.tegula.host.default and loop_around(self.region):
            raise UnsupportedError("a loop's body calls the host")
        if updates or (step.op.namespace == "tegula" and step.name in _LASTING):
            raise UnsupportedError(
                "it has an effect, which a branch that depends on values cannot hold back; move it out"
            )

    def _plainly(self, op: Any, arguments: Arguments, fake: Any) -> Any:
        result = apply(self._builder, op, arguments, fake, self.counts.follow)
        self.counts.numbers.learn(fake, result)
        return result

    def _build(self, step: Step) -> Any:
        if step.arguments and (built := self._on_numbers(step)) is not NotImplemented:
            return built
        if self.region is not None:
            self._refuse_lasting(step)
        step = self._with_values(step)
        has_numbers = any(isinstance(x, Number) for x in leaves_of(list(step.arguments.values())))
        is_known = not has_numbers and not any(x.sizes or isinstance(x.operand, Value) for x in step.operands)
        if is_known and (step.op in _ITEMS or not all(map(self.counts.knows, step.sizes.values()))):
            return self._plainly(step.op, {name: bare(x) for name, x in step.arguments.items()}, step.fake)
        if step.name in SELECTING and (built := SELECTING[step.name](step)) is not NotImplemented:
            return built
        if has_numbers or step.sizes or any(x.sizes for x in step.operands):
            return ON_SELECTIONS.get(step.name, selected.by_default)(step)
        return step.build()

    def _described(self, x: Any, source: Any) -> Any:
        if isinstance(x, tuple | list) and isinstance(source, tuple | list):
            return [self._described(*pair) for pair in zip(x, source, strict=True)]
        return Selection(x, self.counts.sizes(source.meta[RESULT])) if isinstance(x, Operand) else x

    def _bracket(self, op: Any, arguments: Arguments, fake: Any) -> Any:
        """Those of a loop, as frontend/network/control.h has them."""
        b, wanted = self._builder, concrete(self._builder, fake)
        if op is torch.ops.tegula.open_loop.default:
            count = None if arguments["count"] is None else b.integers(arguments["count"])
            inputs = [count, arguments["condition"], *arguments["state"]]
            names = b.node(OPENS_LOOP, inputs, len(wanted), **{"tegula.kept_trips": arguments["kept"]})
            return typed(names, wanted)
        running, goes_on = arguments["running"], arguments["goes_on"]
        inputs = [running if goes_on is None else goes_on, *arguments["state"], *arguments["slices"]]
        with b.guarded_by((*b.guards, running.name)):
            return typed(b.node(CLOSES_LOOP, inputs, len(wanted)), wanted)

    def apply(self, node: fx.Node, op: Any, arguments: Arguments) -> Any:
        if op in (torch.ops.tegula.open_loop.default, torch.ops.tegula.close_loop.default):
            return self._bracket(op, arguments, node.meta[RESULT])
        is_plain = self.region is None and not self.counts.has_symbols and op not in _OF_NUMBERS
        if is_plain and op.overloadpacket.__name__ not in SELECTING:
            return self._plainly(op, arguments, node.meta[RESULT])
        sources = complete(node.target, node.args, node.kwargs).values()
        described = dict(zip(arguments, map(self._described, arguments.values(), sources), strict=True))
        return self._build(Step(self.counts, op, described, node.meta[RESULT]))
