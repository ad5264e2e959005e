"""Buffers that `forward` changes, which become assignments to the state."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn

from tegula._library import logger
from tegula.errors import UnsupportedError
from tegula.torch._builder import Builder, Operand, Value
from tegula.torch._geometry import Geometry
from tegula.torch._tensors import DIGIT_BASE, DIGITS, ONNX_TYPES, device_type
from tegula.torch.markers import isRunningOnIpu

markers = torch.ops.tegula


@contextlib.contextmanager
def following_buffers(model: nn.Module, replicas: int) -> Iterator[None]:
    """For the run of `forward` that is captured. A tensor that takes a buffer's place becomes its value."""
    tables = [
        (path, table, dict(table))
        for path, m in model.named_modules()
        for table in (m._buffers, m._parameters)
    ]
    plain = nn.SyncBatchNorm.forward

    def forward(norm: nn.SyncBatchNorm, x: Tensor) -> Tensor:
        is_shared = isRunningOnIpu() and norm.training and replicas > 1
        return _synchronized_norm(norm, x, replicas) if is_shared else plain(norm, x)

    with patch.object(nn.SyncBatchNorm, "forward", forward):
        yield
    for path, table, before in tables:
        for name, new in table.items():
            if new is not None and new is not (old := before.get(name)):
                fits = old is not None and (old.shape, old.dtype) == (new.shape, new.dtype)
                markers.replace(old if fits else None, new, f"{path}.{name}".lstrip("."))
        table.clear()
        table.update(before)


def _synchronized_norm(norm: nn.SyncBatchNorm, x: Tensor, replicas: int) -> Tensor:
    axes, wide = [0, *range(2, x.ndim)], x.float()
    mean = markers.replica_mean(wide.mean(axes, keepdim=True))
    variance = markers.replica_mean((wide - mean).square().mean(axes, keepdim=True))
    if (
        norm.running_mean is not None
        and norm.running_var is not None
        and norm.num_batches_tracked is not None
    ):
        count, steps = x.numel() // x.shape[1] * replicas, norm.num_batches_tracked.add_(1)
        share = 1 / steps if norm.momentum is None else norm.momentum
        for running, new in (norm.running_mean, mean), (norm.running_var, variance * count / (count - 1)):
            running.add_(share * (new.detach().flatten() - running))
    y = (wide - mean) * torch.rsqrt(variance + norm.eps)
    return (y * norm.weight.view(mean.shape) + norm.bias.view(mean.shape) if norm.affine else y).to(x.dtype)


def counted_by(name: str, placeholder: fx.Node) -> int:
    """What forward adds to a batch norm's counter. The host counts, which saves a dozen operators."""
    total, node = 0, placeholder
    while node.users:
        node, *others = node.users
        if (
            others
            or node.target is not torch.ops.aten.add_.Tensor
            or node.kwargs
            or type(node.args[1]) is not int
        ):
            raise UnsupportedError(
                f"forward reads '{name}', which only counts; give the norm a momentum, or keep your own count"
            )
        total += node.args[1]
    return total


def read_integers(b: Builder, name: str, like: Geometry) -> Value:
    """From the digits that the variable holds; see `_tensors.to_floats`."""
    b.graph.weights[name] = torch.float32
    places = (DIGIT_BASE ** torch.arange(DIGITS))[:, None]
    terms = b.op("Mul", b.op("Cast", name, to=ONNX_TYPES[torch.int64]), places)
    total = b.reshape(b.op("ReduceSum", terms, b.integers([0]), keepdims=0), like.shape)
    return Value(b.op("Cast", total, to=ONNX_TYPES[device_type(like.dtype)]), tuple(like.shape), like.dtype)


def _digits(b: Builder, x: Operand) -> str:
    rest, base, digits = b.reshape(b.cast(x, torch.int64), [1, x.numel()]), b.integers(DIGIT_BASE), []
    for _ in range(DIGITS - 1):
        digits.append(b.op("Mod", rest, base))
        rest = b.op("Div", b.op("Sub", rest, digits[-1]), base)
    return b.cast(b.op("Concat", *digits, rest, axis=0), torch.float32)


def assign(b: Builder, changes: Mapping[str, Operand], trained: Collection[str], averages: bool) -> None:
    """Each assignment stands beside the node that makes its value, so that one stage has both. After a step
    the replicas take the first one's values, but for the reals if it `averages`."""
    graph, merge = b.graph, "mean" if averages else "first"
    for node in graph.nodes:
        if (
            node.op_type == "BatchNormalization"
            and node.attributes["training_mode"]
            and node.inputs[3] in graph.statistics
        ):
            node.attributes |= {"tegula.advances": 1, "tegula.merge": merge}
            graph.effects += node.outputs
    for name, value in changes.items():
        if name in graph.statistics:
            raise UnsupportedError(
                f"forward changes '{name}', which a batch norm advances too; change it between calls"
            )
        if name in trained and name in b.replaced:
            raise UnsupportedError(f"forward replaces '{name}', which is trained; change it in place")
        first, is_real = len(graph.nodes), value.dtype.is_floating_point
        stored: Any = value if is_real else _digits(b, value)
        graph.effects.append(b.op("tegula.Assign", name, stored, merge=merge if is_real else "first"))
        if isinstance(value, Value) and value.name in graph.producers:
            graph.move(graph.nodes[first:], graph.producers[value.name], after=True)
    graph.statistics |= changes.keys() - trained


def notice_read_back(b: Builder, changes: Collection[str], outputs: Sequence[Operand]) -> None:
    """For `broadcastBuffers(False)`. Only a result can show that the later replicas' buffers are not kept."""
    if read := b.graph.needed_by([x.name for x in outputs if isinstance(x, Value)]).intersection(changes):
        logger.warning(
            "forward's results depend on '%s', which every replica takes from the first after each step. In "
            "PopTorch each would keep its own",
            min(read),
        )
