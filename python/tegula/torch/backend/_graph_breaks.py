"""Spares one back end some of Dynamo's graph breaks. Dynamo's own settings would apply to all of them."""

import contextlib
from typing import Any

import torch._dynamo
from torch import fx, nn
from torch._dynamo.exc import Unsupported
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable

from tegula.torch._operators.recurrent import LAYERS, RecurrentLayers

# Where the wrappers of `torch.compile`, of Dynamo and of its support for DDP have what they wrap.
_WRAPPED = "compiler_fn", "__wrapped__", "__self__", "backend_compile_fn"
_LOGS = {"debug", "info", "warning", "error", "info_once", "warning_once"}  # the last two are Hugging Face's


def _leads_to(wrapper: Any, backend: Any) -> bool:
    inner = (getattr(wrapper, name) for name in _WRAPPED if hasattr(wrapper, name))
    return wrapper is backend or any(_leads_to(each, backend) for each in inner)


def admit_recurrent_layers(backend: Any) -> None:
    """With `allow_rnn`, PyTorch's back ends fail to train an LSTM."""
    wrap_module, run_node = VariableBuilder.wrap_module, torch._dynamo.utils.run_node

    def admitting(builder: Any, module: nn.Module) -> Any:
        """Dynamo would leave out the layer, and in some versions the whole function that calls it."""
        is_ours = isinstance(module, nn.RNNBase) and _leads_to(builder.tx.output, backend)
        with torch._dynamo.config.patch(allow_rnn=True) if is_ours else contextlib.nullcontext():
            return wrap_module(builder, module)

    def example_of(graph: Any, node: fx.Node, *rest: Any) -> Any:
        """PyTorch finds a layer's shapes by running every time step. That ties a graph to one length, and
        after eight graphs Dynamo gives up."""
        is_ours = any(node.target is layer for layer in LAYERS) and _leads_to(graph, backend)
        with RecurrentLayers() if is_ours else contextlib.nullcontext():
            return run_node(graph, node, *rest)

    VariableBuilder.wrap_module = admitting  # type: ignore[method-assign,assignment]
    torch._dynamo.utils.run_node = example_of  # type: ignore[assignment]
    with contextlib.suppress(Exception):  # of no fixed class, from the versions that leave it out themselves
        torch._dynamo.disallow_in_graph(torch._pad_packed_sequence)  # PyTorch 2.8 fails to trace it


def postpone_logging(backend: Any) -> None:
    """A constant message is logged after the graph. A break would have Dynamo trace all that comes before it
    again for each function that it lies in, and would part a model from its loss."""
    plain = LoggingLoggerVariable.call_method

    def call_method(logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        try:
            return plain(logger, tx, name, args, kwargs)
        except Unsupported as refusal:
            is_constant = not kwargs and all(isinstance(x, ConstantVariable) for x in args)
            can_wait = name in _LOGS and is_constant and logger.source and tx.output.is_root_tracer()
            if not can_wait or not _leads_to(tx.output, backend):
                raise
            refusal.remove_from_stats()
        method = DebuggingVariable(getattr(logger.value, name), source=AttrSource(logger.source, name))
        tx.output.root_tx.debug_locals.append((method, list(args)))
        return ConstantVariable.create(None)

    LoggingLoggerVariable.call_method = call_method  # type: ignore[method-assign,assignment]
