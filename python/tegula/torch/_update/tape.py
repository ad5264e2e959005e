"""What a step does to tensors that the devices have, and the network that does the same."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tegula.network_model import NetworkModel
from tegula.torch._builder import Builder, Value, numbered
from tegula.torch._graph import Place
from tegula.torch._host import Weight
from tegula.torch._symbols import Sizes
from tegula.torch._update.calls import Call, Form


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory that a tensor and its views share."""

    form: Form
    owner: Weight | None = None  # the parameter that it has most to do with
    source: str | None = None  # the network's input that it starts as
    home: Tensor | None = None  # the host's tensor that it starts as
    lease: Any = None  # or the slot's
    fill: float | None = None  # or the number
    is_written: bool = False
    stand_ins: list[weakref.ref[Tensor]] = field(default_factory=list)

    def living_stand_ins(self) -> list[Tensor]:
        return [x for reference in self.stand_ins if (x := reference()) is not None]


class View(NamedTuple):
    buffer: Buffer
    form: Form
    offset: int = 0


class Tape:
    """Buffers are numbered as the calls meet them, so that two steps that do the same have equal keys."""

    def __init__(self) -> None:
        self.numbers: dict[Buffer, int] = {}
        self.scalars: list[float] = []
        # Each call with its operands, and its first result's number.
        self._entries: list[tuple[Call, tuple[tuple[int, Form, int], ...], int]] = []
        self._outputs: list[tuple[str, int]] = []
        self._inputs: dict[Hashable, str] = {}

    def scalar(self, value: float, use: Hashable) -> str:
        """The input that has this value. Equal ones in one use are shared, as most parameters' are."""
        if (name := self._inputs.get((value, use))) is None:
            name = self._inputs[value, use] = f"scalar/{len(self.scalars)}"
            self.scalars.append(value)
        return name

    def add(self, call: Call, operands: Sequence[View], results: Sequence[Buffer]) -> None:
        numbers, views = self.numbers, []
        for buffer, form, offset in operands:
            views.append((numbers.setdefault(buffer, len(numbers)), form, offset))
        first = len(numbers)
        for buffer in results:
            numbers[buffer] = len(numbers)
        self._entries.append((call, tuple(views), first))

    def add_output(self, name: str, buffer: Buffer) -> None:
        self._outputs.append((name, self.numbers.setdefault(buffer, len(self.numbers))))

    @property
    def key(self) -> Hashable:
        buffers = tuple([(buffer.form, buffer.source) for buffer in self.numbers])
        return tuple(self._entries), buffers, tuple(self._outputs)

    def to_network(self, name: str) -> NetworkModel:
        replay = _Replay(list(self.numbers))
        for call, operands, first in self._entries:
            replay.add(call, operands, range(first, first + len(call.new)))
        b = replay.builder
        for output, number in self._outputs:
            b.node("Identity", [b.cast(replay.whole(number), torch.float32)], [output])
        return b.graph.to_model(name, [output for output, _number in self._outputs], {}, (), {0: "optimizer"})


class _Replay:
    def __init__(self, buffers: list[Buffer]) -> None:
        self.builder = Builder(Sizes({}))
        self.builder.place = Place("a view", "the optimiser's step")
        self._buffers = buffers
        self._values: dict[int, Value] = {}  # in the buffers' own shapes
        self._constants: dict[Call, dict[str, str]] = {}

    def whole(self, number: int) -> Value:
        if number not in self._values:
            b, form, source = self.builder, self._buffers[number].form, str(self._buffers[number].source)
            is_scalar = source.startswith("scalar/")
            b.graph.inputs[source] = torch.float32, () if is_scalar else form.shape
            name = b.name(b.cast(Value(source, (), torch.float32), form.dtype))
            if is_scalar and form.shape:
                name = b.op("Expand", name, b.integers(form.shape))
            self._values[number] = Value(name, form.shape, form.dtype)
        return self._values[number]

    def _rearranged(self, x: Value, old: Form, new: Form) -> Value:
        """Both forms cover the same memory."""
        if old is new:
            return x
        b = self.builder
        stored = b.reshape(b.transpose(x, old.order), [new.shape[axis] for axis in new.order])
        return Value(
            b.transpose(stored, [new.order.index(axis) for axis in range(len(new.shape))]), new.shape, x.dtype
        )

    def _places(self, number: int, form: Form, offset: int) -> Tensor | None:
        """Of a view's elements among its buffer's, or None if it has each of them once."""
        base = self._buffers[number].form
        if form is base or (form.is_dense and base.is_dense and form.count == base.count):
            return None
        places = torch.empty_strided(base.shape, base.strides, dtype=torch.int64).copy_(numbered(base.blank))
        return places.as_strided(form.shape, form.strides, offset).contiguous()

    def _read(self, number: int, form: Form, offset: int) -> str:
        b, x = self.builder, self.whole(number)
        if (places := self._places(number, form, offset)) is None:
            return self._rearranged(x, self._buffers[number].form, form).name
        return b.op("Gather", b.reshape(x, [x.numel()]), places)

    def _write(self, number: int, form: Form, offset: int, name: str) -> None:
        x, base = Value(name, form.shape, form.dtype), self._buffers[number].form
        if (places := self._places(number, form, offset)) is None:
            self._values[number] = self._rearranged(x, form, base)
        else:
            self._values[number] = Value(
                self.builder.overwrite(self.whole(number), places, x), base.shape, x.dtype
            )

    def add(self, call: Call, operands: Sequence[tuple[int, Form, int]], results: Sequence[int]) -> None:
        assert call.graph is not None
        b = self.builder
        if call not in self._constants:
            self._constants[call] = {name: b.name(x) for name, x in call.graph.constants.items()}
        names = self._constants[call] | {str(index): self._read(*view) for index, view in enumerate(operands)}
        for node in call.graph.nodes:
            outputs = [f"{len(b.graph.nodes)}:{index}" for index in range(len(node.outputs))]
            b.graph.add(replace(node, inputs=[x and names[x] for x in node.inputs], outputs=outputs))
            names.update(zip(node.outputs, outputs, strict=True))
        for number, output in zip(results, call.outputs, strict=False):
            form = self._buffers[number].form
            self._values[number] = Value(names[output], form.shape, form.dtype)
        for index, output in zip(call.written, call.outputs[len(results) :], strict=True):
            self._write(*operands[index], names[output])
