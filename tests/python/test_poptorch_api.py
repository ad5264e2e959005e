"""PopTorch's names, and its options, loaders, optimisers and executor beyond what other files test."""

import copy
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch
from following_torch import WithLoss
from torch import nn

import tegula
import tegula.torch as poptorch
from tegula.torch import _hints

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(_hints, "_noticed", set())


def reference_names():
    for line in (Path(__file__).parent / "poptorch_names.txt").read_text().splitlines():
        owner, _, members = line.partition(":")
        if not line.startswith("#"):
            yield from (f"{owner}.{member}".lstrip(".") for member in members.split())


def exists(name):
    """`owner.function=argument` is an argument."""
    path, _, argument = name.partition("=")
    try:
        found = functools.reduce(
            lambda x, part: getattr(x() if x is poptorch.Options else x, part), path.split("."), poptorch
        )
    except AttributeError:
        return False
    return not argument or argument in inspect.signature(found).parameters


def test_each_name_of_the_reference_exists_or_is_listed():
    section = (ROOT / "docs/poptorch.md").read_text().partition("## Absent")[2].partition("\n## ")[0]
    listed = set(re.findall("`(.+?)`", " ".join(re.findall(r"(?m)^\| (.+?) \|", section))))
    absent = {name for name in reference_names() if not exists(name)}
    assert absent == listed


def test_options_are_read_from_a_file(tmp_path):
    path = tmp_path / "options.conf"
    path.write_text(
        "# comment\n\ndeviceIterations(2 * 2)\nTraining.gradientAccumulation(gradient_accumulation=3)\n"
        "setExecutionStrategy(poptorch.ShardedExecution(poptorch.AutoStage.AutoIncrement))\n"
        "Precision.setPartialsType(torch.half)\n_Popart.set('syntheticDataMode', 1)\n"
    )
    options = poptorch.Options().loadFromFile(path)
    assert (options.device_iterations, options.Training.gradient_accumulation) == (4, 3)
    assert options.execution_strategy.automatic == poptorch.AutoStage.AutoIncrement
    assert options.synthetic_data == "zeros"
    for line in "deviceIterations(", "deviceIteration(2)", "deviceIterations(0)", "torch.load('a')", "clone":
        path.write_text(f"\n{line}\n")
        with pytest.raises(poptorch.options.ConfigFileError, match=r"options\.conf:2"):
            options.loadFromFile(path)


def test_nests_are_compared():
    x = torch.ones(2)
    others = (x, [x + 1e-7]), (x, [x + 1]), (x, [x, x]), (x, x)
    assert [poptorch.testing.allclose((x, [x]), other) for other in others] == [True, False, False, False]


def test_synthetic_data_replaces_the_arguments():
    executor = poptorch.inferenceModel(nn.Identity(), poptorch.Options().enableSyntheticData(True))
    assert executor(torch.full((1000,), 5.0)).std().item() == pytest.approx(1, abs=0.1)
    assert executor.getLatency() == (0, 0, 0)


def test_latencies_add_up():
    executor = poptorch.inferenceModel(nn.ReLU(), poptorch.Options().deviceIterations(3))
    assert executor.getPerfCounters()["input"] == [[]]
    executor(torch.ones(3, 2))
    parts = executor.getHostIpuLatency(), executor.getComputeLatency(), executor.getIpuHostLatency()
    assert min(map(min, parts)) > 0 and sum(x[2] for x in parts) == pytest.approx(executor.getLatency()[2])
    assert [[len(x) for x in times] for times in executor.getPerfCounters().values()] == [[3]] * 4


def test_random_numbers_go_on_in_an_executable_without_its_model(tmp_path):
    def dropout():
        model = nn.Dropout()
        model.unpicklable = lambda: None
        return poptorch.inferenceModel(model)

    first, second, third, x = dropout(), dropout(), dropout(), torch.ones(64)
    first(x)
    first.save(tmp_path, export_model=False)
    state, expected = first.rng_state, first(x)
    second.loadExecutable(tmp_path)
    assert second.isCompiled() and torch.equal(second(x), expected)
    assert not torch.equal(third(x), expected)
    for executor in first, third:
        executor.rng_state = state
        assert torch.equal(executor(x), expected)
    with pytest.raises(tegula.UnsupportedError, match="export_model=False"):
        poptorch.load(tmp_path)


@pytest.mark.parametrize("sampler", [None, [3, -1, 3, 0, 5], list(torch.arange(5)), [slice(0, 2)] * 4])
def test_a_tensor_data_set_is_loaded_as_pytorch_loads_it(sampler):
    images = torch.randn(7, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    dataset = torch.utils.data.TensorDataset(images, torch.arange(7))
    settings = {"batch_size": 2, "shuffle": sampler is None, "sampler": sampler, "drop_last": False}
    ours, theirs = (
        make(dataset, generator=torch.Generator().manual_seed(1), **settings)
        for make in (functools.partial(poptorch.DataLoader, poptorch.Options()), torch.utils.data.DataLoader)
    )
    for _ in range(2):
        torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0, check_stride=True)
    assert ours.dataset is dataset


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("oddity", ["u16", "nested", "own batches", "patched rows", "no batches"])
def test_an_odd_tensor_data_set_is_loaded_as_pytorch_loads_it(oddity, monkeypatch):
    x = torch.arange(8).view(4, 2).to(torch.uint16 if oddity == "u16" else torch.float32)
    column = torch.nested.nested_tensor(list(x)) if oddity == "nested" else x
    dataset, settings = torch.utils.data.TensorDataset(column, column), {"batch_size": 2}
    if oddity == "own batches":
        dataset.__getitems__ = lambda indices: [(-x[index],) for index in indices]
    elif oddity == "patched rows":
        monkeypatch.setattr(type(dataset), "__getitem__", lambda _self, index: (-x[index],))
    elif oddity == "no batches":
        settings = {"batch_size": None, "collate_fn": torch.utils.data.default_collate}
    ours = poptorch.DataLoader(poptorch.Options(), dataset, **settings)
    torch.testing.assert_close(list(ours), list(torch.utils.data.DataLoader(dataset, **settings)))


def test_named_buffers_are_uploaded():
    model = nn.BatchNorm1d(2, eps=1e-12).eval()
    executor = poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["running_mean"]))
    executor(torch.ones(1, 2))
    model.running_mean.data.fill_(3)
    executor.copyNamedBuffersToDevice()
    assert executor(torch.ones(1, 2)).tolist() == [[-2, -2]]


def test_phases_keep_a_model_on_one_device():
    layers = poptorch.BeginBlock(nn.Linear(2, 2), "a"), poptorch.BeginBlock(torch.tanh, "b")
    strategy = poptorch.SerialPhasedExecution(poptorch.Phase("a"), ["b"]).useSeparateBackwardPhase(True)
    strategy.phase(0).ipus(0)
    strategy.stage("b").ipu(1)
    model, x = nn.Sequential(*layers), torch.randn(2, 2)
    executor = poptorch.inferenceModel(model, poptorch.Options().setExecutionStrategy(strategy))
    torch.testing.assert_close(executor(x), model(x))


@pytest.mark.parametrize("reads_back", [False, True])
def test_buffers_that_are_not_broadcast_are_the_first_replicas(reads_back, caplog):
    class Tracking(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.sum(0)
            return (self.norm(x) + (self.total if reads_back else 1)).square().mean()

    torch.manual_seed(0)
    model, first = Tracking(), Tracking()
    options = poptorch.Options().replicationFactor(2).broadcastBuffers(False)
    executor = poptorch.trainingModel(model, options)
    for x in torch.randn(3, 8, 3):
        executor(x)
        first(x[:4])
    torch.testing.assert_close(dict(model.named_buffers()), dict(first.named_buffers()))
    assert ("depend on 'total'" in caplog.text) == reads_back


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_loss_that_is_marked_within_another_gets_a_warning(is_nested, caplog):
    class Marked(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            first = poptorch.identity_loss(y, "sum")
            return first, poptorch.identity_loss((first if is_nested else y).square(), "sum")

    poptorch.trainingModel(Marked(2, 2))(torch.ones(2))
    assert ("part of another" in caplog.text) == is_nested


def test_what_would_change_results_is_refused():
    options = poptorch.Options()
    with pytest.raises(tegula.UnsupportedError, match="promoted"):
        options.Precision.halfFloatCasting(poptorch.HalfFloatCastingBehavior.FloatDowncastToHalf)
    options.Distributed.configureProcessId(1, 2)
    with pytest.raises(tegula.UnsupportedError, match="do not share gradients"):
        poptorch.trainingModel(nn.Linear(2, 2), options)


@pytest.mark.parametrize(
    ("kind", "settings", "first_step"),
    [
        ("AdamW", {"bias_correction": False, "weight_decay": 0}, lambda g: 0.1 * g / (0.001 * g * g).sqrt()),
        ("AdamW", {"bias_correction": False, "amsgrad": True}, None),
        ("RMSprop", {"use_tf_variant": True, "momentum": 0.9}, lambda g: g / (0.99 + 0.01 * g * g).sqrt()),
    ],
)
def test_the_variants_of_optimisers(kind, settings, first_step):
    model = WithLoss(nn.Linear(3, 2), nn.MSELoss())
    reference, call = copy.deepcopy(model), (torch.randn(4, 3), torch.randn(4, 2))
    ours, theirs = (
        getattr(poptorch.optim, kind)(m.parameters(), 0.1, **settings) for m in (model, reference)
    )
    executor, weight = poptorch.trainingModel(model, optimizer=ours), next(reference.parameters())
    for step in range(3):
        before = weight.detach().clone()
        theirs.zero_grad()
        reference(*call)[1].backward()
        theirs.step()
        if first_step and not step:
            torch.testing.assert_close(before - weight, 0.1 * first_step(weight.grad))
        executor(*call)
        executor.setOptimizer(ours := copy.copy(ours))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_given_attributes_are_variable():
    optimizer = poptorch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1, loss_scaling=2)
    optimizer.variable_attrs.markAsVariable("momentum")
    optimizer.variable_attrs.markAsConstant("loss_scaling")
    marks = copy.deepcopy(optimizer).variable_attrs
    names = "lr", "momentum", "loss_scaling", "dampening"
    assert [marks.isConstant(name) for name in names] == [False, False, True, True]


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return ({"x": torch.tensor(i), "name": str(i)} for i in range(worker.id, 14, worker.num_workers))


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [4, 4, 4]), (False, [4, 4, 4, 2])])
def test_the_short_batches_of_workers_are_joined(drop_last, sizes):
    mode, options = poptorch.DataLoaderMode.AsyncRebatched, poptorch.Options().deviceIterations(2)
    batches = list(poptorch.DataLoader(options, Counting(), 2, num_workers=2, drop_last=drop_last, mode=mode))
    assert [len(batch["x"]) for batch in batches] == sizes
    assert all(batch["name"] == [str(i) for i in batch["x"].tolist()] for batch in batches)
    assert len({name for batch in batches for name in batch["name"]}) == sum(sizes)


def test_an_accessor_makes_several_passes():
    loader = poptorch.DataLoader(poptorch.Options(), torch.arange(7), 2)
    accessor = poptorch.AsynchronousDataAccessor(loader, rebatched_size=4)
    for _ in range(2):
        assert [batch.tolist() for batch in accessor] == [[0, 1, 2, 3], [4, 5]]
    assert len(accessor) == 2
    accessor.terminate()


def test_a_batch_samplers_micro_batches_are_collated_apart():
    options, batches = poptorch.Options().deviceIterations(2), [[0, 1], [2, 3]]
    loader = poptorch.DataLoader(
        options, range(4), batch_sampler=batches, collate_fn=lambda x: torch.arange(len(x))
    )
    assert [batch.tolist() for batch in loader] == [[0, 1, 0, 1]]


def test_processes_share_out_the_rows():
    def epochs(process):
        options = poptorch.Options().randomSeed(1)
        options.Distributed.configureProcessId(process, 2)
        loader = poptorch.DataLoader(options, range(10), 2, shuffle=True)
        return [set(torch.cat(list(loader)).tolist()) for _ in range(2)]

    first, second = (ours | theirs for ours, theirs in zip(epochs(0), epochs(1), strict=True))
    assert len(first) == len(second) == 8 and len(first | second) == 10
