"""Seeded random programs of branches and loops, trained and run beside plain Python in PyTorch."""

import copy
import random
import re

import pytest
import torch
import torch.nn.functional as F
from following_torch import Function, assert_close, sgd
from torch import nn

import tegula.torch as poptorch

WIDTH, ROWS = 8, 4
STRUCTURES = ["cond"]


def cond(condition, then, otherwise):
    return poptorch.cond(condition, then, [], otherwise, [])[0]


class Program(nn.Module):
    """Three blocks of statements, each of which gives a new `h` from it and from an earlier value."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.table = nn.LayerNorm(WIDTH), nn.Embedding(40, WIDTH)
        self.recurrent = nn.GRU(WIDTH, WIDTH)
        draw = random.Random(seed)
        self.blocks = [self.statement(draw, 2, STRUCTURES) for _ in range(3)]

    def statement(self, draw, depth, kinds=None):
        plain = ["linear", "linear", "norm", "mix", "lookup", "recurrent", "same"]
        kind = draw.choice(kinds or plain + (STRUCTURES * 2 + ["pair"] * 2) * (depth > 0))
        inner = [] if kind in plain else [self.statement(draw, depth - 1) for _ in range(2)]
        return kind, draw.randrange(4), *inner

    def run(self, statement, h, other):
        kind, n, *inner = statement
        return getattr(self, f"run_{kind}")(n, h, other, *inner)

    def run_linear(self, n, h, other):
        return self.layers[n](h).tanh() + other / 4

    def run_norm(self, n, h, _other):
        return F.gelu(self.norm(h)) / (n + 1)

    def run_mix(self, n, h, other):
        return (h @ other.T).softmax(1) @ self.layers[n].weight[:ROWS] + h / 2

    def run_lookup(self, n, h, _other):
        return h / 2 + self.table(h.argmax(1) + n) / 2

    def run_recurrent(self, _n, h, _other):
        return self.recurrent(h)[0]

    def run_same(self, n, h, other):
        return other if n % 2 else h

    def run_pair(self, _n, h, other, first, second):
        return self.run(second, self.run(first, h, other), h)

    def run_cond(self, n, h, other, first, second):
        def fragile():
            """NaN, and an index out of range, where it is not taken."""
            row = self.table(torch.where(h[0, n] > 0, n, 99))
            return self.run(first, h, other) * (h[0, n] + h[0, n].sign()).sqrt() + row / 4

        return cond(h[0, n] > 0, fragile, lambda: self.run(second, h, other))

    def forward(self, x):
        h = x
        for index, block in enumerate(self.blocks):
            h = self.run(block, self.layers[index](h), x)
        return h, (h - x).square().mean()


LAYOUTS = {
    "plain": lambda options: options,
    "replicas": lambda options: options.replicationFactor(2).setLayout(shard="weights"),
    "pipeline": lambda options: options.setSchedule("zb-h1", devices=3, recompute=True),
    "group": lambda options: options.setLayout(tensor_parallel=2),
    "tiles": lambda options: options.setTarget("ipu-mk2", tile_count=6, exchange="isolated"),
}


def follow_program(seed, layout):
    """Each micro-batch of each replica goes its own way."""
    model = Program(seed)
    reference, options = copy.deepcopy(model), poptorch.Options().outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(3 if layout == "pipeline" else 1 + seed % 2)
    options = LAYOUTS[layout](options)
    count = options.Training.gradient_accumulation * options.replication_factor
    stepper, executor = sgd(reference), poptorch.trainingModel(model, options, sgd(model))
    for _ in range(3):
        x = torch.randn(count * ROWS, WIDTH)
        results, losses = zip(*map(reference, x.split(ROWS)), strict=True)
        assert_close(executor(x)[0], torch.cat(results))
        stepper.zero_grad()
        (sum(losses) / count + 0 * sum(weight.sum() for weight in reference.parameters())).backward()
        stepper.step()
    for name, expected in reference.state_dict().items():
        assert_close(model.state_dict()[name], expected, name=name)
    return model, reference


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_a_program_follows_pytorch(seed, layout):
    model, reference = follow_program(seed, layout)
    x = torch.randn(ROWS, WIDTH)
    if layout == "plain":
        assert_close(poptorch.inferenceModel(model)(x)[0], reference(x)[0])


def compiled_sets(model, x, capfd, monkeypatch):
    """The compute sets of a training step, as the compiler prints them."""
    monkeypatch.setenv("TEGULA_PRINT", "exchanges")
    poptorch.trainingModel(model, optimizer=sgd(model))(x)
    return [line for line in capfd.readouterr().err.splitlines() if " compute " in line]


def test_all_of_a_branchs_products_are_conditional(capfd, monkeypatch):
    first, second = nn.Conv1d(ROWS, ROWS, 3, padding=1), nn.Linear(WIDTH, WIDTH)
    model = Function(lambda x: cond(x.sum() > 0, lambda: first(x), lambda: second(x)).square().mean())
    model.layers = nn.ModuleList([first, second])
    sets = compiled_sets(model, torch.ones(2, ROWS, WIDTH), capfd, monkeypatch)
    products = [line for line in sets if re.search(r": (matmul|conv)\w*,", line)]
    assert len(products) >= 4 and all(", if t" in line for line in products)
