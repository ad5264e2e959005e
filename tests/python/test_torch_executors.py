"""When weights move between the user's module and the devices, and what a call takes and gives."""

import copy
import gc
import io
import json
import logging
import types
from collections import namedtuple

import pytest
import torch
from following_torch import WithLoss, assert_close, classifier
from torch import nn

import tegula
import tegula.torch as poptorch

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


def counted(executor):
    """Wraps copyWeightsToHost as users do, and gives the list of its calls."""
    calls, real = [], executor.copyWeightsToHost
    executor.copyWeightsToHost = types.MethodType(lambda _self: calls.append(real()), executor)
    return calls


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def same_state(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.values(), second.values(), strict=True))


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@both_precisions
def test_any_read_makes_one_download(dtype):
    model, batch = classifier(dtype=dtype)
    weight, mean = model.body[0].weight, model.body[1].running_mean
    executor = poptorch.trainingModel(model)
    downloads = counted(executor)
    reads = [
        lambda: weight.data,
        lambda: mean.tolist(),
        lambda: torch.equal(torch.ones(1), weight),
        lambda: torch.cat(tensors=[torch.ones(1), mean]),
        lambda: str(list(model.parameters())),
        lambda: model.body[0](batch[0]),
        executor.state_dict,
        lambda: copy.deepcopy(model),
        lambda: pickled(model),
    ]
    for count, read in enumerate(reads, 1):
        before = weight.clone()
        executor(*batch)
        executor(*batch)
        assert weight.shape == (8, 6) and weight.grad is None
        assert len(downloads) == count - 1
        read()
        assert len(downloads) == count
        assert not torch.equal(weight, before)
        read()
        assert len(downloads) == executor.transfers["downloads"] == count
    executor.copyWeightsToHost()
    assert (executor.transfers["downloads"], executor.transfers["uploads"]) == (len(reads), 1)
    assert weight.dtype == dtype


def test_copies_of_a_stale_model_are_plain():
    model, batch = classifier()
    poptorch.BeginBlock(model.body[4], ipu_id=1)
    executor = poptorch.trainingModel(model)
    for copier in (
        pickled,
        lambda m: pickled(m.state_dict(keep_vars=True)),
        lambda m: pickled(copy.deepcopy(m)),
    ):
        executor(*batch)
        assert b"tegula." not in copier(model)
    assert {type(x) for x in model.state_dict(keep_vars=True).values()} == {nn.Parameter, torch.Tensor}


@both_precisions
def test_inference_gets_the_trained_weights(dtype):
    model, batch = classifier(dtype=dtype)
    early = poptorch.inferenceModel(model.eval())
    early(batch[0])
    trainer = poptorch.trainingModel(model.train(), optimizer=adam(model))
    downloads = counted(trainer)
    trainer(*batch)
    late = poptorch.inferenceModel(model.eval())
    for turn, host_reads_first in enumerate([False, True, False], 1):
        trainer(*batch)
        if host_reads_first:
            model.state_dict()
        for executor in early, late, early:
            assert_close(executor(batch[0]), model(batch[0]), 1e-4 if dtype == torch.float32 else 5e-3)
        assert len(downloads) == trainer.transfers["downloads"] == turn
        assert early.transfers["uploads"] <= turn + 1 and late.transfers["uploads"] <= turn
    assert trainer.transfers["uploads"] == 1


@both_precisions
def test_an_upload_discards_training_that_the_host_has_not_read(dtype):
    model, batch = classifier(dtype=dtype)
    start = copy.deepcopy(model.state_dict())
    executor = poptorch.trainingModel(model)
    first = executor(*batch)[1]
    assert executor(*batch)[1] != first
    executor.copyWeightsToDevice()
    assert same_state(model.state_dict(), start)
    assert executor.transfers["downloads"] == 0
    assert executor(*batch)[1] == first
    executor.load_state_dict(start)
    assert executor(*batch)[1] == first


def test_steps_on_the_host_reach_an_inference_model_with_an_upload(caplog):
    model, (x, labels) = classifier()
    executor, optimizer = poptorch.inferenceModel(model.eval()), adam(model)
    before = executor(x)
    for _ in range(2):
        model(x, labels)[1].backward()
        optimizer.step()
        assert torch.equal(executor(x), before)
        assert_close(executor(x[:5]), before[:5])
    assert [
        "copyWeightsToDevice" in record.message
        for record in caplog.records
        if record.levelno >= logging.WARNING
    ] == [True]
    executor.copyWeightsToDevice()
    assert_close(executor(x), model(x))
    assert not torch.equal(executor(x), before)


def test_the_optimiser_changes_from_the_next_call():
    model, batch = classifier()
    optimizer = poptorch.optim.SGD(model.parameters(), 0.1)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    assert executor(*batch)[1] != executor(*batch)[1]
    optimizer.param_groups[0]["lr"] = 0
    assert executor(*batch)[1] == executor(*batch)[1]
    executor.setOptimizer(torch.optim.SGD(model.body[4].parameters(), 0.1))
    first, last = model.body[0].weight.clone(), model.body[4].weight.clone()
    executor(*batch)
    assert torch.equal(model.body[0].weight, first) and not torch.equal(model.body[4].weight, last)
    assert executor.transfers["uploads"] == 1


def dropping(dtype, options=None):
    model, batch = classifier(0.3, dtype)
    return poptorch.trainingModel(model, options, adam(model)), batch


def losses(executor, batch):
    return [executor(*batch)[1].item() for _ in range(3)]


@both_precisions
def test_detaching_changes_nothing(dtype):
    (executor, batch), (steady, _) = dropping(dtype), dropping(dtype)
    assert losses(executor, batch) == losses(steady, batch)
    executor.detachFromDevice()
    assert not executor.isAttachedToDevice() and executor.transfers["downloads"] == 1
    assert losses(executor, batch) == losses(steady, batch)
    assert executor.isAttachedToDevice()
    assert same_state(executor.state_dict(), steady.state_dict())


def test_a_saved_executor_goes_on_in_another_process(script, tmp_path):
    paths, expected = [], []
    for dtype in torch.float32, torch.float16:
        executor, batch = dropping(dtype)
        losses(executor, batch)
        paths.append(tmp_path / str(dtype))
        executor.save(paths[-1])
        assert executor.isAttachedToDevice()
        expected.append(str(losses(executor, batch)))
    source = """
        import sys, tegula.torch as poptorch
        from following_torch import classifier
        for path in sys.argv[1:]:
            executor = poptorch.load(path)
            batch = classifier(dtype=executor.model.body[0].weight.dtype)[1]
            print([executor(*batch)[1].item() for _ in range(3)])
    """
    assert script(source, *paths).splitlines() == expected


@both_precisions
def test_an_offline_executor_runs_only_once_loaded(dtype, tmp_path):
    executor, batch = dropping(dtype, poptorch.Options().randomSeed(7).useOfflineIpuTarget())
    executor.compile(*batch)
    with pytest.raises(poptorch.Error, match="offline"):
        executor(*batch)
    executor.save(tmp_path / "saved")
    online = dropping(dtype, poptorch.Options().randomSeed(7).useIpuModel(True))[0]
    assert losses(poptorch.load(tmp_path / "saved"), batch) == losses(online, batch)
    (tmp_path / "saved").write_bytes((tmp_path / "saved").read_bytes()[:999])
    with pytest.raises(tegula.InvalidError, match="not a whole file"):
        poptorch.load(tmp_path / "saved")


def test_training_outlives_its_executor():
    (executor, batch), (steady, _) = dropping(torch.float32), dropping(torch.float32)
    assert losses(executor, batch) == losses(steady, batch)
    model = executor.model
    del executor
    gc.collect()
    steady.destroy()
    assert same_state(model.state_dict(), steady.model.state_dict())


def test_output_modes():
    def run(*mode):
        model, batch = classifier()
        options = poptorch.Options().deviceIterations(2).replicationFactor(2).outputMode(*mode)
        options.Training.gradientAccumulation(2)
        return poptorch.trainingModel(model, options)(*batch)

    modes = poptorch.OutputMode
    scores, loss = run(modes.All)
    assert (scores.shape, loss.shape) == ((24, 3), (8,))
    assert_close(
        loss, nn.functional.cross_entropy(scores, classifier()[1][1], reduction="none").view(8, 3).mean(1)
    )
    assert torch.equal(run(modes.Default)[0], scores[-6:])
    assert torch.equal(run(modes.EveryN, 2)[1], loss[4:])
    assert_close(run(modes.Sum)[1], loss.view(4, 2).sum(0))


def test_any_rows_are_taken_but_tensors_must_agree_on_them():
    model, (x, labels) = classifier()
    executor = poptorch.inferenceModel(
        model.eval(), poptorch.Options().deviceIterations(2).replicationFactor(3)
    )
    with pytest.raises(tegula.InvalidError, match=r"'x' has 20 rows.* 2 device iterations.* 3 replicas = 6"):
        executor(x[:20], labels[:4])
    for count in 20, 24, 12, 7, 1:
        assert_close(executor(x[:count]), model(x[:count]))


Pair = namedtuple("Pair", "first second")


class Flexible(nn.Module):
    def forward(self, x, pair=None, shift=None, *, power=2, buffer=None):
        y = x**power + (0 if shift is None else shift)
        if buffer is not None:
            buffer.copy_(y)
        return {"y": y, "more": [Pair(x, None), pair and pair[0] * pair[1]["z"]], "power": power}


def test_arguments_and_results_may_be_nested_and_named():
    model, x, y = Flexible(), torch.randn(3, 2).double().t(), torch.tensor(4)
    executor = poptorch.inferenceModel(model)
    for _ in range(2):
        torch.testing.assert_close(executor(x, shift=y), model(x, shift=y), rtol=1e-6, atol=0)
        torch.testing.assert_close(executor(shift=y, x=x), executor(x, None, y, power=2))
    torch.testing.assert_close(executor(x), model(x), rtol=1e-6, atol=0)
    buffer = torch.zeros(2, 3)
    for power in 3, 4, 3:
        results = executor(x.float(), (y, {"z": y}), buffer=buffer, power=power)
        assert results["more"][1] == 16 and results["power"] == power and torch.equal(buffer, results["y"])
        assert_close(buffer, x**power)


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(2))

    def forward(self, x):
        return poptorch.identity_loss(poptorch.ipu_print_tensor(x * self.scale, "scaled"), "sum")


@both_precisions
def test_a_rank_0_parameter_prints_and_gives_gradients(dtype, capsys):
    model = Scalar().to(dtype)
    executor = poptorch.trainingModel(model, poptorch.Options().anchorTensor("slope", "Gradient___x"))
    assert executor(torch.tensor(25, dtype=dtype)) == 50
    assert model.scale == 1.75 and model.unused.tolist() == [1, 1]
    assert executor.getAnchoredTensor("slope") == 2
    assert "scaled" in capsys.readouterr().err


def test_a_profile_is_written_when_its_window_is_full_or_the_executor_ends(tmp_path):
    for iterations in 24, 2:
        folder = tmp_path / str(iterations)
        options = poptorch.Options().deviceIterations(iterations).enableProfiling(folder)
        executor = poptorch.trainingModel(WithLoss(nn.Linear(6, 3)), options)
        executor(*classifier()[1])
        assert (folder / "report.html").exists() == (iterations == 24)
        executor.destroy()
        assert json.loads((folder / "trace.json").read_text())


def test_hardware_hints_get_one_notice(caplog, monkeypatch):
    monkeypatch.setattr("tegula.torch._hints._noticed", set())
    with caplog.at_level(logging.WARNING, "tegula"):
        for _ in range(2):
            options = poptorch.Options().enableExecutableCaching("cache").setAvailableMemoryProportion({})
            options.Precision.enableStochasticRounding(True).setPartialsType(torch.half)
            options.TensorLocations.setWeightLocation(
                poptorch.TensorLocationSettings().useIOTilesToLoad(True)
            )
            options.clone()._Popart.set("anything", 1)
    assert len(caplog.records) == 5


def test_a_loader_forks_while_an_executor_lives():
    model, batch = classifier()
    options = poptorch.Options().deviceIterations(2)
    executor = poptorch.trainingModel(model, options)
    executor(*(x[:10] for x in batch))
    dataset = torch.utils.data.TensorDataset(*batch)
    loader = poptorch.DataLoader(options, dataset, 5, num_workers=2, persistent_workers=False)
    assert (loader.combinedBatchSize, len(loader)) == (10, 2)
    for _ in range(2):
        assert all(executor(*rows)[1].isfinite() for rows in loader)
    assert model.body[1].num_batches_tracked == 10


def test_many_calls_leak_nothing():
    def resident_pages():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1])

    executor, batch = poptorch.trainingModel(WithLoss(nn.Linear(4, 4))), (torch.ones(1, 4), torch.tensor([1]))
    sizes = []
    for count in 1000, 100_000:
        for _ in range(count):
            executor(*batch)
        sizes.append(resident_pages())
    assert sizes[1] - sizes[0] < 300  # the least leak, 16 bytes a call, would be 390
