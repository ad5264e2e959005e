"""The calls of an executor. Each looks for what has changed on the host, selects a program and runs it."""

import functools
import operator
import time
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import tegula
from tegula._library import logger
from tegula._turns import SHARED, Method
from tegula.errors import Error, InvalidError, UnsupportedError
from tegula.torch import _files, _optimizer
from tegula.torch._arguments import dense, signature
from tegula.torch._compiled import Compiled, matmul_precision
from tegula.torch._host import Weight, refresh, shadows, watch, watch_aliases
from tegula.torch._latency import Latencies, Timing
from tegula.torch._meta import materialize
from tegula.torch._optimizer import SharedState
from tegula.torch._origins import lost_gradient
from tegula.torch._prefault import prefaulting
from tegula.torch._programs import Context, Programs
from tegula.torch._rank_rows import RankRows, take_over_processes
from tegula.torch._stepper import Stepper
from tegula.torch._structure import hook_ids, watch_structure
from tegula.torch._tensors import named_tensors
from tegula.torch._watch import Watch
from tegula.torch.markers import isRunningOnIpu
from tegula.torch.options import Options

_WEIGHT_STATE = operator.attrgetter("uses", "generation", "versioned._version", "tensor.requires_grad")
_VALIDATION_STREAM = 2**40  # steps, which no training reaches


def _ambient_types() -> tuple[torch.dtype | str | None, ...]:
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return autocast, torch.get_default_dtype(), matmul_precision()


def in_turn(method: Method) -> Method:
    """Executors share weights and optimisers, and a capture serves one thread, so all take turns."""

    @functools.wraps(method)
    def take_turn(*args: Any, **kwargs: Any) -> Any:
        with SHARED.lock:
            return method(*args, **kwargs)

    return cast(Method, take_turn)


class ExecutorBase(Latencies):
    """What `PoplarExecutor` has besides PopTorch's methods for controlling it."""

    def __init__(self, model: nn.Module, options: Options | None, optimizer: Optimizer | None) -> None:
        """It trains if it has an optimiser."""
        if options is not None and not isinstance(options, Options):
            raise InvalidError(f"the options must be an Options, not a {type(options).__name__}")
        self.model = model
        self.options = options.clone() if options else Options()
        if self.options.random_seed is None:
            self.options.random_seed = int(torch.randint(2**62, (), device="cpu"))
        materialize(model, self.options.random_seed)
        self._trains = optimizer is not None
        self._has_own_rows = take_over_processes(self.options, self._trains)
        self._rank_rows: RankRows | None = None
        self._parts = 1  # into which the ranks divide the rows of the call in hand
        self._stepper = None if optimizer is None else Stepper(optimizer, named_tensors(model))
        self._programs = Programs(model, self.options)
        self._compiled: Compiled | None = None  # the program that is selected
        self._weights: dict[str, Weight] = {}
        self._mirrored: list[Weight | SharedState] = []  # what is fetched after each call
        self._modes: dict[nn.Module, bool] = {}  # those that its programs have
        self._has_seen_own_mode = self._has_warned = False
        self._see_modes()
        self._key: Hashable = None  # of the last call's arguments, while its program is selected
        self._seen: list[Any] | None = None  # what the last call observed
        self._watch = Watch()
        self._calls: list[None] = []  # the one in progress
        self._context, self._counted_steps, self._validation_steps = Context(), 0, _VALIDATION_STREAM
        self._first: _files.FirstCall | None = None  # its program settled the cuts
        self._progress: dict[str, Any] = {}  # what a loaded executor goes on from
        self._loadable_kinds: set[object] | None = None  # in the last saved pickle that load would take
        self._moments = 0.0, 0.0, 0.0, 0.0  # of the last call
        if optimizer is None and self.options.Training.gradient_accumulation > 1:
            raise InvalidError("an inference model accumulates no gradients; use deviceIterations")

    @property
    def _optimizer(self) -> Optimizer | None:
        return self._stepper and self._stepper.optimizer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if isRunningOnIpu():
            raise UnsupportedError("forward calls an executor, which cannot be compiled; call its model")
        with SHARED.lock:
            self._refuse_reentry()
            try:
                self._calls.append(None)
                while True:
                    try:
                        return self._call(args, kwargs)
                    except Error as error:
                        if not self._can_repeat(error):
                            raise
            finally:
                self._calls.clear()

    def _can_repeat(self, error: Error) -> bool:
        """A step that fails changes nothing, but the call's earlier steps may have."""
        if self._rank_rows and self._rank_rows.follows_loader(error):
            return True
        if (compiled := self._compiled) is None or not self._programs.lengthen_loops(error):
            return False
        self._key = None
        return compiled.program.batch.iterations == 1 or not compiled.changing

    def _refuse_reentry(self) -> None:
        if self._calls:
            raise InvalidError("the executor is within a call on this thread, as a signal's handler finds it")

    def _call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        key, tensors = signature(args, kwargs, self._programs.fields)
        inputs, compiled = dense(tensors), self._compiled
        has_changed = self._divides_anew(inputs, True) or self._has_changed()
        only_validates, stepper = self._trains and not torch.is_grad_enabled(), self._stepper
        has_new_rates = stepper is not None and not has_changed and stepper.has_new_rates()
        if stepper and has_new_rates and not _optimizer.is_built_in(stepper.optimizer):
            has_changed = True
        if (
            compiled is None
            or has_changed
            or (key, only_validates) != self._key
            or not compiled.holds_for(tensors)
        ):
            if has_changed:
                self._follow()
            compiled = self._prepare_call(args, kwargs, only_validates)
        compiled.check_layouts(tensors)
        for at, name in compiled.differentiated:
            if cause := lost_gradient(name, tensors[at], self._context.optimized):
                raise UnsupportedError(cause)
        ready = time.perf_counter()
        if only_validates:
            self._validate(compiled, inputs)
        else:
            if stepper and has_new_rates and not has_changed:
                stepper.set_rates(compiled, self._require("a call"))
            compiled.run(inputs, stepper.step(self._programs.executor) if stepper else None)
        done = time.perf_counter()
        if self._seen is None:  # a signal's handler has read the weights, perhaps before the step
            self._mark_stale(compiled, only_validates)
        if self._mirrored:
            self._mirror()
        if self._programs.recording:
            self._programs.recording.count(compiled.program.batch.iterations)
        results = compiled.results(tensors, args, kwargs)
        self._moments = start, ready, done, time.perf_counter()
        return results

    def _divides_anew(self, tensors: Sequence[Tensor], is_call: bool) -> bool:
        """Finds how the ranks divide the rows. The options may change until something is compiled."""
        if self._rank_rows is None or self._programs.executor is None:
            self._rank_rows = RankRows(self.options, self._has_own_rows)
        self._parts = self._rank_rows.count_parts(tensors, is_call)
        if self._programs.executor is None:
            self._programs.deals_replicas_first = self._rank_rows.are_expected
        return self._parts != self._context.parts

    def _timing(self) -> Timing | None:
        if self._compiled is None or self._key is None or self.options.synthetic_data:
            return None
        return self._compiled.timing(self._moments, self._trains)

    def _prepare_call(self, args: Any, kwargs: dict[str, Any], only_validates: bool) -> Compiled:
        context = self._context
        if only_validates:
            context = replace(
                context, trained=frozenset(), trains=False, advances=False, optimized=frozenset()
            )
        key, compiled = self._select(context, args, kwargs)
        self._mark_stale(compiled, only_validates)
        if (seen := self._observe()) != self._seen:
            hooks = [] if self._optimizer is None else _optimizer.step_hooks(self._optimizer)
            settings = [table.values() for table in self.options._tables()]
            checks = [shadow.holds for shadow in shadows(self._weights.values())]
            self._watch = watch_structure(self.model, [*hooks, *settings], checks)
        self._key, self._seen = (key, only_validates), seen
        return compiled

    def _mark_stale(self, compiled: Compiled, only_validates: bool) -> None:
        watch(self._weights)
        self._mirrored = []
        if only_validates:
            return
        watch_aliases(self._weights[name] for name in compiled.changing)
        for name, weight in self._weights.items():
            if self._trains or name in compiled.changing:
                weight.mark_stale(self, name in compiled.changing)
        self._mirrored = [weight for weight in self._weights.values() if weight.is_mirrored]
        self._mirrored += self._stepper.mirrored if self._stepper else []

    def _mirror(self) -> None:
        self._advance_counters()
        for mirrored in self._mirrored:
            mirrored.fetch()

    def _validate(self, compiled: Compiled, inputs: list[Tensor]) -> None:
        """Such calls have their own part of the random stream, so they leave training's masks alone."""
        executor = self._require("a call")
        steps = executor.exchange_steps(self._validation_steps)
        try:
            compiled.run(inputs)
        finally:
            executor.exchange_steps(steps)
            self._validation_steps += compiled.program.batch.iterations

    def _observe(self) -> list[Any]:
        """What each call compares with the one before, so it must be quick."""
        seen = [] if self._stepper is None else _optimizer.observe(self._stepper.optimizer)
        seen += _ambient_types()
        with torch._C.DisableTorchFunctionSubclass():
            seen += map(_WEIGHT_STATE, self._weights.values())
        return seen

    def _has_changed(self) -> bool:
        """Whether there is anything on the host to `_follow`, since the last call."""
        return self._observe() != self._seen or not self._watch.holds()

    def _see_modes(self, is_asked: bool = False) -> None:
        """Scripts call `model.eval()` for the sake of an inference executor and go on training, and the
        reverse. So once the root has been seen in this executor's own mode, the other is passed over."""
        is_own = self.model.training == self._trains
        kept = self._modes if self._has_seen_own_mode and not (is_own or is_asked) else {}
        self._modes = {module: kept.get(module, module.training) for module in self.model.modules()}
        self._has_seen_own_mode |= is_own

    def _bind(self) -> None:
        """Takes the model's tensors as they are now: `half`, for one, replaces its buffers."""
        tensors = named_tensors(self.model)
        for name in (name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)):
            raise InvalidError(
                f"'{name}' belongs to a lazy module, and has no shape; call the model once first"
            )
        weights = {name: Weight.of(tensor) for name, tensor in tensors.items()}
        refresh((weight.tensor for weight in weights.values()), unless_from=self)
        if weights != self._weights:
            refresh(weight.tensor for weight in self._weights.values())
            Weight.free_dropped(weights.values())
        self._weights, self._seen = weights, None

    def _follow(self) -> None:
        """Takes up what has changed on the host."""
        self._resume()
        self._programs.check_options(self.options)
        self._bind()
        self._see_modes()
        is_live = self.isAttachedToDevice()
        for name, weight in self._weights.items():
            weight.notice_aliased_write(name)
            if self._trains or not is_live or not weight.is_only_stepped:
                weight.report_writes(compares=not is_live)
            elif not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "an optimiser's steps on the host reach an inferenceModel only with copyWeightsToDevice"
                )
        trained: frozenset[str] = frozenset()
        optimized: frozenset[int] = frozenset()
        if self._stepper is not None:
            optimized = _optimizer.optimized(self._stepper.optimizer)
            trained = self._stepper.follow(self._weights)
        # No program has a batch norm's count compiled in.
        weights = [
            (n, w, w.integers is None if n.endswith("num_batches_tracked") else w.generation)
            for n, w in self._weights.items()
        ]
        self._context = Context(
            tuple(weights),
            tuple(self._modes.items()),
            trained,
            self._trains,
            hooks=hook_ids(self.model),
            types=_ambient_types(),
            optimized=optimized,
            is_traced=self._stepper is not None and not _optimizer.is_built_in(self._stepper.optimizer),
            parts=self._parts,
        )

    def _select(self, context: Context, args: Any, kwargs: dict[str, Any]) -> tuple[Hashable, Compiled]:
        if self._programs.executor is not None:
            return self._select_program(context, args, kwargs)
        slot_count = self._stepper.fewest_slots if self._stepper else 0
        with prefaulting(self._weights, context.trained, slot_count, self.options):
            return self._select_program(context, args, kwargs)

    def _select_program(
        self, context: Context, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Hashable, Compiled]:
        self._key = None
        key, compiled = self._programs.find(context, args, kwargs)
        self._advance_counters()
        if self._stepper is None or not context.trains:
            executor = self._programs.select(compiled, self._trains)
        else:
            training = self._stepper.options_for(compiled, self._programs.executor)
            executor = self._programs.select(compiled, self._trains, **training)
            self._stepper.note_executor(executor)
        if self._compiled is None:  # its random stream goes on after `destroy` and `load`
            executor.progress, self._progress = self._progress | {"steps": self._counted_steps}, {}
            sample = compiled.arguments.sample
            self._first = _files.FirstCall(
                lambda: sample, dict(self._context.modes), self._context.trained, context.parts
            )
        self._compiled = compiled
        return key, compiled

    def _advance_counters(self) -> None:
        """Counts the selected program's steps in its batch norms' `num_batches_tracked`."""
        if self._compiled is not None:
            program, steps = self._compiled.program, self._require("counting").steps
            forwards, self._counted_steps = (steps - self._counted_steps) * program.batch.accumulate, steps
            for name, increment in program.counters.items() if forwards else ():
                if (count := self._weights[name].integers) is not None:
                    self._weights[name].integers = count + increment * forwards

    def _resume(self) -> None:
        """A loaded executor compiles the saved one's first program at its first use, for the same cuts."""
        if self._compiled is None and (first := self._first):
            self._first = None
            self._follow()
            self._context = replace(
                self._context, modes=tuple(first.modes.items()), trained=first.trained, parts=first.parts
            )
            try:
                args, kwargs = first.arguments()
                self._select(self._context, args, kwargs)
            except Exception as error:  # if it is a true one, the call has it too
                logger.warning("the saved executor's first call does not compile now: %s", error)

    def _require(self, purpose: str) -> tegula.Executor:
        self._resume()
        if self._programs.executor is None:
            raise InvalidError(f"{purpose} needs a compiled model; call it, or its compile method, first")
        return self._programs.executor

    def _compile(self, args: Any, kwargs: dict[str, Any], parts: int) -> None:
        self._parts = parts
        self._follow()
        self._select(self._context, args, kwargs)

    @in_turn
    def copyWeightsToHost(self) -> None:
        """Brings back what the devices have trained. Any use of a stale tensor calls this, once."""
        self._advance_counters()
        self._seen = None
        for weight in self._weights.values():
            if weight.trainer is self:
                weight.fetch()

    def _bring_weights_back(self) -> None:
        # Users wrap the attribute. Whatever they put there, the tensor that asked must end up fresh.
        if any(weight.trainer is self for weight in self._weights.values()):
            for name, weight in self._weights.items():
                weight.notice_aliased_write(name)
            self.copyWeightsToHost()
            ExecutorBase.copyWeightsToHost(self)

    @in_turn
    def isAttachedToDevice(self) -> bool:
        self._resume()
        return self._programs.executor is not None and self._programs.executor.is_attached
