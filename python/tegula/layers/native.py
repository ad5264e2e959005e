"""Calling the C library's layers."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from numpy.typing import ArrayLike

from tegula import _turns
from tegula._library import Arena, check, ffi, lib
from tegula.arrays import Array, array_fields, view

turn = threading.RLock()
os.register_at_fork(before=turn.acquire, after_in_parent=turn.release, after_in_child=turn.release)


class _InTurn:
    """`lib`, for one thread at a time: a C tree serves only one, and any two trees may share a layer."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(lib, name)

        def call(*arguments: Any) -> Any:
            with turn:
                return function(*arguments)

        setattr(self, name, call)
        return call


locked = _InTurn()


@cache
def _releaser(forks: int) -> Callable[[Any], None]:
    def release(pointer: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # A forked child has none of the library's threads, and would wait for them for ever.
        if not is_finalizing() and forks == _turns.forks:
            with turn:
                lib.tg_layer_release(pointer)

    return release


def owning(layer: Any) -> Any:
    """The same pointer, which drops a reference when it is collected. A tree has thousands, and a `Handle`
    takes longer to make and to close than a layer does."""
    return ffi.gc(layer, _releaser(_turns.forks))


def as_struct(arena: Arena, value: ArrayLike) -> Any:
    return arena.array("tg_array", [array_fields(arena, "x", value)])


def take(function: Callable[..., int], *arguments: Any, then: tuple[Any, ...] = ()) -> Array:
    """The array that a function hands over after its arguments. It is released with its last view."""
    struct = ffi.gc(ffi.new("tg_array *"), lib.tg_array_release)
    check(function(*arguments, struct, *then))
    return view(struct[0], struct)
