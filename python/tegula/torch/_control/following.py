"""What `forward` does with tensors' values in Python, within a capture: `if`, `assert`, `for` and `len`."""

import builtins
import contextlib
import contextvars
import copy
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from tegula.errors import UnsupportedError
from tegula.torch._control.bytecode import Block, code_of
from tegula.torch._control.constants import known_elements, outside_capture
from tegula.torch._control.finiteness import truth_when_finite
from tegula.torch._control.loops import Loops
from tegula.torch._control.packed import PackedSequences
from tegula.torch._control.regions import BRANCH_REMEDY, PythonRegion
from tegula.torch._control.structured import Structured, as_truth
from tegula.torch._decisions import is_from_values
from tegula.torch._symbols import SYMBOLIC
from tegula.torch._tracer import RESULT, Tracer

aten = torch.ops.aten

_MOST_CANDIDATES = 1024  # of a loop over the places of a mask
_SYMBOL = re.compile(r"\bz?uf?\d+\b")  # as a message shows a number that depends on values
_LISTS_PLACES = {aten.nonzero, aten.nonzero_numpy, aten.argwhere, aten.where}
_KEEPS_PLACES = {aten.view, aten.reshape, aten.flatten, aten.squeeze, aten.select, aten.slice, aten.unbind}
_KEEPS_PLACES |= {aten.to, aten.detach}
_COUNTS = {aten.any, aten.sum, aten.count_nonzero, aten.gt, aten.ge, aten.eq, aten.ne, aten.lt, aten.item}
_COUNTS |= {aten.bitwise_not, aten.logical_not}
_EQUALITIES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([torch.equal, Tensor.equal], lambda x, y: x.shape == y.shape and (x == y).all().item()),
    **dict.fromkeys(
        [torch.allclose, Tensor.allclose], lambda *xs, **how: torch.isclose(*xs, **how).all().item()
    ),
}

_active: contextvars.ContextVar["_Following | None"] = contextvars.ContextVar("following", default=None)


def _is_selection(x: Any) -> bool:
    if type(x) is not FakeTensor:
        return False
    with torch._C.DisableTorchFunction():
        return x.ndim > 0 and is_from_values(x.shape[0])


def _packet(node: Any) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def _with_numbers(index: Any) -> Any:
    """PyTorch wants the number in an index that has no axes, and will not take a symbol for it."""
    if type(index) is tuple:
        return tuple(map(_with_numbers, index))
    if type(index) is slice:
        return slice(*_with_numbers((index.start, index.stop, index.step)))
    is_number = isinstance(index, Tensor) and not index.ndim and index.dtype != torch.bool
    return index.item() if is_number else index


def _with_zeros(index: Any) -> Any:
    """In place of its numbers."""
    if type(index) is tuple:
        return tuple(map(_with_zeros, index))
    return 0 if type(_with_numbers(index)) is int else index


class _Hits:
    """What `tolist` gives for the places of a mask, which can only be looped over."""

    def __init__(self, following: "_Following", places: Tensor) -> None:
        self._following, self._places = following, places

    def __iter__(self) -> Iterator[Any]:
        return self._following.hits(self._places, sys._getframe(1), as_numbers=True)


class _Following(TorchFunctionMode):
    """It must be the innermost mode, so that the others see the branches that it calls."""

    def __init__(self, tracer: Tracer, loops: Loops) -> None:
        super().__init__()
        self._tracer = tracer
        self.structured = Structured(tracer, loops)
        self._packed = PackedSequences(tracer)
        self._open: list[PythonRegion] = []
        self._is_closing = False

    def close_regions(self) -> None:
        """Those that the code has left since it last called PyTorch."""
        while self._open and not self._is_closing and not self._open[-1].is_running():
            self._close_last()

    def _close_last(self) -> None:
        with patch.object(self, "_is_closing", True):
            self._open.pop().close()

    def _forbid_block(self, cause: str) -> None:
        """The innermost block raises if it runs, so the step checks that it does not."""
        torch._assert_async(~self._open[-1].condition, cause)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.close_regions()
        kwargs = kwargs or {}
        if isinstance(function, torch._ops.HigherOrderOperator) and hasattr(self.structured, function.name()):
            with self:
                return getattr(self.structured, function.name())(*args, **kwargs)
        if stand_in := self._packed.stand_in(function, args):
            return stand_in(*args, **kwargs)
        if function is Tensor.__format__ and (known := known_elements(self._tracer, args[0])) is not None:
            with outside_capture():
                return format(known, args[1])
        if function is torch.as_tensor and isinstance(args[0], list) and any(map(is_from_values, args[0])):
            return torch.tensor(*args, **kwargs)
        if function is torch._assert and args[0] is False and self._open:
            return self._forbid_block(_SYMBOL.sub("?", str(args[1])))
        try:
            return function(*args, **kwargs)
        except IndexError as error:  # as for a place of a mask that is never set
            if function is not Tensor.__getitem__ or not self._open:
                raise
            self._forbid_block(str(error))
            return function(args[0], _with_zeros(args[1]))
        except RuntimeError as error:
            if function in _EQUALITIES and isinstance(
                error, DataDependentOutputException | GuardOnDataDependentSymNode
            ):
                return _EQUALITIES[function](*args, **kwargs)
            if function not in (Tensor.__getitem__, Tensor.__setitem__):
                raise
        return function(args[0], _with_numbers(args[1]), *args[2:])

    def _tests_for_emptiness(self, condition: Any, frame: FrameType, block: Block) -> bool:
        """Whether it counts a selection, a mask that the block uses, or what the block goes on to select."""
        if isinstance(condition, Tensor):
            node: Any = self._tracer.node_of(condition)
        else:
            symbols = condition.node.expr.free_symbols
            numbers = (n for n in reversed(self._tracer.graph.nodes) if isinstance(n.meta[RESULT], SYMBOLIC))
            if not (
                node := next((n for n in numbers if n.meta[RESULT].node.expr.free_symbols & symbols), None)
            ):
                return True
        used = [x for name, x in frame.f_locals.items() if name in block.loaded and type(x) is FakeTensor]
        masks = {self._tracer.node_of(x) for x in used if x.dtype == torch.bool and x.ndim}
        while node not in masks and (
            _packet(node) in _COUNTS | _KEEPS_PLACES or node.target is operator.getitem
        ):
            if block.selects and _packet(node) is aten.any:
                return True
            node = node.args[0]
        return node in masks or (block.selects and _packet(node) in (aten.bincount, aten.histc, aten.one_hot))

    def truth(self, condition: Any, frame: FrameType) -> bool | None:
        """The side to take at a branch on values, or None if neither stands for both."""
        self.close_regions()
        code = code_of(frame.f_code)
        sides = code.sides(at := code.running(frame))
        for truth in sides:
            if (text := code.refusal(sides[not truth])) is not None:
                torch._assert_async(as_truth(condition) == truth, text.strip().partition("\n")[0])
                return truth
        for truth in sides:
            block = code.skipped(at, truth)
            if block and (block.only_checks or self._tests_for_emptiness(condition, frame, block)):
                self._open.append(PythonRegion(self._tracer, frame, block, as_truth(condition) == truth))
                return truth
        usual = truth_when_finite(self._tracer.node_of(condition)) if isinstance(condition, Tensor) else None
        if usual is not None:
            text = f"a value is not finite, and the branch for that is not compiled; {BRANCH_REMEDY}"
            torch._assert_async(as_truth(condition) == usual, text)
            return usual
        if (decisions := self._tracer.decisions) is None or self._tracer.region is not None:
            return None
        if isinstance(condition, Tensor):
            return decisions.elements(self._tracer.node_of(condition), bool)
        return decisions.truth(condition)

    def whole_part(self, number: Any) -> int | None:
        """Of a uniform draw that leaves no choice, as torchvision makes among one size of image."""
        numbers = (n for n in reversed(self._tracer.graph.nodes) if isinstance(n.meta[RESULT], SYMBOLIC))
        item: Any = next((n for n in numbers if n.meta[RESULT].node.expr == number.node.expr), None)
        draw: Any = item.args[0] if _packet(item) is aten.item else None
        if _packet(draw) is not aten.uniform_:
            return None
        if self._tracer.known.writers[draw.meta[RESULT].storage._cdata][-1] is not draw:
            return None
        low, high = (draw.args + (0, 1)[len(draw.args) - 1 :])[1:3]
        return int(low) if low >= 0 and high <= math.floor(low) + 1 else None

    def listed(self, x: Tensor) -> Any:
        """Its elements, read at once, if the capture fixes them."""
        self.close_regions()
        decisions = self._tracer.decisions
        if decisions is None or not decisions.fixes_all or self._tracer.region is not None:
            return None
        return copy.deepcopy(decisions.elements(self._tracer.node_of(x), Tensor.tolist))

    def _candidates(self, places: Tensor) -> int | None:
        """The size of the vector whose nonzero places these are."""
        node: Any = self._tracer.node_of(places)
        length = places.shape[0].node.expr  # type: ignore[attr-defined]
        while _packet(node) in _KEEPS_PLACES or node.target is operator.getitem:
            node = node.args[0]
        if (
            _packet(node) not in _LISTS_PLACES
            or len(node.args) != 1
            or self._tracer.is_written(node.meta[RESULT])
        ):
            return None
        listed = node.meta[RESULT][0] if isinstance(node.meta[RESULT], list) else node.meta[RESULT]
        shape = node.args[0].meta[RESULT].shape
        is_whole = isinstance(listed.shape[0], torch.SymInt) and listed.shape[0].node.expr == length
        return int(shape[0]) if is_whole and len(shape) == 1 and not is_from_values(shape[0]) else None

    def hits(self, places: Tensor, frame: FrameType, as_numbers: bool = False) -> Iterator[Any]:
        """A loop over the places of a mask, such as the experts that have tokens, visits every place."""
        self.close_regions()
        code = code_of(frame.f_code)
        body, count = code.loop_body(code.running(frame)), self._candidates(places)
        if body is None or count is None or count > _MOST_CANDIDATES:
            raise UnsupportedError(f"a loop's length depends on a tensor's values; {BRANCH_REMEDY}")
        shape, dtype = places.shape[1:], places.dtype

        def visit() -> Iterator[Any]:
            for place in range(count):
                with outside_capture():
                    element = torch.full(shape, place, dtype=dtype)
                    given = element.tolist() if as_numbers else element
                depth = len(self._open)
                self._open.append(PythonRegion(self._tracer, frame, body, torch.eq(places, place).any()))
                yield given
                while len(self._open) > depth:
                    self._close_last()

        return visit()


def _symbolic_len(plain: Callable[[Any], int]) -> Callable[[Any], Any]:
    def symbolic_len(x: Any) -> Any:
        return x.shape[0] if type(x) is FakeTensor and _is_selection(x) else plain(x)

    return symbolic_len


def _deciding(plain: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def decide(condition: Any) -> bool:
        try:
            return plain(condition)
        except GuardOnDataDependentSymNode:
            frame, following = sys._getframe(1), _active.get()
            is_inner = frame.f_globals.get("__name__", "").startswith(("torch._", "torch.fx", "tegula."))
            if not following or is_inner or frame.f_globals is vars(torch):
                raise
            if (truth := following.truth(condition, frame)) is None:
                raise
            return truth

    return decide


def _truncated(number: Any) -> int:
    following = _active.get()
    whole = following.whole_part(number) if following and is_from_values(number) else None
    return int(math.trunc(number)) if whole is None else whole  # noqa: RUF046 (it may be a SymInt)


def _iterating(plain: Callable[[Tensor], Iterator[Tensor]]) -> Callable[[Tensor], Iterator[Tensor]]:
    def iterate(x: Tensor) -> Iterator[Tensor]:
        following = _active.get()
        return following.hits(x, sys._getframe(1)) if following and _is_selection(x) else plain(x)

    return iterate


def _listing(plain: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    def tolist(x: Tensor) -> Any:
        following = _active.get()
        if following and (listed := following.listed(x)) is not None:
            return listed
        return _Hits(following, x) if following and _is_selection(x) else plain(x)

    return tolist


def present_structures() -> Structured | None:
    """Those of the capture that this thread is making."""
    if following := _active.get():
        following.close_regions()
    return following.structured if following else None


@contextlib.contextmanager
def following_values(tracer: Tracer, loops: Loops) -> Iterator[None]:
    """For the run of `forward` that is captured. Other threads go on as usual."""
    with contextlib.ExitStack() as undo:
        following = _Following(tracer, loops)
        undo.callback(_active.reset, _active.set(following))
        for kind in (Tensor, *SYMBOLIC):
            undo.enter_context(patch.object(kind, "__bool__", _deciding(kind.__bool__)))
        undo.enter_context(patch.object(torch.SymFloat, "__int__", _truncated, create=True))
        undo.enter_context(patch.object(Tensor, "__iter__", _iterating(Tensor.__iter__)))
        undo.enter_context(patch.object(builtins, "len", _symbolic_len(builtins.len)))
        undo.enter_context(patch.object(FakeTensor, "tolist", _listing(FakeTensor.tolist)))
        with following:
            yield
            following.close_regions()
