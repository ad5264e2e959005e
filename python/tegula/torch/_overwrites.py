"""A tensor of the model that `forward` overwrites after a gradient has come to need it.

Through `.data` PyTorch allows that, and its backward pass then reads the new elements. A program reads those
that the forward pass did, so its gradients would differ."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from tegula.errors import UnsupportedError
from tegula.torch._geometry import Geometry, shares_memory
from tegula.torch._tensors import leaves_of
from tegula.torch._tracer import PLACE, RESULT, WITHOUT_GRADIENTS, overwritten_by

aten = torch.ops.aten

# Their gradients read none of their real operands.
_KEEPS_NOTHING = {aten.add, aten.add_, aten.sub, aten.sub_, aten.rsub, aten.neg, aten.sum, aten.mean}
_KEEPS_NOTHING |= {aten.clone, aten.copy_, aten.to, aten.type_as, aten.reshape, aten.contiguous, aten.repeat}
_KEEPS_NOTHING |= {aten.cat, aten.stack, aten.index, aten.index_select, aten.gather, aten.where}
_KEEPS_NOTHING |= {aten.embedding, aten.embedding_bag}
# The gradient of each operand reads only the others.
_PRODUCTS = {aten.mul, aten.mul_, aten.mm, aten.mv, aten.bmm, aten.matmul, aten.einsum, aten.linear}
_PRODUCTS |= {aten.addmm, aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d}
_PRODUCTS |= {aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d}


def _passes_gradients(node: fx.Node) -> bool:
    results = (x for x in leaves_of(node.meta.get(RESULT)) if isinstance(x, Geometry))
    is_real = any(x.dtype.is_floating_point or x.dtype.is_complex for x in results)
    return is_real and node.target is not aten.detach.default and not node.meta.get(WITHOUT_GRADIENTS)


def _differentiated(graph: fx.Graph, trained: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes between a trained weight and a result."""
    varying, reached = set(trained), set(graph.output_node().all_input_nodes)
    for node in graph.nodes:
        is_rewritten = any(x in varying for x in leaves_of(overwritten_by(node)))  # which keeps its gradient
        if is_rewritten or (not varying.isdisjoint(node.all_input_nodes) and _passes_gradients(node)):
            varying.add(node)
    for node in reversed(graph.nodes):
        if node in reached and node in varying:
            reached.update(node.all_input_nodes)
    return varying & reached


def _keeps(node: fx.Node, weight: Geometry, differentiated: set[fx.Node]) -> bool:
    """Each operand but a bias is kept for the others' gradients, and except in a product for its own."""
    op: Any = node.target
    if getattr(op, "namespace", "") != "aten" or node.meta.get(WITHOUT_GRADIENTS):
        return False
    if op.is_view or op.overloadpacket in _KEEPS_NOTHING:
        return False
    given = dict(zip((argument.name for argument in op._schema.arguments), node.args, strict=False))
    leaves = leaves_of([x for name, x in (given | node.kwargs).items() if name != "bias"])
    operands = [x for x in leaves if isinstance(x, fx.Node)]
    others = [x for x in operands if not shares_memory(x.meta[RESULT], weight)]
    uses = len(operands) - len(others)
    readers = others if uses == 1 and op.overloadpacket in _PRODUCTS else operands
    return uses > 0 and not differentiated.isdisjoint(readers)


def refuse_late_writes(graph: fx.Graph, changed: Mapping[str, fx.Node], trained: Collection[fx.Node]) -> None:
    """Takes the placeholders of the tensors that forward changes, and of those that are trained."""
    differentiated = _differentiated(graph, trained)
    writes = [(node, x) for node in graph.nodes if isinstance(x := overwritten_by(node), fx.Node)]
    for name, placeholder in changed.items():
        weight = placeholder.meta[RESULT]
        last = max((node for node, x in writes if shares_memory(x.meta[RESULT], weight)), default=None)
        if last is None or not weight.dtype.is_floating_point:
            continue
        for use in sorted(x for x in differentiated if _keeps(x, weight, differentiated) and x < last):
            raise UnsupportedError(
                f"forward changes '{name}' at {last.meta[PLACE][0]}, after its use at {use.meta[PLACE][0]}, "
                "whose gradient PyTorch would take from the new values; use a clone of it there"
            )
