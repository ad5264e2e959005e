"""Loading as many rows as one call takes."""

import contextlib
import copy
import enum
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.utils.data

from tegula.errors import InvalidError, UnsupportedError
from tegula.torch._rank_rows import OwnRows
from tegula.torch._rebatching import joined, rebatched
from tegula.torch.enums import SharingStrategy
from tegula.torch.options import Options

# Between the seeds of one Options' loaders, so that a loader that is made for each epoch has another order.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class DataLoaderMode(enum.IntEnum):
    Sync = 0
    Async = 1
    AsyncRebatched = 2


class _Combined:
    """Joins a batch sampler's micro-batches into calls."""

    def __init__(self, sampler: Any, count: int, drop_last: bool) -> None:
        self._groups = torch.utils.data.BatchSampler(sampler, count, drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return ([index for batch in group for index in batch] for group in self._groups)

    def __len__(self) -> int:
        return len(self._groups)


class _ByMicroBatch:
    """Collates each of a batch sampler's micro-batches alone, as indices within one need. Those that then do
    not fit together, such as padded sequences, are collated as one."""

    def __init__(self, collate: Callable[[list[Any]], Any], count: int) -> None:
        self._collate, self._count = collate, count

    def __call__(self, items: list[Any]) -> Any:
        size, rest = divmod(len(items), self._count)
        with contextlib.suppress(UnsupportedError):
            if not rest:
                return joined([self._collate(items[at : at + size]) for at in range(0, len(items), size)])
        return self._collate(items)


class _Share:
    """The indices of one process. Those that a shuffled epoch leaves out come first in the next."""

    def __init__(self, options: Options, total: int, batch: int, shuffle: bool, drop_last: bool) -> None:
        if shuffle and options.random_seed is None:
            raise InvalidError("processes must shuffle alike; give them one Options.randomSeed")
        index, processes = options.Distributed.processId, options.Distributed.numProcesses
        size = total // (processes * batch) * batch if drop_last else -(-total // processes)
        self._order, self._used = torch.arange(total), min(size * processes, total)
        self._own = slice(index * size, (index + 1) * size)
        self._generator = torch.Generator().manual_seed(options.random_seed or 0) if shuffle else None
        self._left_out = 0

    def __iter__(self) -> Iterator[int]:
        if self._generator is not None:
            rest, first = self._order.tensor_split([len(self._order) - self._left_out])
            self._order = torch.cat([first, rest[torch.randperm(len(rest), generator=self._generator)]])
            self._left_out = len(self._order) - self._used
        yield from self._order[self._own].tolist()

    def __len__(self) -> int:
        return len(self._order[self._own])


class _TensorRows:
    """Takes a TensorDataset's batch with one gather for each tensor, where PyTorch takes each row alone."""

    def __init__(self, dataset: torch.utils.data.TensorDataset) -> None:
        self._dataset = dataset

    @staticmethod
    def suits(loader: torch.utils.data.DataLoader) -> bool:
        dataset: Any = loader.dataset
        return (
            type(dataset) is torch.utils.data.TensorDataset
            and inspect.getmodule(dataset.__getitem__) is inspect.getmodule(type(dataset))  # not patched
            and not hasattr(dataset, "__getitems__")
            and loader.batch_sampler is not None
            and loader.collate_fn is torch.utils.data.default_collate
            and not loader.num_workers
            and all(type(x) is torch.Tensor and x.layout is torch.strided for x in dataset.tensors)
        )

    def __getitems__(self, indices: Any) -> Any:
        if set(map(type, indices := list(indices))) == {int}:
            rows = torch.tensor(indices, device="cpu")
            # PyTorch cannot gather from a named or nested tensor, nor in 2.8 from one of u16.
            with contextlib.suppress(RuntimeError):
                return [x[rows].contiguous() for x in self._dataset.tensors]
        return torch.utils.data.default_collate([self._dataset[index] for index in indices])


def _batches_in(rows: int, size: int, drop_last: bool) -> int:
    return rows // size if drop_last else -(-rows // size)


class DataLoader(torch.utils.data.DataLoader):
    """`batch_size` is the micro-batch, and each item holds iterations x accumulation x replicas of them. The
    asynchronous modes load in at least one worker process. `AsyncRebatched` also joins the short batches that
    the workers of an iterable data set end with. Under MPI a rank loads only its own replicas' rows."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        **keywords: Any,
    ) -> None:
        if not isinstance(options, Options):
            raise InvalidError("DataLoader takes the Options first, and then the dataset")
        count = (
            options.device_iterations * options.Training.gradient_accumulation * options.replication_factor
        )
        self.options = options
        self.combinedBatchSize = None if batch_size is None or batch_sampler else batch_size * count
        self.mode, self._rebatches, self._drops_last = DataLoaderMode(mode), 0, drop_last
        if unknown := (async_options or {}).keys() - inspect.signature(AsynchronousDataAccessor).parameters:
            raise InvalidError(f"async_options has {sorted(unknown)}, which AsynchronousDataAccessor lacks")
        is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        if auto_distributed_partitioning and options.Distributed.numProcesses > 1:
            if is_iterable or batch_sampler is not None or keywords.get("sampler") is not None:
                raise InvalidError(
                    "an iterable data set or a sampler must take its own process's share; pass "
                    "auto_distributed_partitioning=False"
                )
            batch = self.combinedBatchSize or 1
            keywords["sampler"], shuffle = (
                _Share(options, len(dataset), batch, bool(shuffle), drop_last),
                None,
            )
        share = (0, 1)
        if auto_distributed_partitioning and options.Distributed.numProcesses == 1:
            if self.combinedBatchSize and isinstance(
                keywords.get("sampler"), torch.utils.data.DistributedSampler
            ):
                self.combinedBatchSize //= options.rowShare()[1]
            # A collate function may pad each rank's rows to another length.
            elif not is_iterable and keywords.get("collate_fn") is None and (batch_size or batch_sampler):
                share = options.rowShare()
        if batch_sampler is not None:
            keywords["batch_sampler"] = _Combined(batch_sampler, count, drop_last)
            if count > 1 and keywords.get("collate_fn"):
                keywords["collate_fn"] = _ByMicroBatch(keywords["collate_fn"], count)
        elif mode == DataLoaderMode.AsyncRebatched and is_iterable and self.combinedBatchSize:
            self._rebatches = self.combinedBatchSize
            keywords |= {"batch_size": rebatched_worker_size or self._rebatches, "drop_last": False}
        else:
            keywords |= {
                "batch_size": self.combinedBatchSize,
                "drop_last": drop_last and batch_size is not None,
            }
        if options.random_seed is not None:
            seed = (options.random_seed + options._loaders * _SEED_STRIDE) % 2**64
            keywords.setdefault("generator", torch.Generator().manual_seed(seed))
            options._loaders += 1
        workers = num_workers if mode == DataLoaderMode.Sync else max(num_workers, 1)
        persists = workers > 0 and persistent_workers is not False
        super().__init__(
            dataset, shuffle=shuffle, num_workers=workers, persistent_workers=persists, **keywords
        )
        if share[1] > 1:
            own = OwnRows(self.batch_sampler, dataset, count, options.replication_factor, share)
            object.__setattr__(
                self, "batch_sampler", own
            )  # around PyTorch's own, for the order of one process

    def __iter__(self) -> Any:
        if _TensorRows.suits(self):
            twin: Any = copy.copy(self)  # its `dataset` must stay the user's
            vars(twin).update(dataset=_TensorRows(self.dataset), collate_fn=_unchanged)
            return super(DataLoader, twin).__iter__()
        batches = super().__iter__()
        return rebatched(batches, self._rebatches, self._drops_last) if self._rebatches else batches

    def __len__(self) -> int:
        dataset: Any = self.dataset
        return (
            _batches_in(len(dataset), self._rebatches, self._drops_last)
            if self._rebatches
            else super().__len__()
        )

    def terminate(self) -> None:
        """Ends the worker processes. Another pass starts new ones."""
        self._iterator = None


class _Items(torch.utils.data.IterableDataset):
    def __init__(self, source: Any) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        source = self._source
        return iter(source) if isinstance(source, Iterable) else (source[i] for i in range(len(source)))


def _unchanged(item: Any) -> Any:
    return item


class AsynchronousDataAccessor:
    """Gives the items of a loader or a data set, which a worker process reads up to `buffer_size` ahead. With
    `rebatched_size` they are batches, and are cut anew. The other arguments change nothing here."""

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = True,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        self._dataset, self._size = dataset, rebatched_size
        self._items: Iterator[Any] | None = None
        self._loader = dataset  # if it has workers of its own
        if not getattr(dataset, "num_workers", 0):
            self._loader = torch.utils.data.DataLoader(
                _Items(dataset),
                None,
                num_workers=1,
                collate_fn=_unchanged,
                prefetch_factor=buffer_size,
                persistent_workers=True,
            )

    def __iter__(self) -> "AsynchronousDataAccessor":
        """Begins another pass."""
        self._items = rebatched(self._loader, self._size, False) if self._size else iter(self._loader)
        return self

    def __next__(self) -> Any:
        return next(iter(self) if self._items is None else self._items)

    def __len__(self) -> int:
        if not self._size:
            return len(self._dataset)
        loader = self._dataset
        if getattr(loader, "batch_size", None) is None:
            raise TypeError("the number of rows is not known")
        rows = len(loader) * loader.batch_size if loader.drop_last else len(loader.dataset)
        return _batches_in(rows, self._size, False)

    def terminate(self) -> None:
        """Ends the worker processes. Another pass starts new ones."""
        self._items = self._loader._iterator = None
