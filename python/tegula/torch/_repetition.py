"""Whether a second call would do what the first does, when `forward` has changed something that it reads.

One capture stands for every call. A cache, or a list that is only added to, leaves that true. A counter, a
kept state, the time or a draw from Python's generator does not. To tell them apart, `forward` is run twice
more, and each tensor is numbered by how it was computed."""

import builtins
import collections
import contextlib
import ctypes
import itertools
import random
import re
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tegula.errors import UnsupportedError
from tegula.torch._arguments import Arguments, Call, Results
from tegula.torch._clocks import much_later
from tegula.torch._lines import is_users
from tegula.torch._nests import Walk
from tegula.torch._reads import Place, Reads
from tegula.torch._symbols import SYMBOLIC
from tegula.torch._tensors import named_tensors
from tegula.torch._tracer import Tracer
from tegula.torch._watch import Shadow, is_same

_TRACED_RUNS = 8
_DRAW_REMEDY = "would be compiled in; draw outside forward and pass the result as a tensor"


def _struct_bytes(value: object) -> bytes:
    return ctypes.string_at(
        id(value) + object.__basicsize__, type(value).__basicsize__ - object.__basicsize__
    )


def _generator_states() -> dict[str, Hashable]:
    """NumPy's `get_state` releases the GIL, which would invite other threads to draw just then."""
    numpys = vars(np.random.mtrand)["_rand"]
    return {
        "Python's random": random.getstate(),
        "NumPy's random generator": (_struct_bytes(numpys), _struct_bytes(numpys._bit_generator)),
    }


@contextlib.contextmanager
def noticing_draws(drawn: list[str]) -> Iterator[None]:
    """Adds the global generators that have moved, perhaps on another thread. A new one is refused at once."""
    before, thread = _generator_states(), threading.get_ident()
    entropy = vars(np.random.bit_generator)["randbits"]

    def refuse(bits: int) -> int:
        frame = sys._getframe(1)
        if threading.get_ident() == thread and is_users(frame) and frame.f_code.co_name != "<module>":
            raise UnsupportedError(
                f"forward draws from a new random generator of NumPy's, which {_DRAW_REMEDY}"
            )
        return entropy(bits)

    with patch.object(np.random.bit_generator, "randbits", refuse):
        yield
    drawn += [name for name, state in _generator_states().items() if state != before[name]]


@contextlib.contextmanager
def noticing_seeds(lines: list[str]) -> Iterator[None]:
    """Adds the user's lines that would set PyTorch's generator, which the devices do not draw from."""
    thread = threading.get_ident()

    def noticing(plain: Callable[..., Any]) -> Callable[..., Any]:
        def seed(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or not is_users(frame := sys._getframe(1)):
                return plain(*args, **kwargs)
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            return torch.default_generator

        return seed

    with contextlib.ExitStack() as patches:
        for module, name in itertools.product((torch, torch.random), ("manual_seed", "set_rng_state")):
            patches.enter_context(patch.object(module, name, noticing(getattr(module, name))))
        yield


@contextlib.contextmanager
def _finding_draws(found: list[tuple[str, int]]) -> Iterator[None]:
    """Adds the generators that move during a line of the user's, with the line and how often it had run."""
    visits = collections.Counter[str]()
    line, before, outer = "", _generator_states(), sys.gettrace()

    def step(frame: Any, event: str, _argument: Any) -> Any:
        nonlocal line, before
        if line:
            visits[line] += 1
            moved = [name for name, state in _generator_states().items() if state != before[name]]
            found.extend((f"{name} at {line}", visits[line]) for name in moved)
        frame.f_trace_lines = is_users(frame)
        frame = frame.f_back if event == "return" else frame
        while frame.f_globals is vars(random):
            frame = frame.f_back
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if is_users(frame) else ""
        before = _generator_states() if line else {}
        return step

    sys.settrace(step)
    try:
        yield
    finally:
        sys.settrace(outer)


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The norms' schemas do not say that they change their running statistics."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):
        names += ["running_mean", "running_var"]
    return pytree.tree_leaves([given.get(name) for name in names])


def _shown(x: Any) -> str:
    """Each run has symbols of its own for the numbers that depend on values."""
    if not issubclass(type(x), SYMBOLIC):
        return repr(x)
    return re.sub(r"(?<=[uf])\d+", "", str(x.node.expr))


class _Numbering:
    """Tensors computed alike get one number, and the runs whose inputs or trained weights they use."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.memories: dict[int, tuple[int, frozenset[int]]] = {}
        self._alive: list[Any] = []

    def memory(self, tensor: Tensor) -> int:
        with torch._C.DisableTorchFunction():
            self._alive.append(tensor.untyped_storage())
        return self._alive[-1]._cdata

    def give(self, tensor: Tensor, origin: Hashable, runs: frozenset[int] = frozenset()) -> None:
        self.memories[self.memory(tensor)] = self._numbers.setdefault(origin, len(self._numbers)), runs

    def describe(self, tensor: Tensor) -> tuple[Hashable, frozenset[int]]:
        if (memory := self.memory(tensor)) not in self.memories:
            is_literal = not isinstance(tensor, torch._subclasses.FakeTensor)  # as `torch.tensor` makes
            self.give(tensor, Shadow(tensor).copy if is_literal else memory)
        number, runs = self.memories[memory]
        with torch._C.DisableTorchFunction():
            sizes = *tensor.shape, *tensor.stride(), tensor.storage_offset()
            return (number, *map(_shown, sizes), tensor.dtype), runs

    def of_value(self, value: Any) -> Hashable:
        walk = Walk()
        return walk.nest(value), tuple(self.describe(x)[0] for x in walk.tensors)

    def note(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        leaves = pytree.tree_leaves((args, kwargs))
        operands = [self.describe(x) if isinstance(x, Tensor) else (_shown(x), frozenset()) for x in leaves]
        runs = frozenset().union(*(runs for _number, runs in operands))
        written = _written(op, args, kwargs)
        for index, x in enumerate(pytree.tree_leaves((written, result))):
            if isinstance(x, Tensor) and (index < len(written) or self.memory(x) not in self.memories):
                self.give(x, (op, index, *(number for number, _runs in operands)), runs)


def check_draws(
    model: nn.Module, arguments: Arguments, tensors: Sequence[Tensor], run: Callable[[Call], Any]
) -> None:
    """Raises if a global generator moves at the same point of every run, as another thread's draws do not."""
    common: list[tuple[str, int]] | None = None
    for _ in range(_TRACED_RUNS):
        call, reads = arguments.around([x.clone() for x in tensors]), Reads(model)
        found: list[tuple[str, int]] = []
        try:
            with reads.noting(call), _finding_draws(found):
                run(call)
        finally:
            reads.restore()
        if not (common := [draw for draw in found if common is None or draw in common]):
            return
        if threading.active_count() == 1:
            break
    raise UnsupportedError(f"forward draws from {(common or [])[0][0]}, which {_DRAW_REMEDY}")


def _is_settled(place: Place, numbering: _Numbering, measured: set[int]) -> bool:
    """Whether it has been given what it had, or only been added to by code that never asks for its length."""

    def is_alike(old: Any, new: Any) -> bool:
        return is_same(old, new) or numbering.of_value(old) == numbering.of_value(new)

    before, now = place.before, place.get()
    if place.container is None:
        return is_alike(before, now)
    if len(now) != len(before) and id(place.container) in measured:
        return False
    if isinstance(place.container, set | collections.deque):
        return len(now) > len(before) or id(place.container) not in measured
    return len(now) >= len(before) and all(map(is_alike, before, now))


def _refusal(places: Sequence[Place]) -> UnsupportedError:
    names = ", ".join(dict.fromkeys(f"{place.name} (read at {place.line})" for place in places))
    if all(place.name.startswith("the generator") for place in places):
        return UnsupportedError(f"forward draws from {names}, which {_DRAW_REMEDY}")
    return UnsupportedError(
        f"forward changes {names}, and its next call would read that; forward is run only to be compiled, so "
        "keep the value in a buffer (register_buffer), or change it between calls"
    )


def check_repetition(
    model: nn.Module,
    arguments: Arguments,
    tracer: Tracer,
    tensors: Sequence[Tensor],
    first: Reads,
    run: Callable[[Call], Any],
    trained: Collection[str],
) -> None:
    """Raises unless two runs on the tracer's `tensors` do the same. `first` is that of the capture."""
    if first.iterators:
        raise UnsupportedError(f"forward reads {first.iterators[0]}, whose next value {_DRAW_REMEDY}")
    numbering, outcomes, changed = _Numbering(), [], []
    measured: set[int] = set()
    plain_length = len

    def length(value: Any) -> int:
        frame: Any = sys._getframe(1)
        if is_users(frame.f_back if frame.f_code.co_name == "symbolic_len" else frame):
            measured.add(id(value))
        return plain_length(value)

    state = {name: x.detach() for name, x in named_tensors(model).items()}  # on the stand-ins' memory
    with contextlib.ExitStack() as undo:
        for number in range(2):
            inputs = [x.clone() for x in tensors]
            for index, x in enumerate(inputs):
                numbering.give(x, ("input", index), frozenset([number]))
            for name, x in state.items():  # the program follows the buffers that change
                numbering.give(x, ("state", name), frozenset([number] if name in trained else []))
            call, reads = arguments.around(inputs), Reads(model)
            if number and first.clock_line:
                undo.enter_context(much_later((place.before, place.put) for place in first.places))
            undo.callback(reads.restore)
            with (
                tracer.observed_by(numbering.note),
                patch.object(builtins, "len", length),
                reads.noting(call),
            ):
                results = Results(run(call), call)
            described = [numbering.describe(x) for x in (*results.take_tensors(), *state.values())]
            outcomes.append((results.nest, results.changes, [(x, runs - {number}) for x, runs in described]))
            changed.append(reads.changed())
        if unsettled := [place for place in changed[1] if not _is_settled(place, numbering, measured)]:
            raise _refusal(unsettled)
        if outcomes[0] != outcomes[1] and changed[0]:
            raise _refusal(changed[0])
        if outcomes[0] != outcomes[1] and first.clock_line:
            raise UnsupportedError(
                f"forward computes with the time or the system's random bytes, from {first.clock_line}, "
                "which would be compiled in; read them outside forward, and pass a tensor"
            )
