"""Sparse matrices within a capture, as graph networks use them. One is a constant, or is built in `forward`
from its entries. A product with it gathers rows and adds them up, and so costs only those entries."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tegula.errors import InvalidError, UnsupportedError
from tegula.torch._control.constants import outside_capture
from tegula.torch._tensors import is_sparse, leaves_of

_PRODUCTS = {torch.sparse.mm, torch.spmm, torch.mm, torch.mv, torch.matmul}
_PRODUCTS |= {Tensor.mm, Tensor.mv, Tensor.matmul, Tensor.__matmul__}
_SUMS = {torch.add, torch.sub, Tensor.add, Tensor.add_, Tensor.sub, Tensor.sub_}


def _refusal(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Tegula lacks {name} of a sparse tensor, and has only a matrix's products and sums with dense "
        'tensors; call to_dense, or use torch.compile(model, backend="tegula")'
    )


@dataclass(frozen=True, eq=False)
class Entries:
    """Stands for a sparse matrix. Entries at one place add up."""

    rows: Tensor
    columns: Tensor
    elements: Tensor
    shape: torch.Size

    is_sparse, layout, ndim, device = True, torch.sparse_coo, 2, torch.device("cpu")

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _with_dense(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") or not hasattr(Tensor, name) else _refusal(name)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def coalesce(self) -> "Entries":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Entries":
        return replace(self, elements=self.elements.to(*args, **kwargs))

    def t(self) -> "Entries":
        return Entries(self.columns, self.rows, self.elements, self.shape[::-1])

    def to_dense(self) -> Tensor:
        return self.elements.new_zeros(self.shape).index_put((self.rows, self.columns), self.elements, True)

    def __matmul__(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim > 2:
            raise _refusal("a product with a sparse tensor or a stack of matrices")
        if not x.ndim or x.shape[0] != self.shape[1]:
            raise InvalidError(f"the shapes {tuple(self.shape)} and {tuple(x.shape)} cannot be multiplied")
        terms = x.index_select(0, self.columns) * (self.elements[:, None] if x.ndim == 2 else self.elements)
        return terms.new_zeros(self.shape[0], *x.shape[1:]).index_add(0, self.rows, terms)

    mm = mv = matmul = __matmul__


def _built(indices: Any, values: Any, size: Any = None, *, dtype: Any = None, **hints: Any) -> Entries:
    places, elements = torch.as_tensor(indices).long(), torch.as_tensor(values, dtype=dtype)
    if size is None or len(size) != 2 or elements.ndim != 1 or hints.get("requires_grad"):
        raise UnsupportedError("sparse_coo_tensor must be given a matrix's size, and no requires_grad")
    return Entries(places[0], places[1], elements, torch.Size(size))


def _entries(x: Any) -> Any:
    if not is_sparse(x):
        return x
    with outside_capture():
        if x.ndim != 2 or x.dense_dim() or x.requires_grad:
            raise _refusal("further axes, or a gradient,")
        listed = x.to_sparse_coo().coalesce()
        rows, columns = listed.indices()
        return Entries(rows.clone(), columns.clone(), listed.values().clone(), x.shape)


def _with_dense(function: Any, args: Any, kwargs: Any) -> Tensor:
    if function in _SUMS and len(args) == 2 and isinstance(args[0], Tensor) and not is_sparse(args[0]):
        return function(args[0], _entries(args[1]).to_dense(), **kwargs or {})
    if function not in _PRODUCTS or kwargs or len(args) != 2:
        raise _refusal(getattr(function, "__name__", "this function"))
    left, right = map(_entries, args)
    return left @ right if isinstance(left, Entries) else (right.t() @ left.t()).t().contiguous()


class SparseMatrices(TorchFunctionMode):
    """What is done to constant ones alone, PyTorch works out."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.sparse_coo_tensor:
            return _built(*args, **kwargs)
        operands = [x for x in leaves_of([*args, *kwargs.values()]) if isinstance(x, Tensor | Entries)]
        if not any(isinstance(x, Entries) or is_sparse(x) for x in operands):
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        is_in_place = "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
        if not all(map(is_sparse, operands)) or is_in_place:
            return _with_dense(function, args, kwargs)
        with outside_capture():
            return function(*args, **kwargs)
