"""What a branch of `cond` runs, and what its Python may change."""

import re

import pytest
import torch
from control_flow import ROWS, WIDTH, Applied, compiled_sets, cond
from following_torch import Function, follow
from torch import nn

import tegula.torch as poptorch
from tegula.errors import UnsupportedError


def test_all_of_a_branchs_products_are_conditional(capfd, monkeypatch):
    first, second = nn.Conv1d(ROWS, ROWS, 3, padding=1), nn.Linear(WIDTH, WIDTH)
    model = Function(lambda x: cond(x.sum() > 0, lambda: first(x), lambda: second(x)).square().mean())
    model.layers = nn.ModuleList([first, second])
    sets = compiled_sets(model, torch.ones(2, ROWS, WIDTH), capfd, monkeypatch)
    products = [line for line in sets if re.search(r": (matmul|conv)\w*,", line)]
    assert len(products) >= 4 and all(", if t" in line for line in products)


def setting_an_item(model, x):
    scales = {"x": 1.0}
    return cond(x.sum() > 0, lambda: (scales.update(x=2.0), x)[1], lambda: model.layer(x)) * scales["x"]


def setting_a_variable(model, x):
    other = x

    def then():
        nonlocal other
        other = y
        return x

    y = model.layer(x)
    return cond(x.sum() > 0, then, lambda: y) * other


def setting_an_attribute(model, x):
    model.scale = 1.0
    return cond(x.sum() > 0, lambda: x, lambda: (setattr(model, "scale", 2.0), -x)[1]) * model.scale


def taking_an_item(model, x):
    layers = iter([model.layer, torch.sin])
    return next(layers)(cond(x.sum() > 0, lambda: next(layers)(x), lambda: x))


@pytest.mark.parametrize(
    "function", [setting_an_item, setting_a_variable, setting_an_attribute, taking_an_item]
)
def test_a_branch_that_changes_pythons_values_is_refused(function):
    with pytest.raises(UnsupportedError, match="a branch of cond changes"):
        poptorch.trainingModel(Applied(function))(torch.ones(ROWS, WIDTH))


def putting_aside(model, x):
    def then():
        model.seen = model.layer(x)
        return model.seen

    return cond(x.sum() > 0, then, lambda: x)


def writing_the_result(_model, x):
    y = cond(x.sum() > 0, lambda: x, lambda: x * 3)
    return y.add_(1) + x


@pytest.mark.parametrize("function", [putting_aside, writing_the_result])
@pytest.mark.parametrize("sign", [1, -1])
def test_what_a_branch_may_do(function, sign):
    follow(Applied(function), (torch.full((ROWS, WIDTH), 9.0 * sign),), steps=2)
