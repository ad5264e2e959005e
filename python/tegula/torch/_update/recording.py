"""One run of an optimiser's Python, which is undone unless the devices then make the step."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tegula.torch._host import Weight, recording_step
from tegula.torch._update.memory import Memory, Parameters, address
from tegula.torch._update.recorder import Recorder
from tegula.torch._update.slots import Lease, Placement, Slots, make_real
from tegula.torch._update.substitutes import substituting
from tegula.torch._update.tape import Buffer


def _with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """With those that it wraps, as Lookahead does."""
    parts = (x for value in vars(optimizer).values() for x in (value if type(value) is list else [value]))
    return [optimizer, *(x for x in parts if isinstance(x, Optimizer) and x is not optimizer)]


def _entries(optimizers: Sequence[Optimizer]) -> Iterator[tuple[Any, dict[Any, Any], Any]]:
    """Each tensor of the state, as its parameter, its dictionary and its key there."""
    for optimizer in optimizers:
        for parameter, entry in optimizer.state.items():
            if isinstance(entry, dict):
                yield from ((parameter, entry, key) for key, x in entry.items() if isinstance(x, Tensor))


class _Snapshot:
    """The optimisers' dictionaries, for a step that is not made after all."""

    def __init__(self, optimizers: Sequence[Optimizer], slots: Slots) -> None:
        tables: list[Any] = []
        for optimizer in optimizers:
            entries = [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
            tables += vars(optimizer), optimizer.state, *optimizer.param_groups, *entries
        leases = {id(lease.home): lease for lease in slots.leases.values()}
        self._tables = [
            (table, [(key, leases.get(id(x), x)) for key, x in table.items()]) for table in tables
        ]

    def restore(self, memory: Memory) -> None:
        for table, items in self._tables:
            table.clear()
            table.update((key, x.home if isinstance(x, Lease) else x) for key, x in items)
        for x, old in reversed(memory.overwritten.values()):
            x.detach()[...] = old
        for buffer in memory.buffers:
            if buffer.living_stand_ins():
                make_real(buffer, None).zero_()


def _widened_state(optimizers: Sequence[Optimizer], slots: Slots) -> list[tuple[Tensor, Any]]:
    """`load_state_dict` casts the state to its weight's type, and it goes on as f32, like the weight."""
    state = []
    with torch._C.DisableTorchFunction():
        for parameter, entry, key in _entries(optimizers):
            is_half = entry[key].dtype in (torch.float16, torch.bfloat16)
            if (
                is_half
                and address(entry[key]) not in slots.leases
                and entry[key].dtype == getattr(parameter, "dtype", None)
            ):
                entry[key] = entry[key].float()
            state.append((entry[key], parameter))
    return state


class Recording:
    def __init__(self, optimizer: Optimizer, parameters: Parameters, slots: Slots) -> None:
        self._optimizers, self._parameters, self._slots = _with_inner(optimizer), parameters, slots
        self._memory = Memory(parameters, slots.leases, _widened_state(self._optimizers, slots))
        self._snapshot = _Snapshot(self._optimizers, slots)
        self.tape = self._memory.tape
        try:
            with (
                torch.compiler.set_stance("force_eager"),  # a step may compile its own helpers
                recording_step(),
                substituting(self._memory, self._optimizers),
                Recorder(self._memory),
            ):
                optimizer.step()
            self._memory.gradients.clear()
            with torch._C.DisableTorchFunctionSubclass():
                self.placement = self._place()
        except BaseException:
            self.end(is_made=False)
            raise

    def _place(self) -> Placement:
        memory = self._memory
        named: list[tuple[Buffer, Weight, Any]] = []
        for parameter, entry, key in _entries(self._optimizers):
            if id(parameter) in memory.weights and (view := memory.find(entry[key])):
                named.append((view.buffer, Weight.of(parameter), key))
        placement = Placement(self._slots, memory, named)
        placement.complete_tape({weight: name for name, weight in self._parameters.trained.items()})
        return placement

    def end(self, is_made: bool) -> None:
        self._memory.gradients.clear()
        with torch._C.DisableTorchFunctionSubclass():
            leases = self.placement.commit() if is_made else []
            if not is_made:
                self._snapshot.restore(self._memory)
            for weight in self._memory.weights.values():
                if weight.owner and weight.living_stand_ins():
                    make_real(weight, weight.owner.tensor)
        self._slots.lend(leases)
