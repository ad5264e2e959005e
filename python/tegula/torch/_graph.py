"""A translated model: nodes in ONNX's vocabulary, as plain data that can be searched."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tegula.network import Network
from tegula.network_model import NetworkModel
from tegula.torch._host import Weight
from tegula.torch._tensors import ONNX_TYPES, device_type, numpy_type, to_array

OPSET = 23
# The second output of the first is a guard of the loop's body, and of the second.
OPENS_LOOP, CLOSES_LOOP = "tegula.Loop", "tegula.EndLoop"

_SHARED_BYTES = 16 << 10
_REALS = {code for dtype, code in ONNX_TYPES.items() if dtype.is_floating_point}
_RANDOM = "Dropout", "RandomNormal", "RandomUniform", "tegula.RandomInteger"
_COMPARISONS = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"
_DISCRETE = *_COMPARISONS, "ArgMax", "ArgMin", "BitCast"


@dataclass(frozen=True)
class Place:
    """Where in the user's model an operator was called."""

    operator: str = ""
    source: str = ""  # file:line
    module: str = ""
    block: int = 0  # how many blocks had begun
    segment: int = 0  # numbers the stretches between checkpoints


@dataclass
class Node:
    op_type: str
    inputs: list[str | None]
    outputs: list[str]
    attributes: dict[str, Any]
    place: Place
    guards: tuple[str, ...] = ()  # the bools that must hold for it to run, from the outermost

    @property
    def is_discrete(self) -> bool:
        """Whether it turns reals into integers or booleans."""
        return self.op_type in _DISCRETE or (self.op_type == "Cast" and self.attributes["to"] not in _REALS)

    @property
    def stops_gradient(self) -> bool:
        return self.op_type == "tegula.Detach" or self.is_discrete

    @property
    def is_random(self) -> bool:
        return self.op_type in _RANDOM or "tegula.dropout" in self.attributes


def _set_guards(network: Network, present: list[str], wanted: tuple[str, ...], **names: Any) -> None:
    """Closes and opens brackets."""
    while tuple(present) != wanted[: len(present)]:
        network.add_node("tegula.EndWhen", [], [], **names)
        present.pop()
    for guard in wanted[len(present) :]:
        network.add_node("tegula.When", [guard], [], **names)
        present.append(guard)


def _nested(nodes: list[Node]) -> list[Node]:
    """What lies among a loop's nodes, and is no part of it, goes before it."""
    bodies, loops = [list[Node]()], list[str]()
    for node in nodes:
        if node.op_type == OPENS_LOOP:
            bodies.append([])
            loops.append(node.outputs[1])
        is_own = node.op_type == OPENS_LOOP
        bodies[-1 if is_own else sum(loop in node.guards for loop in loops)].append(node)
        if node.op_type == CLOSES_LOOP:
            bodies[-2].extend(bodies[-1])
            del bodies[-1], loops[-1]
    return bodies[0]


@dataclass
class Graph:
    inputs: dict[str, tuple[torch.dtype, tuple[int, ...]]] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, torch.dtype] = field(default_factory=dict)
    statistics: set[str] = field(default_factory=set)  # the weights that forward changes
    effects: list[str] = field(default_factory=list)  # the results of the nodes that change them
    reads_strides: Place | None = None  # an operator whose result depends on how the arguments lie in memory
    recomputed: set[int] = field(default_factory=set)  # segments
    nodes: list[Node] = field(default_factory=list)
    producers: dict[str, Node] = field(default_factory=dict)
    _constant_names: dict[Hashable, str] = field(default_factory=dict)  # of the large ones, by their contents
    _closings: dict[str, Node] = field(default_factory=dict)  # of the loops, by their guards

    @property
    def has_loops(self) -> bool:
        return any(node.op_type == OPENS_LOOP for node in self.nodes)

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        if node.op_type == CLOSES_LOOP:
            self._closings[node.guards[-1]] = node
        self.producers.update(dict.fromkeys(node.outputs, node))

    def add_constant(self, tensor: Tensor) -> str:
        """Gives its name. A large one, such as a mask that every layer makes, is held once."""
        name = f"constant:{len(self.constants)}"
        held = tensor.detach().to(device_type(tensor.dtype), copy=True)
        if held.nbytes >= _SHARED_BYTES:
            digest = hashlib.sha256(to_array(held.contiguous()).view("u1")).digest()
            name = self._constant_names.setdefault((held.dtype, held.shape, digest), name)
        self.constants.setdefault(name, held)
        return name

    def move(self, nodes: list[Node], anchor: Node, after: bool) -> None:
        """Puts them beside the anchor, in its module and block."""
        moved = set(map(id, nodes))
        self.nodes = [node for node in self.nodes if id(node) not in moved]
        index = next(index for index, node in enumerate(self.nodes) if node is anchor) + after
        self.nodes[index:index] = nodes
        for node in nodes:
            node.place = anchor.place

    def delay(self, nodes: list[Node]) -> None:
        """Moves each to its first user."""
        for node in reversed(nodes):
            users = (user for user in self.nodes if node.outputs[0] in (*user.inputs, *user.guards))
            if user := next(users, None):
                self.move([node], user, after=False)

    def hasten(self, first: int) -> None:
        """Moves each node from the `first` on to the last of its operands, in its module and block."""
        ranks: dict[str | None, int] = {}
        for index, node in enumerate(self.nodes):
            rank = index if index < first else max(ranks.get(name, 0) for name in node.inputs)
            ranks.update(dict.fromkeys(node.outputs, rank))
            if index >= first:
                beside = self.nodes[rank].place
                node.place = replace(
                    node.place, module=beside.module, block=beside.block, segment=beside.segment
                )
        self.nodes.sort(key=lambda node: ranks[node.outputs[0]])

    def needed_by(self, names: Iterable[str], stop: Callable[[Node], bool] | None = None) -> set[str]:
        """These values, and all that they are computed from, but for the inputs of the nodes to stop at."""
        needed: set[str] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            node = None if name in needed else self.producers.get(name)
            needed.add(name)
            if node and not (stop and stop(node)):
                waiting += filter(None, [*node.inputs, *node.guards])
                if node.op_type == OPENS_LOOP and (closing := self._closings.get(node.outputs[1])):
                    waiting += closing.outputs[:1]
        return needed

    def guards_of(self, name: str) -> tuple[str, ...]:
        """Those under which the value means something."""
        if (node := self.producers.get(name)) is None:
            return ()
        if node.op_type == OPENS_LOOP:
            return *node.guards, node.outputs[1]
        return node.guards[:-1] if node.op_type == CLOSES_LOOP else node.guards

    def reached_by_gradient(self, *names: str) -> set[str]:
        return self.needed_by(names, lambda node: node.stops_gradient)

    def origin(self, name: str, *through: str) -> str:
        """The value from which this one comes through nodes of these types."""
        while (node := self.producers.get(name)) and node.op_type in through:
            name = str(node.inputs[0])
        return name

    def places_indexing_by(self, array: str) -> list[Place]:
        """Where an input is used as an embedding's indices, or the source of a head's array as labels."""
        kinds = (
            ["Gather"] if array in self.inputs else ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"]
        )
        sources = self.needed_by([array])
        return [
            node.place
            for node in self.nodes
            if node.op_type in kinds
            and self.origin(str(node.inputs[1]), "Identity", "Reshape", "Cast") in sources
        ]

    def live_nodes(self, outputs: Iterable[str]) -> list[Node]:
        needed = self.needed_by(outputs)
        return [node for node in self.nodes if needed.intersection(node.outputs)]

    def module_layers(self, nodes: list[Node]) -> list[str]:
        """A layer for each node, named after its module. Work between modules joins the one before."""
        layers: list[str] = []
        uses: dict[str, int] = {}
        current = None
        for node in nodes:
            module = node.place.module
            weight = next((name for name in node.inputs if name in self.weights), None)
            is_between = current is not None and f"{current}.".startswith(f"{module}." if module else "")
            if module == current or (is_between and not weight):
                layers.append(layers[-1])
                continue
            current = weight.rpartition(".")[0] if is_between and weight else module
            name = (weight if is_between else module) or "model"
            uses[name] = uses.get(name, 0) + 1
            layers.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
        return layers

    def to_model(
        self,
        name: str,
        outputs: list[str],
        weights: Mapping[str, Weight],
        trained: Collection[str],
        block_layers: Mapping[int, str],
        has_effects: bool = True,
    ) -> NetworkModel:
        """The part of the graph that gives `outputs`. With `block_layers`, those are its layers."""
        roots = [*outputs, *self.effects] if has_effects else outputs
        needed = self.needed_by(roots)
        network = Network(OPSET)
        for value, (dtype, shape) in self.inputs.items():
            if value in needed:
                network.add_input(value, numpy_type(device_type(dtype)), shape)
        for value, weight in weights.items():
            if value in needed:
                is_statistic = value in self.statistics
                network.add_weight(
                    value,
                    weight.variable,
                    dtype=numpy_type(device_type(self.weights[value])),
                    statistic=is_statistic,
                    frozen=not is_statistic and value not in trained,
                )
        for value, tensor in self.constants.items():
            if value in needed:
                network.add_constant(value, to_array(tensor))
        nodes = _nested(self.live_nodes(roots))
        layers = [block_layers[n.place.block] for n in nodes] if block_layers else self.module_layers(nodes)
        guards: list[str] = []
        for node, layer in zip(nodes, layers, strict=True):
            label = f"{node.place.operator} at {node.place.source}"
            marks = {"tegula.segment": node.place.segment} if node.place.segment in self.recomputed else {}
            _set_guards(network, guards, node.guards, name=label, layer=layer)
            network.add_node(
                node.op_type, node.inputs, node.outputs, name=label, layer=layer, **node.attributes, **marks
            )
            if node.op_type == OPENS_LOOP:
                guards.append(node.outputs[1])
            elif node.op_type == CLOSES_LOOP:
                guards.pop()
        _set_guards(network, guards, ())
        for value in outputs:
            network.add_output(value)
        return network.finish(name)
