"""Combining layers. Around the user's own layers, their arrays are passed on and joined here."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import add as plus
from typing import Any

import numpy as np

from tegula._library import ffi, lib
from tegula.layers.compiled import Backprop, Kind, needs_only_shapes, output_like, reads_only_shapes
from tegula.layers.model import AnyModel, Model

_SEQUENCES = list, tuple


def width_of(sample: Any) -> int:
    if isinstance(sample, _SEQUENCES):
        return width_of(sample[0])
    shape = sample.shape if isinstance(sample, np.ndarray) else np.shape(sample)
    return int(shape[-1]) if len(shape) > 1 else int(np.max(sample)) + 1  # a vector holds classes


def _adopt(model: AnyModel, name: str, size: int | None) -> None:
    if size is not None and model.has_dim(name) is None:
        model.set_dim(name, size)


def _ends(model: AnyModel) -> AnyModel:
    """A combination starts as its first layer does, and ends as the last that has a width."""
    widths = (x.maybe_get_dim("nO") for x in reversed(model.layers) if x.has_dim("nO") is not False)
    _adopt(model, "nI", model.layers[0].maybe_get_dim("nI"))
    _adopt(model, "nO", next(widths, None))
    return model


def _combine(name: str, kind: Kind, init: Callable[..., None], layers: Sequence[AnyModel]) -> AnyModel:
    return Model(name, kind, init=init, dims={"nO": None, "nI": layers[0].maybe_get_dim("nI")}, layers=layers)


def _chain_forward(model: AnyModel, X: Any, is_train: bool) -> tuple[Any, Backprop]:
    backprops = []
    for layer in model.layers:
        X, backprop = layer(X, is_train=is_train)
        backprops.append(backprop)
    return X, lambda dY: reduce(lambda gradient, backprop: backprop(gradient), reversed(backprops), dY)


@reads_only_shapes
def _initialize_chain(model: AnyModel, X: Any = None, Y: Any = None) -> None:
    # Predicting would compile a program for each layer.
    by_shape = isinstance(X, np.ndarray) and X.ndim > 1 and all(map(needs_only_shapes, model.walk()))
    width = None
    shapes: dict[Hashable, tuple[int, ...]] = {}
    for layer in model.layers:
        if X is None:
            _adopt(layer, "nI", width)
        layer.initialize(X=X, Y=Y if Y is not None and layer.has_dim("nO") is None else None)
        if X is not None:
            X = output_like(layer, X, shapes) if by_shape else layer.predict(X)
        elif layer.has_dim("nO") is not False:
            width = layer.maybe_get_dim("nO")
    _ends(model)


_CHAIN = Kind("chain", lib.tg_layer_identity, _chain_forward)


def chain(layer1: AnyModel, layer2: AnyModel, *layers: AnyModel) -> AnyModel:
    """Each layer takes the output of the one before."""
    layers = (layer1, layer2, *layers)
    return _ends(_combine(">>".join(layer.name for layer in layers), _CHAIN, _initialize_chain, layers))


def _concatenate_forward(model: AnyModel, X: Any, is_train: bool) -> tuple[Any, Backprop]:
    Ys, backprops = zip(*(layer(X, is_train=is_train) for layer in model.layers), strict=True)
    ends = np.cumsum([Y.shape[-1] for Y in Ys[:-1]], dtype=int)

    def backprop(dY: Any) -> Any:
        pieces = np.split(dY, ends, -1)
        return reduce(plus, (back(piece) for back, piece in zip(backprops, pieces, strict=True)))

    return np.concatenate(Ys, -1), backprop


@reads_only_shapes
def _initialize_concatenate(model: AnyModel, X: Any = None, Y: Any = None) -> None:
    for layer in model.layers:
        layer.initialize(X=X, Y=Y)
    _adopt(model, "nI", model.layers[0].maybe_get_dim("nI"))
    if all(layer.has_dim("nO") for layer in model.layers):
        _adopt(model, "nO", sum(layer.get_dim("nO") for layer in model.layers))


_CONCATENATE = Kind("concatenate", lambda: lib.tg_layer_concatenate(-1, ffi.NULL, 0), _concatenate_forward)


def concatenate(*layers: AnyModel) -> AnyModel:
    """Every layer takes the input, and their outputs are joined along the last axis."""
    if len(layers) < 2:
        return layers[0] if layers else noop()
    return _combine("|".join(layer.name for layer in layers), _CONCATENATE, _initialize_concatenate, layers)


def _add_forward(model: AnyModel, X: Any, is_train: bool) -> tuple[Any, Backprop]:
    Ys, backprops = zip(*(layer(X, is_train=is_train) for layer in model.layers), strict=True)
    return reduce(plus, Ys), lambda dY: reduce(plus, (backprop(dY) for backprop in backprops))


@reads_only_shapes
def _initialize_add(model: AnyModel, X: Any = None, Y: Any = None) -> None:
    for layer in model.layers:
        layer.initialize(X=X, Y=Y)
    _ends(model)


_ADD = Kind("add", lambda: lib.tg_layer_add(ffi.NULL, 0), _add_forward)


def add(layer1: AnyModel, layer2: AnyModel, *layers: AnyModel) -> AnyModel:
    """Every layer takes the input, and their outputs are added."""
    return _combine("add", _ADD, _initialize_add, (layer1, layer2, *layers))


def _residual_forward(model: AnyModel, X: Any, is_train: bool) -> tuple[Any, Backprop]:
    Y, backprop = model.layers[0](X, is_train=is_train)
    return X + Y, lambda dY: dY + backprop(dY)


@reads_only_shapes
def _initialize_residual(model: AnyModel, X: Any = None, Y: Any = None) -> None:
    _adopt(model.layers[0], "nI", model.maybe_get_dim("nI"))
    _initialize_add(model, X, Y if X is None else X)


_RESIDUAL = Kind("residual", lambda: lib.tg_layer_residual(lib.tg_layer_identity()), _residual_forward)


def residual(layer: AnyModel) -> AnyModel:
    """X + layer(X)."""
    return _ends(_combine(f"residual({layer.name})", _RESIDUAL, _initialize_residual, [layer]))


def noop() -> AnyModel:
    return Model("noop", _CHAIN)


def clone(orig: AnyModel, n: int) -> AnyModel:
    """A chain of the layer and n - 1 copies, each with its own weights."""
    if n < 2:
        return orig if n == 1 else noop()
    return chain(orig, *(orig.copy() for _ in range(n - 1)))


def _ignore(*_arguments: Any) -> None:
    pass


def with_debug(
    layer: AnyModel,
    name: str | None = None,
    *,
    on_init: Callable[[AnyModel, Any, Any], None] = _ignore,
    on_forward: Callable[[AnyModel, Any, bool], None] = _ignore,
    on_backprop: Callable[[Any], None] = _ignore,
) -> AnyModel:
    """Computes what the layer does, and calls the hooks first."""

    def forward(model: AnyModel, X: Any, is_train: bool) -> tuple[Any, Backprop]:
        on_forward(model, X, is_train)
        Y, inner = model.layers[0](X, is_train=is_train)

        def backprop(dY: Any) -> Any:
            on_backprop(dY)
            return inner(dY)

        return Y, backprop

    def init(model: AnyModel, X: Any = None, Y: Any = None) -> None:
        on_init(model, X, Y)
        _adopt(model.layers[0], "nI", model.maybe_get_dim("nI"))
        _initialize_add(model, X, Y)

    dims = {dim: layer.maybe_get_dim(dim) for dim in layer.dim_names}
    return Model(f"debug({name or layer.name})", forward, init=init, dims=dims, layers=[layer])
