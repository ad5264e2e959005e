"""Values that give another answer whenever they are asked: clocks, and the system's random bytes.

`forward` may time itself, but not compute with the answer. To tell which it does, it is run again with its
clocks put forward. They are built-in and cannot be changed, so whatever holds one gets a stand-in."""

import builtins
import contextlib
import datetime
import functools
import os
import random
import secrets
import sys
import threading
import time
import timeit
import types
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest.mock import patch

from tegula.torch._lines import is_machinery, is_users, names_in

_LATER = datetime.timedelta(days=400, hours=7, minutes=11, seconds=13)  # so that every field differs
_TICKS = {  # in a second
    id(getattr(time, name + unit)): ticks
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
    for unit, ticks in (("", 1), ("_ns", 10**9))
}
_CALENDARS: dict[int, tuple[int, Callable[[float], Any]]] = {  # which argument defaults to now, and its form
    id(time.localtime): (0, float),
    id(time.gmtime): (0, float),
    id(time.ctime): (0, float),
    id(time.asctime): (0, time.localtime),
    id(time.strftime): (1, time.localtime),
}
_DATES = datetime.datetime, datetime.date
_DATE_READERS = "now", "utcnow", "today"
_RANDOM = {id(x) for x in (os.urandom, uuid.uuid1, uuid.uuid4, *map(vars(secrets).get, secrets.__all__))}
_RANDOM_MODULES = {id(module) for module in (os, random, secrets, uuid)}
_MODULES = {id(time), id(datetime), id(timeit), *_RANDOM_MODULES}


def is_clock(value: Any, names: Iterable[str] | None = None) -> bool:
    """A module is one if any of the `names` that may be looked up in it is."""
    if id(value) in _MODULES:
        members = map(vars(value).get, vars(value) if names is None else names)
        return any(type(x) is not types.ModuleType and is_clock(x) for x in members)
    if type(value) is types.BuiltinMethodType and any(value.__self__ is x for x in _DATES):
        return value.__name__ in _DATE_READERS
    return any(id(value) in known for known in (_TICKS, _CALENDARS, _RANDOM, map(id, _DATES)))


def leads_to_clock(value: Any, names: Iterable[str], clockless: set[Any]) -> bool:
    """Whether it is one, or a function or module that names one, perhaps through others. `clockless` keeps
    what earlier searches have ruled out."""
    waiting, seen = [(value, frozenset(names))], set[Any]()
    while waiting:
        value, names = waiting.pop()
        if is_clock(value, names):
            return True
        if type(value) is types.FunctionType:
            key: Any = value
            scope = value.__globals__
        elif type(value) is types.ModuleType:
            key, scope = (value, names), vars(value)
        else:
            continue
        if key in seen or key in clockless or is_machinery(scope.get("__name__") or ""):
            continue
        seen.add(key)
        if key is value:
            names = names_in(value.__code__)
            waiting += [(x, names) for x in (vars(value).get("__wrapped__"), *map(sys.modules.get, names))]
        waiting += [(scope[name], names) for name in names if name in scope]
    clockless |= seen
    return False


class _Ahead:
    """Like a built-in function, it does not become a method in a class."""

    def __init__(self, plain: Callable[..., Any], later: Callable[..., Any]) -> None:
        self._plain, self._later, self._thread = plain, later, threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._later if threading.get_ident() == self._thread else self._plain)(*args, **kwargs)


def _ahead(read: Callable[..., Any], by: Any) -> _Ahead:
    return _Ahead(read, lambda *args, **kwargs: read(*args, **kwargs) + by)


def _calendar_ahead(read: Callable[..., Any]) -> _Ahead:
    position, form = _CALENDARS[id(read)]
    now = form(time.time() + _LATER.total_seconds())
    return _Ahead(read, lambda *args: read(*args, *[now] * (len(args) == position)))


def _advanced(value: Any) -> Any:
    """The value itself, unless it is a clock or has one among parts that cannot be replaced."""
    kind = type(value)
    if kind is tuple:
        parts = tuple(map(_advanced, value))
        return value if all(x is y for x, y in zip(parts, value, strict=True)) else parts
    if kind is staticmethod and is_clock(value.__func__):
        return _advanced(value.__func__)
    if kind is functools.partial and is_clock(value.func):
        return functools.partial(_advanced(value.func), *value.args, **value.keywords)
    if not is_clock(value) or id(value) in _RANDOM or id(value) in _RANDOM_MODULES:
        return value
    if kind is types.ModuleType:
        module = types.ModuleType(value.__name__)
        vars(module).update({name: _advanced(x) for name, x in vars(value).items()})
        return module
    if kind is type:
        readers = {name: _advanced(getattr(value, name)) for name in _DATE_READERS if hasattr(value, name)}
        return type(value.__name__, (value,), readers)
    if id(value) in _CALENDARS:
        return _calendar_ahead(value)
    return _ahead(value, int(_LATER.total_seconds()) * _TICKS[id(value)] if id(value) in _TICKS else _LATER)


@contextlib.contextmanager
def much_later(held: Iterable[tuple[Any, Callable[[Any], object]]]) -> Iterator[None]:
    """For this thread, the clocks that it imports are more than a year ahead, and so are those among the
    `held` values. Each comes with the function that replaces it."""
    plain, thread = builtins.__import__, threading.get_ident()

    def import_advanced(*args: Any, **kwargs: Any) -> Any:
        module, frame = plain(*args, **kwargs), sys._getframe(1)
        is_local = threading.get_ident() == thread and is_users(frame) and frame.f_code.co_name != "<module>"
        return _advanced(module) if is_local else module

    with contextlib.ExitStack() as undo:
        undo.enter_context(patch.object(builtins, "__import__", import_advanced))
        for value, put in held:
            if (later := _advanced(value)) is not value:
                undo.callback(put, value)
                put(later)
        yield
