"""An operator's every argument is followed or refused."""

import copy

import pytest
import torch
from following_torch import Function, assert_close
from torch import nn

import tegula
import tegula.torch as poptorch
from tegula.torch._operators import table

aten = torch.ops.aten


def inferred(function, *inputs):
    return poptorch.inferenceModel(Function(function))(*inputs)


@pytest.fixture
def rules(monkeypatch):
    monkeypatch.setitem(table.RULES, "add", table.RULES["add"])
    return table.rule


def test_a_rule_cannot_take_an_argument_and_leave_it_unread(rules):
    for function in lambda b, x, y, alpha: b.op("Add", x, y), lambda b, *operands: b.op("Add", *operands[:2]):
        with pytest.raises(TypeError, match="read it"):
            rules("add")(function)


def test_an_argument_that_a_rule_does_not_take_must_have_its_default(rules):
    rules("add")(lambda b, x, y: b.op("Add", x, y))
    x = torch.ones(2)
    assert inferred(lambda x: x.add(x, alpha=1), x).tolist() == [2, 2]
    with pytest.raises(tegula.UnsupportedError, match=r"\.py:\d+: Tegula lacks aten.add with alpha=3"):
        inferred(lambda x: x.add(x, alpha=3), x)


def test_every_entry_takes_its_operators_required_arguments():
    left = set()
    for name, entry in [*table.RULES.items(), *table.COMPOSITES.items(), *table.COMPLEX.items()]:
        namespace, _, name = name.rpartition("::")
        if namespace in ("torchvision", "transformers"):  # which may not be installed
            continue
        name, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, namespace or "aten"), name)
        assert overload in ("", *packet.overloads()) or torch.__version__ < "2.10", name
        for op in (getattr(packet, each) for each in packet.overloads() if overload in ("", each)):
            arguments, places = op._schema.arguments, entry.places(op)
            is_plain = not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name())
            if is_plain and "Dimname" not in str(op._schema) and "str" not in str(op._schema):
                left |= {
                    (str(op), a.name)
                    for a in arguments
                    if not a.has_default_value() and a.name != "generator" and not places.get(a.name, True)
                }
    assert not left


@pytest.mark.parametrize(
    ("argument", "function"),
    [
        ("generator", lambda x: torch.bernoulli(x, generator=torch.default_generator)),
        ("pivot=False", lambda x: torch.linalg.lu_factor(x, pivot=False)),
    ],
)
def test_arguments_that_are_refused_are_named(argument, function):
    with pytest.raises(tegula.UnsupportedError, match=argument):
        inferred(function, torch.ones(4, 4))


def test_a_decomposition_that_drops_its_dropout_is_refused(monkeypatch):
    monkeypatch.setitem(table.COMPOSITES, "erfc", None)
    table.composite("erfc")(lambda x: [torch.dropout(x, 0.5, True), x + 1][1])
    with pytest.raises(tegula.UnsupportedError, match=r"leaves out its aten.dropout"):
        inferred(torch.erfc, torch.ones(2))


def test_a_result_that_a_decomposition_gets_wrong_is_refused(monkeypatch):
    monkeypatch.delitem(table.COMPOSITES, "_scaled_dot_product_flash_attention_for_cpu")

    def attend(x):
        return aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)

    x = torch.randn(1, 2, 3, 8)
    assert_close(inferred(lambda x: attend(x)[0], x), attend(x)[0])
    with pytest.raises(tegula.UnsupportedError, match="this result"):
        inferred(lambda x: attend(x)[1], x)


def test_a_default_of_the_form_in_place_is_kept():
    drawn = inferred(lambda x: torch.empty_like(x).bernoulli_(0.5), torch.ones(4000))
    assert drawn.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_recurrent_layers(kind):
    torch.manual_seed(0)
    x = torch.randn(1, 1, 4).expand(2, 4000, 4)
    layer = kind(4, 6, 2, dropout=0.6)
    actual, expected = (y[0][-1].detach() for y in (poptorch.inferenceModel(layer)(x), layer(x)))
    torch.testing.assert_close(actual.mean(0), expected.mean(0), rtol=0, atol=0.03)
    torch.testing.assert_close(actual.std(0), expected.std(0), rtol=0.1, atol=0)
    for settled in copy.deepcopy(layer).eval(), kind(4, 6, 3, dropout=1):
        assert_close(poptorch.inferenceModel(settled)(x[:, :2])[0], settled(x[:, :2])[0])


@pytest.mark.parametrize(
    ("options", "name", "remedy"),
    [
        (poptorch.Options(), "device_iteration", "did you mean 'device_iterations'"),
        (poptorch.Options(), "deviceIterations", r"call it: deviceIterations\(8\)"),
        (poptorch.Options().clone().Training, "gradient_acumulation", "gradient_accumulation"),
        (poptorch.Options().machine, "xyz", "it has .*target"),
        (tegula.Options(), "acumulate", "accumulate"),
        (tegula.OptimizerOptions("sgd"), "momemtum", "momentum"),
    ],
)
def test_a_misspelt_option_is_refused(options, name, remedy):
    with pytest.raises(tegula.InvalidError, match=remedy):
        setattr(options, name, 8)
