"""What other operators do with the axes of selections. One that is not known here is refused."""

import dataclasses
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from tegula.torch._builder import Operand, Value
from tegula.torch._control.counts import Counts, Number, Selection
from tegula.torch._control.step import HARMLESS, ON_SELECTIONS, Step, handles
from tegula.torch._operators.grouped import first_rows_times
from tegula.torch._operators.losses import MEAN, NONE, ctc_loss

_MOVES = re.compile(
    r"to|_to_copy|type_as|clone|contiguous|detach|alias|lift_fresh_copy|copy|fill|zero|permute|transpose|t|mT"
    r"|numpy_T|swapaxes|movedim|moveaxis|unsqueeze|stack|expand|expand_as|broadcast_to|broadcast_tensors|where"
    r"|masked_fill|add|sub|rsub|neg|tril|triu|.*_like|new_.*|zeros|ones|full|empty|rand|randn|randint|arange|eye"
    r"|upstream|custom_gradient|unknown|recompute|serial"
)
_ELEMENT_WISE = re.compile(
    r"(alpha_)?dropout|.*elu6?|silu|mish|hard(tanh|swish|sigmoid|shrink)|soft(plus|shrink)|log_sigmoid|threshold"
    r"|isclose|isfinite|greater(_equal)?|less(_equal)?|not_equal|multiply|divide|subtract|absolute|__(and|or|xor)__"
    r"|uniform|normal(_functional)?|bernoulli|special_(expit|erf|log1p|expm1|xlogy|logit)"
)
_DIVIDES = re.compile(r"div|divide|floor_divide|remainder|fmod")
# These treat each index of the first axis apart.
_BY_ROWS = re.compile(
    r"(layer|rms|group)_norm|conv(_transpose)?\dd|convolution|(adaptive_)?(max|avg)_pool\dd|upsample_.*|pad"
    r"|constant_pad_nd|pairwise_distance|scaled_dot_product_attention|feature_dropout|pixel_(un)?shuffle|bilinear"
)
# These work along other axes than those that they name.
_ACROSS_OTHER_AXES = re.compile(r"diag|renorm|weight_norm|unique|tile")
_LOWEST, _HIGHEST = -math.inf, math.inf
# What leaves a reduction or a scan as it is.
_NEUTRAL = {
    name: number
    for names, number in {
        "sum nansum count_nonzero any _is_any_true cumsum cosine_similarity repeat_interleave": 0,
        "prod all _is_all_true cumprod": 1,
        "amax max argmax logsumexp logcumsumexp softmax _softmax log_softmax _log_softmax": _LOWEST,
        "amin min argmin": _HIGHEST,
    }.items()
    for name in names.split()
}


def _axes(step: Step, x: Selection) -> set[int]:
    """Those that the operator works along."""
    given = step["dims"] if step["dim"] is None else step["dim"]
    listed = [given] if isinstance(given, int) else given or range(x.ndim)
    return {axis % max(x.ndim, 1) for axis in listed}


def _is_along_selection(step: Step) -> bool:
    return any(_axes(step, x) & x.sizes.keys() for x in step.operands)


def _at_least(count: Tensor, least: int) -> None:
    torch._assert_async(count >= least, f"it needs at least {least} selected element{'s' * (least > 1)}")


def _extent(counts: Counts, x: Selection, axes: Any) -> Operand:
    return counts.value(sympy.Mul(*map(x.size, axes)))


def _reduce(step: Step, neutral: float, least: int = 0) -> Any:
    def filled(x: Selection) -> Selection:
        if x.dtype.is_floating_point or math.isfinite(neutral):
            return step.counts.filled(x, neutral)
        lowest, highest = (
            (0, 1) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
        return step.counts.filled(x, lowest if neutral < 0 else highest)

    if least:
        step.counts.run(_at_least, _extent(step.counts, step["self"], _axes(step, step["self"])), least)
    return step.sealed(step.each(filled).build())


def by_default(step: Step) -> Any:
    name, counts = step.name, step.counts
    if _DIVIDES.fullmatch(name) and not step.fake.dtype.is_floating_point:
        return step.filled(1, 1).build()
    if _MOVES.fullmatch(name):
        return step.independent(is_linear=True)
    if (
        torch.Tag.pointwise in step.op.tags
        or _ELEMENT_WISE.fullmatch(name)
        or (name in ("max", "min") and step["other"])
    ):
        return step.independent()
    if name == "one_hot":
        return step.filled(0).build()
    is_by_rows = _BY_ROWS.fullmatch(name) or (name == "batch_norm" and not step["training"])
    if (
        is_by_rows
        and all(x.sizes.keys() <= {0} for x in step.operands)
        and step.sizes == step.operands[0].sizes
    ):
        spanned = len(step["normalized_shape"] or ()) or (2 if "attention" in name else 1)
        if step.operands[0].ndim > spanned:
            return step.independent()
    if name == "cdist" and all(x.ndim - 1 not in x.sizes for x in step.operands):
        return step.sealed(step.filled(HARMLESS).build())
    if "reduction" in step.arguments and re.search("loss|entropy|kl_div", name):
        return _loss(step)
    has_axes = step.arguments.keys() & {"dim", "dims"} and not _ACROSS_OTHER_AXES.search(name)
    if has_axes and not _is_along_selection(step):
        return step.each(lambda x: x if x.dtype.is_floating_point else counts.filled(x, 0)).independent()
    flattens = name in ("argmax", "argmin", "repeat_interleave") and step["dim"] is None
    if flattens and step["self"].sizes.keys() - {0}:
        raise step.refusal()
    if name in _NEUTRAL and not isinstance(step["repeats"], Selection):
        return _reduce(step, _NEUTRAL[name], int(bool(re.fullmatch("(a|arg)?(max|min)", name))))
    if name in ("linalg_vector_norm", "norm") and (step["ord"] or step["p"] or 0) >= 0:
        return _reduce(step, 0)
    raise step.refusal()


@handles(ON_SELECTIONS, "sort argsort topk")
def sort(step: Step) -> Any:
    """The devices' sort is stable, and takes NaN for the largest."""
    if not _is_along_selection(step):
        return step.build()
    return _reduce(
        step,
        _LOWEST if step["descending"] or step["largest"] else math.nan,
        step["k"] if isinstance(step["k"], int) else 0,
    )


def _mean(x: Tensor, count: Tensor, axes: Sequence[int], keeps: bool, dtype: torch.dtype) -> Tensor:
    return (x.sum(axes, keeps, dtype=torch.float32) / count).to(dtype)


@handles(ON_SELECTIONS, "mean")
def mean(step: Step) -> Any:
    counts, x = step.counts, step["self"]
    axes = sorted(_axes(step, x))
    if not _is_along_selection(step):
        return step.build()
    return counts.run(
        _mean, counts.filled(x, 0), _extent(counts, x, axes), axes, bool(step["keepdim"]), step.fake.dtype
    )


def _spread(
    x: Tensor, is_live: Tensor, count: Tensor, axes: Sequence[int], correction: float, is_root: bool
) -> Tensor:
    centred = (x.float() - x.sum(axes, True, dtype=torch.float32) / count).where(is_live, 0)
    freedom = (count - correction).clamp(min=0)
    if is_root:
        return (torch.linalg.vector_norm(centred, 2, axes) / freedom.sqrt()).to(x.dtype)
    return (centred.square().sum(axes) / freedom).to(x.dtype)


def _reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape)


@handles(ON_SELECTIONS, "var std")
def variance(step: Step) -> Any:
    counts, x = step.counts, step["self"]
    if not _is_along_selection(step):
        return step.build()
    axes = sorted(_axes(step, x))
    correction = next((float(n) for n in (step["correction"], step["unbiased"]) if n is not None), 1.0)
    operands = counts.filled(x, 0), counts.live(x), _extent(counts, x, axes)
    return counts.run(
        _reshaped, counts.run(_spread, *operands, axes, correction, step.name == "std"), step.shape
    )


def _total(x: Tensor) -> Tensor:
    return x.sum()


@handles(ON_SELECTIONS, "ctc_loss")
def ctc_of_selected_targets(step: Step) -> Any:
    """Speech models drop the labels' padding, and pass the rest end to end."""
    counts, targets = step.counts, step["targets"]
    if targets.ndim != 1 or any(x.sizes for x in step.operands if x is not targets):
        raise step.refusal()
    arguments = step.given(targets=counts.filled(targets, 0)).arguments.values()
    return counts.run(ctc_loss, *arguments, counts.value(targets.size(0)))


def _loss(step: Step) -> Any:
    counts, (scores, *others) = step.counts, step.operands
    is_of_classes = bool(re.search("nll_loss(_nd|2d)?$|^cross_entropy|multi.*margin", step.name))
    class_axis = min(scores.ndim - 1, 1)
    if "ctc" in step.name or (is_of_classes and class_axis in scores.sizes):
        raise step.refusal()
    if "ignore_index" in step.arguments and not step["target"].dtype.is_floating_point:
        return step.filled(0, step["ignore_index"]).build()
    sizes = [scores.size(axis) for axis in range(scores.ndim) if not is_of_classes or axis != class_axis]
    if re.search("cosine|triplet", step.name):
        if scores.ndim - 1 in scores.sizes:
            raise step.refusal()
        sizes.pop()
    elif not is_of_classes:
        widest = max([scores, *others], key=lambda x: (x.ndim, math.prod(x.shape)))
        sizes = [widest.size(axis) for axis in range(widest.ndim)]
        if torch.broadcast_shapes(*(x.shape for x in step.operands)) != widest.shape:
            raise step.refusal()
    fake = dataclasses.replace(step.fake, shape=torch.Size(map(counts.capacity, sizes)))
    unreduced = dataclasses.replace(step, fake=fake).given(reduction=NONE).filled(HARMLESS).build()
    losses = counts.filled(Selection(unreduced, {i: n for i, n in enumerate(sizes) if n.free_symbols}), 0)
    if step["reduction"] != MEAN:
        return losses.operand if step["reduction"] == NONE else counts.run(_total, losses)
    axes = list(range(losses.ndim))
    return counts.run(_mean, losses, _extent(counts, losses, axes), axes, False, step.fake.dtype)


@handles(ON_SELECTIONS, "loss")
def marked_loss(step: Step) -> Any:
    return step.filled(0).build()


def product_of_live_rows(step: Step) -> Any:
    """Rows times a matrix, where only the first rows are live."""
    counts, b = step.counts, step.counts.builder
    if (
        step.name not in ("linear", "matmul", "mm", "addmm")
        or step["alpha"] not in (None, 1)
        or step["beta"] not in (None, 1)
    ):
        return NotImplemented
    x, matrix, *bias = [*step.operands[1:], step["self"]] if step.name == "addmm" else step.operands
    is_plain = x.ndim < 2 or matrix.ndim != 2 or not x.dtype.is_floating_point or not math.prod(x.shape)
    if (
        is_plain
        or matrix.sizes
        or x.sizes.keys() != {0}
        or any(y.sizes for y in bias)
        or not math.prod(step.shape)
    ):
        return NotImplemented
    size = sympy.Mul(*map(x.size, range(x.ndim - 1)))
    count = counts.value(size)
    b.result = Value("", step.shape, step.fake.dtype)
    y = Value(first_rows_times(b, x.operand, matrix.operand, count, step.name == "linear"), b.shape, b.dtype)
    if not bias:
        return y
    y = dataclasses.replace(y, name=b.op("Add", y, b.cast(bias[0].operand)))
    return step.sealed(y)


@handles(ON_SELECTIONS, "linear matmul mm bmm mv dot addmm addmv baddbmm einsum outer inner tensordot")
def product(step: Step) -> Any:
    built = product_of_live_rows(step)
    return step.sealed(step.filled(0).build()) if built is NotImplemented else built


def _regrouped(
    x: Tensor, sizes: Sequence[Tensor], shape: Sequence[int], new_sizes: Sequence[Tensor]
) -> Tensor:
    """Its first axes take the shape, with their live elements in the same order."""
    order: Any = torch.zeros((), dtype=torch.int64)
    for capacity, size in zip(shape, new_sizes, strict=True):
        order = order[..., None] * size + torch.arange(capacity)
    places, stride = torch.zeros_like(order), 1
    for capacity, size in zip(x.shape[len(sizes) - 1 :: -1], reversed(sizes), strict=True):
        places, stride = places + order % size.clamp(min=1) * stride, stride * capacity
        order = order // size.clamp(min=1)
    return x.flatten(0, len(sizes) - 1)[places]


@handles(ON_SELECTIONS, "view view_as reshape reshape_as _unsafe_view ravel flatten unflatten squeeze")
def reshape(step: Step) -> Any:
    counts, x = step.counts, step["self"]
    y = Selection(Value("", step.shape, x.dtype), step.sizes)

    def layout(z: Selection) -> list[Any]:
        return [
            (sympy.Mul(*map(z.size, range(axis))), z.sizes[axis].free_symbols) for axis in sorted(z.sizes)
        ]

    if layout(x) == layout(y) and math.prod(x.shape) == math.prod(y.shape):
        return counts.run(_reshaped, x, y.shape)
    old, new = ([z.size(axis) for axis in range(z.ndim)] for z in (x, y))
    while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
        del old[-1], new[-1]
    if not old or not new:
        raise step.refusal()
    sizes, new_sizes = (list(map(counts.value, each)) for each in (old, new))
    return step.sealed(counts.run(_regrouped, x, sizes, y.shape[: len(new)], new_sizes))


def _joined(pieces: Sequence[Tensor], sizes: Sequence[Tensor], axis: int, capacity: int) -> Tensor:
    places = order = torch.arange(capacity)
    end: Any = 0
    for piece, size in zip(pieces[:-1], sizes, strict=False):
        end = end + size
        places = places + (order >= end) * (piece.shape[axis] - size)
    whole = torch.cat(list(pieces), axis)
    return whole.index_select(axis, places.clamp(0, whole.shape[axis] - 1))


@handles(ON_SELECTIONS, "cat concat concatenate")
def concatenate(step: Step) -> Any:
    counts, axis = step.counts, step["dim"] % len(step.shape)
    pieces = [x for x in step.operands if x.ndim == len(step.shape)]
    if (
        not any(axis in x.sizes for x in pieces[:-1])
        and sum(x.shape[axis] for x in pieces) == step.shape[axis]
    ):
        return step.build()
    sizes = [counts.value(x.size(axis)) for x in pieces]
    return step.sealed(counts.run(_joined, pieces, sizes, axis, step.shape[axis]))


def _span(size: Tensor, start: Tensor, stop: Tensor, step: int) -> list[Tensor]:
    """The first index and the length of a slice."""
    start, stop = (torch.where(n < 0, n + size, n).clamp(min=0).minimum(size) for n in (start, stop))
    return [start, ((stop - start).clamp(min=0) + step - 1) // step]


def _sliced(x: Tensor, axis: int, start: Tensor, step: int, capacity: int) -> Tensor:
    return x.index_select(axis, (start + torch.arange(capacity) * step).clamp(max=x.shape[axis] - 1))


@handles(ON_SELECTIONS, "slice")
def take_slice(step: Step) -> Any:
    counts, x, stride = step.counts, step["self"], step["step"]
    axis, bounds = (
        step["dim"] % x.ndim,
        (step["start"] or 0, sys.maxsize if step["end"] is None else step["end"]),
    )
    if axis not in x.sizes and not any(isinstance(n, Number) for n in bounds):
        return step.build()
    if bounds == (0, sys.maxsize) and stride == 1:
        return x.operand
    ends = [counts.value(n.expression) if isinstance(n, Number) else torch.tensor(n) for n in bounds]
    start, length = counts.run(_span, counts.value(x.size(axis)), *ends, stride)
    counts.define(step.fake.shape[axis], length, -(-x.shape[axis] // stride))
    return step.sealed(counts.run(_sliced, x, axis, start, stride, step.shape[axis]))


@handles(ON_SELECTIONS, "split_with_sizes")
def split(step: Step) -> Any:
    """Any piece may be the whole."""
    counts, x = step.counts, step["self"]
    axis, pieces, start = step["dim"] % x.ndim, [], sympy.S.Zero
    if axis not in x.sizes and not any(isinstance(size, Number) for size in step["split_sizes"]):
        return step.build()
    for fake in step.fake:
        counts.bound(size := counts.expression(fake.shape[axis]), x.shape[axis])
        piece = counts.run(_sliced, x, axis, counts.value(start), 1, counts.capacity(size))
        pieces.append(counts.sealed(Selection(piece, counts.sizes(fake))))
        start += size
    return pieces


@handles(ON_SELECTIONS, "repeat")
def repeat(step: Step) -> Any:
    """A selection can be repeated along its other axes, and anything along a new one."""
    x, repeats = step["self"], step["repeats"][-step["self"].ndim :]
    if any(repeats[axis] != 1 for axis in x.sizes):
        raise step.refusal()
    return step.independent(is_linear=True)
