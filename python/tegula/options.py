"""How a model is compiled. The fields are those of tegula/options.h, and None keeps the library's default."""

import difflib
import functools
import inspect
import math
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tegula._library import Arena, constant, ffi, lib, result
from tegula.errors import InvalidError
from tegula.network_model import NetworkModel
from tegula.ranks import LAUNCHER, join
from tegula.state import OptimizerState

Mode = Literal["training", "evaluation", "inference"]
WHOLE_ARRAYS: int = lib.TG_WHOLE_ARRAYS


class Settings:
    """Refuses to set an attribute that its class does not annotate, so that a misspelt option is not lost."""

    def __setattr__(self, name: str, value: Any) -> None:
        kind: type = type(self)
        if name not in vars(self) and name not in (known := _annotated(kind)):
            nearest = difflib.get_close_matches(name, [*known, *vars(kind)], 1)
            remedy = f"did you mean '{nearest[0]}'?" if nearest else f"it has {', '.join(known)}"
            if callable(getattr(kind, name, None)):
                remedy = f"call it: {name}({value!r})"
            raise InvalidError(f"{kind.__name__.lstrip('_')} has no option '{name}' to set; {remedy}")
        super().__setattr__(name, value)


@functools.cache
def _annotated(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in inspect.get_annotations(base)]


@dataclass
class Head(Settings):
    """One term of the loss. `kind` is cross-entropy, nll, bce, mse, l1, huber, output or product."""

    kind: str
    output: str | None = None
    label: str | None = None
    weight: float = 1.0

    def _fields(self, arena: Arena) -> list[Any]:
        return [constant("TG_LOSS_", self.kind), arena.text(self.output), arena.text(self.label), self.weight]


@dataclass
class ParameterGroup(Settings):
    """Other hyper-parameters for the parameters that match `patterns`: shell patterns with commas between."""

    patterns: str
    learning_rate: float = math.nan
    weight_decay: float = math.nan
    momentum: float = math.nan
    beta1: float = math.nan
    beta2: float = math.nan
    epsilon: float = math.nan
    max_weight_norm: float = math.nan


@dataclass
class OptimizerOptions(Settings):
    """PyTorch's formulas and defaults, except that SGD's learning rate is 0.01."""

    kind: Literal["sgd", "adam", "adamw", "lamb", "rmsprop", "none", "network"] = "sgd"
    learning_rate: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    nesterov: bool = False
    beta1: float | None = None
    beta2: float | None = None
    epsilon: float | None = None
    clip_norm: float | None = None
    groups: Sequence[ParameterGroup] = ()
    decay: Literal["none", "step", "cosine"] = "none"
    warmup_steps: int | None = None
    decay_steps: int | None = None
    decay_factor: float | None = None
    centered: bool = False
    no_bias_correction: bool = False
    max_weight_norm: float | None = None
    update: NetworkModel | None = None  # for "network"; see tegula/update.h

    def _struct(self, arena: Arena) -> Any:
        groups = [vars(group) | {"patterns": arena.text(group.patterns)} for group in self.groups]
        limits = [group.pop("max_weight_norm") for group in groups]
        kind = constant("TG_OPTIMIZER_", self.kind)
        converted = {
            "kind": kind,
            "groups": arena.array("tg_parameter_group", groups),
            "group_count": len(groups),
            "group_max_weight_norms": arena.array("double", limits),
            "update": None if self.update is None else self.update.pointer,
            "decay": constant("TG_DECAY_", self.decay),
        }
        return arena.struct("tg_optimizer", kind, **vars(self) | converted)


@dataclass
class Machine(Settings):
    """The simulated machine, and how it is run."""

    target: str | os.PathLike[str] | None = None
    tile_count: int | None = None
    tile_memory: int | None = None
    exchange: Literal["direct", "isolated"] = "direct"
    worker_count: int | None = None
    steal_within_device: bool = False
    offline: bool = False
    ranks: Any = LAUNCHER  # that share the devices; see tegula.ranks.join
    deals_replicas_first: bool = False  # for calls in which each rank gives its own rows
    chaos_seed: int | None = None

    def _struct(self, arena: Arena) -> Any:
        converted = {"exchange": constant("TG_EXCHANGE_", self.exchange), "ranks": join(self.ranks).pointer}
        return arena.struct("tg_machine_options", **vars(self) | converted)


def _precision(name: str) -> int:
    if name not in ("f32", "bf16", "f16"):
        raise InvalidError(f"the precision '{name}' is not one of f32, bf16, f16")
    return constant("TG_", name)


def _offloaded(names: str | Sequence[str]) -> int:
    words = filter(None, names.split(",")) if isinstance(names, str) else names
    return functools.reduce(operator.or_, (constant("TG_OFFLOAD_", word.strip()) for word in words), 0)


@dataclass(kw_only=True)
class Options(Settings):
    """What to compute, on which machine and in what layout."""

    mode: Mode = "training"
    heads: Sequence[Head] = ()
    optimizer: OptimizerOptions | None = None
    machine: Machine = field(default_factory=Machine)
    precision: Literal["f32", "bf16", "f16"] = "f32"
    matmul_precision: Literal["highest", "high", "medium"] = "highest"
    micro_batch: int | None = None
    accumulate: int | None = None
    replicas: int | None = None
    devices: int | None = None
    chunks: int | None = None
    schedule: str | os.PathLike[str] | None = None
    split: Sequence[str] = ()
    costs: str | os.PathLike[str] | None = None
    memory: float | None = None
    recompute: bool = False
    seed: int | None = None
    shuffle: bool | None = None
    return_outputs: bool = False
    gradients: Sequence[str] = ()
    loss_scale: float | None = None
    training_mode: bool = False
    optimizer_state: OptimizerState | None = None
    entry_point: Literal["step", "backward", "update"] = "step"
    cached_programs: int | None = None
    overwrites_gradients: bool = False
    recompute_layers: str | None = None
    tensor_parallel: int | None = None
    shard: Literal["optimizer", "weights"] = "optimizer"
    offload: str | Sequence[str] = ()  # any of optimizer, weights and activations
    offload_dir: str | os.PathLike[str] | None = None
    fit: bool = False
    weight_precision: Literal["f32", "bf16", "f16"] = "f32"
    measures_gradient_norm: bool = False  # for `Executor.watch`, even if nothing clips

    @property
    def matmul_method(self) -> str:
        """How large matrix products multiply with these options, here: f32, int16, bf16 or amx-bf16."""
        arena = Arena()
        return ffi.string(result("const char *", lib.tg_matmul_method, self._struct(arena))).decode()

    def _struct(self, arena: Arena) -> Any:
        converted = {
            "mode": constant("TG_MODE_", self.mode),
            "heads": arena.array("tg_head", [head._fields(arena) for head in self.heads]),
            "head_count": len(self.heads),
            "optimizer": self.optimizer._struct(arena) if self.optimizer else ffi.NULL,
            "machine": self.machine._struct(arena),
            "precision": _precision(self.precision),
            "weight_precision": _precision(self.weight_precision),
            "shard": constant("TG_SHARD_", self.shard),
            "offload": _offloaded(self.offload),
            "matmul_precision": constant("TG_MATMUL_", self.matmul_precision),
            "split": self.split if isinstance(self.split, str) else ",".join(self.split) or None,
            "gradients": arena.texts(self.gradients),
            "gradient_count": len(self.gradients),
            "optimizer_state": self.optimizer_state and self.optimizer_state.pointer,
            "entry_point": constant("TG_ENTRY_", self.entry_point),
        }
        return arena.struct("tg_options", **vars(self) | converted)
