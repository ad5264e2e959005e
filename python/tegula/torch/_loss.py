"""Finding the loss in a translated model, and handing it to the library as heads.

A plain mean cross-entropy becomes a head of its own, since the library then fuses it, and divides by the
valid labels of the whole step. Whatever else the loss adds up is computed in the graph; see `_means`."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tegula._library import logger
from tegula.errors import InvalidError
from tegula.options import Head
from tegula.torch._arguments import Results
from tegula.torch._builder import Builder, ClassLoss, Operand, Value
from tegula.torch._graph import Graph
from tegula.torch._means import Shares

HIDDEN = "tegula."  # TG_HIDDEN_OUTPUT_PREFIX
NO_LOSS = "the model has no loss"


@dataclass(frozen=True)
class Labels:
    """What a head compares with: an input as it is, or else a value that is computed from the inputs."""

    name: str
    shape: tuple[int, ...]
    input: str | None


def _fields(nest: Any) -> list[tuple[Any, Any]]:
    if isinstance(nest, Mapping):
        return list(nest.items())
    if isinstance(nest, tuple | list):
        return list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    if dataclasses.is_dataclass(nest):
        return [(field.name, getattr(nest, field.name, None)) for field in dataclasses.fields(nest)]
    return [] if isinstance(nest, torch.Tensor) else list(getattr(nest, "__dict__", {}).items())


def _named_loss(results: Results, outputs: list[Operand]) -> list[Operand]:
    """The returned scalars whose key or field is "loss", at the least depth that has any."""
    stand_ins = [torch.zeros((), dtype=x.dtype).expand(x.shape) for x in outputs]
    scalars = {id(stand_in): x for stand_in, x in zip(stand_ins, outputs, strict=True) if x.numel() == 1}
    level, seen = [results.packer()(list(stand_ins))], set()
    while level:
        seen |= set(map(id, level))
        fields = [field for nest in level for field in _fields(nest)]
        if named := [scalars[id(x)] for name, x in fields if name == "loss" and id(x) in scalars]:
            return named
        level = [x for _name, x in fields if id(x) not in seen]
    return []


def _is_function_of(graph: Graph, name: str, other: str) -> bool:
    """Of the other alone."""
    sources = graph.needed_by([name], stop=lambda node: other in node.outputs)
    return other in sources and not (sources - {other}) & (graph.inputs.keys() | graph.weights.keys())


def _notice_nested_marks(graph: Graph, marks: list[str]) -> None:
    for outer in marks if len(marks) > 1 else ():
        for inner in graph.reached_by_gradient(outer).intersection(marks) - {outer}:
            logger.warning(
                "the identity_loss at %s is part of another, and both are trained on. PopTorch trains on the "
                "last alone; for that, remove this one",
                graph.producers[inner].place.source,
            )
            return


def find_losses(
    builder: Builder, results: Results, outputs: list[Operand], wanted: Collection[str]
) -> list[Value]:
    """The values whose sum is trained on. `wanted` are those whose gradients are."""
    if builder.marked_losses:
        _notice_nested_marks(builder.graph, [x.name for x in builder.marked_losses])
        return builder.marked_losses
    graph, named = builder.graph, _named_loss(results, outputs)
    scalars: dict[str, Value] = {}
    for x in named or outputs:
        if isinstance(x, Value) and x.numel() == 1 and x.dtype.is_floating_point:
            scalars.setdefault(graph.origin(x.name, "Identity", "Reshape", "Cast"), x)
    reached = {name: graph.reached_by_gradient(x.name) for name, x in scalars.items()}
    found = [name for name in scalars if not reached[name].isdisjoint(wanted or graph.weights)]
    found = [x for x in found if not any(x != y and _is_function_of(graph, x, y) for y in found)]
    found = [x for x in found if any(loss.name in reached[x] for loss in builder.losses)] or found
    found = [x for x in found if not any(x != y and x in reached[y] for y in found)]
    if not found:
        cause = "the result named 'loss' has no" if named else "forward returns no scalar that has a"
        raise InvalidError(
            f"{NO_LOSS}: {cause} gradient for a trained weight; return one, or pass it to identity_loss"
        )
    if len(found) > 1:
        places = ", ".join(graph.producers[x].place.source if x in graph.producers else x for x in found)
        raise InvalidError(f"the model has several losses ({places}); pass the final one to identity_loss")
    return [scalars[found[0]]]


class Heads:
    """Builds the outputs that the heads read. `rows` is the micro-batch, or None where arrays come whole."""

    def __init__(self, builder: Builder, shares: Shares, rows: int | None) -> None:
        self._builder, self._graph, self._shares, self._rows = builder, builder.graph, shares, rows
        self.heads: list[Head] = []
        self.labels: list[Labels] = []
        self.reads_shares = False  # where they are not the micro-batch's own values

    def add_sum(self, loss: Value, weight: float) -> None:
        total = self._builder.op("ReduceSum", self._share(loss.name), keepdims=0)
        self._add_plain(total, weight)

    def add_terms(self, name: str, weight: float) -> None:
        """Takes a scalar apart, as far as it is a weighted sum that holds a class loss."""
        class_loss = self._builder.class_losses.get(name)
        if class_loss and self._can_be_head(class_loss):
            self._add_class_loss(class_loss, weight)
        elif terms := self._terms(name):
            for term, factor in terms:
                self.add_terms(term, weight * factor)
        else:
            self._add_plain(self._share(name), weight)

    def _share(self, name: str) -> str:
        self.reads_shares |= self._shares.of(name) != name
        return self._builder.cast(self._shares.of(name), torch.float32)

    def _terms(self, name: str) -> list[tuple[str, float]]:
        if not (self._graph.reached_by_gradient(name) - {name}) & self._builder.class_losses.keys():
            return []
        node, constants = self._graph.producers[name], self._graph.constants
        first, last = str(node.inputs[0]), str(node.inputs[-1])
        if node.op_type in ("Identity", "Reshape", "Cast", "Neg"):
            return [(first, -1 if node.op_type == "Neg" else 1)]
        if node.op_type in ("Add", "Sub"):
            return [(first, 1), (last, -1 if node.op_type == "Sub" else 1)]
        if node.op_type == "Mul" and first in constants:
            return [(last, float(constants[first]))]
        if node.op_type in ("Mul", "Div") and last in constants and constants[last] != 0:
            return [(first, float(constants[last]) ** (1 if node.op_type == "Mul" else -1))]
        return []

    def _output(self, value: str) -> str:
        return self._builder.node("Identity", [value], [f"{HIDDEN}head:{len(self.heads)}"])[0]

    def _add_plain(self, value: str, weight: float) -> None:
        self.heads.append(Head("output", self._output(value), weight=weight))

    def _can_be_head(self, loss: ClassLoss) -> bool:
        """The labels must be known before the step, to be counted."""
        sources = self._graph.needed_by([loss.labels])
        is_random = any(node.is_random for node in self._graph.live_nodes([loss.labels]))
        is_given = bool(sources & self._graph.inputs.keys()) and not sources & self._graph.weights.keys()
        return is_given and not is_random and loss.count % (self._rows or 1) == 0

    def _add_class_loss(self, loss: ClassLoss, weight: float) -> None:
        rows = self._rows or loss.count
        shape = (rows,) if rows == loss.count else (rows, loss.count // rows)
        name = f"labels:{len(self.heads)}"
        labels = self._builder.cast(self._builder.reshape(loss.labels, shape), torch.int64)
        self._builder.node("Identity", [labels], [name])
        origin = self._graph.origin(loss.labels, "Identity", "Reshape")
        self.labels.append(Labels(name, shape, origin if origin in self._graph.inputs else None))
        scores = self._output(self._builder.reshape(loss.scores, (*shape, loss.classes)))
        self.heads.append(Head(loss.kind, scores, name, weight))
