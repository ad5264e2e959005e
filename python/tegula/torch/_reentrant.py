"""A custom backward pass that itself calls `backward`, as reversible layers and hand-made checkpoints do.

It computes a part of the model again, and autograd adds to the gradients of whatever that part reads. Those
of the pass's own tensors go to their `grad`. Those of parameters are collected, and join what it returns."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from tegula.errors import UnsupportedError
from tegula.torch._tensors import leaves_of

Gradients = list[tuple[Tensor, Tensor]]  # each after its tensor

_collected: contextvars.ContextVar[Gradients | None] = contextvars.ContextVar("collected", default=None)


@contextlib.contextmanager
def collecting_gradients() -> Iterator[Gradients]:
    """Around a custom backward pass."""
    collected: Gradients = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def _leaves_behind(roots: Sequence[Tensor]) -> list[Tensor]:
    leaves = {id(x): x for x in roots if x.is_leaf}
    waiting: list[Any] = [x.grad_fn for x in roots]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += (edge for edge, _index in node.next_functions)
            if hasattr(node, "variable"):
                leaves[id(node.variable)] = node.variable
    return list(leaves.values())


def backward(differentiate: Callable[..., Any], roots: Any, keywords: dict[str, Any]) -> None:
    """Takes the arguments of either `backward`, and what stands for `autograd.grad`."""
    if (collected := _collected.get()) is None:
        raise UnsupportedError("forward calls backward, which cannot be compiled; use autograd.grad")
    roots, upstreams = leaves_of([roots]), keywords.get("gradient", keywords.get("grad_tensors"))
    leaves = _leaves_behind(roots) if keywords.get("inputs") is None else leaves_of([keywords["inputs"]])
    gradients = differentiate(
        roots, leaves, upstreams, retain_graph=True, create_graph=False, allow_unused=True
    )
    for x, gradient in zip(leaves, gradients, strict=True):
        if gradient is None:
            continue
        if isinstance(x, nn.Parameter) or not isinstance(x, FakeTensor):
            collected.append((x, gradient))
        else:
            x.grad = gradient.clone() if x.grad is None else x.grad + gradient
