"""PopTorch's loop and branch. Outside Tegula they are plain Python, so the model still runs there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tegula.errors import InvalidError
from tegula.torch._control.following import present_structures
from tegula.torch.markers import isRunningOnIpu


def _as_list(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _check_inputs(name: str, inputs: Any) -> None:
    if not isinstance(inputs, tuple | list):
        raise InvalidError(f"{name} must be a list of tensors; pass [x]")
    for index, x in enumerate(inputs):
        if not isinstance(x, Tensor):
            raise InvalidError(f"{name} must be tensors, and item {index} is {x!r}; use torch.tensor")


def _trip(body: Callable[..., Any], *state: Tensor) -> list[Tensor]:
    if len(results := _as_list(body(*state))) != len(state):
        raise InvalidError(f"the body of for_loop takes {len(state)} tensors, and gives {len(results)}")
    return results


def for_loop(count: int, body: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Calls `body` so many times, first on copies of the inputs and then on its own results."""
    _check_inputs("the inputs of for_loop", inputs)
    trip = functools.partial(_trip, body)
    structures = present_structures() if isRunningOnIpu() else None
    if structures and (results := structures.for_loop(count, trip, inputs)):
        return results
    state = [x.clone() for x in inputs]
    for _ in range(count):
        state = trip(*state)
    return state


def _branch(body: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.clone() if isinstance(x, Tensor) else x for x in _as_list(body(*inputs))]


def cond(
    condition: Tensor | bool,
    then_body: Callable[..., Any],
    then_inps: Sequence[Tensor],
    else_body: Callable[..., Any],
    else_inps: Sequence[Tensor],
) -> list[Tensor]:
    """Copies of the results of one body on its inputs. Both must give the same shapes and types."""
    _check_inputs("then_inps", then_inps)
    _check_inputs("else_inps", else_inps)
    then = functools.partial(_branch, then_body, then_inps)
    otherwise = functools.partial(_branch, else_body, else_inps)
    if isRunningOnIpu() and isinstance(condition, Tensor):
        return torch.ops.higher_order.cond(condition, then, otherwise, ())
    return then() if condition else otherwise()
