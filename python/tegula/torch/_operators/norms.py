"""Normalisation and dropout. Each follows the mode that its module had when it was captured."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tegula.errors import UnsupportedError
from tegula.torch._builder import Builder, Operand, Value
from tegula.torch._operators.table import composite, rule


def _affine(b: Builder, weight: Operand | None, bias: Operand | None, shape: Sequence[int]) -> list[Operand]:
    ones = torch.ones(shape, dtype=b.dtype)
    return [ones if weight is None else weight, ones * 0 if bias is None else bias]


@rule("batch_norm")
def batch_norm(
    b: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> str:
    channels = x.shape[1:2]
    if training and mean is not None:
        names = {running.name for running in (mean, variance) if isinstance(running, Value)}
        if len(names & b.graph.weights.keys()) < 2:
            raise UnsupportedError("running statistics must be a module's own buffers")
        b.graph.statistics |= names
    variance, mean = _affine(b, variance, mean, channels)
    modes = {"training_mode": int(training), "tegula.frozen": int(not training)}
    inputs = x, *_affine(b, weight, bias, channels), mean, variance
    return b.op("BatchNormalization", *inputs, epsilon=float(epsilon), momentum=1.0 - momentum, **modes)


@rule("instance_norm")
def instance_norm(
    b: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    variance: Operand | None,
    uses_input: bool,
    momentum: float,
    epsilon: float,
) -> Any:
    if not uses_input:
        return batch_norm(b, x, weight, bias, mean, variance, False, momentum, epsilon)
    return group_norm(b, x, x.shape[1], weight, bias, epsilon) if mean is None else NotImplemented


@composite("instance_norm", shown="use_input_stats")
def tracking_instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> Tensor:
    """A batch norm advances the statistics, on two rows with the instances' average mean and variance."""
    variances, means = torch.var_mean(x.detach().float().flatten(2), 2)
    rows = means.mean(0) + torch.tensor([[1.0], [-1.0]]) * (variances.mean(0) / 2).sqrt()
    torch.batch_norm(rows, None, None, mean, variance, True, momentum, epsilon, False)
    return torch.group_norm(x, x.shape[1], weight, bias, epsilon)


@composite("native_batch_norm _native_batch_norm_legit.default")
def batch_norm_and_moments(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    y = torch.batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon, False)
    if not training:
        return [y, x.new_empty(0), x.new_empty(0)]
    variance, mean = torch.var_mean(x.detach().float(), [0, *range(2, x.ndim)], correction=0)
    return [y, mean, (variance + epsilon).rsqrt()]


composite("_batch_norm_with_update")(
    lambda x, weight, bias, mean, variance, momentum, epsilon: [
        *batch_norm_and_moments(x, weight, bias, mean, variance, True, momentum, epsilon),
        torch.empty(0, dtype=torch.uint8),
    ]
)


@rule("group_norm")
def group_norm(
    b: Builder,
    x: Operand,
    groups: int,
    weight: Operand | None,
    bias: Operand | None,
    epsilon: float,
) -> str:
    affine = _affine(b, weight, bias, x.shape[1:2])
    return b.op("GroupNormalization", x, *affine, num_groups=groups, epsilon=float(epsilon))


@rule("layer_norm")
def layer_norm(
    b: Builder,
    x: Operand,
    shape: Sequence[int],
    weight: Operand | None,
    bias: Operand | None,
    epsilon: float,
) -> str:
    affine = _affine(b, weight, bias, shape)
    return b.op("LayerNormalization", b.cast(x), *affine, axis=-len(shape), epsilon=float(epsilon))


@rule("rms_norm")
def rms_norm(
    b: Builder, x: Operand, shape: Sequence[int], weight: Operand | None, epsilon: float | None
) -> str:
    usual = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    epsilon = usual if epsilon is None else float(epsilon)
    weight = b.cast(_affine(b, weight, None, shape)[0])
    return b.op("RMSNormalization", x, weight, axis=-len(shape), epsilon=epsilon)


@rule("dropout")
def dropout(b: Builder, x: Operand, rate: float, training: bool) -> Any:
    if not training or rate == 0:
        return x
    if rate == 1:
        return b.op("Mul", x, b.cast(0))
    return b.op("Dropout", x, torch.tensor(float(rate)), torch.tensor(True))


@composite("feature_dropout")
def drop_channels(x: Tensor, rate: float, training: bool) -> Tensor:
    ones = torch.ones(x.shape[:2] + (1,) * (x.ndim - 2), dtype=x.dtype)
    return x * torch.dropout(ones, rate, training)
