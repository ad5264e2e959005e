"""Numbers that only the devices know: the sizes of selections, and what `item` gives.

PyTorch has a symbol for each. An axis whose size depends on one is built at its *capacity*, the largest that
it can be. Its first places are *live*, and the others *dead*: they and their gradients may hold anything."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from tegula.errors import UnsupportedError
from tegula.torch._builder import Builder, Operand, Value
from tegula.torch._control.regions import BRANCH_REMEDY
from tegula.torch._dispatch import Follow, by_function
from tegula.torch._geometry import Geometry
from tegula.torch._symbols import Sizes, node_of
from tegula.torch._tensors import mapped

_MISFIT = "what it gives does not fit how that is used or checked"


def _of_many(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *xs: functools.reduce(function, xs)


# By the names of sympy's classes and PyTorch's.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: function
    for names, function in {
        "Add": _of_many(operator.add),
        "Mul": _of_many(operator.mul),
        "Max": _of_many(torch.maximum),
        "Min": _of_many(torch.minimum),
        "And": _of_many(torch.logical_and),
        "Or": _of_many(torch.logical_or),
        "Not": torch.logical_not,
        "Pow PowByNatural FloatPow": torch.pow,
        "FloorDiv CleanDiv": operator.floordiv,
        "Mod PythonMod": torch.remainder,
        "IntTrueDiv FloatTrueDiv": torch.true_divide,
        "Abs": torch.abs,
        "ToFloat": lambda x: x.float(),
        "TruncToInt": lambda x: x.long(),
        "FloorToInt": lambda x: x.floor().long(),
        "CeilToInt": lambda x: x.ceil().long(),
        "OpaqueUnaryFn_sqrt": torch.sqrt,
        "Equality": torch.eq,
        "Unequality": torch.ne,
        "LessThan": torch.le,
        "StrictLessThan": torch.lt,
        "GreaterThan": torch.ge,
        "StrictGreaterThan": torch.gt,
    }.items()
    for name in names.split()
}


def _computed(expression: Any, symbols: Sequence[Any], values: Sequence[Tensor]) -> Tensor:
    if expression in symbols:
        return values[symbols.index(expression)]
    if not expression.free_symbols:
        kind: Any = bool if expression.is_Boolean else int if expression.is_integer else float
        return torch.full((), kind(expression))
    if isinstance(expression, sympy.Piecewise):
        *cases, (result, _always) = (
            [_computed(x, symbols, values) for x in case] for case in expression.args
        )
        for value, condition in reversed(cases):
            result = torch.where(condition, value, result)
        return result
    if (name := type(expression).__name__) not in _FUNCTIONS:
        raise UnsupportedError(f"Tegula lacks {name} of a tensor's value; keep the value as a tensor")
    return _FUNCTIONS[name](*(_computed(x, symbols, values) for x in expression.args))


def _check_equal(count: Tensor, other: Tensor) -> None:
    torch._assert_async(count == other, _MISFIT)


def _check_at_most(count: Tensor, most: int) -> None:
    torch._assert_async(count <= most, _MISFIT)


def _live(count: Tensor, capacity: int, later_axes: int) -> Tensor:
    return (torch.arange(capacity) < count).view(capacity, *[1] * later_axes)


def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    return torch.where(condition, x, y)


@dataclass(frozen=True)
class Number:
    """An operator's argument that depends on values."""

    expression: Any
    dtype: torch.dtype


@dataclass
class Selection:
    """An operand, with the sizes of its axes that depend on values."""

    operand: Operand
    sizes: dict[int, Any] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.operand.shape)

    @property
    def ndim(self) -> int:
        return self.operand.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.operand.dtype

    def size(self, axis: int) -> Any:
        return self.sizes.get(axis % self.ndim, sympy.Integer(self.shape[axis]))


def bare(x: Any) -> Any:
    return mapped(lambda leaf: leaf.operand if isinstance(leaf, Selection) else leaf, x)


class Counts:
    """Of one graph."""

    def __init__(self, builder: Builder, numbers: Sizes, follow: Follow) -> None:
        self.builder, self.numbers, self.follow = builder, numbers, follow
        self.values: dict[Any, Operand] = {}  # by symbol
        self._guards: dict[Any, tuple[str, ...]] = {}  # under which those were computed
        self._capacities: dict[Any, Any] = {}
        self.equalities: list[tuple[Any, Any]] = []  # that the graph asserts, both ways round
        self._made: dict[Any, Any] = {}

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Builds PyTorch code of operands and plain arguments."""
        return by_function(self.builder, function, bare(list(arguments)), self.follow)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        key = key, self.builder.guards
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    @property
    def has_symbols(self) -> bool:
        return bool(self.values) or self.numbers.has_learnt

    def expression(self, size: Any) -> Any:
        node = node_of(size)
        return self.numbers.evaluate(sympy.sympify(size) if node is None else node.expr)

    def sizes(self, geometry: Geometry) -> dict[int, Any]:
        shape = enumerate(geometry.shape)
        return {axis: self.expression(size) for axis, size in shape if not self.numbers.knows(size)}

    def argument(self, x: Any) -> Any:
        if self.numbers.knows(x):
            return self.numbers.number(x)
        kinds = {int: torch.int64, float: torch.float32, bool: torch.bool}
        return Number(self.expression(x), kinds[node_of(x).pytype])

    def knows(self, expression: Any) -> bool:
        return expression.free_symbols <= self.values.keys()

    def capacity(self, size: Any) -> int:
        if size in self._capacities:
            return int(self._capacities[size])
        if bound := next((y for x, y in self.equalities if x == size and y.is_Integer), None):
            return int(bound)
        most = size.xreplace(self._capacities)
        if not most.free_symbols:
            emptied = (
                size.xreplace(self._capacities | {symbol: sympy.S.Zero}) for symbol in size.free_symbols
            )
            if all(least <= most for least in emptied):
                return int(most)
        raise UnsupportedError(
            f"a size depends on a tensor's values, and has no bound; use a mask, or {BRANCH_REMEDY}"
        )

    def capacities(self, sizes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(size if type(size) is int else self.capacity(self.expression(size)) for size in sizes)

    def at_capacity(self, fake: Any) -> Any:
        if isinstance(fake, tuple | list):
            return list(map(self.at_capacity, fake))
        if not isinstance(fake, Geometry):
            return fake
        return Geometry(torch.Size(self.capacities(fake.shape)), (), 0, fake.dtype, fake.storage)

    def value(self, expression: Any) -> Operand:
        if not self.knows(expression):
            raise UnsupportedError(f"a Python number depends on a tensor's values; {BRANCH_REMEDY}")
        if expression in self.values:
            return self.values[expression]
        symbols = sorted(expression.free_symbols, key=str)
        values = [self.values[symbol] for symbol in symbols]
        return self.once(expression, lambda: self.run(_computed, expression, symbols, values))

    def define(self, number: Any, value: Operand, capacity: int | None = None) -> None:
        """For one that an operator gives. If PyTorch has since taken it for another, that is checked."""
        node, expression = node_of(number), self.expression(number)
        own = node._expr if node else expression
        symbol = own.lhs if own.is_Equality else own  # a truth is a symbol that equals 1
        if symbol.is_Symbol and self.numbers.evaluate(symbol) == symbol:
            # PyTorch gives the same symbol again for the same tensor, also after a branch has ended.
            guards, first = self.builder.guards, self._guards.get(symbol, ())
            if symbol not in self.values or guards[: len(first)] != first:
                self.values[symbol], self._guards[symbol] = value, guards
        if capacity is not None and expression.is_Symbol and expression not in self._capacities:
            self._capacities[expression] = shared = self._shared_capacity(expression) or sympy.Integer(
                capacity
            )
            if shared < capacity:
                self.run(_check_at_most, value, int(shared))
        if expression != own or self.values.get(symbol) is not value:
            self.run(_check_equal, value, self.value(expression))

    def _shared_capacity(self, symbol: Any) -> Any:
        """Sizes that must be equal need one capacity."""
        equals = [symbol]
        for size in equals:
            equals += [y for x, y in self.equalities if x == size and y not in equals]
        capacities = (self.numbers.evaluate(size).xreplace(self._capacities) for size in equals)
        return next((capacity for capacity in capacities if not capacity.free_symbols), None)

    def bound(self, size: Any, capacity: int) -> None:
        """For a size that the devices know already."""
        if size.free_symbols:
            self._capacities.setdefault(size, sympy.Integer(capacity))
            self.run(_check_at_most, self.value(size), self.capacity(size))

    def fix(self, size: Any, number: int) -> None:
        """For one that turns out to be a constant."""
        if self.expression(size).is_Symbol and not self.knows(self.expression(size)):
            self.numbers.learn(size, number)
        if node_of(size) or not isinstance(size, sympy.Dummy):
            self.run(_check_equal, torch.tensor(number), self.value(self.expression(size)))

    def live(self, x: Selection) -> Operand:
        """Which elements are, as a mask that broadcasts to it."""

        def along(axis: int) -> Operand:
            form = x.shape[axis], x.ndim - 1 - axis
            return self.once((x.sizes[axis], form), lambda: self.run(_live, self.value(x.sizes[axis]), *form))

        masks = [along(axis) for axis in x.sizes] or [torch.tensor(True)]
        return functools.reduce(lambda first, second: self.run(torch.logical_and, first, second), masks)

    def filled(self, x: Any, number: float) -> Any:
        """With that number in its dead places, from which no gradient then passes."""
        if not isinstance(x, Selection) or not x.sizes:
            return x
        b = self.builder
        name = b.op("Where", self.live(x), x.operand, b.cast(number, x.dtype))
        return Selection(Value(name, x.shape, x.dtype), x.sizes)

    def sealed(self, x: Selection) -> Operand:
        """For a result whose dead places are computed from what is not dead."""
        is_real = isinstance(x.operand, Value) and x.dtype.is_floating_point
        return self.filled(x, 0).operand if is_real else x.operand
