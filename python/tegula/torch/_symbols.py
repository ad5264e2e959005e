"""Symbolic sizes: which shapes a capture holds for, and what its sizes are for one of them."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
)

from tegula.errors import UnsupportedError
from tegula.torch._geometry import Geometry

Shape = tuple[int, ...]
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def node_of(size: Any) -> Any:
    """A graph's arguments hold the nodes of symbolic numbers. A plain one has none."""
    return size.node if isinstance(size, SYMBOLIC) else size if isinstance(size, SymNode) else None


class Sizes:
    """A number for each symbol."""

    def __init__(self, numbers: Mapping[Any, Any]) -> None:
        self._numbers = {symbol: sympy.sympify(number) for symbol, number in numbers.items()}
        self._known: dict[Any, Any] = {}
        self.has_learnt = False

    def copy(self) -> "Sizes":
        return Sizes(self._numbers)

    def knows(self, size: Any) -> bool:
        return (node := node_of(size)) is None or not self.evaluate(node.expr).free_symbols

    def learn(self, fake: Any, result: Any) -> None:
        """Takes the numbers that depend on a constant's values from an operator's result on it."""
        if isinstance(result, tuple | list):
            for pair in zip(fake, result, strict=False):
                self.learn(*pair)
        elif isinstance(result, Tensor) and isinstance(fake, Geometry):
            self.learn(fake.shape, result.shape)
        elif isinstance(result, int | float) and not self.knows(fake):
            self._numbers[fake.node.expr] = sympy.sympify(result)
            self._known.clear()
            self.has_learnt = True

    def evaluate(self, expression: Any) -> Any:
        if expression not in self._known:
            self._known[expression] = expression.xreplace(self._numbers)
        return self._known[expression]

    def number(self, size: Any) -> Any:
        if (node := node_of(size)) is None:
            return size
        value = self.evaluate(node.expr)
        if value.free_symbols:
            raise UnsupportedError("a shape or a Python number cannot depend on a tensor's values")
        return node.pytype(value)

    def shape(self, sizes: Sequence[Any]) -> Shape:
        return tuple(map(self.number, sizes))


class _Assumption(SymNode):
    @property
    def expr(self) -> Any:
        """As it was stated. PyTorch would simplify it by itself, to true."""
        return self._expr


class Environment(ShapeEnv):
    on_assumption: Callable[[SymNode, str], bool] | None = None
    is_inferring = False  # a result's shape

    def _is_size(self, symbol: Any) -> bool:
        return bool(self.var_to_range[symbol].lower >= 0)

    def _of_large_sizes(self, condition: Any) -> Any:
        """PyTorch's shape rules treat sizes of 0 and 1 apart, which a selection has no need of."""
        symbols = free_unbacked_symbols(condition) if self.is_inferring else ()
        sizes = filter(self._is_size, symbols)
        return condition.xreplace({size: sympy.Dummy(integer=True, nonnegative=True) + 2 for size in sizes})

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if (answer := self._of_large_sizes(orig_expr)) in (sympy.true, sympy.false):
                return answer
            if not self.is_inferring or not isinstance(orig_expr, sympy.Eq | sympy.Ne):
                raise
        if {0, 1} & set(orig_expr.args) and all(map(self._is_size, free_unbacked_symbols(orig_expr))):
            return sympy.sympify(isinstance(orig_expr, sympy.Ne))  # as of `size // 4`, which is large too
        # A rule that compares two sizes wants them equal.
        self.guard_or_defer_runtime_assert(sympy.Eq(*orig_expr.args), "")
        return sympy.sympify(isinstance(orig_expr, sympy.Eq))

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:
        """PyTorch must learn nothing that the devices do not check in every step."""
        if self.on_assumption and free_unbacked_symbols(orig_expr):
            if self._of_large_sizes(orig_expr) is sympy.true:
                return True
            if not self.on_assumption(
                _Assumption(orig_expr, self, bool, None), "a size or a number fails a check"
            ):
                return True
        return super().guard_or_defer_runtime_assert(orig_expr, msg, fx_node)

    def _get_user_frame(self) -> FrameType:
        """Only for PyTorch's logs. To tell its own frames from a user's, it would import its compiler."""
        return sys._getframe(1)


def new_symbol(environment: Any, axis: int, size: int) -> torch.SymInt:
    source = ConstantSource(f"axis{axis}")
    return environment.create_symintnode(
        environment.create_symbol(size, source, DimDynamic.DYNAMIC), hint=size
    )


class Guards:
    """All that a capture assumes of its inputs' sizes. It is made before forward runs, since a symbol that
    forward pins down is afterwards shown as a number."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        sizes = [size for x in inputs for size in x.shape]
        self._sizes = [size.node.expr if isinstance(size, SYMBOLIC) else size for size in sizes]
        self._environment = next((size.node.shape_env for size in sizes if isinstance(size, SYMBOLIC)), None)

    def is_fixed(self, axis: int) -> bool:
        """Axes are numbered through all the inputs."""
        size = self._sizes[axis]
        return isinstance(size, int) or self._environment.replace(size).is_number  # type: ignore[union-attr]

    def admit(self, given: Sequence[int]) -> Sizes | None:
        """The symbols' numbers for inputs of these sizes, if every assumption holds."""
        pairs = list(zip(self._sizes, given, strict=True))
        numbers = {size: number for size, number in pairs if not isinstance(size, int)}
        if any(numbers.get(size, size) != number for size, number in pairs):
            return None
        sizes, environment = Sizes(numbers), self._environment
        if environment is None:
            return sizes
        if any(number not in environment.var_to_range[symbol] for symbol, number in numbers.items()):
            return None
        conditions = [guard.expr for guard in environment.guards]
        conditions += [sympy.Eq(*pair) for pair in environment.replacements.items() if pair[0] in numbers]
        checks = (check.expr for each in environment.deferred_runtime_asserts.values() for check in each)
        conditions += [check for check in checks if check.free_symbols <= numbers.keys()]  # not on values
        # In order, since one may keep a later one from dividing by zero.
        return sizes if all(sizes.evaluate(condition) is sympy.true for condition in conditions) else None


@functools.cache
def _is_models(module: str) -> bool | None:
    """None for one of Python's own, which serves both sides."""
    package = module.partition(".")[0]
    return None if package in sys.stdlib_module_names else package not in ("torch", "sympy", "tegula")


def _is_asked_by_model() -> bool:
    """Whether the method that calls this was reached from the user's code, and not from the tracer's."""
    frame: Any = sys._getframe(2)
    while (answer := _is_models(frame.f_globals.get("__name__", ""))) is None:
        frame = frame.f_back
    return answer


def _disguises(symbolic: Any, plain: type) -> dict[str, Callable[..., Any]]:
    def look_up(size: Any, name: str) -> Any:
        return plain if name == "__class__" and _is_asked_by_model() else object.__getattribute__(size, name)

    def settling(method: Callable[..., Any], settle: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        def settled(size: Any, *others: Any) -> Any:
            answer = method(size, *others)
            return settle(size, answer) if _is_asked_by_model() else answer

        return settled

    def decide(_size: Any, answer: Any) -> Any:
        return bool(answer) if isinstance(answer, torch.SymBool) and answer.node.has_hint() else answer

    comparisons = (f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge"))
    return {
        "__getattribute__": look_up,
        "__repr__": settling(symbolic.__repr__, lambda size, _text: repr(plain(size))),
        **{name: settling(getattr(symbolic, name), decide) for name in comparisons},
    }


@contextlib.contextmanager
def sizes_as_numbers() -> Iterator[None]:
    """No guard records `isinstance(size, int)`, `str(size)` or `(size > 8) is True`, so a model would take
    another branch than it does in PyTorch, unseen. Within this, it gets the answers that a number gives."""
    with contextlib.ExitStack() as undo:
        for symbolic, plain in (torch.SymInt, int), (torch.SymFloat, float):
            for name, method in _disguises(symbolic, plain).items():
                undo.callback(setattr, symbolic, name, getattr(symbolic, name))
                setattr(symbolic, name, method)
        yield
