"""Runs of consecutive calls, in PyTorch or as programs."""

import collections
import itertools
from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad

from tegula import _turns
from tegula._collector import collector_paused
from tegula._library import logger
from tegula.errors import Error
from tegula.torch._compiled import matmul_precision
from tegula.torch.backend._capture import Capture, is_plain
from tegula.torch.backend._memory import guard_of
from tegula.torch.backend._nodes import CHECKPOINT, Lacking, Nodes, Values, name_of, report_fault
from tegula.torch.backend._passes import Habits, Passes
from tegula.torch.backend._program import Program, blamed

# The programs that a partition keeps. Once it has that many, a new form of its arguments runs in PyTorch
# until it has come a few times, so that shapes which never repeat are not compiled for.
CACHED_PROGRAMS, CALLS_TO_REPLACE = 64, 8
# After this many programs that differ only in a Python number, the calls that take it are left to PyTorch.
VALUES_OF_A_NUMBER = 8
_COUNTED_FORMS = 4096


def _form(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return (
            repr(x)
            if isinstance(x, int | float | tuple | list | slice | str | torch.dtype | torch.device)
            else type(x)
        )
    return (x.shape, x.stride(), x.dtype, x.requires_grad, type(x), x.is_inference()) if is_plain(x) else None


def _has_empty_gradient(x: Any) -> bool:
    """A program would give no gradient through it, where PyTorch gives zeros."""
    return isinstance(x, Tensor) and x.requires_grad and not x.numel()


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return autocast, gradients, torch.get_default_dtype(), matmul_precision()


def _is_observed() -> bool:
    """Whether something in PyTorch needs to see each operator: fake tensors, a counter, a transform."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


class _Latest:
    """The program that was last used, which is found again without a look at each tensor from Python."""

    def __init__(self, passes: Passes, arguments: Sequence[Any]) -> None:
        self.passes, self._modes = passes, _modes()
        self._others = [(at, _form(x)) for at, x in enumerate(arguments) if not isinstance(x, Tensor)]
        self._guard = guard_of(passes.program.tensors_among(arguments))

    def suits(self, arguments: Sequence[Any]) -> bool:
        return (
            _modes() == self._modes
            and all(_form(arguments[at]) == form for at, form in self._others)
            and self._guard(*self.passes.program.tensors_among(arguments))
        )


class Partition:
    """One that runs in PyTorch."""

    def __init__(self, nodes: Nodes, calls: Sequence[fx.Node]) -> None:
        self.nodes, self.calls = nodes, calls

    def run(self, values: Values) -> None:
        self.nodes.run(self.calls, values)


class CompiledPartition(Partition):
    """`run` raises `Lacking`, before it has done anything, if it must be cut."""

    def __init__(self, nodes: Nodes, calls: Sequence[fx.Node]) -> None:
        super().__init__(nodes, calls)
        own = set(calls)
        self.inputs = list({x: None for node in calls for x in node.all_input_nodes if x not in own})
        self.outputs = [node for node in calls if not own.issuperset(node.users)]
        self._dying = nodes.dying_in(calls) - own
        self._habits = Habits(recomputes=name_of(calls[0]) == CHECKPOINT)
        self._cache: collections.OrderedDict[Any, Passes | None] = collections.OrderedDict()
        self._latest: _Latest | None = None
        self._misses: collections.Counter[Hashable] = collections.Counter()

    def run(self, values: Values) -> None:
        arguments = list(map(values.__getitem__, self.inputs))
        passes = None if _is_observed() else self._find(arguments)
        if passes is None or not passes.can_take(arguments):
            return super().run(values)
        try:
            results = passes(arguments)
        except Error as error:  # such as a bad index, for which PyTorch has an exception of its own
            failure = str(error)
        else:
            values.update(zip(self.outputs, results, strict=True))
            for node in self._dying:
                del values[node]
            return None
        super().run(values)
        return logger.warning("a call was made in PyTorch, since its program failed: %s", failure)

    def in_pytorch(self, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        super().run(values)
        return [values[node] for node in self.outputs]

    def _find(self, arguments: Sequence[Any]) -> Passes | None:
        if (latest := self._latest) and latest.suits(arguments):
            return latest.passes
        key = _modes(), *map(_form, arguments)
        with _turns.SHARED.lock:
            self._latest = None
            if key in self._cache:
                self._cache.move_to_end(key)
                if passes := self._cache[key]:
                    self._latest = _Latest(passes, arguments)
                return passes
            self._refuse_varying_numbers(key)
            if len(self._cache) >= CACHED_PROGRAMS and not self._has_recurred(key):
                return None
            passes = self._cache[key] = self._compile(arguments)
            if len(self._cache) > CACHED_PROGRAMS:
                self._cache.popitem(last=False)
            return passes

    def _has_recurred(self, key: Hashable) -> bool:
        if len(self._misses) >= _COUNTED_FORMS:
            self._misses.clear()
        self._misses[key] += 1
        return self._misses[key] % CALLS_TO_REPLACE == 0

    def _refuse_varying_numbers(self, key: Sequence[Any]) -> None:
        def without_numbers(forms: Sequence[Any]) -> list[Any]:
            return [form for form in forms if not isinstance(form, str)]

        rest = without_numbers(key)
        alike = [other for other in self._cache if without_numbers(other) == rest]
        if len(alike) >= VALUES_OF_A_NUMBER:
            varying = {x for at, x in enumerate(self.inputs, 1) if any(o[at] != key[at] for o in alike)}
            users = [node for node in self.calls if not varying.isdisjoint(node.all_input_nodes)]
            raise Lacking(dict.fromkeys(users, "it takes a Python number that keeps changing"))

    @collector_paused()
    def _compile(self, arguments: Sequence[Any]) -> Passes | None:
        """None if PyTorch is to make such calls, as where there are only views."""
        try:
            capture = Capture(self.nodes, self.calls, dict(zip(self.inputs, arguments, strict=True)))
            results = capture.trace(self.outputs)
            if any(map(_has_empty_gradient, (*arguments, *results.leaves))):
                return None
            program = Program(capture, results, arguments)
            return Passes(program, self._habits, self.in_pytorch) if program.outputs else None
        except Lacking:
            raise
        except Exception as error:
            if not isinstance(error, Error):
                report_fault(error)
            logger.debug("%d calls cannot be one program: %s", len(self.calls), error)
            raise blamed(self.calls, error) from None


def partitioned(nodes: Nodes, calls: Sequence[fx.Node], lacking: Container[fx.Node]) -> list[Partition]:
    """A checkpoint is a partition of its own, which keeps no activations."""
    runs = itertools.groupby(calls, lambda node: (node in lacking, name_of(node) == CHECKPOINT and node))
    return [(Partition if lacks else CompiledPartition)(nodes, list(run)) for (lacks, _), run in runs]


def cut(partition: Partition, lacking: Lacking) -> list[Partition]:
    """With no call to blame it is halved, which in the end comes upon the call at fault."""
    nodes, calls = partition.nodes, partition.calls
    if lacking.causes:
        return partitioned(nodes, calls, lacking.causes)
    middle = len(calls) // 2
    return [CompiledPartition(nodes, calls[:middle]), CompiledPartition(nodes, calls[middle:])]
