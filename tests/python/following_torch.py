"""Small models, and training them beside PyTorch."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import tegula.torch as poptorch


class WithLoss(nn.Module):
    def __init__(self, body, loss=F.cross_entropy):
        super().__init__()
        self.body, self.loss = body, loss

    def forward(self, x, labels=None):
        scores = self.body(x)
        return scores if labels is None else (scores, self.loss(scores, labels))


def classifier(dropout=0.0, dtype=torch.float32):
    """Gives the model and a batch."""
    torch.manual_seed(0)
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
    return WithLoss(nn.Sequential(*layers)).to(dtype), (
        torch.randn(24, 6, dtype=dtype),
        torch.randint(3, (24,)),
    )


def assert_close(actual, expected, tolerance=1e-4, name=""):
    """Within a share of the largest value."""
    assert actual.shape == expected.shape, name
    limit = (
        tolerance * float(expected.detach().double().nan_to_num(0, 0, 0).abs().max())
        if expected.numel()
        else 0
    )
    torch.testing.assert_close(
        actual.double(),
        expected.double(),
        rtol=0,
        atol=limit + 1e-6,
        equal_nan=True,
        msg=lambda m: f"{name} {m}",
    )


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def follow_batches(model, batches, options=None, optimizer=sgd, tolerance=1e-4, compares_losses=True):
    """Trains a model, whose last output is its loss, and a copy in PyTorch, and compares them. The copy
    takes each batch whole."""
    reference = copy.deepcopy(model)
    stepper = optimizer(reference)
    executor = poptorch.trainingModel(model, options, optimizer(model))
    for batch in batches:
        actual, expected = (
            x[-1] if isinstance(x, tuple) else x for x in (executor(*batch), reference(*batch))
        )
        if compares_losses:
            assert_close(actual, expected, tolerance, "loss")
        stepper.zero_grad()
        expected.backward()
        if getattr(stepper, "max_grad_norm", None):
            nn.utils.clip_grad_norm_(reference.parameters(), stepper.max_grad_norm)
        stepper.step()
    for name, expected in reference.state_dict().items():
        assert_close(model.state_dict()[name], expected, tolerance, name)
    return executor


def follow(model, batch, options=None, optimizer=sgd, steps=3, tolerance=1e-4):
    """On one batch. Options may divide it, and a call then gives the loss of only a part."""
    return follow_batches(model, [batch] * steps, options, optimizer, tolerance, options is None)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def captures(executor):
    return executor._programs._captures.count


def next_token_loss(scores, labels):
    return F.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
