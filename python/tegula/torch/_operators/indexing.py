"""Reading at indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tegula.errors import UnsupportedError
from tegula.torch._builder import Builder, Operand, Value, numbered
from tegula.torch._operators.custom_gradients import with_gradient
from tegula.torch._operators.table import composite, rule

aten = torch.ops.aten


_MEAN, _MAX = 1, 2  # of an embedding bag's modes
# ONNX's operators count a negative index from the end, and most of PyTorch's take none.
FROM_START: dict[str, Any] = {"tegula.from_start": 1}


def _checked(indices: Tensor, size: int) -> Tensor:
    """The same indices, by way of a lookup that fails unless they are from 0 to size - 1."""
    return torch.arange(size).index_select(0, indices.flatten()).reshape(indices.shape)


def is_mask(indices: Operand) -> bool:
    return indices.dtype in (torch.bool, torch.uint8)


@rule("embedding")
def embedding(b: Builder, table: Operand, indices: Operand, padding: int, scales_by_frequency: bool) -> Any:
    if scales_by_frequency:
        return NotImplemented
    return b.op("Gather", table, indices, **{"tegula.padding_index": max(padding, -1)}, **FROM_START)


@composite("embedding")
def embedding_scaled_by_frequency(table: Tensor, indices: Tensor, padding: int, scales: bool) -> Tensor:
    rows, flat = aten.embedding(table, indices, padding), indices.flatten()
    counts = torch.zeros(len(table)).index_add(0, flat, torch.ones(len(flat)))[indices]
    return with_gradient(rows.detach(), rows, lambda g: g / counts[..., None]) if scales else rows


@composite("embedding_renorm")
def renormalized_rows(table: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    rows = table.index_select(0, indices.flatten())
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    return table.index_copy(
        0, indices.flatten().long(), rows * (most / (norms + 1e-7)).where(norms > most, 1)
    )


@rule("index_select")
def index_select(b: Builder, x: Operand, axis: int, indices: Operand) -> str:
    return b.reshape(b.op("Gather", b.with_axis(x), indices, axis=axis, **FROM_START))


@rule("gather")
def gather(b: Builder, x: Operand, axis: int, indices: Operand) -> str:
    return b.reshape(b.op("GatherElements", b.with_axis(x), b.with_axis(indices), axis=axis, **FROM_START))


@rule("take")
def take(b: Builder, x: Operand, indices: Operand) -> str:
    return b.op("Gather", b.reshape(x, [x.numel()]), indices)


def _picked(b: Builder, x: Operand, places: Tensor) -> str:
    """For an operator that only picks elements. `places` is what it makes of their numbers."""
    return b.op("Gather", b.reshape(x, [x.numel()]), places)


rule("unfold")(lambda b, x, axis, size, step: _picked(b, x, numbered(x).unfold(axis, size, step)))
rule("diagonal")(
    lambda b, x, offset, first, second: _picked(b, x, numbered(x).diagonal(offset, first, second))
)


@rule("index _unsafe_index")
def index(b: Builder, x: Operand, indices: Sequence[Operand | None]) -> Any:
    given = [(axis, at) for axis, at in enumerate(indices) if at is not None]
    if len(given) == 1 and not is_mask(given[0][1]):
        return b.op("Gather", x, given[0][1], axis=given[0][0])
    if any(isinstance(at, Value) for _axis, at in given):
        return NotImplemented
    return _picked(b, x, aten.index(numbered(x), indices))


@composite("index _unsafe_index")
def index_as_one_axis(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {axis: at for axis, at in enumerate(indices) if at is not None}
    axes = list(given)
    flat: Any = 0
    for axis, at in given.items():
        flat = flat * x.shape[axis] + torch.arange(x.shape[axis])[at]  # which checks the range
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # axes that lie apart go to the front
    moved = x.movedim(axes, list(range(first, first + len(axes)))).flatten(first, first + len(axes) - 1)
    return moved[(slice(None),) * first + (flat,)]


@composite("one_hot")
def one_hot(indices: Tensor, classes: int) -> Tensor:
    return (_checked(indices, classes)[..., None] == torch.arange(classes)).long()


def _first_largest(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """In each bag and column. Unlike in a scatter's maximum, one that only ties gets no gradient."""
    given, end = rows.detach(), len(rows)
    largest = given.new_full([count, rows.shape[1]], -torch.inf).index_reduce(0, bags, given, "amax")
    numbers = torch.arange(end)[:, None]
    leading = numbers.where((given == largest[bags]) | given.isnan(), end)
    first = leading.new_full(largest.shape, end).index_reduce(0, bags, leading, "amin")
    return rows.gather(0, first.clamp(max=end - 1)).where(first < end, 0)


@composite("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_by_frequency: bool,
    mode: int,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None = None,
) -> Any:
    """The library joins the lookup and the sums, so that the rows are never stored."""
    if scales_by_frequency:
        raise UnsupportedError(
            "Tegula lacks aten.embedding_bag with scale_grad_by_freq; leave that argument out"
        )
    ends = torch.cat([offsets[1:], offsets.new_full([1], len(indices))])
    torch._assert_async((offsets <= ends).all(), "its offsets must ascend, and not pass the indices' end")
    bags, count = (
        torch.bucketize(torch.arange(len(indices)), offsets, right=True) - 1,
        len(offsets) - has_last_offset,
    )
    is_padded = padding is not None and padding >= 0
    if is_padded:
        bags = bags.where(indices != padding, count)
    rows = aten.embedding(table, indices)
    total = count + (is_padded or has_last_offset)  # with one for what is in no bag
    if mode == _MAX and len(indices):
        result = _first_largest(rows, bags, total)
    else:
        result = rows.new_zeros(total, rows.shape[1]).index_add(
            0, bags, rows if weights is None else rows * weights[:, None]
        )
    if mode == _MEAN:
        result = (
            result / torch.zeros(total).index_add(0, bags, torch.ones(len(indices))).clamp(min=1)[:, None]
        )
    return result[:count], None, None, None
