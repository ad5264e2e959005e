"""Pipelines and replicas give the numbers of one device, and schedules with the same cuts the same bits."""

from functools import cache, partial

import pytest
import torch
from following import (
    Recipe,
    assert_changes_agree,
    assert_follows,
    assert_same_bits,
    export,
    train,
    train_reference,
)
from models import GPT, WORKLOADS, cross_entropy
from safetensors.torch import load_file
from torch import nn

ONE_STAGE_EACH = ["gpipe", "1f1b", "zb-h1", "zb-h2", "auto"]
TWO_STAGES_EACH = ["interleaved", "looped-bfs", "zb-v", "dualpipe-v"]

# A built-in's name, its PyTorch twin, and the micro-batch.
MODELS = {
    "gpt": ("gpt:layers=4,width=32,heads=2", partial(GPT, width=32, heads=2), 1),
    "unet": ("unet", WORKLOADS["unet"].model, 2),
    "resnet20": ("resnet20", WORKLOADS["resnet20"].model, 4),
}


@cache
def run_of(name, replicas):
    _, make, micro_batch = MODELS[name]
    torch.manual_seed(3)
    recipe = Recipe(micro_batch, 8, replicas, settings={"lr": 0.002, "momentum": 0.9})
    return train_reference(make(), WORKLOADS[name].loss, *WORKLOADS[name].data(2 * recipe.rows), recipe)


@pytest.mark.parametrize(("devices", "replicas"), [(2, 3), (3, 2), (4, 1)])
@pytest.mark.parametrize("schedules", [ONE_STAGE_EACH, TWO_STAGES_EACH], ids=["one chunk", "two chunks"])
@pytest.mark.parametrize("name", MODELS)
def test_every_schedule_follows_pytorch(tegula, name, schedules, devices, replicas):
    reference = run_of(name, replicas)
    layout = ["--devices", devices, "--chunks", 1 if schedules is ONE_STAGE_EACH else 2]
    first = assert_follows(tegula, MODELS[name][0], reference, *layout, "--schedule", schedules[0])
    for index, schedule in enumerate(schedules[1:]):
        flags = [*layout, "--schedule", schedule] + ["--recompute"] * ((index + devices) % 2)
        assert_same_bits(first, train(tegula, MODELS[name][0], reference, 2, flags)[1])


class Knotted(nn.Module):
    """One weight used twice in a stage and again in another, a skip over all, and an untrained input."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(9, 17), nn.Linear(17, 17), nn.Linear(17, 17)
        self.shared, self.norm = nn.Linear(17, 17), nn.BatchNorm1d(17)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(17 + 9, 5)

    def forward(self, x):
        skip = self.first(x)
        y = self.shared(self.shared(skip).tanh())
        y = self.dropout(self.norm(self.second(y)).relu())
        y = self.shared(self.dropout(self.third(y)))
        return self.head(torch.cat([y * skip, x], 1))


def knotted(tegula, recipe, dropout=0.0, labels=lambda y: y):
    torch.manual_seed(4)
    model = Knotted(dropout)
    x, y = torch.randn(4 * recipe.rows, 9), labels(torch.randint(5, (4 * recipe.rows,)))
    path = export(model, x[: recipe.micro_batch], tegula.folder / "model.onnx")
    return path, train_reference(model, cross_entropy, x, y, recipe)


FOUR_STAGES = ["--loss", "cross-entropy", "--devices", 4, "--split", "second,third,head"]


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h2"])
@pytest.mark.parametrize("clip_norm", [0, 0.1])
def test_shared_weights_skips_and_clipping(tegula, schedule, clip_norm):
    path, reference = knotted(tegula, Recipe(6, 5, 3, settings={"lr": 0.1}, clip_norm=clip_norm))
    weights = assert_follows(tegula, path, reference, *FOUR_STAGES, "--schedule", schedule, "--recompute")
    assert_changes_agree(reference.start, reference.end, weights, 1e-3)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_fewer_micro_batches_than_stages(tegula, micro_batches):
    path, reference = knotted(tegula, Recipe(6, micro_batches))
    for schedule in ONE_STAGE_EACH + TWO_STAGES_EACH:
        devices = 4 if schedule in ONE_STAGE_EACH else 2
        assert_follows(tegula, path, reference, *FOUR_STAGES, "--devices", devices, "--schedule", schedule)


def test_ignored_labels_count_over_the_whole_step(tegula):
    def ignore(y):
        y[:9] = y[20:23] = y[36:72] = -100  # a whole micro-batch, parts of others, and all of the second step
        return y

    path, reference = knotted(tegula, Recipe(6, 3, 2, settings={"lr": 0.1}), labels=ignore)
    assert reference.losses[1] == 0
    assert_changes_agree(
        reference.start, reference.end, assert_follows(tegula, path, reference, *FOUR_STAGES), 1e-3
    )


def test_dropout_keeps_its_masks(tegula):
    path, reference = knotted(tegula, Recipe(6, 8, 2), dropout=0.5)
    losses, first = train(tegula, path, reference, 4, [*FOUR_STAGES, "--schedule", "gpipe"])
    for flags in (["1f1b", "--recompute"], ["zb-h1", "--recompute", "--exchange", "isolated"], ["zb-h2"]):
        assert_same_bits(first, train(tegula, path, reference, 4, [*FOUR_STAGES, "--schedule", *flags])[1])
    assert train(tegula, path, reference, 4, [*FOUR_STAGES, "--seed", 1])[0] != losses


def test_an_overflowed_step_is_skipped_everywhere(tegula):
    torch.manual_seed(5)
    recipe = Recipe(4, 2, 2, settings={"lr": 1e-3})
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
    x, y = torch.randn(2 * recipe.rows, 6), 0.1 * torch.randn(2 * recipe.rows, 2)
    y[5] = 1e4  # in the first step, on the second replica
    path = export(model, x[:4], tegula.folder / "model.onnx")
    reference = train_reference(model, nn.functional.mse_loss, x, y, recipe)
    flags = ["--loss", "mse", "--devices", 2, "--precision", "f16"]
    assert_same_bits(reference.start, train(tegula, path, reference, 1, flags)[1])
    second_alone = train_reference(model, nn.functional.mse_loss, x[16:], y[16:], recipe)
    assert_changes_agree(reference.start, second_alone.end, train(tegula, path, reference, 2, flags)[1])


def test_rows_that_do_not_fill_a_step(tegula):
    path, reference = knotted(tegula, Recipe(7))
    train(tegula, path, reference, 0, FOUR_STAGES)
    layout = ["--micro-batch", 3, "--accumulate", 2, "--replicas", 2]
    files = ["--data", "data.safetensors", "--eval", "data.safetensors", "--save", "end.safetensors"]
    results = tegula("train", path, *FOUR_STAGES, *layout, *files, "--epochs", 1)
    assert results["steps"] == 2
    assert "leaves out 4 of the 28 rows" in tegula.stderr

    model = Knotted().eval()
    model.load_state_dict(load_file(tegula.folder / "end.safetensors"), strict=False)
    output = model(reference.arrays["x"])
    assert results["eval_loss"] == pytest.approx(cross_entropy(output, reference.arrays["y"]).item(), 1e-5)
    assert results["eval_accuracy"] == pytest.approx(
        (output.argmax(1) == reference.arrays["y"]).float().mean().item()
    )
