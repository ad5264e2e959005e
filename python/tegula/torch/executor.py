"""A PyTorch model that runs on Tegula. docs/python.md tells when its weights move."""

import functools
import operator
import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from tegula.torch._anchors import UPDATED, tensor_names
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


def _in_turn(method: Method) -> Method:
    """Executors share weights and optimisers, and a capture serves one thread, so all take turns."""

    @functools.wraps(method)
    def take_turn(*args: Any, **kwargs: Any) -> Any:
        with SHARED.lock:
            return method(*args, **kwargs)

    return cast(Method, take_turn)


class PoplarExecutor(Latencies):
    """Made by `trainingModel`, `inferenceModel` or `load`. It compiles a program for each kind of call that
    it meets, all on one state. Attributes that it lacks are the model's."""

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

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name[0] == "_" or name in ("model", "options") or hasattr(type(self), name)
        setattr(self.model, name, value) if not is_own and hasattr(self.model, name) else object.__setattr__(
            self, name, value
        )

    @property
    def _optimizer(self) -> Optimizer | None:
        return self._stepper and self._stepper.optimizer

    def __repr__(self) -> str:
        return f"PoplarExecutor({self.model!r})"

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

    @_in_turn
    def train(self, mode: bool = True) -> "PoplarExecutor":
        """Sets the model's mode, for this executor's next calls too."""
        self.model.train(mode)
        self._see_modes(is_asked=True)
        self._seen = None
        return self

    def eval(self) -> "PoplarExecutor":
        return self.train(False)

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

    @_in_turn
    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, and uploads the weights."""
        self._divides_anew(signature(args, kwargs, self._programs.fields)[1], False)
        self._compile(args, kwargs, self._parts)

    def _compile(self, args: Any, kwargs: dict[str, Any], parts: int) -> None:
        self._parts = parts
        self._follow()
        self._select(self._context, args, kwargs)

    def isCompiled(self) -> bool:
        return self._first is not None

    @_in_turn
    def copyWeightsToHost(self) -> None:
        """Brings back what the devices have trained. Any use of a stale tensor calls this, once."""
        self._advance_counters()
        self._seen = None
        for weight in self._weights.values():
            if weight.trainer is self:
                weight.fetch()

    @_in_turn
    def copyWeightsToHostIfNeeded(self) -> bool:
        """Gives whether any were stale."""
        is_needed = any(weight.trainer is self for weight in self._weights.values())
        self._bring_weights_back()
        return is_needed

    def _bring_weights_back(self) -> None:
        # Users wrap the attribute. Whatever they put there, the tensor that asked must end up fresh.
        if any(weight.trainer is self for weight in self._weights.values()):
            for name, weight in self._weights.items():
                weight.notice_aliased_write(name)
            self.copyWeightsToHost()
            PoplarExecutor.copyWeightsToHost(self)

    @_in_turn
    def copyWeightsToDevice(self) -> None:
        """Uploads the host's weights as they are. Its training that the host has not read is lost."""
        executor = self._require("copyWeightsToDevice")
        self._advance_counters()
        for weight in self._weights.values():
            if weight.trainer is self:
                weight.discard_training()
        self._bind()
        for weight in self._weights.values():
            weight.report_writes(compares=True)
        self._has_warned = False
        executor.upload()

    @_in_turn
    def copyNamedBuffersToDevice(self) -> None:
        """Uploads those of `Options.updatableNamedBuffers`, even after a write that PyTorch did not count."""
        self._require("copyNamedBuffersToDevice")
        self._bind()
        names = self.options.updatable_named_buffers
        if not names or not self._weights.keys() >= set(names):
            raise InvalidError(f"updatableNamedBuffers must name buffers of the model, not {list(names)}")
        for name in names:
            self._weights[name].report_writes(compares=True)

    @_in_turn
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Loads into the model, and uploads."""
        outcome = self.model.load_state_dict(state_dict, strict)
        if self._compiled is not None:
            self.copyWeightsToDevice()
        return outcome

    @_in_turn
    def setOptimizer(self, optimizer: Optimizer) -> None:
        """Trains with this one from the next call. If it has no state yet, it goes on with the last one's."""
        if self._stepper is None:
            raise InvalidError("an inference model has no optimiser; use trainingModel")
        if optimizer is not self._stepper.optimizer:
            stepper = Stepper(optimizer, named_tensors(self.model))
            self._resume()
            stepper.succeed(self._stepper)
            self._stepper, self._seen = stepper, None

    @_in_turn
    def isAttachedToDevice(self) -> bool:
        self._resume()
        return self._programs.executor is not None and self._programs.executor.is_attached

    @_in_turn
    def detachFromDevice(self) -> None:
        """Downloads everything, and frees the devices until the next call."""
        self._refuse_reentry()
        executor = self._require("detachFromDevice")
        self._bring_weights_back()
        self._programs.finish_profile()
        executor.detach()
        self._seen = None

    @_in_turn
    def attachToDevice(self) -> None:
        executor = self._require("attachToDevice")
        self._follow()
        executor.attach()

    @_in_turn
    def destroy(self) -> None:
        """Brings back the weights and the optimiser's state, and frees the rest. A call compiles again."""
        self._refuse_reentry()
        if (executor := self._programs.executor) is None:
            self._first = None
            return
        self._bring_weights_back()
        for weight in self._weights.values():
            if weight.trainer is None:
                weight.mark_fresh()
        if self._stepper is not None:
            self._stepper.fetch()
        self._programs.finish_profile()
        self._advance_counters()
        self._programs, self._compiled = Programs(self.model, self.options), None
        self._first, self._watch, self._mirrored = None, Watch(), []
        self._weights, self._context, self._seen = {}, Context(), None
        executor.close()

    @_in_turn
    def getTensorNames(self) -> list[str]:
        """What `Options.anchorTensor` can ask for, in the last program."""
        self._require("getTensorNames")
        compiled = cast(Compiled, self._compiled)
        return tensor_names(compiled.program.names, compiled.trained, compiled.program.differentiated)

    @_in_turn
    def getAnchoredTensor(self, short_name: str) -> Tensor:
        """What `Options.anchorTensor` asked for, from the last call."""
        compiled, anchors, gradients = self._compiled, self.options.anchors, self.options.anchored_gradients
        if short_name not in anchors and short_name not in gradients:
            raise InvalidError(f"no tensor is anchored as '{short_name}'; see Options.anchorTensor")
        if compiled is None or self._key is None:
            raise InvalidError("getAnchoredTensor gives a tensor of the last call; make one")
        if short_name in anchors and (anchor := compiled.program.anchors.get(anchors[short_name][0])):
            return compiled.output(anchor[0]).to(anchor[1])
        if not compiled.program.heads:
            raise InvalidError(f"'{short_name}' comes of the last call's step; make one that trains")
        if short_name in gradients:
            return compiled.output(gradients[short_name] + ".grad")
        return self._weights[anchors[short_name][0].removeprefix(UPDATED)].tensor.detach().clone()

    @property
    @_in_turn
    def rng_state(self) -> list[int]:
        """The seed of the devices' random numbers, and how many steps have drawn from them."""
        steps = self._require("rng_state").steps
        return [cast(int, self.options.random_seed), steps]

    @rng_state.setter
    @_in_turn
    def rng_state(self, state: list[int]) -> None:
        seed, steps = state
        self._require("rng_state")
        if seed != self.options.random_seed:  # which is compiled in
            args, kwargs = cast(Compiled, self._compiled).arguments.sample
            self.destroy()
            self.options.random_seed = seed
            self._compile(args, kwargs, self._parts)
        self._advance_counters()
        self._require("rng_state").exchange_steps(steps)
        self._counted_steps = steps

    @property
    @_in_turn
    def transfers(self) -> dict[str, int]:
        """How often state has been copied, by kind."""
        return self._require("transfers").transfers

    @_in_turn
    def save(
        self, filename: str | os.PathLike[str], export_model: bool = True, save_rng_state: bool = True
    ) -> None:
        """Writes the model and all state, for `load`, or without the model, for `loadExecutable`. The
        executor stays attached."""
        _files.save(self, filename, export_model, save_rng_state)

    def compileAndExport(
        self, filename: str | os.PathLike[str], *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    @_in_turn
    def loadExecutable(self, filename: str | os.PathLike[str]) -> None:
        """Compiles this model for the saved executor's first call, and takes up its random numbers."""
        _files.load_executable(self, filename)


def _unwrapped(model: nn.Module | PoplarExecutor) -> nn.Module:
    if isinstance(model, PoplarExecutor):
        return model.model
    if not isinstance(model, nn.Module):
        raise InvalidError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError(
                f"'{name or 'the model'}' is TorchScript, which cannot be captured; use the Python module"
            )
    return model


def trainingModel(
    model: nn.Module | PoplarExecutor, options: Options | None = None, optimizer: Optimizer | None = None
) -> PoplarExecutor:
    """Each call trains on the loss that `forward` computes. The default optimiser is SGD at 0.01."""
    module = _unwrapped(model)
    return PoplarExecutor(module, options, optimizer or torch.optim.SGD(module.parameters(), lr=0.01))


def inferenceModel(model: nn.Module | PoplarExecutor, options: Options | None = None) -> PoplarExecutor:
    """Each call runs `forward`; `model.eval()` is up to the caller."""
    return PoplarExecutor(_unwrapped(model), options, None)


def load(
    filename: str | os.PathLike[str], edit_opts_fn: Callable[[Options], None] | None = None
) -> PoplarExecutor:
    """An executor that goes on bit for bit from a saved one. The model's code runs only once it is used."""
    return _files.load(PoplarExecutor, filename, edit_opts_fn)
