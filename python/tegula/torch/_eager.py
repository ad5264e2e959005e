"""Running the user's model in PyTorch itself, and leaving no trace of it."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tegula.errors import UnsupportedError
from tegula.torch._arguments import Arguments, Call
from tegula.torch._control.regions import BRANCH_REMEDY
from tegula.torch._lines import lines_of
from tegula.torch._reads import Reads
from tegula.torch._structure import unchanged_attributes
from tegula.torch._tensors import named_tensors


@contextlib.contextmanager
def preserving(model: nn.Module) -> Iterator[None]:
    """Puts back the model's tensors, their gradients, and PyTorch's generator."""
    tables = [(table, dict(table)) for m in model.modules() for table in (m._parameters, m._buffers)]
    saved = [(x, x.detach().clone(), x.grad) for x in named_tensors(model).values() if x.is_leaf]
    try:
        with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
            for tensor, _values, _gradient in saved:
                tensor.grad = None
            yield
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)
        for tensor, values, gradient in saved:
            if tensor.shape != values.shape:
                tensor.data = values
            elif not torch.equal(tensor, values):
                tensor.data.copy_(values)
            tensor.grad = gradient


@contextlib.contextmanager
def undoing_attributes(model: nn.Module, call: Call) -> Iterator[None]:
    reads = Reads(model)
    try:
        with unchanged_attributes(model), reads.noting(call):
            yield
    finally:
        reads.restore()


def _cause(error: Exception, tensors: Sequence[Tensor]) -> str:
    if isinstance(error, GuardOnDataDependentSymNode) or "DataDependent" in type(error).__name__:
        remedy = BRANCH_REMEDY
        if any(x.is_meta and not x.is_floating_point() for x in tensors):
            remedy = f"give the integer and bool arguments real values, not on meta, or else {remedy}"
        return f"a branch, a size or a Python number depends on a tensor's values; {remedy}"
    text = str(error).strip().partition("\n")[0]
    if any(sign in text for sign in ("numpy()", "tolist()", "data pointer", "data is not allocated")):
        return "it needs a tensor's elements on the host, as NumPy does; use PyTorch's operators"
    return f"{type(error).__name__}: {text}"


def true_failure(
    error: Exception, model: nn.Module, arguments: Arguments, tensors: Sequence[Tensor], trains: bool
) -> Exception:
    """What to raise for an exception that is not Tegula's. If `forward` fails in PyTorch too, on these
    tensors of a micro-batch, the fault is the user's, and so is the exception."""
    if not any(x.is_meta for x in (*tensors, *named_tensors(model).values())):
        call = arguments.around([x.detach().clone() for x in tensors])
        with preserving(model), undoing_attributes(model, call), torch.set_grad_enabled(trains):
            try:
                model(*call.args, **call.kwargs)
            except Exception as own:
                own.__suppress_context__ = True
                return own
    lines = lines_of(error)
    failure = UnsupportedError(
        f"forward cannot be compiled{f' at {lines}' if lines else ''}: {_cause(error, tensors)}"
    )
    failure.__cause__ = error
    return failure
