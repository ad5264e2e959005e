"""Plans and searches of PyTorch models, on meta too."""

import numpy as np
import pytest
import torch
from torch import nn

import tegula
import tegula.torch as poptorch


class Model(nn.Module):
    def __init__(self, width=64, depth=4):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50, width), nn.Embedding(8, width)
        blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.layers = nn.Sequential(*blocks)
        self.head = nn.Linear(width, 50)
        self.register_buffer("places", torch.arange(8))
        self.scale = torch.full((width,), 0.5)

    def forward(self, x, labels=None):
        offsets = torch.arange(8, device=self.head.weight.device)[:, None]
        y = self.head(self.layers(self.tokens(x) * self.scale + self.positions(self.places) + offsets))
        return y if labels is None else nn.functional.cross_entropy(y[:, :-1].mT, labels[:, 1:])


def small_ipu(**machine):
    return poptorch.Options().setTarget("ipu-mk2", tile_count=4, **machine)


def test_a_plan_on_meta_is_that_of_the_real_model_and_of_its_run():
    options = small_ipu(exchange="isolated").setSchedule(devices=2)
    options.Training.gradientAccumulation(2)

    def planned(device):
        with torch.device(device):
            model, x = Model(), torch.zeros(8, 8, dtype=torch.long)
            optimizer = torch.optim.AdamW(model.parameters())
            plan = poptorch.plan(model, x, labels=x, options=options, optimizer=optimizer)
        return plan, model, optimizer, x

    on_meta, meta_model, *_ = planned("meta")
    real, model, optimizer, x = planned("cpu")
    assert real["fits"] and len(real["stages"]) == 2
    for key in "flops", "tile_bytes_max", "predicted_step_ms":
        assert on_meta[key] == pytest.approx(real[key], rel=0.01)
    assert meta_model.places.is_meta and meta_model.scale.is_meta and not optimizer.state
    executor = poptorch.trainingModel(model, options, optimizer)
    executor(x, labels=x)
    assert executor._programs.executor.exchanged_bytes == real["exchange_bytes"]


def test_a_model_far_larger_than_memory_is_planned_for_training_or_inference():
    with torch.device("meta"):
        model, x = Model(width=2**17), torch.zeros(4, 8, dtype=torch.long)
    options = poptorch.Options().setTarget("a100").setLayout(tensor_parallel=16)
    training = poptorch.plan(model, x, x, options=options)
    inference = poptorch.plan(model, x, options=options)
    assert training["fits"] and inference["flops"] == pytest.approx(2 * 32 * 4 * 2**34, rel=0.01)
    assert training["flops"] == pytest.approx(3 * inference["flops"], rel=0.01)


def test_a_traced_optimiser_is_planned_with_as_much_state():
    with torch.device("meta"):
        model, x = Model(), torch.zeros(4, 8, dtype=torch.long)
    adam, radam = (
        poptorch.plan(model, x, x, options=small_ipu(), optimizer=kind(model.parameters()))["tile_bytes_max"]
        for kind in (torch.optim.Adam, torch.optim.RAdam)
    )
    assert adam == radam


def with_calls(options, calls, folder):
    (folder / "layout").write_text("\n".join(calls))
    return options.clone().loadFromFile(folder / "layout")


def test_the_calls_of_a_tuned_layout_give_its_plan(tmp_path):
    with torch.device("meta"):
        model, x = Model(), torch.zeros(16, 8, dtype=torch.long)
    tuned = poptorch.tune(model, x[:2], labels=x[:2], options=small_ipu(), devices=2, batch=16, top=6)
    assert len({layout["micro_batch"] for layout in tuned["layouts"]}) > 1
    for layout in tuned["layouts"]:
        assert layout["replicas"] * layout["devices"] * layout["tensor_parallel"] == 2
        plan = poptorch.plan(model, x, labels=x, options=with_calls(small_ipu(), layout["calls"], tmp_path))
        assert plan["predicted_step_ms"] == pytest.approx(layout["predicted_step_ms"], rel=0.01)


def test_a_refusal_has_calls_and_fit_runs(tmp_path):
    model, x = Model(depth=8), torch.randint(50, (32, 8), generator=torch.Generator().manual_seed(0))
    needed = poptorch.plan(model, x, x, options=small_ipu())["tile_bytes_max"]
    options = small_ipu(tile_memory=needed * 3 // 4)
    with pytest.raises(tegula.DoesNotFitError, match=r"options\.setLayout\(") as refusal:
        poptorch.trainingModel(model, options)(x, x)
    for remedy in refusal.value.remedies:
        assert poptorch.plan(model, x, x, options=with_calls(options, remedy["calls"], tmp_path))["fits"]
    expected = model(x, x)
    torch.testing.assert_close(poptorch.trainingModel(model, options.setLayout(fit=True))(x, x), expected)


def test_an_onnx_file_is_planned_without_reading_its_weights(tmp_path):
    network = tegula.Network()
    network.add_input("x", np.float32, [None, 4096])
    network.add_weight("w", np.ones((4096, 4096), np.float32))
    network.add_node("MatMul", ["x", "w"], ["y"])
    network.add_output("y")
    network.finish().save(tmp_path / "model.onnx")
    model = tegula.open_model(tmp_path / "model.onnx", lazily=True)
    options = tegula.Options(machine=tegula.Machine("a100"), heads=[tegula.Head("mse")])
    assert tegula.plan(model, options)["fits"] and tegula.tune(model, options, devices=2, top=1)["layouts"]
    with open("/proc/self/smaps") as maps:
        mappings = maps.read().split(str(tmp_path / "model.onnx"))[1:]
    resident = [int(mapping.partition("Rss:")[2].split()[0]) for mapping in mappings]
    assert resident and sum(resident) < 16 * 1024


class Cut(Model):
    def forward(self, x, weights, lengths):
        states = self.layers(self.tokens(x))[:, : int(lengths.max())] * weights[:, None]
        return (self.head(states) if lengths.min() < 2 else states).square().mean()


def test_integers_that_decide_the_work_need_values_and_nothing_else_does():
    with torch.device("meta"):
        model, weights = Cut(depth=1), torch.empty(4, 1)
    x, short, long = torch.zeros(4, 8, dtype=torch.long), torch.full([4], 2), torch.tensor([8, 1, 8, 1])
    plans = [poptorch.plan(model, x, weights, lengths, options=small_ipu()) for lengths in (short, long)]
    assert plans[0]["predicted_step_ms"] < plans[1]["predicted_step_ms"]
    assert poptorch.tune(model, x, weights, long, options=small_ipu(), devices=2, top=1)["layouts"]
    with pytest.raises(tegula.UnsupportedError, match="real values, not on meta"):
        poptorch.plan(model, x, weights, long.to("meta"), options=small_ipu())
