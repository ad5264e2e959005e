"""Tensors that share their memory, which a variable of the library's cannot."""

import array
import collections
import functools
import gc
import itertools
import sys
import traceback
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tegula.errors import UnsupportedError
from tegula.torch._watch import span

SMALL = 64 * 1024  # bytes, which are compared in about a microsecond
# Bytes, whose download at each step costs more than one search of the collector's objects.
_LARGE = 16 * 2**20
_OLDEST = 2  # of the collector's generations
_PLAIN = {id(Tensor), id(nn.Parameter)}
_BUFFERS = bytearray, array.array
_CONTAINERS = dict, tuple
_HOLDERS = np.ndarray, *_CONTAINERS, *_BUFFERS


def _bytes(marks: np.ndarray, tensor: Tensor, origin: int) -> np.ndarray:
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return np.ndarray(
        (*tensor.shape, tensor.itemsize), bool, marks, tensor.data_ptr() - origin, (*strides, 1)
    )


def _overlaps(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Columns of one matrix lie among each other, but do not overlap."""
    spans = sorted((x.data_ptr(), span(x)[1], name) for name, x in tensors.items() if x.is_cpu and x.numel())
    for index, (start, size, first) in enumerate(spans):
        for other, its_size, second in itertools.islice(spans, index + 1, None):
            if other >= start + size:
                break
            marks = np.zeros(max(size, other + its_size - start), bool)
            _bytes(marks, tensors[first], start)[...] = True
            if _bytes(marks, tensors[second], start).any():
                yield first, second


def refuse_sharing(tensors: Mapping[str, Tensor], changing: Collection[str]) -> None:
    """`tensors` are all that a program reads."""
    with torch._C.DisableTorchFunctionSubclass():
        for pair in _overlaps(tensors):
            if pair[0] in changing or pair[1] in changing:
                raise UnsupportedError(
                    f"'{pair[0]}' and '{pair[1]}' share their memory, and would be trained apart; use one "
                    "parameter in both places, and take its transpose or slice in forward"
                )


def mapped_files() -> list[range]:
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split() for line in maps]
    return [range(*(int(end, 16) for end in row[0].split(b"-"))) for row in rows if row[4] != b"0"]


def _users(storage: torch.UntypedStorage) -> int:
    """How many tensors are on it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def _is_own_array(x: object) -> bool:
    while isinstance(x, np.ndarray) and x.base is not None:
        x = x.base
    return not isinstance(x, Tensor)


def _unlisted(objects: Iterable[Any]) -> Iterator[Any]:
    """The collector lists neither arrays nor the containers that hold nothing else."""
    holders = (x for x in objects if issubclass(type(x), _HOLDERS))
    return (x for x in holders if not (issubclass(type(x), _CONTAINERS) and gc.is_tracked(x)))


def _parts(x: Any) -> list[Any]:
    if issubclass(type(x), np.ndarray):
        return [x.base, *(np.asarray(x).flat if x.dtype == object else ())]
    return gc.get_referents(x)


def _kept_memory() -> list[range]:
    """That of the script's arrays and buffers, other than tensors' own."""
    stacks = (traceback.walk_stack(top) for top in sys._current_frames().values())
    frames = (f for f, _line in itertools.chain(*stacks) if f.f_globals.get("__package__") != __package__)
    held = gc.get_referents(*gc.get_objects()) + [x for frame in frames for x in frame.f_locals.values()]
    found: dict[int, Any] = {}
    while new := {id(x): x for x in _unlisted(held) if id(x) not in found}:
        found |= new
        held = [part for x in new.values() for part in _parts(x)]
    arrays = [x for x in found.values() if issubclass(type(x), np.ndarray) and _is_own_array(x)]
    arrays += [np.frombuffer(x, np.uint8) for x in found.values() if issubclass(type(x), _BUFFERS)]
    return [range(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays]


def exposed(tensors: Mapping[str, Tensor]) -> set[str]:
    """Those that can be written without using them: through another tensor, NumPy or another process."""
    with torch._C.DisableTorchFunctionSubclass():
        storages = {name: x.untyped_storage() for name, x in tensors.items() if x.is_cpu}
        owners = collections.Counter(storage._cdata for storage in storages.values())
        names = {name for pair in _overlaps(tensors) for name in pair}
    files = functools.cache(mapped_files)
    for name, storage in storages.items():
        has_alias = _users(storage) > owners[storage._cdata]
        # Memory that NumPy lends cannot be resized. Nor can a mapped checkpoint's, which nobody edits.
        is_lent = not storage.resizable() and not any(storage.data_ptr() in file for file in files())
        if has_alias or is_lent or storage.is_shared():
            names.add(name)
    return names


class Aliases:
    """Finds the tensors on a storage, such as those of an earlier `state_dict`. PyTorch only counts them, so
    they are sought among the collector's objects, the youngest first."""

    def __init__(self) -> None:
        self._found: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._held: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by no array
        self._searched: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # for their holders
        self._borrowed = weakref.WeakKeyDictionary[torch.UntypedStorage, bool]()  # from an array that is kept
        self._hidden: dict[int, int] = {}  # by storage, those that Python lacks, such as autograd's

    def of(self, tensors: Collection[Tensor]) -> list[list[Tensor]]:
        """Each list starts with the tensor itself."""
        with torch._C.DisableTorchFunction():
            storages = [x.untyped_storage() for x in tensors]
            groups = {storage._cdata: dict[int, Tensor]() for storage in storages}

            def add(candidates: Iterable[Tensor]) -> dict[int, int]:
                for x in filter(torch._C._has_storage, candidates):
                    if (group := groups.get(torch._C._storage_address(x))) is not None:
                        group[id(x)] = self._found[id(x)] = x
                return {s._cdata: _users(s) - len(groups[s._cdata]) for s in storages}

            missing = add([*tensors, *self._found.values()])
            for generation in range(_OLDEST + 1):  # the oldest takes a tenth of a second
                excused = self._hidden if generation == _OLDEST else {}
                if any(count > excused.get(key, 0) for key, count in missing.items()):
                    missing = add(x for x in gc.get_objects(generation) if id(type(x)) in _PLAIN)
        self._hidden = {key: count for key, count in (self._hidden | missing).items() if count}
        members = (groups[storage._cdata].values() for storage in storages)
        return [[x, *(y for y in group if y is not x)] for x, group in zip(tensors, members, strict=True)]

    def seen_outside(self, groups: Sequence[Sequence[Tensor]]) -> list[bool]:
        """For each list that `of` gave, whether another process or a NumPy array may read its memory. An
        array marks a storage as not resizable, and keeps an alias that is in no dictionary."""
        with torch._C.DisableTorchFunction():
            storages = [group[0].untyped_storage() for group in groups]
            lent = [group for group, s in zip(groups, storages, strict=True) if not s.resizable()]
            suspects = {id(x): x for group in lent for x in group[1:] if type(x) is Tensor}
            for generation in range(_OLDEST + 1):
                suspects = {key: x for key, x in suspects.items() if key not in self._held}
                if suspects and (generation < _OLDEST or self._is_worth_searching(suspects.values())):
                    tables = (x for x in gc.get_objects(generation) if issubclass(type(x), dict))
                    members = gc.get_referents(*(table for table in tables if table is not suspects))
                    self._held.update({key: suspects[key] for key in suspects.keys() & map(id, members)})
        arrays = suspects.keys() - self._held.keys()
        return [
            storage.is_shared() or any(id(x) in arrays for x in group)
            for storage, group in zip(storages, groups, strict=True)
        ]

    def borrowed(self, tensors: Sequence[Tensor]) -> list[bool]:
        """Whether each is on an array or a buffer that the script has kept. That is sought once."""
        with torch._C.DisableTorchFunction():
            storages = [x.untyped_storage() for x in tensors]
        if new := [s for s in storages if not s.resizable() and s not in self._borrowed]:
            kept = _kept_memory()
            self._borrowed.update({s: any(s.data_ptr() in memory for memory in kept) for s in new})
        return [self._borrowed.get(storage, False) for storage in storages]

    def _is_worth_searching(self, tensors: Collection[Tensor]) -> bool:
        """A script may take a new array at each step, so a small storage is searched for only once."""
        storages = {x.untyped_storage() for x in tensors}
        is_new = not all(storage in self._searched for storage in storages)
        self._searched.update(storages)
        return is_new or sum(storage.nbytes() for storage in storages) > _LARGE
