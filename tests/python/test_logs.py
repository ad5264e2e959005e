"""The command's log against PyTorch's figures, and its events as TensorBoard reads them."""

import json
import time

import numpy as np
import pytest
import torch
from command import Command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def train(folder, flags, model="tiny", data="data.npz"):
    Command(folder)("train", model, "--data", data, "--no-shuffle", *flags.split())


def log_in(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


@pytest.fixture
def folder(tmp_path):
    random = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x=random.random((8, 10), np.float32), y=random.integers(10, size=8))
    return tmp_path


@pytest.mark.parametrize(
    "flags",
    [
        "--micro-batch 8",
        "--micro-batch 8 --clip-norm 0.01",
        "--micro-batch 2 --replicas 4 --clip-norm 0.01",
        "--micro-batch 8 --precision f16",
    ],
)
def test_the_log_has_pytorchs_rate_and_norm(folder, flags):
    start = time.time()
    train(folder, "--steps 0 --save first.npz")
    train(folder, f"--steps 2 --lr 0.5 --warmup 4 --log log {flags}")
    data, weights = np.load(folder / "data.npz"), np.load(folder / "first.npz").values()
    bias, weight = (torch.tensor(x, requires_grad=True) for x in sorted(weights, key=np.ndim))
    scores = torch.nn.functional.linear(torch.tensor(data["x"]), weight, bias)
    torch.nn.functional.cross_entropy(scores, torch.tensor(data["y"])).backward()
    first, second = log_in(folder)
    norm = torch.nn.utils.get_total_norm([weight.grad, bias.grad]).item()
    assert first["gradient_norm"] == pytest.approx(norm, 5e-3)
    assert (first["learning_rate"], second["learning_rate"]) == (0.125, 0.25)
    assert first["loss_scale"] == (65536 if "f16" in flags else 1)
    assert start <= first["time"] <= second["time"] <= time.time()


GPT = "gpt:layers=2,width=32,heads=2,context=8,classes=300"


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("mlp:layers=2,width=300", "--micro-batch 256"),
        ("cnn:width=8", "--target ipu-mk2 --tiles 16 --exchange isolated --optimizer rmsprop"),
        ("resnet20:layers=8,image=8", "--micro-batch 8 --target a100"),
        (GPT, "--optimizer sgd --replicas 3"),
        (GPT, "--devices 2 --accumulate 2 --weight-precision bf16"),
        (GPT, "--tensor-parallel 2 --replicas 2 --shard weights --optimizer lamb"),
    ],
)
def test_a_log_has_the_norm_that_clipping_takes_and_changes_no_weight(tmp_path, model, flags):
    def run(more):
        common = "--steps 2 --workers 1 --micro-batch 2 --clip-norm 0"
        train(tmp_path, f"{common} {flags} {more}", model, "synthetic")

    run("--save plain.safetensors")
    run("--save logged.safetensors --log log")
    assert (tmp_path / "plain.safetensors").read_bytes() == (tmp_path / "logged.safetensors").read_bytes()
    measured = [line["gradient_norm"] for line in log_in(tmp_path)]
    run("--clip-norm 1e30 --log log")
    assert measured == pytest.approx([line["gradient_norm"] for line in log_in(tmp_path)], 1e-3)


def test_tensorboard_reads_the_events_of_a_resumed_run(folder):
    flags = "--micro-batch 2 --eval data.npz --clip-norm 1 --log log --tensorboard runs/a --checkpoint kept"
    train(folder, f"{flags} --steps 140")
    earlier = (folder / "kept").read_bytes()
    train(folder, f"{flags} --steps 160 --resume")
    (folder / "kept").write_bytes(earlier)  # as if that run had been killed
    train(folder, f"{flags} --steps 152 --resume --lr 0.2")
    events = EventAccumulator(str(folder / "runs/a")).Reload()
    for name in "loss", "learning_rate", "gradient_norm", "loss_scale", "eval_loss", "eval_accuracy":
        logged = [line for line in log_in(folder) if name in line]
        assert [event.step for event in events.Scalars(name)] == [line["step"] for line in logged]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(
            [line[name] for line in logged]
        )
    assert events.Scalars("loss")[-1].step == 152
