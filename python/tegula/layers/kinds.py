"""Tegula's own layers, under thinc's names."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tegula._library import check, lib
from tegula.arrays import Array
from tegula.layers.combinators import chain, width_of
from tegula.layers.compiled import Backprop, Kind, Use, reads_only_shapes, run
from tegula.layers.model import AnyModel, Model
from tegula.layers.native import locked
from tegula.layers.ops import Ops, glorot_uniform_init, zero_init
from tegula.layers.parts import Parts

Initializer = Callable[[Ops, tuple[int, ...]], Array]


@reads_only_shapes
def _initialize_linear(
    init_W: Initializer, init_b: Initializer, model: AnyModel, X: Any = None, Y: Any = None
) -> None:
    if X is not None:
        model.set_dim("nI", width_of(X))
    if Y is not None and not model.has_dim("nO"):
        model.set_dim("nO", width_of(Y))
    shape = model.get_dim("nO"), model.get_dim("nI")
    model.set_param("W", init_W(model.ops, shape))
    model.set_param("b", init_b(model.ops, shape[:1]))


_INITIALIZE_AS_USUAL = partial(_initialize_linear, glorot_uniform_init, zero_init)


def _linear(
    kind: Kind, nO: int | None, nI: int | None, init_W: Initializer, init_b: Initializer | None
) -> AnyModel:
    is_usual = init_W is glorot_uniform_init and init_b is None
    init = _INITIALIZE_AS_USUAL if is_usual else partial(_initialize_linear, init_W, init_b or zero_init)
    return Model(kind.name, kind, init=init, dims={"nO": nO, "nI": nI})


@cache
def _blank_linear(activation: str | None) -> Parts:
    layer = Parts(lib.tg_layer_linear(lib.TG_INFER, lib.TG_INFER))
    if activation:
        layer.name = activation.lower()
        layer._set_text("activation", activation)
    return layer


def _make_linear(activation: str | None = None) -> Any:
    return locked.tg_layer_copy(_blank_linear(activation).pointer)


_LINEAR = Kind("linear", _make_linear, weights=("W", "b"))
_RELU = Kind("relu", partial(_make_linear, "Relu"), weights=("W", "b"))


def Linear(
    nO: int | None = None,
    nI: int | None = None,
    *,
    init_W: Initializer | None = None,
    init_b: Initializer | None = None,
) -> AnyModel:
    return _linear(_LINEAR, nO, nI, init_W or glorot_uniform_init, init_b)


def Relu(
    nO: int | None = None,
    nI: int | None = None,
    *,
    init_W: Initializer | None = None,
    init_b: Initializer | None = None,
    dropout: float | None = None,
    normalize: bool = False,
) -> AnyModel:
    """A linear layer and its ReLU; then, if asked, a layer norm and dropout."""
    model = _linear(_RELU, nO, nI, init_W or glorot_uniform_init, init_b)
    if normalize:
        model = chain(model, LayerNorm(nO))
    return model if dropout is None else chain(model, Dropout(dropout))


def _softmax_forward(model: AnyModel, X: Array, is_train: bool) -> tuple[Array, Backprop]:
    temperature = model.attrs["softmax_temperature"]
    logits, backprop = run([model], X, is_train)
    if not (is_train or model.attrs["softmax_normalize"]):
        return logits, backprop
    powers = np.exp((logits - logits.max(-1, keepdims=True)) / temperature)
    return powers / powers.sum(-1, keepdims=True), lambda dY: backprop(np.divide(dY, temperature))


def _configure_softmax(model: AnyModel, use: Use) -> None:
    if use == "model":
        model._set_text("activation", "Softmax")
        temperature = model.attrs["softmax_temperature"]
        model._set_attribute("temperature", kind=lib.TG_ATTRIBUTE_REAL, real=temperature)


_SOFTMAX = Kind("softmax", _make_linear, _softmax_forward, ("W", "b"), _configure_softmax, joins=False)


def Softmax(
    nO: int | None = None,
    nI: int | None = None,
    *,
    init_W: Initializer | None = None,
    init_b: Initializer | None = None,
    normalize_outputs: bool = True,
    temperature: float = 1.0,
) -> AnyModel:
    """A linear layer and a softmax. Its backprop takes the gradient of the logits, `guesses - truths` for
    cross-entropy, as thinc's does."""
    if temperature <= 0:
        raise ValueError(f"the softmax temperature must be above 0, not {temperature}")
    model = _linear(_SOFTMAX, nO, nI, init_W or zero_init, init_b)
    model.attrs |= {"softmax_normalize": normalize_outputs, "softmax_temperature": temperature}
    return model


def _dropout_each(model: AnyModel, Xs: Sequence[Array], is_train: bool) -> tuple[list[Array], Backprop]:
    results = [run([model], X, is_train) for X in Xs]
    return [Y for Y, _ in results], lambda dYs: [back(dY) for (_, back), dY in zip(results, dYs, strict=True)]


def _configure_dropout(model: AnyModel, use: Use) -> None:
    drops = use != "prediction" and model.attrs["is_enabled"]
    check(locked.tg_layer_set_dropout_rate(model.pointer, model.attrs["dropout_rate"] if drops else 0))


_DROPOUT = Kind("dropout", partial(lib.tg_layer_dropout, 0), _dropout_each, configure=_configure_dropout)


def Dropout(rate: float = 0.0) -> AnyModel:
    """On an array, or a list of them."""
    return Model("dropout", _DROPOUT, attrs={"dropout_rate": rate, "is_enabled": True})


@reads_only_shapes
def _initialize_norm(model: AnyModel, X: Any = None, Y: Any = None) -> None:
    for sample in (X, Y):
        if sample is not None and not model.has_dim("nI"):
            model.set_dim("nI", width_of(sample))
    model.set_dim("nO", model.get_dim("nI"))
    model.set_param("G", np.ones(model.get_dim("nI"), np.float32))
    model.set_param("b", np.zeros(model.get_dim("nI"), np.float32))


_LAYER_NORM = Kind("layer_norm", partial(lib.tg_layer_layer_norm, lib.TG_INFER), weights=("G", "b"))


def LayerNorm(nI: int | None = None) -> AnyModel:
    return Model("layernorm", _LAYER_NORM, init=_initialize_norm, dims={"nI": nI, "nO": nI})
