"""Telling the user's own code from PyTorch's and Tegula's, for messages."""

import functools
import site
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

from torch import nn

_MODULE_CALL = nn.Module._call_impl.__code__
_CAPTURE = "tegula.torch._capture"
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), "<frozen")
_MACHINERY = {"torch", "tegula", "numpy", "sympy", *sys.stdlib_module_names} - {"test"}


@functools.lru_cache(4096)
def is_installed(filename: str) -> bool:
    return filename.startswith(_INSTALLED)


@functools.cache
def is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY


def is_users(frame: FrameType) -> bool:
    """A package of models counts as the user's."""
    return not is_machinery(frame.f_globals.get("__name__") or "torch")


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals, attributes and modules that it and its inner functions name."""
    return frozenset(code.co_names).union(*(names_in(x) for x in code.co_consts if type(x) is CodeType))


def locate(paths: Mapping[int, str]) -> tuple[str, str]:
    """Within a capture: the user's innermost line, and the path of the innermost module that is being called.
    `paths` are by the modules' ids."""
    frame: Any = sys._getframe(1)
    line, path = "", None
    while (not line or path is None) and frame and (module := frame.f_globals.get("__name__")) != _CAPTURE:
        if not line and not is_machinery(module or "torch"):
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if path is None and module == nn.Module.__module__ and frame.f_code is _MODULE_CALL:
            path = paths.get(id(frame.f_locals["self"]))
        frame = frame.f_back
    return line, path or ""


def lines_of(error: BaseException) -> str:
    """The innermost line of the model, and the user's own that led there if that lies in a package."""
    frames = [
        (f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__) if is_users(f)
    ]
    if not frames:
        cause = error.__cause__ or error.__context__
        return lines_of(cause) if cause else ""
    own = [frame for frame in frames if not is_installed(frame[0])]
    return ", from ".join(f"{file}:{line}" for file, line in dict.fromkeys([frames[-1], *own[-1:]]))
