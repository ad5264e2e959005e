"""PyTorch's optimisers, with PopTorch's further arguments. They also still work on the host."""

from typing import Any

import torch

from tegula.errors import InvalidError, UnsupportedError
from tegula.torch.options import notice_hint

__all__ = ["SGD", "Adam", "AdamW"]

_STATE_TYPES = (
    "accum_type",
    "velocity_accum_type",
    "first_order_momentum_accum_type",
    "second_order_momentum_accum_type",
)


class _DeviceSettings:
    """`loss_scaling` and `max_grad_norm` are attributes, which `setOptimizer` reads again. Gradients and
    state are f32 whatever type is asked for."""

    def __init__(
        self,
        *arguments: Any,
        loss_scaling: float | None = None,
        max_grad_norm: float | None = None,
        **keywords: Any,
    ) -> None:
        for name in _STATE_TYPES:
            dtype = keywords.pop(name, None) or torch.float32
            if dtype not in (torch.float16, torch.float32):
                raise InvalidError(f"{name} must be torch.float16 or torch.float32, not {dtype}")
            setattr(self, name, dtype)
        for name in "velocity_scaling", "use_combined_accum":
            if keywords.pop(name, None):
                notice_hint(name)
        if keywords.pop("bias_correction", None) is False:
            raise UnsupportedError("bias_correction=False is not supported")
        super().__init__(*arguments, **{name: value for name, value in keywords.items() if value is not None})
        self.loss_scaling = 1.0 if loss_scaling is None else loss_scaling
        self.max_grad_norm = max_grad_norm

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("loss_scaling", "max_grad_norm", *_STATE_TYPES)}
        return torch.optim.Optimizer.__getstate__(self) | own


class SGD(_DeviceSettings, torch.optim.SGD):
    pass


class Adam(_DeviceSettings, torch.optim.Adam):
    pass


class AdamW(_DeviceSettings, torch.optim.AdamW):
    pass
