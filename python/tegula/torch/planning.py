"""Planning a PyTorch model, and searching for its layout. No weight is read, and no argument unless its
integers decide a branch or a size, so both may be on `meta`."""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import tegula
from tegula._activity import showing
from tegula._library import logger
from tegula._turns import SHARED
from tegula.errors import Error, InvalidError
from tegula.network import Shape
from tegula.options import OptimizerOptions
from tegula.torch import _optimizer
from tegula.torch._calls import calls_for
from tegula.torch._compiled import Compiled
from tegula.torch._host import Weight
from tegula.torch._loss import NO_LOSS
from tegula.torch._nests import Assembly, Walk
from tegula.torch._programs import Context, Programs
from tegula.torch._tensors import DIGITS, named_tensors
from tegula.torch.executor import PoplarExecutor, _unwrapped
from tegula.torch.options import Options

_SAMPLE_SIZE = 32  # of each axis of a weight on which an optimiser is tried
_PLAIN = {"replicas": 1, "devices": 1, "tensor_parallel": 1, "accumulate": 1, "shard": "optimizer"}
_SEARCHED = *_PLAIN, "schedule", "chunks", "split", "offload", "recompute"


class _Unread(Weight):
    """A weight of which the library is told only the shape."""

    @property
    def variable(self) -> Any:
        shape = self.tensor.shape
        return Shape(shape if self.tensor.is_floating_point() else (DIGITS, shape.numel()))


@contextlib.contextmanager
def _with_constants(model: nn.Module) -> Iterator[None]:
    """Tensors that are compiled in need elements. On `meta` they get those that hide nothing and index within
    any table."""
    with contextlib.ExitStack() as undo:
        made: dict[int, Tensor] = {}
        for module in model.modules():
            for table in module._buffers, vars(module):
                for name, x in list(table.items()):
                    is_weight = table is module._buffers and isinstance(x, Tensor) and x.is_floating_point()
                    if isinstance(x, Tensor) and x.is_meta and not is_weight:
                        fill = 0.5 if x.is_floating_point() else x.dtype == torch.bool
                        table[name] = made.setdefault(id(x), torch.full(x.shape, fill, dtype=x.dtype))
                        undo.callback(table.__setitem__, name, x)
        yield


def _state_per_element(optimizer: Optimizer) -> float:
    """From one step of a copy of it, on small weights."""
    trial = object.__new__(type(optimizer))
    vars(trial).update({name: x for name, x in vars(optimizer).items() if name != "step"})
    trial.state = collections.defaultdict(dict)
    trial.param_groups = [copy.copy(group) for group in optimizer.param_groups]
    weights = {}  # by their samples
    for group in trial.param_groups:
        shapes = collections.Counter(x.shape for x in group["params"])
        small = ([min(size, _SAMPLE_SIZE) for size in shape] for shape in shapes)
        group["params"] = [nn.Parameter(torch.ones(shape)) for shape in small]
        for sample, (shape, count) in zip(group["params"], shapes.items(), strict=True):
            sample.grad, weights[sample] = torch.ones_like(sample), count * shape.numel()
    with torch.random.fork_rng(devices=()):
        trial.step()

    def copies(sample: Tensor) -> int:
        state = trial.state.get(sample, {}).values()
        return sum(isinstance(x, Tensor) and x.shape == sample.shape for x in state)

    kept = sum(copies(sample) * elements for sample, elements in weights.items())
    return kept / max(sum(weights.values()), 1)


def _like(optimizer: Optimizer) -> OptimizerOptions:
    """A traced step is compiled from real state. The library's own rule that keeps as much stands for it."""
    rules = [
        OptimizerOptions("sgd"),
        OptimizerOptions("sgd", momentum=0.9),
        OptimizerOptions("adam"),
        OptimizerOptions("rmsprop", momentum=0.9, centered=True),
    ]
    slots = min(round(_state_per_element(optimizer)), len(rules) - 1)
    logger.warning(
        "%s is planned as an optimiser that keeps %d numbers for each weight", type(optimizer).__name__, slots
    )
    return dataclasses.replace(rules[slots], clip_norm=_optimizer.clip_norm(optimizer))


class _Planner:
    """Translates a model as its executor would."""

    def __init__(self, model: nn.Module, options: Options, optimizer: Optimizer | None) -> None:
        self._model, self._programs = model, Programs(model, options)
        self._tensors = named_tensors(model)
        for name in (name for name, x in self._tensors.items() if nn.parameter.is_lazy(x)):
            raise InvalidError(
                f"'{name}' belongs to a lazy module, and has no shape; call the model once first"
            )
        self._must_train = optimizer is not None
        if optimizer is None and model.training and any(x.requires_grad for x in model.parameters()):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        self._optimizer = optimizer
        self._rule = None
        if optimizer is not None:
            _optimizer.check(optimizer)
            self._groups = _optimizer.group_names(optimizer, self._tensors)
            self._rule = None if _optimizer.is_built_in(optimizer) else _like(optimizer)
        self._weights = tuple((name, _Unread(x), 0) for name, x in self._tensors.items())

    def _find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Compiled:
        modes = tuple((module, module.training) for module in self._model.modules())
        context = Context(self._weights, modes)
        if self._optimizer is not None:
            names = (name for group in self._groups for name in group if self._tensors[name].requires_grad)
            optimized = _optimizer.optimized(self._optimizer)
            context = dataclasses.replace(context, trained=frozenset(names), trains=True, optimized=optimized)
        return self._programs.find(context, args, kwargs)[1]

    def translate(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[tegula.NetworkModel, tegula.Options]:
        try:
            compiled = self._find(args, kwargs)
        except InvalidError as error:
            if self._must_train or not str(error).startswith(NO_LOSS):
                raise
            self._optimizer = None
            compiled = self._find(args, kwargs)
        self._must_train = True
        if (optimizer := self._optimizer) is None:
            return compiled.model, compiled.settings
        scale = getattr(optimizer, "loss_scaling", 1)
        return compiled.model, dataclasses.replace(
            compiled.settings,
            optimizer=self._rule or _optimizer.describe(optimizer, self._groups, compiled.trained),
            loss_scale=None if scale == 1 else scale,
        )


def _checked(options: Options | None) -> Options:
    if options is not None and not isinstance(options, Options):
        raise InvalidError(f"the options must be an Options, not a {type(options).__name__}")
    return options.clone() if options else Options()


@contextlib.contextmanager
def _planning(model: nn.Module) -> Iterator[None]:
    """A script may still be under `torch.device("meta")`, where the capture's own constants would be lost."""
    with SHARED.lock, torch.device("cpu"), _with_constants(model):
        yield


def plan(
    model: nn.Module | PoplarExecutor,
    /,
    *args: Any,
    options: Options | None = None,
    optimizer: Optimizer | None = None,
    **kwargs: Any,
) -> dict[str, Any]:
    """The object that `tegula plan --json` prints, for a call of the model's executor with these arguments.
    Without an optimiser, a model in training mode that has a loss trains with SGD, and any other infers."""
    module, options = _unwrapped(model), _checked(options)
    with _planning(module):
        network, settings = _Planner(module, options, optimizer).translate(args, kwargs)
    with showing(options.shows_progress):
        planned = tegula.plan(network, settings, iterations=options.device_iterations)
    for remedy in planned["remedies"]:
        remedy["calls"] = calls_for(remedy["changes"])
    return planned


def _rows_of(tensors: Sequence[Tensor]) -> int:
    rows = min((len(x) if x.ndim else 0 for x in tensors), default=0)
    if rows == 0 or any(len(x) % rows for x in tensors):
        raise InvalidError("tune shares out rows, so each tensor argument needs the batch axis first")
    return rows


def _two_micro_batches(x: Tensor, rows: int) -> Tensor:
    """Integers may decide a branch or a size, so both have the first rows of those."""
    if x.is_meta or x.is_floating_point():
        return torch.empty(2 * rows, *x.shape[1:], dtype=x.dtype, device="meta")
    return x[torch.arange(rows).repeat(2) % len(x)]


def _calls_of(layout: dict[str, Any], given: tegula.Options) -> list[str]:
    """What is plain is said only to take back the options' own."""

    def is_said(name: str) -> bool:
        plain = _PLAIN.get(name)
        is_own = getattr(given, name) and getattr(given, name) != plain
        is_moot = layout["devices"] == 1 and name == "chunks"
        return bool(is_own or (layout[name] and layout[name] != plain and not is_moot))

    said = {name: layout[name] for name in _SEARCHED if is_said(name)}
    return calls_for(said | ({"schedule": "1f1b"} if said.get("schedule", "") is None else {}))


def tune(
    model: nn.Module | PoplarExecutor,
    /,
    *args: Any,
    options: Options | None = None,
    optimizer: Optimizer | None = None,
    devices: int | None = None,
    batch: int | None = None,
    top: int | None = None,
    time_limit: float | None = None,
    fixed: Collection[str] = (),
    **kwargs: Any,
) -> dict[str, Any]:
    """The object that `tegula tune --json` prints: the fastest layouts for `batch` rows a step on `devices`
    in all, by default as many as the arguments and the options have. Each layout has the `calls` that give it
    to an `Options`. The `fixed` axes, as `tegula.tune` names them, keep the options' values."""
    module, options = _unwrapped(model), _checked(options)
    walk = Walk()
    nest = walk.nest((args, kwargs))
    rows = _rows_of(walk.tensors)
    replicas, accumulate = options.replication_factor, options.Training.gradient_accumulation
    step_rows = max(rows // options.device_iterations, 1)
    # Two micro-batches stand for any number, since the translation differs only for one.
    pair = options.clone().deviceIterations(1).replicationFactor(1)
    pair.Training.gradientAccumulation(2)

    def translated(micro_batch: int) -> tuple[tegula.NetworkModel, tegula.Options]:
        resized = [_two_micro_batches(x, len(x) // rows * micro_batch) for x in walk.tensors]
        return planner.translate(*Assembly(resized).value(nest))

    def model_for_rows(micro_batch: int) -> tuple[tegula.NetworkModel, tegula.Options] | None:
        try:
            return translated(micro_batch)
        except (Error, RuntimeError, ValueError) as error:
            logger.debug("micro-batches of %d rows are passed over: %s", micro_batch, error)
            return None

    with _planning(module), showing(options.shows_progress):
        planner = _Planner(module, pair, optimizer)
        network, settings = translated(max(step_rows // (replicas * accumulate), 1))
        settings = dataclasses.replace(settings, replicas=replicas, accumulate=accumulate)
        tuned = tegula.tune(
            network,
            settings,
            devices=devices,
            batch=batch or step_rows,
            top=top,
            time_limit=time_limit,
            fixed=fixed,
            model_for_rows=model_for_rows,
        )
    for layout in tuned["layouts"]:
        layout["calls"] = _calls_of(layout, settings)
    return tuned
