"""Loops whose bodies are captured once. The body is a region, between two operators of Tegula's own.

Whatever cannot be followed in that form raises, and `forward` is then captured with its loops written out."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tegula.errors import UnsupportedError
from tegula.torch._control.constants import most_trips, outside_capture
from tegula.torch._control.regions import Region, lies_in
from tegula.torch._decisions import is_from_values
from tegula.torch._reads import Reads
from tegula.torch._tensors import leaves_of
from tegula.torch._tracer import REGION, Tracer

FIRST_TRIPS, MOST_WRITTEN_TRIPS, MOST_KEPT_TRIPS = 8, 1024, 65536


@dataclass
class Loops:
    """How one model's loops are captured."""

    trips: int = FIRST_TRIPS  # that are kept for the backward pass or written out, if no constant bounds them
    are_written_out: bool = False
    are_met: bool = False  # a capture has tried one in the other form


def _check_state(state: Sequence[Any], before: Sequence[Any]) -> None:
    for x, y in zip(state, before, strict=True):
        if not isinstance(x, Tensor) or x.is_complex() or any(map(is_from_values, x.shape)):
            raise UnsupportedError("a loop's state is a number, a complex tensor or a selection")
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise UnsupportedError("a trip changes the shape or type of a loop's state")


class Loop:
    """It makes at most `count` trips. With a `condition` for the first, each says whether another follows."""

    def __init__(
        self, tracer: Tracer, loops: Loops, state: Sequence[Any], count: int | None, condition: Tensor | None
    ) -> None:
        loops.are_met = tracer.has_loops = True
        _check_state(state, state)
        self._tracer, self._first = tracer, state
        self.trip, running, *self.state = torch.ops.tegula.open_loop(state, count, condition, loops.trips)
        # A trip may bring weights into any part of the state. Custom functions and hooks must expect that.
        for x in self.state:
            if torch.is_grad_enabled() and x.is_floating_point() and not x.requires_grad:
                x.requires_grad_()
        self._opening: Any = tracer.node_of(running).args[0]
        self._running = running
        self._region = Region(tracer.region, tracer.node_of(running), is_loop=True)

    @contextlib.contextmanager
    def body(self) -> Iterator[list[Tensor]]:
        """Gives copies of the state, which the body may change."""
        self._tracer.region = self._region
        try:
            yield [x.clone() for x in self.state]
        finally:
            self._tracer.region = self._region.parent

    def bound_by_counters(self, state: Sequence[Tensor], goes_on: Tensor) -> None:
        """A counter may bound it, so that the trips to keep and to plan for are known."""
        if count := most_trips(self._tracer, self._first, self.state, state, goes_on, MOST_WRITTEN_TRIPS):
            self._opening.update_arg(1, count)

    def close(
        self, state: Sequence[Any], goes_on: Tensor | None = None, slices: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Gives the last state, and then each of the slices stacked over the trips."""
        _check_state([*state, *slices], [*self.state, *slices])
        count = self._opening.args[1] if slices else 0
        results = torch.ops.tegula.close_loop(self._running, goes_on, state, slices, count)
        self._region.merges.update(self._tracer.node_of(results[0]).all_input_nodes)
        return list(results)


def _recorded(tracer: Tracer, run: Callable[[], list[Any]]) -> tuple[list[Any], list[Any]]:
    """What it gives, and what it does, in a form that can be compared."""
    last = next(iter(reversed(tracer.graph.nodes)))
    results, places = run(), dict[fx.Node, int]()

    def described(x: Any) -> Any:
        if not isinstance(x, fx.Node):
            return re.sub(r"\b(z?uf?)\d+", r"\1", str(x))  # each run has new symbols
        constant = tracer.known.constants.get(x)
        with outside_capture():
            return constant.tolist() if constant is not None and constant.numel() < 64 else places.get(x, x)

    steps = []
    while (last := last.next).op != "root":
        if not lies_in(last.meta.get(REGION), tracer.region):  # the detaching of an earlier tensor
            continue
        places[last] = len(places)
        steps.append((last.target, [described(x) for x in leaves_of([*last.args, *last.kwargs.values()])]))
    return results, [*steps, [described(tracer.node_of(x)) for x in results if isinstance(x, Tensor)]]


def repeat(
    tracer: Tracer, loops: Loops, count: int, body: Callable[..., list[Any]], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """The body is any Python. If its second trip does what the first did, and changes nothing that it reads,
    so do all the others."""
    loop, reads = Loop(tracer, loops, inputs, count, None), Reads.of_function(body)
    runs = []
    for noting in contextlib.nullcontext(), reads.noting():
        with loop.body(), noting:
            runs.append(_recorded(tracer, lambda: body(*(x.clone() for x in loop.state))))
    if changed := [*reads.iterators, *(place.name for place in reads.changed())]:
        raise UnsupportedError(f"each trip of a for_loop changes {changed[0]}")
    if runs[0][1] != runs[1][1]:
        raise UnsupportedError("the body of a for_loop does something else in its second trip")
    return loop.close(runs[0][0])
