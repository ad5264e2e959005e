"""The Python objects of a C tree's layers. Each is kept alive by those of the layers that lead to it."""

from collections.abc import Callable
from typing import Any

from tegula._library import callback, check, ffi, lib
from tegula.layers.native import locked, turn
from tegula.layers.parts import handles

_ORDERS = dict(bfs=lib.TG_WALK_BREADTH_FIRST, dfs_pre=lib.TG_WALK_PRE_ORDER, dfs_post=lib.TG_WALK_POST_ORDER)
_append = callback("tg_layer_visitor", lambda found, layer: ffi.from_handle(found).append(layer) or lib.TG_OK)


def retained(layer: Any) -> Any:
    """An argument for a function that takes over a reference."""
    return lib.tg_layer_retain(layer.pointer)


def walk_pointers(root: Any, order: str = "bfs") -> list[Any]:
    if order not in _ORDERS:
        raise ValueError(f"Invalid order '{order}'; it must be one of: {', '.join(_ORDERS)}")
    pointers: list[Any] = []
    check(locked.tg_layer_walk(root, _ORDERS[order], _append, ffi.new_handle(pointers)))
    return pointers


class Children(list[Any]):
    """A list whose edits are made to the C layer."""

    __slots__ = ("_parent",)

    def __init__(self, parent: Any) -> None:
        self._parent = parent

    def refresh(self) -> None:
        with turn:
            places = range(lib.tg_layer_child_count(self._parent))
            super().__init__([handles[lib.tg_layer_child(self._parent, place)] for place in places])

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return list, (list(self),)


def _editing(method: Callable[..., Any]) -> Callable[..., Any]:
    def edit(self: Children, *arguments: Any, **keywords: Any) -> Any:
        edited = list(self)
        result = method(edited, *arguments, **keywords)
        if strangers := [child for child in edited if not hasattr(child, "_kind")]:
            raise TypeError(f"a layer's children must be Models, not {strangers[0]!r}")
        with turn:
            check(lib.tg_layer_set_children(self._parent, list(map(retained, edited)), len(edited)))
            list.__init__(self, edited)
        return self if result is edited else result

    return edit


_EDITS = "append extend insert remove pop clear reverse sort __setitem__ __delitem__ __iadd__ __imul__"
for _name in _EDITS.split():
    setattr(Children, _name, _editing(getattr(list, _name)))
