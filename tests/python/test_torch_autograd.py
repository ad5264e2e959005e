"""Custom backward passes, hooks and changing buffers, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tegula
import tegula.torch as poptorch


class Model(nn.Module):
    def __init__(self, middle, prepare=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.inner, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm, self.teacher = nn.BatchNorm1d(4), nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("earlier", torch.ones(4))
        self.register_buffer("count", torch.tensor(2**40 + 1))
        self.register_buffer("seen", torch.zeros(4, dtype=torch.bool))
        self.middle = middle
        if prepare:
            prepare(self)

    def forward(self, x, y):
        return F.mse_loss(self.last(self.middle(self, self.first(x))), y)


LAYOUTS = {
    "plain": lambda options: options,
    "accumulated": lambda options: options.Training.gradientAccumulation(2),
    "recomputed": lambda options: options.setSchedule(
        devices=2, split=["last"], recompute=True
    ).Training.gradientAccumulation(2),
}


def follow(make, layout="plain", options=None, eager_pieces=None):
    options = options or poptorch.Options()
    LAYOUTS[layout](options)
    ours, theirs = make(), make()
    optimizers = [
        torch.optim.SGD([p for p in m.parameters() if p.requires_grad], 0.1) for m in (ours, theirs)
    ]
    trainer, pieces = (
        poptorch.trainingModel(ours, options, optimizers[0]),
        eager_pieces or 1 + (layout != "plain"),
    )
    for rows in 8, 8, 12:
        x, y = torch.randn(rows, 4), torch.randn(rows, 4)
        trainer(x, y)
        optimizers[1].zero_grad()
        for part in zip(x.chunk(pieces), y.chunk(pieces), strict=True):
            (theirs(*part) / pieces).backward()
        optimizers[1].step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.factor * gradient, None


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(context, inputs, _output):
        context.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        gradient = gradient.clone()
        gradient[context.saved_tensors[0].abs() > 0.3] = 0
        return gradient


class FeedbackLinear(torch.autograd.Function):
    """Several operands and results, of which one is unused and one has no gradient."""

    @staticmethod
    def forward(context, x, weight, bias):
        y, largest = x @ weight.t() + bias, x.argmax(1)
        context.save_for_backward(x, weight, y)
        context.mark_non_differentiable(largest)
        return y, largest, x * 2

    @staticmethod
    def backward(context, gradient, _largest, unused):
        x, weight, y = context.saved_tensors
        shared = gradient * y.sigmoid()
        return shared @ weight.sign() + unused, shared.t() @ x, shared


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(_context, gradient):
        return gradient * 5


reverse = Reverse.apply


def dirty(_m, h):
    h = h + 1
    DoubleInPlace.apply(h)
    return h


def hooked_late(m, h):
    used = m.inner(h)
    h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    h.register_hook(lambda gradient: gradient * 3)
    return used + h


def hooked_in_place(_m, h):
    scale = h.detach().abs().mean()

    def hook(gradient):
        gradient = gradient.clone()
        gradient[:, :2] *= scale
        return gradient

    h.register_hook(hook)
    return h.relu_()


def in_inference_mode(m, h):
    with torch.inference_mode():
        target = m.inner(h)
    return h + target.clone()


def written_unseen(_m, h):
    h = h * 1
    h.detach()[:, 1:].clamp_(-0.2, 0.2)
    with torch.no_grad():
        h.add_(0.5)
    h.data.mul_(2)
    return h + (h.sign() - h).data


def averaged(m, h):
    with torch.no_grad():
        m.centre.mul_(0.9).add_(h.mean(0), alpha=0.1)
        m.teacher.weight.lerp_(m.inner.weight, 0.5)
    return m.inner(h - m.centre) + m.teacher(h)


def shifted(m, h):
    y = h * m.earlier
    m.earlier, m.centre = m.centre + 1, h.detach().mean(0)
    return y


def through_data(m, h):
    m.centre.data = 0.5 * m.centre.data + h.data.mean(0)
    return h - m.centre


def counted(m, h):
    m.count -= 2**39 + 3
    m.seen |= h[0] > 0.5
    return h * (m.count % 5) + m.seen


def unused_norm(m, h):
    m.norm(h)
    return h


def saving_with(pack):
    def middle(m, h):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0]):
            return m.inner(h)

    return middle


MIDDLES = {
    "saved as it is": saving_with(lambda x: [x.detach().cpu()]),
    "reversal": lambda _m, h: reverse(h, 0.5),
    "straight through": lambda m, h: F.linear(Binarize.apply(h), Binarize.apply(m.inner.weight)),
    "several operands": lambda m, h: FeedbackLinear.apply(h, m.inner.weight, m.inner.bias)[0],
    "nested": lambda _m, h: reverse(Binarize.apply(reverse(h, 2)), 0.25),
    "reentrant": lambda m, h: checkpoint(m.inner, h, use_reentrant=True),
    "not reentrant": lambda m, h: checkpoint(lambda x: reverse(m.inner(x), 2), h, use_reentrant=False),
} | {
    f.__name__: f
    for f in (
        dirty,
        hooked_late,
        hooked_in_place,
        in_inference_mode,
        written_unseen,
        averaged,
        shifted,
        through_data,
        counted,
        unused_norm,
    )
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("middle", MIDDLES)
def test_forward_is_followed(middle, layout):
    follow(lambda: Model(MIDDLES[middle]), layout)


HOOKS = {
    "parameter": lambda m: m.inner.weight.register_hook(torch.tril),
    "module": lambda m: m.inner.register_full_backward_hook(
        lambda _m, given, _later: (given[0].clamp(min=0),)
    ),
    "before a module": lambda m: m.inner.register_full_backward_pre_hook(lambda _m, given: (-given[0],)),
    "only looking": lambda m: m.inner.register_full_backward_hook(
        lambda _m, _given, later: later[0].norm() is None or None
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_from_outside_are_followed(hook, layout):
    follow(lambda: Model(lambda m, h: m.inner(h) + m.inner(h.tanh()), HOOKS[hook]), layout)


def test_a_custom_function_between_convolutions():
    def middle(m, h):
        images = m.convolve(h.view(-1, 1, 2, 2))
        return m.gather(reverse(Binarize.apply(images), 2)).flatten(1)

    def prepare(m):
        m.convolve, m.gather = nn.Conv2d(1, 3, 3, padding=1), nn.Conv2d(3, 1, 1)

    follow(lambda: Model(middle, prepare))


def test_a_norm_in_two_stages_advances_in_order():
    options = poptorch.Options().setSchedule(devices=2, split=["inner"])
    follow(lambda: Model(lambda m, h: m.norm(m.inner(m.norm(h)))), "accumulated", options)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_synchronised_norm_sees_all_replicas(devices):
    options = poptorch.Options().replicationFactor(2).setSchedule(devices=devices)
    follow(
        lambda: Model(lambda m, h: m.norm(h), lambda m: setattr(m, "norm", nn.SyncBatchNorm(4))),
        options=options,
    )


@pytest.mark.parametrize("middle", [averaged, counted, lambda m, h: m.norm(h)])
def test_an_inference_model_changes_buffers_too(middle):
    ours, theirs = Model(middle), Model(middle)
    runner = poptorch.inferenceModel(ours)
    for step in range(4):
        x = torch.randn(8, 4) + 3
        torch.testing.assert_close(runner(x, x), theirs(x, x).detach())
        if step == 1:
            for model in ours, theirs:
                model.count += 7
                model.centre += 1
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_step_that_fails_changes_nothing():
    def middle(m, h):
        return m.inner(averaged(m, m.norm(h))).gather(1, (h.detach().abs() > 50).long() * 9)

    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    model = Model(middle)
    trainer, x = poptorch.trainingModel(model, options), torch.randn(8, 4)
    trainer(x, x)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    x[-1] = 1e4
    with pytest.raises(tegula.Error, match=r"test_torch_autograd\.py:\d+"):
        trainer(x, x)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


class Unfinished(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x * 2

    @staticmethod
    def backward(_context, _gradient):
        raise NotImplementedError("not yet")


def test_a_backward_that_no_gradient_reaches_may_fail():
    follow(lambda: Model(lambda _m, h: h + Unfinished.apply(h).detach()))


def hooked_view(_m, h):
    h = h * 1
    part = h[:, :2]
    part.register_hook(torch.neg)
    part.mul_(2)
    return h


def grown(m, h):
    m.centre = torch.cat([m.centre, h.detach()[0]])
    return h


def halved_after_use(name):
    def middle(m, h):
        y = (layer := getattr(m, name))(h)
        layer.weight.data.mul_(0.5)
        return y

    return middle


def halved_after_penalty(m, h):
    penalty = F.mse_loss(m.inner.weight, m.teacher.weight)
    m.inner.weight.data.mul_(0.5)
    return h + penalty


def renewed(m, h):
    m.inner._parameters["weight"] = m.inner.weight.detach() / 2
    return m.inner(h)


@pytest.mark.parametrize(
    ("middle", "prepare", "cause"),
    [
        (lambda _m, h: Unfinished.apply(h), None, "Unfinished.backward cannot be compiled: not yet"),
        (saving_with(lambda x: [x.sign()]), None, "saved_tensors_hooks"),
        (lambda _m, h: torch.manual_seed(0) and F.dropout(h), None, r"generator at .*autograd.py:\d+"),
        (hooked_view, None, "clone it"),
        (grown, None, "'centre' another shape"),
        (halved_after_use("inner"), None, "'inner.weight' at .* after its use"),
        (halved_after_use("teacher"), None, "'teacher.weight' at .* after its use"),
        (halved_after_penalty, None, "'inner.weight' at .* after its use"),
        (renewed, None, "'inner.weight', which is trained"),
        (lambda m, h: h * m.norm.num_batches_tracked, None, "only counts"),
        (lambda _m, h: h.sum().backward() or h, None, "calls backward"),
        (lambda m, h: m.inner(h), lambda m: m.inner.register_backward_hook(lambda *_: None), "grad_fn"),
        (
            lambda m, h: m.inner(h),
            lambda m: m.inner.register_full_backward_hook(lambda _m, _given, later: later),
            "grad_output",
        ),
        (lambda _m, h: h, lambda m: m.last.bias.register_post_accumulate_grad_hook(print), "'last.bias'"),
    ],
)
def test_what_cannot_be_followed_is_refused(middle, prepare, cause):
    with pytest.raises(tegula.UnsupportedError, match=cause):
        poptorch.trainingModel(Model(middle, prepare))(torch.ones(2, 4), torch.ones(2, 4))


def masked(m, h):
    m.inner.weight.data *= torch.ones(4, 4).tril()
    return m.inner(h)


def shrunk(m, h):
    """A second time does more, and how much depends on the rows."""
    with torch.no_grad():
        m.inner.weight.mul_(0.9).add_(h.mean(0) / 8)
    return m.inner(h)


def looked_up(m, h):
    rows = (F.embedding(at, m.inner.weight, max_norm=0.3) for at in (h.argmax(1), h.argmin(1)))
    return h * next(rows) + next(rows)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("middle", [masked, shrunk, looked_up])
def test_a_trained_weight_that_forward_changes_is_updated_from_there(middle, layout):
    follow(lambda: Model(middle), layout)


def moved_biases(m, h):
    y = m.inner(F.linear(h, m.teacher.weight, m.centre))
    m.centre += h.detach().mean(0)
    m.inner.bias.data.mul_(0.5)
    return y


def halved_factor(m, h):
    y = h + F.linear(h.detach(), m.inner.weight)
    m.inner.weight.data.mul_(0.5)
    return y


@pytest.mark.parametrize("middle", [moved_biases, halved_factor])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_no_gradient_reads_may_change_after_its_use(middle, layout):
    follow(lambda: Model(middle), layout)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adamax])
def test_such_a_weight_decays_from_there_and_a_failed_step_leaves_it(kind):
    def checked(m, h):
        assert h.abs().max() < 100
        return shrunk(m, h)

    ours, theirs, x = Model(checked), Model(checked), torch.randn(3, 8, 4)
    optimizers = [kind([m.inner.weight], 0.05, weight_decay=0.5) for m in (ours, theirs)]
    trainer = poptorch.trainingModel(ours, poptorch.Options().deviceIterations(3), optimizers[0])
    trainer(x.flatten(0, 1), x.flatten(0, 1))
    with pytest.raises(tegula.Error):
        trainer(1e6 * x.flatten(0, 1), x.flatten(0, 1))
    for rows in x:
        optimizers[1].zero_grad()
        theirs(rows, rows).backward()
        optimizers[1].step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_replicas_cannot_change_a_trained_weight():
    with pytest.raises(tegula.UnsupportedError, match=r"'inner.weight', which is trained"):
        follow(lambda: Model(masked), options=poptorch.Options().replicationFactor(2))


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, layer):
        context.x, context.layer = x.detach(), layer
        return layer(layer(x).tanh())

    @staticmethod
    def backward(context, upstream):
        x = context.x.requires_grad_()
        for share in 0.25, 0.5:
            with torch.enable_grad():
                context.layer(context.layer(x).tanh()).backward(share * upstream)
        return x.grad, None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_custom_backward_that_calls_backward_trains_the_parameters(layout):
    follow(lambda: Model(lambda m, h: Recomputed.apply(m.inner(h), m.inner)), layout)


def test_an_embedding_scales_its_gradient_by_frequency():
    def middle(m, h):
        return h * F.embedding(h.argmax(1), m.inner.weight, 1, scale_grad_by_freq=True)

    follow(lambda: Model(middle))
