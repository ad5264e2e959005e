"""Narrow products follow PyTorch's setting, stay close to f64, and keep the promises of the same bits."""

import copy
import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tegula
import tegula.torch as poptorch

# A host that narrows on any CPU, and also the small products of these tests.
HOST = {"version": 1, "base": "ipu-mk2", "is_host": 1, "tile_count": 8, "lane_count": 2, "tile_bytes": 2**30}
HOST |= {"cache_bytes": 2**18, "vector_operations": 64, "sync_cycles": 1, "panel_width": 64}
HOST |= {"memory_bytes": 16}
# With blocks so small and memory so fast, every operand gets a form.
WITH_FORMS = {"int16_flops": 64, "cache_bytes": 2**13, "memory_bytes": 2**14, "vector_operations": 24}
ROWS, LENGTH, WIDTH, WORDS = 8, 40, 144, 300


pytestmark = pytest.mark.usefixtures("medium")


def options_for(rates=None, **machine):
    options = poptorch.Options()
    options.machine = tegula.Machine(target=json.dumps(HOST | (rates or {"int16_flops": 64})), **machine)
    return options


class Tagger(nn.Module):
    """Products that share an input, a batched one, a tied head, and rows that cannot matter."""

    def __init__(self, words=WORDS):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Parameter(torch.randn(words, WIDTH) / 4)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 272), nn.Linear(WIDTH, 272), nn.Linear(272, WIDTH)
        self.mixer = nn.Parameter(torch.randn(2, WIDTH // 2, WIDTH // 2) / 8)

    def forward(self, ids, labels):
        x = F.embedding(ids, self.table).flatten(0, 1)
        x = x + (x.unflatten(1, (2, -1)).transpose(0, 1) @ self.mixer).transpose(0, 1).flatten(1)
        x = x + self.down(F.silu(self.gate(x)) * self.up(x))
        return F.cross_entropy(F.linear(x, self.table), labels.flatten())


def batch(length=LENGTH):
    ids, labels = torch.randint(WORDS, (2, ROWS, length), generator=torch.Generator().manual_seed(1))
    return ids, labels.masked_fill(labels % 3 == 0, -100)


def changes(model, options, inputs, steps=1):
    trained = copy.deepcopy(model)
    executor = poptorch.trainingModel(trained, options, torch.optim.SGD(trained.parameters(), 1))
    for _ in range(steps):
        executor(*inputs)
    return [
        (before - after).detach()
        for before, after in zip(model.parameters(), trained.parameters(), strict=True)
    ]


def worst_error(model, options, inputs):
    exact = copy.deepcopy(model).double()
    gradients = torch.autograd.grad(exact(*inputs), list(exact.parameters()))
    pairs = zip(changes(model, options, inputs), gradients, strict=True)
    return max(float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs)


def count(printed, operator):
    return len(re.findall(rf": {operator}\(", printed))


@pytest.mark.parametrize(("rates", "forms"), [(None, 0), (WITH_FORMS, 2 * 15 - 1)])
def test_int16_gradients_are_close_and_forms_are_shared_or_dropped(rates, forms, monkeypatch, capfd):
    monkeypatch.setenv("TEGULA_PRINT", "narrow")
    assert 1e-5 < worst_error(Tagger(), options_for(rates), batch()) < 1e-3
    printed = capfd.readouterr().err
    assert count(printed, "matmul") == 15
    assert count(printed, "narrow") == forms


@pytest.mark.parametrize("rate", ["bf16_flops", "amx_flops"])
def test_bf16_gradients_are_close_and_a_cpu_without_it_does_better(rate):
    options = options_for({rate: 64})
    method = tegula.Options(machine=options.machine, matmul_precision="medium").matmul_method
    error = worst_error(Tagger(), options, batch())
    assert 1e-3 < error < 1e-2 if "bf16" in method else error < 1e-3


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_half_precision_narrows_at_any_level(precision, monkeypatch, capfd):
    torch.set_float32_matmul_precision("highest")
    monkeypatch.setenv("TEGULA_PRINT", "narrow")
    assert worst_error(Tagger(), options_for(WITH_FORMS).setPrecision(precision), batch()) < 2e-2
    assert count(capfd.readouterr().err, "narrow") > 0


@pytest.mark.parametrize(("micro_batches", "rates"), [(1, None), (1, WITH_FORMS), (2, WITH_FORMS)])
def test_the_bits_ignore_workers_and_the_exchange_mode(micro_batches, rates):
    results = []
    for machine in {"worker_count": 1}, {"worker_count": 2, "exchange": "isolated"}:
        options = options_for(rates, **machine)
        options.Training.gradientAccumulation(micro_batches)
        results.append(changes(Tagger(), options, batch(), steps=2))
    assert all(map(torch.equal, *results))


def test_weights_are_narrowed_afresh_in_each_step_of_several_micro_batches():
    options = options_for(WITH_FORMS)
    options.Training.gradientAccumulation(2)
    narrow = changes(Tagger(), options, batch(), steps=3)
    torch.set_float32_matmul_precision("highest")
    for got, wanted in zip(narrow, changes(Tagger(), options, batch(), steps=3), strict=True):
        assert 0 < (got - wanted).norm() < 3e-3 * wanted.norm()


def test_a_frozen_weight_is_narrowed_once_and_again_after_an_upload(monkeypatch, capfd):
    monkeypatch.setenv("TEGULA_PRINT", "setup")
    model, inputs = Tagger(), batch()
    model.down.requires_grad_(False)
    executor = poptorch.trainingModel(model, options_for(WITH_FORMS), torch.optim.SGD(model.parameters(), 0))
    for _ in range(2):
        exact = copy.deepcopy(model).double()(*inputs).item()
        assert executor(*inputs).item() == pytest.approx(exact, rel=1e-4)
        with torch.no_grad():
            model.down.weight.mul_(-8)
    assert len(re.findall(r'"narrow" on device 0, always live', capfd.readouterr().err)) == 2


def test_the_slices_of_a_head_share_the_forms_of_its_weight(monkeypatch, capfd):
    monkeypatch.setenv("TEGULA_PRINT", "narrow")
    options = options_for(WITH_FORMS, tile_memory=2**23)
    assert worst_error(Tagger(1000), options, batch(128)) < 1e-3
    printed = capfd.readouterr().err
    slices = (count(printed, "matmul") - 12) // 3
    assert slices > 1
    assert count(printed, "narrow") == 2 * 12 - 1 + 2 + 4 * slices


def test_a_call_notices_the_setting_and_new_weights():
    torch.manual_seed(0)
    model, x = nn.Linear(200, 96).eval(), torch.randn(64, 200)
    executor, results = poptorch.inferenceModel(model, options_for()), {}
    for level in "medium", "highest", "high", "medium":
        torch.set_float32_matmul_precision(level)
        assert torch.equal(results.setdefault(level, executor(x)), executor(x))
    assert torch.equal(results["high"], results["highest"])
    assert 1e-5 < (results["medium"] - results["highest"]).abs().max() < 1e-3
    with torch.no_grad():
        model.weight.neg_()
        assert (
            executor(x) - F.linear(x.double(), model.weight.double(), model.bias.double())
        ).abs().max() < 1e-3


def test_the_method_is_the_fastest_that_is_accurate_enough():
    def method(rates, **settings):
        return tegula.Options(machine=options_for(rates).machine, **settings).matmul_method

    assert method({"int16_flops": 64}) == method({"int16_flops": 64}, matmul_precision="high") == "f32"
    assert method({"int16_flops": 64, "bf16_flops": 64}, matmul_precision="medium") == "int16"
    assert method({"int16_flops": 64, "bf16_flops": 128}, precision="f16") == "int16"
    assert method({"int16_flops": 32}, matmul_precision="medium") == "f32"
    assert tegula.Options(machine=tegula.Machine("ipu-mk2"), matmul_precision="medium").matmul_method == "f32"
    with pytest.raises(tegula.InvalidError, match="'low' is not one of"):
        method(None, matmul_precision="low")


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.table, self.layer = nn.Embedding(WORDS, 64), layer

    def forward(self, ids, labels):
        return F.cross_entropy(self.layer(self.table(ids))[0].flatten(0, 1), labels.flatten() % 64)


@pytest.mark.parametrize("exchange", ["direct", "isolated"])
@pytest.mark.parametrize(("kind", "extra"), [(nn.LSTM, {"proj_size": 64}), (nn.GRU, {"bidirectional": True})])
def test_the_products_of_a_loop_are_narrow(kind, extra, exchange, monkeypatch, capfd):
    monkeypatch.setenv("TEGULA_PRINT", "narrow")
    torch.manual_seed(0)
    model = Recurrent(kind(64, 100, **extra))
    assert 1e-5 < worst_error(model, options_for(WITH_FORMS, exchange=exchange), batch()) < 1e-3
    printed = capfd.readouterr().err
    assert count(printed, "narrow") > 1.8 * count(printed, "matmul")
