"""What `forward` reads besides its arguments and the model's tensors: attributes, globals and closures.

A capture has these compiled in, so it holds only while they stay as they are. Attributes are noted as they
are read. Globals and closures cannot be, so those that a function names are noted when it is reached."""

import collections
import contextlib
import dis
import functools
import gc
import inspect
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tegula.torch import _nests
from tegula.torch._arguments import Call
from tegula.torch._clocks import is_clock, leads_to_clock
from tegula.torch._host import refresh
from tegula.torch._lines import is_installed, is_machinery, is_users, names_in
from tegula.torch._nests import ABSENT, fields_of, items_of, set_field, set_items, spelt
from tegula.torch._structure import hooks_of
from tegula.torch._tensors import dense_parts, is_sparse, named_tensors
from tegula.torch._watch import Shadow, Watch, is_same
from tegula.torch.markers import is_capture_paused

# The executor follows these itself. A recurrent layer's lists only repeat its parameters.
_MODULE_NAMES = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs", "_flat_weights_names"}
_MODULE_NAMES |= {"__class__", "_call_impl", "_compiled_call_impl", "named_modules"}  # PyTorch reads these
_MODULE_NAMES -= {"training"}
_TABLES = ("_modules", "_parameters", "_buffers")
_READS_ALL = ("__dict__", "__reduce_ex__", "__getstate__")
_CALLED = ("forward", "backward", "setup_context", "__init__", "__call__")  # by what uses a class
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_CACHED = type(functools.cache(len))


@dataclass
class Place:
    """Something that can change. `get` gives a value that stays as it is, and `put` takes one."""

    name: str
    line: str
    get: Callable[[], Any]
    put: Callable[[Any], object]
    container: Any = None  # if the place is all that this holds
    is_read: bool = True
    is_count: bool = False  # of a tensor's writes or a cache's uses, and no value of the user's

    def __post_init__(self) -> None:
        self.before = self.get()

    def is_changed(self) -> bool:
        return not is_same(self.get(), self.before)


def _contents(container: Any) -> tuple[Any, ...]:
    return tuple(container) if isinstance(container, set) else tuple(items_of(container).items())


def _refill(container: Any, contents: tuple[Any, ...]) -> None:
    if isinstance(container, set):
        container.clear()
        container.update(contents)
    else:
        set_items(container, dict(contents))


def _put_entry(table: dict[str, Any], key: str, value: Any) -> None:
    table.pop(key, None) if value is ABSENT else table.update({key: value})


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _put_cell(cell: Any, value: Any) -> None:
    delattr(cell, "cell_contents") if value is ABSENT else setattr(cell, "cell_contents", value)


def _line_of(frame: types.FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _forget_fakes(cached: Any) -> None:
    """A function's cache must not keep a capture's tensors, which have no elements."""
    held = pytree.tree_leaves(gc.get_referents(cached))
    if any(isinstance(x, torch._subclasses.FakeTensor) for x in held):
        cached.cache_clear()


def _version(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else tensor._version


def _tensor_check(tensor: Tensor) -> Callable[[], bool]:
    def describe() -> tuple[Any, ...]:
        refresh([tensor])
        with torch._C.DisableTorchFunction():
            return tensor.shape, *((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in dense_parts(tensor))

    description, shadows = describe(), list(map(Shadow, dense_parts(tensor)))
    return lambda: describe() == description and all(map(Shadow.holds, shadows))


@functools.lru_cache(4096)
def _uses_in(code: types.CodeType) -> dict[tuple[str, str], int]:
    """The first line of each of its imports and uses of a global or a closure's variable."""
    uses: dict[tuple[str, str], int] = {}
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname.endswith(("_GLOBAL", "_DEREF", "IMPORT_NAME")):
            uses.setdefault((instruction.opname, instruction.argval), line)
    for inner in filter(inspect.iscode, code.co_consts):
        uses = _uses_in(inner) | uses
    return uses


class Reads:
    """Of one run of `forward`."""

    def __init__(self, model: nn.Module, function: Callable[..., Any] | None = None) -> None:
        self._model, self._hooks, self._function = model, hooks_of(model), function
        self._own = {id(tensor): name for name, tensor in named_tensors(model).items()}
        self.places: list[Place] = []
        self.names: set[tuple[type, str]] = set()  # the class and name of each attribute that was read
        self.aliased: set[str] = set()  # the model's tensors that something besides their modules holds
        self.iterators: list[str] = []  # which reading uses up, with their lines
        self.clock_line = ""  # the first that names one
        self._objects: dict[int, tuple[Any, str, dict[str, Any]]] = {}  # with their names and first fields
        self._explored: dict[Any, Any] = {}  # keeps them alive, so that their ids stay theirs
        self._clockless: set[Any] = set()
        self._entries: list[tuple[dict[str, Any], str]] = []
        self._collections: list[Collection[Any]] = []
        self._checked: list[Place] = []
        self._tensors: list[Tensor] = []
        self._modules: set[int] = set()
        self._patches = contextlib.ExitStack()
        self._line = ""
        self._thread: int | None = None  # whose reads count

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> "Reads":
        """For a branch or a loop's body, which reaches modules only through its closure and globals."""
        return cls(nn.Module(), function)

    @contextlib.contextmanager
    def noting(self, call: Call | None = None) -> Iterator[None]:
        """The reads of the model's code in a `call`, or those of the function."""
        with self._patches:
            self._show_reads(nn.Module)
            self._show_reads(nn.Parameter)
            for path, module in self._model.named_modules():
                self._modules.add(id(vars(module)))
                self._objects[id(vars(module))] = module, f"self.{path}".rstrip("."), fields_of(module)
                for name in (name for name, x in module._buffers.items() if is_sparse(x)):
                    self._entries.append((module._buffers, name))
                    self._explore(module._buffers[name], f"self.{path}".rstrip(".") + f".{name}")
            self._explore(self._hooks, "a hook")
            self._explore(self._function, "the function")
            for container in call.containers.values() if call else ():
                self._show_reads(type(container))
            for path, atom in call.atoms.items() if call else ():
                self._explore(atom, spelt(path))
            self._thread = threading.get_ident()
            try:
                yield
            finally:
                self._thread = None

    def changed(self) -> list[Place]:
        """The places that were read, and then changed."""
        return [place for place in self.places if place.is_read and place.is_changed()]

    def values(self) -> Iterator[tuple[str, Any, Any]]:
        """Each Python value within reach, read or not: its name, what it was and what it is."""
        yield from ((place.name, place.before, place.get()) for place in self.places if not place.is_count)
        for value, path, before in self._objects.values():
            now = fields_of(value)
            for name in (before.keys() | now.keys()) - _MODULE_NAMES:
                yield f"{path}.{name}", before.get(name, ABSENT), now.get(name, ABSENT)

    def has_read(self, tensor: Tensor) -> bool:
        return (id(tensor), None) in self._explored

    def restore(self) -> None:
        """Undoes what `forward` did. Other threads may use the objects too, so a field that was only written
        is left, unless it has a tensor."""
        for place in reversed(self.places):
            if place.is_changed():
                place.put(place.before)
        for value, _name, before in self._objects.values():
            now = fields_of(value)
            for name in before | now:
                new, old = now.get(name, ABSENT), before.get(name, ABSENT)
                if new is not old and (isinstance(value, nn.Module) or type(new) not in _nests.SIMPLE):
                    set_field(value, name, old)

    def watch(self, more: Iterable[Callable[[], bool]]) -> Watch:
        """Over all that was read, as it is now, and `more` checks."""

        def check(place: Place) -> Callable[[], bool]:
            get, value = place.get, place.get()
            return lambda: is_same(get(), value)

        modules = list(self._model.modules())
        classes = list(map(type, modules))
        checks = [*map(check, self._checked), *map(_tensor_check, self._tensors), *more]
        return Watch(self._entries, self._collections, [*checks, lambda: list(map(type, modules)) == classes])

    def _is_new(self, value: Any, detail: Any = None) -> bool:
        is_new = (id(value), detail) not in self._explored
        self._explored[id(value), detail] = value
        return is_new

    def _show_reads(self, kind: Any) -> None:
        if not _nests.shows_reads(kind) or not self._is_new(kind, "__getattribute__"):
            return
        plain, own = kind.__getattribute__, vars(kind).get("__getattribute__")

        def look_up(value: Any, name: str) -> Any:
            if self._thread == threading.get_ident() and not is_capture_paused():
                self._thread = None
                frame: Any = sys._getframe(1)
                while frame.f_code is look_up.__code__:  # that of a branch's own `Reads`
                    frame = frame.f_back
                try:
                    self._note(value, name, frame)
                finally:
                    self._thread = threading.get_ident()
            return plain(value, name)

        kind.__getattribute__ = look_up
        self._patches.callback(setattr if own else delattr, kind, "__getattribute__", *filter(None, [own]))

    def _note(self, value: Any, name: str, frame: types.FrameType) -> None:
        kind = type(value)
        if id(value) in self._own:
            if not hasattr(Tensor, name) and is_users(frame) and self._is_new(value, name):
                self._line, path = _line_of(frame), f"self.{self._own[id(value)]}.{name}"
                self._add_entry(vars(value), name, path)
                self._explore(vars(value).get(name, ABSENT), path)
            return
        is_module = issubclass(kind, nn.Module)
        self.names.add((kind, "__dict__" if name in _READS_ALL else name))
        # The tracer may show a module through a proxy, which has the same dictionary.
        key = id(object.__getattribute__(value, "__dict__")) if is_module else id(value)
        if key not in self._objects or (key in self._modules and name in _MODULE_NAMES):
            return
        value, path, before = self._objects[key]
        if not self._is_new(value, name):
            return
        self._line = _line_of(frame)
        if name == "training" and key in self._modules:  # between calls, the executor has its own modes
            get, put = functools.partial(vars(value).get, name), functools.partial(setattr, value, name)
            if get() is before[name]:
                self._add(f"{path}.{name}", get, put)
        elif name in _READS_ALL:
            for field in () if is_module else before:
                self._note_field(value, field, path, before)
        elif not (is_module and any(name in before[table] for table in _TABLES)):
            self._note_field(value, name, path, before)

    def _note_field(self, value: Any, name: str, path: str, before: dict[str, Any]) -> None:
        kind, now = type(value), fields_of(value).get(name, ABSENT)
        if now is not before.get(name, ABSENT):  # forward wrote it first
            return
        if name in _nests.slots_of(kind):
            get = lambda: fields_of(value).get(name, ABSENT)  # noqa: E731
            self._checked.append(self._add(f"{path}.{name}", get, functools.partial(set_field, value, name)))
        elif kind.__dictoffset__:
            self._add_entry(object.__getattribute__(value, "__dict__"), name, f"{path}.{name}")
        self._explore(now, f"{path}.{name}")
        if now is ABSENT:
            self._explore_class(kind, [name])

    def _add(self, name: str, get: Callable[[], Any], put: Callable[[Any], object], **more: Any) -> Place:
        self.places.append(Place(name, self._line, get, put, **more))
        return self.places[-1]

    def _add_entry(
        self, table: dict[str, Any], key: str, name: str, put: Any = None, is_read: bool = True
    ) -> None:
        if self._is_new(table, (key, is_read)):
            put = put or functools.partial(_put_entry, table, key)
            self._add(name, functools.partial(table.get, key, ABSENT), put, is_read=is_read)
            self._entries += [(table, key)] * is_read

    def _explore(self, value: Any, name: str, names: Collection[str] = ()) -> None:
        """`names` are those that may be looked up in it, if it is a class or a Python module."""
        kind = type(value)
        if issubclass(kind, _nests.SIMPLE) or value is ABSENT:
            return
        if is_clock(value, names or None):
            self.clock_line = self.clock_line or self._line
        elif issubclass(kind, type):
            self._explore_class(value, [*names, *_CALLED])
        elif issubclass(kind, types.ModuleType):
            is_own = not is_installed(vars(value).get("__file__") or sys.prefix)
            for key in vars(value).keys() & names:
                if is_own or leads_to_clock(vars(value)[key], names, self._clockless):
                    self._add_entry(vars(value), key, f"{name}.{key}")
                    self._explore(vars(value)[key], f"{name}.{key}", set(names) - {key})
        elif id(value) in self._own:
            self.aliased.add(self._own[id(value)])
        elif self._is_new(value):
            self._explore_instance(value, name)

    def _explore_instance(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self._explore_tensor(value, name)
        elif issubclass(kind, np.ndarray):
            put = lambda old: np.copyto(value, np.ndarray(value.shape, value.dtype, old))  # noqa: E731
            self._checked.append(self._add(name, value.tobytes, put))
        elif issubclass(kind, _GENERATORS) and not issubclass(kind, random.SystemRandom):
            self._add(f"the generator {name}", functools.partial(pickle.dumps, value), lambda _state: None)
        elif issubclass(kind, random.SystemRandom) or _nests.is_used_up_by_reading(value):
            self.iterators.append(f"{name} at {self._line}")
        elif kind is types.FunctionType:
            self._explore_function(value)
        elif kind is _CACHED:
            self._add(name, value.cache_info, lambda _old: _forget_fakes(value), is_read=False, is_count=True)
            self._explore(value.__wrapped__, name)
        elif issubclass(kind, tuple | frozenset):
            for index, part in enumerate(value):
                self._explore(part, f"{name}[{index}]")
        elif issubclass(kind, types.MethodType | functools.partial | property | staticmethod | classmethod):
            for part in "__self__", "__func__", "func", "args", "keywords", "fget":
                self._explore(getattr(value, part, None), name)
        elif kind is types.BuiltinMethodType:
            self._explore(value.__self__, name)
        elif issubclass(kind, list | dict | set | collections.deque):
            self._explore_items(value, name, "{}[{!r}]")
        if _nests.is_container(kind) and (kind.__dictoffset__ or _nests.slots_of(kind)):
            self._explore_fields(value, name)

    def _explore_tensor(self, tensor: Tensor, name: str) -> None:
        """The capture really does change one that is no buffer."""
        refresh([tensor])
        with torch._C.DisableTorchFunction():
            is_real = not isinstance(tensor, torch._subclasses.FakeTensor) and tensor.layout == torch.strided
        shadow = Shadow(tensor) if is_real else None
        self._tensors += [tensor] * (is_real or is_sparse(tensor))
        put = lambda _old: shadow.put_back() if shadow else None  # noqa: E731
        self._add(name, functools.partial(_version, tensor), put, is_count=True)

    def _explore_items(self, value: Any, name: str, form: str) -> None:
        self._add(
            name, functools.partial(_contents, value), functools.partial(_refill, value), container=value
        )
        self._collections += (dict.keys(value), dict.values(value)) if isinstance(value, dict) else (value,)
        for key, part in items_of(value).items():
            if type(part) not in _nests.SIMPLE:
                self._explore(part, form.format(name, key))

    def _explore_fields(self, value: Any, name: str) -> None:
        kind = type(value)
        if not _nests.shows_reads(kind):
            if kind is types.SimpleNamespace:
                self._explore_items(vars(value), name, "{}.{}")
        elif not issubclass(kind, nn.Module):
            self._objects[id(value)] = value, name, fields_of(value)
            self._show_reads(kind)
            self._explore_class(kind, ["__call__"])
        elif id(vars(value)) not in self._objects:  # one outside the model, whose tensors are constants
            self._objects[id(vars(value))] = value, name, fields_of(value)
            for table in _TABLES:
                self._explore_items(vars(value)[table], name, "{}.{}")

    def _explore_class(self, kind: type, names: Iterable[str]) -> None:
        for name in names:
            owner = next((base for base in kind.__mro__ if name in vars(base)), None)
            if owner is None or not self._is_new(kind, name) or not _nests.shows_reads(owner):
                continue
            value = vars(owner)[name]
            if is_machinery(owner.__module__):
                continue
            for holder in {kind, owner}:  # a subclass may be given one too
                put = functools.partial(_put_class_attribute, holder, name)
                self._add_entry(gc.get_referents(vars(holder))[0], name, f"{kind.__name__}.{name}", put)
            self._explore(value, f"{kind.__name__}.{name}")
            if inspect.isfunction(value) and not is_installed(value.__code__.co_filename):
                used = names_in(value.__code__)
                self._explore_class(kind, used if used & {"type", "__class__"} else ())

    def _explore_function(self, function: Any) -> None:
        """Of a function in an installed package, only plain values and the ways to clocks are followed."""
        self._explore(vars(function).get("__wrapped__"), function.__name__)
        code, scope = function.__code__, function.__globals__
        if is_machinery(scope.get("__name__") or ""):
            return
        uses, names, is_own = _uses_in(code), names_in(code), not is_installed(code.co_filename)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for (instruction, name), line in uses.items():
            if instruction == "IMPORT_NAME":
                self._line = f"{code.co_filename}:{line}"
                self._explore(sys.modules.get(name, ABSENT), name, names)
                continue
            is_read, is_global = instruction.startswith("LOAD"), instruction.endswith("GLOBAL")
            if (is_read and name not in scope) if is_global else name not in cells:
                continue
            value = scope.get(name, ABSENT) if is_global else _cell_value(cells[name])
            is_plain = type(value) in (*_nests.SIMPLE, _CACHED)
            if not (is_own or is_plain or leads_to_clock(value, names, self._clockless)):
                continue
            self._line = f"{code.co_filename}:{line}"
            if is_global:
                self._add_entry(scope, name, name, is_read=is_read)
            elif self._is_new(cell := cells[name], is_read):
                get, put = functools.partial(_cell_value, cell), functools.partial(_put_cell, cell)
                self._checked += [self._add(name, get, put, is_read=is_read)] * is_read
            self._explore(value, name, names)
        if is_own:
            self._line = f"{code.co_filename}:{code.co_firstlineno}"
            name = f"a default of {function.__name__}"
            put = functools.partial(setattr, function, "__defaults__")
            self._add(name, lambda: function.__defaults__, put)
            self._explore((function.__defaults__, function.__kwdefaults__), name)


def _put_class_attribute(kind: type, name: str, value: Any) -> None:
    delattr(kind, name) if value is ABSENT else setattr(kind, name, value)
