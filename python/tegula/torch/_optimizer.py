"""A PyTorch optimiser's hyper-parameters and state, as those of one of the library's own rules."""

import inspect
import math
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from tegula._turns import SHARED
from tegula.errors import InvalidError, UnsupportedError
from tegula.options import OptimizerOptions, ParameterGroup
from tegula.state import OptimizerState
from tegula.torch import optim
from tegula.torch._host import Weight, note_step, prepare_step
from tegula.torch._loan import Loan, is_kept
from tegula.torch._tensors import to_floats

_STATE = "_tegula_state"
_STOCK_MODULES = torch.optim.__name__, optim.__name__
_KINDS = {
    optim.AdamW: "adamw",
    optim.RMSprop: "rmsprop",
    torch.optim.SGD: "sgd",
    torch.optim.AdamW: "adamw",
    torch.optim.Adam: "adam",
    torch.optim.RMSprop: "rmsprop",
    optim.LAMB: "lamb",
}
# PyTorch's name for each of the library's slots.
_ADAM_SLOTS = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"}
_OTHER_SLOTS = {
    "sgd": {"first_moment": "momentum_buffer"},
    "rmsprop": {
        "square_average": "square_avg",
        "momentum": "momentum_buffer",
        "gradient_average": "grad_avg",
    },
}
_RATES = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "momentum": "momentum",
    "eps": "epsilon",
    "alpha": "beta2",
    "max_weight_norm": "max_weight_norm",
}
_FORM = ("nesterov", "centered", "decoupled_weight_decay")  # all groups must agree on these
_LACKING = ("dampening", "amsgrad", "maximize")
_KEYS = (*_RATES, *_FORM, *_LACKING)
_ATTRIBUTES = ("loss_scaling", "max_grad_norm", "bias_correction", "use_tf_variant", "step")


def _kind(optimizer: Optimizer) -> str:
    return next(name for kind, name in _KINDS.items() if isinstance(optimizer, kind))


def fewest_slots(optimizer: Optimizer) -> int:
    has_momentum = any(group.get("momentum") for group in optimizer.param_groups)
    return {"sgd": int(has_momentum), "rmsprop": 1}.get(_kind(optimizer), len(_ADAM_SLOTS))


def _has_own_method(optimizer: Optimizer, base: type) -> bool:
    """One that takes part in a step and is not the base's. A scheduler and the profiler wrap `step`."""
    for name in "step", "_init_group", "_update", "_update_as_tensorflow":
        if not hasattr(base, name):
            continue
        method, wanted = getattr(optimizer, name), inspect.unwrap(getattr(base, name))
        if not getattr(wanted, "__module__", "").startswith(_STOCK_MODULES):  # the base has been patched
            return True
        while (method := getattr(method, "__func__", method)) is not wanted:
            scope = getattr(method, "__globals__", {}).get("__name__", "")
            if not (scope.startswith("torch.") and hasattr(method, "__wrapped__")):
                return True
            method = method.__wrapped__
    return False


def step_hooks(optimizer: Optimizer) -> list[dict[int, Any]]:
    return [
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _global_optimizer_pre_hooks,
        _global_optimizer_post_hooks,
    ]


def has_stock_step(optimizer: Optimizer) -> bool:
    """Whether a step runs no code but that of `torch.optim` or of Tegula's `optim`."""
    base = next(kind for kind in type(optimizer).__mro__ if kind.__module__.startswith(_STOCK_MODULES))
    return (
        base not in (Optimizer, optim.Optimizer)
        and not _has_own_method(optimizer, base)
        and all(
            hook in (prepare_step, note_step) for table in step_hooks(optimizer) for hook in table.values()
        )
    )


def _forms(optimizer: Optimizer) -> set[tuple[bool, ...]]:
    return {tuple(bool(group.get(key)) for key in _FORM) for group in optimizer.param_groups}


def is_built_in(optimizer: Optimizer) -> bool:
    """Whether one of the library's own rules makes its step. Any other is traced."""
    return (
        issubclass(type(optimizer), tuple(_KINDS))
        and has_stock_step(optimizer)
        and not getattr(optimizer, "use_tf_variant", False)
        and not any(group.get(option) for group in optimizer.param_groups for option in _LACKING)
        and len(_forms(optimizer)) == 1
    )


def check(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InvalidError(f"the optimiser must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UnsupportedError(
            f"the step of {type(optimizer).__name__} runs the model again, through a closure; train with "
            'torch.compile(model, backend="tegula")'
        )


def clip_norm(optimizer: Optimizer) -> float | None:
    """Another library's optimiser that has a `max_grad_norm` does its own clipping."""
    scope = inspect.unwrap(type(optimizer).step).__module__
    is_for_us = isinstance(optimizer, optim.Optimizer) or scope.startswith("torch.")
    limit = getattr(optimizer, "max_grad_norm", None) if is_for_us else None
    return None if limit is None or math.isinf(limit) else limit


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """What a traced step may depend on, and pickling an optimiser leaves out."""
    if is_built_in(optimizer):
        return {}
    pickled = optimizer.__getstate__()
    left_out = ("_tegula", "_optimizer_state_dict", "_optimizer_load", "_zero_grad", "_opt_called")
    attributes = {k: x for k, x in vars(optimizer).items() if k not in pickled and not k.startswith(left_out)}
    if hasattr(attributes.get("step"), "_wrapped_by_lr_sched"):
        del attributes["step"]
    return attributes


def observe(optimizer: Optimizer) -> list[Any]:
    """What a call must notice a change of, besides the hyper-parameters."""
    state = optimizer.state
    seen = [type(state) is SharedState and state.is_unedited(), *map(vars(optimizer).get, _ATTRIBUTES)]
    for group in optimizer.param_groups:
        seen += None, *map(id, group["params"])
    return seen


def hyperparameters(optimizer: Optimizer) -> list[Any]:
    """A scheduler writes into a rate that is a tensor."""
    seen: list[Any] = []
    for group in optimizer.param_groups:
        seen += float(group["lr"]), *map(float, group.get("betas", ())), *map(group.get, _KEYS)
    return seen


def _rates(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """A scheduler or the user may have put keys in a group that its optimiser does not read."""
    rates = {name: float(group[key]) for key, name in _RATES.items() if key in optimizer.defaults}
    if "betas" in optimizer.defaults:
        rates["beta1"], rates["beta2"] = map(float, group["betas"])
    return rates


def _patterns(names: Iterable[str]) -> str:
    return ",".join(re.sub(r"[][*?\\]", r"\\\g<0>", name).replace(",", "?") for name in sorted(names))


def group_names(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> list[set[str]]:
    """The names in `weights` of each group's parameters."""
    names = {id(tensor): name for name, tensor in weights.items()}
    groups = [{names[id(p)] for p in group["params"] if id(p) in names} for group in optimizer.param_groups]
    if not any(groups):
        raise InvalidError(
            "the optimiser has none of the model's parameters; make it from model.parameters()"
        )
    return groups


def optimized(optimizer: Optimizer) -> frozenset[int]:
    """The ids of the parameters that it would train."""
    ids = [id(x) for group in optimizer.param_groups for x in group["params"] if x.requires_grad]
    if len(set(ids)) < len(ids):
        raise UnsupportedError(
            "the optimiser has a parameter twice, as joining the lists of tied modules gives, and PyTorch "
            "would update it twice in a step; pass each once, as model.parameters() does"
        )
    return frozenset(ids)


def describe(optimizer: Optimizer, groups: list[set[str]], trained: Collection[str]) -> OptimizerOptions:
    kind = _kind(optimizer)
    nesterov, centered, is_decoupled = _forms(optimizer).pop()
    return OptimizerOptions(
        "adamw" if kind == "adam" and is_decoupled else kind,  # type: ignore[arg-type]
        nesterov=nesterov,
        centered=centered,
        no_bias_correction=not getattr(optimizer, "bias_correction", True),
        clip_norm=clip_norm(optimizer),
        groups=[
            ParameterGroup(_patterns(used), **_rates(optimizer, group))
            for group, names in zip(optimizer.param_groups[1:], groups[1:], strict=True)
            if (used := names.intersection(trained))
        ],
        **_rates(optimizer, optimizer.param_groups[0]),
    )


def _slot_keys(optimizer: Optimizer) -> dict[str, str]:
    """By the library's names of the slots, their keys in PyTorch's state."""
    return _OTHER_SLOTS.get(_kind(optimizer), _ADAM_SLOTS)


def restore_state(
    optimizer: Optimizer, steps: Mapping[Tensor, int], read: Callable[[Tensor, str], Tensor | None]
) -> None:
    """Puts back what `SharedState.without` has left out. `read` gives a parameter's slot, if it has that."""
    keys, has_steps = _slot_keys(optimizer), not isinstance(optimizer, torch.optim.SGD)
    counts = torch.tensor(list(steps.values()), dtype=torch.float32, device="cpu")
    for parameter, count in zip(steps, counts, strict=True):
        if entry := {key: x for slot, key in keys.items() if (x := read(parameter, slot)) is not None}:
            optimizer.state[parameter] = {"step": count.clone()} | entry if has_steps else entry


class SharedState(MutableMapping[Tensor, Any]):
    """The one state of an optimiser, which outlives its executors. While they work on it, this stands in for
    `optimizer.state`. Any use puts the real one back, up to date. The next call takes it as it then is."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.native = OptimizerState()
        self.keeper: object = None  # over ranks, the executor: it could not download alone when collected
        self._optimizer: Any = weakref.ref(optimizer)
        self._host = optimizer.state
        self._has_steps = not isinstance(optimizer, torch.optim.SGD)
        self._slots = _slot_keys(optimizer)
        self._weights: dict[int, Weight] = {}
        self._loan: Loan | None = None  # while the library has newer values than the host
        self.is_mirrored = (
            False  # whether the script keeps an array or an empty dictionary, whose use is unseen
        )

    @classmethod
    def of(cls, optimizer: Optimizer) -> "SharedState":
        if _STATE not in vars(optimizer):
            vars(optimizer)[_STATE] = cls(optimizer)
        return vars(optimizer)[_STATE]

    @staticmethod
    def fetch_of(optimizer: Optimizer) -> None:
        if _STATE in vars(optimizer):
            vars(optimizer)[_STATE].fetch()

    def succeed(self, other: "SharedState") -> None:
        """PopTorch's scripts change the rates by setting a new optimiser, which goes on from the old one."""
        optimizer = self._optimizer()
        if not self._weights and not optimizer.state and self._slots is other._slots and other._weights:
            other.lend([])
            self.native, self.keeper, self._weights = other.native, other.keeper, dict(other._weights)
            self._stand_in()

    def _own_weights(self) -> list[Weight]:
        if (optimizer := self._optimizer()) is None:
            return list(self._weights.values())
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return [self._weights[id(parameter)] for parameter in parameters if id(parameter) in self._weights]

    def _stand_in(self) -> None:
        optimizer = self._optimizer()
        self._host, optimizer.state = optimizer.state, self
        empty = [key for key in self._host if not self._host[key]]
        keeps_empty = (
            any(is_kept(self._host, key) for key in empty) if self._host else is_kept(vars(self), "_host")
        )
        self._loan = Loan(self._host, self.fetch)
        self.is_mirrored = keeps_empty or self._loan.is_seen_outside

    def is_unedited(self) -> bool:
        return self._loan is not None and self._loan.watch.holds()

    def lend(self, weights: Iterable[Weight]) -> None:
        """Gives the library the state of these weights and of all earlier ones, unless it has that."""
        optimizer = self._optimizer()
        new = {id(weight.tensor): weight for weight in weights if id(weight.tensor) not in self._weights}
        if optimizer.state is self and self.is_unedited() and not new:
            return
        if optimizer.state is not self and not self._host:  # replaced, and nothing of it can have been kept
            self._loan = None
        self.fetch()
        self._weights |= new
        optimizer._opt_called = True  # or a scheduler warns that it has made no step
        for weight in self._own_weights():
            self._upload(weight, optimizer.state.get(weight.tensor, {}))
        self._stand_in()

    def _upload(self, weight: Weight, entry: Mapping[str, Any]) -> None:
        given = {
            slot: to_floats(entry[key]) for slot, key in self._slots.items() if entry.get(key) is not None
        }
        for slot in dict.fromkeys([*self.native.slot_names(weight.variable), *given]):
            self.native.slot(weight.variable, slot).write(given.get(slot, 0))
        self.native.set_steps(weight.variable, int(entry.get("step", bool(given))))

    def without(self, stored: Collection[Weight]) -> tuple[defaultdict[Tensor, Any], dict[Weight, int]]:
        """The state but for the entries that a checkpoint of these weights has, and their counts of steps.
        Unless there are others, it fetches nothing, and the next call has nothing to upload."""
        keys = {"step", *self._slots.values()}
        steps = {weight: n for weight in self._own_weights() if (n := self.native.steps(weight.variable))}
        left_out = {
            weight: count
            for weight, count in steps.items()
            if weight in stored and self._host.get(weight.tensor, {}).keys() <= keys
        }
        state = self._host if len(left_out) == len(steps) else self.fetch()
        ids = {id(weight.tensor) for weight in left_out}
        return defaultdict(dict, {x: entry for x, entry in state.items() if id(x) not in ids}), left_out

    def fetch(self) -> defaultdict[Tensor, Any]:
        with SHARED.lock:
            return self._fetch()

    def _fetch(self) -> defaultdict[Tensor, Any]:
        if self._loan is not None:
            for weight in self._own_weights():
                steps = self.native.steps(weight.variable)
                for slot in self.native.slot_names(weight.variable) if steps else ():
                    values = self.native.slot(weight.variable, slot).read()
                    self._loan.give_back(weight.tensor, self._slots[slot], values)
                    if self._has_steps:
                        self._loan.give_back(weight.tensor, "step", np.array(steps, np.float32))
            self._loan.end()
            self._loan, self.keeper, self.is_mirrored = None, None, False
        if (optimizer := self._optimizer()) is None:
            return self._host
        if optimizer.state is self:
            optimizer.state = self._host
        return optimizer.state

    def __getitem__(self, parameter: Tensor) -> Any:
        return self.fetch()[parameter]

    def __setitem__(self, parameter: Tensor, entry: Any) -> None:
        self.fetch()[parameter] = entry

    def __delitem__(self, parameter: Tensor) -> None:
        del self.fetch()[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.fetch())

    def __len__(self) -> int:
        return len(self.fetch())

    def __contains__(self, parameter: object) -> bool:
        return parameter in self.fetch()

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self.fetch().get(parameter, default)

    def __repr__(self) -> str:
        return repr(self.fetch())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().__reduce_ex__(protocol)
