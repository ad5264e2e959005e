"""Capturing `forward` as a graph, with symbolic sizes where the model allows it."""

import collections
import contextlib
import functools
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import _compiling_state_context
from torch.distributions import constraints

from tegula._library import lib, logger
from tegula.errors import Error, UnsupportedError
from tegula.torch._arguments import Arguments, Call, Results
from tegula.torch._autograd import following_autograd, parameter_hooks
from tegula.torch._buffers import following_buffers
from tegula.torch._control.following import following_values
from tegula.torch._control.loops import Loops
from tegula.torch._control.regions import refuse_escapes
from tegula.torch._decisions import Decisions
from tegula.torch._hooks import place_hooks
from tegula.torch._host import Weight
from tegula.torch._lines import is_users, lines_of, locate
from tegula.torch._operators.recurrent import RecurrentLayers
from tegula.torch._reads import Reads
from tegula.torch._repetition import check_draws, check_repetition, noticing_draws, noticing_seeds
from tegula.torch._sparse import SparseMatrices
from tegula.torch._stand_ins import StandIns
from tegula.torch._structure import unchanged_attributes
from tegula.torch._surroundings import Surroundings
from tegula.torch._symbols import Guards, Shape, Sizes, new_symbol, sizes_as_numbers
from tegula.torch._tensors import named_tensors
from tegula.torch._tracer import Tracer
from tegula.torch.blocks import announcing_blocks
from tegula.torch.markers import capturing

Translated = TypeVar("Translated")

UNNAMED = "constant "  # and a number, for one that is no attribute of a module


class Use(NamedTuple):
    trains: bool
    trained: frozenset[str]
    replicas: int
    loops: Loops


class Reading(NamedTuple):
    """How far a capture may read its inputs' values; see `_decisions`."""

    samples: Sequence[Tensor] | None = None  # a micro-batch
    fixes_all: bool = False


_NO_READING = Reading()


def _is_said_to_be_causal(_mask: Any, is_causal: bool | None = None, _size: Any = None) -> bool:
    return is_causal is True


def _is_asked_by_pytorch() -> bool:
    return not is_users(sys._getframe(1))


def _is_positive_definite(x: Tensor) -> Tensor:
    """PyTorch's own returns early, by a branch on values."""
    return constraints.symmetric.check(x) & (torch.linalg.cholesky_ex(x).info == 0)


@contextlib.contextmanager
def _as_in_export(says_so: bool) -> Iterator[None]:
    """Libraries keep their checks on values out of an export. Indexing, `max` and `min` keep sizes symbolic
    in one, and no choice of a back end adds guards on them. Unless it `says_so`, libraries take it for
    torch.compile, where they keep closer to their eager code."""
    is_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with (
            torch.backends.nnpack.flags(enabled=False),
            torch.compiler.set_stance("force_eager"),
            patch.object(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True),
            # It compares the mask's values, only to give attention a hint.
            patch.object(nn.modules.transformer, "_detect_is_causal_mask", _is_said_to_be_causal),
            patch.object(constraints.positive_definite, "check", _is_positive_definite),
            _compiling_state_context(),
            contextlib.nullcontext()
            if says_so
            else patch.object(torch.compiler, "is_exporting", _is_asked_by_pytorch),
            _NonStrictTorchFunctionHandler(),
            _override_builtin_ops(),
        ):
            yield
    finally:
        torch._C._set_mkldnn_enabled(is_enabled)


class _GradMode:
    """A capture always runs with gradients, but a `forward` that asks is told its caller's mode."""

    def __init__(self, trains: bool) -> None:
        self._trains, self._is_enabled = trains, trains or torch.is_grad_enabled()
        self._was_asked = False

    def answering(self) -> contextlib.AbstractContextManager[Any]:
        plain, thread = torch.is_grad_enabled, threading.get_ident()

        def is_grad_enabled() -> bool:
            is_asked = threading.get_ident() == thread and is_users(sys._getframe(1))
            self._was_asked |= is_asked
            return plain() and (self._is_enabled or not is_asked)

        return patch.object(torch, "is_grad_enabled", is_grad_enabled)

    def checks(self) -> list[Callable[[], bool]]:
        matters = self._was_asked and not self._trains
        return [lambda: torch.is_grad_enabled() == self._is_enabled] if matters else []


def _trace(
    model: nn.Module,
    run: Callable[[Tracer, Sequence[Tensor]], list[Tensor]],
    shapes: Sequence[Shape],
    dtypes: Sequence[torch.dtype],
    symbolic: set[int],
    trains: bool = False,
    reading: Reading = _NO_READING,
) -> Tracer:
    """The graph's inputs are the model's tensors, and then those that `run` gets."""
    own, paths = named_tensors(model), {id(module): path for path, module in model.named_modules()}
    is_inference = any(x.is_inference() for x in own.values())  # which autograd refuses
    with torch.inference_mode(is_inference), torch.set_grad_enabled(not is_inference):
        tracer, axes = Tracer(functools.partial(locate, paths)), itertools.count()
        mode = tracer.fake_mode

        def size_of(size: int, axis: int) -> Any:
            return new_symbol(mode.shape_env, axis, size) if axis in symbolic else size

        stand_ins = StandIns(tracer, own)
        for name, x in own.items():  # a change to one that is compiled in makes another capture
            is_fixed = not x.is_floating_point() and not name.endswith("num_batches_tracked")
            if is_fixed and (values := Weight.of(x).integers) is not None:
                tracer.known.constants[tracer.node_of(x)] = values
        with mode:
            inputs = [
                tracer.add_input(torch.empty([size_of(size, next(axes)) for size in shape], dtype=dtype))
                for shape, dtype in zip(shapes, dtypes, strict=True)
            ]
        if reading.samples is not None:
            samples = dict(zip(map(tracer.node_of, inputs), reading.samples, strict=True))
            tracer.decisions = Decisions(tracer.known, samples, reading.fixes_all)
        try:
            with (
                capturing(),
                announcing_blocks(model),
                unchanged_attributes(model),
                _as_in_export(not reading.fixes_all),
                stand_ins,
            ):
                tracer.trace(functools.partial(run, tracer, inputs))
        except Error as error:
            if lines := lines_of(error):
                error.args = (f"{error} (at {lines})",)
            raise
    if trains:
        stand_ins.settle_gradients()
    return tracer


class Capture:
    """One run of `forward`. The `symbolic` axes, numbered through all the inputs, start as symbols."""

    def __init__(
        self,
        model: nn.Module,
        arguments: Arguments,
        shapes: Sequence[Shape],
        symbolic: set[int],
        use: Use,
        reading: Reading,
    ) -> None:
        hooks = parameter_hooks(model) if use.trains else []
        reads, drawn, changed = Reads(model), list[str](), []
        grad_mode, surroundings = _GradMode(use.trains), Surroundings()
        self.seeds: list[str] = []

        def forward(tracer: Tracer, call: Call) -> Any:
            with (
                following_autograd(hooks, use.trains),
                following_buffers(model, use.replicas),
                RecurrentLayers(),
                SparseMatrices(),
                grad_mode.answering(),
                noticing_seeds(self.seeds),
                following_values(tracer, use.loops),
            ):
                return model(*call.args, **call.kwargs)

        def run(tracer: Tracer, tensors: Sequence[Tensor]) -> list[Tensor]:
            self.guards, call = Guards(tensors), arguments.around(tensors)
            try:
                with (
                    sizes_as_numbers() if symbolic else contextlib.nullcontext(),
                    noticing_draws(drawn),
                    surroundings.noting(),
                    reads.noting(call),
                ):
                    returned = forward(tracer, call)
                self.results = Results(returned, call)
                changed.extend(reads.changed())
            finally:
                reads.restore()
            return self.results.take_tensors()

        def repeat(tracer: Tracer, tensors: Sequence[Tensor]) -> list[Tensor]:
            again = functools.partial(forward, tracer)
            if drawn:
                check_draws(model, arguments, tensors, again)
            if changed or reads.iterators or reads.clock_line:
                check_repetition(model, arguments, tracer, tensors, reads, again, use.trained)
            return []

        self.sizes = [size for shape in shapes for size in shape]
        tracer = _trace(model, run, shapes, arguments.dtypes, symbolic, use.trains, reading)
        if changed or drawn or reads.iterators or reads.clock_line:
            _trace(model, repeat, shapes, arguments.dtypes, set(), reading=reading)
        self.decisions, self.fixes_all = tracer.decisions or None, reading.fixes_all
        if self.decisions:
            self.decisions.finish()
        unwatched = [x for x in tracer.constants if not reads.has_read(x)]
        own = named_tensors(model)
        _refuse_new_aliases(own, unwatched)
        if surroundings.waits and not all(_is_literal(tracer.node_of(x)) for x in unwatched):
            raise UnsupportedError(
                f"forward takes a tensor from another thread at {surroundings.waits[0]}, which would keep "
                "its present values; compute it in forward itself, or pass it as an argument"
            )
        self.aliased = reads.aliased
        self.watch = reads.watch([*grad_mode.checks(), *surroundings.checks.values()])
        self.fields = reads.names & arguments.fields
        self.graph = tracer.graph
        self.deciding = {name for name, x in own.items() if tracer.node_of(x) in tracer.known.read}
        refuse_escapes(self.graph)
        place_hooks(self.graph)
        # For each placeholder: the first name of one of the model's tensors, "" for an input, or a constant.
        self.sources: list[tuple[str, Tensor | None]] = [
            *((name, None) for name in own),
            *(("", None) for _shape in shapes),
            *_named_constants(model, tracer.constants),
        ]


def _is_literal(constant: torch.fx.Node) -> bool:
    """As `torch.tensor` makes."""
    return all(user.target is torch.ops.aten.lift_fresh_copy.default for user in constant.users)


def _refuse_new_aliases(own: Mapping[str, Tensor], unwatched: Sequence[Tensor]) -> None:
    """The constructors of PyTorch's classes of tensors are no operators, so what they make is a constant."""
    storages = {torch._C._storage_address(x) for x in unwatched if torch._C._has_storage(x)}
    for name, x in own.items() if storages else ():
        if torch._C._has_storage(x) and torch._C._storage_address(x) in storages:
            raise UnsupportedError(
                f"forward makes another tensor on the memory of '{name}', as nn.Parameter does, which would "
                "keep its present values; use the tensor itself, or detach it"
            )


def _named_constants(model: nn.Module, constants: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    wanted = set(map(id, constants))
    names = {
        id(x): f"{path}.{name}".lstrip(".")
        for path, module in (model.named_modules() if wanted else ())
        for name, x in vars(module).items()
        if id(x) in wanted
    }
    return [(names.get(id(x), f"{UNNAMED}{index}"), x) for index, x in enumerate(constants)]


class Captures:
    """A model's captures, the most recently used first."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.count = model, 0
        self._kept: collections.deque[tuple[Hashable, Capture]] = collections.deque(
            maxlen=lib.TG_CACHED_PROGRAMS
        )

    def translate(
        self,
        arguments: Arguments,
        shapes: Sequence[Shape],
        context: Hashable,
        use: Use,
        samples: Sequence[Tensor] | None,
        translation: Callable[[Capture, Sizes], Translated],
    ) -> Translated:
        """Translates a capture that holds for these shapes and samples: an earlier one, a symbolic one, a
        static one, or one that fixes all that it can. `context` stands for what else it depends on."""
        form, given = (arguments.form, context), [size for shape in shapes for size in shape]
        earlier = [capture for its_form, capture in self._kept if its_form == form and capture.watch.holds()]

        def attempt(capture: Capture) -> Translated:
            sizes = capture.guards.admit(given)
            if sizes is None:
                raise UnsupportedError("the capture does not hold for its own sizes")
            translated = translation(capture, sizes)
            if capture in earlier:
                self._kept.remove((form, capture))
            self.count += capture not in earlier
            self._kept.appendleft((form, capture))
            return translated

        def fits(capture: Capture) -> bool:
            if (sizes := capture.guards.admit(given)) is None:
                return False
            return not capture.decisions or (samples is not None and capture.decisions.hold(sizes, samples))

        def anew(symbolic: set[int], fixes_all: bool) -> Capture:
            return Capture(self._model, arguments, shapes, symbolic, use, Reading(samples, fixes_all))

        fixes_all = any(capture.fixes_all for capture in earlier)
        has_integers = any(not x.is_floating_point() for x in samples or ())
        failures: list[Exception] = []

        def general() -> Capture | None:
            if fitting := next(filter(fits, earlier), None):
                return fitting
            symbolic = set() if fixes_all else self._symbolic_axes(arguments, shapes, earlier)
            return anew(symbolic, False) if symbolic else None

        def static() -> Capture:
            failures.clear()  # much that works on numbers fails on symbols, and a true error comes again
            return anew(set(), fixes_all)

        def fixing() -> Capture | None:
            [error] = failures
            may_help = not isinstance(error, Error) or (isinstance(error, UnsupportedError) and has_integers)
            return anew(set(), True) if may_help and not fixes_all else None

        for kind in general, static, fixing:
            try:
                if capture := kind():
                    return attempt(capture)
            except Exception as error:
                logger.debug("the %s capture for the shapes %s fails: %s", kind.__name__, shapes, error)
                failures.append(error)
        # One that is not Tegula's may come of how a library treats an export, which the last capture is not.
        raise failures[0 if isinstance(failures[0], Error) else -1]

    def _symbolic_axes(
        self, arguments: Arguments, shapes: Sequence[Shape], earlier: list[Capture]
    ) -> set[int]:
        """Symbols make a capture several times slower, so there are none where they are unlikely to pay."""
        symbolic = set()
        axes = [(size, len(shape) > 3 and axis > 0) for shape in shapes for axis, size in enumerate(shape)]
        for axis, (size, is_of_image) in enumerate(axes):
            others = {c.sizes[axis] for c in earlier if c.guards.is_fixed(axis)} - {0, 1, size}
            if len(others) > 1 + is_of_image:  # forward needs the number, as a loop over it does
                return set()
            has_varied = any(capture.sizes[axis] != size for capture in earlier)
            if size > 1 and (has_varied or not is_of_image):
                symbolic.add(axis)
        return symbolic


@contextlib.contextmanager
def in_modes(modes: Mapping[nn.Module, bool]) -> Iterator[None]:
    before = {module: module.training for module in modes}
    try:
        for module, mode in modes.items():
            module.training = mode
        yield
    finally:
        for module, mode in before.items():
            module.training = mode
