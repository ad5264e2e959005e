"""Kills a training run at random moments, resumes it each time, and compares it with one left alone.

Usage: PYTHONPATH=tests/python python tests/parity/killing.py [COUNT]
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from command import PROGRAM
from onnx import helper
from onnx_files import save_arrays, write_model

RESULTS = ["checkpoint", "log.jsonl", "best.safetensors", "end.safetensors"]


def timeless(path):
    return re.sub(rb'"time": [\d.]+', b"", path.read_bytes())


def write_files(folder, activation="Relu", width=64, rows=203):
    """model.onnx, with dropout and batch norm, and data.safetensors."""
    generator = np.random.default_rng(0)

    def normal(*shape):
        return generator.standard_normal(shape, np.float32)

    x = normal(rows, 20)
    save_arrays(folder / "data.safetensors", {"x": x, "y": x[:, :5].argmax(1)})
    weights = {"first.weight": normal(20, width) / 4, "second.weight": normal(width, 5) / 8}
    norm = {
        f"norm.{name}": 1 + normal(width) / 9 for name in ["weight", "bias", "running_mean", "running_var"]
    }
    nodes = [
        helper.make_node("MatMul", ["x", "first.weight"], ["a"]),
        helper.make_node("BatchNormalization", ["a", *norm], ["b"]),
        helper.make_node(activation, ["b"], ["c"]),
        helper.make_node("Dropout", ["c", "rate", "training"], ["d"]),
        helper.make_node("MatMul", ["d", "second.weight"], ["scores"]),
    ]
    constants = {"rate": np.float32(0.2), "training": np.bool_(True)}
    write_model(folder / "model.onnx", nodes, {"x": ["batch", 20]}, weights | norm | constants)
    return ["train", "model.onnx", "--data", "data.safetensors", "--loss", "cross-entropy"]


def command_in(folder, steps):
    folder.mkdir()
    flags = f"""--eval data.safetensors --eval-every 70 --steps {steps} --micro-batch 16 --iterations 7
        --optimizer adamw --no-bias-decay --warmup 10 --lr-schedule cosine
        --checkpoint checkpoint --checkpoint-every 50 --resume
        --log log.jsonl --save-best best.safetensors --save end.safetensors"""
    return [PROGRAM, *write_files(folder), *flags.split()]


def has_ended(command, folder, seconds):
    """Kills the command unless it ends in that time."""
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()
    message = process.communicate()[1]
    assert process.returncode in (0, -9), message
    return process.returncode == 0


def kill_and_resume(root, count, steps):
    """Returns how many kills left a later checkpoint than the kill before, and how many cut a write short."""
    alone = root / "alone"
    command = command_in(alone, steps)
    started = time.monotonic()
    assert has_ended(command, alone, 300)
    longest = (time.monotonic() - started) / 3
    generator = random.Random(0)
    kills = advances = cut_writes = 0
    while kills < count:
        folder = Path(tempfile.mkdtemp(dir=root)) / "killed"
        command = command_in(folder, steps)
        checkpoint, previous = folder / "checkpoint", b""
        while not has_ended(command, folder, generator.uniform(0, longest) if kills < count else 300):
            kills += 1
            present = checkpoint.read_bytes() if checkpoint.exists() else b""
            advances += present != previous
            cut_writes += any(folder.glob("checkpoint.*.tmp"))
            previous = present
        for name in RESULTS:
            assert timeless(folder / name) == timeless(alone / name), name
        assert not list(folder.glob("checkpoint.*"))
    return advances, cut_writes


if __name__ == "__main__":
    kill_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    with tempfile.TemporaryDirectory() as scratch:
        advanced, cut = kill_and_resume(Path(scratch), kill_count, 5000)
    print(
        f"Same bits after {kill_count} kills: {advanced} followed a new checkpoint, {cut} cut a write short."
    )
