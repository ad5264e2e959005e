"""A handle on a `tg_layer`, and what that holds. A part is set (True), unset (None) or unknown (False)."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tegula._library import Arena, check, decode, encode, ffi, lib
from tegula.arrays import Array, dense, shape_fields, type_code, view
from tegula.layers.native import as_struct, locked, owning, turn

DIM, PARAM, GRAD, REF = lib.TG_LAYER_DIM, lib.TG_LAYER_PARAM, lib.TG_LAYER_GRAD, lib.TG_LAYER_REF
_WORDS = {DIM: "dimension", PARAM: "parameter", GRAD: "gradient", REF: "reference"}
_PRESENCES = {lib.TG_PRESENCE_UNKNOWN: False, lib.TG_PRESENCE_UNSET: None, lib.TG_PRESENCE_SET: True}
_KEPT = DIM, PARAM
_F32 = np.dtype(np.float32)
_ARRAY = ffi.typeof("tg_array *")

handles: "WeakValueDictionary[Any, Any]" = WeakValueDictionary()  # by pointer


@lru_cache(256)
def _described(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[int, Any]:
    """As the fields of a `tg_array`."""
    return type_code(dtype), ffi.new("tg_shape *", shape_fields(shape))[0]


def _of_part(method: Callable[..., Any], part: int) -> Callable[..., Any]:
    """Three times as quick to call as a partialmethod."""
    return lambda self, name: method(self, part, name)


class Parts:
    """The C layer works in place on the arrays that are set and got here. Only gradients and references are
    ever set by C, so the rest is read from it once."""

    __slots__ = ("__weakref__", "_grads", "_name", "_owner", "_params", "_tables", "_weights", "pointer")

    def __init__(self, pointer: Any, weights: Sequence[str] = ()) -> None:
        """Takes over a reference. `weights` are the parameters that C computes with, which must be f32."""
        check(lib.tg_layer_status(pointer))
        self.pointer, self._owner, self._weights = pointer, owning(pointer), weights
        self._name: str | None = None
        self._tables: dict[int, dict[str, Any]] = {}  # of dimensions and parameters
        # The arrays that C has been lent. A gradient has its address, by which to tell that C still uses it.
        self._params: dict[str, Array] = {}
        self._grads: dict[str, tuple[Array, Any]] = {}

    @property
    def name(self) -> str:
        if self._name is None:
            self._name = decode(locked.tg_layer_name(self.pointer))
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if name is None or name != self._name:
            check(locked.tg_layer_set_name(self.pointer, encode(name)))
            self._name = name

    def _read_names(self, part: int) -> list[str]:
        places = range(locked.tg_layer_part_count(self.pointer, part))
        return [decode(locked.tg_layer_part_name(self.pointer, part, index)) for index in places]

    def _read(self, part: int, name: str) -> Any:
        if part == DIM:
            return size if (size := locked.tg_layer_maybe_dim(self.pointer, encode(name))) >= 0 else None
        if part == REF:
            return handles.get(locked.tg_layer_maybe_ref(self.pointer, encode(name)))
        getter = locked.tg_layer_maybe_param if part == PARAM else locked.tg_layer_maybe_grad
        if not (struct := getter(self.pointer, encode(name))):
            return None
        if part == GRAD and (lent := self._grads.get(name)) and lent[1] == struct.data:
            return lent[0]
        # What C has allocated moves to NumPy, since the user may keep it for longer than the layer does.
        return self._lend(part, name, view(struct[0]).copy())

    def _table(self, part: int) -> dict[str, Any]:
        """By name, with None for what is unset. Only this class may change it."""
        if (table := self._tables.get(part)) is None:
            with turn:
                table = self._tables.get(part) or {x: self._read(part, x) for x in self._read_names(part)}
                if part in _KEPT:
                    self._tables[part] = table
        return table

    def _has(self, part: int, name: str) -> bool | None:
        if part not in _KEPT:
            return _PRESENCES[locked.tg_layer_has(self.pointer, part, encode(name))]
        table = self._tables.get(part) or self._table(part)
        return name in table and (table[name] is not None or None)

    def _maybe(self, part: int, name: str) -> Any:
        if part not in _KEPT:
            return self._read(part, name)
        return (self._tables.get(part) or self._table(part)).get(name)

    def _get(self, part: int, name: str) -> Any:
        if part in self._tables and (value := self._tables[part].get(name)) is not None:
            return value
        if (value := self._maybe(part, name)) is not None:
            return value
        if self._has(part, name) is False:
            raise KeyError(f"layer '{self.name}' has no {_WORDS[part]} '{name}'")
        raise (KeyError if part in (PARAM, GRAD) else ValueError)(
            f"the {_WORDS[part]} '{name}' of layer '{self.name}' is unset; set it, or initialize the model"
        )

    def _set(self, part: int, name: str, value: Any) -> None:
        """Declares the name if need be. A reference may lead out of the tree."""
        table = self._tables.get(part) or (self._table(part) if part in _KEPT else {})
        if name not in table:
            check(locked.tg_layer_declare(self.pointer, part, encode(name)))
            table[name] = None
        elif value is table[name] or (part == DIM and value == table[name]):
            return
        if value is None:
            check(locked.tg_layer_unset(self.pointer, part, encode(name)))
            if part in (PARAM, GRAD):
                (self._params if part == PARAM else self._grads).pop(name, None)
        elif part == DIM:
            check(locked.tg_layer_set_dim(self.pointer, encode(name), value := int(value), False))
        elif part == REF:
            check(locked.tg_layer_set_any_ref(self.pointer, encode(name), value.pointer))
        else:
            value = self._lend(part, name, value)
        table[name] = value

    def hold(self, name: str, weights: Array, gradient: Array) -> tuple[Array, Array]:
        """Sets a parameter of a layer that only Python edits, with its gradient, and gives what C has."""
        self._set(PARAM, name, weights)
        if gradient is not self._grads.get(name, (None,))[0]:
            self._set(GRAD, name, gradient)
        return self._tables[PARAM][name], self._grads[name][0]

    def _lend(self, part: int, name: str, value: Array) -> Array:
        array = value
        if type(array) is not np.ndarray or array.dtype is not _F32 or not array.flags.carray:
            array = dense(value).astype(_F32, copy=False) if name in self._weights else dense(value)
            array = array if array.flags.behaved else array.copy()
        struct = ffi.new(_ARRAY, (ffi.NULL, *_described(array.dtype, array.shape), ffi.from_buffer(array)))
        check(locked.tg_layer_lend(self.pointer, part, encode(name), struct))
        if part == PARAM:
            self._params[name] = array
        else:
            self._grads[name] = array, struct.data
        return array

    def _set_attribute(self, name: str, **fields: Any) -> None:
        attribute = {"name": ffi.new("char[]", encode(name)), **fields}
        check(locked.tg_layer_set_attr(self.pointer, ffi.new("tg_attribute *", attribute)))

    def _set_text(self, name: str, text: str) -> None:
        self._set_attribute(name, kind=lib.TG_ATTRIBUTE_TEXT, text=ffi.new("char[]", text.encode()))

    dim_names = property(lambda self: tuple(self._table(DIM)))
    param_names = property(lambda self: tuple(self._table(PARAM)))
    grad_names = property(lambda self: tuple(filter(self.has_grad, self.param_names)))
    ref_names = property(lambda self: tuple(self._read_names(REF)))
    has_dim, get_dim, maybe_get_dim = (_of_part(verb, DIM) for verb in (_has, _get, _maybe))
    has_param, get_param, maybe_get_param = (_of_part(verb, PARAM) for verb in (_has, _get, _maybe))
    has_grad, get_grad, maybe_get_grad = (_of_part(verb, GRAD) for verb in (_has, _get, _maybe))
    has_ref, get_ref, maybe_get_ref = (_of_part(verb, REF) for verb in (_has, _get, _maybe))

    def set_param(self, name: str, value: Array | None) -> None:
        self._set(PARAM, name, value)

    def set_grad(self, name: str, value: Array | None) -> None:
        is_lent = value is not None and value is self._grads.get(name, (None,))[0]
        if not (is_lent and value is self._read(GRAD, name)):
            self._set(GRAD, name, value)

    def set_dim(self, name: str, value: int | None, *, force: bool = False) -> None:
        """A dimension that is set changes only by force, and not once a parameter is set."""
        if name not in (table := self._table(DIM)):
            raise KeyError(f"layer '{self.name}' has no dimension '{name}'")
        if value == table[name]:
            return
        if value is not None and force:
            check(locked.tg_layer_set_dim(self.pointer, encode(name), int(value), True))
            table[name] = int(value)
        elif value is not None or force:
            self._set(DIM, name, value)
        else:
            raise ValueError(f"the dimension '{name}' of layer '{self.name}' is unset only by force")

    def inc_grad(self, name: str, value: Array) -> None:
        arena = Arena()
        check(locked.tg_layer_add_grad(self.pointer, encode(name), as_struct(arena, value)))
