"""Runs a function on fake tensors, and records its ATen operators as an fx graph.

It sees what `torch.export` sees, the operators before autograd and decomposition, and makes no more of them
than a translation needs: no stack traces, no source code, and no nodes for the arithmetic on sizes, which
stand in the arguments as symbols."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.schema_check_mode import SchemaCheckMode
from torch.fx.experimental.proxy_tensor import disable_autocast_cache
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tegula import _activity
from tegula.errors import UnsupportedError
from tegula.torch._decisions import Decisions, is_from_values, numbers_of
from tegula.torch._derivatives import Application, Derivatives
from tegula.torch._fake_results import FakeMode, FakeResults
from tegula.torch._geometry import REGION as REGION
from tegula.torch._geometry import RESULT as RESULT
from tegula.torch._geometry import Geometry, geometry_of
from tegula.torch._known import Known
from tegula.torch._substitutes import SUBSTITUTES
from tegula.torch._symbols import SYMBOLIC
from tegula.torch._tensors import is_among, leaves_of, mapped
from tegula.torch._transforms import BelowTransforms, has_wrappers

aten = torch.ops.aten

# The other keys of a node's meta.
PLACE = "place"  # what the tracer's `locate` said
CALL = "call"  # the number and the name of the call of PyTorch's that it is part of
WITHOUT_GRADIENTS = "without gradients"

# Takes an operator, its arguments, its keywords and its result.
Observer = Callable[[Any, Sequence[Any], dict[str, Any], Any], None]

_COMPARISONS = {getattr(aten, name).Scalar: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}


def add_node(
    graph: fx.Graph, meta: dict[str, Any], result: Any, target: Any, args: Sequence[Any], kwargs: Any = None
) -> fx.Node:
    node = graph.create_node("call_function", target, tuple(args), kwargs, name="node")
    node.meta = meta | {RESULT: result}
    return node


def works_in_place(op: Any) -> bool:
    """A batch norm's schema may say so too, but only of its running statistics, which its rule advances."""
    schema = getattr(op, "_schema", None)
    return schema is not None and schema.is_mutable and "batch_norm" not in schema.name


def overwritten_by(node: fx.Node) -> Any:
    """The node whose tensor an in-place operator writes and gives again, or None."""
    return (
        node.kwargs.get("out", node.args[0] if node.args else None) if works_in_place(node.target) else None
    )


def _is_made_without_gradients(node: Any) -> bool:
    """A tensor from elsewhere keeps its gradient through a write that autograd does not see."""
    while isinstance(node, fx.Node) and node.meta.get(WITHOUT_GRADIENTS):
        if (node := overwritten_by(node)) is None:
            return True
    return False


class _Calls(TorchFunctionMode):
    """It keeps their results. Freeing a tensor releases the GIL, and what another thread did just then would
    seem to be done by the user's line; see `_repetition`."""

    def __init__(self) -> None:
        super().__init__()
        self.latest, self._results = (0, ""), list[Any]()
        # As Python last set it. Autograd also switches them off by itself, for work that keeps gradients.
        self.has_gradients = torch.is_grad_enabled()
        self.differentiates = False

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise UnsupportedError(
                f"Tegula lacks {function.name()}; use torch.where, or PyTorch's plain operators"
            )
        if function is torch._C._set_grad_enabled:
            self.has_gradients = args[0]
        self.differentiates |= function is torch.autograd.grad
        self.latest = self.latest[0] + 1, getattr(function, "__name__", "")
        function = SUBSTITUTES.get(function, function)
        self._results.append(result := function(*args, **(kwargs or {})))
        return result


class Tracer(SchemaCheckMode):  # PyTorch lets only its own three classes of mode come before autograd
    """The graph's placeholders are the inputs, and then the `constants`: the real tensors that were met."""

    def __init__(self, locate: Callable[[], Any] = lambda: None) -> None:
        TorchDispatchMode.__init__(self, torch._C.DispatchKey.PreDispatch)
        self.graph, self.constants = fx.Graph(), list[Tensor]()
        self.fake_mode = FakeMode()
        self._last_input = self.graph._root
        self._locate, self._calls = locate, _Calls()
        self._derivatives = Derivatives(self)
        self._results = FakeResults(self.fake_mode, self._derivatives)
        self._below_transforms = BelowTransforms()
        self._is_paused = False
        self._stands_in_for: fx.Node | None = None
        self._has_gradients = torch.is_grad_enabled()
        # Weak, since PyTorch's factories give a copy of a tensor that something else refers to.
        self._nodes = WeakIdKeyDictionary()
        self._inputs: list[Tensor] = []
        self._detached: set[fx.Node] = set()
        self.known = Known()
        self.decisions: Decisions | None = None  # if the inputs' values may be read
        self._read_at: dict[Any, Any] = {}  # the places of the symbols that stand for tensors' values
        self._spare: set[fx.Node] = set()  # those that are kept only if they are used
        self._observer: Observer | None = None
        self.region: Any = None
        self.has_loops = False  # whose bodies are recorded once
        self.fake_mode.shape_env.on_assumption = self._assume

    def add_input(self, fake: Tensor, *stands_for: Tensor) -> Tensor:
        with self.graph.inserting_after(self._last_input):
            node = self._last_input = self.graph.placeholder("input")
        node.meta[RESULT] = geometry_of(fake)
        self._inputs.append(fake)
        for tensor in fake, *stands_for:
            self._nodes[tensor] = node
        return fake

    def trace(self, function: Callable[[], Any]) -> None:
        """The function gives a tensor, or nested lists of them."""
        with (
            _activity.activity(),
            self.fake_mode,
            enable_python_dispatcher(),
            disable_autocast_cache(),
            torch.set_grad_enabled(self._has_gradients),
            self._calls,
            self,
        ):
            results = function()
        if self.has_loops and self._calls.differentiates:
            raise UnsupportedError("forward takes a gradient, which may pass through a loop")
        self.graph.output(mapped(lambda x: self._argument(x, self._has_gradients), results))
        for node in reversed(self.graph.nodes) if self._spare else ():
            if node in self._spare and not node.users:
                self.graph.erase_node(node)

    def bind(self, tensor: Tensor, node: fx.Node) -> None:
        self._nodes[tensor] = node

    def node_of(self, tensor: Tensor) -> fx.Node:
        node = self._nodes.get(tensor)
        if node is None and self._calls.differentiates and isinstance(tensor, FakeTensor):
            node = self._nodes[tensor] = self._derivatives.saved(tensor)
        return node or self._add_constant(tensor)

    def is_written(self, result: Any) -> bool:
        return any(
            x.storage._cdata in self.known.writers for x in leaves_of(result) if isinstance(x, Geometry)
        )

    def _assume(self, condition: Any, message: str) -> bool:
        """For what PyTorch takes for granted of a number that depends on values, as in `torch._check`. Gives
        whether it will hold everywhere."""
        meta = {PLACE: self._locate(), CALL: self._calls.latest, REGION: self.region}
        add_node(self.graph, meta, None, aten._assert_scalar.default, [condition, message])
        return self.region is None

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return patch.object(self, "_is_paused", True)

    @contextlib.contextmanager
    def recording_before(self, node: fx.Node) -> Iterator[None]:
        """For the parts of that node's operator."""
        with (
            self.graph.inserting_before(node),
            patch.object(self, "_stands_in_for", node),
            patch.object(self._calls, "has_gradients", True),
        ):
            yield

    @contextlib.contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._observer = observer
        try:
            yield
        finally:
            self._observer = None

    def detach_input(self, tensor: Tensor) -> None:
        """No gradient reaches it from any of its uses."""
        node = self._nodes[tensor]
        with self.graph.inserting_after(self._last_input):
            meta = {PLACE: self._locate(), CALL: (0, "")}
            detached = add_node(self.graph, meta, node.meta[RESULT], aten.detach.default, [node])
        node.replace_all_uses_with(detached, lambda user: user is not detached)

    def _add_constant(self, tensor: Tensor) -> fx.Node:
        if isinstance(tensor, FakeTensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise UnsupportedError(
                "a tensor comes from another thread, another capture or a transform that has ended, where it "
                "cannot be followed; compute it in forward, with PyTorch's plain operators"
            )
        self.add_input(self.fake_mode.from_tensor(tensor, static_shapes=True), tensor)
        self.constants.append(tensor)
        self.known.constants[self._last_input] = tensor
        return self._last_input

    def _argument(self, x: Any, has_gradients: bool) -> Any:
        """What was made without gradients is detached where it is first used with them."""
        if not isinstance(x, Tensor):
            return x.node if isinstance(x, SYMBOLIC) else x
        node = self.node_of(x)
        if has_gradients and node not in self._detached and _is_made_without_gradients(node):
            node = self._nodes[x] = add_node(
                self.graph, node.meta, node.meta[RESULT], aten.detach.default, [node]
            )
            self._detached.add(node)
        return node

    def _bind(self, result: Any, node: fx.Node, unchanged: Sequence[Any]) -> None:
        if isinstance(result, tuple | list):
            for index, (part, geometry) in enumerate(zip(result, node.meta[RESULT], strict=True)):
                self._bind(
                    part,
                    add_node(self.graph, node.meta, geometry, operator.getitem, [node, index]),
                    unchanged,
                )
        elif isinstance(result, Tensor) and not is_among(result, unchanged):
            self._nodes[result] = node

    def _foresee(self, compare: Callable[[float, float], bool], x: Tensor, bound: Any) -> Tensor | None:
        """A uniform draw lies between 0 and 1, so a branch with a chance of 0 or 1 needs none. Layers that
        may be dropped ask `torch.rand([]) < chance` whatever the chance."""
        draw = self._nodes.get(x)
        if draw is None or draw.target is not aten.rand.default:
            return None
        is_single = all(type(size) is int and size == 1 for size in x.shape)
        is_certain = type(bound) in (int, float) and (bound <= 0 or bound >= 1)
        if not is_single or not is_certain or draw.meta[RESULT].storage._cdata in self.known.writers:
            return None
        self._spare.add(draw)
        with unset_fake_temporarily():
            return torch.full(x.shape, compare(0.5, bound))

    def _place(self, op: Any, args: Sequence[Any], result: Any) -> Any:
        """A number that is returned becomes a tensor after forward, and belongs to the line that read it."""
        if op is aten.scalar_tensor.default and isinstance(args[0], SYMBOLIC):
            for symbol in sorted(args[0].node.expr.free_symbols & self._read_at.keys(), key=str):
                return self._read_at[symbol]
        place = self._locate()
        if isinstance(result, SYMBOLIC) and not result.node.has_hint():
            self._read_at = dict.fromkeys(result.node.expr.free_symbols, place) | self._read_at
        return place

    def _fixed_numbers(self, op: Any, given: list[Any], kwargs: dict[str, Any], result: Any) -> Any:
        if self.decisions is None or self.region is not None or op._schema.is_mutable:
            return None
        is_open = any(map(is_from_values, numbers_of(result)))
        return self.decisions.note(op, given, list(kwargs), result) if is_open else None

    def _resized(self, application: Application, result: Any, sizes: Iterator[int]) -> Any:
        def make() -> Any:
            return mapped(lambda x: torch.empty([next(sizes) for _ in x.shape], dtype=x.dtype), result)

        has_gradient = isinstance(result, Tensor) and result.requires_grad
        return self._derivatives.result_of(application, make) if has_gradient else make()

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim" or self._is_paused:
            return op(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            if torch._C._are_functorch_transforms_active() or (
                self._calls.differentiates and has_wrappers(args)
            ):
                record = functools.partial(self._record, is_transformed=True)
                return self._below_transforms.run(record, op, args, kwargs or {})
            return self._record(op, args, kwargs or {})

    def _record(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], is_transformed: bool = False
    ) -> Any:
        """An operator that a transform made has been through autograd already."""
        _activity.show(b"capturing forward, at operator", len(self.graph.nodes))
        if op in _COMPARISONS and (outcome := self._foresee(_COMPARISONS[op], *args)) is not None:
            return outcome
        has_gradients = torch.is_grad_enabled() if is_transformed else self._calls.has_gradients
        arguments = [*args, *kwargs.values()]
        given = mapped(lambda x: self._argument(x, has_gradients), arguments)
        if (known := self.known.deciding(op, given)) is not None:
            with unset_fake_temporarily():
                return op(*known[: len(args)], **dict(zip(kwargs, known[len(args) :], strict=True)))
        environment = self.fake_mode.shape_env
        gives_number = torch.Tag.data_dependent_output in op.tags or op is aten.is_nonzero.default
        try:
            environment.is_inferring = not gives_number
            application = Application(op, args, kwargs)
            result = self.fake_mode.run(op, args, kwargs) if is_transformed else self._results.of(application)
        finally:
            environment.is_inferring = False
        if (numbers := self._fixed_numbers(op, given, kwargs, result)) is not None:
            if isinstance(result, SYMBOLIC):
                return numbers[0]
            if "repeat_interleave" in op.__name__:  # the rules of these two need to be told
                size = next(n for n, x in zip(numbers, result.shape, strict=True) if is_from_values(x))
                return self._record(op, args, kwargs | {"output_size": size})
            if op is aten.bincount.default and numbers[0]:
                return self._record(op, (args[0], args[1] if len(args) > 1 else None, numbers[0]), {})
            result = self._resized(application, result, iter(numbers))
        if self._observer:
            self._observer(op, args, kwargs, result)
        unchanged = [] if op._schema.is_mutable else leaves_of(arguments)
        if isinstance(result, Tensor) and is_among(result, unchanged):  # as a cast to its own type gives
            return result
        meta = {
            PLACE: self._stands_in_for.meta[PLACE] if self._stands_in_for else self._place(op, args, result),
            CALL: self._calls.latest,
            WITHOUT_GRADIENTS: self._has_gradients and not has_gradients,
            REGION: self._stands_in_for.meta.get(REGION) if self._stands_in_for else self.region,
        }
        target = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
        keywords = dict(zip(kwargs, given[len(args) :], strict=True))
        node = add_node(self.graph, meta, geometry_of(result), target, given[: len(args)], keywords)
        application.node = node
        self._bind(result, node, unchanged)
        if self._stands_in_for and not op._schema.is_mutable:
            self._spare.update([node, *node.users])
        if op._schema.is_mutable:
            self._derivatives.note_overwrite(node, result)
            written = (x.meta[RESULT] for x in leaves_of(overwritten_by(node)) if isinstance(x, fx.Node))
            for geometry in written:
                self.known.writers[geometry.storage._cdata].append(node)
        return result
