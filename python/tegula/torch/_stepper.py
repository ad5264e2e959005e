"""An executor's optimiser, whether one of the library's own rules makes its step or that is traced."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import tegula
from tegula.torch import _optimizer
from tegula.torch._compiled import Compiled
from tegula.torch._host import Weight
from tegula.torch._optimizer import SharedState
from tegula.torch._stepwise import Step
from tegula.torch._update import TracedOptimizer
from tegula.torch._update.memory import Parameters


class Stepper:
    def __init__(self, optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> None:
        _optimizer.check(optimizer)
        self.optimizer = optimizer
        self._groups = _optimizer.group_names(optimizer, tensors)  # the names of its parameters
        self._traced: TracedOptimizer | None = None
        self._rates: list[Any] = []  # the hyper-parameters that the library has
        self._weights: Mapping[str, Weight] = {}
        self._parameters = Parameters({}, {}, ())  # of the selected program

    def succeed(self, other: "Stepper") -> None:
        """PopTorch's scripts change the rates by setting a new optimiser, which goes on from the old one."""
        old, new = other.optimizer, self.optimizer
        if _optimizer.is_built_in(new) and _optimizer.is_built_in(old):
            TracedOptimizer.fetch(old)
            SharedState.of(new).succeed(SharedState.of(old))
        elif type(new) is type(old) and not new.state:
            parameters = (x for group in new.param_groups for x in group["params"])
            new.state.update({x: copy.deepcopy(old.state[x]) for x in parameters if x in old.state})

    def follow(self, weights: Mapping[str, Weight]) -> frozenset[str]:
        """Takes up what has changed on the host, and gives the names of the parameters to train."""
        self._weights = weights
        self._groups = _optimizer.group_names(self.optimizer, {name: w.tensor for name, w in weights.items()})
        if _optimizer.is_built_in(self.optimizer):
            self._traced = None
            TracedOptimizer.fetch(self.optimizer)
            SharedState.of(self.optimizer).lend(weights.values())
        else:
            SharedState.fetch_of(self.optimizer)
            self._traced = TracedOptimizer.of(self.optimizer)
        return frozenset(
            name for group in self._groups for name in group if weights[name].tensor.requires_grad
        )

    def options_for(self, compiled: Compiled, executor: tegula.Executor | None) -> dict[str, Any]:
        """The optimiser's fields of a program's options."""
        if self._traced:
            trained = {name: w for name, w in self._weights.items() if name in compiled.reached}
            others = {name: w for name, w in self._weights.items() if name not in trained}
            # The last step's network will most likely serve the next.
            last = executor and executor.options.optimizer
            network = last.update if last and trained == self._parameters.trained else None
            self._parameters = Parameters(trained, others, compiled.changing - compiled.trained)
            optimizer, state = self._traced.describe(self.optimizer, network), self._traced.slots.native
        else:
            self._parameters = Parameters({}, {}, ())
            self._rates = _optimizer.hyperparameters(self.optimizer)
            optimizer = _optimizer.describe(self.optimizer, self._groups, compiled.trained)
            state = SharedState.of(self.optimizer).native
        scale = getattr(self.optimizer, "loss_scaling", 1)
        return {"optimizer": optimizer, "optimizer_state": state, "loss_scale": None if scale == 1 else scale}

    def note_executor(self, executor: tegula.Executor) -> None:
        if not self._traced:
            SharedState.of(self.optimizer).keeper = executor if executor.ranks.count > 1 else None

    @property
    def mirrored(self) -> list[SharedState]:
        """What must be fetched after each call."""
        return (
            []
            if self._traced or not SharedState.of(self.optimizer).is_mirrored
            else [SharedState.of(self.optimizer)]
        )

    @property
    def fewest_slots(self) -> int:
        """How many tensors of a parameter's size it is sure to keep for each."""
        return 0 if self._traced else _optimizer.fewest_slots(self.optimizer)

    def has_new_rates(self) -> bool:
        return not self._traced and _optimizer.hyperparameters(self.optimizer) != self._rates

    def set_rates(self, compiled: Compiled, executor: tegula.Executor) -> None:
        executor.set_optimizer(_optimizer.describe(self.optimizer, self._groups, compiled.trained))
        self._rates = _optimizer.hyperparameters(self.optimizer)

    def step(self, executor: Any) -> Step | None:
        """The host's part in each step, if it has one."""
        if self._traced is None:
            return None
        return functools.partial(self._traced.step, self.optimizer, self._parameters, executor)

    def fetch(self) -> None:
        SharedState.fetch_of(self.optimizer)
        TracedOptimizer.fetch(self.optimizer)

    def slots(self, compiled: Compiled, selected: Any) -> Iterator[tuple[Tensor, str, str]]:
        """What this program's checkpoint has of a traced state, with the weights' and slots' names."""
        if self._traced and self._traced.slots.native is selected:
            names = {variable: name for name, variable in compiled.variables.items()}
            leases = [x for x in self._traced.slots.leases.values() if x.slot.weight._variable in names]
            self.fetch()
            yield from ((x.home, names[x.slot.weight.variable], x.slot.name) for x in leases)

    def unstored_state(self, compiled: Compiled, selected: Any) -> tuple[Any, dict[str, int]]:
        """Of one of the library's own rules: what this program's checkpoint lacks of the state, and by name
        the counts of steps of the weights whose slots it has."""
        if self._traced or (state := SharedState.of(self.optimizer)).native is not selected:
            return None, {}
        names = {
            weight: name
            for name, weight in self._weights.items()
            if name in compiled.trained and compiled.variables[name] is weight._variable
        }
        rest, steps = state.without(names)
        return rest, {names[weight]: count for weight, count in steps.items()}
