"""Loads libtegula. The declarations are read from its public headers, so `lib` has every function, constant
and struct that they have. A call through `lib` releases the GIL."""

import atexit
import contextlib
import io
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

import cffi
from cffi.recompiler import Recompiler

from tegula import _turns, errors
from tegula._collector import collector_paused

logger = logging.getLogger("tegula")


def _locate() -> tuple[Path, Path]:
    """The library and the folder of headers: a wheel's own, or else those of this checkout."""
    package = Path(__file__).resolve().parent
    for folder in sys.modules["tegula"].__path__:
        if (library := Path(folder, "native", "libtegula.so")).exists():
            return library, library.parent
    root = package.parents[1]
    library = Path(os.environ.get("TEGULA_BUILD", root / "build"), "libtegula.so").absolute()
    if not library.exists():
        raise ImportError(f"{library} is missing; build it, set TEGULA_BUILD, or run 'pip install {root}'")
    return library, root / "include" / "tegula"


def _declarations(header: Path, seen: set[Path]) -> Iterator[str]:
    """A header after those that it includes, with no directives but its integer constants."""
    if header in seen:
        return
    seen.add(header)
    text = re.sub(r"/\*.*?\*/|\\\n", " ", header.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name in re.findall(r'#include "tegula/(.+?)"', text):
        yield from _declarations(header.with_name(name), seen)
    text = re.sub(r"^#(?!define \w+ +-?\d+ *$).*", "", text, flags=re.MULTILINE)
    yield re.sub(r"\bTG_(API|BEGIN_DECLS|END_DECLS)\b", "", text)


def parse_headers() -> Any:
    """As a `cffi.FFI`."""
    headers = _locate()[1]
    seen: set[Path] = set()
    interface = cffi.FFI()
    interface.cdef("\n".join(t for path in sorted(headers.glob("*.h")) for t in _declarations(path, seen)))
    interface.cdef("void free(void *memory); int madvise(void *start, size_t bytes, int advice);")
    return interface


@collector_paused()
def _load() -> tuple[Any, Any]:
    # An FFI that cdef has filled takes milliseconds, and a lock, to parse each new name of a type. One
    # that is made from its generated module does that in C.
    source = io.StringIO()
    module: dict[str, Any] = {}
    generator = Recompiler(parse_headers(), "declarations", target_is_python=True)
    generator.collect_type_table()
    generator.collect_step_tables()
    generator.write_source_to_f(source, None)
    exec(source.getvalue(), module)
    return module["ffi"], module["ffi"].dlopen(str(_locate()[0]))


ffi, lib = _load()

_ERRORS = {
    lib.TG_INVALID: errors.InvalidError,
    lib.TG_UNSUPPORTED: errors.UnsupportedError,
    lib.TG_DOES_NOT_FIT: errors.DoesNotFitError,
    lib.TG_NO_MEMORY: errors.NoMemoryError,
    lib.TG_IO_ERROR: errors.FileError,
    lib.TG_STOPPED: errors.StoppedError,
}

# By thread, what a callback raised. It waits here until the C call has returned.
_raised: dict[int, BaseException] = {}


def _error(status: int) -> errors.Error:
    message = decode(lib.tg_last_error())
    error = _ERRORS.get(status, errors.Error)(message)
    if isinstance(error, errors.DoesNotFitError):  # they may be those of an earlier refusal
        remedies = json.loads(decode(lib.tg_last_remedies()))
        error.remedies = [remedy for remedy in remedies if f"\n  {remedy['flags']}" in message]
    return error


def check(status: int) -> None:
    """Raises what a callback raised during the call, or else the exception for a failing status."""
    if _raised and threading.get_ident() in _raised:
        raise _raised.pop(threading.get_ident())
    if status:
        raise _error(status)


def callback(c_type: str, function: Callable[..., Any]) -> Any:
    """A C function pointer, valid while it is referred to. If `function` raises, C gets TG_FAILED and the
    next `check` on that thread raises the exception again."""

    def keep(_kind: object, error: BaseException, traceback: TracebackType | None) -> None:
        _raised.setdefault(threading.get_ident(), error.with_traceback(traceback))

    failure = None if ffi.typeof(c_type).result.kind == "void" else lib.TG_FAILED
    return ffi.callback(c_type, function, error=failure, onerror=keep)


def encode(text: str | os.PathLike[str] | None) -> Any:
    """An argument for a `const char *` parameter."""
    if type(text) is str and text.isascii():
        return text.encode()
    return ffi.NULL if text is None else os.fsencode(text)


def decode(pointer: Any) -> str:
    return ffi.string(pointer).decode(errors="replace")


def constant(prefix: str, name: str) -> int:
    """An enumerator from its lower-case name: ("TG_LOSS_", "cross-entropy")."""
    try:
        return getattr(lib, prefix + name.upper().replace("-", "_"))
    except AttributeError:
        names = [n[len(prefix) :].lower().replace("_", "-") for n in dir(lib) if n.startswith(prefix)]
        raise errors.InvalidError(f"'{name}' is not one of {', '.join(names)}") from None


def result(c_type: str, function: Any, *arguments: Any) -> Any:
    """Calls a function whose last parameter is its result, of this type, and checks its status."""
    out = ffi.new(c_type + " *")
    check(function(*arguments, out))
    return out[0]


class Arena:
    """Makes C structs, arrays and strings, which last as long as it does."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def keep(self, value: Any) -> Any:
        self._kept.append(value)
        return value

    def text(self, text: str | os.PathLike[str] | None) -> Any:
        return ffi.NULL if text is None else self.keep(ffi.new("char[]", os.fsencode(text)))

    def array(self, c_type: str, items: list[Any]) -> Any:
        return self.keep(ffi.new(c_type + "[]", items))

    def texts(self, texts: Any) -> Any:
        return self.array("char *", [self.text(text) for text in texts])

    def struct(self, c_type: str, *init_arguments: Any, **fields: Any) -> Any:
        """A struct with a size member: its initialiser's defaults, then the fields that are not None."""
        struct = self.keep(ffi.new(c_type + " *"))
        struct.size = ffi.sizeof(c_type)
        if initialize := getattr(lib, c_type + "_init_sized", None):
            initialize(struct, *init_arguments, struct.size)
        for name, value in fields.items():
            if value is not None:
                setattr(struct, name, self.text(value) if isinstance(value, str | os.PathLike) else value)
        return struct


# Held here and not by the handles, since the collector finalises the members of a cycle in any order.
_dependencies: dict[int, dict[str, object]] = {}
_NO_LOCK = contextlib.nullcontext()


class Handle:
    """Owns a C object. It is destroyed by `close`, at the end of a `with` block, or when it is collected."""

    _pointer: Any = None
    turns: _turns.Turns | None = None
    users = 0  # the calls in progress, all on the thread whose turn it is
    watcher: Any = None  # a callback that destroying does not call, so that it may be collected in a cycle

    def __init__(
        self, pointer: Any, destroy: Callable[[Any], None], turns: _turns.Turns | None = None
    ) -> None:
        self._destroy, self.forks, self.turns = destroy, _turns.forks, turns
        self._pointer = pointer

    @property
    def handle(self) -> "Handle":
        return self

    @property
    def pointer(self) -> Any:
        if self._pointer is None:
            raise errors.InvalidError(f"this {type(self).__name__} has been closed")
        return self._pointer

    @property
    def is_open(self) -> bool:
        return self._pointer is not None

    def depend_on(self, other: object, role: str) -> None:
        """Keeps `other` alive until the C object has been destroyed, or another takes its role."""
        _dependencies.setdefault(id(self), {})[role] = other

    def release(self) -> Any:
        """Gives the object up, to a C function that takes it over."""
        pointer, self._pointer = self.pointer, None
        return pointer

    def close(self) -> None:
        # A forked child has none of the library's threads, and would wait for them for ever.
        if self._pointer is None or self.forks != _turns.forks:
            return
        with self.turns.lock if self.turns else _NO_LOCK:
            if self.users:
                raise errors.InvalidError("it cannot be closed from within its own call; use request_stop")
            if self._pointer is not None:
                self._destroy(self.release())
                _dependencies.pop(id(self), None)

    def close_when_free(self) -> None:
        """The collector runs at any moment, so it must not wait for another thread's turn to end."""
        if self.turns is None:
            self.close()
        elif (lock := self.turns.lock).acquire(blocking=False):
            try:
                self.close()
            finally:
                lock.release()
        else:
            _turns.waiting.append(self)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._pointer is not None and not is_finalizing():
            self.close_when_free()

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied; use its save method")


_LEVELS = {lib.TG_LOG_DEBUG: logging.DEBUG, lib.TG_LOG_NOTICE: logging.INFO}


def _log(_context: Any, level: int, message: Any) -> None:
    if level == lib.TG_LOG_PRINT:
        print(decode(message), file=sys.stderr)
    else:
        logger.log(_LEVELS.get(level, logging.WARNING), "%s", decode(message))


_log_callback = callback("tg_log_fn", _log)
lib.tg_log_set_callback(_log_callback, ffi.NULL)
atexit.register(lib.tg_log_set_callback, ffi.NULL, ffi.NULL)
