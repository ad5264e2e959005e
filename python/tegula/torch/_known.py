"""Works out, during a capture, a tensor that depends on no input and no weight, such as a range or a causal
mask. Python may then read it or branch on it."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.sym_node import SymNode

from tegula.torch._geometry import REGION, RESULT, Geometry
from tegula.torch._tensors import leaves_of, mapped

aten = torch.ops.aten

NEEDS_ONLY_A_SHAPE = re.compile(r"(zeros|ones|full|empty)_like|new_.*|fill|zero")


def _storages(node: fx.Node) -> Iterator[int]:
    return (x.storage._cdata for x in leaves_of(node.meta[RESULT]) if isinstance(x, Geometry))


def _takes_only_a_shape(node: fx.Node) -> bool:
    return node.target is not operator.getitem and bool(
        NEEDS_ONLY_A_SHAPE.fullmatch(node.target.overloadpacket.__name__)
    )


def _operands(node: fx.Node) -> list[Any]:
    """With the sizes of a tensor whose elements do not matter, in its place."""
    operands = leaves_of([*node.args, *node.kwargs.values()])
    if _takes_only_a_shape(node):
        operands[:1] = (getattr(size, "node", size) for size in operands[0].meta[RESULT].shape)
    return operands


def _is_repeatable(node: fx.Node) -> bool:
    op: Any = node.target
    if op is operator.getitem:
        return True
    is_atens = getattr(op, "namespace", "") == "aten"
    return is_atens and torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.__name__


def _is_decided_by_values(op: Any, given: list[Any]) -> bool:
    """Whether its result is a Python number, or has a size that fake tensors cannot give and no gradient."""
    if torch.Tag.dynamic_output_shape not in op.tags:
        return torch.Tag.data_dependent_output in op.tags or op is aten.is_nonzero.default
    dtypes = [x.meta[RESULT].dtype for x in leaves_of(given) if isinstance(x, fx.Node)]
    if op._schema.is_mutable or any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        return False
    return op is not aten.index.Tensor or torch.bool in dtypes[1:]


def _number(size: SymNode) -> Any:
    """The capture then holds only for that number."""
    return getattr(size, f"guard_{size.pytype.__name__}")("", 0)


class Known:
    def __init__(self) -> None:
        self.constants: dict[fx.Node, Tensor] = {}
        self.read: set[fx.Node] = set()  # those of them that have been
        self.writers: dict[int, list[fx.Node]] = defaultdict(list)  # by storage

    def sources(self, given: list[Any], inputs: Container[fx.Node] = ()) -> set[fx.Node] | None:
        """The nodes that make these arguments or write to their memory, if all of them can be run."""
        found: set[fx.Node] = set()
        waiting = leaves_of(given)
        while waiting:
            x = waiting.pop()
            if isinstance(x, SymNode) and not x.has_hint():
                return None
            if not isinstance(x, fx.Node) or x in found:
                continue
            found.add(x)
            writers = [writer for storage in _storages(x) for writer in self.writers.get(storage, ())]
            if any(writer.meta.get(REGION) for writer in writers):  # which may not count
                return None
            if x.op == "placeholder" or x in self.constants:
                if x not in self.constants and x not in inputs:
                    return None
                waiting += writers
            elif _is_repeatable(x):
                waiting += writers + _operands(x)
            else:
                return None
        return found

    def deciding(self, op: Any, given: list[Any]) -> list[Any] | None:
        """The arguments, if the operator is one that needs their values and they are known."""
        if not _is_decided_by_values(op, given):
            return None
        with unset_fake_temporarily():
            return self.values(given)

    def values(self, given: list[Any]) -> list[Any] | None:
        """An operator's arguments, with real tensors for their nodes. PyTorch's modes must be off."""
        if (sources := self.sources(given)) is None:
            return None
        if not sources:
            return mapped(lambda x: _number(x) if isinstance(x, SymNode) else x, given)
        *_earlier, (_last, real) = self.run(sources, {}, _number)
        return real(given)

    def run(
        self, sources: set[fx.Node], inputs: Mapping[fx.Node, Tensor], number: Callable[[SymNode], Any]
    ) -> Iterator[tuple[fx.Node, Callable[[Any], Any]]]:
        """Gives each node once it has run, with what puts real tensors in the place of nodes."""
        reals: dict[fx.Node, Any] = {}

        def real(x: Any) -> Any:
            return reals[x] if isinstance(x, fx.Node) else number(x) if isinstance(x, SymNode) else x

        copies: dict[int, torch.UntypedStorage] = {}
        for node in sorted(sources):
            if node.op == "placeholder" or node in self.constants:
                self.read.add(node)
                tensor = inputs[node] if node in inputs else self.constants[node]
                reals[node] = self._protected(node, tensor.detach(), copies)
            else:
                args = list(node.args)
                if _takes_only_a_shape(node):
                    like = args[0].meta[RESULT]
                    args[0] = torch.empty([real(getattr(n, "node", n)) for n in like.shape], dtype=like.dtype)
                keywords: Mapping[str, Any] = {key: mapped(real, x) for key, x in node.kwargs.items()}
                reals[node] = node.target(*mapped(real, args), **keywords)
            yield node, functools.partial(mapped, real)

    def _protected(self, node: fx.Node, x: Tensor, copies: dict[int, torch.UntypedStorage]) -> Tensor:
        """The node's tensor, on a copy of its memory if forward writes there."""
        storage = next(_storages(node))
        if storage not in self.writers:
            return x
        memory = copies.setdefault(storage, x.untyped_storage().clone())
        return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
