"""A failure gives its cause and the user's line, and `verify` tells where Tegula and PyTorch differ."""

import copy

import pytest
import torch
import torch.nn.functional as F
from following_torch import Function, WithLoss, classifier
from torch import nn

import tegula
import tegula.torch as poptorch


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda x: x[: int(x.argmax())], "tensor's values"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "NumPy"),
        (lambda x: x if torch.rand([]) < 0.5 else -x, "tensor's values"),
        (lambda x: torch.linalg.lstsq(x, x), ""),
    ],
)
def test_what_only_pytorch_can_run_is_refused_at_its_line(function, cause, capfd):
    line = f"test_torch_messages.py:{function.__code__.co_firstlineno}"
    with pytest.raises(tegula.UnsupportedError, match=f"{line}.*{cause}"):
        poptorch.inferenceModel(Function(function))(torch.randn(3, 4))
    assert not capfd.readouterr().err


def test_the_users_own_exception_stays_theirs_and_changes_nothing():
    def check(_scores, _labels):
        raise KeyError("mine")

    model, batch = classifier()
    model.loss, start = check, copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError, match="mine"):
        poptorch.trainingModel(model)(*batch)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        poptorch.trainingModel(model)(batch[0][:, :2])
    torch.testing.assert_close(model.state_dict(), start, rtol=0, atol=0)


def test_all_missing_operators_are_listed_at_once():
    def function(x):
        y = torch.linalg.eigh(x)[0] + x
        z = torch.special.bessel_y0(y.relu_())
        return z[z > 0].flip(0).sum() + torch.special.airy_ai(x)

    with pytest.raises(tegula.UnsupportedError) as refusal:
        poptorch.inferenceModel(Function(function))(torch.randn(3, 3))
    lines = str(refusal.value).splitlines()
    assert len(lines) == 4
    for name, offset, line in zip(("eig", "bessel", "flip", "airy"), (1, 2, 3, 3), lines, strict=True):
        assert name in line and f".py:{function.__code__.co_firstlineno + offset}:" in line


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_mistakes_are_named():
    x, inner = torch.ones(2, 2), poptorch.inferenceModel(nn.Linear(2, 2))
    inner(x)
    for call, cause in [
        (lambda: inner(x.to_sparse()), "dense"),
        (lambda: inner(x.to("meta")), "dense"),
        (lambda: inner(iter(x)), "make a list"),
        (lambda: poptorch.inferenceModel(Function(lambda x: inner(x)))(x), "calls an executor"),
        (lambda: poptorch.inferenceModel(nn.LazyLinear(2))(x), "lazy"),
        (lambda: poptorch.trainingModel(nn.Linear(2, 2), optimizer=torch.optim.SGD), "Optimizer"),
    ]:
        with pytest.raises(tegula.Error, match=cause):
            call()


def test_verify_finds_nothing_in_a_sound_model_and_leaves_it_as_it_was():
    model, batch = classifier(0.5)
    model.body[4].weight.register_hook(lambda gradient: gradient.tril())
    start, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = poptorch.verify(model, batch[0], labels=batch[1])
    assert not report and report.compared == 2 + 5 + 3
    assert not poptorch.verify(model.eval(), batch[0])
    torch.testing.assert_close(model.state_dict(), start, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator) and all(x.grad is None for x in model.parameters())
    encoder = nn.TransformerEncoderLayer(6, 2, 8, 0.5)
    assert not poptorch.verify(WithLoss(encoder, lambda y, _: poptorch.identity_loss(y[0], "none")), *batch)


def test_verify_compares_both_parts_of_a_complex_output():
    x = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
    assert not poptorch.verify(Function(torch.fft.fft), x)
    [found] = poptorch.verify(Function(lambda x: torch.complex(x, x + poptorch.isRunningOnIpu())), x)
    assert found.error == pytest.approx(1)


def test_verify_names_each_tensor_that_differs(caplog):
    def steeper(x):
        return 2 * x - x.detach() if poptorch.isRunningOnIpu() else x

    def shifted(scores, labels):
        return F.cross_entropy(scores, labels) + poptorch.isRunningOnIpu()

    model = WithLoss(nn.Sequential(nn.Linear(6, 4), Function(steeper), nn.Linear(4, 3)), shifted)
    report = poptorch.verify(model, *classifier()[1])
    found = [(difference.kind, difference.name) for difference in report]
    assert found == [("output", "result[1]"), ("gradient", "body.0.weight"), ("gradient", "body.0.bias")]
    assert report[1].error == pytest.approx(report[1].scale, 1e-3) and "'body.0.bias' is off" in caplog.text
