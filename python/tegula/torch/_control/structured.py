"""PyTorch's `cond`, `while_loop` and `scan`, and PopTorch's `for_loop`, within a capture."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from tegula.errors import InvalidError, UnsupportedError
from tegula.torch._control.constants import known_truth
from tegula.torch._control.loops import MOST_WRITTEN_TRIPS, Loop, Loops, repeat
from tegula.torch._control.regions import Region, entering, lies_in, merge
from tegula.torch._reads import Reads
from tegula.torch._symbols import SYMBOLIC
from tegula.torch._tracer import REGION, Tracer
from tegula.torch._watch import is_same

UNFINISHED = "the loop has not ended after {} trips"


def as_truth(x: Any) -> Tensor:
    """A bool with no axes."""
    if isinstance(x, Tensor):
        return x.reshape(()) != 0 if x.dtype != torch.bool else x.reshape(()).clone()
    return torch.scalar_tensor(x if isinstance(x, bool | torch.SymBool) else x != 0, dtype=torch.bool)


class Structured:
    """Its methods are named as the operators are, and take their arguments."""

    def __init__(self, tracer: Tracer, loops: Loops) -> None:
        self._tracer, self._loops = tracer, loops

    def _decided(self, condition: Any) -> bool | None:
        if isinstance(condition, Tensor):
            return known_truth(self._tracer, condition)
        return None if isinstance(condition, SYMBOLIC) and not condition.node.has_hint() else bool(condition)

    def _merged(self, regions: list[Region], truth: Tensor, first: Any, second: Any) -> Any:
        def either(x: Any, y: Any) -> Any:
            if isinstance(x, Tensor) and isinstance(y, Tensor) and (x.shape, x.dtype) == (y.shape, y.dtype):
                return merge(self._tracer, regions, truth, x, y)
            if x is y:
                return x
            if isinstance(x, int | torch.SymInt) and isinstance(y, int | torch.SymInt):
                return torch.where(truth, *(torch.scalar_tensor(n, dtype=torch.int64) for n in (x, y))).item()
            shown = [f"{z.dtype} {list(z.shape)}" if isinstance(z, Tensor) else repr(z) for z in (x, y)]
            raise UnsupportedError(
                f"a branch or a trip gives {shown[0]} where another gives {shown[1]}; make them alike"
            )

        (xs, nest), ys = pytree.tree_flatten(first), pytree.tree_leaves(second)
        if len(xs) != len(ys):
            raise InvalidError(f"a branch or a trip gives {len(xs)} results, and another {len(ys)}")
        return pytree.tree_unflatten(list(map(either, xs, ys)), nest)

    def _run_branch(self, branch: Callable[..., Any], operands: Any) -> Any:
        """Its Python runs whichever branch is taken, so it may put aside only its own tensors. Those cannot
        be used outside it."""

        def differs(old: Any, new: Any) -> bool:
            if is_same(old, new):
                return False
            if type(old) is type(new) is tuple and len(old) == len(new):
                return any(map(differs, old, new))
            if not isinstance(new, FakeTensor):
                return True
            return not lies_in(self._tracer.node_of(new).meta.get(REGION), self._tracer.region)

        reads = Reads.of_function(branch)
        with reads.noting():
            results = branch(*operands)
        if changed := [*reads.iterators, *(name for name, *pair in reads.values() if differs(*pair))]:
            raise UnsupportedError(
                f"a branch of cond changes {changed[0]}, which would happen whichever branch is taken; "
                'return a tensor from both branches, or use torch.compile(model, backend="tegula")'
            )
        return results

    def cond(
        self, condition: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Any
    ) -> Any:
        if (decided := self._decided(condition)) is not None:
            return (then if decided else otherwise)(*operands)
        truth = as_truth(condition)
        with entering(self._tracer, truth) as first:
            results = self._run_branch(then, operands)
        with entering(self._tracer, ~truth) as second:
            others = self._run_branch(otherwise, operands)
        return self._merged([first, second], truth, results, others)

    def while_loop(
        self, goes_on: Callable[..., Any], body: Callable[..., Any], state: Any, constants: Sequence[Any]
    ) -> Any:
        leaves = pytree.tree_leaves(state)
        if self._loops.are_written_out:
            return self._written_while(goes_on, body, state, constants)
        if self._decided(condition := goes_on(*leaves, *constants)) is False:
            return state
        loop = Loop(self._tracer, self._loops, leaves, None, as_truth(condition))
        with loop.body() as carried:
            leaves, nest = pytree.tree_flatten(body(*carried, *constants))
            truth = as_truth(goes_on(*leaves, *constants))
        results = loop.close(leaves, truth)
        loop.bound_by_counters(leaves, truth)
        return pytree.tree_unflatten(results, nest)

    def _written_while(
        self, goes_on: Callable[..., Any], body: Callable[..., Any], state: Any, constants: Sequence[Any]
    ) -> Any:
        """Each trip that may not be made is a region within the one before."""
        trips: list[tuple[contextlib.ExitStack, Region, Tensor, Any]] = []
        with contextlib.ExitStack() as unwinding:
            for _ in range(MOST_WRITTEN_TRIPS + 1):
                condition = goes_on(*pytree.tree_leaves(state), *constants)
                if (decided := self._decided(condition)) is False:
                    break
                if decided is None and len(trips) == self._loops.trips:
                    torch._assert_async(~as_truth(condition), UNFINISHED.format(self._loops.trips))
                    break
                if decided is None:
                    trip, truth = unwinding.enter_context(contextlib.ExitStack()), as_truth(condition)
                    trips.append((trip, trip.enter_context(entering(self._tracer, truth)), truth, state))
                state = body(*pytree.tree_leaves(state), *constants)
            else:
                raise UnsupportedError(f"a while_loop is written out, for at most {MOST_WRITTEN_TRIPS} trips")
            for trip, region, truth, before in reversed(trips):
                trip.close()
                state = self._merged([region], truth, state, before)
        return state

    def scan(self, step: Callable[..., Any], state: Any, xs: Any, additional_inputs: Sequence[Any]) -> Any:
        if not self._loops.are_written_out and (length := int(xs[0].shape[0])) > 1:
            loop = Loop(self._tracer, self._loops, pytree.tree_leaves(state), length, None)
            with loop.body() as carried:
                slices = [x.index_select(0, loop.trip.view(1)).squeeze(0) for x in xs]
                state, output = step(*carried, *slices, *additional_inputs)
            leaves, nest = pytree.tree_flatten((state, output))
            parts = [x for x in pytree.tree_leaves(output) if x is not None]
            results = iter(loop.close(pytree.tree_leaves(state), None, parts))
            return pytree.tree_unflatten([x if x is None else next(results) for x in leaves], nest)
        outputs = []
        for rows in zip(*(x.unbind(0) for x in xs), strict=True):
            state, output = step(*pytree.tree_leaves(state), *rows, *additional_inputs)
            outputs.append(output)
        return state, pytree.tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *outputs)

    def for_loop(self, count: int, body: Callable[..., list[Any]], inputs: Sequence[Tensor]) -> Any:
        """None if it is to be written out."""
        if self._loops.are_written_out or count < 2 or not inputs:
            return None
        return repeat(self._tracer, self._loops, count, body, inputs)
