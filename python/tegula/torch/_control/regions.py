"""Regions: parts of a captured graph that count only where a predicate holds."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from tegula.errors import UnsupportedError
from tegula.torch._control.bytecode import Block, code_of
from tegula.torch._geometry import geometry_of, shares_memory
from tegula.torch._tracer import PLACE, REGION, RESULT, Tracer, overwritten_by

MERGED = "merged"  # of the write that ends a variable's block: the region, and the variable's earlier node

BRANCH_REMEDY = (
    'use torch.where or torch.cond, or torch.compile(model, backend="tegula"), which leaves such code to '
    "Python"
)


@dataclass(eq=False)
class Region:
    parent: "Region | None"
    condition: fx.Node  # a bool with no axes, from the parent
    merges: set[fx.Node] = field(default_factory=set)  # the parent's nodes that may read this one's
    is_pythons: bool = False  # a block that PyTorch would skip, and not one of its own operators
    is_loop: bool = False  # a body, which runs for as long as the condition holds


def lies_in(inner: Region | None, outer: Region | None) -> bool:
    while inner is not None and inner is not outer:
        inner = inner.parent
    return inner is outer


def loop_around(region: Region | None) -> Region | None:
    while region is not None and not region.is_loop:
        region = region.parent
    return region


@contextlib.contextmanager
def entering(tracer: Tracer, condition: Tensor) -> Iterator[Region]:
    tracer.region = region = Region(tracer.region, tracer.node_of(condition))
    try:
        yield region
    finally:
        tracer.region = region.parent


def merge(tracer: Tracer, regions: list[Region], condition: Tensor, new: Any, old: Any) -> Tensor:
    merged = torch.where(condition, new, old)
    for region in regions:
        region.merges.add(tracer.node_of(merged))
    return merged


def _contents(variables: dict[str, Any]) -> dict[int, tuple[Any, list[Any]]]:
    containers = [x for x in variables.values() if isinstance(x, list | dict | set)]
    return {id(x): (x, [*x, *x.values()] if isinstance(x, dict) else list(x)) for x in containers}


class PythonRegion:
    """A block of the user's statements, which runs in the capture whatever its condition will be."""

    def __init__(self, tracer: Tracer, frame: FrameType, block: Block, condition: Tensor) -> None:
        self._tracer, self._frame, self._block, self.condition = tracer, frame, block, condition
        self._line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._before = dict(frame.f_locals)
        self._contents = _contents({name: x for name, x in self._before.items() if name in block.loaded})
        tracer.region = self._region = Region(tracer.region, tracer.node_of(condition), is_pythons=True)

    def is_running(self) -> bool:
        return code_of(self._frame.f_code).running(self._frame) in self._block.instructions

    def _refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"the branch at {self._line} depends on a tensor's values, and {what}; {BRANCH_REMEDY}"
        )

    def _is_own(self, x: Any) -> bool:
        if not isinstance(x, Tensor):
            return False
        sharing = (n for n in self._tracer.graph.nodes if shares_memory(n.meta.get(RESULT), geometry_of(x)))
        first = next(sharing, None)
        return first is not None and lies_in(first.meta.get(REGION), self._region)

    def close(self) -> None:
        """The variables that it set take their earlier values wherever it does not count."""
        self._tracer.region = self._region.parent
        for container, before in self._contents.values():
            [(_container, now)] = _contents({"": container}).values()
            if list(map(id, now)) != list(map(id, before)):
                raise self._refusal(f"changes a {type(container).__name__}")
        variables, merged = dict(self._frame.f_locals), set[int]()
        for name in sorted(self._block.results):
            old, new = self._before.get(name), variables.get(name)
            if new is old:
                continue
            is_like = isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape
            if id(new) in merged or not (is_like or isinstance(old, int | float)) or not self._is_own(new):
                raise self._refusal(f"sets '{name}'")
            assert new is not None
            merged.add(id(new))
            new.copy_(merge(self._tracer, [self._region], self.condition, new, old))
            self._region.merges.add(node := self._tracer.node_of(new))
            node.meta[MERGED] = self._region, self._tracer.node_of(old) if isinstance(old, Tensor) else None


def refuse_escapes(graph: fx.Graph) -> None:
    """A tensor that a region makes has no meaning outside it."""
    merges = {
        x for region in {node.meta.get(REGION) for node in graph.nodes} if region for x in region.merges
    }
    for node in graph.nodes if any(node.meta.get(REGION) for node in graph.nodes) else ():
        for x in node.all_input_nodes if node not in merges else ():
            while x not in merges and isinstance(written := overwritten_by(x), fx.Node):
                x = written
            if not lies_in(node.meta.get(REGION), x.meta.get(REGION)):
                raise UnsupportedError(
                    f"a tensor that is made at {x.meta[PLACE][0]}, in a branch or loop that depends on a "
                    f"tensor's values, is used outside it; return it from there, or {BRANCH_REMEDY}"
                )
