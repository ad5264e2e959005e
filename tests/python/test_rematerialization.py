"""Where stashes are large for the device, cheap values are made again in the backward pass."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from following_torch import WithLoss, assert_close, follow, sgd
from torch import nn

import tegula.torch as poptorch

WIDTH = 256


class Gated(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(self.dropout(F.silu(self.gate(y)) * self.up(y)))


def gated(dropout=0.0):
    torch.manual_seed(0)
    body = nn.Sequential(*(Gated(dropout) for _ in range(4)), nn.Linear(WIDTH, 5))
    return WithLoss(body), (torch.randn(2048, WIDTH), torch.randint(5, (2048,)))


def convolutional():
    torch.manual_seed(0)
    layers = [
        layer
        for _ in range(5)
        for layer in (nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU())
    ]
    body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5))
    return WithLoss(body), (torch.randn(16, 32, 32, 32), torch.randint(5, (16,)))


def on_tiles(tile_memory, **machine):
    return poptorch.Options().randomSeed(1).setTarget(tile_count=8, tile_memory=tile_memory, **machine)


@pytest.fixture
def repeated(monkeypatch, capfd):
    """Gives the operators in the backward pass of the graph that was last compiled."""
    monkeypatch.setenv("TEGULA_PRINT", "rematerialize")
    return lambda: set(re.findall(r"^\d+ [IW] .*?: (\w+)\(", capfd.readouterr().err.split("==")[-1], re.M))


@pytest.mark.parametrize(("build", "operator"), [(gated, "layer_norm"), (convolutional, "normalize")])
def test_follows_pytorch(repeated, build, operator):
    follow(*build(), on_tiles(10 << 20), steps=2, tolerance=2e-2)
    assert operator in repeated()
    model, batch = build()
    poptorch.trainingModel(model, on_tiles(1 << 30), sgd(model)).compile(*batch)
    assert operator not in repeated()


class Shared(nn.Module):
    """The scale's gradient is complete, and its update due, before the first layers' backward pass."""

    def __init__(self):
        super().__init__()
        self.scale, self.layers = nn.Parameter(torch.ones(2048, WIDTH)), gated()[0].body

    def forward(self, x):
        x = self.layers[0].up(x * self.scale.detach()) + self.layers[0].gate(x)
        return self.layers[-1](self.layers[1:-1](x) * self.scale)


def test_a_weight_is_not_read_again_after_its_update():
    def hasty(model):
        groups = {"params": model.body.layers.parameters()}, {"params": model.body.scale, "lr": 1e6}
        return torch.optim.SGD(groups, 0.05)

    follow(WithLoss(Shared()), gated()[1], on_tiles(12 << 20), hasty, steps=1)


def test_same_bits_whatever_the_schedule(repeated):
    results = []
    for exchange, schedule, recompute in ("direct", "1f1b", False), ("isolated", "zb-h1", True):
        model, batch = gated(0.2)
        poptorch.BeginBlock(model.body[2], ipu_id=1)
        options = on_tiles(6 << 20, exchange=exchange).setSchedule(schedule, recompute=recompute)
        options.Training.gradientAccumulation(2)
        poptorch.trainingModel(model, options, sgd(model))(*batch)
        assert "layer_norm" in repeated()
        results.append(torch.cat([weight.flatten() for weight in model.parameters()]))
    assert torch.equal(*results)


class Excited(nn.Module):
    """An inverted residual block with squeeze-and-excite, of sizes that fill no vector."""

    def __init__(self, norm, activation):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(12, 42, 1, bias=False), norm(42), activation())
        self.mix = nn.Sequential(nn.Conv2d(42, 42, 3, padding=1, groups=42), norm(42), activation())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(42, 42, 1), nn.Sigmoid())
        self.project = nn.Conv2d(42, 12, 1)

    def forward(self, x):
        y = self.mix(self.expand(x))
        return x + self.project(y * self.gate(y))


def excited(norm=nn.BatchNorm2d, activation=nn.SiLU):
    torch.manual_seed(0)
    blocks = [Excited(norm, activation) for _ in range(3)]
    model = WithLoss(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(12 * 15 * 15, 5)))
    for name, weight in model.named_parameters():
        if ".1." in name and weight.dim() == 1:
            nn.init.normal_(weight, 0.5, 0.3)
    return model, (torch.randn(8, 12, 15, 15), torch.randint(5, (8,)))


@pytest.mark.parametrize(
    ("norm", "activation", "options"),
    [
        (nn.BatchNorm2d, nn.SiLU, None),
        (nn.BatchNorm2d, nn.GELU, on_tiles(1 << 20, exchange="isolated")),
        (lambda channels: nn.GroupNorm(6, channels), nn.SiLU, None),
        (nn.InstanceNorm2d, nn.Mish, None),
    ],
)
def test_an_activations_gradient_makes_the_norm_again(monkeypatch, capfd, norm, activation, options):
    monkeypatch.setenv("TEGULA_PRINT", "fusion")
    follow(*excited(norm, activation), options, steps=2, tolerance=1e-3)
    clusters = capfd.readouterr().err
    assert re.search(r"conv_transposed apply_norm \w+_gradient", clusters)
    assert re.search(r"broadcast multiply add apply_norm \w+_gradient", clusters)


def test_an_inlined_norm_has_the_same_bits_whatever_the_schedule(repeated):
    results = []
    for schedule, recompute in ("1f1b", False), ("zb-h1", True):
        model, batch = excited()
        poptorch.BeginBlock(model.body[1], ipu_id=1)
        options = poptorch.Options().setSchedule(schedule, recompute=recompute)
        options.Training.gradientAccumulation(2)
        poptorch.trainingModel(model, options, sgd(model))(*batch)
        assert "apply_norm" in repeated()
        results.append(torch.cat([weight.flatten() for weight in model.parameters()]))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("norm", "activation", "exchange"),
    [
        (nn.BatchNorm2d, nn.SiLU, "direct"),
        (nn.BatchNorm2d, nn.Hardswish, "isolated"),
        (lambda channels: nn.GroupNorm(6, channels), nn.GELU, "direct"),
    ],
)
def test_squeeze_and_excite_is_made_again_in_one_pass(monkeypatch, capfd, norm, activation, exchange):
    monkeypatch.setenv("TEGULA_PRINT", "fusion")
    follow(*excited(norm, activation), on_tiles(1 << 20, exchange=exchange), steps=2, tolerance=1e-3)
    clusters = capfd.readouterr().err
    assert re.search(r": apply_norm \w+ multiply multiply$", clusters, re.M)
    assert clusters.count(".mix.0: conv_forward") == 3


class Dense(nn.Module):
    """Each layer normalises the channels of all those before it."""

    def __init__(self, norm):
        super().__init__()
        self.stem = nn.Conv2d(6, 6, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(norm(width), nn.SiLU(), nn.Conv2d(width, 6, 3, padding=1))
            for width in range(6, 48, 6)
        )

    def forward(self, x):
        pieces = [self.stem(x)]
        for layer in self.layers:
            pieces.append(layer(torch.cat(pieces, 1)))
        return pieces[-1].mean((2, 3))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda channels: nn.GroupNorm(2, channels)])
def test_a_dense_block_takes_the_moments_of_each_piece_once(monkeypatch, capfd, norm):
    monkeypatch.setenv("TEGULA_PRINT", "fusion")
    torch.manual_seed(0)
    batch = torch.randn(6, 6, 17, 17) + 3, torch.randint(6, (6,))
    follow(WithLoss(Dense(norm)), batch, steps=2, tolerance=1e-3)
    assert len(re.findall(r": moments$", capfd.readouterr().err, re.M)) == 7


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Linear(4, 8), nn.BatchNorm1d(12)

    def forward(self, columns, other):
        y = self.norm(torch.cat([self.embed(other), columns], 1))
        return y, y.square().mean()


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_the_moments_of_a_concatenation_are_those_of_its_rounded_values(precision):
    torch.manual_seed(0)
    model, columns, other = Tabular(), torch.randn(64, 4), torch.randn(64, 4)
    columns[:, 0] = 2019.3
    expected = copy.deepcopy(model).double()(columns.double(), other.double())[0]
    trainer = poptorch.trainingModel(model, poptorch.Options().setPrecision(precision), sgd(model))
    assert_close(trainer(columns, other)[0], expected, 2e-2)
