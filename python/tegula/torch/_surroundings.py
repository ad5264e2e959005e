"""What `forward` takes from outside its own Python: the environment, files and other threads."""

import builtins
import concurrent.futures
import contextlib
import functools
import io
import os
import queue
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np

from tegula.torch._lines import is_users


def _asking_line() -> str | None:
    """The user's line that has led here, unless it only imports a module or calls one of Tegula's."""
    frame: Any = sys._getframe(2)
    while frame and not is_users(frame):
        if frame.f_globals.get("__name__", "").startswith(("importlib", "tegula.")):
            return None
        frame = frame.f_back
    if not frame or frame.f_code.co_name == "<module>":
        return None
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _stamp(path: str) -> Hashable:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Surroundings:
    """Of one run of `forward`. The `checks` hold while the variables and files that it read are the same."""

    def __init__(self) -> None:
        self.checks: dict[Hashable, Callable[[], bool]] = {}
        self.waits: list[str] = []  # the lines that take something from another thread

    def _watch(self, get: Callable[[Any], Hashable], key: Any) -> None:
        before = get(key)
        self.checks.setdefault((get, key), lambda: get(key) == before)

    def _note_variable(self, _line: str, environment: Any, name: str) -> None:
        self._watch(environment._data.get, environment.encodekey(name))

    def _note_file(self, _line: str, file: Any = None, mode: str = "r", *_args: Any, **_kwargs: Any) -> None:
        if isinstance(file, str | bytes | os.PathLike) and not set(mode) & set("wax+"):
            self._watch(_stamp, os.path.abspath(file))

    def _note_wait(self, line: str, *_args: Any, **_kwargs: Any) -> None:
        self.waits.append(line)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        thread = threading.get_ident()

        def noticed(plain: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
            @functools.wraps(plain)
            def call(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() == thread and (line := _asking_line()):
                    note(line, *args, **kwargs)
                return plain(*args, **kwargs)

            return call

        places: list[tuple[Any, str, Callable[..., None]]] = [
            (type(os.environ), "__getitem__", self._note_variable),
            *((module, "open", self._note_file) for module in (builtins, io, vars(np.lib)["_datasource"])),
            (concurrent.futures.Future, "result", self._note_wait),
            (threading.Thread, "join", self._note_wait),
            (queue.Queue, "get", self._note_wait),
        ]
        with contextlib.ExitStack() as patches:
            for owner, name, note in places:
                patches.enter_context(patch.object(owner, name, noticed(getattr(owner, name), note)))
            yield
