"""Seeded random programs of branches and loops, trained and run beside plain Python in PyTorch."""

import copy

import pytest
import torch
from control_flow import ROWS, WIDTH, Program
from following_torch import assert_close, sgd

import tegula.torch as poptorch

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
    assert not executor._programs._loops.are_written_out
    for name, expected in reference.state_dict().items():
        assert_close(model.state_dict()[name], expected, name=name)
    return model, reference


@pytest.mark.parametrize(("seed", "layout"), list(enumerate([*LAYOUTS] * 2)))
def test_a_program_follows_pytorch(seed, layout):
    model, reference = follow_program(seed, layout)
    x = torch.randn(ROWS, WIDTH)
    if layout == "plain":
        assert_close(poptorch.inferenceModel(model)(x)[0], reference(x)[0])
