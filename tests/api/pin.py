"""Writes down the API as it is now, in released.h and released.txt. Run it when making a release."""

import dataclasses
import enum
import inspect
import re
import sys
from pathlib import Path

HERE = Path(__file__).parent
HEADERS = HERE.parents[1] / "include" / "tegula"

# The structs that only the library makes.
LENT = re.compile(r"tg_(plan_(?!time).*|finding|timeline|vertex|transfer_counts)")
# Members of public classes that belong to the binding.
UNPINNED = {"pointer", "handle", "depend_on", "release"}


def c_lines():
    from tegula._library import ffi, lib

    text = " ".join(path.read_text() for path in sorted(HEADERS.glob("*.h")))
    text = re.sub(r"/\*.*?\*/|\\\n", " ", text, flags=re.DOTALL)
    for name in re.findall(r"^#define (\w+)(?:\(| +\{)", text, re.MULTILINE):
        yield f"#ifndef {name}\n#error {name} is gone\n#endif"
    for name, value in re.findall(r'^#define (\w+) +(".*")', text, re.MULTILINE):
        yield f"TEXT({name}, {value})"
    text = " ".join(re.sub(r"^#.*", "", text, flags=re.MULTILINE).split())
    for name in dir(lib):
        if name.startswith("TG_"):
            is_ceiling = name in ("TG_NEWEST_OPSET", "TG_MAX_VERTEX_OPERANDS")
            yield f"{'AT_LEAST' if is_ceiling else 'VALUE'}({name}, {getattr(lib, name)})"
    for result, name, parameters in re.findall(r"typedef ([\w *]+?) ?\(\*(\w+)\)(\([^;]*\));", text):
        yield f"CALLBACK({result}, {name}, {parameters})"
    for name, members in re.findall(r"typedef struct (\w+) (\{.*?\}) \1;", text):
        fields = ffi.typeof(name).fields
        grows = fields[0][0] == "size" or LENT.fullmatch(name)
        yield f"{'GROWING' if grows else 'CLOSED'}({name}, {members})"
        yield from (f"MEMBER({name}, {member})" for member, _ in fields)
    for result, name, parameters in re.findall(r"TG_API ([\w *]+?) ?(\w+)(\([^;]*\));", text):
        yield f"FUNCTION({result}, {name}, {parameters})"


def parameter_lines(name, function):
    """A line for each parameter, so that adding one with a default removes none."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and "VAR_" not in p.kind.name]
    yield f"{name}({', '.join(required)})"
    for place, parameter in enumerate(parameters):
        where = place if "POSITIONAL" in parameter.kind.name else "keyword"
        is_plain = isinstance(parameter.default, bool | int | float | str | None)
        default = f" = {parameter.default!r}" if is_plain else ""
        bare = parameter.replace(annotation=parameter.empty, default=parameter.empty)
        yield f"{name} {where}: {bare}{default}"


def object_lines(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from parameter_lines(name, value)
    elif not inspect.isclass(value):
        yield name
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    elif issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
    else:
        own = [base for base in value.__mro__ if base.__module__.startswith("tegula")]
        members = {
            member for base in own for member in vars(base) if member[0] != "_" or member == "__call__"
        }
        members |= (
            {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        )
        if not UNPINNED & set(inspect.signature(value).parameters):
            yield from parameter_lines(name, value)
        for member in sorted(members - UNPINNED):
            yield from object_lines(f"{name}.{member}", getattr(value, member, None))


def python_lines():
    import tegula
    import tegula.torch

    for module in (tegula, tegula.torch, tegula.torch.optim):
        for name in module.__all__:
            yield from object_lines(f"{module.__name__}.{name}", getattr(module, name))


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parents[1] / "python"))
    heading = "/* The released C API, written by pin.py for test_released.sh. */\n/* clang-format off */"
    (HERE / "released.h").write_text("\n".join([heading, *c_lines()]) + "\n")
    (HERE / "released.txt").write_text("\n".join(python_lines()) + "\n")
