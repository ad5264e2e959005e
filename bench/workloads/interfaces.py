"""The table of every feature through every interface, on a small input and on one ten times as large.

A cell has the time of one use of the feature, and the peak of the memory that its process took after its
imports. Where the command does not time a feature itself, its cell has the whole run, marked *, and the
peer's time for it is that of a whole script.
"""

import argparse
import dataclasses
import json
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from contest import BUILD, PEERS, Peer, print_heading, print_row, tegula
from interface_cell import PROFILED_STEPS, TABLE_COLUMNS, TOKEN_CONTEXT, Case, cache_file

SCALES = (1, 10)
INTERFACES = ("command", "C", "NumPy", "tegula.torch", "back end")
C_CELLS = BUILD / "bench" / "interfaces" / "bench_interfaces"
Cell = dict[str, float]


@dataclass(frozen=True)
class Row:
    """One of `model` and `size` grows with the scale. `file` names what is read or written."""

    feature: str
    peer: str | None
    model: Callable[[int], str]
    size: Callable[[int], int]
    file: str = "unused"


def batch(feature: str) -> Row:
    return Row(feature, "PyTorch", lambda _: "gpt:layers=3,width=96,heads=3,context=48", lambda n: 3 * n)


def deep(feature: str, peer: str | None = None, file: str = "unused") -> Row:
    return Row(feature, peer, lambda n: f"mlp:layers={100 * n},width=40,image=9", lambda _: 12, file)


def wide(feature: str, peer: str | None = None, file: str = "unused") -> Row:
    return Row(feature, peer, lambda n: f"mlp:layers={2 * n},width=961,image=31", lambda _: 12, file)


def sized(feature: str, peer: str | None, size: int, file: str = "unused") -> Row:
    return Row(feature, peer, lambda _: f"tiny:width={TABLE_COLUMNS}", lambda n: size * n, file)


ROWS = {
    "train": batch("train"),
    "train-deep": deep("train", "PyTorch"),
    "train-tiny": Row("train", "PyTorch", lambda _: "mlp:layers=1,width=11,image=3", lambda n: n),
    "infer": batch("infer"),
    "evaluate": batch("evaluate"),
    "compile-deep": deep("compile"),
    "move-deep": deep("move"),
    "save": wide("save", "safetensors", "weights.safetensors"),
    "save-deep": deep("save", "safetensors", "weights.safetensors"),
    "save-npz": wide("save", "numpy", "weights.npz"),
    "save-onnx": deep("export", "onnx", "model.onnx"),
    "load": wide("load", "safetensors", "weights.safetensors"),
    "load-deep": deep("load", "safetensors", "weights.safetensors"),
    "load-npz": wide("load", "numpy", "weights.npz"),
    "load-onnx": deep("open", "onnx", "model.onnx"),
    "checkpoint": wide("checkpoint", "PyTorch", "run.safetensors"),
    "checkpoint-deep": deep("checkpoint", "PyTorch", "run.safetensors"),
    "resume": wide("resume", "PyTorch", "run.safetensors"),
    "resume-deep": deep("resume", "PyTorch", "run.safetensors"),
    "csv": sized("read", "pandas", 7_000, "rows.csv"),
    "npy": sized("read", "numpy", 45_000, "rows.npy"),
    "npz": sized("read", "numpy", 45_000, "rows.npz"),
    "npz-compressed": sized("read", "numpy", 7_000, "compressed.npz"),
    "safetensors": sized("read", "safetensors", 45_000, "rows.safetensors"),
    "idx": sized("read", "numpy", 45_000, "rows.idx"),
    "shards": sized("read", "numpy", 45_000, "shards"),
    "tokens": sized("read", "numpy", 45_000, "tokens.bin"),
    "loader": sized("batches", "PyTorch", 3_000),
    **{
        f"tree-{verb}": sized(f"tree_{verb}", "thinc", 100)
        for verb in ("build", "predict", "update", "copy", "save", "load")
    },
    "tiles-compile": sized("stencil_compile", None, 240),
    "tiles-run": sized("stencil", "numpy", 240),
    "plan": deep("plan"),
    "profile": deep("profile", "PyTorch", "profile"),
}


def command_line(feature: str, case: Case) -> tuple[list[object], str | None] | None:
    """The arguments, and the key of the result that has the time."""
    model, path = [case.model, "--micro-batch", case.size], case.path
    train = ["train", *model, "--data", "synthetic", "--steps"]
    read = ["run", case.model, "--micro-batch", 1000, "--data", f"x={path}", "--load", f"{path}.w.npz"]
    if path.endswith(".bin"):
        read = ["train", f"gpt:layers=1,width=8,context={TOKEN_CONTEXT}", "--tokens", path, "--steps", 1]
    lines: dict[str, tuple[list[object], str | None]] = {
        "train": ([*train, 10], "step_ms"),
        "infer": (["run", *model, "--data", "synthetic"], "run_ms"),
        "evaluate": ([*train, 0, "--eval", "synthetic"], None),
        "compile": ([*train, 1], None),
        "save": ([*train, 0, "--save", path], None),
        "export": ([*train, 0, "--save", path], None),
        "load": (["run", *model, "--data", "synthetic", "--load", path], None),
        "open": (["run", path, *model[1:], "--data", "synthetic"], None),
        "checkpoint": ([*train, 1, "--checkpoint", path, "--overwrite"], None),
        "resume": ([*train, 1, "--checkpoint", path, "--resume"], None),
        "read": (read, None),
        "plan": (["plan", *model, "--target", "ipu-mk2"], None),
        "profile": ([*train, 3 + PROFILED_STEPS, "--profile", path], None),
    }
    return lines.get(feature)


class Table:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self.options, self.stack = options, stack
        self.process = cache(self._start)

    def _start(self, script: str) -> Peer:
        """Both sides of a script have the system's allocator."""
        environment = "pytorch/newest" if script == "torch" else "formats"
        variables = {
            "PYTHONPATH": str(Path(__file__).parents[2] / "python"),
            "PYTHONPYCACHEPREFIX": str(PEERS / environment / "bytecode"),
            "PYTHONDONTWRITEBYTECODE": "",
            "TEGULA_BUILD": str(BUILD),
            "LD_PRELOAD": "",
            "KINETO_LOG_LEVEL": "6",  # PyTorch's profiler would write among the rows
        }
        return self.stack.enter_context(Peer(environment, f"interface_{script}.py", variables))

    def prepare(self, row: Row, scale: int, folder: Path) -> Case:
        path = folder / f"{scale}-{row.file}"
        case = Case(row.model(scale), row.size(scale), str(path))
        maker = {"load": "save", "open": "export", "resume": "checkpoint"}.get(row.feature)
        if maker:
            self.command(maker, case)
            cache_file(case.path)
        elif row.feature == "read":
            self.process("numpy")("write", case.path, case.size)
            self.command("save", Case(case.model, 1, f"{path}.w.npz"))
        return case

    def command(self, feature: str, case: Case) -> Cell | None:
        if (line := command_line(feature, case)) is None:
            return None
        arguments, key = line
        done = tegula(*arguments)
        seconds = done["processor_seconds" if self.options.cpu_time else "seconds"]
        if key is None:
            return {"ms": 1e3 * seconds, "megabytes": done["megabytes"], "is_whole": True}
        batches = done["outputs"][0]["shape"][0] / case.size if feature == "infer" else 1
        return {"ms": done[key] / batches, "megabytes": done["megabytes"]}

    def c(self, feature: str, case: Case) -> Cell | None:
        clock = "processor" if self.options.cpu_time else "wall"
        arguments = [C_CELLS, feature, case.model, case.size, case.path, self.options.seconds / 5, clock]
        cell: Cell | None = json.loads(subprocess.check_output([str(each) for each in arguments]))
        return cell

    def python(self, side: str, feature: str, case: Case) -> Cell | None:
        is_torch = side in ("tegula.torch", "back end", "PyTorch")
        process = self.process("torch" if is_torch else "layers" if feature.startswith("tree") else "numpy")
        if feature not in process("features", side):
            return None
        arguments = dataclasses.asdict(case), self.options.seconds / 5, self.options.cpu_time
        cell: Cell = process("measure", side, feature, *arguments)
        return cell

    def print_rows(self, name: str, row: Row, interfaces: list[str], folder: Path) -> None:
        cases = [self.prepare(row, scale, folder) for scale in SCALES]
        measures: dict[str, Any] = {"command": self.command, "C": self.c}
        found = {
            side: [measures.get(side, partial(self.python, side))(row.feature, case) for case in cases]
            for side in [*interfaces, *([row.peer] if row.peer else [])]
        }
        peers = found.get(row.peer or "")
        for side, (small, large) in found.items():
            if small is None:
                continue
            ratios = ["", ""]
            if peers and side != row.peer:
                key = "script_ms" if "is_whole" in small else "ms"
                ratios = [peer[key] / own["ms"] for peer, own in zip(peers, (small, large), strict=True)]
            times, memory = ([small[key], large[key]] for key in ("ms", "megabytes"))
            label = f"*{side}*" if side == row.peer else side + " \\*" * ("is_whole" in small)
            figures = [round(figure) if figure >= 100 else figure for figure in times + memory]
            growth = times[1] / times[0], memory[1] / max(memory[0], 1)
            print_row(name, label, *figures[:2], growth[0], *ratios, *figures[2:], growth[1])


def print_table(names: list[str], options: argparse.Namespace, stack: ExitStack) -> None:
    times = "ms", "ms at 10 x", "growth", "peer's over it", "at 10 x"
    print_heading("Every interface", "feature", "through", *times, "MB", "MB at 10 x", "growth")
    table = Table(options, stack)
    interfaces = options.through.split(",") if options.through else [*INTERFACES]
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            table.print_rows(name, ROWS[name], interfaces, Path(folder))
