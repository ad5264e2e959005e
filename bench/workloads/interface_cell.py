"""One cell of the table of interfaces: what it is given, and how a Python process measures it."""

import json
import os
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serving import serve

# bench/interfaces/cell.h has the same.
PROFILED_STEPS = 5
TREE_WIDTH = 40
PLATE_COLUMNS = 700
PLATE_STEPS = 10
TOKEN_CONTEXT = 48

TABLE_COLUMNS = 37


@dataclass(frozen=True)
class Case:
    """`size` counts the rows of a batch or a file, the layers of a tree, or the rows of a plate."""

    model: str
    size: int
    path: str

    @property
    def dimensions(self) -> dict[str, int]:
        pairs = (pair.split("=") for pair in self.model.partition(":")[2].split(","))
        return {name: int(value) for name, value in pairs}


@dataclass(frozen=True)
class Work:
    """`before` precedes each run, and is not timed. Work that fills a cache runs only `once`."""

    run: Callable[[], object]
    before: Callable[[], object] = lambda: None
    once: bool = False


Feature = Callable[[Case], Work]


def durably(write: Callable[[str], object], path: str) -> None:
    """Tegula's files are on the disk before they replace the old ones, so the peers' must be too."""
    partial = str(Path(path).with_stem("partial"))
    write(partial)
    with Path(partial).open("rb") as file:
        os.fsync(file.fileno())
    Path(partial).replace(path)
    folder = os.open(Path(path).parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def cache_file(path: str) -> None:
    """A checkpoint is written past the page cache, and every peer's file is read from there."""
    with Path(path).open("rb") as file:
        while file.read(1 << 16):
            pass


def _megabytes(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def _measure(feature: Feature, case: Case, seconds: float, clock: Callable[[], float]) -> dict[str, float]:
    resident, began = _megabytes("VmRSS"), clock()
    work = feature(case)

    def timed() -> float:
        work.before()
        start = clock()
        work.run()
        return clock() - start

    times = [timed()]
    first, deadline = clock() - began, clock() + seconds
    while not work.once and (len(times) < 3 or clock() < deadline):
        times.append(timed())
    return {
        "ms": 1e3 * statistics.median_low(times[1:] or times),
        "first_ms": 1e3 * first,
        "megabytes": _megabytes("VmHWM") - resident,
    }


def in_child(function: Callable[[], object]) -> Any:
    """The child has the imports already, and leaves no memory, thread or cache to a later one."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, json.dumps(function()).encode())
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as answer:
        text = answer.read()
    os.waitpid(child, 0)
    return json.loads(text)


def serve_cells(sides: Mapping[str, type], write_data: Callable[[str, int], None] | None = None) -> None:
    """A side's features are its class's static methods."""
    import_ms = 1e3 * time.process_time()

    def features(side: str) -> list[str]:
        return [name for name in vars(sides[side]) if not name.startswith("_")]

    def measure(side: str, feature: str, case: dict[str, Any], seconds: float, cpu_time: bool) -> object:
        clock = time.process_time if cpu_time else time.perf_counter
        found = in_child(lambda: _measure(getattr(sides[side], feature), Case(**case), seconds, clock))
        return found | {"script_ms": import_ms + found["first_ms"]}

    def write(path: str, rows: int) -> None:
        assert write_data
        in_child(lambda: write_data(path, rows))

    serve(features, measure, write)
