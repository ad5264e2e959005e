"""A tree's state as bytes: a layer file of the C library, with its version and checksum, whose one layer
holds the f32 arrays end to end, and a JSON text of the rest."""

import base64
import json
import math
import os
from functools import singledispatch
from typing import Any

import numpy as np

from tegula._library import check, decode, ffi, lib
from tegula.arrays import view
from tegula.errors import InvalidError
from tegula.layers.native import take
from tegula.layers.parts import Parts

_TEXT, _FIRST_TEXT, _ELEMENTS = "python tree 2", "python tree 1", "elements"


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"__bytes__": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return {"__array__": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _from_json(fields: dict[str, Any]) -> Any:
    if "__bytes__" in fields:
        return base64.b64decode(fields["__bytes__"])
    if "__array__" in fields:
        return np.frombuffer(fields["__array__"], fields["dtype"]).reshape(fields["shape"]).copy()[()]
    return fields


@singledispatch
def serialize_attr(_: Any, value: Any, name: str, model: Any) -> bytes:
    """Register another function for a type of your own. An attribute that raises TypeError is not stored."""
    return json.dumps(value, default=_to_json).encode()


@singledispatch
def deserialize_attr(_: Any, value: bytes, name: str, model: Any) -> Any:
    """Dispatches on the attribute's present value."""
    return json.loads(value, object_hook=_from_json)


def to_bytes(state: dict[str, Any]) -> bytes:
    holder = Parts(lib.tg_layer_identity())
    params = [dict(own) for own in state["params"]]
    pieces, start = [np.empty(0, np.float32)], 0
    for own in params:
        for name, value in own.items():
            if value is not None and value.dtype == np.float32:
                own[name] = start, *value.shape
                pieces.append(value.reshape(-1))
                start += value.size
    holder.set_param(_ELEMENTS, np.concatenate(pieces))
    holder._set_text(_TEXT, json.dumps(state | {"params": params}, default=_to_json, check_circular=False))
    return take(lib.tg_layer_to_bytes, holder.pointer).tobytes()


def from_bytes(data: bytes) -> dict[str, Any]:
    holder = Parts(lib.tg_layer_identity())
    check(lib.tg_layer_from_bytes(holder.pointer, ffi.from_buffer(data), len(data)))
    texts = (lib.tg_layer_maybe_attr(holder.pointer, name.encode()) for name in (_TEXT, _FIRST_TEXT))
    text = next(filter(None, texts), None)
    if not text or text.kind != lib.TG_ATTRIBUTE_TEXT:
        raise InvalidError("these bytes were not written by Model.to_bytes of this or an earlier version")
    state: dict[str, Any] = json.loads(decode(text.text), object_hook=_from_json)
    joined = lib.tg_layer_maybe_param(holder.pointer, _ELEMENTS.encode())
    elements = view(joined[0], holder) if joined else np.empty(0)
    for own in state["params"]:
        for name, place in own.items():
            if isinstance(place, list):
                start, *shape = place
                own[name] = elements[start : start + math.prod(shape)].reshape(shape)
            elif isinstance(place, str):  # the first version has a parameter for each
                own[name] = holder.get_param(place)
    return state


def _is_local(path: Any) -> bool:
    return isinstance(path, str | bytes) or (isinstance(path, os.PathLike) and not _opens_itself(path))


def _opens_itself(path: Any) -> bool:
    """A path of another library may be remote, and brings its own `open`."""
    opener = getattr(type(path), "open", None)
    return opener is not None and not opener.__module__.startswith("pathlib")


def read_file(path: Any) -> bytes:
    with open(path, "rb") if _is_local(path) else path.open("rb") as file:
        return bytes(file.read())


def write_file(path: Any, data: bytes) -> None:
    if not _is_local(path):
        with path.open("wb") as file:
            file.write(data)
        return
    name = os.path.realpath(os.fsdecode(path))
    temporary = f"{name}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, name)
    finally:
        if os.path.exists(temporary):
            os.unlink(temporary)
