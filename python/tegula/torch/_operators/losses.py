"""Losses. Those that are not here come from PyTorch's decompositions."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tegula.errors import UnsupportedError
from tegula.torch._builder import Builder, ClassLoss, Operand, Value
from tegula.torch._operators.table import composite, rule
from tegula.torch._tracer import CALL

NONE, MEAN, SUM = range(3)
IGNORED_LABEL = -100
_LOSS_NAME = re.compile(r"_loss|cross_entropy|kl_div")


def _is_loss(node: fx.Node) -> bool:
    """Whether it gives the result of one of PyTorch's losses, some of which are several operators."""
    call = node.meta[CALL]
    if _LOSS_NAME.search(call[1]):
        # The detach that ends a no_grad region has its operand's meta.
        users = (user for user in node.users if user.target is not torch.ops.aten.detach.default)
        return all(user.meta.get(CALL) != call for user in users)
    return str(node.target).startswith("aten.") and bool(_LOSS_NAME.search(str(node.target)))


def refuse_weighted_loss(b: Builder, node: fx.Node, result: Value) -> None:
    """In a loop's body. A mean whose divisor is data is taken over the whole step, for each trip apart."""
    origin = b.graph.origin(result.name, "Identity", "Reshape", "Cast")
    last = b.graph.producers.get(origin)
    divides = last is not None and last.op_type == "Div" and last.inputs[1] not in b.graph.constants
    if _is_loss(node) and not result.ndim and (origin in b.divisors or divides):
        raise UnsupportedError("a loop's body takes a mean over the labels that count")


def note_loss(b: Builder, node: fx.Node, result: Value) -> None:
    if not _is_loss(node):
        return
    b.losses.append(result)
    op: Any = node.target
    schema = op._schema.arguments
    given = {x.name: x.default_value for x in schema} | dict(
        zip((x.name for x in schema), node.args, strict=False)
    )
    if op.overloadpacket is torch.ops.aten.mean or (given | node.kwargs).get("reduction") == MEAN:
        b.mean_losses.add(result)


def _divisor(b: Builder, labels: str, dtype: torch.dtype, weight: Operand | None, ignored: int) -> str:
    is_ignored = b.op("Equal", labels, b.cast(ignored, dtype))
    counts = b.cast(1, torch.float32)
    if weight is not None:
        classes = b.op("Where", is_ignored, b.cast(0, dtype), labels)
        counts = b.op("Gather", b.cast(weight, torch.float32), classes)
    return b.op("ReduceSum", b.op("Where", is_ignored, b.cast(0, torch.float32), counts), keepdims=0)


def _class_loss(
    b: Builder,
    kind: str,
    scores: Operand,
    labels: Operand,
    weight: Operand | None,
    reduction: int,
    ignored: int,
) -> str:
    batched = b.reshape(b.cast(scores), [1, *scores.shape] if scores.ndim == 1 else scores.shape)
    if labels.dtype == torch.uint8:
        labels = Value(b.name(b.cast(labels, torch.int64)), tuple(labels.shape), torch.int64)
    indices = b.with_axis(labels)
    op_type = "SoftmaxCrossEntropyLoss" if kind == "cross-entropy" else "NegativeLogLikelihoodLoss"
    name = ("none", "mean", "sum")[reduction]
    divisor = _divisor(b, indices, labels.dtype, weight, ignored) if reduction == MEAN else None
    loss = b.op(op_type, batched, indices, b.cast(weight), reduction=name, ignore_index=ignored)
    if divisor and b.has_whole_batch:  # the library gives a micro-batch with no labels a mean of 0
        loss = b.op("Where", b.op("Equal", divisor, b.cast(0, torch.float32)), b.cast(torch.nan), loss)
    if divisor:
        b.divisors[loss] = divisor
    if reduction == MEAN and weight is None and scores.ndim > 1:
        if ignored != IGNORED_LABEL:
            is_ignored = b.op("Equal", indices, b.cast(ignored, labels.dtype))
            indices = b.op("Where", is_ignored, b.cast(IGNORED_LABEL, labels.dtype), indices)
        classes_last = b.transpose(batched, [0, *range(2, scores.ndim), 1])
        b.class_losses[loss] = ClassLoss(kind, classes_last, indices, labels.numel(), scores.shape[1])
    return b.reshape(loss) if scores.ndim == 1 else loss


@rule("cross_entropy_loss")
def cross_entropy(
    b: Builder,
    scores: Operand,
    labels: Operand,
    weight: Operand | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Any:
    if smoothing or labels.dtype.is_floating_point:
        return NotImplemented
    return _class_loss(b, "cross-entropy", scores, labels, weight, reduction, ignored)


@rule("nll_loss_nd nll_loss nll_loss2d")
def negative_log_likelihood(
    b: Builder, scores: Operand, labels: Operand, weight: Operand | None, reduction: int, ignored: int
) -> str:
    return _class_loss(b, "nll", scores, labels, weight, reduction, ignored)


def _reduced(losses: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    return (losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()).to(dtype)


@composite("cross_entropy_loss")
def soft_cross_entropy(
    scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    axis = min(scores.ndim - 1, 1)
    logs = scores.float().log_softmax(axis).movedim(axis, -1)
    weighted = logs if weight is None else logs * weight
    if labels.dtype.is_floating_point:
        shares = labels.movedim(axis, -1) * (1 - smoothing) + smoothing / logs.shape[-1]
        return _reduced(-(weighted * shares).sum(-1), reduction, scores.dtype)
    is_valid = labels != ignored
    labels = labels.long() * is_valid
    picked = weighted.gather(-1, labels[..., None])[..., 0]
    losses = (-(1 - smoothing) * picked - smoothing * weighted.mean(-1)).where(is_valid, 0)
    if reduction != MEAN:
        return _reduced(losses, reduction, scores.dtype)
    total = (is_valid if weight is None else weight[labels] * is_valid).sum()
    return (losses.sum() / total).to(scores.dtype)


@rule("mse_loss")
def squared_error(b: Builder, x: Operand, y: Operand, reduction: int) -> Any:
    errors = b.op("Sub", b.cast(x, torch.float32), b.cast(y, torch.float32))
    squares = b.op("Mul", errors, errors)
    if reduction != NONE:
        squares = b.op("ReduceMean" if reduction == MEAN else "ReduceSum", squares, keepdims=0)
    return b.cast(squares)


@composite("binary_cross_entropy")
def binary_cross_entropy(shares: Tensor, labels: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    """As in PyTorch, a logarithm is never below -100, and the gradient's divisor never below 1e-12."""
    for name, x in ("input", shares), ("target", labels):
        torch._assert_async(((x >= 0) & (x <= 1)).all(), f"its {name} must be from 0 to 1")
    p = shares.detach().float()
    losses = (labels - 1) * torch.log1p(-p).clamp(min=-100) - labels * p.log().clamp(min=-100)
    slope = (p - labels.detach()) / (p * (1 - p)).clamp(min=1e-12)
    losses = losses + slope * (shares - p)
    return _reduced(losses if weight is None else losses * weight, reduction, shares.dtype)


@composite("binary_cross_entropy_with_logits")
def binary_cross_entropy_of_logits(
    scores: Tensor, labels: Tensor, weight: Tensor | None, positive_weight: Tensor | None, reduction: int
) -> Tensor:
    logs = F.logsigmoid(scores.float())
    if positive_weight is not None:
        logs = logs * ((positive_weight - 1) * labels + 1)
    losses = (1 - labels) * scores - logs
    return _reduced(losses if weight is None else losses * weight, reduction, scores.dtype)


@rule("_ctc_loss", shown="zero_infinity")
def ctc_losses(
    b: Builder, logs: Operand, targets: Operand, input_lengths: Any, target_lengths: Any, blank: int
) -> list[Any]:
    """An infinite loss is made zero by what follows, and then has a gradient of zero."""
    lengths = [
        b.reshape(x if isinstance(x, Operand) else b.integers(x), b.shape)
        for x in (input_lengths, target_lengths)
    ]
    losses = b.op("tegula.CTCLoss", logs, b.cast(targets, torch.int64), *lengths, blank=blank)
    return [b.cast(losses), torch.zeros(())]


@composite("ctc_loss")
def ctc_loss(
    logs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zeroes_infinity: bool,
    live_targets: Tensor | None = None,
) -> Tensor:
    batched = logs if logs.ndim == 3 else logs[:, None]
    steps, lengths = (torch.as_tensor(x).flatten() for x in (input_lengths, target_lengths))
    rows = targets.long()
    if rows.ndim == 1:  # end to end. Cut one past the time steps, a target is still too long to be emitted
        count = len(rows) if live_targets is None else live_targets
        torch._assert_async(lengths.sum() == count, "its target lengths must add up to the targets'")
        longest = min(len(rows), len(logs) + 1)
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(longest)
        rows = rows[places.clamp(max=len(rows) - 1)]
    kept = lengths if targets.ndim == 2 else lengths.clamp(max=rows.shape[1])
    losses = torch.ops.aten._ctc_loss.Tensor(batched, rows, steps, kept, blank)[0]
    if zeroes_infinity:
        losses = losses.masked_fill(losses == torch.inf, 0)
    return _reduced(losses / lengths.clamp(min=1) if reduction == MEAN else losses, reduction, logs.dtype)
