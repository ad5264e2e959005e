"""Taking PyTorch's mean losses over the whole step, though each micro-batch is computed apart.

A mean loss is a total over a divisor, such as the count or the weight of the valid labels. A micro-batch's
*share* is its total over the step's average divisor, so the average of the shares is the step's mean. That
stays true of whatever is linear in the shares, and of nothing else."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from tegula.errors import UnsupportedError
from tegula.torch._builder import Builder, Value
from tegula.torch._graph import Node

_MOVES = "Identity Reshape Unsqueeze Squeeze Transpose Expand Slice Split Tile Gather GatherElements Pad"
_SUMS = "Neg ReduceSum ReduceMean CumSum tegula.Detach tegula.Print"
# The inputs in which an operator is linear, all together, if the others are the same in each micro-batch.
_LINEAR = dict.fromkeys(f"{_MOVES} {_SUMS} Cast".split(), slice(1)) | {
    "Add": slice(None),
    "Sub": slice(None),
    "Concat": slice(None),
    "Where": slice(1, None),
    "ScatterND": slice(None, None, 2),
    "ScatterElements": slice(None, None, 2),
}
_PRODUCTS = "Mul", "Div", "MatMul", "Einsum"


@dataclass(frozen=True)
class StepInput:
    """An input that the host makes from a value's average over the step. For a factor it is that average,
    and for a divisor the micro-batch's own over the average."""

    name: str
    source: str
    is_divisor: bool


def find_means(builder: Builder) -> dict[Value, str | None]:
    """The mean losses, each with its divisor unless that is a number. One of zero is taken as 1, so that a
    micro-batch with no valid label does not poison training."""
    graph, means = builder.graph, dict[Value, str | None]()
    for loss in builder.losses:
        origin = graph.origin(loss.name, "Identity", "Reshape", "Cast")
        node = None if loss.ndim else graph.producers.get(origin)
        if origin in builder.divisors:
            means[loss] = builder.divisors[origin]
        elif node and node.op_type == "Div" and node.inputs[1] not in graph.constants:
            first, divisor = len(graph.nodes), str(node.inputs[1])
            is_zero = builder.op("Not", builder.cast(divisor, torch.bool))
            node.inputs[1] = builder.op("Add", divisor, builder.op("CastLike", is_zero, divisor))
            graph.move(graph.nodes[first:], node, after=False)
            means[loss] = divisor
        elif loss in builder.mean_losses or (node and node.op_type == "Div"):
            means[loss] = None
    return means


def _is_guard(node: Node) -> bool:
    """A test that a mean loss is finite, which every micro-batch passes unless training has diverged."""
    operator = node.place.operator.removeprefix("aten.").removesuffix("_")
    return operator in ("isnan", "isinf", "isfinite") or (operator == "nan_to_num" and node.is_discrete)


class Shares:
    """Builds, beside each value that is linear in mean losses, the same of their shares. `changing` are the
    weights that cannot be read ahead of a step."""

    def __init__(
        self, builder: Builder, means: dict[Value, str | None], rows: int, changing: Collection[str]
    ) -> None:
        self._builder, self._graph, self._rows, self._changing = builder, builder.graph, rows, changing
        self._means = {loss.name: (loss, divisor) for loss, divisor in means.items()}
        self._shares: dict[str, str] = {}
        self._obstacles: dict[str, str] = {}  # why a value that comes from a mean loss has no share
        self._varying = set(self._graph.inputs)  # what differs between micro-batches, besides the shares
        self.inputs: list[StepInput] = []
        for node in list(self._graph.nodes) if means else ():
            self._visit(node)

    def of(self, name: str) -> str:
        """The value's share, or itself if it has none."""
        return self._shares.get(name, name)

    def require(self, name: str) -> None:
        if name in self._obstacles:
            raise UnsupportedError(
                f"{self._obstacles[name]}, so the loss cannot be taken over a step of several micro-batches. "
                "Use neither gradientAccumulation nor replicationFactor; or pass reduction='none' and take "
                "the mean yourself, which is then each micro-batch's own"
            )

    def _visit(self, node: Node) -> None:
        inputs = [name for name in node.inputs if name]
        has_shares = any(name in self._shares for name in inputs)
        if has_shares and _is_guard(node) and self._varying.isdisjoint(inputs):
            return
        if node.is_random or (self._varying.intersection(inputs) and not self._is_never(node)):
            self._varying.update(node.outputs)
        obstacle = next((self._obstacles[name] for name in inputs if name in self._obstacles), None)
        if not obstacle and (reason := self._add(node, has_shares)):
            obstacle = f"{node.place.operator} at {node.place.source}: {reason}"
        if obstacle:
            self._obstacles.update(dict.fromkeys(node.outputs, obstacle))

    def _is_never(self, node: Node) -> bool:
        """Labels that are the model's own best guesses are never the ignored one."""
        if node.op_type != "Equal" or (ignored := self._graph.constants.get(str(node.inputs[1]))) is None:
            return False
        moves = "Identity", "Reshape", "Transpose", "Slice", "Cast"
        source = self._graph.producers.get(self._graph.origin(str(node.inputs[0]), *moves))
        return source is not None and source.op_type in ("ArgMax", "ArgMin") and bool((ignored < 0).all())

    def _is_known_ahead(self, name: str) -> bool:
        is_fixed = self._graph.needed_by([name]).isdisjoint(self._changing)
        nodes = self._graph.live_nodes([name])
        return is_fixed and not any(n.is_random or n.op_type == "tegula.ReplicaMean" for n in nodes)

    def _step_input(self, source: str, shape: tuple[int, ...], is_divisor: bool) -> str:
        """The library wants the same rows in every input, so the elements are padded to fill them."""
        b, count, index = self._builder, math.prod(shape), len(self.inputs)
        name, width = f"step input:{index}", -(-count // self._rows)
        output = b.node("Identity", [b.cast(source, torch.float32)], [f"step source:{index}"])[0]
        self.inputs.append(StepInput(name, output, is_divisor))
        self._graph.inputs[name] = torch.float32, (self._rows, width)
        flat = b.reshape(name, [self._rows * width])
        return b.reshape(b.op("Slice", flat, b.integers([0]), b.integers([count])), shape)

    # Each of these gives the reason if the node's results have no share.

    def _add(self, node: Node, has_shares: bool) -> str | None:
        if node.outputs[0] in self._means:
            return "this is a loss of a mean loss" if has_shares else self._add_mean(node.outputs[0])
        if not has_shares:
            return None
        return self._add_product(node) if node.op_type in _PRODUCTS else self._add_linear(node)

    def _add_mean(self, name: str) -> str | None:
        b, (loss, divisor) = self._builder, self._means[name]
        share = name
        if divisor in self._varying:
            if not self._is_known_ahead(divisor):
                return "which labels count, or how much, is random or depends on weights that change"
            ratio = self._step_input(divisor, (), is_divisor=True)
            share = b.cast(b.op("Mul", b.cast(loss, torch.float32), ratio), loss.dtype)
        self._shares[name] = share
        self._varying.discard(name)
        return None

    def _add_linear(self, node: Node) -> str | None:
        linear = range(len(node.inputs))[_LINEAR.get(node.op_type, slice(0))]
        others = [name for index, name in enumerate(node.inputs) if index not in linear]
        is_linear = not node.is_discrete and node.attributes.get("reduction") not in ("mul", "max", "min")
        if any(name in self._shares for name in others) or not is_linear:
            return "this is not linear in a mean loss"
        if self._varying.intersection(others):
            return "what this takes of a mean loss depends on the micro-batch"
        self._copy(node, node.op_type, [name and self.of(name) for name in node.inputs])
        return None

    def _add_product(self, node: Node) -> str | None:
        """A factor that varies is averaged over the step, as the mean loss that it multiplies is."""
        b, op_type, names = self._builder, node.op_type, [str(name) for name in node.inputs]
        at, *more = [index for index, name in enumerate(names) if name in self._shares]
        if more or (op_type == "Div" and at == 1):
            return "this is not linear in a mean loss"
        inputs = [self.of(name) for name in names]
        if varying := [index for index, name in enumerate(names) if index != at and name in self._varying]:
            factor = names[varying[0]]
            shape = b.shapes.get(factor, b.shapes.get(self._graph.origin(factor, "Cast")))
            if not self._is_known_ahead(factor):
                return "a mean loss is multiplied by what is random, or depends on inputs and trained weights"
            if names[at] in self._varying or len(varying) > 1 or shape is None:
                return "a mean loss is multiplied by what varies, after something else that varies joined it"
            if op_type == "Div":
                op_type, factor = "Mul", b.op("Reciprocal", factor)
            average = self._step_input(factor, shape, is_divisor=False)
            inputs[varying[0]] = b.op("CastLike", average, inputs[at])
        self._copy(node, op_type, inputs)
        return None

    def _copy(self, node: Node, op_type: str, inputs: list[str] | list[str | None]) -> None:
        outputs = node.outputs
        if inputs != node.inputs:
            with self._builder.guarded_by(node.guards):
                outputs = self._builder.node(op_type, inputs, len(outputs), **node.attributes)
        self._shares.update(zip(node.outputs, outputs, strict=True))
