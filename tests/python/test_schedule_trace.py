"""`tegula schedule --trace` on PyTorch's real traces, and its CSV in torch.distributed.pipelining."""

import json

import pytest
import torch
from command import PROGRAM, Command
from torch import nn
from torch.profiler import profile, record_function


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(64, hidden), nn.Linear(hidden, 64)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self, labels):
        super().__init__()
        self.blocks = nn.ModuleList(Block(hidden) for hidden in (32, 32, 64))
        self.labels = labels

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            if self.labels:
                with record_function(f"blocks.{index}"):
                    x = block(x)
            else:
                x = block(x)
        return x


@pytest.mark.parametrize(
    ("way", "split"),
    [
        ("modules", ["Block_1", "Block_2"]),
        ("labels", ["blocks.1", "blocks.2"]),
        ("operators", [f"linear_{index}" for index in range(1, 6)]),
    ],
)
def test_layers_are_found_in_one_process(tmp_path, way, split):
    model = Net(way == "labels")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with profile(with_stack=way == "modules", profile_memory=True) as profiler:
        for _ in range(3):
            optimizer.zero_grad()
            nn.MSELoss()(model(torch.ones(16, 64)), torch.zeros(16, 64)).backward()
            optimizer.step()
    path = tmp_path / "trace.json.gz"
    profiler.export_chrome_trace(str(path))
    found = Command(tmp_path)(
        "schedule", "1f1b", "--trace", path, "--devices", len(split) + 1, "--micro-batches", 4
    )
    assert found["split"] == split
    assert all(cost["forward"] > 0 and cost["weight_gradient"] > 0 for cost in found["stage_costs"])
    if way != "operators":
        # The first block keeps its hidden activations and its output.
        assert found["stage_costs"][0]["activation"] == 16 * (32 + 64) * 4


PIPELINE = """
    import json, os, subprocess, sys
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed import pipelining
    from torch.profiler import profile, tensorboard_trace_handler

    tegula, folder = sys.argv[1:]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = 0 if os.fork() else 1
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(6)]
    x, y, loss = torch.randn(24, 32), torch.randn(24, 32), nn.functional.mse_loss
    expected = loss(nn.Sequential(*layers)(x), y)
    expected.backward()
    part = nn.Sequential(*(layers[5:] if rank else layers[:5]))
    gradients = [weight.grad for weight in part.parameters()]
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)

    def stage():
        return pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))

    def step(schedule):
        part.zero_grad()
        losses = []
        schedule.step(target=y, losses=losses) if rank else schedule.step(x)
        assert not rank or torch.allclose(sum(losses) / 6, expected)
        for weight, gradient in zip(part.parameters(), gradients):
            torch.testing.assert_close(weight.grad, gradient)

    def trace_and_search(schedule, name):
        with profile(on_trace_ready=tensorboard_trace_handler(f"{folder}/{name}", use_gzip=True)):
            step(schedule)
        dist.barrier()
        if rank == 0:
            line = f"schedule auto --trace {name} --micro-batches 6 --csv order.csv --json"
            subprocess.run([tegula, *line.split()], cwd=folder, check=True)
        dist.barrier()
        searched = pipelining.schedules._PipelineScheduleRuntime([stage()], 6, loss_fn=loss)
        searched._load_csv(f"{folder}/order.csv")
        return searched

    unlabelled = pipelining.Schedule1F1B(stage(), 6, loss_fn=loss)
    step(trace_and_search(trace_and_search(unlabelled, "first"), "second"))
    dist.destroy_process_group()
    assert rank or os.wait()[1] == 0
"""


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its CSV runtime gives other gradients than its 1F1B")
def test_a_csv_from_a_pipelines_trace_runs_in_pytorch_with_the_same_loss(script, tmp_path):
    printed = script(PIPELINE, PROGRAM, tmp_path).splitlines()
    results = [json.loads(line) for line in printed if line.startswith("{")]
    assert len(results) == 2
    for found in results:
        assert found["devices"] == 2
        assert found["makespan"] >= found["lower_bound"] * (1 - 1e-9) > 0
        assert found["stage_costs"][0]["input_gradient"] == 0 < found["stage_costs"][1]["input_gradient"]
    assert Command(tmp_path)("schedule", "zb-h1", "--trace", tmp_path / "second")["micro_batches"] == 6
    one_rank = min((tmp_path / "first").iterdir())
    assert Command(tmp_path)("schedule", "1f1b", "--trace", one_rank, "--micro-batches", 6)["devices"] == 2
