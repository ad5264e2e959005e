"""Special functions, bits, strides and the rarer windows and norms, beside eager PyTorch."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from following_torch import Function, assert_close
from operator_cases import FEWER_REALS, REALS, check, named, normal, on, pairs
from torch import nn

import tegula
import tegula.torch as poptorch

aten = torch.ops.aten


def test_functions_of_one_real():
    functions = named(torch, "asin acos atan asinh acosh atanh erfinv lgamma angle signbit frexp")
    functions |= named(torch.special, "i0e i1e") | {
        "bits": lambda x: x.detach().nan_to_num().view(torch.int32)
    }
    bounded = named(torch.special, "i0 i1 erfcx log_ndtr")
    x = torch.tensor([*REALS, -0.0, 0.999, -0.999999, 1.001])
    check(on(functions, x) | on(bounded, x[x.abs() <= 8]))


def test_the_gamma_functions():
    """PyTorch's own lose digits in f32 near their poles, so the reference is in f64."""
    x = torch.tensor([1e-4, 0.03, 0.5, 1, 1.4616, 2, 7.9, 8, 100, 1e10, -1e-3, -0.4, -1.3, -2.99, -100.25])
    a, y = pairs([0, 1e-3, 0.5, 1, 3, 30, 31.5, 1000, 1010, 2e6, 2.001e6, math.inf])
    poles = torch.tensor([0.0, -0.0, -1, -7, math.inf, math.nan])

    def gammas(x, a, y, poles):
        return [*(x.polygamma(n) for n in (0, 1, 2, 3, 6)), a.igamma(y), a.igammac(y), poles.digamma()]

    expected = [y.float() for y in gammas(x.double(), a.double(), y.double(), poles.double())]
    actual = poptorch.inferenceModel(Function(gammas))(x, a, y, poles)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-7, equal_nan=True)
    functions = {"digamma": torch.digamma, "trigamma": lambda x: x.polygamma(1)}
    functions |= {
        "lower": lambda x: torch.igamma(torch.tensor(2.5), x),
        "upper": lambda x: torch.igammac(x.detach(), x),
    }
    check(on(functions, x[1:8]))


def test_functions_of_two_reals():
    x, y = pairs([*FEWER_REALS, -0.0, math.nan])
    functions = named(torch, "atan2 hypot copysign")
    functions["nextafter"] = lambda x, y: x.detach().nextafter(y.detach()).nan_to_num(7).view(torch.int32)
    is_plain = (x != 0) | (y != 0)
    check(on(functions, x[is_plain], y[is_plain]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_bitwise_functions(dtype):
    limits = torch.iinfo(dtype)
    x, y = pairs([0, 1, 5, 7, 8, 31, 32, 63, 64, 100, limits.max, limits.min, max(limits.min, -3)], dtype)
    functions = named(torch, "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift")
    functions["operators"] = lambda x, y: ((~x ^ 3) << 2 | y >> 1) & 77
    functions["in place"] = lambda x, y: x.clone().__ilshift__(1).__ixor__(y)
    check(on(functions, x, y))


def written_through_strides(x):
    y = x * 2
    y.as_strided((3,), (7,)).mul_(x[0, :3])
    return y


def test_strides():
    functions = {
        "overlapping": lambda x: x.as_strided((3, 4, 2), (2, 1, 6), 1),
        "of a transpose": lambda x: x.T.as_strided((2, 3), (1, 2)),
        "of a slice": lambda x: (y := x[1:, 2:]).as_strided((2, 2), (y.stride(0) * 2, 1)),
        "written": written_through_strides,
        "resized": lambda x: x.detach().clone().resize_(3, 5),
        "diagonal": lambda x: x.diagonal_scatter(x[0, :3].exp(), -1),
    }
    check(on(functions, normal(4, 6)))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x[:, :2].as_strided((4,), (1,)), "outside its tensor"),
        (lambda x: x.as_strided((4,), (1,)), "make them contiguous"),
        (lambda x: (x + 1).view(torch.int32).add_(1), "another type cannot be written"),
        (lambda x: x.view(torch.int16), "use float32 and int32"),
    ],
)
def test_what_depends_on_memory_is_refused(function, words):
    with pytest.raises(tegula.Error, match=words):
        poptorch.inferenceModel(Function(function))(torch.ones(4, 4).T)


def test_windows():
    draws = normal(2, 3, 3).sigmoid()
    planes = {
        "uneven, with ties": lambda x: F.adaptive_max_pool2d(x.clamp(max=0.5) + x * 0, (5, 3), True),
        "uneven volumes": lambda x: F.adaptive_max_pool3d(x, (2, 3, 4), True),
        "fractional": lambda x: F.fractional_max_pool2d(x, (2, 3), (4, 5), None, True, draws[..., :2]),
        "fractional volumes": lambda x: F.fractional_max_pool3d(
            x[None], 2, (1, 4, 5), None, True, draws[:1, :2]
        ),
        "divisor": lambda x: F.avg_pool2d(x, 3, 2, 1, True, False, 5),
        "antialiased": lambda x: F.interpolate(x, (3, 13), mode="bilinear", antialias=True),
        "antialiased cubic": lambda x: F.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True),
    }
    if hasattr(aten, "_upsample_inter_area2d"):
        for size in (3, 4), (3, 13), (9, 4), (7, 5), (14, 22):
            planes[f"area {size}"] = lambda x, size=size: F.interpolate(x.detach(), size, mode="inter-area")
    check(on(planes, normal(2, 3, 7, 11)))


def test_sums_of_products():
    functions = {
        "covariance": lambda x: x[0].cov(fweights=torch.arange(5), aweights=x[1, 0].detach().exp()),
        "correlation": lambda x: torch.corrcoef(x[0]),
        "addbmm": lambda x: torch.addbmm(x[0, :, 0], x, x.mT, beta=2, alpha=3),
        "attention": lambda x: aten._scaled_dot_product_flash_attention_for_cpu(*[x[None]] * 3, 0, True),
    }
    check(on(functions, normal(2, 4, 5)))


def test_segments_and_histograms():
    x, lengths = normal(2, 6, 3), torch.tensor([[2, 0, 3, 1], [0, 6, 0, 0]])
    cases = {
        how: (lambda x, n, how=how: torch.segment_reduce(x, how, lengths=n, axis=1), x, lengths)
        for how in ("sum", "mean", "prod", "max", "min")
    }
    cases["ties"] = (
        lambda x, n: torch.segment_reduce(x, "max", lengths=n, axis=1, initial=0) * (n[..., None] - 2.5),
        x.round(),
        lengths,
    )
    cases["repeats"] = lambda x, n: x[0, :4].repeat_interleave(n[0], 0, output_size=6), x, lengths
    functions = {
        "even": lambda x: tuple(x.detach().histogram(4, density=True)),
        "on edges": lambda x: tuple(x.detach().round().histogram(2, range=(-1, 1), weight=x.detach())),
        "cells": lambda x: torch.histogramdd(x.detach(), [2, 3, 1]).hist,
    }
    check(cases | on(functions, x))


def test_an_instance_norm_tracks_its_statistics():
    model = nn.InstanceNorm1d(3, affine=True, track_running_stats=True)
    reference, executor = copy.deepcopy(model), poptorch.inferenceModel(model)
    for x in normal(2, 4, 3, 5) * 2 + 1:
        assert_close(executor(x), reference(x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_the_normal_quantile_keeps_its_tails():
    shares = torch.tensor([0, 1e-30, 1e-9, 9e-5, 2e-4, 0.09, 0.3, 0.5, 0.95, 1 - 1e-6, 1, 2])
    found = poptorch.inferenceModel(Function(torch.special.ndtri))(shares)
    torch.testing.assert_close(found, torch.special.ndtri(shares), equal_nan=True, rtol=2e-5, atol=1e-6)
