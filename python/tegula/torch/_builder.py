"""What an operator's rule builds its nodes with."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from tegula.torch._graph import Graph, Node, Place
from tegula.torch._symbols import Sizes
from tegula.torch._tensors import ONNX_TYPES, device_type


@dataclass(frozen=True)
class Value:
    """A tensor that exists only on the devices. One that is known when compiling is a real `Tensor`."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)


Operand: TypeAlias = Value | Tensor


@dataclass(frozen=True)
class ClassLoss:
    """A mean cross-entropy or negative log-likelihood, which the library can take as a head."""

    kind: str
    scores: str  # with the classes last
    labels: str  # in which -100 is ignored
    count: int
    classes: int


@dataclass(frozen=True)
class Merge:
    """How a value leaves a block that PyTorch may skip: unless the predicate holds, it is the other one."""

    predicate: str
    otherwise: str | None  # None for a constant


class Builder:
    """Its methods take operands or the names of values, and give names."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.graph = Graph()
        self.place = Place()
        self.result: Any = None  # what the operator in hand gives: a nameless value, or a list of them
        self.geometries: tuple[Any, Any] = None, None  # how its first operand and its result lie in memory
        # Each is traced once for all the layers that are alike, and has its constants.
        self.decompositions: dict[str, tuple[fx.Graph, list[Tensor]]] = {}
        self.before_empty: dict[str, list[Value]] = {}  # what each empty value was computed from
        self.blocks: list[tuple[str | None, int | None]] = []
        self.losses: list[Value] = []
        self.mean_losses: set[Value] = set()
        self.marked_losses: list[Value] = []
        self.class_losses: dict[str, ClassLoss] = {}
        self.divisors: dict[str, str] = {}  # of the mean losses whose nodes divide by themselves
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the values that have been operands
        self.windows: dict[Any, tuple[Tensor, dict[str, int] | None]] = {}  # of attention's known masks
        self.parts: dict[str, list[str]] = {}  # of the complex values that were made of their two
        self.replaced: dict[str, Operand] = {}  # the buffers that forward sets to other tensors
        self.cached: dict[str, Value] = {}  # the buffers that forward makes of weights
        self.unknown: dict[str, str] = {}  # gradients that cannot be computed, with the causes
        self.assertions: list[str] = []  # values whose computing fails unless something holds
        self.recomputes = False
        self.segment, self.open_regions = 1, 0  # see `Place.segment`; the regions of `checkpoint`
        self.has_whole_batch = False  # and not one of a step's micro-batches
        # For `_anchors`: the inputs, weights and results by the user's names, and what makes those.
        self.named: dict[str, Value] = {}
        self.scope, self.uses = "", collections.Counter[str]()
        # For `_traps`: whether they are wanted, and the values that belong to the backward pass.
        self.has_traps, self.backward = False, set[str]()
        self.guards: tuple[str, ...] = ()  # of the nodes that are added
        self.merges: dict[str, Merge] = {}
        self.unstacked: dict[str, list[str]] = {}  # the matrices of each stack that has been split
        self.lengths: dict[int, dict[int, Operand]] = {}  # of the outputs' axes that depend on values

    @property
    def dtype(self) -> torch.dtype:
        """That of the operator's first result."""
        return self._first_result().dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._first_result().shape

    def _first_result(self) -> Value:
        return self.result[0] if isinstance(self.result, list) else self.result

    def name(self, x: Operand | str) -> str:
        if isinstance(x, Tensor):
            return self.graph.add_constant(x)
        if isinstance(x, Value):
            self.shapes[x.name] = x.shape
        return x if isinstance(x, str) else x.name

    def node(
        self, op_type: str, inputs: Sequence[Any], outputs: int | list[str], **attributes: Any
    ) -> list[str]:
        if isinstance(outputs, int):
            outputs = [f"{op_type}:{len(self.graph.nodes)}:{index}" for index in range(outputs)]
        names = [None if x is None else self.name(x) for x in inputs]
        self.graph.add(Node(op_type, names, outputs, attributes, self.place, self.guards))
        return outputs

    @contextlib.contextmanager
    def guarded_by(self, guards: tuple[str, ...]) -> Iterator[None]:
        before, self.guards = self.guards, guards
        try:
            yield
        finally:
            self.guards = before

    def op(self, op_type: str, *inputs: Operand | str | None, **attributes: Any) -> str:
        return self.node(op_type, inputs, 1, **attributes)[0]

    def integers(self, numbers: Sequence[int] | int) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64)

    def cast(self, x: Any, dtype: torch.dtype | None = None) -> Any:
        """Gives an operand, a name or a number the result's type, or another. None stays None."""
        dtype = dtype or self.dtype
        held = device_type(dtype)
        if x is None or (isinstance(x, Value) and x.dtype == dtype):
            return x
        if not isinstance(x, Value | str):
            return (x if isinstance(x, Tensor) else torch.tensor(x, dtype=_number_type(x))).to(dtype).to(held)
        if isinstance(x, Value) and x.dtype.is_floating_point and dtype == torch.uint8:
            x = self.cast(x, torch.int64)  # from which it wraps, where a real would saturate
        if isinstance(x, str) or device_type(x.dtype) != held:
            x = self.op("Cast", x, to=ONNX_TYPES[held])
        return self.wrap(x, dtype)

    def wrap(self, x: Operand | str, dtype: torch.dtype) -> Any:
        """The devices hold int8 and int16 as int32, which does not overflow where they would."""
        if dtype not in (torch.int8, torch.int16):
            return x
        half, whole = (torch.tensor(-torch.iinfo(dtype).min * n, dtype=torch.int32) for n in (1, 2))
        return self.op("Sub", self.op("Mod", self.op("Add", x, half), whole), half)

    def with_zero_gradient(self, y: Operand | str, operands: Sequence[Any]) -> Any:
        """`y`, whose gradient for these operands is zero. Unlike none, that lets their weights decay.
        They must broadcast to its shape."""
        for x in operands:
            if isinstance(x, Value) and x.dtype.is_floating_point and self.dtype.is_floating_point:
                y = self.op("Where", torch.tensor(False), self.cast(x), y)
        return y

    def reshape(self, x: Operand | str, shape: Sequence[int] | None = None) -> str:
        """To the result's shape, or another."""
        shape = self.shape if shape is None else tuple(shape)
        if not isinstance(x, str) and tuple(x.shape) == shape:
            return self.name(x)
        return self.op("Reshape", x, self.integers(shape), allowzero=1)

    def with_axis(self, x: Operand) -> str:
        """PyTorch takes a scalar as having one axis."""
        return self.reshape(x, x.shape or [1])

    def expand(self, x: Operand | str) -> str:
        """To the result's shape."""
        if not isinstance(x, str) and tuple(x.shape) == self.shape:
            return self.name(x)
        return self.op("Expand", x, self.integers(self.shape))

    def transpose(self, x: Operand | str, order: Sequence[int]) -> str:
        return self.name(x) if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def overwrite(self, x: Operand, places: Tensor, source: Operand) -> str:
        """`x`, with `source` at the places that an integer tensor of its shape numbers in row-major order."""
        places = places.reshape(-1)
        if torch.equal(places, torch.arange(x.numel())):
            return self.reshape(source, x.shape)
        if not places.numel():
            return self.name(x)
        axis, sizes, chosen = _as_slices(x, places)
        updates = self.reshape(source, [*sizes[:axis], len(chosen), *sizes[axis + 1 :]])
        written = self.op(
            "ScatterND", self.reshape(x, sizes), chosen[:, None], updates, **{"tegula.axis": axis}
        )
        return self.reshape(written, x.shape)


def _as_slices(x: Operand, places: Tensor) -> tuple[int, Sequence[int], Tensor]:
    """An axis, a shape for x, and indices along that axis that name these places: few, if they are whole
    slices."""
    for axis, size in enumerate(x.shape):
        count, rest = divmod(len(places) * size, x.numel())
        inner = math.prod(x.shape[axis + 1 :])
        chosen = places[: count * inner : inner] // inner % size
        if not rest and torch.equal(numbered(x).index_select(axis, chosen).flatten(), places):
            return axis, x.shape, chosen
    return 0, [x.numel()], places


def _number_type(number: float) -> torch.dtype:
    return torch.float64 if isinstance(number, float) else torch.int64


def numbered(x: Operand) -> Tensor:
    """Each element's place in row-major order."""
    return torch.arange(x.numel()).reshape(x.shape)
