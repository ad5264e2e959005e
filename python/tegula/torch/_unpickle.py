"""Reading a pickle without running it.

`parse` only notes down what the pickle asks for. A `Builder` then makes what is on the allow-list, in two
passes. The first makes values, modules and optimisers, whose `__setstate__` runs, and puts a `_Held` in the
place of every function, class and other object. The second puts those in, and runs none of their code."""

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import pickle
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tegula.errors import InvalidError

# These make a value from their arguments, and are all that a pickle may call.
_CONSTRUCTORS = re.compile(
    r"""builtins:(bool|int|float|complex|str|tuple|list|dict|set|frozenset|range|slice)
    |collections:(OrderedDict|defaultdict|deque|Counter)
    |datetime:(date|datetime|timedelta|timezone) | decimal:Decimal | fractions:Fraction | logging:getLogger
    |operator:itemgetter | pathlib(\._local)?:(Pure)?PosixPath | random:Random | re:_compile
    |numpy\._?core\.(multiarray:(_reconstruct|scalar)|numeric:_frombuffer)
    |numpy\.random\.(_pickle:__\w+_ctor|_\w+:(MT19937|PCG64|Philox|SFC64)|bit_generator:\w*SeedSequence)
    |torch:(Size|device) | torch\._C:Generator | torch\.serialization:_get_layout
    |torch\._tensor:_rebuild_from_type_v2 | torch\.nn\.parameter:Uninitialized(Parameter|Buffer)
    |torch\._utils:_rebuild_(tensor_v[23]|parameter(_with_state)?|sparse_tensor|meta_tensor_no_storage)""",
    re.VERBOSE,
)
# These may restore themselves. The last two come with a module's hooks.
_STATEFUL = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.nn.modules.module._WrappedHook,
    torch.utils.hooks.RemovableHandle,
)
# In a module's state, the names of the empty OrderedDicts that are left out of it.
EMPTY_TABLES = "empty tables"
_ATOMS = frozenset((str, bool, int, types.NoneType, float))
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, collections.Counter, dict)
_METHODS = (
    types.FunctionType,
    types.MethodDescriptorType,
    types.BuiltinFunctionType,
    classmethod,
    staticmethod,
)
_REMEDY = (
    "keep it out of the model, leave it out in the module's __getstate__, or vouch for it with "
    "torch.serialization.add_safe_globals"
)


class Call:
    """An object that a pickle describes. Each class or function that it names is a subclass of this."""

    module = name = ""  # none for a tensor's storage
    is_called = False  # as a constructor or function, and not through `__new__`
    args: Any = ()
    state: Any = None
    items: Any = ()
    pairs: Any = ()

    def __new__(cls, *args: Any, **_keywords: Any) -> "Call":
        call = super().__new__(cls)
        call.args, call.items, call.pairs = args, [], []
        return call

    def __init__(self, *_args: Any) -> None:
        self.is_called = True

    def __call__(self, *args: Any) -> Any:
        return _named("operator", "call")(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


def _named(module: str, name: str) -> type:
    return type("Call", (Call,), {"module": module, "name": name})


class _Parser(pickle.Unpickler):
    find_class = staticmethod(_named)

    def persistent_load(self, saved: Any) -> Call:
        return Call(*saved[1:3])  # the type and the key, as torch.save has them


def parse(data: bytes) -> Any:
    """Python's own containers, numbers and strings, and a `Call` for all else. It imports nothing."""
    return _Parser(io.BytesIO(data)).load()


def _find(named: Any) -> Any:
    if named.module.endswith(".__main__"):
        raise InvalidError("importing that would run a program")
    found: Any = importlib.import_module(named.module)
    for part in named.name.split("."):
        if not isinstance(found, type | types.ModuleType):
            raise InvalidError("only the members of modules and classes can be named")
        if (found := getattr(found, part, None)) is None:
            raise ImportError(f"there is no '{part}'")
    return found


def _is_subclass(found: Any, bases: Any) -> bool:
    return issubclass(type(found), type) and issubclass(found, bases)


def _member(owner: Any, name: str) -> Any:
    """The `getattr` of a pickled method, which reaches no property."""
    if _is_subclass(owner, enum.Enum) and name in owner.__members__:
        return owner[name]
    is_class = issubclass(type(owner), type)
    found = inspect.getattr_static(owner if is_class else type(owner), name)
    if type(found) not in _METHODS:
        raise InvalidError(f"'{name}' is not a method")
    bind = getattr(found, "__get__", lambda *_owner: found)
    return bind(None, owner) if is_class else bind(owner, type(owner))


def _is_vouched_for(found: Any) -> bool:
    return any(found is safe for safe in torch.serialization.get_safe_globals())


def _check_key(key: Any, path: str) -> Any:
    """Hashing must run no code that could call what the key holds."""
    if issubclass(type(key), tuple):
        for part in tuple.__iter__(key):
            _check_key(part, path)
    is_value = issubclass(type(key), enum.Enum | Tensor) or type(key).__module__.startswith("pathlib")
    if isinstance(type(key).__hash__, types.FunctionType) and not (is_value or _is_vouched_for(type(key))):
        raise Refusal(path, f"has a {type(key).__name__} as a key, which load does not hash; {_REMEDY}")
    return key


class _Held:
    """Has the attributes of what it stands for. One that a `__setstate__` hides away works afterwards."""

    __slots__ = ("__dict__", "_call", "_made", "_path")

    def __init__(self, call: Any, path: str) -> None:
        self._call, self._path = call, path
        self._made: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._made is None:
            raise InvalidError(f"restoring it would call {self._call.module}.{self._call.name}")
        return self._made(*args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial(self._made).__reduce__()


class Refusal(InvalidError):
    """Of something in the pickle that is not built."""

    def __init__(self, path: str, text: str) -> None:
        attribute = re.sub(r"^\.|\._(modules|parameters|buffers)\b", "", path)
        super().__init__(f"'{attribute}' {text}")


class Builder:
    def __init__(self, storage: Callable[[Any], Tensor]) -> None:
        """`storage` gives a tensor with the storage of a key."""
        self._storage = functools.cache(storage)
        self._done: dict[int, tuple[Any, Any]] = {}  # in this pass, by the id of the first
        self._found: dict[tuple[str, str], tuple[Any, bool]] = {}  # and whether it may be called
        self._held: list[_Held] = []
        self._restored: list[tuple[Any, str]] = []
        self._is_first_pass = True

    @contextlib.contextmanager
    def building(self, parsed: dict[str, Any]) -> Iterator[None]:
        """Replaces the values in place. The block lies between the passes, so what it does with the modules
        can reach no function that the pickle names."""
        self._replace(parsed, "")
        yield
        if not self._held:
            return
        self._done, self._is_first_pass = {}, False
        for made, path in self._restored:
            self._replace(getattr(made, "__dict__", None), path)
        for held, made in [(held, self._replace(held, held._path)) for held in self._held]:
            held._made = made
        self._replace(parsed, "")

    def _replace(self, x: Any, path: str) -> Any:
        """Makes what `x` stands for, or all that it contains. Lists and mappings change in place."""
        if type(x) in _ATOMS:
            return x
        x = x._call if type(x) is _Held and not self._is_first_pass else x
        if id(x) in self._done:
            return self._done[id(x)][1]
        kind = type(x)
        if issubclass(kind, Call) or _is_subclass(x, Call):
            return self._visit(x, path)
        if kind in (tuple, set, frozenset):
            parts = [self._replace(part, path) for part in x]
            return self._keep(x, kind(parts if kind is tuple else (_check_key(part, path) for part in parts)))
        if kind in (list, collections.deque):
            for index, item in enumerate(list(self._keep(x, x))):
                if type(item) not in _ATOMS:
                    x[index] = self._replace(item, f"{path}[{index}]")
        elif kind in _MAPPINGS and (x or kind is collections.defaultdict):
            pairs = self._pairs(list(self._keep(x, x).items()), path)
            x.clear()
            if kind is dict:
                x.update(pairs)
            else:
                for key, value in pairs:
                    x[key] = value
            if kind is collections.defaultdict:
                x.default_factory = self._replace(x.default_factory, path)
        return x

    def _keep(self, x: Any, made: Any) -> Any:
        self._done[id(x)] = x, made
        return made

    def _pairs(self, pairs: Any, path: str) -> list[tuple[Any, Any]]:
        return [
            (key, x if type(x) in _ATOMS else self._replace(x, f"{path}.{key}"))
            if type(key) is str
            else (_check_key(self._replace(key, path), path), self._replace(x, path))
            for key, x in pairs
        ]

    def _visit(self, call: Any, path: str) -> Any:
        try:
            return self._keep(call, self._make(call, path) if call.name else self._make_storage(*call.args))
        except Refusal:
            raise
        except Exception as error:
            remedy = "it must be importable" if isinstance(error, ImportError) else _REMEDY
            raise Refusal(path, f"needs {call.module}.{call.name}: {error}; {remedy}") from error

    def _make_storage(self, kind: Any, key: Any) -> Any:
        dtype = torch.storage._storage_type_to_dtype_map().get(kind.name, torch.uint8)
        return torch.TypedStorage(
            wrap_storage=self._storage(key).untyped_storage(), dtype=dtype, _internal=True
        )

    def _make(self, call: Any, path: str) -> Any:
        if (call.module, call.name) not in self._found:
            found = _find(call)
            is_constructor = bool(_CONSTRUCTORS.fullmatch(f"{call.module}:{call.name}"))
            self._found[call.module, call.name] = found, is_constructor or _is_vouched_for(found)
        found, is_allowed = self._found[call.module, call.name]
        if isinstance(call, type):
            is_type = type(found) is torch.dtype or found is np.ndarray or _is_subclass(found, Tensor)
            return self._hold(call, path) if self._is_first_pass and not (is_allowed or is_type) else found
        if found is torch.TypedStorage:
            return self._make_storage(*call.args)
        if found is torch.nn.Parameter:
            key, requires_grad = call.args
            return torch.nn.Parameter(self._storage(key).detach(), bool(requires_grad))
        if found is np.dtype:  # whose own state could make any bytes count as objects
            dtype = np.dtype(str(call.args[0])).newbyteorder(call.state[1])
            if dtype.__reduce__()[2] != call.state:
                raise InvalidError("only NumPy's plain types are built")
            return np.dtype(dtype.str)
        if _is_subclass(found, enum.Enum):
            (value,) = self._replace(call.args, path)
            return found(value)
        if is_allowed and call.is_called:
            return self._restore(found(*self._replace(call.args, path)), call, path)
        if is_allowed or (_is_subclass(found, _STATEFUL) and not call.is_called):
            made = (
                found.__new__(found, *self._replace(call.args, path)) if is_allowed else object.__new__(found)
            )
            return self._restore(made, call, path)
        return self._hold(call, path) if self._is_first_pass else self._make_held(found, call, path)

    def _hold(self, call: Any, path: str) -> _Held:
        held = self._keep(call, _Held(call, path))
        self._held.append(held)
        if not isinstance(call, type):
            call.args, call.state = self._replace((call.args, call.state), path)
            call.items, call.pairs = self._replace(call.items, path), self._pairs(call.pairs, path)
            vars(held).update(call.state if type(call.state) is dict else {})
        return held

    def _restore(self, made: Any, call: Call, path: str) -> Any:
        """As `pickle` does. A constructor's result may be shared, as a logger is, and gets no attributes."""
        self._restored.append((self._keep(call, made), path))
        self._fill(made, call, path)
        if call.state is not None and hasattr(type(made), "__setstate__"):
            empty = call.state.pop(EMPTY_TABLES, ()) if type(call.state) is dict else ()
            state = self._replace(call.state, path)
            for name in empty:
                state[str.__str__(name)] = collections.OrderedDict()
            type(made).__setstate__(made, state)
        elif type(made) in _MAPPINGS or not call.is_called:
            self._set_attributes(made, call.state, path)
        return made

    def _make_held(self, found: Any, call: Call, path: str) -> Any:
        """A method, a partial, or an object that is no more than its attributes and items."""
        if found is getattr:
            return _member(*self._replace(call.args, path))
        if found is functools.partial:
            function, args, keywords, attributes = call.state
            args, keywords = self._replace(([*args], dict(dict.items(keywords))), path)
            made = functools.partial(self._replace(function, path), *args, **keywords)
            return self._set_attributes(made, attributes, path)
        if not _is_subclass(found, object):
            raise InvalidError("load calls no such function")
        bases = (collections.OrderedDict, dict, list, tuple, types.SimpleNamespace, object)
        base: Any = next(base for base in bases if issubclass(found, base))
        state = call.state
        if dataclasses.is_dataclass(found) and type(state) is list:  # frozen, with slots
            state = {field.name: x for field, x in zip(dataclasses.fields(found), state, strict=True)}
        elif hasattr(found, "__setstate__") or (call.is_called and (call.args or base is object)):
            raise InvalidError("it is restored by code of its own, which load does not run")
        if hasattr(found, "__del__") or (base is tuple and not hasattr(found, "_fields")):
            raise InvalidError("it is more than its attributes")
        made = base.__new__(found, self._replace(call.args, path)) if base is tuple else base.__new__(found)
        self._fill(self._keep(call, made), call, path)
        return self._set_attributes(made, state, path)

    def _fill(self, made: Any, call: Call, path: str) -> None:
        """Through the base class, since the object's own methods must not run."""
        if not call.items and not call.pairs:
            return
        kind = type(made)
        for item in self._replace(call.items, path):
            (list if issubclass(kind, list) else collections.deque).append(made, item)  # type: ignore[attr-defined]
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        for key, value in self._pairs(call.pairs, path):
            base.__setitem__(made, key, value)

    def _set_attributes(self, made: Any, state: Any, path: str) -> Any:
        for part in state if type(state) is tuple else [state]:  # a second part has the slots
            for name, value in self._pairs(dict.items(part or {}), path):
                slot = inspect.getattr_static(type(made), name, None)
                if type(slot) is types.MemberDescriptorType:
                    slot.__set__(made, value)
                else:
                    object.__getattribute__(made, "__dict__")[name] = value
        return made
