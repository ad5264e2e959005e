"""Convolutions and attention at the matmul precision `medium`, through the whole compiler."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tegula
import tegula.torch as poptorch

# A host that narrows on any CPU, and also the small layers of these tests.
HOST = {"version": 1, "base": "ipu-mk2", "is_host": 1, "tile_count": 8, "lane_count": 2, "tile_bytes": 2**30}
HOST |= {"cache_bytes": 2**19, "vector_operations": 16, "sync_cycles": 1, "panel_width": 64}
HOST |= {"f32_flops": 0.1, "int16_flops": 64}


pytestmark = pytest.mark.usefixtures("medium")


def options_for(rates=None, **machine):
    options = poptorch.Options()
    options.machine = tegula.Machine(target=json.dumps(HOST | (rates or {})), **machine)
    return options


class Convolutions(nn.Module):
    """No matrix product, so every error beyond f32's is a convolution's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Conv2d(16, 48, 3, 2, 1, bias=False), nn.BatchNorm2d(48)
        self.skip, self.dilated = nn.Conv2d(16, 48, 1, 2), nn.Conv2d(48, 48, 3, padding=2, dilation=2)
        self.plain, self.up = nn.Conv2d(48, 64, 3, padding=1), nn.ConvTranspose2d(64, 32, 4, 2, 1, groups=2)

    def forward(self, x, y):
        x = self.dilated(self.norm(self.first(x)).tanh()) + self.skip(x)
        return F.mse_loss(self.up(self.plain(x).tanh()), y)


class Attention(nn.Module):
    """Its queries, keys and values are the parameters. Heads are shared, and the mask pads and is trained."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.bias = nn.Parameter(torch.randn(4, 150, 24)), nn.Parameter(torch.randn(150, 150))
        self.k, self.v = nn.Parameter(torch.randn(2, 150, 24)), nn.Parameter(torch.randn(2, 150, 40))
        self.dropout = dropout

    def forward(self, x, y):
        q, k, v = (x * each for each in (self.q, self.k, self.v))
        hidden = (torch.arange(150) < 5) | (x.mT < -1.5)
        mask = self.bias.masked_fill(hidden, -torch.inf)
        return F.mse_loss(F.scaled_dot_product_attention(q, k, v, mask, self.dropout, enable_gqa=True), y)


def case(kind):
    model = kind()
    if kind is Convolutions:
        return model, (torch.randn(4, 16, 18, 14), torch.randn(4, 32, 18, 14))
    return model, (torch.randn(2, 1, 150, 1), torch.randn(2, 4, 150, 40))


def gradients(model, options, inputs):
    trained, rate = copy.deepcopy(model), 2.0**20
    poptorch.trainingModel(trained, options, torch.optim.SGD(trained.parameters(), rate))(*inputs)
    pairs = zip(model.parameters(), trained.parameters(), strict=True)
    return [(before - after).detach() / rate for before, after in pairs]


def errors(found, wanted):
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, wanted, strict=True)]


def exact_gradients(model, inputs):
    exact = copy.deepcopy(model).double()
    return torch.autograd.grad(exact(*(each.double() for each in inputs)), list(exact.parameters()))


@pytest.mark.parametrize("kind", [Convolutions, Attention])
def test_int16_gradients_are_close_and_the_bits_ignore_workers_and_the_exchange_mode(kind):
    model, inputs = case(kind)
    found = gradients(model, options_for(worker_count=1), inputs)
    assert 2e-5 < max(errors(found, exact_gradients(model, inputs))) < 1e-3
    isolated = gradients(model, options_for(worker_count=2, exchange="isolated"), inputs)
    assert all(map(torch.equal, found, isolated))


@pytest.mark.parametrize("kind", [Convolutions, Attention])
@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_half_precision_multiplies_in_pairs(kind, precision):
    torch.set_float32_matmul_precision("highest")
    model, inputs = case(kind)
    found = gradients(model, options_for({"bf16_flops": 64}).setPrecision(precision), inputs)
    assert max(errors(found, exact_gradients(model, inputs))) < 3e-2
    wide = gradients(model, options_for({"int16_flops": 0.1}).setPrecision(precision), inputs)
    assert not all(map(torch.equal, found, wide))


def test_dropout_draws_the_mask_that_f32_does():
    model, inputs = Attention(0.25), case(Attention)[1]
    found = gradients(model, options_for().randomSeed(1), inputs)
    torch.set_float32_matmul_precision("highest")
    assert 2e-5 < max(errors(found, gradients(model, options_for().randomSeed(1), inputs))) < 1e-3


def test_micro_batches_and_inference_follow_the_weights():
    model, inputs = case(Convolutions)
    model.norm = nn.Identity()
    options = options_for()
    options.Training.gradientAccumulation(2)
    assert max(errors(gradients(model, options, inputs), exact_gradients(model, inputs))) < 1e-3
    layer = nn.Sequential(model.first, nn.ReLU(), model.dilated).eval()
    executor = poptorch.inferenceModel(layer, options_for())
    with torch.no_grad():
        for _ in range(2):
            wanted = copy.deepcopy(layer).double()(inputs[0].double())
            assert 1e-5 < errors([executor(inputs[0])], [wanted])[0] < 1e-3
            model.first.weight.neg_()
