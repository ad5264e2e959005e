"""What a capture knows of the tensors that depend on no input and no weight, such as a loop's counter."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

from tegula.torch._tracer import Tracer

aten = torch.ops.aten

_CONJUNCTIONS = aten.logical_and.default, aten.bitwise_and.Tensor, aten.__and__.Tensor
_KEEPS_TRUTH = aten.clone.default, aten.reshape.default, aten.view.default


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def known_elements(tracer: Tracer, x: Tensor) -> Tensor | None:
    node = tracer.node_of(x)
    with outside_capture():
        known = tracer.known.values([node])
    return None if known is None else known[0]


def known_truth(tracer: Tracer, x: Tensor) -> bool | None:
    """A constant may bound a loop that values can end sooner, so one false term is enough."""

    def truth(node: Any) -> bool | None:
        if (known := tracer.known.values([node])) is not None:
            return bool(known[0].item())
        return False if node.target in _CONJUNCTIONS and False in map(truth, node.args) else None

    whole = tracer.node_of(x)
    with outside_capture():
        return truth(whole)


def _terms(node: Any) -> list[fx.Node]:
    if node.target in _CONJUNCTIONS:
        return [term for part in node.args for term in _terms(part)]
    return _terms(node.args[0]) if node.target in _KEEPS_TRUTH else [node]


def most_trips(
    tracer: Tracer,
    first: Sequence[Tensor],
    before: Sequence[Tensor],
    after: Sequence[Tensor],
    goes_on: Tensor,
    limit: int,
) -> int | None:
    """The trips after which a loop's counters end it. The body takes `before`, and gives the last two."""
    known, terms = tracer.known, _terms(tracer.node_of(goes_on))
    carried, sources, nexts = ([tracer.node_of(x) for x in state] for state in (before, first, after))
    is_counter = [not x.is_floating_point() or x.numel() == 1 for x in before]
    count, truths = 0, [True]
    with outside_capture():
        while truths and all(truths) and count < limit:
            count += 1
            values = [known.values([x]) if may else None for x, may in zip(sources, is_counter, strict=True)]
            is_counter, sources = [value is not None for value in values], nexts
            for node, value in zip(carried, values, strict=True):
                known.constants.pop(node, None)
                known.constants.update({} if value is None else {node: value[0]})
            truths = [bool(value[0]) for term in terms if (value := known.values([term])) is not None]
    for node in carried:
        known.constants.pop(node, None)
    return None if all(truths) else count
