"""Mathematical functions composed from primitives, with NumPy's special values.

Each is good to a few units in the last place. An arm of a `where` that is taken at a single point
must have the function's derivatives there, and not just its value.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor, as_tensor
from tensorweld.ir.size import product
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.maps import cast, copysign, equal, not_equal, stop_gradient, where
from tensorweld.ops.reductions import Axes
from tensorweld.ops.shapes import normalize_axes

P = ParamSpec("P")

# Past these, the smaller term of a hyperbolic function or its inverse is lost in rounding.
_LARGE_EXPONENT = 20
_LARGE_ARGUMENT = 2.0**28


def widened(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Compute on 16-bit floats in float32, and round once, to the first tensor's dtype."""

    def widen(value: Any) -> Any:
        return maps.widen(value) if isinstance(value, Tensor) else value

    @wraps(function)
    def in_float32(*args: Any, **kwargs: Any) -> Tensor:
        result = function(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()})
        first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        return cast(result, first.dtype)

    return in_float32


def _odd(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Extend a function from x >= 0. Unlike `abs`, a product keeps the derivative at zero."""

    @wraps(function)
    def extended(x: Tensor) -> Tensor:
        unit = copysign(1, x)
        return function(x * unit) * unit

    return extended


def _tensors(x: Operand, y: Operand) -> tuple[Tensor, Tensor]:
    dtype = next(operand.dtype for operand in (x, y) if isinstance(operand, Tensor))
    return as_tensor(x, dtype), as_tensor(y, dtype)


def with_slope_of(x: Tensor, value: Tensor) -> Tensor:
    """`value`, bit for bit, with the derivatives of `x`, which must be finite."""
    return stop_gradient(value) - (stop_gradient(x) - x)


def with_zeros_signed(x: Tensor, like: Tensor) -> Tensor:
    """Unlike `copysign`, it does not turn the derivative round."""
    return where(equal(x, 0), with_slope_of(x, copysign(0, like)), x)


def norm_root(total: Tensor, order: float = 2) -> Tensor:
    """The last step of a norm. Like `abs`, a norm has the derivative 0 at 0."""
    if order > 1:
        total = where(equal(total, 0), stop_gradient(total), total)
    return maps.sqrt(total) if order == 2 else total if order == 1 else total ** (1 / order)


def isnan(x: Tensor) -> Tensor:
    return not_equal(x, x) if x.dtype.is_float else views.full(x.shape, False, DType.BOOL)


def isinf(x: Tensor) -> Tensor:
    return equal(maps.abs(x), math.inf) if x.dtype.is_float else isnan(x)


def isfinite(x: Tensor) -> Tensor:
    return maps.abs(x) < math.inf if x.dtype.is_float else views.full(x.shape, True, DType.BOOL)


def signbit(x: Tensor) -> Tensor:
    return (maps.bitcast(x, DType(f"int{x.dtype.bits}")) if x.dtype.is_float else x) < 0


def sign(x: Tensor) -> Tensor:
    if x.dtype is DType.BOOL:
        return x
    unit = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
    return where(isnan(x), x, unit) if x.dtype.is_float else unit


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`high` wins where the bounds cross, and NaN propagates."""
    x = x if low is None else maps.maximum(x, low)
    return x if high is None else maps.minimum(x, high)


def fmax(x: Operand, y: Operand) -> Tensor:
    """The maximum, which is NaN only if both are."""
    x, y = _tensors(x, y)
    return where((x >= y) | isnan(y), x, y)


def fmin(x: Operand, y: Operand) -> Tensor:
    x, y = _tensors(x, y)
    return where((x <= y) | isnan(y), x, y)


def reciprocal(x: Tensor) -> Tensor:
    return 1 / x if x.dtype.is_float else maps.quotient(1, x)


@widened
def rsqrt(x: Tensor) -> Tensor:
    return 1 / maps.sqrt(x)


def _rounded_up(remainder: Tensor, divisor: Tensor) -> Tensor:
    """Where division towards zero, which left `remainder`, gave one more than the floor."""
    return not_equal(remainder, 0) & not_equal(remainder < 0, divisor < 0)


def _power_of_two(y: Tensor) -> int | None:
    number = int(y.scalar or 0) if y.dtype.is_integer and not y.rank else 0
    return number.bit_length() - 1 if number > 0 and number.bit_count() == 1 else None


@widened
def floor_divide(x: Operand, y: Operand) -> Tensor:
    """`x // y`. For integers, a zero divisor gives 0."""
    x, y = _tensors(x, y)
    if not x.dtype.is_float:
        if (power := _power_of_two(y)) is not None:
            return maps.shift_right(x, as_tensor(power, x.dtype))
        quotient = maps.quotient(x, y)
        if not x.dtype.is_signed:
            return quotient
        return quotient - cast(_rounded_up(x - quotient * y, y) & not_equal(y, 0), x.dtype)
    remainder, ratio = maps.fmod(x, y), x / y
    almost = (x - remainder) / y - cast(_rounded_up(remainder, y), x.dtype)
    whole = maps.floor(almost)
    whole = where(almost - whole > 0.5, whole + 1, whole)
    return stop_gradient(where(equal(y, 0), ratio, copysign(whole, ratio)))


@widened
def mod(x: Operand, y: Operand) -> Tensor:
    """`x % y`, which has the sign of `y`. For integers, a zero divisor gives 0."""
    x, y = _tensors(x, y)
    if (power := _power_of_two(y)) is not None:
        return x & as_tensor((1 << power) - 1, x.dtype)
    remainder = maps.fmod(x, y)
    if not (x.dtype.is_float or x.dtype.is_signed):
        return remainder
    remainder = where(_rounded_up(remainder, y), remainder + y, remainder)
    return with_zeros_signed(remainder, y) if x.dtype.is_float else remainder


@widened
def tan(x: Tensor) -> Tensor:
    return maps.sin(x) / maps.cos(x)


@widened
def asin(x: Tensor) -> Tensor:
    return maps.atan2(x, maps.sqrt(maps.fma(-x, x, 1)))


@widened
def acos(x: Tensor) -> Tensor:
    return maps.atan2(maps.sqrt(maps.fma(-x, x, 1)), x)


def atan(x: Tensor) -> Tensor:
    return maps.atan2(x, 1)


@widened
@_odd
def sinh(x: Tensor) -> Tensor:
    large = x > _LARGE_EXPONENT
    grown = maps.expm1(where(large, x * 0.5, x))  # Halved, since exp overflows before sinh does.
    power = grown + 1
    return where(large, power * 0.5 * power, (grown + grown / power) * 0.5)


@widened
def cosh(x: Tensor) -> Tensor:
    x = x * copysign(1, x)
    large = x > _LARGE_EXPONENT
    power = maps.exp(where(large, x * 0.5, x))
    return where(large, power * 0.5 * power, power * 0.5 + 0.5 / power)


def _log_of_double_or(large: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    """log(2x) where `large`, and log1p(otherwise) elsewhere, with one logarithm."""
    logarithm = maps.log1p(where(large, x - 1, otherwise))
    return where(large, logarithm + math.log(2), logarithm)


@widened
@_odd
def asinh(x: Tensor) -> Tensor:
    large = x > _LARGE_ARGUMENT
    square = x * x
    return _log_of_double_or(large, x, x + square / (1 + maps.sqrt(1 + square)))


@widened
def acosh(x: Tensor) -> Tensor:
    excess = x - 1
    return _log_of_double_or(x > _LARGE_ARGUMENT, x, excess + maps.sqrt(excess) * maps.sqrt(x + 1))


@widened
@_odd
def atanh(x: Tensor) -> Tensor:
    return maps.log1p((x + x) / (1 - x)) * 0.5


def exp2(x: Tensor) -> Tensor:
    return maps.pow(2, x)


@widened
def log2(x: Tensor) -> Tensor:
    """Exact at powers of two, since the exponent is read from the bits."""
    limits, integer = np.finfo(x.dtype.numpy), DType(f"int{x.dtype.bits}")
    digits = int(limits.nmant)
    subnormal = x < float(limits.smallest_normal)
    bits = maps.bitcast(where(subnormal, x * 2.0**digits, x), integer)
    # The fraction runs from sqrt(1/2) to sqrt(2), so that nothing cancels near 1.
    exponent = (bits - int(np.array(0.5**0.5, x.dtype.numpy).view(integer.numpy))) >> digits
    fraction = maps.bitcast(bits - (exponent << digits), x.dtype)
    fraction = fraction * (x / stop_gradient(x))  # Times one, to restore the derivative.
    whole = cast(cast(where(subnormal, exponent - digits, exponent), DType.INT32), x.dtype)
    return whole + maps.log(where((x > 0) & (x < math.inf), fraction, x)) * math.log2(math.e)


@widened
def log10(x: Tensor) -> Tensor:
    """Exact at powers of ten: a result within rounding error of a whole number becomes it."""
    rough = maps.log(x) * math.log10(math.e)
    gap = maps.round(rough) - rough
    close = maps.abs(gap) <= maps.abs(rough) * float(np.finfo(x.dtype.numpy).eps)
    return rough + stop_gradient(where(close, gap, 0))


@widened
@_odd
def cbrt(x: Tensor) -> Tensor:
    rough = maps.exp(maps.log(x) * (1 / 3))
    newton = rough - (rough - x / (rough * rough)) * (1 / 3)
    return where((x > 0) & (x < math.inf), newton, maps.sqrt(x))  # It has the same slopes there.


@widened
def hypot(x: Operand, y: Operand) -> Tensor:
    x, y = _tensors(x, y)
    # Scaling by a power of two is exact, and keeps the squares in range.
    limit, factor = (2.0**40, 2.0**90) if x.dtype is DType.FLOAT32 else (2.0**400, 2.0**600)
    larger = maps.maximum(maps.abs(x), maps.abs(y))
    one = as_tensor(1, x.dtype)
    scale = where(larger > limit, 1 / factor, where(larger < 1 / limit, factor, one))
    a, b = x * scale, y * scale
    return where(isinf(x) | isinf(y), math.inf, norm_root(a * a + b * b) / scale)


@widened
def logaddexp(x: Operand, y: Operand) -> Tensor:
    x, y = _tensors(x, y)
    first = x > y
    high, low = where(first, x, y), where(first, y, x)
    return high + maps.log1p(maps.exp(where(equal(x, y) & isinf(x), 0, low - high)))


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule, from the highest power."""
    total = as_tensor(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = maps.fma(total, x, coefficient)
    return total


_SINC_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(10))]


@widened
def sinc(angle: Tensor) -> Tensor:
    """sin(angle) / angle. Near 0 the quotient's derivatives cancel, so a series stands in."""
    series = polynomial(angle * angle, _SINC_SERIES)
    return where(maps.abs(angle) < 1, series, maps.sin(angle) / angle)


# Chebyshev fits of (1 + 2x) exp(x²) erfc(x) in t = (x - 4) / (x + 4), from x = 1/2 to the given
# end, by which erfc has underflowed.
# fmt: off
ERFC_TAILS = {
    DType.FLOAT32: (11, (
        0.005330936108, -0.01649287715, 0.03699458704, -0.06629707068, 0.0937609379,
        -0.1010393875, 0.06809551292, 0.01537956742, -0.1396210972, 1.23299512,
    )),
    DType.FLOAT64: (28, (
        -1.0476718674668371e-08, -1.2224048303152388e-08, 1.0568025135820959e-07,
        6.702452833728971e-08, -8.22559563206072e-07, 2.9955790685567077e-07,
        5.7086428044048145e-06, -1.12247322473501e-05, -2.4398983809134553e-05,
        0.00015062249512264785, -0.00019925671345040716, -0.0007577734486762808,
        0.0050319699756138135, -0.01619773403826592, 0.03716751553818893, -0.06633036581360713,
        0.09373283499828751, -0.10103906603625375, 0.0680970542546948, 0.015379652102619027,
        -0.13962111684056253, 1.2329951186255526,
    )),
}
# fmt: on


def scaled_erfc_tail(x: Tensor) -> Tensor:
    return polynomial((x - 4) / (x + 4), ERFC_TAILS[x.dtype][1]) / (x + x + 1)


@widened
def erfc(x: Tensor) -> Tensor:
    """1 - erf(x), keeping its relative accuracy where it is tiny."""
    end, _ = ERFC_TAILS[x.dtype]
    near = x < 0.5
    far = where(near | (x > end), end, x)
    square = far * far
    scaled = scaled_erfc_tail(far)
    scaled = scaled - scaled * maps.fma(far, far, -square)  # What rounding the square lost.
    return where(near, 1 - maps.erf(x), scaled * maps.exp(-square))


@widened
def variance(
    x: Tensor, axes: Axes = None, keepdims: bool = False, correction: int | float = 0
) -> Tensor:
    """In two passes. The divisor is the count less `correction`, but not below zero."""
    normal = normalize_axes(axes, x.rank)
    centred = x - reductions.mean(x, normal, keepdims=True)
    count = as_tensor(product(x.shape[axis] for axis in normal), x.dtype)
    divisor = maps.maximum(count - correction, 0) if correction else count
    return reductions.sum(centred * centred, normal, keepdims) / divisor


@widened
def logsumexp(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    normal = normalize_axes(axes, x.rank)
    peak = stop_gradient(reductions.max(x, normal, keepdims=True))
    peak = where(isfinite(peak), peak, 0)
    total = reductions.sum(maps.exp(x - peak), normal, keepdims)
    return maps.log(total) + views.reshape(peak, total.shape)
