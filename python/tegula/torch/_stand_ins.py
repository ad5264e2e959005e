"""The model's tensors during a capture.

They stay in their modules, so `forward` finds the same objects by whatever way it reaches them, with their
identities, classes and attributes. Only PyTorch's functions are given fake ones in their place."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tegula.errors import UnsupportedError
from tegula.torch._tracer import Tracer

_SETS_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def _fake(tracer: Tracer, x: Tensor) -> Tensor:
    """One on `meta` is taken to be on the CPU, like the arguments that it meets."""
    if not x.is_meta:
        return tracer.fake_mode.from_tensor(x, static_shapes=True)
    with tracer.fake_mode:
        fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
        return (nn.Parameter(fake, False) if isinstance(x, nn.Parameter) else fake).requires_grad_(
            x.requires_grad
        )


class StandIns(TorchFunctionMode):
    """It adds the tensors to the tracer's inputs."""

    def __init__(self, tracer: Tracer, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tracer, self._tensors = tracer, tensors
        self._inputs = {id(x): tracer.add_input(_fake(tracer, x), x) for x in tensors.values()}
        self._fakes = dict(self._inputs)  # detached, for one that forward has frozen or thawed
        self._reals = {id(self._inputs[id(x)]): x for x in tensors.values()}

    def _faked(self, x: Any) -> Any:
        if type(x) is tuple or type(x) is list:
            return type(x)(map(self._faked, x))
        if type(x) is slice:
            return slice(*self._faked((x.start, x.stop, x.step)))
        return self._fakes.get(id(x), x)

    def _set_requires_grad(self, x: Tensor, requires_grad: bool = True) -> Tensor:
        fake = self._inputs[id(x)]
        is_as_before = fake.requires_grad == requires_grad
        self._fakes[id(x)] = fake if is_as_before else fake.detach().requires_grad_(requires_grad)
        return x

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and id(args[0]) in self._fakes and function in _SETS_REQUIRES_GRAD:
            return self._set_requires_grad(*args, **(kwargs or {}))
        keywords = {key: self._faked(x) for key, x in kwargs.items()} if kwargs else {}
        result = function(*self._faked(args), **keywords)
        return self._reals.get(id(result), result)

    def settle_gradients(self) -> None:
        """After the trace. Autograd gives a gradient only to what still requires one when forward ends."""
        for name, x in self._tensors.items():
            if (fake := self._inputs[id(x)]) is self._fakes[id(x)]:
                continue
            if fake.requires_grad:
                self._tracer.detach_input(x)
            elif isinstance(x, nn.Parameter):
                raise UnsupportedError(
                    f"forward thaws '{name}', which would not be trained; call requires_grad_ between calls"
                )
