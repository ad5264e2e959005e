"""What PopTorch offers for use in `forward`, and for looking into a program."""

import itertools
import math

import pytest
import torch
from following_torch import Function
from torch import nn

import tegula
import tegula.torch as poptorch
from tegula.torch import _hints, parsers


def on_devices(function, options=None):
    return poptorch.inferenceModel(Function(function), options)


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(_hints, "_noticed", set())
    monkeypatch.setattr(parsers, "_parsers", {})


def test_windows_move_without_another_program():
    def windows(x, start):
        return poptorch.dynamic_slice(x, 1, start, 4, 2), poptorch.dynamic_update(x, -x[:, :2], 1, start, 2)

    executor, x = on_devices(windows), torch.randn(2, 8)
    for start in 0, 3:
        part, updated = executor(x, torch.tensor([start]))
        assert torch.equal(part, x[:, start : start + 4 : 2])
        assert torch.equal(updated, torch.cat([x[:, :start], -x[:, :2], x[:, start + 2 :]], 1))
    with pytest.raises(tegula.Error):
        executor(x, torch.tensor([7]))


def test_hints_change_no_result():
    def product(x):
        x = poptorch.set_overlap_for_input(poptorch.nop(x), poptorch.OverlapMode.NoOverlap)
        with poptorch.MultiConv().planType(poptorch.MultiConvPlanType.Serial), poptorch.Attribute(a={}):
            y = poptorch.serializedMatMul(x, x, poptorch.MatMulSerializationMode.ReducingDim, 2)
        return poptorch.set_available_memory(y, 0.3)

    x = torch.randn(4, 4)
    torch.testing.assert_close(on_devices(product)(x), x @ x)


def test_points_are_sampled_and_matched_within_their_clouds():
    def match(x):
        return poptorch.fps(x, [0, 4, 6], 0.6), poptorch.nearest(
            x, x[[1, 2, 4]], [0, 0, 0, 0, 1, 1], [0, 0, 1]
        )

    sampled, closest = on_devices(match)(torch.tensor([[0.0], [1], [9], [4], [3], [8]]))
    assert sampled.tolist() == [0, 2, 3, 4, 5]
    assert closest.tolist() == [0, 0, 1, 0, 2, 2]


def test_a_function_runs_on_the_host_for_each_micro_batch():
    seen = []

    def median(x, n):
        seen.append(x.numpy().copy())
        return x - x.median(), n + 1

    def forward(x, n):
        centred, n = host(2 * x, n)
        return centred + 1, n

    host, x = poptorch.CPU(median, "median"), torch.randn(6, 3)
    executor = on_devices(forward, poptorch.Options().deviceIterations(3).replicationFactor(2))
    for _ in range(2):
        centred, n = executor(x, torch.arange(6))
    torch.testing.assert_close(centred, 2 * (x - x.median(1, keepdim=True).values) + 1)
    assert n.tolist() == [1, 2, 3, 4, 5, 6]
    assert len(seen) == 1 + 2 * 6


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.host = 0, poptorch.CPU(self.count, "count")

    def count(self, x):
        self.calls += 1
        return x + self.calls

    def forward(self, x):
        return self.host(x)


def test_nothing_that_a_host_function_reads_is_compiled_in():
    executor = poptorch.inferenceModel(Counting())
    assert [executor(torch.zeros(1)).item() for _ in range(3)] == [1, 2, 3]


def test_a_host_function_fails_with_its_cause():
    with pytest.raises(tegula.InvalidError, match="'positive' gave the shapes"):
        on_devices(poptorch.CPU(lambda x: x[x >= 0], "positive"))(torch.tensor([1.0, -1]))
    model = nn.Sequential(nn.Linear(2, 2), Function(poptorch.CPU(torch.sin, "sine")))
    model.append(Function(lambda x: poptorch.identity_loss(x, "sum")))
    with pytest.raises(tegula.UnsupportedError, match="'sine' runs on the host, and has no gradient"):
        poptorch.trainingModel(model)(torch.ones(2, 2))


def test_a_wide_beam_finds_the_likeliest_labels():
    scores, lengths = torch.randn(4, 2, 3).log_softmax(2), torch.tensor([4, 3])
    decode = on_devices(lambda x, n: poptorch.ctc_beam_search_decoder(x, n, top_paths=2))
    likelihoods, sizes, paths = decode(scores, lengths)
    for row, length in enumerate(lengths.tolist()):
        totals = {}
        for path in itertools.product(range(3), repeat=length):
            labels = tuple(label for label, _ in itertools.groupby(path) if label)
            totals[labels] = totals.get(labels, 0) + scores[range(length), row, path].sum().exp().item()
        for rank, labels in enumerate(sorted(totals, key=totals.get, reverse=True)[:2]):
            assert tuple(paths[row, rank, : sizes[row, rank]].tolist()) == labels
            assert likelihoods[row, rank].item() == pytest.approx(math.log(totals[labels]), rel=1e-5)


class Scaled:
    def __init__(self, x, scale):
        self.x, self.scale = x, scale


class Opaque(Scaled):
    def __del__(self):
        pass


@pytest.mark.parametrize("kind", [Scaled, Opaque])
def test_forward_gets_what_a_parser_makes(kind):
    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.x

        def reconstruct(self, structure, tensor_iterator):
            made = kind(next(tensor_iterator), structure.scale)
            made.factor = structure.scale
            return made

    poptorch.registerCustomArgParser(Scaled, Parser())
    executor = on_devices(lambda given: given.x * given.factor)
    for x, scale in (1.0, 2), (3.0, 2), (3.0, 5 if kind is Scaled else 2):
        assert executor(kind(torch.tensor([x]), scale)) == x * scale


def test_compile_hooks_may_patch_what_forward_reads():
    settings, calls = {"scale": 1}, []
    executor = on_devices(lambda x: x * settings["scale"])
    with (
        poptorch.registerPreCompileHook(lambda: calls.append(settings.update(scale=2))),
        poptorch.registerPostCompileHook(lambda: settings.update(scale=1)),
    ):
        assert [executor(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert len(calls) == 1 and settings == {"scale": 1}
    assert executor(torch.ones(1, 1)) == 1


class Scoped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 2)

    def forward(self, x):
        hidden = self.first(x)
        with poptorch.NameScope("head"):
            return poptorch.identity_loss(hidden.tanh(), "sum")


def test_any_tensor_can_be_anchored():
    model, x = Scoped(), torch.randn(4, 3)
    weight, hidden = model.first.weight.detach().clone(), model.first(x).detach()
    wanted = {
        "x": x,
        "first/linear:0": hidden,
        "head/tanh:0": hidden.tanh(),
        "first.weight": weight.repeat(2, 1),
    }
    options = poptorch.Options().outputMode(poptorch.OutputMode.All)
    options.Training.gradientAccumulation(2)
    names = [*wanted, "Gradient___first.weight", "UpdatedVar___first.weight"]
    for name in names:
        options.anchorTensor(name, name)
    executor = poptorch.trainingModel(model, options)
    executor(x)
    assert set(names) <= set(executor.getTensorNames())
    wanted["UpdatedVar___first.weight"] = weight - 0.01 * executor.getAnchoredTensor(
        "Gradient___first.weight"
    )
    for name, values in wanted.items():
        torch.testing.assert_close(executor.getAnchoredTensor(name), values)
    with pytest.raises(tegula.InvalidError, match="such as 'head/tanh:0'"):
        poptorch.trainingModel(model, options.clone().anchorTensor("x", "head/tanh"))(x)
    with pytest.raises(tegula.UnsupportedError, match=r"only be given as OutputMode\.All"):
        poptorch.trainingModel(model, options.anchorTensor("x", "x", poptorch.OutputMode.Sum))(x)


def test_floating_point_exceptions_name_their_line():
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    executor = on_devices(lambda x: x.log().masked_fill(x > 1, -math.inf).exp(), options)
    assert executor(torch.tensor([1.0, 2])).tolist() == [1, 0]
    for bad in -1.0, 0.0:
        with pytest.raises(tegula.Error, match=r"log.*floating point exception"):
            executor(torch.tensor([bad, 2]))
