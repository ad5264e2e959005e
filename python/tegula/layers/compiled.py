"""Running a tree in C. A subtree of Tegula's own layers is one compiled program for each input shape."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from tegula._library import Arena, Handle, check, ffi, lib, result
from tegula.arrays import Array, shape_fields
from tegula.errors import UnsupportedError
from tegula.layers.native import as_struct, locked, take
from tegula.layers.parts import DIM
from tegula.network_model import NetworkModel

if TYPE_CHECKING:
    from tegula.layers.model import AnyModel

Backprop = Callable[[Any], Any]
Use = Literal["training", "prediction", "model"]
Init = TypeVar("Init", bound=Callable[..., None])
_shape_readers: dict[int, Callable[..., None]] = {}  # by id, since a user's may have no hash
_kinds: dict[str, "Kind"] = {}


@dataclass(eq=False)
class Kind:
    """The forward function of one of Tegula's own layers."""

    name: str
    make: Callable[[], Any]  # the C layer
    # For inputs that are not arrays, and for the user's layers beneath it, it is put together in Python.
    compose: Callable[["AnyModel", Any, bool], tuple[Any, Backprop]] | None = None
    weights: tuple[str, ...] = ()
    configure: Callable[["AnyModel", Use], None] | None = None  # gives the C layer what `attrs` says
    joins: bool = True  # whether it may be part of a larger program

    def __post_init__(self) -> None:
        _kinds[self.name] = self

    def __reduce__(self) -> Any:
        return _kind_named, (self.name,)

    def __call__(self, model: "AnyModel", X: Any, is_train: bool) -> tuple[Any, Backprop]:
        if self is not model._kind and not self.compose:
            raise UnsupportedError(f"layer '{model.name}' was not made as a {self.name}; use replace_node")
        nodes = list(model.walk())
        is_one_program = all(node._kind and node._kind is node.forward and node._kind.joins for node in nodes)
        if self.compose and not (is_one_program and self is model._kind and isinstance(X, np.ndarray)):
            return self.compose(model, X, is_train)
        return run(nodes, X, is_train)


def reads_only_shapes(init: Init) -> Init:
    """Marks an `init` that looks at no element of its samples."""
    _shape_readers[id(init)] = init
    return init


def needs_only_shapes(node: "AnyModel") -> bool:
    """Whether initialising it would be the same with any other samples of those shapes."""
    init = node.init.func if isinstance(node.init, partial) else node.init
    return node._kind is node.forward and (init is None or id(init) in _shape_readers)


def output_like(model: "AnyModel", X: Array, known: dict[Hashable, tuple[int, ...]]) -> Array:
    """Zeros of the shape that a native layer would give, with nothing compiled. That takes lowering it, so
    `known` keeps the shapes for the leaves that are alike."""
    key = model if model.layers else (model._kind, X.shape, *model._table(DIM).values())
    if model.layers or (shape := known.get(key)) is None:
        x, y = ffi.new("tg_array *", (ffi.NULL, lib.TG_F32, shape_fields(X.shape))), ffi.new("tg_array *")
        check(locked.tg_layer_output_shape(model.pointer, x, y))
        shape = known[key] = tuple(y.shape.size[0 : y.shape.rank])
    return X if shape == X.shape else np.zeros(shape, np.float32)


def _kind_named(name: str) -> Kind:
    return _kinds[name]


def _configure(nodes: Sequence["AnyModel"], use: Use) -> None:
    for node in nodes:
        if node._kind and node._kind.configure:
            node._kind.configure(node, use)


def _seed(nodes: Sequence["AnyModel"]) -> None:
    """Dropout follows NumPy's global generator."""
    for node in nodes:  # what is unset is an error, where C would draw it
        for name in node._weights:
            list(map(node.get_dim, node.dim_names))
            node.get_param(name)
    check(locked.tg_layer_initialize(nodes[0].pointer, ffi.NULL, ffi.NULL, np.random.randint(2**31)))


def _begin_update(nodes: Sequence["AnyModel"], x: Array, use: Use) -> tuple[Array, Backprop]:
    _configure(nodes, use)
    arena, backward = Arena(), Handle(ffi.new("tg_backprop *"), locked.tg_backprop_release)
    y = take(locked.tg_layer_begin_update, nodes[0].pointer, as_struct(arena, x), then=(backward.pointer,))

    def backprop(dY: Array, _owners_of_the_parameters: Any = nodes) -> Array:
        arena = Arena()
        return take(locked.tg_backprop_call, backward.pointer, as_struct(arena, np.asarray(dY, np.float32)))

    return y, backprop


def run(nodes: Sequence["AnyModel"], X: Any, is_train: bool) -> tuple[Array, Backprop]:
    """`nodes` is a walk of the tree."""
    root = nodes[0]
    if not isinstance(X, np.ndarray):
        raise ValueError(f"layer '{root.name}' takes a NumPy array, not a {type(X).__name__}")
    if is_train not in root._seeded_modes:
        _seed(nodes)
        root._seeded_modes += (is_train,)
    arena, x = Arena(), X.astype(np.float32, copy=False)
    if is_train:
        return _begin_update(nodes, x, "training")
    y = take(locked.tg_layer_predict, root.pointer, as_struct(arena, x))
    return y, lambda dY: _begin_update(nodes, x, "prediction")[1](dY)


class TreeModel(NetworkModel):
    """A tree as a model, for executors, from "x", with rows like the sample's, to "output"."""

    def __init__(self, tree: "AnyModel", sample: Array) -> None:
        if names := [node.name for node in tree.walk() if node._kind is not node.forward]:
            raise UnsupportedError(f"layer '{names[0]}' is a Python function, so use the tree directly")
        twin = tree.copy()
        self._nodes, self._twins = list(tree.walk()), list(twin.walk())
        _configure(self._twins, "model")
        _seed(self._twins)
        arena = Arena()
        rows = as_struct(arena, np.asarray(sample, np.float32))
        rows[0].shape.size[0] = lib.TG_SIZE_BATCH
        super().__init__(result("tg_model *", lib.tg_layer_make_model, twin.pointer, rows, ffi.NULL))

    def update_tree(self) -> None:
        """Gives the tree the model's weights, as trained."""
        check(lib.tg_layer_read_weights(self._twins[0].pointer, self.pointer))
        for node, twin in zip(self._nodes, self._twins, strict=True):
            for name in twin._weights:
                node.set_param(name, twin.get_param(name).copy())
