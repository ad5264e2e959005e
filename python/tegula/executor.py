"""A model compiled for a machine, with its device state. tegula/executor.h tells when weights move."""

import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tegula import _turns
from tegula._interrupt import interruptible
from tegula._library import Arena, Handle, callback, check, constant, decode, encode, ffi, lib, result
from tegula._turns import in_turn, running
from tegula.arrays import Array, ArrayList, Dataset, Signature, array_fields, as_dataset, dense, view
from tegula.errors import InvalidError
from tegula.network_model import NetworkModel
from tegula.options import OptimizerOptions, Options
from tegula.ranks import DeferredOutput, Ranks, join

OutputMode = Literal["default", "all", "final", "sum", "every"]
Moment = Literal["first", "second"]
Data = Mapping[str, ArrayLike]


@dataclasses.dataclass(frozen=True)
class Metrics:
    loss: float
    accuracy: float


@dataclasses.dataclass(frozen=True)
class StepReport:
    step: int  # from 1
    loss: float
    learning_rate: float  # of the parameters that are in no group, after warm-up and decay
    gradient_norm: float  # before clipping; it may be NaN without the option `measures_gradient_norm`
    loss_scale: float


@dataclasses.dataclass(frozen=True)
class BatchSplit:
    iterations: int
    micro_batch: int
    accumulate: int
    micro_batches: int  # in a step; the rest of accumulate x replicas are padding


def split_batch(options: Options, iterations: int, rows: int) -> BatchSplit:
    """How a call's rows become micro-batches."""
    arena, split = Arena(), ffi.new("tg_batch_split *")
    check(lib.tg_split_batch(options._struct(arena), iterations, rows, split))
    return BatchSplit(**_members(split))


def _members(struct: Any) -> dict[str, Any]:
    return {name: getattr(struct, name) for name in dir(struct) if name != "size"}


@in_turn
def _create(model: NetworkModel, options: Any, shapes: Any) -> Any:
    return result("tg_executor *", lib.tg_executor_create, model.pointer, options, shapes)


class Executor:
    """Threads take turns on it, and on its model's other executors. `request_stop` waits for no turn."""

    def __init__(
        self, model: NetworkModel, options: Options | None = None, sample: Data | None = None, **changes: Any
    ) -> None:
        """Compiles, and uploads the weights. `sample` gives the shapes that the model leaves open. Keywords
        replace fields of the options."""
        self.model = model
        self.options = dataclasses.replace(options or Options(), **changes)
        self._last_call: tuple[object, Call] | None = None
        self._closing = threading.RLock()  # keeps the C object alive for `request_stop`
        arena = Arena()
        shapes = ffi.NULL if sample is None else arena.keep(as_dataset(sample)).pointer
        if self.options.optimizer_state is not None:
            model.turns.share()
        pointer = _create(model, self.options._struct(arena), shapes)
        self.handle = Handle(pointer, lib.tg_executor_destroy, model.turns)
        self.handle.depend_on(model.handle, "model")
        self._activations: weakref.WeakSet[Handle] = weakref.WeakSet()
        self.ranks = join(self.options.machine.ranks)
        self.ranks.executors.add(self.handle)

    @property
    def pointer(self) -> Any:
        return self.handle.pointer

    def close(self) -> None:
        """Gives trained weights back to the model, and frees everything else. Another thread's call is
        stopped after its present step."""
        if self.handle.forks != _turns.forks:
            return
        turns = self.model.turns
        if self.handle.users and not turns.is_free():
            self.request_stop()
        with turns.lock, self._closing:
            for activations in [] if self.handle.users else list(self._activations):
                activations.close()
            self.handle.close()

    def select(
        self, model: NetworkModel, options: Options | None = None, sample: Data | None = None, **changes: Any
    ) -> None:
        """Later calls run this model, on the same state, under these options or else the present ones."""
        options = dataclasses.replace(options or self.options, **changes)
        if model is not self.model or options.optimizer_state is not None:
            self.model.turns.share()
            model.turns.share()
        self._select(model, options, sample)

    @running
    def _select(self, model: NetworkModel, options: Options, sample: Data | None) -> None:
        arena = Arena()
        shapes = ffi.NULL if sample is None else arena.keep(as_dataset(sample)).pointer
        check(lib.tg_executor_select(self.pointer, model.pointer, options._struct(arena), shapes))
        self.handle.depend_on(model.handle, "model")
        self.model, self.options = model, options

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @running
    def __call__(
        self,
        inputs: Data | None = None,
        /,
        *,
        iterations: int = 1,
        output_mode: OutputMode = "default",
        period: int = 1,
        copy: bool = True,
        **named_inputs: ArrayLike,
    ) -> dict[str, Array]:
        """Runs on rows that are read in place, usually iterations x accumulate x replicas x micro_batch.
        Without `copy` the outputs are the executor's own memory, which the next call overwrites or frees."""
        arrays = {name: dense(value) for name, value in {**(inputs or {}), **named_inputs}.items()}
        signature = [(name, array.dtype, array.shape) for name, array in arrays.items()]
        key = (signature, iterations, output_mode, period)
        if self._last_call is None or self._last_call[0] != key:
            self._last_call = key, self.prepare(signature, iterations, output_mode, period)
        call = self._last_call[1]
        call.run([array.ctypes.data for array in arrays.values()])
        outputs = call.outputs()
        return {name: array.copy() for name, array in outputs.items()} if copy else dict(outputs)

    @running
    def forward(self, inputs: Data | None = None, /, **named: ArrayLike) -> tuple[dict[str, Array], Handle]:
        """A training step's first part. It gives the outputs, and the activations for `backward`."""
        pointer = ffi.new("tg_activations **")
        outputs = self._run_entry(lib.tg_executor_forward, (), {**(inputs or {}), **named}, pointer)
        activations = Handle(pointer[0], lib.tg_activations_release, self.model.turns)
        activations.depend_on(self.handle, "executor")
        self._activations.add(activations)
        return outputs, activations

    @running
    def backward(self, activations: Handle, output_gradients: Data | None = None) -> dict[str, Array]:
        """Adds to the weights' gradients, and gives the returned ones. "product" labels come here."""
        return self._run_entry(lib.tg_executor_backward, (activations.pointer,), output_gradients or {})

    @running
    def update(self) -> None:
        """Updates each weight that has a gradient, and clears that."""
        check(lib.tg_executor_update(self.pointer))

    def _run_entry(self, entry: Any, before: tuple[Any, ...], inputs: Data, *after: Any) -> dict[str, Array]:
        arena, outputs, count = Arena(), ffi.new("tg_array **"), ffi.new("int32_t *")
        arrays = arena.array("tg_array", [array_fields(arena, *item) for item in inputs.items()])
        check(entry(self.pointer, *before, arrays, len(inputs), *after, outputs, count))
        return {decode(array.name): view(array).copy() for array in outputs[0][0 : count[0]]}

    def prepare(
        self,
        signature: Signature,
        iterations: int = 1,
        output_mode: OutputMode = "default",
        period: int = 1,
        own_rows: bool = False,
        deferred: Sequence[str] = (),
    ) -> "Call":
        """Over ranks, the outputs named in `deferred` may stay where they were made; see `Call.deferred`."""
        deferred = deferred if self.ranks.count > 1 else ()
        return Call(self.handle, signature, iterations, output_mode, period, own_rows, self.ranks, deferred)

    @running
    def set_data(self, data: Data) -> int:
        """Starts to stream the training data, and gives the steps in an epoch."""
        dataset = as_dataset(data)
        steps = result("int64_t", lib.tg_executor_set_data, self.pointer, dataset.pointer)
        self.handle.depend_on(dataset.handle, "data")
        return steps

    @property
    @in_turn
    def exchanged_bytes(self) -> int:
        """That have crossed between tiles so far."""
        return int(lib.tg_executor_exchanged_bytes(self.pointer))

    @in_turn
    def synthetic_data(self) -> Dataset:
        """Random data of the shapes that it takes, for timing."""
        return Dataset._taking_over(result("tg_dataset *", lib.tg_executor_synthetic_data, self.pointer))

    @running
    def train(self, steps: int) -> Array:
        """Makes updates from the data that was set, and gives each one's loss."""
        losses = np.empty(max(steps, 0), np.float32)
        with interruptible(self.pointer):
            status = lib.tg_executor_train(self.pointer, steps, ffi.from_buffer("float[]", losses))
        check(status)
        return losses

    @running
    def evaluate(self, data: Data) -> Metrics:
        dataset, metrics = as_dataset(data), ffi.new("tg_metrics *", {"size": ffi.sizeof("tg_metrics")})
        with interruptible(self.pointer):
            status = lib.tg_executor_evaluate(self.pointer, dataset.pointer, metrics)
        check(status)
        return Metrics(metrics.loss, metrics.accuracy)

    @running
    def infer(self, data: Data | None = None) -> Dataset:
        """The model's outputs for every row, however many there are."""
        dataset, outputs = as_dataset(data or {}), ffi.new("tg_dataset **")
        with interruptible(self.pointer):
            status = lib.tg_executor_infer(self.pointer, dataset.pointer if data else ffi.NULL, outputs)
        check(status)
        return Dataset._taking_over(outputs[0])

    @in_turn
    def watch(self, function: Callable[[StepReport], object] | None) -> None:
        """The function gets a report after each whole training step, and must not use the executor. What it
        raises, the call raises at its end. None ends the reports."""

        def report(_context: Any, struct: Any) -> None:
            assert function is not None
            function(StepReport(**_members(struct)))

        watcher = ffi.NULL if function is None else callback("tg_watch_fn", report)
        lib.tg_executor_watch(self.pointer, watcher, ffi.NULL)
        self.handle.watcher = watcher

    def request_stop(self) -> None:
        """Makes the call in progress raise StoppedError before its next step."""
        with self._closing:
            if self.handle.is_open:
                lib.tg_executor_request_stop(self.pointer)

    @running
    def set_optimizer(self, optimizer: OptimizerOptions) -> None:
        arena = Arena()
        check(lib.tg_executor_set_optimizer(self.pointer, optimizer._struct(arena)))
        self.options.optimizer = optimizer

    @running
    def set_scalars(self, scalars: Sequence[float]) -> None:
        """The numbers that an optimiser's update network reads."""
        check(lib.tg_executor_set_scalars(self.pointer, ffi.new("float[]", list(scalars)), len(scalars)))

    @running
    def save_state(self, path: str | os.PathLike[str], attachments: Data | None = None) -> None:
        """Writes a checkpoint, whose checksum also covers the caller's attachments."""
        arena = Arena()
        arrays = arena.array("tg_array", [array_fields(arena, *item) for item in (attachments or {}).items()])
        check(lib.tg_executor_save_state_with(self.pointer, encode(path), arrays, len(arrays)))

    @in_turn
    def download(self) -> None:
        check(lib.tg_executor_download(self.pointer))

    @running
    def upload(self) -> None:
        check(lib.tg_executor_upload(self.pointer))

    @running
    def detach(self) -> None:
        check(lib.tg_executor_detach(self.pointer))

    @running
    def attach(self) -> None:
        check(lib.tg_executor_attach(self.pointer))

    @in_turn
    def has_moment(self, parameter: str, moment: Moment) -> bool:
        return lib.tg_executor_has_moment(self.pointer, encode(parameter), constant("TG_MOMENT_", moment))

    def read_moment(self, parameter: str, moment: Moment, shape: Sequence[int]) -> Array:
        """The optimiser's state for a parameter of this shape."""
        values = np.empty(shape, np.float32)
        self._move_moment(lib.tg_executor_read_moment, parameter, moment, values)
        return values

    def write_moment(self, parameter: str, moment: Moment, values: ArrayLike) -> None:
        self._move_moment(
            lib.tg_executor_write_moment, parameter, moment, np.asarray(values, np.float32, "C")
        )

    @in_turn
    def _move_moment(self, move: Any, parameter: str, moment: Moment, values: Array) -> None:
        elements = ffi.from_buffer("float[]", values)
        check(move(self.pointer, encode(parameter), constant("TG_MOMENT_", moment), elements, values.size))

    def _read_progress(self) -> Any:
        progress = ffi.new("tg_progress *", [ffi.sizeof("tg_progress")])
        check(lib.tg_executor_get_progress(self.pointer, progress))
        return progress

    @property
    @in_turn
    def progress(self) -> dict[str, Any]:
        """The members of `tg_progress`. Those left out of an assignment keep their values."""
        return _members(self._read_progress())

    @progress.setter
    @in_turn
    def progress(self, members: dict[str, Any]) -> None:
        progress = ffi.new("tg_progress *", self.progress | members | {"size": ffi.sizeof("tg_progress")})
        check(lib.tg_executor_set_progress(self.pointer, progress))

    @property
    @in_turn
    def is_attached(self) -> bool:
        return lib.tg_executor_is_attached(self.pointer)

    @property
    @in_turn
    def steps(self) -> int:
        return lib.tg_executor_steps(self.pointer)

    @in_turn
    def exchange_steps(self, steps: int) -> int:
        """Sets the count of steps, which is the place in the random stream, and gives the old one."""
        progress = self._read_progress()
        old, progress.steps = progress.steps, steps
        check(lib.tg_executor_set_progress(self.pointer, progress))
        return old

    @property
    @in_turn
    def compilations(self) -> int:
        return lib.tg_executor_compilations(self.pointer)

    @property
    @in_turn
    def rows_per_step(self) -> int:
        return lib.tg_executor_rows_per_step(self.pointer)

    @property
    @in_turn
    def transfers(self) -> dict[str, int]:
        """How often state has been copied, by kind."""
        return _members(lib.tg_executor_transfers(self.pointer))


class Call:
    """A call whose arrays keep their names, types and shapes, so that repeating it costs almost nothing."""

    def __init__(
        self,
        executor: Handle,
        signature: Signature,
        iterations: int,
        output_mode: OutputMode,
        period: int,
        own_rows: bool,
        ranks: Ranks,
        deferred: Sequence[str],
    ) -> None:
        self.handle, self._ranks, self._deferrable = executor, ranks, deferred
        self._arena = arena = Arena()
        self._inputs = inputs = ArrayList(signature)
        mode = constant("TG_OUTPUT_", output_mode)
        options = arena.struct(
            "tg_call_options",
            iterations=iterations,
            output_mode=mode,
            period=period,
            own_rows=own_rows,
            deferred_outputs=arena.texts(deferred),
            deferred_output_count=len(deferred),
        )
        self._arrays, self._count = ffi.new("tg_array **"), ffi.new("int32_t *")
        self._arguments = (inputs.pointer, inputs.count, options, self._arrays, self._count)
        self.is_long = iterations > 1  # enough for Ctrl-C to matter
        self._layout = b""
        self._outputs: dict[str, Array] = {}

    @running
    def run(self, addresses: Sequence[int]) -> None:
        """Takes the address of each input's dense elements."""
        self._inputs.point_at(addresses)
        if self._deferrable:
            self._ranks.fetch_expiring()
        executor = self.handle.pointer
        if self.is_long:
            with interruptible(executor):
                status = lib.tg_executor_call(executor, *self._arguments)
        else:
            status = lib.tg_executor_call(executor, *self._arguments)
        check(status)

    def outputs(self) -> Mapping[str, Array]:
        """Those of the last run, in the executor's own memory."""
        if not self.handle.is_open:
            raise InvalidError("the executor has been closed, and its outputs with it")
        arrays, count = self._arrays[0], self._count[0]
        layout = ffi.buffer(arrays, count * _ARRAY_BYTES)[:]
        if layout != self._layout:
            self._layout = layout
            self._outputs = {decode(array.name): view(array) for array in arrays[0:count]}
        return self._outputs

    def deferred(self) -> Mapping[str, DeferredOutput]:
        """Once after each run: the outputs whose arrays it has left unfilled."""
        if not self._deferrable:
            return {}
        arrays, pointer = self.outputs(), self.handle.pointer
        numbers = {name: lib.tg_executor_deferred_output(pointer, encode(name)) for name in self._deferrable}
        found = {name: DeferredOutput(self._ranks, n, arrays[name]) for name, n in numbers.items() if n}
        self._ranks.defer(found.values())
        return found


_ARRAY_BYTES = ffi.sizeof("tg_array")
