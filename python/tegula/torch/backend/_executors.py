"""The executors that all programs share.

An executor has one arena, where a forward pass leaves its activations. A pass takes an executor that holds
none, so they are not copied, and there are as many arenas as there have been passes open at once."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tegula import _turns
from tegula._library import Handle, check, decode, ffi, lib, result
from tegula.arrays import ArrayList
from tegula.executor import Executor
from tegula.network_model import NetworkModel
from tegula.options import Machine, Options
from tegula.state import Variable
from tegula.torch.backend._openmp import while_threads_sleep

# With more passes open, as of a cell that is called in a loop, activations are copied out of an arena.
_MOST_EXECUTORS = 128
_CACHED_PROGRAMS = 512  # by an executor, which also drops a program once its partition has
_LONG_SECONDS = 300e-6  # a shorter call would not repay putting PyTorch's threads to sleep

_all: list["weakref.ref[_Shared]"] = []


class _Shared:
    def __init__(self, model: NetworkModel, options: Options, threads: int) -> None:
        machine = Machine(worker_count=threads, ranks=None)
        self.executor = Executor(model, options, machine=machine, cached_programs=_CACHED_PROGRAMS)
        self.threads, self.selected = threads, options
        self.resident: Callable[[], Handle | None] = lambda: None
        _all[:] = [*(each for each in _all if each()), weakref.ref(self)]

    def suits(self, threads: int) -> bool:
        return self.threads == threads and self.executor.handle.forks == _turns.forks

    @property
    def is_free(self) -> bool:
        activations = self.resident()
        return activations is None or not activations.is_open


class Activations(Handle):
    def __init__(self, pointer: Any, shared: _Shared, seed: int | None) -> None:
        super().__init__(pointer, lib.tg_activations_release, _turns.SHARED)
        self.depend_on(shared, "executor")
        self.shared, self.seed = shared, seed
        shared.resident = weakref.ref(self)

    def need(self, weight: Variable) -> bool:
        """Whether the backward pass reads it."""
        return bool(result("bool", lib.tg_activations_need_weight, self.pointer, weight.pointer))


class Runner:
    """Runs a model under some options. Its caller has the turn of `_turns.SHARED`."""

    def __init__(self, model: NetworkModel, options: Options) -> None:
        """Compiles."""
        self._model, self._options = model, options
        self._homes: list[_Shared] = []  # that have compiled it
        self._seconds: dict[Any, float] = {}  # of each entry point's last call
        self._outputs, self._count = ffi.new("tg_array **"), ffi.new("int32_t *")
        self._select()

    def _find(self, threads: int) -> _Shared:
        for home in self._homes:
            if home.suits(threads) and home.is_free:
                return home
        homes = [shared for shared in self._homes if shared.suits(threads)]
        others = [shared for each in _all if (shared := each()) and shared.suits(threads)]
        if free := next((shared for shared in others if shared.is_free), None):
            return free
        if len(others) < _MOST_EXECUTORS:
            return _Shared(self._model, self._options, threads)
        return (homes or others)[-1]

    def _select(self) -> _Shared:
        shared = self._find(torch.get_num_threads())
        if shared.selected is not self._options:
            shared.executor.select(self._model, self._options)
            shared.selected = self._options
        if shared not in self._homes:
            self._homes.append(shared)
        return shared

    def _run(
        self, entry: Any, shared: _Shared, seed: int | None, outputs: ArrayList, *arguments: Any
    ) -> None:
        executor = shared.executor
        if seed is not None:
            executor.progress = {"seed": seed, "steps": 0}
        threads = shared.threads if self._seconds.get(entry, _LONG_SECONDS) >= _LONG_SECONDS else 1
        check(lib.tg_executor_place_outputs(executor.pointer, outputs.pointer, outputs.count))
        start = time.perf_counter()
        check(while_threads_sleep(threads, entry, executor.pointer, *arguments, self._outputs, self._count))
        self._seconds[entry] = time.perf_counter() - start

    def infer(self, inputs: ArrayList, outputs: ArrayList, seed: int | None) -> None:
        self._run(lib.tg_executor_call, self._select(), seed, outputs, inputs.pointer, inputs.count, ffi.NULL)

    def forward(self, inputs: ArrayList, outputs: ArrayList, seed: int | None) -> Activations:
        shared, made = self._select(), ffi.new("tg_activations **")
        self._run(lib.tg_executor_forward, shared, seed, outputs, inputs.pointer, inputs.count, made)
        return Activations(made[0], shared, seed)

    def backward(self, activations: Activations, upstream: ArrayList, gradients: ArrayList) -> set[str]:
        """Gives the names of the gradients that it has written."""
        arguments = activations.pointer, upstream.pointer, upstream.count
        self._run(lib.tg_executor_backward, activations.shared, activations.seed, gradients, *arguments)
        return {decode(array.name) for array in self._outputs[0][0 : self._count[0]]}
