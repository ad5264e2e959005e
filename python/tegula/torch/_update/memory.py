"""Which of a step's tensors are the devices', and where each lies among the tape's buffers."""

import sys
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tegula.errors import UnsupportedError
from tegula.torch._host import Weight, refresh
from tegula.torch._update.calls import NO_AXES, Call, Form, form_of
from tegula.torch._update.tape import Buffer, Tape, View

VIEW = "_tegula_view"  # a stand-in's attribute


def address(x: Tensor) -> int:
    return torch._C._storage_address(x) if torch._C._has_storage(x) else 0


def held_form(x: Tensor) -> Form:
    return form_of(x.shape, x.stride(), torch.float32 if x.dtype == torch.float64 else x.dtype)


def _weight_form(x: Tensor) -> Form:
    """Weights are f32 on the devices, so that is what a step sees."""
    return form_of(x.shape, x.stride(), torch.float32)


@dataclass
class Parameters:
    """A program's tensors, by name."""

    trained: Mapping[str, Weight]  # those that get a gradient
    others: Mapping[str, Weight]
    changing: Collection[str]  # of the others, those that forward changes


def _line() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tegula.", "torch._tensor")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(f"the optimiser's step cannot be compiled at {_line()}: {cause}")


class Memory:
    def __init__(
        self, parameters: Parameters, leases: Mapping[int, Any], state: Sequence[tuple[Tensor, Any]]
    ) -> None:
        """`leases` are by their storages, and `state` has the state's tensors with their parameters."""
        self.tape = Tape()
        self.buffers: list[Buffer] = []  # all but the weights' and the scalars'
        self.weights: dict[int, Buffer] = {}  # by the parameters' ids
        self.gradients: dict[int, Tensor | None] = {}  # likewise
        self.overwritten: dict[int, tuple[Tensor, Any]] = {}  # the host's tensors, with their old values
        self.sparse: set[int] = set()  # the ids of the parameters whose gradients say that they are
        self._parameters, self._leases = parameters, leases
        self.homes = {id(lease.home) for lease in leases.values()}
        self._state = {id(x): parameter for x, parameter in state}
        self._scalars: dict[Hashable, View] = {}
        # Each buffer with the offset of its first element.
        self._by_storage: dict[int, list[tuple[int, Buffer]]] = {}
        self.views: dict[int, View] = {}  # of the weights and the homes, by their ids
        with torch._C.DisableTorchFunction():
            # The state's tensors of one element, such as counts of steps, while they are the host's.
            self.counters = {id(x): x for x, _parameter in state if x.numel() == 1 and not x._is_view()}
            self._counter_on = {address(x): key for key, x in self.counters.items()}
            self.overwritten |= {key: (x, x.item()) for key, x in self.counters.items()}
            self._others = {
                address(w.tensor): name for name, w in parameters.others.items() if w.tensor.numel()
            }
            for name, weight in parameters.trained.items():
                buffer = self.weights[id(weight.tensor)] = Buffer(
                    _weight_form(weight.tensor), weight, f"weight/{name}"
                )
                self.views[id(weight.tensor)] = View(buffer, buffer.form)
                self._by_storage.setdefault(address(weight.tensor), []).append(
                    (weight.tensor.storage_offset(), buffer)
                )

    def find(self, x: Tensor) -> View | None:
        """Its place among the buffers that there are so far."""
        if (view := x.__dict__.get(VIEW)) is not None:
            return view
        if (view := self.views.get(id(x))) is not None:
            return view
        if not (candidates := self._by_storage.get(address(x))) or not x.numel():
            return None
        form, first = held_form(x), x.storage_offset()
        for offset, buffer in candidates:
            if offset <= first and first + form.extent <= offset + buffer.form.extent:
                return View(buffer, form_of(form.shape, form.strides, buffer.form.dtype), first - offset)
        if any(first < offset + b.form.extent and offset < first + form.extent for offset, b in candidates):
            raise refusal("a tensor lies across several parameters; update each parameter itself")
        return None

    def view(self, x: Tensor) -> View | None:
        """None for one of the host's. A tensor of one element is the host's until a step writes it."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.find(x) or self._first_view(x)

    def _first_view(self, x: Tensor) -> View | None:
        lease = self._leases.get(address(x))
        if lease is not None and id(lease.slot.weight.tensor) in self.weights:
            self._add_real(lease.home, Buffer(lease.form, lease.slot.weight, lease=lease))
        elif (
            (owner := self.weights.get(id(self._state.get(id(x)))))
            and x.numel() > 1
            and x.is_floating_point()
        ):
            self.adopt(x, owner.owner)
        else:
            return None
        return self.find(x)

    def _add_real(self, home: Tensor, buffer: Buffer) -> None:
        self.buffers.append(buffer)
        self._by_storage[address(home)] = [(0, buffer)]
        self.views[id(home)] = View(buffer, buffer.form)
        if buffer.home is not None:
            self.counters.pop(self._counter_on.get(address(home), 0), None)

    def adopt(self, x: Tensor, owner: Weight | None) -> None:
        """Takes all of a host tensor's storage."""
        if x.layout != torch.strided or x.is_complex():
            raise refusal("a tensor is sparse or complex")
        if self.find(x) is None:
            refresh([x])
            is_whole = held_form(x).is_dense and x.nbytes == x.untyped_storage().nbytes()
            home = x if is_whole else x.new_empty(0).set_(x.untyped_storage())
            buffer = Buffer(held_form(home), owner, home=home)
            if buffer.form.count == 1:
                buffer.source = self.tape.scalar(float(home), buffer)
            self._add_real(home, buffer)

    def stand_in(self, view: View) -> Tensor:
        x = view.form.blank.detach()
        x.__dict__[VIEW] = view
        view.buffer.stand_ins.append(weakref.ref(x))
        return x

    def new_input(self, role: str, weight: Buffer) -> Tensor:
        buffer = Buffer(weight.form, weight.owner, role + str(weight.source).removeprefix("weight"))
        self.buffers.append(buffer)
        return self.stand_in(View(buffer, buffer.form))

    def gradient(self, x: Tensor) -> Tensor | None:
        if id(x) not in self.gradients and id(x) in self.weights:
            self.gradients[id(x)] = self.new_input("gradient", self.weights[id(x)])
        return self.gradients.get(id(x))

    def is_fixed_weight(self, x: Tensor) -> bool:
        name = self._others.get(address(x))
        if name in self._parameters.changing:
            raise refusal(f"it uses '{name}', which forward changes; do that between calls")
        return name is not None

    def refuse_change(self, x: Tensor) -> None:
        if name := self._others.get(address(x)):
            raise refusal(f"it changes '{name}', which has no gradient; do that between calls")

    def note_host_write(self, x: Tensor) -> None:
        self.refuse_change(x)
        refresh([x])
        if id(x) not in self.overwritten:
            self.overwritten[id(x)] = x, x.detach().clone()

    def redirect(self, stand_ins: list[Tensor], buffer: Buffer) -> None:
        for x in stand_ins:
            view = x.__dict__[VIEW]
            view.buffer.stand_ins = [other for other in view.buffer.stand_ins if other() is not x]
            x.__dict__[VIEW] = view._replace(buffer=buffer)
            buffer.stand_ins.append(weakref.ref(x))

    def _scalar(self, value: float, form: Form, call: Call, index: int) -> View:
        key = value, call.name, index, form
        if (view := self._scalars.get(key)) is None:
            view = self._scalars[key] = View(Buffer(form, source=self.tape.scalar(value, key[1:])), form)
        return view

    def from_host(self, x: Any, call: Call, index: int, owner: Weight | None) -> Any:
        if not isinstance(x, Tensor):
            return self._scalar(float(x), NO_AXES, call, index)
        if index in call.written:
            self.refuse_change(x)
        elif self.is_fixed_weight(x):
            x = x.clone()
        if x.numel() == 1 and index not in call.written:
            refresh([x])
            return self._scalar(float(x), held_form(x), call, index)
        self.adopt(x, owner)
        return self.find(x)
