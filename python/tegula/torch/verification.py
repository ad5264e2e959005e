"""Checking a model of one's own against PyTorch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tegula._library import logger
from tegula.torch._arguments import Arguments, signature
from tegula.torch._draws import drawing, returning_draws
from tegula.torch._eager import preserving, undoing_attributes
from tegula.torch._nests import Walk, spelt
from tegula.torch._tensors import is_sparse, named_tensors
from tegula.torch.executor import PoplarExecutor, _unwrapped
from tegula.torch.markers import noting_losses

# What rounding may explain, as a share of a tensor's largest element, by the model's narrowest type.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-3}
# A gradient that is zero but for rounding is measured against this share of the largest gradient.
_NOISE = 1e-3


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference of an element, and `scale` the largest of PyTorch's elements."""

    kind: str  # "output", "gradient" or "buffer"
    name: str
    error: float
    scale: float

    def __str__(self) -> str:
        return (
            f"{self.kind} '{self.name}' is off by {self.error:.3g}, where PyTorch's reaches {self.scale:.3g}"
        )


class Report(list[Difference]):
    """The tensors that differ, so it is empty if all agree."""

    compared = 0

    def __str__(self) -> str:
        if not self:
            return f"all {self.compared} tensors agree with PyTorch's"
        return "\n  ".join(
            [f"{len(self)} of {self.compared} tensors differ from PyTorch's:", *map(str, self)]
        )


def _outputs(returned: Any) -> dict[str, Tensor]:
    walk = Walk()
    walk.nest(returned, ("result",))
    return {spelt(path): x for path, x in zip(walk.paths, walk.tensors, strict=True)}


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: x.detach().clone() for name, x in model.named_buffers() if not is_sparse(x)}


def _as_reals(tensor: Tensor | None) -> Tensor | None:
    return torch.view_as_real(tensor.resolve_conj()) if tensor is not None and tensor.is_complex() else tensor


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _error(ours: Tensor | None, theirs: Tensor | None) -> float:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return math.inf
    ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
    errors = (ours - theirs).abs().nan_to_num(math.inf, math.inf)
    errors = errors.masked_fill((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)
    return float(errors.max()) if errors.numel() else 0.0


def _copied(model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arguments, tensors = Arguments(model, args, kwargs), signature(args, kwargs)[1]
    return arguments.around([tensors[index].detach().clone() for index in arguments.order])


def _on_tegula(
    model: nn.Module, call: Any, trains: bool
) -> tuple[dict[str, dict[str, Tensor]], float, list[Tensor]]:
    """Gives the loss and the random numbers too. After one step, SGD's momentum is the gradient."""
    parameters = dict(model.named_parameters())
    optimizer = torch.optim.SGD(parameters.values(), 0, momentum=0.5) if trains else None
    executor = PoplarExecutor(model, None, optimizer)
    try:
        with returning_draws(model), torch.enable_grad():
            returned, drawn = executor(*call.args, **call.kwargs)
        outputs = _outputs(returned)
        loss = float(executor._compiled.output("loss")) if executor._compiled and trains else math.nan
    finally:
        executor.destroy()
    state = optimizer.state if optimizer else {}
    gradients = {name: state[x]["momentum_buffer"] for name, x in parameters.items() if x in state}
    return {"output": outputs, "gradient": gradients, "buffer": _buffers(model)}, loss, drawn


def _could_be_loss(x: Tensor) -> bool:
    return x.numel() == 1 and x.requires_grad


def verify(model: nn.Module | PoplarExecutor, /, *args: Any, **kwargs: Any) -> Report:
    """Makes one step here and in PyTorch, without dropout and with the same random numbers, and compares the
    outputs, the gradients and the buffers. A model with no loss is only run. Differences are also logged. The
    model is left as it was."""
    module = _unwrapped(model)

    @contextlib.contextmanager
    def in_pytorch(drawn: list[Tensor] | None) -> Iterator[tuple[dict[str, Tensor], list[Tensor]]]:
        call = _copied(module, args, kwargs)
        with (
            preserving(module),
            undoing_attributes(module, call),
            noting_losses() as marked,
            torch.enable_grad(),
        ):
            with drawing(drawn):
                returned = module(*call.args, **call.kwargs)
            yield _outputs(returned), [x for x in marked if x.requires_grad]

    with in_pytorch(None) as (outputs, marked):
        trains = bool(marked) or any(map(_could_be_loss, outputs.values()))
    with preserving(module):
        ours, loss, drawn = _on_tegula(module, _copied(module, args, kwargs), trains)
    with in_pytorch(drawn) as (outputs, marked):
        if trains:  # Tegula's rule picks among the returned scalars
            scalars = [name for name, x in outputs.items() if _could_be_loss(x)]
            nearest = lambda name: abs(float(ours["output"].get(name, math.inf)) - loss)  # noqa: E731
            sum(x.sum() for x in marked or [outputs[min(scalars, key=nearest)]]).backward()
        gradients = {name: x.grad.to_dense() for name, x in module.named_parameters() if x.grad is not None}
        outputs = {name: x.detach().clone() for name, x in outputs.items()}
        theirs = {"output": outputs, "gradient": gradients, "buffer": _buffers(module)}
    dtypes = {x.dtype for x in (*named_tensors(module).values(), *outputs.values())}
    report = _compare(ours, theirs, max(_TOLERANCES.get(dtype, 0) for dtype in (*dtypes, torch.float32)))
    (logger.warning if report else logger.info)("%s", report)
    return report


def _compare(
    ours: dict[str, dict[str, Tensor]], theirs: dict[str, dict[str, Tensor]], tolerance: float
) -> Report:
    report = Report()
    for kind, expected in theirs.items():
        floor = _NOISE * max(map(_largest, expected.values()), default=0) if kind == "gradient" else 0
        for name in expected | ours[kind]:
            got, wanted = _as_reals(ours[kind].get(name)), _as_reals(expected.get(name))
            if kind == "gradient":  # none is the same as zeros
                got, wanted = (
                    torch.zeros_like(b) if a is None else a for a, b in ((got, wanted), (wanted, got))
                )
            error, scale = _error(got, wanted), 0.0 if wanted is None else _largest(wanted)
            is_real = wanted is not None and wanted.is_floating_point()
            report.compared += 1
            if error > (tolerance * max(scale, floor) + 1e-7 if is_real else 0):
                report.append(Difference(kind, name, error, scale))
    return report
