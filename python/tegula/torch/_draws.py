"""Gives PyTorch the random numbers that the devices drew, so that a model's two runs can be compared."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tegula.errors import UnsupportedError

_DROPS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
_DROPS |= {torch.dropout, torch.feature_dropout, torch.alpha_dropout, torch.feature_alpha_dropout}
_RATE_PLACES = {
    F.scaled_dot_product_attention: 4,
    F.multi_head_attention_forward: 10,
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), 5),
}
_DRAWS = {torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.randint_like}
_DRAWS |= {torch.randperm, torch.normal, torch.bernoulli, torch.multinomial, Tensor.bernoulli}
_DRAWS |= {Tensor.multinomial, torch._standard_gamma, torch._sample_dirichlet, torch.poisson}
_FILLS = {Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.exponential_, Tensor.random_}
_FILLS |= {Tensor.cauchy_, Tensor.geometric_, Tensor.log_normal_, nn.init.uniform_, nn.init.normal_}


class _Draws(TorchFunctionMode):
    """Notes each draw, or puts the next of the `given` in its place. Dropout is off, since the masks within
    attention and recurrent layers cannot be had."""

    def __init__(self, given: Sequence[Tensor] | None) -> None:
        super().__init__()
        self.given, self.drawn = given, list[Tensor]()

    def _exchanged(self, x: Tensor) -> Tensor:
        index = len(self.drawn)
        self.drawn.append(x.detach().clone())
        if self.given is None:
            return x
        if index >= len(self.given) or self.given[index].shape != x.shape:
            raise UnsupportedError(
                "forward draws other random numbers in PyTorch than when it is captured, so the two runs "
                "cannot be compared; draw them outside, and pass them as arguments"
            )
        return self.given[index].to(x.dtype, copy=True)

    def _gumbel_softmax(self, logits: Tensor, tau: float, hard: bool, dim: int, **_unused: Any) -> Tensor:
        soft = ((logits - self._exchanged(torch.empty_like(logits).exponential_()).log()) / tau).softmax(dim)
        if not hard:
            return soft
        return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) - soft.detach() + soft

    def _rrelu(self, x: Tensor, lower: float, upper: float, training: bool, inplace: bool) -> Tensor:
        slopes = self._exchanged(F.rrelu(-torch.ones_like(x), lower, upper, training))
        factors = torch.where(x > 0, 1, -slopes)
        return x.mul_(factors) if inplace else x * factors

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in _DROPS:
            return args[0] if args else kwargs["input"]
        if function is F.gumbel_softmax:
            return self._gumbel_softmax(*args, **kwargs)
        if function is F.rrelu:
            return self._rrelu(*args, **kwargs)
        if place := _RATE_PLACES.get(function):
            # A packed sequence comes with its batches' sizes.
            place += place == 5 and isinstance(args[3], list)
            if "dropout_p" in kwargs:
                kwargs["dropout_p"] = 0.0
            elif len(args) > place:
                args = (*args[:place], 0.0, *args[place + 1 :])
        result = function(*args, **kwargs)
        if function not in _DRAWS and function not in _FILLS:
            return result
        drawn = self._exchanged(result)
        if drawn is result:
            return result
        if function is torch._standard_gamma:
            shape = args[0].detach()
            return drawn + (args[0] - shape) * torch._standard_gamma_grad(shape, drawn)
        return result.copy_(drawn) if function in _FILLS else drawn


@contextlib.contextmanager
def returning_draws(model: nn.Module) -> Iterator[None]:
    """The model gives a pair: its result, and what it drew. That takes hooks, since the mode must lie within
    the tracer's own."""
    mode = _Draws(None)

    def enter(*_call: Any) -> None:
        mode.drawn = []
        mode.__enter__()

    def leave(_module: nn.Module, _args: Any, result: Any) -> Any:
        mode.__exit__(None, None, None)
        return result, mode.drawn

    with model.register_forward_pre_hook(enter), model.register_forward_hook(leave, always_call=True):
        yield


def drawing(given: Sequence[Tensor] | None) -> TorchFunctionMode:
    """For a run in PyTorch, which draws its own numbers if none are given."""
    return _Draws(given)
