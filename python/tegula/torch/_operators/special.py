"""Special functions, and those that look at a real's bits."""

import math
from typing import Any

import torch
from torch import Tensor

from tegula.errors import UnsupportedError
from tegula.torch._builder import Builder, Operand
from tegula.torch._operators.custom_gradients import with_gradient, with_gradients
from tegula.torch._operators.elementwise import binary, unary
from tegula.torch._operators.table import composite, rule
from tegula.torch._tensors import ONNX_TYPES

_UNARY = {
    "digamma": "tegula.Polygamma",
    "erfinv": "tegula.ErfInv",
    "lgamma": "tegula.LogGamma",
    "special_i0e": "tegula.I0e",
    "special_i1e": "tegula.I1e",
}
for _name, _op_type in _UNARY.items():
    rule(_name)(unary(_op_type))
rule("atan2")(binary("tegula.Atan2"))
rule("polygamma")(lambda b, order, x: b.op("tegula.Polygamma", b.cast(x), order=order))
rule("igamma")(binary("tegula.IncompleteGamma"))
rule("igammac")(lambda b, a, x: b.op("tegula.IncompleteGamma", b.cast(a), b.cast(x), upper=1))
composite("i0 special_modified_bessel_i0")(lambda x: torch.special.i0e(x.float()) * x.float().abs().exp())
composite("special_i1 special_modified_bessel_i1")(
    lambda x: torch.special.i1e(x.float()) * x.float().abs().exp()
)


def _laplace_fraction(tail: Tensor) -> Tensor:
    """erfc(x) e^(x^2), from 2 on."""
    fraction = tail
    for term in range(12, 0, -1):
        fraction = tail + term / 2 / fraction
    return 1 / math.sqrt(math.pi) / fraction


@composite("erfc")
def complementary_error(x: Tensor) -> Tensor:
    """Subtracting from one would lose the tail. Where that is not taken it gets a harmless operand."""
    x = x.float()
    is_tail = x > 2
    tail = x.where(is_tail, 2).clamp(max=20)
    return torch.where(is_tail, torch.exp(-tail * tail) * _laplace_fraction(tail), 1 - torch.erf(x))


@composite("special_erfcx")
def scaled_complementary_error(x: Tensor) -> Tensor:
    x = x.float()
    is_tail = x > 2
    near = x.masked_fill(is_tail, 0)
    return torch.where(
        is_tail, _laplace_fraction(x.where(is_tail, 2)), near.square().exp() * (1 - near.erf())
    )


@composite("special_log_ndtr")
def log_of_normal_distribution(x: Tensor) -> Tensor:
    t = x.float() * -math.sqrt(0.5)
    is_low = t > 0
    low, high = t.where(is_low, 0), t.masked_fill(is_low, 0)
    return torch.where(
        is_low, (torch.special.erfcx(low) / 2).log() - low * low, ((-high).erfc() / -2).log1p()
    )


@composite("special_ndtri")
def normal_quantile(share: Tensor) -> Tensor:
    """2p - 1 loses the tail, which Newton's steps on the logarithm of the distribution bring back."""
    p = share.detach().float()
    tail = torch.minimum(p, 1 - p)
    z = torch.where(tail > 1e-4, math.sqrt(2) * torch.erfinv(2 * tail - 1), -(-2 * tail.log()).sqrt())
    far = z.clamp(-20, -1)
    for _ in range(3):
        slope = math.sqrt(2 / math.pi) / torch.special.erfcx(far * -math.sqrt(0.5))
        far = far - (torch.special.log_ndtr(far) - tail.log()) / slope
    z = torch.where((tail > 0) & (tail < 0.1), far, z)
    z = torch.where(p > 0.5, -z, z)
    return with_gradient(z, share, lambda gradient: gradient * math.sqrt(2 * math.pi) * (z * z / 2).exp())


@composite("hypot")
def hypotenuse(x: Tensor, y: Tensor) -> Tensor:
    """The squares themselves might overflow."""
    sides = x.detach().float(), y.detach().float()
    longer, shorter = (pick(sides[0].abs(), sides[1].abs()) for pick in (torch.maximum, torch.minimum))
    length = longer * (1 + (shorter / longer).square()).sqrt().masked_fill(longer == 0, 0)
    length = length.masked_fill(x.isinf() | y.isinf(), math.inf)
    divisor = length.masked_fill(length == 0, 1)
    [result] = with_gradients([length], [x, y], lambda g: [g * (side / divisor) for side in sides])
    return result


@rule("angle")
def angle(b: Builder, x: Operand) -> Any:
    real = b.op("tegula.Detach", b.cast(x))
    turns_at_zero = bool(torch.tensor(-0.0).angle())  # which changed between releases
    turned = b.op(
        "Where",
        sign_bit(b, x) if turns_at_zero else b.op("Less", real, b.cast(0)),
        b.cast(math.pi),
        b.cast(0),
    )
    return b.with_zero_gradient(b.op("Where", b.op("IsNaN", real), real, turned), [x])


@rule("view.dtype", shown="dtype")
def view_bits(b: Builder, x: Operand) -> Any:
    if x.dtype == b.dtype:
        return x
    if {x.dtype, b.dtype} != {torch.float32, torch.int32} and (x.dtype, b.dtype) != (torch.bool, torch.uint8):
        raise UnsupportedError(f"Tegula cannot view {x.dtype} as {b.dtype}; use float32 and int32")
    return b.op("BitCast", x, to=ONNX_TYPES[b.dtype])


@rule("signbit")
def sign_bit(b: Builder, x: Any) -> str:
    bits = b.op("BitCast", b.cast(x, torch.float32), to=ONNX_TYPES[torch.int32])
    return b.op("Less", bits, b.cast(0, torch.int32))


@rule("copysign")
def copy_sign(b: Builder, x: Operand, sign: Any) -> Any:
    size = b.op("Abs", b.cast(x))
    return b.with_zero_gradient(b.op("Where", sign_bit(b, sign), b.op("Neg", size), size), [sign])


@composite("frexp.Tensor")
def mantissa_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    """By the bits, so that a subnormal is not taken for zero: its fraction is its multiple of 2^-149."""
    real = x.detach().float()
    size = real.view(torch.int32) & (2**31 - 1)
    is_subnormal, is_kept = size < 2**23, (size == 0) | (size >= 255 * 2**23)
    bits = torch.where(is_subnormal, size.float().view(torch.int32), size)
    exponent = ((bits >> 23) - 126 - 149 * is_subnormal.int()).masked_fill(is_kept, 0)
    mantissa = ((bits & (2**23 - 1)) | (126 << 23)).view(torch.float32).copysign(real)
    return with_gradient(real.where(is_kept, mantissa), x, lambda g: g / exponent.exp2()), exponent


@composite("nextafter")
def next_after(x: Tensor, goal: Tensor) -> Any:
    if torch.result_type(x, goal) != torch.float32:
        raise UnsupportedError("Tegula has nextafter only for float32; cast its operands")
    start, end = x.detach().float(), goal.detach().float()
    moved = start.view(torch.int32) + torch.where((end > start) == (start > 0), 1, -1).int()
    moved = torch.where(start == 0, (end.view(torch.int32) & -(2**31)) | 1, moved).view(torch.float32)
    result = torch.where(start.isnan() | end.isnan(), math.nan, torch.where(start == end, end, moved))
    return with_gradients([result], [x, goal], lambda g: [g.where(start != end, 0), torch.zeros_like(g)])[0]
