"""A pass's place in PyTorch's autograd.

As one node it would have autograd visit all its inputs from any output: call an unused weight's hooks with
None, and free the graph behind an unused input. So each output has a node, with edges to a node for each
group of inputs that it depends on. Autograd runs newer nodes first. The outputs' nodes therefore only note
their gradients, and the first of the inputs' nodes runs the backward pass for them all."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Variable

from tegula.torch.backend._dependence import Dependence


class Differentiable(Protocol):
    def backward(self, upstream: dict[int, Tensor], is_retained: bool) -> dict[int, Tensor]: ...
    def spend(self, heads: set[int]) -> None: ...


@dataclass
class _Task:
    """One call of `backward` or `grad`."""

    is_retained: bool
    heads: set[int] = field(default_factory=set)
    upstream: dict[int, Tensor] = field(default_factory=dict)  # that have yet to be passed back
    gradients: dict[int, Tensor] = field(default_factory=dict)  # that have yet to be handed on


def are_saved_tensors_hooked() -> bool:
    """As they are within a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class _Junction:
    def __init__(self, one: Differentiable) -> None:
        self._one, self._tasks = one, dict[int, _Task]()
        self._saver: Any = None

    def save_token(self) -> None:
        """A checkpoint runs its function again when the backward pass asks for a saved tensor, and batch
        norms then advance again. A program saves none by itself."""
        self._saver = torch.empty(0, device="cpu", requires_grad=True).sin().grad_fn

    def receive(self, head: int, gradient: Tensor) -> None:
        if (key := torch._C._current_graph_task_id()) not in self._tasks:
            getattr(self._saver, "_saved_self", None)
            self._tasks[key] = _Task(torch._C._autograd._get_current_graph_task_keep_graph())
            Variable._execution_engine.queue_callback(functools.partial(self._end, key))
        self._tasks[key].heads.add(head)
        self._tasks[key].upstream[head] = gradient

    def hand_on(self, indices: Sequence[int]) -> list[Tensor | None]:
        if (task := self._tasks.get(torch._C._current_graph_task_id())) is None:
            return [None] * len(indices)
        if task.upstream:
            upstream, task.upstream = task.upstream, {}
            earlier, task.gradients = task.gradients, self._one.backward(upstream, task.is_retained)
            for index, gradient in earlier.items():  # a node from another thread may come out of turn
                task.gradients[index] = (
                    gradient + task.gradients[index] if index in task.gradients else gradient
                )
        return list(map(task.gradients.pop, indices, itertools.repeat(None)))

    def _end(self, key: int) -> None:
        if not (task := self._tasks.pop(key)).is_retained:
            self._one.spend(task.heads)


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, junction: _Junction, indices: Sequence[int], *_tensors: Tensor) -> Tensor:
        context.junction, context.indices = junction, indices
        context.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    @torch.compiler.disable  # `backward` may be called from a compiled function
    def backward(context: Any, _nothing: None) -> tuple[Tensor | None, ...]:
        return None, None, *context.junction.hand_on(context.indices)


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, junction: _Junction, head: int, outputs: list[Tensor], *edges: Tensor
    ) -> Tensor:
        context.junction, context.head, context.count = junction, head, 3 + len(edges)
        context.set_materialize_grads(False)
        return outputs[head]

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            context.junction.receive(context.head, gradient)
        return (None,) * context.count


def connect(
    one: Differentiable, dependence: Dependence, tensors: Sequence[Tensor], outputs: list[Tensor]
) -> _Junction:
    """Gives the outputs their `grad_fn`."""
    junction = _Junction(one)
    edges = [_Inputs.apply(junction, group, *map(tensors.__getitem__, group)) for group in dependence.groups]
    for head, groups in dependence.groups_of.items():
        outputs[head] = _Output.apply(junction, head, outputs, *(edges[at] for at in groups))
    return junction
