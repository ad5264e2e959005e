"""The functions whose numbers are fed to the devices at each step. Any other number is compiled in, and a new
value of it makes another program."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Invocation = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]


class Scalar(NamedTuple):
    """In a number's place. It is traced as a tensor with no axes."""

    value: float


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x.float() if factor is None else x.float() * factor


def _multiply_add(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def compute(
        x: Tensor, a: Tensor, b: Tensor, beta: Tensor | None = None, alpha: Tensor | None = None
    ) -> Tensor:
        """A `beta` of zero leaves `x` unread, which may then be memory that was never written."""
        first = x.float() if beta is None else _times(x, beta).masked_fill(beta == 0, 0)
        return first + _times(product(a.float(), b.float()), alpha)

    return compute


# PyTorch's own take only plain numbers for their factors. Like them, these round once.
_WITH_FACTORS: dict[str, Callable[..., Tensor]] = {
    "add": lambda x, other, alpha=None: x.float() + _times(other, alpha),
    "sub": lambda x, other, alpha=None: x.float() - _times(other, alpha),
    "subtract": lambda x, other, alpha=None: x.float() - _times(other, alpha),
    "addcmul": lambda x, tensor1, tensor2, value=None: x.float() + _times(tensor1, value) * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, value=None: x.float() + _times(tensor1, value) / tensor2,
    "lerp": lambda x, end, weight: x.float() + (end.float() - x) * weight,
    "addmm": _multiply_add(torch.matmul),
    "addmv": _multiply_add(torch.matmul),
    "baddbmm": _multiply_add(torch.matmul),
    "addr": _multiply_add(torch.outer),
}
# The keyword of the factor that an old signature takes second, and that signature's length.
_OLD_SIGNATURES = {"add": ("alpha", 3), "sub": ("alpha", 3), "addcmul": ("value", 4), "addcdiv": ("value", 4)}
_OPERATORS = ["add", "sub", "mul", "div", "truediv", "pow"]
# These take a tensor in any number's place.
_ELEMENTWISE = {prefix + name for name in _OPERATORS for prefix in ("", "r", "i")}
_ELEMENTWISE |= {"multiply", "divide", "true_divide", "clamp", "clip", "clamp_min", "clamp_max", "where"}
_ELEMENTWISE |= {"masked_fill", "fill", "copy", "eq", "ne", "lt", "le", "gt", "ge", "less", "greater"}
_CHEAP_EXPONENTS = (2, 3, 0.5, 1, -0.5, -1, -2)  # which have kernels of their own
_FOREACH_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}


@functools.cache
def _with_factors(name: str) -> Callable[..., Tensor]:
    def compute(x: Tensor, *args: Any, out: Tensor | None = None, **keywords: Any) -> Tensor:
        result = _WITH_FACTORS[name.rstrip("_")](x, *args, **keywords)
        if (destination := x if name.endswith("_") else out) is not None:
            return destination.copy_(result)
        return result.to(torch.result_type(x, args[0]) if args else x.dtype)

    compute.__name__ = name
    return compute


def _fill_where(x: Tensor, mask: Tensor, value: Tensor) -> None:
    x.masked_fill_(mask.reshape([*mask.shape, *[1] * (x.ndim - mask.ndim)]), value)


def _is_real(x: Any) -> bool:
    return isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point())


def _fed(x: Any) -> Any:
    return Scalar(float(x)) if isinstance(x, int | float) and not isinstance(x, bool) else x


def with_scalars(
    name: str, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]
) -> Invocation:
    """The same call, with a `Scalar` for each number that can be fed."""
    stem = name.strip("_")
    if name == "zero_":
        return Tensor.fill_, [args[0], Scalar(0.0)], {}
    if name == "__setitem__":
        x, index, value = args
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
        fills = is_mask and (not isinstance(value, Tensor) or value.ndim == 0)
        return _fill_where if fills else function, [x, index, _fed(value) if _is_real(x) else value], {}
    has_factors = stem in _WITH_FACTORS and not name.startswith("__") and args and _is_real(args[0])
    if not (has_factors or (stem in _ELEMENTWISE and any(map(_is_real, args)))):
        return function, args, keywords
    if stem in ("pow", "ipow") and isinstance(args[-1], int | float) and args[-1] in _CHEAP_EXPONENTS:
        return function, args, keywords
    if has_factors:
        function = _with_factors(name)
        factor, length = _OLD_SIGNATURES.get(stem, ("", 0))
        if len(args) == length:
            args, keywords = [args[0], *args[2:]], keywords | {factor: args[1]}
    return function, [_fed(x) for x in args], {key: _fed(x) for key, x in keywords.items()}


def unrolled(name: str, args: Sequence[Any], keywords: dict[str, Any]) -> Iterator[Invocation]:
    """A `_foreach_` function's call for each member of its lists."""
    stem = name.removeprefix("_foreach_").rstrip("_")
    single = _FOREACH_NAMES.get(stem, stem)
    function = getattr(Tensor, single + "_") if name.endswith("_") else getattr(torch, single)
    if stem == "norm":
        function = torch.linalg.vector_norm
    if stem in ("addcmul", "addcdiv") and (len(args) == 4 or "scalars" in keywords):
        factors = args[3] if len(args) == 4 else keywords["scalars"]
        args, keywords = args[:3], {"value": factors.tolist() if isinstance(factors, Tensor) else factors}

    def member(x: Any, index: int) -> Any:
        return x[index] if isinstance(x, tuple | list) else x

    for index in range(next(len(x) for x in args if isinstance(x, tuple | list))):
        yield (
            function,
            [member(x, index) for x in args],
            {key: member(x, index) for key, x in keywords.items()},
        )
