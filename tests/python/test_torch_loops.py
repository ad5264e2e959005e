"""Loops whose bodies are compiled once, and those that must be written out."""

import os
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from control_flow import ROWS, WIDTH, Applied, compiled_sets, cond, scan, while_loop
from following_torch import Function, assert_close, captures, follow, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import tegula.torch as poptorch


class Iterated(nn.Module):
    """It makes as many trips as its second argument says."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, count):
        def body(i, h):
            return i + 1, h + self.layer(h).sin() / 64

        h = while_loop(lambda i, _h: i < count[0], body, (torch.zeros(()), x))[1]
        return h, h.square().mean()


def test_the_program_does_not_grow_with_the_trips(capfd, monkeypatch):
    def sets_for(count):
        layer = nn.Linear(WIDTH, WIDTH)
        model = Function(lambda x: poptorch.for_loop(count, lambda h: layer(h).tanh(), [x])[0].mean())
        model.layer = layer
        return compiled_sets(model, torch.ones(ROWS, WIDTH), capfd, monkeypatch)

    assert len(sets_for(3)) == len(sets_for(300))


def test_a_plan_counts_the_trips():
    def flops_for(count):
        model = Function(lambda x: poptorch.for_loop(count, model.layer, [x])[0]).eval()
        model.layer = nn.Linear(WIDTH, WIDTH)
        return poptorch.plan(model, torch.ones(ROWS, WIDTH))["flops"]

    assert [flops_for(count) for count in (3, 300)] == [count * 2 * ROWS * WIDTH**2 for count in (3, 300)]


def test_inference_makes_any_number_of_trips_with_one_program(tmp_path):
    model, x = Iterated(), torch.randn(2 * ROWS, WIDTH)
    executor = poptorch.inferenceModel(model, poptorch.Options().replicationFactor(2))
    executor(x, torch.ones(2))
    executor.save(tmp_path / "saved")
    counts = torch.tensor([1500.0, 0.0])
    expected = torch.cat([model(*each)[0] for each in zip(x.split(ROWS), counts.split(1), strict=True)])
    assert_close(executor(x, counts)[0], expected, 1e-3)
    assert captures(executor) == 1
    assert torch.equal(poptorch.load(tmp_path / "saved")(x, counts)[0], executor(x, counts)[0])


def test_a_loop_that_does_not_end_can_be_stopped():
    model, x = Iterated(), torch.randn(ROWS, WIDTH)
    executor = poptorch.inferenceModel(model)
    expected = executor(x, torch.ones(1))[0]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        executor(x, torch.tensor([torch.inf]))
    signal.signal(signal.SIGINT, handler)
    assert torch.equal(executor(x, torch.ones(1))[0], expected)


def test_training_makes_room_for_more_trips():
    model, x = Iterated(), torch.randn(ROWS, WIDTH)
    follow(model, (x, torch.tensor([20.0])), steps=2)
    executor = poptorch.trainingModel(model, poptorch.Options().deviceIterations(2), sgd(model))
    with pytest.raises(poptorch.Error, match="keeps 8 trips"):
        executor(x, torch.tensor([1.0, 9.0]))


@pytest.mark.parametrize("depth", [1, 2])
def test_an_inner_loop_with_too_little_room_fails_before_any_update(depth):
    def run(model, x):
        def nest(h, level):
            if level:
                return poptorch.for_loop(2, lambda h: nest(h, level - 1), [h])[0]
            count, state = x.argmax() % 2 + 11, (torch.tensor(0), h)
            return while_loop(lambda i, _h: i < count, lambda i, h: (i + 1, h.sin() + x / 4), state)[1]

        return model.last(nest(x, depth))

    model = Applied(run)
    model.last = nn.Linear(WIDTH, WIDTH)
    executor = follow(model, (torch.randn(ROWS, WIDTH),), steps=2)
    assert not executor._programs._loops.are_written_out


def test_a_counter_bounds_the_trips_that_are_kept():
    def run(x):
        state = torch.tensor(0), x
        state = while_loop(lambda i, h: (i < 11) & (h.sum() < 1e9), lambda i, h: (i + 1, layer(h)), state)
        return state[1].mean()

    layer, model = nn.Linear(WIDTH, WIDTH), Function(run)
    model.layer = layer
    executor = poptorch.trainingModel(model, poptorch.Options().deviceIterations(2), sgd(model))
    executor(torch.ones(ROWS, WIDTH))
    assert captures(executor) == 1


def test_each_trip_has_its_own_dropout_and_the_gradient_has_the_same():
    def run(x):
        h = poptorch.for_loop(4, lambda h: h + F.dropout(model.weight), [x])[0]
        return h, poptorch.identity_loss(h, "sum")

    model = Function(run)
    model.weight = nn.Parameter(torch.ones(256))
    h = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))(torch.zeros(256))[0]
    assert set(h.tolist()) == {0, 2, 4, 6, 8}
    assert torch.equal(model.weight, 1 - h)


def growing(_model, x):
    return poptorch.for_loop(2, lambda h: torch.cat([h, h.sin()]), [x])[0]


def normalising(model, x):
    return poptorch.for_loop(2, model.norm, [x])[0]


def changing_layers(model, x):
    layers = iter([model.layer, torch.sin, model.layer])
    return poptorch.for_loop(3, lambda h: next(layers)(h), [x])[0]


def counting(model, x):
    calls = 0

    def body(h):
        nonlocal calls
        calls += 1
        return model.layer(h) if calls < 3 else -h

    return poptorch.for_loop(3, body, [x])[0]


def changing_late(model, x):
    layers = iter([model.layer] * 3 + [torch.sin])
    return poptorch.for_loop(4, lambda h: next(layers)(h), [x])[0]


def popping(model, x):
    scales = [3, 1, 1, 1]
    return poptorch.for_loop(4, lambda h: model.layer(h) * scales.pop(), [x])[0]


class Counter:
    calls = 0

    def __call__(self, h):
        self.count()
        return h.sin() if self.calls < 4 else -h

    def count(self):
        self.calls += 1


def counting_elsewhere(_model, x):
    return poptorch.for_loop(4, Counter(), [x])[0]


def collecting(model, x):
    states = []
    return poptorch.for_loop(4, lambda h: (states.append(h), model.layer(h))[1], [x])[0] + len(states)


def writing(model, x):
    total = x.clone()
    return poptorch.for_loop(3, lambda h: model.layer(total.add_(h).clone()), [x])[0] + total


def differentiating(model, x):
    y = poptorch.for_loop(2, lambda h: model.layer(h).tanh(), [x])[0]
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def classifying(model, x):
    return poptorch.for_loop(2, lambda h: h + F.cross_entropy(model.layer(h), x.argmin(1)), [x])[0]


@pytest.mark.parametrize(
    "function",
    [
        *(growing, normalising, writing, differentiating, classifying),
        *(changing_layers, changing_late, popping, counting, counting_elsewhere, collecting),
    ],
)
def test_trips_that_differ_are_written_out(function):
    follow(Applied(function), (torch.randn(ROWS, WIDTH),), steps=2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.tanh()

    @staticmethod
    def backward(_context, gradient):
        return -gradient / 2


def with_own_gradient(model, x):
    def body(h):
        y = cond(h.sum() > 0, lambda: Reversed.apply(model.layer(h)), lambda: model.layer(h))
        return y + Reversed.apply(x)

    return poptorch.for_loop(3, body, [x])[0]


def without_gradients(model, x):
    with torch.no_grad():
        fixed = poptorch.for_loop(2, model.layer, [x])[0]
    return poptorch.for_loop(3, lambda h: model.layer(h) * fixed, [x])[0]


def selecting(model, x):
    return poptorch.for_loop(3, lambda h: model.layer(h) + h[h > 0].sum() / 8, [x])[0]


def recomputing(model, x):
    return poptorch.for_loop(3, lambda h: checkpoint(model.layer, h.sin(), use_reentrant=False), [x])[0]


@pytest.mark.parametrize("function", [with_own_gradient, without_gradients, selecting, recomputing])
def test_what_one_body_may_hold(function):
    executor = follow(Applied(function), (torch.randn(ROWS, WIDTH),), steps=2)
    assert not executor._programs._loops.are_written_out


def hooked(h):
    if h.requires_grad:
        h.register_hook(torch.neg)
    return h.tanh()


LOOPS = {
    "for": lambda body, x: poptorch.for_loop(3, body, [x])[0],
    "while": lambda body, x: while_loop(
        lambda i, _h: i < 3, lambda i, h: (i + 1, body(h)), (torch.tensor(0), x)
    )[1],
    "scan": lambda body, x: scan(lambda state, row: ([body(state[0])], row + 1), x, x)[0],
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("own", [Reversed.apply, hooked])
def test_a_state_that_starts_without_a_gradient_keeps_its_own_backward_pass(loop, own):
    def run(model, x):
        return LOOPS[loop](lambda h: model.layer(own(h * 2)), x.detach())

    executor = follow(Applied(run), (torch.randn(ROWS, WIDTH),), steps=2)
    assert not executor._programs._loops.are_written_out


def test_a_check_in_a_loop_is_made_in_every_trip():
    def body(h):
        torch._assert_async((h != 3).all(), "three")
        return h + 1

    executor = poptorch.inferenceModel(Function(lambda x: poptorch.for_loop(4, body, [x])[0]))
    assert executor(torch.tensor([4.0])).item() == 8
    with pytest.raises(poptorch.Error, match="three"):
        executor(torch.tensor([2.0]))


def test_a_loop_that_is_written_out_may_make_many_trips():
    def run(x, count):
        total = x.clone()
        while_loop(lambda i: i < count, lambda i: (i + 1 + 0 * total.add_(i).sum(),), (torch.zeros(()),))
        return total

    executor = poptorch.inferenceModel(Function(run))
    assert executor(torch.zeros(2), torch.tensor(40.0)).tolist() == [780, 780]


def test_a_loop_shares_a_weight_with_later_layers_when_the_backward_pass_is_split():
    model = Applied(lambda m, x: m.layer(poptorch.for_loop(2, lambda h: m.layer(h).tanh(), [x])[0]))
    options = poptorch.Options().setSchedule("zb-h1", devices=2)
    options.Training.gradientAccumulation(4)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), poptorch.BeginBlock(model, ipu_id=1))
    follow(model, (torch.randn(4 * ROWS, WIDTH),), options)
