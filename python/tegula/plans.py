"""Plans: whether a model fits its target, how long a step will take, and what to change."""

import dataclasses
import json
from typing import Any

from tegula._library import Arena, Handle, decode, ffi, lib, result
from tegula.arrays import as_dataset
from tegula.executor import Data
from tegula.network_model import NetworkModel
from tegula.options import Options


def plan(
    model: NetworkModel,
    options: Options | None = None,
    sample: Data | None = None,
    *,
    iterations: int | None = None,
    with_memory: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """Takes what an Executor takes, runs nothing, and gives the object that `tegula plan --json` prints, also
    when the model does not fit. `with_memory` adds every tile and every step of the program."""
    arena = Arena()
    layout = dataclasses.replace(options or Options(), **changes)._struct(arena)
    shapes = ffi.NULL if sample is None else arena.keep(as_dataset(sample)).pointer
    asked = arena.struct("tg_plan_options", iterations=iterations)
    pointer = result("tg_plan *", lib.tg_plan_create, model.pointer, layout, shapes, asked)
    with Handle(pointer, lib.tg_plan_destroy):
        text = result("char *", lib.tg_plan_to_json, pointer, with_memory)
    try:
        return dict(json.loads(decode(text)))
    finally:
        lib.free(text)
