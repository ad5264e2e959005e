"""`torch.func`'s transforms in a capture: `vmap`, `grad`, `jvp` and those that are made of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tegula.errors import UnsupportedError
from tegula.torch._tensors import leaves_of, mapped

aten = torch.ops.aten

# Takes an operator, its arguments and its keywords, and gives its result.
Record = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

_NORMS = aten.native_layer_norm, aten.native_batch_norm, aten._native_batch_norm_legit
_COPIES = aten.clone.default, aten._unsafe_view.default


def has_wrappers(args: Sequence[Any]) -> bool:
    """As the function that `vjp` gives has, after its transform has ended."""
    tensors = (x for x in leaves_of(args) if isinstance(x, Tensor))
    return any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors))


class BelowTransforms(TorchDispatchMode):
    """The tracer comes before the transforms, whose tensors are wrappers. This mode comes after them, and has
    it record the operators that they turn a call into.

    Some of their formulas compute with a layer or batch norm's statistics, which for autograd are constants.
    Only the norm's own backward operator has a gradient that allows for them."""

    def __init__(self) -> None:
        super().__init__()
        self._record: Any = None
        self._statistics: dict[int, Tensor] = {}  # by identity, with their views and copies

    def run(self, record: Record, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "tegula" and has_wrappers(args):
            raise UnsupportedError(
                "torch.func cannot pass through a recurrent layer or a marker; use autograd.grad"
            )
        sizes = (size for x in leaves_of(args) if isinstance(x, Tensor) for size in x.shape)
        if any(isinstance(size, torch.SymInt) for size in sizes):  # on which some of the formulas crash
            raise UnsupportedError("a transform of torch.func needs sizes that do not depend on values")
        self._record = record
        try:
            with self:
                return op(*args, **kwargs)
        finally:
            self._record = None

    def _as_constant(self, x: Any) -> Any:
        return self._record(aten.detach.default, [x], {}) if id(x) in self._statistics else x

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":
            return op(*args, **(kwargs or {}))
        if op is aten._efficientzerotensor.default:  # whose arithmetic would go round the modes
            op = aten.zeros.default
        moves_statistics = (op.is_view or op in _COPIES) and id(args[0]) in self._statistics
        if not moves_statistics and "norm_backward" not in op.__name__:
            args = mapped(self._as_constant, args)
        result = self._record(op, args, kwargs or {})
        if moves_statistics or op.overloadpacket in _NORMS:
            self._statistics |= {id(x): x for x in leaves_of(result)[not moves_statistics :]}
        return result
