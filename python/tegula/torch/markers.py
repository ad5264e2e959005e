"""Functions for a model's `forward`. Outside Tegula they are plain PyTorch, so the model still runs there."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tegula.errors import InvalidError

_is_capturing = contextvars.ContextVar[bool | None]("is_capturing", default=None)
_scope = contextvars.ContextVar("scope", default="")
_noted_losses: contextvars.ContextVar[list[Tensor]] = contextvars.ContextVar("noted_losses")

# Each passes its tensor on, and leaves a node in the captured graph.
_library = torch.library.Library("tegula", "DEF")
for _schema in (
    "loss(Tensor x)",
    "print(Tensor x, str title, bool prints_gradient)",
    "recompute(Tensor x)",
    "region(Tensor x, bool begins)",
    "serial(Tensor x, str axis, int count)",
    "block(Tensor x, str? user_id, int? ipu_id)",
    "scope(Tensor x, str name)",
):
    _name = _library.define(_schema + " -> Tensor")
    _library.impl(_name, lambda x, *_settings: x.clone(), "CompositeExplicitAutograd")


def _open_loop(state: list[Tensor], *_settings: Any) -> list[Tensor]:
    """The trip, whether it is made, and the state."""
    trip, running = (state[0].new_empty((), dtype=dtype) for dtype in (torch.int64, torch.bool))
    return [trip, running, *(x.clone() for x in state)]


def _close_loop(
    _running: Tensor, _goes_on: Tensor | None, state: list[Tensor], slices: list[Tensor], count: int
) -> list[Tensor]:
    return [*(x.clone() for x in state), *(x.expand(count, *x.shape).contiguous() for x in slices)]


# These are for `_autograd`, `_buffers`, `_control.loops` and `host_functions`.
for _schema, _function in {
    "alias(Tensor x) -> Tensor": torch.clone,
    "upstream(Tensor result) -> Tensor": torch.empty_like,
    "unknown(Tensor like, str cause) -> Tensor": lambda like, _cause: torch.empty_like(like),
    "replica_mean(Tensor x) -> Tensor": torch.clone,
    "replace(Tensor? old, Tensor new, str name) -> Tensor": lambda _old, new, _name: new.clone(),
    "host(Tensor[] inputs, Tensor[] forms, Tensor holder, int key, str name, bool needs_gradient)"
    " -> Tensor[]": lambda _inputs, forms, *_rest: [form.clone() for form in forms],
    "custom_gradient(Tensor[] results, Tensor[] upstreams, Tensor[] operands, Tensor[] gradients,"
    " bool is_hook) -> Tensor[]": lambda results, *_rest: [result.clone() for result in results],
    "open_loop(Tensor[] state, int? count, Tensor? condition, int kept) -> Tensor[]": _open_loop,
    "close_loop(Tensor running, Tensor? goes_on, Tensor[] state, Tensor[] slices, int count)"
    " -> Tensor[]": _close_loop,
}.items():
    _library.impl(_library.define(_schema), _function, "CompositeExplicitAutograd")


@contextlib.contextmanager
def capturing(is_on: bool = True) -> Iterator[None]:
    """False pauses a capture, for code that is no part of `forward`."""
    token = _is_capturing.set(is_on)
    try:
        yield
    finally:
        _is_capturing.reset(token)


@contextlib.contextmanager
def noting_losses() -> Iterator[list[Tensor]]:
    """Collects what `identity_loss` marks while the model runs in PyTorch."""
    token = _noted_losses.set([])
    try:
        yield _noted_losses.get()
    finally:
        _noted_losses.reset(token)


def isRunningOnIpu() -> bool:
    """Whether `forward` is being captured for the devices."""
    return _is_capturing.get() is True


def is_capture_paused() -> bool:
    return _is_capturing.get() is False


def identity_loss(x: Tensor, reduction: str | int) -> Tensor:
    """Marks `x` as the loss, and gives it reduced by "sum", "mean" or "none" (which trains as a sum)."""
    if reduction in ("sum", 0):
        x = x.sum()
    elif reduction in ("mean", 1):
        x = x.mean()
    elif reduction not in ("none", 2):
        raise InvalidError(f"the reduction {reduction!r} is not 'sum', 'mean' or 'none'")
    _noted_losses.get([]).append(x)
    return torch.ops.tegula.loss(x) if isRunningOnIpu() else x


def ipu_print_tensor(tensor: Tensor, title: str = "", print_gradient: bool = True, **_format: Any) -> Tensor:
    """Prints a tensor from the device, on standard error. The result must be used, or nothing is printed."""
    return torch.ops.tegula.print(tensor, title, print_gradient) if isRunningOnIpu() else tensor


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Stashes these tensors. What lies between them and the checkpoint before is recomputed."""

    def mark(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return type(x)(map(mark, x))
        return torch.ops.tegula.recompute(x) if isRunningOnIpu() else x

    return mark(tensors[0] if len(tensors) == 1 else tensors)


class NameScope(contextlib.AbstractContextManager[None]):
    """Puts a name into those that `getTensorNames` gives for the operators within."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise InvalidError(f"NameScope takes a string, not a {type(name).__name__}")
        self._name = name

    def __enter__(self) -> None:
        self._announce(f"{_scope.get()}/{self._name}")

    def __exit__(self, *_exception: object) -> None:
        self._announce(_scope.get().removesuffix(f"/{self._name}"))

    @staticmethod
    def _announce(scope: str) -> None:
        _scope.set(scope)
        if isRunningOnIpu():
            torch.ops.tegula.scope(torch.zeros(()), scope[1:])


def mark_recomputed_region(begins: bool) -> None:
    if isRunningOnIpu():
        torch.ops.tegula.region(torch.zeros(()), begins)


def begin_block(user_id: str | None, ipu_id: int | None) -> None:
    if isRunningOnIpu():
        torch.ops.tegula.block(torch.zeros(()), user_id, ipu_id)
