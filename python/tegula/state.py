"""State that outlives programs, as tegula/state.h describes it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tegula._library import Arena, Handle, check, decode, encode, ffi, lib, result
from tegula._turns import SHARED, in_turn
from tegula.arrays import Array, array_fields, shape_fields, view


class Variable(Handle):
    """An f32 tensor that several networks may have as a weight. It knows which copy is the newest."""

    _is_slot = False

    def __init__(self, value: ArrayLike) -> None:
        """Copies the value."""
        arena, value = Arena(), np.asarray(value, np.float32)
        array = arena.array("tg_array", [array_fields(arena, "a variable", value)])
        pointer = result("tg_variable *", lib.tg_variable_create, array, lib.TG_VARIABLE_OWN)
        super().__init__(pointer, lib.tg_variable_release, SHARED)
        self.shape = value.shape

    def _sibling(self, borrowed: Any, shape: Sequence[int] | None = None) -> "Variable":
        other = Variable.__new__(Variable)
        Handle.__init__(other, lib.tg_variable_retain(borrowed), lib.tg_variable_release, SHARED)
        other.shape, other._is_slot = self.shape if shape is None else tuple(shape), True
        return other

    def _view(self) -> Array:
        array = ffi.new("tg_array *")
        check(lib.tg_variable_read(self.pointer, array))
        return view(array, self)

    @in_turn
    def read(self) -> Array:
        """The newest values. A weight's are the host's copy itself; after an edit, call `mark_written`."""
        return self._view().copy() if self._is_slot else self._view()

    @in_turn
    def write(self, values: ArrayLike) -> None:
        """Every executor takes them at its next call."""
        values = np.broadcast_to(np.asarray(values, np.float32), self.shape)
        self.mark_written()  # first, so that nothing is downloaded
        self._view()[...] = values

    @in_turn
    def mark_written(self) -> None:
        lib.tg_variable_mark_written(self.pointer)

    @property
    @in_turn
    def is_stale(self) -> bool:
        return lib.tg_variable_is_stale(self.pointer)

    @property
    @in_turn
    def gradient(self) -> "Variable | None":
        """What `Executor.backward` has added up since the last `update`."""
        gradient = lib.tg_variable_gradient(self.pointer)
        return self._sibling(gradient) if gradient else None


class InPlaceVariable(Variable):
    """One that programs use in the caller's dense f32 memory, which must be there whenever one runs."""

    def __init__(self, shape: Sequence[int], address: int) -> None:
        fields = {"type": lib.TG_F32, "shape": shape_fields(shape), "data": ffi.cast("void *", address)}
        array = ffi.new("tg_array *", fields)
        pointer = result("tg_variable *", lib.tg_variable_create, array, lib.TG_VARIABLE_IN_PLACE)
        Handle.__init__(self, pointer, lib.tg_variable_release, SHARED)
        self.shape = tuple(shape)

    @in_turn
    def set_gradient(self, gradient: "InPlaceVariable") -> None:
        check(lib.tg_variable_set_gradient(self.pointer, gradient.pointer))


class InPlaceVariables:
    """Handles many in each call, with no Python for each. The caller has the turn, which must last until the
    program has run."""

    def __init__(self, variables: Sequence[InPlaceVariable]) -> None:
        self._variables, self._pointers = variables, [x.pointer for x in variables]
        self._addresses: list[int] = []
        self._slots = ffi.new("uintptr_t[]", len(variables))
        self._elements = ffi.cast("float **", self._slots)[0 : len(variables)]

    def move(self, addresses: list[int]) -> None:
        if addresses != self._addresses:
            self._slots[0 : len(addresses)] = self._addresses = addresses
            check(next(filter(None, map(lib.tg_variable_move, self._pointers, self._elements)), 0))

    def have_gradients(self) -> list[bool]:
        return list(map(bool, map(lib.tg_variable_gradient, self._pointers)))


class OptimizerState(Handle):
    """Each weight's named slots and count of updates. Executors that are given one share it."""

    def __init__(self) -> None:
        pointer = result("tg_optimizer_state *", lib.tg_optimizer_state_create)
        super().__init__(pointer, lib.tg_optimizer_state_release, SHARED)

    @in_turn
    def slot_names(self, weight: Variable) -> list[str]:
        names = (lib.tg_optimizer_state_slot_name(self.pointer, weight.pointer, i) for i in itertools.count())
        return [decode(name) for name in itertools.takewhile(bool, names)]

    @in_turn
    def slot(self, weight: Variable, name: str, shape: Sequence[int] | None = None) -> Variable:
        """One that the weight lacks is added, as zeros. Its shape is the weight's, unless one is given."""
        sizes = ffi.new("tg_shape *", shape_fields(weight.shape if shape is None else shape))
        arguments = self.pointer, weight.pointer, encode(name), sizes
        return weight._sibling(result("tg_variable *", lib.tg_optimizer_state_shaped_slot, *arguments), shape)

    @in_turn
    def steps(self, weight: Variable) -> int:
        return lib.tg_optimizer_state_steps(self.pointer, weight.pointer)

    @in_turn
    def set_steps(self, weight: Variable, steps: int) -> None:
        check(lib.tg_optimizer_state_set_steps(self.pointer, weight.pointer, steps))

    @in_turn
    def reset(self) -> None:
        lib.tg_optimizer_state_reset(self.pointer)
