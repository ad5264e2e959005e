"""What a step need not hold: a tied head's gradient, a constant twice, or pages that it will not use."""

import re

import pytest
import torch
import torch.nn.functional as F
from following_torch import follow, sgd
from torch import nn

import tegula.torch as poptorch
from tegula._library import lib
from tegula.torch import _prefault

WORDS, WIDTH = 1500, 48


class Translator(nn.Module):
    """One table serves an encoder, a decoder and the head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(WORDS, WIDTH)
        self.encoder, self.decoder = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, source, target, labels):
        context = self.encoder(self.table(source)).tanh()
        y = self.decoder(self.table(target) + context).tanh()
        return F.cross_entropy(F.linear(y, self.table.weight), labels)


def tokens(count):
    return tuple(torch.randint(WORDS, (3, count), generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize(("count", "is_deferred"), [(20, True), (2 * WIDTH, False)])
def test_a_tied_heads_gradient_waits_if_its_operands_are_smaller(monkeypatch, capfd, count, is_deferred):
    monkeypatch.setenv("TEGULA_PRINT", "defer")
    follow(Translator(), tokens(count))
    products = re.findall(r"^0 W .*: matmul\(.*", capfd.readouterr().err, re.M)
    assert [f", {WORDS}]" in line for line in products] == [not is_deferred, False, is_deferred]


def test_a_deferred_gradient_has_the_same_bits_whatever_the_schedule():
    results = []
    for exchange, schedule, recompute in ("direct", "1f1b", False), ("isolated", "zb-h1", True):
        model = Translator()
        options = poptorch.Options().setTarget(tile_count=8, tile_memory=1 << 20, exchange=exchange)
        options.setSchedule(schedule, recompute=recompute)
        poptorch.trainingModel(model, options, sgd(model))(*tokens(20))
        results.append(torch.cat([weight.flatten() for weight in model.parameters()]))
    assert torch.equal(*results)


class Masked(nn.Module):
    """Three layers make equal masks, and the others ones that differ in an element, or only in shape."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(5))

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            mask = torch.ones(128, 128).tril()
            mask[-1, -1] += index == 1
            x = layer(x) * (mask[None] if index == 4 else mask)
        return x.square().mean()


def test_equal_constants_are_held_once():
    constants = follow(Masked(), (torch.randn(128, 128),))._compiled.program.graph.constants
    assert sum(x.numel() == 128 * 128 for x in constants.values()) == 3


@pytest.fixture
def hints(monkeypatch):
    given = []

    class Library:
        def tg_state_prefault(self, size):
            given.append(size)
            lib.tg_state_prefault(size)

    monkeypatch.setattr(_prefault, "lib", Library())
    return given


def test_pages_are_touched_ahead_only_for_state_that_is_new(hints):
    model = Translator()
    model.table.requires_grad_(False)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.AdamW(model.parameters()))
    trainer(*tokens(20))
    trainer(*tokens(21))
    assert hints == [4 * (WORDS * WIDTH + 3 * 2 * (WIDTH + 1) * WIDTH), 0]
    trainer.copyWeightsToHost()
    poptorch.inferenceModel(model)(*tokens(20))
    poptorch.trainingModel(Translator(), poptorch.Options().setLayout(offload="weights"))(*tokens(20))
    assert not any(hints[2:])
