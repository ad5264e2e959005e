"""What the tracer cannot see of autograd: custom functions, gradient hooks, checkpoints and `.data`.

A user's backward pass is traced where its forward pass is, from stand-ins for the gradients that will come,
and `tegula.custom_gradient` ties the two together."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.modules.module
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, FunctionMeta, _SingleLevelFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from tegula._library import logger
from tegula.errors import InvalidError, UnsupportedError
from tegula.torch import _reentrant
from tegula.torch._control.constants import outside_capture
from tegula.torch._geometry import geometry_of, shares_memory
from tegula.torch._lines import is_machinery
from tegula.torch._tensors import is_among
from tegula.torch.markers import isRunningOnIpu, mark_recomputed_region

markers = torch.ops.tegula


def _is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _fitted(gradient: Tensor, x: Tensor) -> Tensor:
    """Autograd sums a gradient that is broadcast, and casts it."""
    return gradient.sum_to_size(x.shape).to(x.dtype)


class _Context(FunctionCtx):
    """What a custom function gets as `ctx`."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_needs_gradient, arguments))

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _trace_backward(
    function: Any, context: _Context, given: list[Any], operands: list[Any]
) -> list[tuple[Tensor, Tensor]]:
    """Gives the operands that get gradients, with those."""
    backward = function.backward if function.vjp is _SingleLevelFunction.vjp else function.vjp
    is_boxed = getattr(function, "boxed_grads_call", False)
    with _reentrant.collecting_gradients() as of_parameters:
        gradients = _as_tuple(backward(context, *([given] if is_boxed else given)))
    if len(gradients) < len(operands) or any(g is not None for g in gradients[len(operands) :]):
        raise InvalidError(f"it gives {len(gradients)} gradients for {len(operands)} inputs")
    return of_parameters + [
        (x, _fitted(g, x))
        for x, g in zip(operands, gradients, strict=False)
        if x is not None and g is not None
    ]


def _hand_over(context: _Context, own_context: Any, results: dict[int, Tensor]) -> None:
    """`autograd.grad` gives the function's backward PyTorch's own `ctx`. A result that was saved must be the
    one that is returned, through which a gradient passes."""
    own = {"to_save", "dirty_tensors", "non_differentiable", "needs_input_grad", "materialize_grads"}
    vars(own_context).update({name: x for name, x in vars(context).items() if name not in own})
    own_context.save_for_backward(*(results.get(id(x), x) for x in context.to_save))


def _apply(function: Any, forward: Callable[..., Any], arguments: tuple[Any, ...], trains: bool) -> Any:
    """Does the work of `Function.apply`, in the place of the `forward` that it calls with these arguments."""
    takes_context = function.setup_context is _SingleLevelFunction.setup_context
    own_context, arguments = (arguments[0], arguments[1:]) if takes_context else (FunctionCtx(), arguments)
    context = _Context(arguments)
    has_backward = trains and any(context.needs_input_grad)
    if function is torch.utils.checkpoint.CheckpointFunction:
        with torch.set_grad_enabled(has_backward):
            mark_recomputed_region(True)
            returned = arguments[0](*arguments[2:])
            mark_recomputed_region(False)
            return returned
    # The gradients are for the operands as they are now, before forward changes any in place.
    operands = [markers.alias(x) if has_backward and _needs_gradient(x) else None for x in arguments]
    with torch.no_grad():
        if takes_context:
            returned = forward(context, *arguments)
        else:
            returned = forward(*arguments)
            function.setup_context(context, arguments, returned)
    own_context.mark_dirty(*context.dirty_tensors)
    own_context.mark_non_differentiable(*context.non_differentiable)
    outputs = list(_as_tuple(returned))
    places = [i for i, y in enumerate(outputs) if _is_real(y) and not is_among(y, context.non_differentiable)]
    if not has_backward or not places:
        _hand_over(context, own_context, {})
        return returned
    results = [outputs[i] for i in places]
    upstreams = [markers.upstream(y) for y in results]
    try:
        with torch.no_grad():
            given = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
            for place, upstream in zip(places, upstreams, strict=True):
                given[place] = upstream.clone()
            pairs = _trace_backward(function, context, given, operands)
    except Exception as error:  # it matters only if a gradient comes
        cause = f"{function.__name__}.backward cannot be compiled: {error}"
        pairs = [(x, markers.unknown(x, cause)) for x in operands if x is not None]
    if pairs:
        results = markers.custom_gradient(results, upstreams, *map(list, zip(*pairs, strict=True)), False)
    for place, result in zip(places, results, strict=True):
        outputs[place] = (
            outputs[place].copy_(result) if is_among(outputs[place], context.dirty_tensors) else result
        )
    _hand_over(context, own_context, dict(zip(map(id, _as_tuple(returned)), outputs, strict=True)))
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _add_hook(values: Sequence[Any], hook: Callable[[tuple[Any, ...]], Any], name: Any) -> bool:
    """The hook takes the values' gradients, with None for those that have none, and may give others. Gives
    whether it changes any."""
    tensors = [x for x in values if _needs_gradient(x)]
    if not tensors:
        return False
    upstreams = [markers.upstream(x) for x in tensors]
    with torch.no_grad():
        remaining = iter(upstreams)
        given = tuple(next(remaining).clone() if _needs_gradient(x) else None for x in values)
        returned = hook(given)
        if returned is None and not any(gradient is not None and gradient._version for gradient in given):
            logger.warning(
                "the hook %s changes no gradient, and is not run on the devices",
                getattr(name, "__name__", name),
            )
            return False
        if returned is not None and len(returned) != len(values):
            raise InvalidError(f"the hook {name} gives {len(returned)} gradients for {len(values)} values")
        pairs = zip(values, given if returned is None else returned, strict=True)
        gradients = [
            torch.zeros_like(x) if g is None else _fitted(g, x) for x, g in pairs if _needs_gradient(x)
        ]
    markers.custom_gradient(tensors, upstreams, tensors, gradients, True)
    return True


def _add_tensor_hook(x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> bool:
    return _add_hook([x], lambda given: None if (new := hook(given[0])) is None else (new,), hook)


def _is_idempotent(hook: Callable[[Tensor], Tensor | None], parameter: Tensor) -> bool:
    """As a clamp or a fixed mask is. It is tried on gradients of many sizes."""

    def hooked(gradient: Tensor) -> Tensor:
        return gradient if (new := hook(gradient)) is None else new

    shape, dtype = parameter.shape, parameter.dtype
    with outside_capture(), torch.no_grad(), contextlib.suppress(Exception):  # as it has a fake tensor
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
        results = (hooked(noise * size) for size in (1e-4, 1, 1e4))
        return all(torch.allclose(once, hooked(once.clone()), atol=0) for once in results)
    return False


def _aliased(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """A module's hooks see only the gradients that pass through the module."""
    has_gradients = torch.is_grad_enabled()
    aliases = [markers.alias(x) if has_gradients and _needs_gradient(x) else x for x in values]
    return tuple(aliases) if type(values) is tuple else type(values)(*aliases)


class _ModuleHooks:
    """Stands in for `torch.utils.hooks.BackwardHook`, in one call of a module."""

    def __init__(self, module: nn.Module, hooks: Sequence[Any], pre_hooks: Sequence[Any]) -> None:
        self._module, self._hooks, self._pre_hooks = module, hooks, pre_hooks

    def _call(self, hook: Any, others: list[Any], gradients: tuple[Any, ...]) -> Any:
        return hook(self._module, gradients, *others)

    def setup_input_hook(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self._inputs = _aliased(inputs)
        return self._inputs

    def setup_output_hook(self, returned: Any) -> Any:
        outputs = _aliased(_as_tuple(returned))
        if not torch.is_grad_enabled():
            return returned
        for hook in self._hooks:
            later = tuple(markers.upstream(y) if _needs_gradient(y) else None for y in outputs)
            _add_hook(self._inputs, functools.partial(self._call, hook, [later]), hook)
        for hook in self._pre_hooks:
            _add_hook(outputs, functools.partial(self._call, hook, []), hook)
        return outputs if isinstance(returned, tuple) else outputs[0]


class _Handle:
    def remove(self) -> None:
        raise UnsupportedError(
            "a hook that forward registers cannot be removed again; register it only where it applies"
        )


class _Following(TorchFunctionMode):
    def __init__(self, trains: bool) -> None:
        super().__init__()
        self._trains = trains
        self._has_gradients = torch.is_grad_enabled()  # as the capture has it

    def custom_forward(self, function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        """`apply` is built in, and may have been bound before the capture. So its call of `forward` is
        caught, which is known by having switched gradients off unseen."""

        @functools.wraps(forward)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if torch.is_grad_enabled() or not self._has_gradients:
                return forward(*arguments, **keywords)
            with torch._C.DisableTorchFunction():
                torch.set_grad_enabled(True)  # until apply returns
            return _apply(function, functools.partial(forward, **keywords), arguments, self._trains)

        return call

    def _add_own_hook(self, x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
        with self:
            changes = _add_tensor_hook(x, hook)
        if changes and isinstance(x, nn.Parameter) and not _is_idempotent(hook, x):
            raise UnsupportedError(
                "forward registers a hook on a parameter, so each call would add one more to those that "
                "change its gradient; register it once, outside forward"
            )

    def _differentiate(self, *args: Any, **kwargs: Any) -> Any:
        """Autograd's engine sets the mode unseen."""
        creates_graph = bool(kwargs["create_graph"])
        with patch.object(self, "_has_gradients", creates_graph), torch.set_grad_enabled(creates_graph):
            return torch.autograd.grad(*args, **kwargs)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch._C._set_grad_enabled:
            self._has_gradients = args[0]
            with torch._C.DisableTorchFunction():  # PyTorch 2.8's exporter only records it
                function(*args)
        if function == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            if (args[0].shape, args[0].dtype) != (args[1].shape, args[1].dtype):
                raise UnsupportedError(
                    "forward gives a tensor's .data another shape or type, which cannot be compiled"
                )
            if args[0] is args[1]:  # as `Module.to` does where nothing changes
                return None
            return args[0].detach().copy_(args[1].detach())
        if function is Tensor.register_hook and args[0].requires_grad:
            if self._trains:
                self._add_own_hook(*args, **(kwargs or {}))
            function(*args, **(kwargs or {}))  # for `autograd.grad`
            return _Handle()
        if function is torch.autograd.grad:
            return self._differentiate(*args, **kwargs)
        if function in (torch.autograd.backward, Tensor.backward):
            return _reentrant.backward(self._differentiate, args[0], kwargs)
        if function == Tensor.grad_fn.__get__ and self._trains:  # type: ignore[attr-defined]
            node = function(*args)
            return node and _Node(node)
        return function(*args, **(kwargs or {}))


class _Node:
    """A `grad_fn`, whose hooks would never run."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            raise UnsupportedError(
                "a hook on a grad_fn cannot be compiled; use register_hook or register_full_backward_hook"
            )
        return getattr(self._node, name)


def _is_checkpoint(hooks: saved_tensors_hooks) -> bool:
    """Without `use_reentrant`, `checkpoint` runs its function under hooks of its own."""
    return type(hooks).__module__ == torch.utils.checkpoint.__name__


def _refuse_lossy(hooks: saved_tensors_hooks) -> None:
    """The devices save their own activations, so only hooks that give back what they got are followed."""
    if type(hooks) is not saved_tensors_hooks and is_machinery(type(hooks).__module__):
        return  # a checkpoint's, or save_on_cpu
    unpacked = hooks.unpack_hook(hooks.pack_hook(saved := torch.zeros(2, 2)))
    if not shares_memory(geometry_of(unpacked), geometry_of(saved)) or saved._version:
        raise UnsupportedError(
            "saved_tensors_hooks that copy or change a tensor cannot be compiled; do without them, or use an "
            "autograd.Function"
        )


def parameter_hooks(model: nn.Module) -> list[tuple[Tensor, Any]]:
    """They must be listed before the capture, in which a parameter answers as its stand-in does."""
    hooks = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter._post_accumulate_grad_hooks:
            raise UnsupportedError(
                f"'{name}' has a post-accumulate hook, which cannot be compiled; use register_hook"
            )
        hooks += [(parameter, hook) for hook in (parameter._backward_hooks or {}).values()]
    return hooks


@contextlib.contextmanager
def following_autograd(hooks: Sequence[tuple[Tensor, Any]], trains: bool) -> Iterator[None]:
    """For the run of `forward` that is captured. Other threads go on as usual."""
    plain_hooks, inference = torch.nn.modules.module.BackwardHook, torch.inference_mode
    enter, leave = inference.__enter__, inference.__exit__
    following, save_with = _Following(trains), saved_tensors_hooks.__enter__
    stop_saving = saved_tensors_hooks.__exit__

    def attribute_of(function: Any, name: str) -> Any:
        value = type.__getattribute__(function, name)
        return following.custom_forward(function, value) if name == "forward" and isRunningOnIpu() else value

    def module_hooks(module: nn.Module, *lists: Any) -> Any:
        if not isRunningOnIpu():
            return plain_hooks(module, *lists)
        return _ModuleHooks(module, *(lists if trains else ((), ())))

    def enter_inference(region: Any) -> None:
        if not isRunningOnIpu():
            return enter(region)
        region.had_gradients = torch.is_grad_enabled()
        torch.set_grad_enabled(not region.mode)

    def leave_inference(region: Any, *exception: Any) -> None:
        if not isRunningOnIpu():
            return leave(region, *exception)
        torch.set_grad_enabled(region.had_gradients)

    def enter_saving(region: saved_tensors_hooks) -> None:
        if trains and isRunningOnIpu():
            _refuse_lossy(region)
        save_with(region)
        if _is_checkpoint(region):
            mark_recomputed_region(True)

    def leave_saving(region: saved_tensors_hooks, *exception: Any) -> None:
        if _is_checkpoint(region):
            mark_recomputed_region(False)
        stop_saving(region, *exception)

    with (
        patch.object(saved_tensors_hooks, "__enter__", enter_saving),
        patch.object(saved_tensors_hooks, "__exit__", leave_saving),
        patch.object(FunctionMeta, "__getattribute__", attribute_of),
        patch.object(torch.nn.modules.module, "BackwardHook", module_hooks),
        patch.object(inference, "__enter__", enter_inference),
        patch.object(inference, "__exit__", leave_inference),
        following,
    ):
        for parameter, hook in hooks:
            _add_tensor_hook(parameter, hook)
        yield
