"""PyTorch's types and tensors as the library's."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from tegula.arrays import Array, bfloat16
from tegula.errors import UnsupportedError

_DEVICE_TYPES = {torch.float64: torch.float32, torch.int8: torch.int32, torch.int16: torch.int32}

_NESTS = tuple, list

DIGITS, DIGIT_BASE = 3, 2**22

ONNX_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.bfloat16: 16,
}


def is_sparse(x: Any) -> bool:
    """Of a real tensor that is no parameter. It is compiled in, wherever it comes from."""
    if type(x) is not Tensor:
        return False
    with torch._C.DisableTorchFunction():
        return x.layout is not torch.strided and not x.is_mkldnn and not x.is_nested


def dense_parts(x: Tensor) -> list[Tensor]:
    """The tensors that hold its elements, and their places if it is sparse."""
    if not is_sparse(x):
        return [x]
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        if x.is_sparse:
            return [x._indices(), x._values()]
        by_rows = x.layout in (torch.sparse_csr, torch.sparse_bsr)
        places = [x.crow_indices(), x.col_indices()] if by_rows else [x.ccol_indices(), x.row_indices()]
        return [*places, x.values()]


def named_tensors(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """Parameters and dense buffers. One that is tied has its first name, or else all of them."""
    kinds = model.named_parameters, model.named_buffers
    tensors = {name: x for named in kinds for name, x in named(remove_duplicate=False) if not is_sparse(x)}
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: x for name, x in tensors.items() if first[id(x)] == name or not remove_duplicate}


def device_type(dtype: torch.dtype) -> torch.dtype:
    """The type that the devices compute a tensor of this type in."""
    held = _DEVICE_TYPES.get(dtype, dtype)
    if held not in ONNX_TYPES:
        raise UnsupportedError(f"tensors of type {dtype} are not supported")
    return held


def to_array(tensor: Tensor) -> Array:
    """Shares the tensor's memory."""
    tensor = tensor.detach()
    return (
        tensor.view(torch.int16).numpy().view(bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )


def to_floats(tensor: Tensor) -> Array:
    """As a variable holds it. An integer is a column of digits, the least first, which f32 holds exactly."""
    if tensor.is_floating_point():
        return np.from_dlpack(tensor.detach().float().cpu())  # `numpy` would mark its memory as lent
    digits = tensor.cpu().long().reshape(1, -1) // DIGIT_BASE ** torch.arange(DIGITS)[:, None]
    digits[:-1] %= DIGIT_BASE
    return digits.float().numpy()


def from_floats(array: Array, like: Tensor) -> Tensor:
    """The reverse. Reals stay f32."""
    values = torch.from_numpy(array)
    if like.is_floating_point():
        return values
    return (
        (values.long() * DIGIT_BASE ** torch.arange(DIGITS)[:, None]).sum(0).view(like.shape).to(like.dtype)
    )


def to_tensor(array: Array) -> Tensor:
    """Shares the array's memory."""
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return to_array(torch.empty(0, dtype=dtype)).dtype


def leaves_of(nest: Any) -> list[Any]:
    """pytree's walk would take most of a translation's time."""
    if not issubclass(type(nest), _NESTS):
        return [nest]
    leaves = []
    for part in nest:
        if issubclass(type(part), _NESTS):
            leaves += leaves_of(part)
        else:
            leaves.append(part)
    return leaves


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    return [mapped(function, part) for part in nest] if issubclass(type(nest), _NESTS) else function(nest)


def is_among(x: Any, tensors: Iterable[Any]) -> bool:
    return any(x is other for other in tensors)
