"""Activations, softmax and the small named fused ops."""

import math

from tensorweld.errors import ModelError
from tensorweld.ir.node import Operand, Tensor
from tensorweld.ops import maps, reductions
from tensorweld.ops.maps import where
from tensorweld.ops.math import clip, logaddexp, widened
from tensorweld.ops.reductions import Axes
from tensorweld.ops.regions import block
from tensorweld.ops.shapes import normalize_axes


@block
def relu(x: Tensor) -> Tensor:
    """max(x, 0). NaN stays NaN, and the derivative at 0 is 0."""
    return where(x <= 0, 0, x)


@block
def leaky_relu(x: Tensor, slope: Operand = 0.01) -> Tensor:
    """x where it is positive, and slope·x elsewhere."""
    return where(x > 0, x, x * slope)


@block
@widened
def elu(x: Tensor, alpha: Operand = 1.0) -> Tensor:
    """x where it is positive, and alpha·(exp(x) - 1) elsewhere."""
    return where(x > 0, x, maps.expm1(x) * alpha)


@block
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return maps.sigmoid(x)


@block
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return maps.tanh(x)


@block
@widened
def silu(x: Tensor) -> Tensor:
    """x·sigmoid(x)."""
    return maps.sigmoid(x) * x


@block
@widened
def gelu(x: Tensor, approximate: bool | str = False) -> Tensor:
    """x·Φ(x), or its tanh form if `approximate` is True or "tanh"."""
    if approximate not in (False, True, "none", "tanh"):
        raise ModelError(f"approximate must be True, False, 'tanh' or 'none', not {approximate!r}")
    if approximate in (True, "tanh"):
        return x * 0.5 * (maps.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (maps.erf(x * math.sqrt(0.5)) + 1)


@block
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return logaddexp(x, 0)


@block
@widened
def mish(x: Tensor) -> Tensor:
    """x·tanh(softplus(x))."""
    return x * maps.tanh(softplus(x))


@block
@widened
def hard_sigmoid(x: Tensor, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    """slope·x + offset, clipped to the range from 0 to 1."""
    return clip(x * slope + offset, 0, 1)


@block
@widened
def hard_swish(x: Tensor) -> Tensor:
    """x·hard_sigmoid(x)."""
    return x * hard_sigmoid(x)


def _peak(x: Tensor, axes: Axes) -> Tensor:
    """The shift cancels in softmax, so it needs no gradient."""
    return maps.stop_gradient(reductions.max(x, axes, keepdims=True))


@block
@widened
def softmax(x: Tensor, axis: Axes = -1, zero_masked_rows: bool = False) -> Tensor:
    """exp(x) over its sum. A row that is all -inf gives NaN, or 0 with `zero_masked_rows`."""
    axes = normalize_axes(axis, x.rank)
    peak = _peak(x, axes)
    if zero_masked_rows:
        peak = where(maps.equal(peak, -math.inf), 0, peak)
    powers = maps.exp(x - peak)
    total = reductions.sum(powers, axes, keepdims=True)
    return powers / (where(maps.equal(total, 0), 1, total) if zero_masked_rows else total)


@block
@widened
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """The logarithm of softmax, without underflow."""
    axes = normalize_axes(axis, x.rank)
    shifted = x - _peak(x, axes)
    return shifted - maps.log(reductions.sum(maps.exp(shifted), axes, keepdims=True))


@block
def relu_add(x: Tensor, y: Operand) -> Tensor:
    """relu(x + y)."""
    return relu(x + y)


@block
def add_mul(x: Tensor, y: Operand, z: Operand) -> Tensor:
    """(x + y)·z."""
    return (x + y) * z


@block
def mul_add(x: Tensor, y: Operand, z: Operand) -> Tensor:
    """x·y + z, rounded once."""
    return maps.fma(x, y, z) if x.dtype.is_float else x * y + z


@block
@widened
def sigmoid_mul(x: Tensor, y: Operand) -> Tensor:
    """sigmoid(x)·y."""
    return maps.sigmoid(x) * y


@block
@widened
def tanh_scale(x: Tensor, scale: Operand) -> Tensor:
    """tanh(x)·scale."""
    return maps.tanh(x) * scale


@block
def add_relu_mul(x: Tensor, bias: Operand, scale: Operand) -> Tensor:
    """relu(x + bias)·scale."""
    return relu(x + bias) * scale
