"""Optimisers whose steps are traced, against PyTorch."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from following_optimizers import Mixed, Pair, assert_same_state, batch
from following_torch import assert_close, classifier
from torch import nn, optim

import tegula
import tegula.torch as poptorch

OPTIMIZERS = {
    "Adadelta": {"weight_decay": 0.1},
    "Adafactor": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adam": {"amsgrad": True, "maximize": True, "foreach": True},
    "Adamax": {},
    "ASGD": {"t0": 3},
    "NAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {},
    "RMSprop": {"maximize": True, "centered": True, "momentum": 0.5},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "dampening": 0.3},
}


def named(name):
    return lambda model: getattr(optim, name)(model.parameters(), lr=0.02, **OPTIMIZERS[name])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pytorchs_optimisers_follow_a_scheduler_with_few_programs(name):
    assert Pair(named(name)).train().compare().compilations <= 5


class Alike(nn.Module):
    """Its layers' weights have one shape, and so have their biases and their gains."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.gains = nn.ParameterList(torch.ones(1) for _ in range(2))

    def forward(self, x, labels):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return F.cross_entropy(x * self.gains[0] * self.gains[1].sqrt(), labels)


def steps_run_in_python(pair):
    """The numbers of parameters that the optimiser's Python is given in one more call."""
    counts = []

    def note(frame, event, _argument):
        is_step = event == "call" and frame.f_code.co_name == "step"
        if is_step and isinstance(optimizer := frame.f_locals.get("self"), optim.Optimizer):
            counts.append(sum(len(group["params"]) for group in optimizer.param_groups))

    sys.setprofile(note)
    try:
        pair.executor(*batch(0))
    finally:
        sys.setprofile(None)
    return counts


@pytest.mark.parametrize("name", ["Adafactor", "ASGD", "NAdam", "RAdam", "Rprop", "SGD"])
def test_one_parameter_stands_for_those_that_are_alike(name):
    pair = Pair(named(name), model=Alike()).train(9).compare().train(2)
    assert steps_run_in_python(pair) == [4]


def test_parameters_that_were_alike_can_part():
    pair = Pair(named("Adam"), model=Alike()).train(3)
    pair.schedulers.clear()

    def regroup(model, optimizer):
        group = optimizer.param_groups[0]
        group["params"] = [x for x in group["params"] if x is not model.layers[1].bias]
        optimizer.add_param_group({"params": model.layers[1].bias, "lr": 0.1})

    def share_count(model, optimizer):
        optimizer.state[model.layers[2].weight]["step"] = optimizer.state[model.layers[0].weight]["step"]

    for edit in (
        lambda model, optimizer: optimizer.state[model.layers[2].weight]["step"].zero_(),
        lambda model, optimizer: optimizer.state[model.layers[1].weight]["exp_avg"].zero_(),
        lambda model, optimizer: optimizer.state.pop(model.layers[2].bias),
        regroup,
        lambda _model, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.9), foreach=False),
        share_count,
    ):
        edit(pair.model, pair.optimizer)
        edit(pair.reference, pair.theirs)
        pair.train(3)
        with pytest.raises(tegula.Error):
            pair.executor(batch(0)[0], torch.full((8,), 9))
    pair.compare()


def test_a_step_of_ones_own_sees_every_parameter():
    class Counting(optim.Adamax):
        def step(self):
            self.seen = getattr(self, "seen", 0) + len(self.param_groups[0]["params"])
            super().step()

    pair = Pair(lambda model: Counting(model.parameters()), model=Alike()).train(4).compare()
    assert pair.optimizer.seen == pair.theirs.seen


@pytest.mark.skipif(torch.__version__ < "2.9", reason="it has no Muon")
def test_muon():
    def make(model):
        return optim.Muon([model.first.weight, model.second.weight], lr=0.02)

    pair = Pair(make, tolerance=1e-2)  # it iterates in bf16
    start = pair.model.first.weight.detach().clone()
    pair.train().compare()
    assert_close(pair.model.first.weight - start, pair.reference.first.weight - start, 0.1)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 4, padding_idx=1, sparse=True)

    def forward(self, indices, weights):
        return (self.table(indices).square().sum(1) * weights).mean()


@pytest.mark.parametrize("replicas", [1, 2])
def test_sparse_adam_updates_the_rows_that_were_looked_up_even_with_no_gradient(replicas):
    def lookups(step):
        return torch.randint(9, (8,), generator=torch.Generator().manual_seed(step)), torch.arange(8.0) % 2

    options = poptorch.Options().replicationFactor(replicas)
    options.Training.gradientAccumulation(2)
    Pair(lambda model: optim.SparseAdam(model.parameters(), 0.1), options, Table()).train(
        batches=lookups
    ).compare()


class Own(optim.Optimizer):
    """It has a global norm, writes through views, and keeps state in several ways."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.count, self.previous, self.norms = 0, {}, []

    def step(self):
        self.count += 1
        parameters = [x for x in self.param_groups[0]["params"] if x.grad is not None]
        norm = torch.stack(torch._foreach_norm([x.grad for x in parameters])).norm()
        self.norms.append(norm)
        for index, x in enumerate(parameters):
            state, gradient, old = self.state[x], x.grad.data / max(norm.item(), 0.5), x.data
            state["older"] = state.get("mean", torch.zeros(x.shape))
            state["mean"] = 0.5 * state["older"] + gradient + 0.1 * self.previous.get(index, 0)
            self.previous[index] = gradient
            if x.ndim == 2:
                state["mean"].t().mul_(torch.linspace(1, 0.5, len(x)))
                state["mean"][0].mul_(0.9)
                state.setdefault("rows", torch.ones(len(x))).add_(gradient.sum(1))
            if self.count % 3:
                x.data = x.data - self.param_groups[0]["lr"] / self.count**0.5 * state["mean"]
            state["moved"] = (x.data - old).abs().sum()


def own(model):
    return Own(model.parameters())


def with_clipping(model):
    optimizer = named("Adamax")(model)
    optimizer.max_grad_norm, optimizer.loss_scaling = 0.3, 64
    return optimizer


def accumulating_stages():
    options = poptorch.Options().setSchedule("1f1b", devices=2, split=["second"]).replicationFactor(2)
    options.Training.gradientAccumulation(2)
    return options


LAYOUTS = {
    "iterations": lambda: poptorch.Options().deviceIterations(4),
    "stages and replicas": accumulating_stages,
    "isolated": lambda: poptorch.Options().replicationFactor(2).setTarget(exchange="isolated"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("make", [own, with_clipping, named("RAdam")])
def test_layouts(make, layout):
    pair = Pair(make, LAYOUTS[layout]()).train(7).compare()
    if make is own:
        assert_close(torch.stack(pair.optimizer.norms), torch.stack(pair.theirs.norms))
        assert_same_state(pair.optimizer.previous, pair.theirs.previous, 1e-4)


@pytest.mark.parametrize(("mode", "period"), [("All", None), ("Final", None), ("Sum", None), ("EveryN", 2)])
def test_iterations_give_the_outputs_that_a_built_in_rule_gives(mode, period):
    outputs = []
    for hooks in False, True:
        model, arguments = classifier()
        optimizer = optim.SGD(model.parameters(), 0.1)
        if hooks:
            optimizer.register_step_post_hook(lambda *_: None)
        options = poptorch.Options().deviceIterations(4).outputMode(poptorch.OutputMode[mode], period)
        outputs.append(poptorch.trainingModel(model, options, optimizer)(*arguments))
    torch.testing.assert_close(*outputs)


def test_hooks_come_and_go():
    pair = Pair(lambda model: optim.AdamW(model.parameters(), 0.05)).train(2)
    handles, averages, calls = [], [], []
    for model, optimizer in (pair.model, pair.optimizer), (pair.reference, pair.theirs):
        averages.append(average := copy.deepcopy(model.second))

        def after(_optimizer, _args, _kwargs, model=model, average=average):
            calls.append(model)
            for mean, x in zip(average.parameters(), model.second.parameters(), strict=True):
                x.data.clamp_(-0.2, 0.2)
                mean.data.mul_(0.8).add_(x.data, alpha=0.2)

        def before(_optimizer, _args, _kwargs, model=model):
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)

        handles += optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)
    for _ in range(2):
        pair.train(3)
        assert_same_state(averages[0].state_dict(), averages[1].state_dict(), 1e-4)
    for handle in handles:
        handle.remove()
    pair.train(2).compare()
    assert calls.count(pair.model) == 6


def test_edits_of_groups_and_state_apply_from_the_next_call():
    pair = Pair(lambda model: optim.Adam(model.second.parameters(), 0.05)).train(2)
    twins = (pair.model, pair.optimizer), (pair.reference, pair.theirs)
    pair.schedulers.clear()
    for edit in (
        lambda _model, optimizer: optimizer.param_groups[0].update(maximize=True),
        lambda model, optimizer: optimizer.add_param_group({"params": model.first.weight, "amsgrad": True}),
        lambda model, optimizer: optimizer.state[model.second.weight]["exp_avg"].zero_(),
        lambda _model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
        lambda model, _optimizer: model.second.weight.requires_grad_(False),
        lambda _model, optimizer: optimizer.state.clear(),
    ):
        for twin in twins:
            edit(*twin)
        pair.train(2)
    pair.compare()


def test_a_tensor_that_was_kept_from_the_state_is_as_in_pytorch():
    pair = Pair(own).train(2)
    kept = [
        dict(o.state[m.second.weight])
        for m, o in ((pair.model, pair.optimizer), (pair.reference, pair.theirs))
    ]
    pair.train(3)
    assert_same_state(*kept, 1e-4)


@pytest.mark.parametrize("make", [own, named("Adafactor"), named("NAdam")])
def test_a_saved_executor_goes_on_bit_for_bit(make, tmp_path):
    executor = poptorch.trainingModel(model := Mixed(), optimizer=make(model))
    for step in range(3):
        executor(*batch(step))
    executor.save(tmp_path / "run")
    loaded = poptorch.load(tmp_path / "run")
    for step in range(3):
        assert torch.equal(executor(*batch(step)), loaded(*batch(step)))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_step_that_fails_or_overflows_leaves_the_optimiser_as_it_was():
    pair = Pair(named("NAdam"))
    x, labels = batch(0)
    for _ in range(2):
        with pytest.raises(tegula.Error):
            pair.executor(x, labels + 3)
        pair.train(2).compare()
    pair = Pair(named("NAdam"), poptorch.Options().setPrecision("f16"), tolerance=2e-2)
    for _ in range(2):
        native = pair.executor.compile(x, labels) or pair.executor._programs.executor
        native.progress = {"loss_scale": 2.0**24}
        pair.executor(x, labels)
        native.progress = {"loss_scale": 8}
        pair.train(2).compare()


def test_another_optimiser_of_the_kind_goes_on_from_the_state():
    pair = Pair(named("Adamax"))
    pair.schedulers.clear()
    pair.train(2)
    pair.optimizer = named("Adamax")(pair.model)
    pair.executor.setOptimizer(pair.optimizer)
    pair.train(2).compare()


def test_half_precision_weights_keep_their_small_steps():
    model = nn.Linear(2, 1, bias=False).half()
    nn.init.ones_(model.weight)
    model.register_forward_hook(lambda _module, _args, y: F.l1_loss(y, torch.zeros_like(y)))
    executor = poptorch.trainingModel(
        model, optimizer=optim.Rprop(model.parameters(), 1e-4, step_sizes=(0, 1e-4))
    )
    for _ in range(20):
        executor(torch.ones(1, 2).half())
    assert_close(model.weight, torch.full((1, 2), 0.998), 3e-4)


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (lambda model: bool(model.body[0].weight.grad.sum() > 0), "needs the value"),
        (lambda model: model.body[0].weight.grad.nonzero(), "depends on values"),
        (lambda model: model.body[1].running_mean + 1, "running_mean', which forward changes"),
        (lambda model: model.body[4].bias.data.zero_(), "bias', which has no gradient"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_line(hook, cause):
    model, arguments = classifier()
    model.body[4].bias.requires_grad_(False)
    optimizer = optim.Adam(model.parameters())
    optimizer.register_step_post_hook(lambda *_: hook(model) and None)
    with pytest.raises(tegula.UnsupportedError, match=rf"test_torch_optimizers.py:\d+: .*{cause}"):
        poptorch.trainingModel(model, optimizer=optimizer)(*arguments)
    assert not optimizer.state


def test_an_optimiser_that_needs_a_closure_is_refused():
    with pytest.raises(tegula.UnsupportedError, match=r"LBFGS.*torch\.compile"):
        poptorch.trainingModel(model := Mixed(), optimizer=optim.LBFGS(model.parameters()))


class Whitening(optim.Optimizer):
    """Like timm's Muon it multiplies into memory that holds anything, and like Kron it compiles a helper."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.whiten = torch.compile(lambda square, x: x - square @ x / 2, backend="eager", fullgraph=True)

    @torch.no_grad()
    def step(self):
        for x in self.param_groups[0]["params"]:
            if x.grad is not None and x.ndim == 2:
                square = torch.full((len(x), len(x)), torch.nan)
                torch.addmm(square, x.grad, x.grad.T, beta=0.0, out=square)
                x.sub_(self.whiten(square, x.grad), alpha=self.param_groups[0]["lr"])


def test_a_step_with_scratch_memory_and_a_compiled_helper():
    Pair(lambda model: Whitening(model.parameters())).train().compare()
