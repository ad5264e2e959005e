"""Operators' fake results, remembered by their arguments' shapes and types.

Finding a result's shape takes PyTorch through autograd, decompositions and symbolic arithmetic, and a model's
repeated blocks ask the same questions again and again. Only that answer is shared: every block's Python runs,
and every operator is recorded with its own arguments."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tegula.torch._derivatives import Application, Derivatives
from tegula.torch._geometry import Geometry, geometry_of
from tegula.torch._symbols import SYMBOLIC, Environment
from tegula.torch._tensors import leaves_of


class _Known(NamedTuple):
    meta: Tensor  # of the result's geometry
    device: torch.device
    requires_grad: bool


def _is_plain_fake(x: Any) -> bool:
    """One whose elements PyTorch knows may decide a result's shape."""
    return type(x) is FakeTensor and x.constant is None and x.layout == torch.strided


def _tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    return [x for x in leaves_of(arguments) if isinstance(x, Tensor)]


def _has_new_storage(result: Tensor, operands: Sequence[Tensor]) -> bool:
    return torch._C._storage_address(result) not in map(torch._C._storage_address, operands)


@functools.cache
def _takes_a_view(op: Any) -> bool:
    """Whether `as_strided` may take one depends on its storage's size too."""
    is_atens = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return is_atens and op.is_view and op is not torch.ops.aten.as_strided.default


def _form(x: Any) -> Hashable:
    if (kind := type(x)) in SYMBOLIC:  # on which `isinstance` is slow; see `sizes_as_numbers`
        return kind, x.node.expr
    if isinstance(x, Tensor):
        sizes = (*x.shape, *x.stride(), x.storage_offset())
        forms = [size if type(size) is int else _form(size) for size in sizes]
        return *forms, x.dtype, x.fake_device, x.requires_grad  # type: ignore[attr-defined]
    return tuple(map(_form, x)) if isinstance(x, tuple | list) else (kind, x)


def _settings() -> Hashable:
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return autocast, torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def _is_bare(x: Any) -> bool:
    """Its geometry says all about it."""
    return _is_plain_fake(x) and not x.is_conj() and not x.is_neg()


def _ctc_results(logs: Tensor, *_others: Any) -> tuple[Tensor, Tensor]:
    return logs.new_empty(logs.shape[1]), logs.new_empty(())


def _bins(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    dtype = (
        torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    )
    return x.new_empty(minlength, dtype=dtype) if minlength else None


# PyTorch sizes these results by their operands' values. Ours have sizes that are known ahead, unless None.
_SIZED_AHEAD: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._ctc_loss.Tensor: _ctc_results,
    torch.ops.aten._ctc_loss.default: _ctc_results,
    torch.ops.aten.bincount.default: _bins,
}


class FakeMode(FakeTensorMode):
    """It remembers views. It comes after autograd, which therefore still ties each to its base."""

    def __init__(self) -> None:
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            super().__init__(shape_env=Environment(), allow_non_fake_inputs=True, export=True)
        self._views: dict[Hashable, Geometry] = {}
        self._passes_checks = False

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Also those that PyTorch cannot run on fake tensors: it fills a tensor with a CTC loss's lengths,
        and checks a quantile's shares by their values, which the devices do for us."""
        if op is torch.ops.aten.ctc_loss.IntList:
            lengths = (torch.empty(len(each), dtype=torch.int64) for each in args[2:4])
            op, args = torch.ops.aten.ctc_loss.Tensor, (*args[:2], *lengths, *args[4:])
        self._passes_checks = op.__name__.startswith(("quantile.", "nanquantile."))
        try:
            return op(*args, **kwargs)
        finally:
            self._passes_checks = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.equal.default and self._passes_checks:
            return True
        if func in _SIZED_AHEAD:
            with self:
                if (sized := _SIZED_AHEAD[func](*args, **(kwargs or {}))) is not None:
                    return sized
        if not _takes_a_view(func) or kwargs or not _is_bare(base := args[0]) or _tensors_in(args[1:]):
            return super().dispatch(func, types, args, kwargs or {})
        key = func, _form(args), _settings()
        if known := self._views.get(key):
            with in_kernel_invocation_manager(self), self.shape_env.suppress_guards():
                view = base.detach().as_strided(known.shape, known.strides, known.offset)
            return FakeTensor(self, view, base.fake_device)
        result = super().dispatch(func, types, args, {})
        if _is_bare(result) and result is not base and not has_free_unbacked_symbols(result):
            geometry = geometry_of(result)
            if geometry.dtype == base.dtype and geometry.storage._cdata == base.untyped_storage()._cdata:
                self._views[key] = geometry
        return result


class FakeResults:
    """Of one capture, whose guards from an operator's first run hold for the later ones too."""

    def __init__(self, mode: FakeTensorMode, derivatives: Derivatives) -> None:
        self._mode, self._derivatives = mode, derivatives
        self._known: dict[Hashable, _Known] = {}
        self._asked: set[Hashable] = set()

    def of(self, application: Application) -> Any:
        op, args, kwargs = application.op, application.args, application.kwargs
        tensors = application.tensors()
        is_observed = torch._C._len_torch_dispatch_stack() > 1  # by a mode besides the fake one
        if (
            op.namespace != "aten"
            or op._schema.is_mutable
            or is_observed
            or not all(map(_is_plain_fake, tensors))
        ):
            return self._derivatives.follow(application, self._mode.run(op, args, kwargs))
        key = op, _form(args), _form(list(kwargs.items())), _settings()
        if known := self._known.get(key):
            if not known.requires_grad:
                return self._make(known)
            return self._derivatives.result_of(application, lambda: self._make(known))
        # PyTorch's own cache makes a first answer slower, and pays only for those that are not kept here.
        with patch.object(self._mode, "cache_enabled", self._mode.cache_enabled and key in self._asked):
            result = self._mode.run(op, args, kwargs)
        self._asked.add(key)
        if _is_plain_fake(result) and _has_new_storage(result, tensors):
            geometry = geometry_of(result)
            if not has_free_unbacked_symbols(result) and _form(geometry.offset) == _form(0):
                self._known[key] = _Known(self._meta(geometry), result.fake_device, result.requires_grad)
        return self._derivatives.follow(application, result)

    def _meta(self, geometry: Geometry) -> Tensor:
        with in_kernel_invocation_manager(self._mode):
            return torch.empty_strided(geometry.shape, geometry.strides, dtype=geometry.dtype, device="meta")

    def _make(self, known: _Known) -> Tensor:
        """A lazy clone has a storage of its own, whose size takes no symbolic arithmetic."""
        with in_kernel_invocation_manager(self._mode):
            empty = torch._lazy_clone(known.meta)
        return FakeTensor(self._mode, empty, known.device)
