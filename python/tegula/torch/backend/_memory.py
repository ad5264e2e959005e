"""Tensors as a program reads and writes them: dense, in any order of their axes."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

# The allocator keeps smaller blocks by itself. It gives larger ones back to the system, and touching their
# pages again takes longer than filling them.
_LEAST_KEPT_BYTES = 1 << 16
_MOST_KEPT = 2  # one that the user still has, such as a gradient that is being added to, and one to write


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    order: tuple[int, ...]  # of the axes in memory
    dtype: torch.dtype

    @staticmethod
    def nearest(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> "Layout":
        """With these very strides, if they are dense."""
        moved = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
        by_stride = iter(sorted(moved, key=lambda axis: -strides[axis]))
        order = tuple(next(by_stride) if axis in moved else axis for axis in range(len(shape)))
        dense = [math.prod(shape[later] for later in order[order.index(a) + 1 :]) for a in range(len(shape))]
        is_dense = all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))
        return Layout(tuple(shape), tuple(strides if is_dense else dense), order, dtype)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    @functools.cached_property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_worth_keeping(self) -> bool:
        return self.bytes >= _LEAST_KEPT_BYTES

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")

    def holding(self, x: Tensor) -> Tensor:
        """`x`, or a copy if it lies otherwise."""
        lies_so = x.stride() == self.strides or x.permute(self.order).is_contiguous()
        has_elements = not x.is_neg() and not x._is_zerotensor()
        return x if lies_so and has_elements and x.dtype is self.dtype else self.empty().copy_(x.detach())


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells in one call that some tensors have the classes, types, shapes, strides and flags of these. It may
    also deny it, as for one that is given twice."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _use_of(storages: list[torch.UntypedStorage], index: int) -> tuple[int, ...]:
    """Who refers to a storage, in C++ and in Python, and where it is, which sharing it changes."""
    storage = storages[index]
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage), storage.data_ptr()


class Spares:
    """The memory of one result of a program. It is used again once nothing else refers to it."""

    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []
        self._unused: list[tuple[int, ...]] = []

    def take(self, layout: Layout) -> Tensor:
        if not layout.is_worth_keeping:
            return layout.empty()
        size, storages = layout.bytes, self._storages
        index = next((i for i in range(len(storages)) if _use_of(storages, i) == self._unused[i]), None)
        if index is None or storages[index].nbytes() != size:
            if index is not None or len(storages) == _MOST_KEPT:
                del storages[index or 0], self._unused[index or 0]
            index = len(storages)
            storages.append(torch.UntypedStorage(size, device="cpu"))
            self._unused.append(_use_of(storages, index))
        tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
        return tensor.set_(storages[index], 0, layout.shape, layout.strides)  # type: ignore[call-overload]
