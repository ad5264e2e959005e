"""A layer and the tree beneath it, with the API that thinc documents for its Model."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, Generic, TypeVar, cast

from tegula._library import check, encode, ffi, lib, result
from tegula.arrays import Array
from tegula.layers import storage
from tegula.layers.compiled import Backprop, Kind
from tegula.layers.native import locked
from tegula.layers.ops import Ops
from tegula.layers.optimizers import Key, Optimizer
from tegula.layers.parts import DIM, GRAD, PARAM, REF, Parts, handles
from tegula.layers.shim import Shim
from tegula.layers.tree import Children, retained, walk_pointers

In = TypeVar("In")
Out = TypeVar("Out")

_OPS = Ops()
_operators: ContextVar[Mapping[str, Callable[..., Any]] | None] = ContextVar("operators", default=None)


def _bound(symbol: str) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> Any:
        combinator = (_operators.get() or {}).get(symbol)
        if combinator is None:
            raise TypeError(f"Undefined operator: {symbol}; bind it with Model.define_operators")
        return combinator(self, other)

    return apply


@cache
def _declared_by(make: Callable[[], Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The name, dimensions and parameters of a new layer, none of which has elements."""
    layer = Parts(make())
    return layer.name, layer._table(DIM), layer._table(PARAM)


class Model(Parts, Generic[In, Out]):
    """`forward(model, X, is_train)` returns the output and its backprop. `init(model, X, Y)` is optional."""

    __slots__ = ("__dict__", "_children", "_kind", "_seeded_modes", "_targets")

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        *,
        init: Callable[..., Any] | None = None,
        dims: Mapping[str, int | None] | None = None,
        params: Mapping[str, Array | None] | None = None,
        layers: Sequence["AnyModel"] = (),
        shims: Sequence[Shim] = (),
        attrs: Mapping[str, Any] | None = None,
        refs: Mapping[str, "AnyModel | None"] | None = None,
        ops: Ops | None = None,
    ) -> None:
        self._bind(forward if isinstance(forward, Kind) else None)
        self._fill(name, layers, {DIM: dims, PARAM: params, REF: refs})
        self.forward, self.init, self.ops = forward, init, ops or _OPS
        self.shims, self.attrs = list(shims), dict(attrs or {})

    def _bind(self, kind: Kind | None, pointer: Any = None) -> "AnyModel":
        """Becomes the handle of a C layer. For the user's own layer that one only holds the parts."""
        make = kind.make if kind else lib.tg_layer_identity
        Parts.__init__(self, pointer or make(), kind.weights if kind else ())
        if not pointer:
            self._name, dims, params = _declared_by(make)
            self._tables, pointer = {DIM: dims.copy(), PARAM: params.copy()}, self.pointer
        self.id: int = lib.tg_layer_id(pointer)
        self._kind, self._children = kind, Children(self._owner)
        self._seeded_modes: tuple[bool, ...] = ()
        self._targets: dict[str, Any] = {}
        handles[pointer] = self
        return self

    def _fill(self, name: str, layers: Sequence["AnyModel"], parts: Mapping[int, Any]) -> None:
        self.name = name
        if layers:
            self.layers = layers
        for part, values in parts.items():
            for key, value in values.items() if values else ():
                self._set(part, key, value)
        if parts[REF]:
            self._targets = self._table(REF)

    def _follow_edit(self) -> None:
        """Keeps alive the handles of the layers that this one now leads to."""
        self._children.refresh()
        self._targets = self._table(REF)

    def __reduce__(self) -> Any:
        parts = {part: dict(self._table(part)) for part in (DIM, PARAM, GRAD, REF)}
        return _new_handle, (type(self), self._kind), (vars(self), self.name, list(self.layers), parts)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[0])
        self._fill(*state[1:])

    __add__, __sub__, __mul__, __matmul__ = _bound("+"), _bound("-"), _bound("*"), _bound("@")
    __truediv__, __floordiv__, __mod__, __pow__ = _bound("/"), _bound("//"), _bound("%"), _bound("**")
    __lshift__, __rshift__ = _bound("<<"), _bound(">>")
    __and__, __xor__, __or__ = _bound("&"), _bound("^"), _bound("|")

    @classmethod
    @contextmanager
    def define_operators(cls, operators: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
        """Binds operators to combinators for this block and thread, in place of an outer block's."""
        token = _operators.set(dict(operators))
        try:
            yield
        finally:
            _operators.reset(token)

    @property
    def layers(self) -> list["AnyModel"]:
        return self._children

    @layers.setter
    def layers(self, layers: Iterable["AnyModel"]) -> None:
        self._children[:] = layers

    def set_ref(self, name: str, value: "AnyModel | None") -> None:
        if value is None:
            self._set(REF, name, None)
        else:
            check(locked.tg_layer_set_ref(self.pointer, encode(name), value.pointer))
        self._follow_edit()

    def __call__(self, X: In, is_train: bool) -> tuple[Out, Backprop]:
        result: tuple[Out, Backprop] = self.forward(self, X, is_train=is_train)
        return result

    def initialize(self, X: In | None = None, Y: Out | None = None) -> "Model[In, Out]":
        """Sets unset dimensions from the samples, and draws the parameters."""
        if self.init is not None:
            self.init(self, X=X, Y=Y)
        return self

    def predict(self, X: In) -> Out:
        return self(X, is_train=False)[0]

    def begin_update(self, X: In) -> tuple[Out, Backprop]:
        return self(X, is_train=True)

    def finish_update(self, optimizer: Callable[[Key, Array, Array], tuple[Array, Array]]) -> None:
        nodes = list(self.walk())
        for node in nodes:
            for shim in node.shims:
                shim.finish_update(optimizer)
        owners = [(node, name) for node in nodes for name in node.grad_names]
        updates = [((node.id, name), node.get_param(name), node.get_grad(name)) for node, name in owners]
        if type(optimizer).__call__ is Optimizer.__call__:
            cast(Optimizer, optimizer).update_all(updates)
            return
        for (node, name), update in zip(owners, updates, strict=True):
            param, gradient = optimizer(*update)
            node.set_param(name, param)
            node.set_grad(name, gradient)

    def get_gradients(self) -> dict[Key, tuple[Array, Array]]:
        pairs = ((node, name) for node in self.walk() for name in node.grad_names)
        return {(node.id, name): (node.get_param(name), node.get_grad(name)) for node, name in pairs}

    @contextmanager
    def use_params(self, params: Mapping[Key, Array]) -> Iterator[None]:
        """Other values for parameters, by layer id and name, until the block ends."""
        with ExitStack() as stack:
            for node in self.walk():
                for name in node.param_names:
                    if (node.id, name) in params:
                        stack.callback(node.set_param, name, node.maybe_get_param(name))
                        node.set_param(name, params[node.id, name])
                for shim in node.shims:
                    stack.enter_context(shim.use_params(params))
            yield

    def walk(self, *, order: str = "bfs") -> Iterator["AnyModel"]:
        """Each layer once: breadth-first ("bfs"), or depth-first ("dfs_pre", "dfs_post")."""
        return iter([handles[pointer] for pointer in walk_pointers(self.pointer, order)])

    @contextmanager
    def _editing(self) -> Iterator[list["AnyModel"]]:
        nodes = list(self.walk())
        yield nodes
        for node in nodes:
            node._follow_edit()

    def remove_node(self, node: "AnyModel") -> None:
        """Takes the layer from every parent, and unsets references to what has left the tree."""
        if node is not self:
            with self._editing():
                check(locked.tg_layer_remove(self.pointer, node.pointer, ffi.NULL))

    def replace_node(self, old: "AnyModel", new: "AnyModel") -> bool:
        """Changes every parent and every reference. `new` may contain `old`. Returns whether it was found."""
        with self._editing():
            pointers = self.pointer, old.pointer
            return old is self or result("bool", locked.tg_layer_replace, *pointers, retained(new))

    def copy(self) -> "Model[In, Out]":
        """A deep copy with new ids. What is shared inside the original is shared inside the copy."""
        nodes, root = list(self.walk()), Parts(locked.tg_layer_copy(self.pointer))
        memo: dict[int, Any] = {
            id(node): _new_handle(type(node), node._kind, lib.tg_layer_retain(pointer))
            for node, pointer in zip(nodes, walk_pointers(root.pointer), strict=True)
        }
        shims = {id(shim): shim for node in nodes for shim in node.shims}
        shims = {key: shim.copy() for key, shim in shims.items()}
        for node in nodes:
            twin = memo[id(node)]
            vars(twin).update(vars(node), id=twin.id, shims=[shims[id(shim)] for shim in node.shims])
            twin.attrs = copy.deepcopy(node.attrs, memo) if node.attrs else {}
            if node.layers or node._targets:
                twin._follow_edit()
        return memo[id(self)]

    def to_cpu(self) -> None:
        """Layers are always there."""

    def to_dict(self) -> dict[str, Any]:
        """The tree's state, with one entry in each list for each layer. Functions are not part of it."""
        places = {node: index for index, node in enumerate(self.walk())}
        state: dict[str, Any] = {"nodes": [], "attrs": [{} for _ in places], "params": [], "shims": []}
        for node, index in places.items():
            refs = {name: target and places.get(target, -1) for name, target in node._targets.items()}
            if outside := [name for name, place in refs.items() if place == -1]:
                raise ValueError(f"layer '{node.name}' has references out of the tree; unset {outside}")
            for name, value in node.attrs.items():
                with suppress(TypeError):
                    state["attrs"][index][name] = storage.serialize_attr(value, value, name, node)
            dims, params = dict(node._table(DIM)), dict(node._table(PARAM))
            state["nodes"].append({"index": index, "name": node.name, "dims": dims, "refs": refs})
            state["params"].append(params)
            state["shims"].append([shim.to_bytes() for shim in node.shims])
        return state

    @staticmethod
    def _mismatch(nodes: Sequence["AnyModel"], msg: Mapping[str, Any], strict: bool) -> str | None:
        if len(msg.get("nodes", ())) != len(nodes):
            return f"they hold {len(msg.get('nodes', ()))} layers, and the tree has {len(nodes)}"
        for node, about, params, shims in zip(nodes, msg["nodes"], msg["params"], msg["shims"], strict=True):
            if len(shims) != len(node.shims):
                return f"they hold {len(shims)} shims for layer '{node.name}', which has {len(node.shims)}"
            own = node._table(DIM)
            for name, size in about["dims"].items() if about["dims"] != own else ():
                if name not in own or (own[name] is not None and size not in (None, own[name])):
                    return f"they give layer '{node.name}' a dimension {name} of {size}"
            for name, value in params.items() if strict else ():
                shapes = {array.shape for array in (node.maybe_get_param(name), value) if array is not None}
                if node.has_param(name) is False or len(shapes) > 1:
                    return f"their parameter '{name}' does not suit layer '{node.name}'"
            if strict and about["name"] != node.name:
                return f"they hold '{about['name']}' in place of layer '{node.name}'"
        return None

    def from_dict(self, msg: Mapping[str, Any]) -> "Model[In, Out]":
        """Fills a tree that was built the same way."""
        return self._load(msg, copies_params=True)

    def _load(self, msg: Mapping[str, Any], copies_params: bool) -> "Model[In, Out]":
        nodes = list(self.walk())
        if reason := self._mismatch(nodes, msg, strict=False):
            raise ValueError(f"cannot load these layers: {reason}; build the tree as it was built when saved")
        columns = (msg[key] for key in ("nodes", "params", "attrs", "shims"))
        for node, about, params, attrs, shims in zip(nodes, *columns, strict=True):
            node.name = about["name"]
            for name, size in about["dims"].items() if about["dims"] != node._table(DIM) else ():
                if size is not None:
                    node._set(DIM, name, size)
            for name, value in params.items():
                node._set(PARAM, name, copy.copy(value) if copies_params else value)
            for name, place in about["refs"].items():
                node._set(REF, name, None if place is None else nodes[place])
                node._targets = node._table(REF)
            for name, data in attrs.items():
                node.attrs[name] = storage.deserialize_attr(node.attrs.get(name), data, name, node)
            for shim, data in zip(node.shims, shims, strict=True) if shims else ():
                shim.from_bytes(data)
        return self

    def to_bytes(self) -> bytes:
        return storage.to_bytes(self.to_dict())

    def from_bytes(self, bytes_data: bytes) -> "Model[In, Out]":
        return self._load(storage.from_bytes(bytes_data), copies_params=False)

    def to_disk(self, path: Any) -> None:
        storage.write_file(path, self.to_bytes())

    def from_disk(self, path: Any) -> "Model[In, Out]":
        return self.from_bytes(storage.read_file(path))

    def can_from_dict(self, msg: Mapping[str, Any], *, strict: bool = True) -> bool:
        """With `strict`, names and parameters' shapes must agree too."""
        return self._mismatch(list(self.walk()), msg, strict) is None

    def can_from_bytes(self, bytes_data: bytes, *, strict: bool = True) -> bool:
        with suppress(ValueError, NotImplementedError):
            return self.can_from_dict(storage.from_bytes(bytes_data), strict=strict)
        return False

    def can_from_disk(self, path: Any, *, strict: bool = True) -> bool:
        with suppress(OSError):
            return self.can_from_bytes(storage.read_file(path), strict=strict)
        return False


AnyModel = Model[Any, Any]


def _new_handle(cls: type[AnyModel], kind: Kind | None, pointer: Any = None) -> AnyModel:
    return cls.__new__(cls)._bind(kind, pointer)


def wrap_model_recursive(model: AnyModel, wrapper: Callable[[AnyModel], AnyModel]) -> AnyModel:
    """Replaces each layer by its wrapper, once however often it appears, and returns the root's."""

    def wrap(_context: Any, pointer: Any) -> Any:
        locked.tg_layer_release(pointer)
        return retained(wrappers[pointer])

    with model._editing() as nodes:
        wrappers = {node.pointer: wrapper(node) for node in nodes}
        Parts(locked.tg_layer_wrap_all(retained(model), ffi.callback("tg_layer_wrapper", wrap), ffi.NULL))
    return wrappers[model.pointer]


def change_attr_values(model: AnyModel, mapping: Mapping[str, Mapping[str, Any]]) -> AnyModel:
    """Sets attributes, by layer name, on the layers that have them."""
    for node in model.walk():
        node.attrs |= {key: value for key, value in mapping.get(node.name, {}).items() if key in node.attrs}
    return model


def set_dropout_rate(model: AnyModel, drop: float, attrs: Sequence[str] = ("dropout_rate",)) -> AnyModel:
    return change_attr_values(model, {node.name: dict.fromkeys(attrs, drop) for node in model.walk()})
