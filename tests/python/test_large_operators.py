"""Batch norm and max pooling at their largest required sizes, forward and backward, against PyTorch in f64.

Both treat each channel by itself. So every channel here is one of a few, drawn at random: Tegula computes the
whole tensor, and PyTorch only those few, which keeps the reference quick and small."""

import math

import pytest
import torch
from following_torch import assert_close
from torch import nn

import tegula.torch as poptorch

DISTINCT_CHANNELS = 5
HUGE = 20_000_000  # elements
NORMS = [(256, 672, 7, 7), (1024, 58, 28, 28), (8, 512, 4, 28, 28), (8, 256, 8, 56, 56), (2, 256, 8, 16, 56)]
POOLS = [(16, 64, 112, 112), (256, 64, 112, 112), (1024, 24, 56, 112), (1024, 24, 112, 56)]

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["f32", "f16"])


class Weighted(nn.Module):
    """The loss is the operator's first result times its upstream gradient."""

    def __init__(self, operator):
        super().__init__()
        self.operator = operator
        self.offset = nn.Parameter(torch.zeros(()))  # so that a pool too has something to train

    def forward(self, x, upstream):
        results = self.operator(x)
        results = results if isinstance(results, tuple) else (results,)
        return results, poptorch.identity_loss((results[0].float() * upstream).sum() + self.offset, "none")


def assert_channels_close(actual, expected, drawn, tolerance, name):
    axis = min(expected.dim() - 1, 1)
    assert actual.shape == (*expected.shape[:axis], len(drawn), *expected.shape[axis + 1 :]), name
    expected = expected.detach().float() if expected.is_floating_point() else expected
    limit = tolerance * expected.abs().max()
    for channel, source in enumerate(drawn.tolist()):
        error = (actual.select(axis, channel) - expected.select(axis, source)).abs_().max()
        assert error <= limit, f"{name}, channel {channel}"


def check(make_operator, shape, dtype):
    torch.manual_seed(0)
    drawn = torch.randint(DISTINCT_CHANNELS, (shape[1],))
    few = make_operator(DISTINCT_CHANNELS)
    for parameter in few.parameters():
        nn.init.normal_(parameter)
    whole = make_operator(shape[1])
    whole.load_state_dict({name: x[drawn] if x.dim() else x for name, x in few.state_dict().items()})

    x = (torch.randn(shape[0], DISTINCT_CHANNELS, *shape[2:]) * 2 + 1).to(dtype)
    wide = x.double().requires_grad_()
    expected = few.double()(wide)
    expected = expected if isinstance(expected, tuple) else (expected,)
    upstream = torch.randn(expected[0].shape).to(dtype)
    expected[0].backward(upstream.double())

    model, options = Weighted(whole), poptorch.Options()
    gradients = {"x": wide.grad} | {f"operator.{name}": p.grad for name, p in few.named_parameters()}
    for name in gradients:
        options.anchorTensor(name, "Gradient___" + name)
    executor = poptorch.trainingModel(model, options)
    results, _ = executor(x.index_select(1, drawn), upstream.index_select(1, drawn))

    tolerance = 1e-4 if dtype == torch.float32 else 2e-3
    for actual, wanted in zip(results, expected, strict=True):
        assert_channels_close(actual, wanted, drawn, tolerance * wanted.is_floating_point(), "a result")
    for name, gradient in gradients.items():
        assert_channels_close(executor.getAnchoredTensor(name), gradient, drawn, tolerance, name)
    for name, buffer in few.named_buffers():
        assert_close(whole.get_buffer(name), buffer[drawn] if buffer.dim() else buffer, tolerance, name)
    executor.destroy()


def cases(shapes):
    return [
        pytest.param(shape, id=str(shape), marks=[pytest.mark.huge] if math.prod(shape) > HUGE else [])
        for shape in shapes
    ]


@both_precisions
@pytest.mark.parametrize("shape", cases(NORMS))
def test_batch_norm(shape, dtype):
    check(nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm3d, shape, dtype)


@both_precisions
@pytest.mark.parametrize("shape", cases(POOLS))
def test_max_pool(shape, dtype):
    check(lambda _channels: nn.MaxPool2d(3, 2, 1, return_indices=True), shape, dtype)
