"""Branches and loops that run on Tegula and in plain Python, and models that are made of them."""

import random

import torch
import torch.nn.functional as F
from following_torch import sgd
from torch import nn

import tegula.torch as poptorch

WIDTH, ROWS = 8, 4
STRUCTURES = ["cond", "for", "while", "scan"]


def cond(condition, then, otherwise):
    return poptorch.cond(condition, then, [], otherwise, [])[0]


def while_loop(goes_on, body, state):
    if poptorch.isRunningOnIpu():
        return torch.ops.higher_order.while_loop(goes_on, body, state, ())
    while goes_on(*state):
        state = body(*state)
    return state


def scan(step, state, xs):
    if poptorch.isRunningOnIpu():
        [state], ys = torch.ops.higher_order.scan(lambda h, x: step([h], x), [state], [xs], ())
        return state, ys
    ys = []
    for x in xs:
        [state], y = step([state], x)
        ys.append(y)
    return state, torch.stack(ys)


class Program(nn.Module):
    """Three blocks of statements, each of which gives a new `h` from it and from an earlier value."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.table = nn.LayerNorm(WIDTH), nn.Embedding(5 * WIDTH, WIDTH)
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
            row = self.table(torch.where(h[0, n] > 0, n, 9999))
            return self.run(first, h, other) * (h[0, n] + h[0, n].sign()).sqrt() + row / 4

        return cond(h[0, n] > 0, fragile, lambda: self.run(second, h, other))

    def run_for(self, n, h, other, first, _second):
        """The two parts of the state change places."""
        return sum(poptorch.for_loop(2 + n % 2, lambda a, b: (b, self.run(first, a, h) / 2), [h, other])) / 2

    def run_while(self, n, h, other, first, _second):
        def body(i, h, _change):
            new = self.run(first, h, other)
            return i + 1, new, (new - h).norm()

        count, state = h[n].argmax() % 4, (torch.tensor(0), h, torch.ones(()))
        return while_loop(lambda i, _h, change: (i < count) & (change >= 0), body, state)[1]

    def run_scan(self, _n, h, other, first, _second):
        def step(state, x):
            new = self.run(first, state[0], x).tanh()
            return [new], new * x

        last, outputs = scan(step, h, torch.stack([other, h, -other]))
        return last + outputs.mean(0) / 2

    def forward(self, x):
        h = x
        for index, block in enumerate(self.blocks):
            h = self.run(block, self.layers[index](h), x)
        return h, (h - x).square().mean()


def compiled_sets(model, x, capfd, monkeypatch):
    """The compute sets of a training step, as the compiler prints them."""
    monkeypatch.setenv("TEGULA_PRINT", "exchanges")
    poptorch.trainingModel(model, optimizer=sgd(model))(x)
    return [line for line in capfd.readouterr().err.splitlines() if " compute " in line]


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.norm, self.function = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), function

    def forward(self, x):
        return (self.function(self, self.layer(x)) - 1).square().mean()
