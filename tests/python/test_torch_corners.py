"""Operators at the values that random samples miss, beside eager PyTorch in the same type: zeros, ties,
bounds, huge and tiny values, scalars and empty tensors. The cases of one test share a model."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from following_torch import follow
from operator_cases import FEWER_REALS, REALS, check, named, on, pairs
from torch import nn

import tegula
import tegula.torch as poptorch

aten = torch.ops.aten


ELEMENTARY = named(
    torch,
    "abs neg sign reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh "
    "erf erfc floor ceil round trunc frac logit isnan isinf isfinite nan_to_num logical_not",
) | {
    "cube": lambda x: x**3,
    "power of 0": lambda x: x**0,
    "power of a fraction": lambda x: x**1.5,
    "exponent": lambda x: 1.7**x,
    "round to tenths": lambda x: x.clamp(-1e6, 1e6).round(decimals=1),
    "floor of log2": lambda x: x.log2().floor(),
    "floor of log10": lambda x: x.clamp(1, 1e10).log10().floor(),
    "log of erfc": lambda x: x.clamp(max=8).erfc().log(),
}
ACTIVATIONS = named(
    F,
    "relu relu6 hardtanh leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid sigmoid tanh "
    "logsigmoid softplus softsign softshrink hardshrink tanhshrink",
) | {
    "threshold": lambda x: F.threshold(x, 1, 7),
    "steep softplus": lambda x: F.softplus(x, 2, 4),
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp from below": lambda x: x.clamp_min(0),
    "clamp from above": lambda x: x.clamp(max=0.5),
    "crossed clamp": lambda x: x.clamp(2, 1),
}
BINARY = named(
    torch,
    "add sub mul div pow remainder fmod maximum minimum fmax fmin logaddexp xlogy "
    "eq ne lt ge logical_xor isclose",
) | {
    "floor division": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "truncating division": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "clamp by a tensor": lambda x, y: x.clamp(min=y),
    "clamp by tensors": lambda x, y: x.clamp(y, y + 1),
    "lerp": lambda x, y: torch.lerp(x, y, 0.75),
}
ALONG_AN_AXIS = named(
    torch,
    "sum mean prod amax amin max min argmax argmin any all logsumexp cumsum softmax log_softmax "
    "var std var_mean std_mean nansum count_nonzero",
) | {
    "aminmax": lambda x, axis: tuple(part.detach() for part in x.aminmax(dim=axis)),
    "flip": lambda x, axis: x.flip(axis),
    "safe softmax": aten._safe_softmax,
    **{
        f"norm of order {order}".replace(".", ","): lambda x, axis, p=order: torch.linalg.vector_norm(
            x, p, axis
        )
        for order in (0, 0.5, 1, 2, 3, -1, math.inf, -math.inf)
    },
}


def along(axis, functions=ALONG_AN_AXIS):
    return {name: lambda x, f=function: f(x, axis) for name, function in functions.items()}


@pytest.mark.parametrize("functions", [ELEMENTARY, ACTIVATIONS], ids=["elementary", "activations"])
def test_functions_of_one_real(functions, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its GELU of infinity depends on the CPU
    check(on(functions, torch.tensor(REALS)))


def test_functions_of_two_reals():
    check(on(BINARY, *pairs(FEWER_REALS)))


def test_rms_norm_has_the_default_epsilon_of_its_type():
    x = 1e-4 * torch.arange(6.0).view(2, 3)
    check(on({"f32": lambda x: F.rms_norm(x, [3]), "f64": lambda x: F.rms_norm(x.double(), [3]).float()}, x))


def test_reductions_of_ties_zeros_and_masks():
    draw = random.Random(0)
    rows = [[number] * 3 for number in (0, 0.1, 300, -1e-6)]
    rows += [draw.choices([0, 0, 1, 1, -1, -2, 0.3, 100, -100], k=3) for _ in range(40)]
    masked = torch.tensor([[-math.inf] * 3, [-math.inf, 1, 1], [0, -1e30, 2], [math.nan, 1, 2]])
    tolerant = "amax", "max", "argmax", "argmin", "any", "logsumexp", "softmax", "log_softmax", "safe softmax"
    check(
        on(along(1), torch.tensor(rows))
        | on(along(1, {f"masked {name}": ALONG_AN_AXIS[name] for name in tolerant}), masked)
        | on({"normalize": F.normalize, "no axis": lambda x: x.any(dim=())}, torch.tensor(rows))
        | on(
            {"layer norm": lambda x: F.layer_norm(x, [3]), "rms": lambda x: F.rms_norm(x, [3])},
            torch.zeros(2, 3),
        )
    )


def test_a_scalar_has_one_axis():
    index = torch.tensor(0)
    check(
        on(along(0), torch.tensor(2.0))
        | on(
            {"gather": lambda x, i: x.gather(0, i), "select": lambda x, i: x.index_select(-1, i)},
            torch.tensor(2.0),
            index,
        )
        | on({"scatter": lambda x, i: x.scatter(0, i, 5.0)}, torch.tensor(2.0), index)
    )


def test_empty_tensors():
    of_nothing = "sum", "mean", "prod", "any", "all", "logsumexp", "var", "std", "softmax", "cumsum"
    check(
        on(along(1, {name: ALONG_AN_AXIS[name] for name in of_nothing}), torch.ones(3, 0))
        | on(
            along(1, {f"{name} of no rows": ALONG_AN_AXIS[name] for name in ("amax", "max", "std")}),
            torch.ones(0, 3),
        )
        | on({"product": torch.addmm}, torch.ones(4), torch.ones(3, 0), torch.ones(0, 4))
        | on({"linear": F.linear}, torch.ones(0, 3), torch.ones(4, 3), torch.ones(4))
        | on({"convolution": F.conv1d}, torch.ones(0, 3, 5), torch.ones(4, 3, 2))
        | on(
            {"join": lambda x: torch.cat([x[:0].exp(), x]), "pad": lambda x: F.pad(x[:0], (1, 1))},
            torch.ones(3),
        )
        | on({"lookup": lambda x, i: x[i].sum(0)}, torch.ones(3, 2), torch.ones(0, dtype=torch.int64))
    )


def test_losses_at_their_ends():
    shares, scores = pairs([0, 1e-9, 0.3, 1]), pairs([0, 0.5, 1, -1, 100, -100])
    labels = torch.tensor([0, 1, -100, 2])
    classes = torch.tensor([[0, 0, 0], [1e30, 0, -1e30], [-math.inf, 0, 0], [100, -100, 100]])
    each = {"reduction": "none"}
    check(
        on({"bce": lambda p, y: F.binary_cross_entropy(p, y, **each)}, *shares)
        | on({"kl": lambda p, y: F.kl_div(p - 1, y, **each)}, *shares)
        | on({"logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), **each)}, *scores)
        | {
            name: (lambda x, y, loss=loss: loss(x, y, **each), *scores)
            for name, loss in named(
                F, "mse_loss l1_loss smooth_l1_loss huber_loss hinge_embedding_loss"
            ).items()
        }
        | on({"sharp l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0, **each)}, *scores)
        | on({"ranking": lambda x, y: F.margin_ranking_loss(x, y, torch.ones_like(x), **each)}, *scores)
        | on({"classes": lambda x, y: F.cross_entropy(x, y, **each)}, classes, labels)
        | on({"smoothed": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1, **each)}, classes, labels)
        | on(
            named(F, "cosine_similarity pairwise_distance"),
            torch.eye(3)[[0, 1, 1]] * torch.arange(3),
            torch.eye(3),
        )
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scalars_beside_half_precision_keep_their_own(dtype):
    x = torch.tensor([0, 1e-3, 0.5, -3, 11.5, 20000, 50000], dtype=dtype)
    functions = {
        "divide": lambda x: x / 100000,
        "shrink": lambda x: x * 1e-8 * 1e4,
        "grow": lambda x: x.detach() * 1e5,
        "alpha": lambda x: torch.add(x, x, alpha=1e-9),
        "power": lambda x: (x.detach().abs() + 2) ** 0.3001,
        "floor": lambda x: x.detach() // 70000,
        "cosh": lambda x: x.detach().cosh(),
        "norm": lambda x: torch.linalg.vector_norm(x.detach() * 1.3, dtype=torch.float32),
        "std": lambda x: x.std(),
    }
    check(on(functions, x) | on({"by a tensor": lambda x, y: x.detach() / y}, x, torch.tensor(1e5)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64])
def test_integers_wrap_and_round_as_in_pytorch(dtype):
    limits = torch.iinfo(dtype)
    numbers = [
        number for number in (limits.min + 1, -7, -2, 1, 2, 7, 100, limits.max) if number >= limits.min
    ]
    binary = named(torch, "add sub mul floor_divide remainder fmod maximum lt") | {
        "truncate": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        "compare a sum": lambda x, y: x + y > 0,
        "widen a product": lambda x, y: (x * y).float(),
    }
    unary = named(torch, "neg abs sign square floor round trunc bitwise_not sum relu") | {
        "narrow": lambda x: x.to(torch.int8).float(),
        "narrow a real": lambda x: (x.float().clamp(-300, 300) * 1.5).to(dtype),
        "number": lambda x: (x + 100) // 3,
        "cube": lambda x: x**3,
        "running sum": lambda x: x.cumsum(0, dtype=dtype) // 2,
        "in place": lambda x: x.clone().mul_(x.long()) // 2,
    }
    x, y = pairs(numbers, dtype)
    check(on(binary, x, y) | on(unary, x))


def test_interpolate_reads_pytorchs_pixels():
    draw, cases = random.Random(0), {}
    for mode, rank in ("nearest", 1), ("nearest", 2), ("nearest-exact", 2), ("linear", 1), ("bilinear", 2):
        for index, factor in enumerate([2.1, 0.7, 1.01, 2.01, 1 / 3, 1.1, None, None]):
            shape = [draw.choice([10, 14, 30, 33]) for _ in range(rank)]
            amount = (
                {"scale_factor": factor} if factor else {"size": [draw.choice([1, 46, 82]) for _ in shape]}
            )
            if "linear" in mode:
                amount["align_corners"] = index in (1, 6)
            x = torch.arange(math.prod(shape)).reshape(1, 1, *shape) % 17 / 17
            # PyTorch's own gradient goes to other pixels than it read, where a factor rounds to 1 or 2.
            hold = torch.detach if factor in (1.01, 2.01) and "nearest" in mode else torch.clone
            resize = functools.partial(F.interpolate, mode=mode, **amount)
            cases[f"{mode} {rank} {index}"] = lambda x, hold=hold, resize=resize: resize(hold(x)), x
    check(cases)


def test_a_pad_that_also_crops():
    amounts = {"reflect": (-3, 4), "replicate": (-6, 2), "circular": (-1, 2), "constant": (-2, 3)}
    functions = {mode: lambda x, m=mode: F.pad(x, amounts[m], m) for mode in amounts}
    check(on(functions, torch.arange(6.0).view(1, 1, 6)))


class Pair(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = nn.Parameter(first), second

    def forward(self, x):
        return F.mse_loss(x @ self.first @ self.second, x)


@pytest.mark.parametrize(
    "second", [nn.Parameter, nn.Buffer, torch.detach], ids=["parameter", "buffer", "attribute"]
)
def test_tensors_that_share_elements_cannot_be_trained_apart(second):
    first = torch.randn(4, 4)
    model, x = Pair(first, second(first.t())), torch.randn(2, 4)
    torch.testing.assert_close(poptorch.inferenceModel(model)(x), model(x))
    with pytest.raises(tegula.UnsupportedError, match="share their memory"):
        poptorch.trainingModel(model)(x)


def test_parameters_may_be_columns_of_one_matrix():
    left, right = torch.randn(4, 8).chunk(2, 1)
    follow(Pair(left, nn.Parameter(right)), [torch.randn(2, 4) / 4])
