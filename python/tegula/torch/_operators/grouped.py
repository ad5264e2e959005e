"""Products whose rows come in groups, each with a matrix of its own, as in a mixture of experts."""

import math

import torch

from tegula.torch._builder import Builder, Operand, Value
from tegula.torch._operators.table import rule

_library = torch.library.Library("tegula", "FRAGMENT")
_library.impl(
    _library.define("grouped_mm(Tensor x, Tensor matrices, Tensor ends) -> Tensor"),
    lambda x, matrices, _ends: x.new_empty(x.shape[0], matrices.shape[2]),
    "CompositeExplicitAutograd",
)


@rule("tegula::grouped_mm transformers::grouped_mm_fallback")
def grouped_product(b: Builder, x: Operand, matrices: Operand, ends: Operand) -> str:
    return b.op("tegula.GroupedMatMul", b.cast(x), b.cast(matrices), ends)


def _looked_up(b: Builder, x: Operand) -> tuple[Value, str] | None:
    """The stack of matrices that it is taken from, and the indices."""
    node = b.graph.producers.get(x.name) if isinstance(x, Value) else None
    if node is None or node.op_type != "Gather" or node.attributes.get("axis", 0):
        return None
    stack = str(node.inputs[0])
    shape = b.shapes.get(stack, ())
    is_plain = node.attributes.get("tegula.padding_index", -1) < 0
    return (Value(stack, shape, x.dtype), str(node.inputs[1])) if len(shape) == 3 and is_plain else None


def _unstacked(b: Builder, matrix: Operand) -> Operand | str:
    """All the matrices of a stack come from one node, whose gradient is written once and not for each."""
    found = _looked_up(b, matrix)
    if found is None or found[1] not in b.graph.constants:
        return matrix
    stack, index = found
    if stack.name not in b.unstacked:
        with b.guarded_by(b.graph.guards_of(stack.name)):
            count = stack.shape[0]
            b.unstacked[stack.name] = b.node("Split", [stack, b.integers([1] * count)], count)
    return b.reshape(b.unstacked[stack.name][int(b.graph.constants[index])], matrix.shape)


def first_rows_times(b: Builder, x: Operand, matrix: Operand, count: Operand, is_transposed: bool) -> str:
    """The product of so many rows of x, and zeros for the others."""
    rows = b.reshape(b.cast(x), [math.prod(x.shape[:-1]), x.shape[-1]])
    own = _unstacked(b, matrix)
    cast = b.cast(Value(own, tuple(matrix.shape), matrix.dtype) if isinstance(own, str) else own)
    return b.reshape(
        b.op("tegula.GroupedMatMul", rows, b.transpose(cast, [1, 0] if is_transposed else [0, 1]), count)
    )


def product_with_lookup(b: Builder, x: Operand, y: Operand) -> str | None:
    """Vectors that are each multiplied by a matrix that is looked up are sorted into groups, so that no
    matrix is copied. Gives None for any other product."""
    for vectors, matrices, is_transposed in (x, y, False), (y, x, True):
        is_vectors = vectors.ndim == matrices.ndim == 3 and vectors.shape[1 + is_transposed] == 1
        found = _looked_up(b, matrices) if is_vectors and vectors.shape[0] == matrices.shape[0] else None
        if found is None or found[0].shape[0] > (count := vectors.shape[0]):
            continue
        stack, numbers = found[0], torch.arange(found[0].shape[0])
        groups = b.op("Gather", numbers, found[1], **b.graph.producers[b.name(matrices)].attributes)
        order = b.node("TopK", [groups, b.integers([count])], 2, largest=0)[1]
        is_within = b.cast(b.op("LessOrEqual", groups, numbers[:, None]), torch.int64)
        ends = b.op("ReduceSum", is_within, b.integers([1]), keepdims=0)
        rows = b.op("Gather", b.reshape(b.cast(vectors), [count, vectors.numel() // count]), order)
        weights = b.transpose(b.cast(stack), [0, 2, 1] if is_transposed else [0, 1, 2])
        products = b.op("tegula.GroupedMatMul", rows, weights, ends)
        back = b.op("ScatterElements", torch.arange(count), order, torch.arange(count))
        return b.reshape(b.op("Gather", products, back))
    return None
