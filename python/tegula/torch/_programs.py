"""The programs of one wrapped model, which one executor of the library runs on one state."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

import tegula
from tegula import _activity
from tegula._collector import collector_paused
from tegula._library import lib, logger
from tegula.errors import Error, InvalidError, UnsupportedError
from tegula.ranks import join
from tegula.torch import _batches
from tegula.torch._arguments import Arguments, signature
from tegula.torch._calls import remedies_as_calls
from tegula.torch._capture import Capture, Captures, Translated, Use, in_modes
from tegula.torch._compiled import Compiled
from tegula.torch._control.loops import MOST_KEPT_TRIPS, MOST_WRITTEN_TRIPS, Loops
from tegula.torch._control.regions import BRANCH_REMEDY
from tegula.torch._control.structured import UNFINISHED
from tegula.torch._eager import true_failure
from tegula.torch._host import Weight, unread
from tegula.torch._memory import mapped_files, refuse_sharing
from tegula.torch._profiling import Recording
from tegula.torch._program import Program, Purpose, translate
from tegula.torch._symbols import Sizes
from tegula.torch._variables import TensorVariable
from tegula.torch.compile_hooks import between_hooks
from tegula.torch.options import Options

_MANY_CAPTURES = 20


@dataclasses.dataclass(frozen=True)
class Context:
    """What a program depends on besides a call's arguments."""

    weights: tuple[tuple[str, Weight, int], ...] = ()  # each with its name and generation
    modes: tuple[tuple[nn.Module, bool], ...] = ()
    trained: frozenset[str] = frozenset()
    trains: bool = False
    advances: bool = True  # the buffers that forward changes
    hooks: tuple[int, ...] = ()
    types: tuple[torch.dtype | str | None, ...] = ()  # autocast's, the default one, and the matmul precision
    optimized: frozenset[int] = frozenset()  # the ids of what the optimiser would train, in the model or not
    is_traced: bool = False  # the optimiser
    parts: int = 1  # into which the ranks divide the rows


def _compare_weights(variables: Iterable[TensorVariable], machine: tegula.Machine) -> None:
    ranks = join(machine.ranks)
    if ranks.count > 1:
        files = mapped_files()
        digest = functools.reduce(lambda digest, variable: variable.checksum(digest, files), variables, 0)
        ranks.compare(
            "the weights (call torch.manual_seed before making the model)", f"checksum {digest:08x}"
        )


class Programs:
    """It keeps as many translations as the library keeps compiled programs."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model, self._options = model, options
        self._captures = Captures(model)
        self._kept: list[tuple[Hashable, Context, Compiled]] = []  # the most recently used last
        self.fields: set[tuple[type, str]] = set()  # of the arguments' objects, that forward has read
        self.largest_micro_batch = 0
        self.deals_replicas_first = False
        self._loops = Loops()
        self.executor: tegula.Executor | None = None
        self.recording: Recording | None = None

    def check_options(self, options: Options) -> None:
        """The executor's own may be edited or replaced until something is compiled."""
        if self.executor is None:
            self._options, self._kept = options.clone(), []
        elif name := self._options._difference(options):
            raise InvalidError(
                f"the option {name} has changed since the executor was compiled; call its destroy method "
                "first, or make another executor"
            )

    def lengthen_loops(self, error: Error) -> bool:
        """If the error is that a loop had room for too few trips, later programs will have more."""
        loops = self._loops
        signs = UNFINISHED.format(loops.trips), f"a loop that keeps {loops.trips} trips"
        most = MOST_WRITTEN_TRIPS if loops.are_written_out else MOST_KEPT_TRIPS
        if not any(sign in str(error) for sign in signs) or loops.trips >= most:
            return False
        loops.trips, self._kept, self._captures = 2 * loops.trips, [], Captures(self._model)
        return True

    def find(self, context: Context, args: Any, kwargs: dict[str, Any]) -> tuple[Hashable, Compiled]:
        """Also gives the key of the arguments, which a capture may find to have more that counts."""
        key, tensors = signature(args, kwargs, self.fields)
        for index, (its_key, its_context, compiled) in reversed(list(enumerate(self._kept))):
            if its_key == key and its_context == context and compiled.holds_for(tensors):
                self._kept.append(self._kept.pop(index))
                return key, compiled
        with _activity.showing(self._options.shows_progress):
            compiled = self._translate(context, Arguments(self._model, args, kwargs, self.fields), tensors)
        key = signature(args, kwargs, self.fields)[0]
        compiled.arguments = Arguments(self._model, args, kwargs, self.fields)
        self._kept = [*self._kept, (key, context, compiled)][-lib.TG_CACHED_PROGRAMS :]
        return key, compiled

    def _with_loops_that_suit(self, translate: Callable[[], Translated]) -> Translated:
        """A true error comes again once the loops are written out."""
        self._loops.are_met = False
        try:
            return translate()
        except Exception as error:
            if not self._loops.are_met:
                raise
            logger.info("forward's loops are written out, trip by trip: %s", error)
        self._loops.are_written_out = True
        try:
            return translate()
        except BaseException:
            self._loops.are_written_out = False
            raise

    @collector_paused()
    def _translate(self, context: Context, arguments: Arguments, tensors: Sequence[torch.Tensor]) -> Compiled:
        options, weights = self._options, {name: weight for name, weight, _generation in context.weights}
        has_batch_norm = any(
            mode and isinstance(m, nn.modules.batchnorm._BatchNorm) for m, mode in context.modes
        )
        batch = _batches.split(arguments, options, self.largest_micro_batch, has_batch_norm, context.parts)
        purpose = Purpose(
            context.trains, context.advances, context.trained, context.optimized, context.is_traced
        )
        use = Use(context.trains, context.trained, options.replication_factor, self._loops)
        captures = self._captures.count
        # Ranks with rows of their own must not come to different programs.
        has_unread_integers = any(x.is_meta and not x.is_floating_point() for x in tensors)
        is_readable = context.parts == 1 and not has_unread_integers
        samples = next(batch.micro_batches_of(tensors, arguments.order)) if is_readable else None

        def translation(capture: Capture, sizes: Sizes) -> tuple[Capture, Sizes, Program]:
            self.fields |= capture.fields
            return capture, sizes, translate(weights, arguments, batch, options, purpose, capture, sizes)

        with between_hooks() as has_hooks, in_modes(dict(context.modes)):
            try:
                with unread(weights.values()):
                    capture, sizes, program = self._with_loops_that_suit(
                        lambda: self._captures.translate(
                            arguments, batch.shapes, context, use, samples, translation
                        )
                    )
            except (Error, MemoryError):
                raise
            except Exception as error:
                first = next(batch.micro_batches_of(tensors, arguments.order))
                raise true_failure(error, self._model, arguments, first, context.trains)  # noqa: B904
        if has_hooks:  # they may have taken back a patch that forward read
            capture.watch.renew()
        if captures < self._captures.count == _MANY_CAPTURES:
            logger.warning(
                "forward has been captured %d times. Each new value of a plain argument, an array or an "
                "attribute that it reads costs a capture, and so does each new size or branch that an "
                "integer argument's values decide; other tensor arguments and buffers cost none",
                _MANY_CAPTURES,
            )
        constants = {name: x for name, x in capture.sources if x is not None}
        name = type(self._model).__name__
        compiled = Compiled(name, program, arguments, options, weights, context.trained, capture.watch)
        if decisions := capture.decisions:
            compiled.is_decided_alike = lambda given: all(
                decisions.hold(sizes, each) for each in batch.micro_batches_of(given, arguments.order)
            )
            if not compiled.is_decided_alike(tensors):
                raise UnsupportedError(
                    "the arguments' values decide a branch or a size in forward, and this call's "
                    f"micro-batches differ in it; give a call one micro-batch, or {BRANCH_REMEDY}"
                )
        refuse_sharing(constants | {name: weights[name].tensor for name in compiled.model}, compiled.changing)
        self.largest_micro_batch = max(self.largest_micro_batch, batch.rows or 0)
        return compiled

    def select(self, compiled: Compiled, is_trainers: bool, **training: Any) -> tegula.Executor:
        """The keywords are the optimiser's fields of the options."""
        if self.executor is None:
            self.deals_replicas_first |= compiled.program.batch.parts > 1
        machine = dataclasses.replace(
            compiled.settings.machine, deals_replicas_first=self.deals_replicas_first
        )
        settings = dataclasses.replace(compiled.settings, machine=machine, **training)
        with _activity.showing(self._options.shows_progress), remedies_as_calls():
            if self.executor is None:
                self.executor = self._first_executor(compiled, settings)
            else:
                self.executor.select(compiled.model, settings)
        if not compiled.is_prepared:
            compiled.prepare(self.executor, is_trainers)
        return self.executor

    def _first_executor(self, compiled: Compiled, settings: tegula.Options) -> tegula.Executor:
        _compare_weights(compiled.variables.values(), settings.machine)
        executor = tegula.Executor(compiled.model, settings)
        if self._options.profile_dir is not None and not settings.machine.offline:
            self.recording = Recording(executor, self._options.profile_dir)
        return executor

    def finish_profile(self) -> None:
        if self.recording:
            self.recording.finish()
