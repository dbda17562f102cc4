"""The primitives on complex numbers, as formulas over their real and imaginary parts.

Products, quotients and magnitudes follow NumPy's steps, and the functions give C's special values.
"""

import math
from typing import NamedTuple

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ops import maps
from tensorweld.ops.maps import copysign, equal, fma, where
from tensorweld.ops.math import hypot, isfinite, isinf, isnan

_LARGE_EXPONENT = 20
"""Past it, the smaller term of a hyperbolic function is lost in rounding."""
_MOST_MULTIPLIED = 100
"""NumPy multiplies out whole powers below this."""


class Parts(NamedTuple):
    re: Tensor
    im: Tensor


def choose(condition: Tensor, a: Parts, b: Parts) -> Parts:
    return Parts(where(condition, a.re, b.re), where(condition, a.im, b.im))


def _number(re: float, im: float, dtype: DType) -> Parts:
    return Parts(as_tensor(re, dtype), as_tensor(im, dtype))


def _is_zero(z: Parts) -> Tensor:
    return equal(z.re, 0) & equal(z.im, 0)


def mul(a: Parts, b: Parts) -> Parts:
    """NumPy's vector loops round each part twice, on any processor with FMA."""
    return Parts(fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re))


def _plain_mul(a: Parts, b: Parts) -> Parts:
    return Parts(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def div(a: Parts, b: Parts) -> Parts:
    """Smith's method, which squares nothing and so does not overflow early."""
    is_wide, by_zero = maps.abs(b.re) >= maps.abs(b.im), _is_zero(b)
    large, small = choose(is_wide, b, Parts(b.im, b.re))
    ratio = small / large
    scale = where(by_zero, math.inf, 1 / (large + small * ratio))
    wide = Parts(a.re + a.im * ratio, a.im - a.re * ratio)
    tall = Parts(a.re * ratio + a.im, a.im * ratio - a.re)
    re, im = choose(by_zero, a, choose(is_wide, wide, tall))
    return Parts(re * scale, im * scale)


def _sides(z: Parts) -> tuple[Tensor, Tensor, Tensor]:
    """The larger part's magnitude, the smaller's, and their ratio, which is 0 and not NaN."""
    x, y = maps.abs(z.re), maps.abs(z.im)
    swaps = (x < y) | equal(y, math.inf)
    large, small = where(swaps, y, x), where(swaps, x, y)
    return large, small, where(equal(small, 0) | equal(large, math.inf), 0, small / large)


def abs(z: Parts) -> Tensor:
    large, _, ratio = _sides(z)
    return maps.sqrt(fma(ratio, ratio, 1)) * large


def _times(size: Tensor, factor: Tensor) -> Tensor:
    """A zero stays one beside an infinity or NaN."""
    vanishes = equal(size, 0) | equal(factor, 0)
    return where(vanishes, copysign(0, size) * copysign(1, factor), size * factor)


def _grown(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors of exp(x), so that a small sine can come between them before it overflows."""
    is_large = x > math.floor(math.log(np.finfo(x.dtype.numpy).max))
    first = maps.exp(where(is_large, x * 0.5, x))
    return first, where(is_large, first, 1)


def exp(z: Parts) -> Parts:
    (size, rest), has_angle = _grown(z.re), isfinite(z.im) | ~isinf(z.re)
    re = where(has_angle, size * maps.cos(z.im) * rest, size)
    im = where(has_angle | (z.re > 0), size * maps.sin(z.im) * rest, 0)
    return Parts(re, where(equal(z.im, 0), z.im, im))


def expm1(z: Parts) -> Parts:
    half = maps.sin(z.im * 0.5)
    return Parts(
        maps.expm1(z.re) * maps.cos(z.im) - half * half * 2, maps.exp(z.re) * maps.sin(z.im)
    )


def _log(z: Parts, excess: Tensor | None = None) -> Parts:
    """Near the unit circle it takes the `excess` of the squared magnitude over 1."""
    large, small, ratio = _sides(z)
    is_near = (large > 0.6) & (large < 2)
    excess = fma(small, small, fma(large, large, -1)) if excess is None else excess
    rest = maps.log1p(where(is_near, excess, ratio * ratio)) * 0.5
    return Parts(where(is_near, 0, maps.log(large)) + rest, maps.atan2(z.im, z.re))


def log(z: Parts) -> Parts:
    return _log(z)


def log1p(z: Parts) -> Parts:
    return _log(Parts(z.re + 1, z.im), fma(z.im, z.im, z.re * (z.re + 2)))


def sqrt(z: Parts) -> Parts:
    limits, (large, _, _) = np.finfo(z.re.dtype.numpy), _sides(z)
    # Scaling by a square of a power of two is exact, and keeps the sum in range.
    is_huge, is_tiny = large > float(limits.max) / 4, large < float(limits.tiny) * 4
    one = as_tensor(1, large.dtype)
    scale = where(is_huge, 0.5, where(is_tiny, 2.0 ** int(limits.nmant), one))
    x, y = maps.abs(z.re) * (scale * scale), z.im * (scale * scale)
    root = where(isinf(z.im), math.inf, maps.sqrt((x + hypot(x, y)) * 0.5) / scale)
    other = where(equal(large, 0) & ~isnan(z.im), 0, maps.abs(z.im) / (root + root))
    other = where(isinf(z.im), math.inf, other)
    re, im = choose(z.re < 0, Parts(other, root), Parts(root, other))
    return Parts(re, copysign(im, z.im))


def _hyperbolic(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """sinh(x) and cosh(x), each short of a last factor that keeps them from overflowing."""
    size = maps.abs(x)
    is_large = size > _LARGE_EXPONENT
    grown = maps.expm1(where(is_large, size * 0.5, size))
    power = grown + 1
    sinh = where(is_large, power, grown + grown / power) * 0.5
    cosh = where(is_large, power, power + 1 / power) * 0.5
    return copysign(sinh, x), cosh, where(is_large, power, 1)


def _waves(swing: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """cosh(swing) times the first, and sinh(swing) times the second."""
    sinh, cosh, rest = _hyperbolic(swing)
    return _times(_times(cosh, first), rest), _times(_times(sinh, second), rest)


def sin(z: Parts) -> Parts:
    re, im = _waves(z.im, maps.sin(z.re), maps.cos(z.re))
    return Parts(re, where(isinf(z.im) & ~isfinite(z.re), math.inf, im))


def cos(z: Parts) -> Parts:
    re, im = _waves(z.im, maps.cos(z.re), -maps.sin(z.re))
    return Parts(where(isinf(z.im) & ~isfinite(z.re), math.inf, re), im)


def tanh(z: Parts) -> Parts:
    sinh, cosh, rest = _hyperbolic(z.re)
    sine, cosine, is_large = maps.sin(z.im), maps.cos(z.im), maps.abs(z.re) > _LARGE_EXPONENT
    divisor = sinh * sinh + cosine * cosine
    re = where(is_large, copysign(1, z.re) + (sine - sine), sinh * cosh / divisor)
    decay = 1 / (rest * rest)
    im = where(is_large, sine * cosine * 4 * decay * decay, sine * cosine / divisor)
    finite = Parts(where(equal(z.re, 0), z.re, re), where(equal(z.im, 0), z.im, im))
    at_infinity = Parts(copysign(1, z.re), _times(as_tensor(0, im.dtype), sine * cosine))
    return choose(isinf(z.re), at_infinity, finite)


def _whole_power(z: Parts, exponent: Tensor) -> Parts:
    one, count = _number(1, 0, exponent.dtype), maps.cast(maps.abs(exponent), DType.INT32)
    result, square = one, z
    for bit in range(_MOST_MULTIPLIED.bit_length()):
        result = choose(maps.not_equal(count & (1 << bit), 0), _plain_mul(result, square), result)
        square = _plain_mul(square, square)
    result = choose(exponent < 0, div(one, result), result)
    # These three never meet the 1, whose imaginary zero would turn an infinity into NaN.
    square = _plain_mul(z, z)
    for small, exact in enumerate([z, square, _plain_mul(z, square)], 1):
        result = choose(equal(exponent, small), exact, result)
    return result


def pow(z: Parts, exponent: Parts) -> Parts:
    """With a constant exponent, folding leaves only the arm that it takes."""
    n, dtype = exponent.re, z.re.dtype
    is_whole = equal(exponent.im, 0) & equal(maps.round(n), n) & (maps.abs(n) < _MOST_MULTIPLIED)
    general = exp(_plain_mul(exponent, log(z)))
    result = choose(is_whole, _whole_power(z, where(is_whole, n, 0)), general)
    of_zero = where(n > 0, as_tensor(0, dtype), math.nan)
    result = choose(_is_zero(z), Parts(of_zero, of_zero), result)
    return choose(_is_zero(exponent), _number(1, 0, dtype), result)
