"""What a script changes between calls applies from the next, or is refused."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
from following_torch import Function, WithLoss, assert_close, captures, classifier, sgd
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from twins import Twins, layout, perceptron, rows

import tegula
import tegula.torch as poptorch
from tegula.torch._optimizer import SharedState

HOOKS = {
    "forward": lambda m: m.body[0].register_forward_hook(lambda _m, _x, y: y * 3),
    "forward pre": lambda m: m.body[2].register_forward_pre_hook(lambda _m, x: x[0] * 3),
    "backward": lambda m: m.body[2].register_full_backward_hook(lambda _m, x, _y: (-x[0],)),
    "backward pre": lambda m: m.body[2].register_full_backward_pre_hook(lambda _m, y: (y[0] * 3,)),
    "parameter": lambda m: m.body[0].weight.register_hook(lambda gradient: gradient.tril()),
    "global": lambda m: register_module_forward_hook(lambda n, _x, y: y * 3 if n is m.body[1] else y),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_may_be_added_and_removed(name):
    twins = Twins(perceptron(), lambda model: torch.optim.SGD(model.parameters(), 0.5))
    executor = twins.executor()
    twins.step(executor, *rows(8))
    with HOOKS[name](twins.model), HOOKS[name](twins.reference):
        for _ in range(2):
            twins.step(executor, *rows(8))
    twins.step(executor, *rows(8))
    twins.compare()
    assert captures(executor) == 2 or name == "global"  # the reference's hook reads weights that change


def lent(layer):
    array = layer.weight.detach().numpy().copy()
    layer.weight = nn.Parameter(torch.from_numpy(array))
    return array


ALIASES = {
    "data": lambda layer: layer.weight.data,
    "array": lambda layer: layer.weight.detach().numpy(),
    "state": lambda layer: layer.state_dict()["weight"],
    "lent": lent,
}


@pytest.mark.parametrize("width", [4, 300])
@pytest.mark.parametrize("name", ALIASES)
def test_an_edit_that_pytorch_does_not_count_reaches_an_inference_model(name, width):
    model, x = nn.Linear(width, width, bias=False), torch.randn(2, width)
    executor = poptorch.inferenceModel(model)
    executor.compile(x)
    for is_kept in False, False, True:
        ALIASES[name](model)[1, 2] += 5
        alias = ALIASES[name](model) if is_kept else None
        assert_close(executor(x), copy.deepcopy(model)(x))
        executor(x)
    for _ in range(2):
        alias[2, 1] += 5
        assert_close(executor(x), x @ torch.as_tensor(alias).T)


@pytest.mark.parametrize("is_kept", [False, True])
def test_an_array_that_became_a_weight_follows_the_training_if_it_is_kept(is_kept):
    model = perceptron()
    arrays = [lent(model.body[0])][:is_kept]
    twins = Twins(model, sgd)
    executor = twins.executor()
    for _ in range(3):
        twins.step(executor, *rows(8))
        for array in arrays:
            assert_close(torch.tensor(array), twins.reference.body[0].weight)
    assert executor.transfers["downloads"] == 3 * is_kept


def in_an_array(array):
    holder = np.empty(1, object)
    holder[0] = array
    return holder


class Table(np.ndarray):
    pass


HOLDERS = {
    "a later row": (lambda array: array[-1], lambda held: held),
    "nested": (lambda array: ({"a": ({"b": (array,)},)},), lambda held: held[0]["a"][0]["b"][0][-1]),
    "a subclass": (lambda array: array.view(Table), lambda held: held[-1]),
    "objects": (in_an_array, lambda held: held[0][-1]),
    "a buffer": (lambda array: array.base, lambda held: np.frombuffer(held, np.float32)[-6:]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_kept_array_is_found_whatever_holds_it(name):
    model, (hold, last_row) = perceptron(), HOLDERS[name]
    array = lent(model.body[0])
    if name == "a buffer":
        array = np.ndarray(array.shape, array.dtype, bytearray(array))
    model.body[0].weight = nn.Parameter(torch.from_numpy(array[:]))
    held = hold(array)
    del array
    for _ in range(4):  # each takes one more level off the collector's list
        gc.collect(1)
    twins = Twins(model, sgd)
    twins.step(twins.executor(), *rows(8))
    assert_close(torch.tensor(np.array(last_row(held))), twins.reference.body[0].weight[-1])


@pytest.mark.parametrize("age", [None, 0, 2])
def test_an_earlier_state_dict_or_view_follows_the_training(age):
    twins = Twins(perceptron(), sgd)
    executor = twins.executor()
    kept = [(model.state_dict(), model.body[2].weight.data[1]) for model, _ in twins.both]
    age is None or gc.collect(age)
    for _ in range(2):
        twins.step(executor, *rows(8))
        torch.testing.assert_close(*kept)
        twins.step(executor, *rows(8))
        for _state, row in kept:
            row.mul_(0.5)
    twins.compare()
    assert executor.transfers["downloads"] == 4
    assert all(type(x) is torch.Tensor and not vars(x) for x in kept[0][0].values())


def test_a_kept_array_follows_the_training_and_takes_edits():
    twins = Twins(perceptron(), sgd)
    executor = twins.executor()
    arrays = [model.body[2].weight.detach().numpy()[1:] for model, _ in twins.both]
    for step in range(4):
        twins.step(executor, *rows(8))
        torch.testing.assert_close(*arrays)
        for array in arrays * (step % 2):
            array *= 0.5
    del arrays, array
    twins.compare()
    state, downloads = twins.model.state_dict(), executor.transfers["downloads"]
    for _ in range(2):
        twins.step(executor, *rows(8))
    assert executor.transfers["downloads"] == downloads  # with no array left, nothing is fetched unasked
    torch.testing.assert_close(state, twins.reference.state_dict())


KEPT_STATE = {
    "tensor": (lambda o, p: o.state[p]["exp_avg"], lambda kept: kept.zero_()),
    "view": (lambda o, p: o.state[p]["exp_avg_sq"][1], lambda kept: kept.mul_(9)),
    "array": (lambda o, p: o.state[p]["exp_avg"].numpy(), lambda kept: np.negative(kept, out=kept)),
    "count": (lambda o, p: o.state[p]["step"], lambda kept: kept.fill_(20)),
    "entry": (lambda o, p: o.state[p], lambda kept: kept.update(exp_avg=-kept["exp_avg"])),
    "replaced": (lambda o, p: o.state[p], lambda kept: kept.update(exp_avg=torch.ones(8, 6))),
    "cleared": (lambda o, p: o.state[p], lambda kept: kept.clear()),
    "saved": (lambda o, _p: o.state_dict()["state"], lambda kept: kept[0]["exp_avg"].neg_()),
}


@pytest.mark.parametrize("name", KEPT_STATE)
def test_what_is_kept_of_the_optimisers_state_follows_the_training_and_takes_edits(name):
    twins, (keep, edit) = Twins(perceptron()), KEPT_STATE[name]
    executor = twins.executor()
    twins.step(executor, *rows(8))
    kept = [keep(optimizer, model.body[0].weight) for model, optimizer in twins.both]
    for _ in range(2):
        twins.step(executor, *rows(8))
        edit(kept[0]), edit(kept[1])
        twins.step(executor, *rows(8))
    torch.testing.assert_close(*kept)
    twins.compare()


def test_the_optimisers_state_may_be_kept_before_it_has_anything():
    twins = Twins(perceptron())
    executor, kept = twins.executor(), [optimizer.state for _model, optimizer in twins.both]
    for _ in range(2):
        twins.step(executor, *rows(8))
        assert len(kept[0]) == len(kept[1])
        kept[0].clear(), kept[1].clear()
    twins.step(executor, *rows(8))
    twins.compare()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_state_that_nobody_uses_stays_on_the_devices(kind):
    twins, batch = Twins(perceptron(), lambda model: kind(model.parameters())), rows(8)
    executor, kept = twins.executor(), []
    for _ in range(2):
        executor(*batch)
        assert type(twins.optimizer.state) is SharedState
        kept.append(twins.optimizer.state_dict())


def test_a_state_that_was_loaded_is_not_trained_along():
    twins = Twins(perceptron())
    twins.step(executor := twins.executor(), *rows(8))
    twins.optimizer.load_state_dict(twins.stepper.state_dict())
    for _ in range(2):
        twins.step(executor, *rows(8))
    twins.compare()


@pytest.mark.parametrize("width", [6, 3000])
def test_an_edit_of_values_that_lack_training_is_not_lost(width):
    model, batch = WithLoss(nn.Linear(width, 6)), (torch.randn(8, width), torch.randint(6, (8,)))
    hidden = np.empty(1, [("array", object)])  # where no search finds it, as a C library might keep it
    hidden["array"][0] = lent(model.body)
    twins = Twins(model, sgd)
    executor = twins.executor()
    twins.step(executor, *batch)
    executor.copyWeightsToHost()
    hidden["array"][0][0] = twins.reference.body.weight.data[0] = 0
    twins.step(executor, *batch)
    hidden["array"][0][0] = 1
    with pytest.raises(tegula.InvalidError, match=r"'body\.weight' was edited through"):
        executor(*batch) if width == 6 else model.state_dict()
    executor.copyWeightsToHost()
    twins.compare(1e-3)


def test_a_buffer_or_a_tensor_made_in_inference_mode_may_be_edited():
    with torch.inference_mode():
        model, (x, _) = classifier()
        executor = poptorch.inferenceModel(model.eval())
        for edit in model.body[1].running_mean.add_, model.body[0].weight.mul_:
            executor(x)
            edit(2)
            assert_close(executor(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_that_an_executor_watches_is_an_ordinary_one():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    executor = poptorch.inferenceModel(model)
    expected = executor(x)
    assert type(nn.Parameter(model.weight)) is nn.Parameter
    executor(x)
    if hasattr(torch.jit, "trace"):  # which the newest releases lack
        assert_close(torch.jit.trace(model, x)(x), expected)
    executor.bias = None  # is the model's
    assert_close(executor(x), x @ model.weight.T)
    executor.destroy()
    assert type(model.weight) is nn.Parameter and not vars(model.weight)


def test_autocast_around_a_call_is_followed():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    executor = poptorch.inferenceModel(model)
    for is_on in False, True, False:
        with torch.autocast("cpu", enabled=is_on):
            torch.testing.assert_close(executor(x), model(x), rtol=0.02, atol=0.02)


def test_parameters_that_share_memory_are_refused_only_if_trained():
    model, batch = WithLoss(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))), rows(8)
    model.body[1].weight = nn.Parameter(model.body[0].weight.t())
    with pytest.raises(
        tegula.UnsupportedError, match=r"'body.0.weight' and 'body.1.weight' share their memory"
    ):
        poptorch.trainingModel(model)(*batch)
    inference = poptorch.inferenceModel(model)
    for _ in range(2):
        assert_close(inference(batch[0]), copy.deepcopy(model)(batch[0]))
        inference(batch[0])
        model.body[0].weight.data.mul_(2)
    for layer, columns in zip(model.body, torch.randn(6, 12).chunk(2, 1), strict=True):
        layer.weight = nn.Parameter(columns)
    twins = Twins(model)
    twins.step(twins.executor(), *batch)
    twins.compare()


def test_a_parameter_that_only_the_optimiser_has_is_refused():
    scale, other = nn.Parameter(torch.ones(6)), nn.Parameter(torch.ones(2))
    model = WithLoss(nn.Sequential(Function(lambda x: x * scale), nn.Linear(6, 3)))
    poptorch.trainingModel(model, optimizer=torch.optim.SGD([*model.parameters(), other]))(*rows(4))
    with pytest.raises(tegula.UnsupportedError, match=r"the model lacks.*shape \(6,\)"):
        poptorch.trainingModel(model, optimizer=torch.optim.SGD([*model.parameters(), scale]))(*rows(4))


def test_an_optimisers_own_step_or_hook_is_never_ignored():
    class Named(torch.optim.AdamW):
        def __init__(self, parameters):
            super().__init__(parameters, 0.02)

    class Signs(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= parameter.grad.sign()

    twins = Twins(perceptron(), lambda model: Named(model.parameters()))
    signs = Twins(perceptron(), lambda model: Signs(model.parameters()))
    signs.step(signs.executor(), *rows(8))
    signs.compare()
    executor, optimizer = twins.executor(), twins.optimizer
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    for register in optimizer.register_step_pre_hook, optimizer.register_step_post_hook:
        twins.step(executor, *rows(8))
        with register(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            executor(*rows(8))
    twins.step(executor, *rows(8))
    optimizer.step = lambda: None
    executor(*rows(8))
    twins.compare()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sizes", [(), (2, 2, 2), (1, 1, 1, 2)])
def test_a_call_without_gradients_changes_nothing(mode, sizes, tmp_path):
    def train(validates):
        model, batch = classifier(0.3)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        executor = poptorch.trainingModel(
            model, layout(*sizes).outputMode(poptorch.OutputMode.Default), optimizer
        )
        for step in range(3):
            if validates:
                with mode():
                    losses = [executor(*batch)[1] for _ in range(2)]
                    executor(batch[0])
                assert not torch.equal(*losses)  # it still drops out
            if validates and step == 2:
                executor.save(tmp_path / "saved")
                executor = poptorch.load(tmp_path / "saved")
            loss = executor(*batch)[1]
            assert not validates or loss.shape == losses[0].shape
            assert step == 2 or executor.transfers["downloads"] == 0
        return executor.state_dict(), executor._optimizer.state_dict()["state"]

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_an_executors_options_cannot_change_while_it_is_compiled():
    twins = Twins(perceptron())
    executor = twins.executor(layout())
    executor.options.Training.gradientAccumulation(2)
    twins.step(executor, *rows(8))
    executor.options.replicationFactor(2)
    with pytest.raises(tegula.InvalidError, match="replication_factor has changed"):
        executor(*rows(8))
    executor.destroy()
    twins.step(executor, *rows(8))
    assert executor(*rows(8))[1].numel() == 4


def test_a_model_may_have_been_given_to_torch_compile():
    twins = Twins(perceptron(), sgd)
    model = torch.compile(twins.model, backend="eager")
    twins.step(poptorch.trainingModel(model, None, twins.optimizer), *rows(8))
    twins.compare()


def test_a_loader_for_each_epoch_has_another_order_and_a_seed_repeats_them():
    def orders(options):
        return [
            next(iter(poptorch.DataLoader(options, range(50), 50, shuffle=True))).tolist() for _ in range(3)
        ]

    first, second = poptorch.Options().randomSeed(1), poptorch.Options().randomSeed(1)
    expected = orders(first)
    assert len(set(map(tuple, expected))) == 3 and expected == orders(second) == orders(first.randomSeed(1))


def test_a_stream_is_seeded_by_its_options_or_by_pytorch():
    def mask(options=None):
        return poptorch.inferenceModel(nn.Dropout(), options)(torch.ones(64)).tolist()

    seeded = poptorch.Options().randomSeed(3)
    drawn = mask(), mask()
    assert mask(seeded) == mask(seeded) and drawn[0] != drawn[1]
    torch.manual_seed(3)
    assert (mask(), mask()) == drawn


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8)
        self.act, self.last, self.temperature = nn.Tanh(), nn.Linear(8, 3), 1.0
        self.register_buffer("mask", torch.ones(8, dtype=torch.bool))

    def forward(self, x, labels):
        scores = self.last(self.act(self.norm(self.first(x))) * self.mask) / self.temperature
        return scores, nn.functional.cross_entropy(scores, labels)


def doubled(_module, _inputs, output):
    return output * 2


def toggle_hook(model, _optimizer):
    model.act._forward_hooks.clear() if model.act._forward_hooks else model.act.register_forward_hook(doubled)


def replace_bias(model, optimizer):
    model.last.bias = nn.Parameter(model.last.bias.detach() + 0.1)
    optimizer.add_param_group({"params": model.last.bias})


EDITS = [
    lambda m, _: m.first.requires_grad_(not m.first.weight.requires_grad),
    lambda m, _: m.last.weight.data.clamp_(-0.3, 0.3),
    lambda m, _: np.multiply(array := m.first.weight.detach().numpy(), 0.9, out=array),
    lambda m, _: m.norm.running_mean.zero_(),
    lambda m, _: m.norm.train(not m.norm.training),
    lambda m, _: m.mask.data[:2].logical_not_(),
    lambda m, _: setattr(m, "temperature", 3 - m.temperature),
    lambda m, _: setattr(m.norm, "momentum", 0.5),
    lambda m, _: setattr(m, "act", nn.Softsign()),
    lambda m, _: m.load_state_dict({"last.weight": torch.eye(3, 8)}, strict=False),
    lambda _, o: o.param_groups[0].update(lr=o.param_groups[0]["lr"] * 0.7, weight_decay=0.01),
    lambda _, o: o.state.clear(),
    lambda _, o: o.load_state_dict(copy.deepcopy(o.state_dict())),
    toggle_hook,
    replace_bias,
]


@pytest.mark.parametrize("seed", range(4))
def test_a_random_script_of_edits_modes_and_files_ends_as_in_pytorch(seed, tmp_path):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kinds = (lambda p: torch.optim.AdamW(p, 0.01, eps=1e-4)), (lambda p: torch.optim.SGD(p, 0.05, 0.9))
    twins = Twins(Scripted(), lambda model: kinds[seed % 2](model.parameters()))
    trainer, inference = twins.executor(), poptorch.inferenceModel(twins.model)
    for _ in range(30):
        batch = rows(draw.choice([8, 8, 5]))
        twins.step(trainer, *batch)
        for action in draw.choices(
            ["edit", "validate", "infer", "read", "renew", "free", "file", ""], [4, 1, 1, 1, 1, 1, 1, 6], k=2
        ):
            if action == "edit":
                edit = draw.choice(EDITS)
                for pair in twins.both:
                    edit(*pair)
            elif action == "validate":
                with torch.no_grad():
                    assert_close(trainer(*batch)[0], copy.deepcopy(twins.reference)(*batch)[0], 1e-3)
            elif action == "infer":
                twins.model.eval()
                assert_close(inference(*batch)[0], twins.reference.eval()(*batch)[0], 1e-3)
                twins.model.train(), twins.reference.train()
            elif action == "read":
                twins.compare(1e-3)
            elif action == "renew":
                trainer = twins.executor()
            elif action == "free" and trainer.isCompiled():
                draw.choice([trainer.destroy, trainer.detachFromDevice])()
            elif action == "file" and trainer.isCompiled():
                trainer.save(tmp_path / "saved")
                trainer = poptorch.load(tmp_path / "saved")
                twins.model, twins.optimizer = trainer.model, trainer._optimizer
                twins.both = (twins.model, twins.optimizer), twins.both[1]
                inference = poptorch.inferenceModel(twins.model)
    twins.compare(1e-3)
