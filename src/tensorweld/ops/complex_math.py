"""Functions of complex tensors that are composed from primitives, with NumPy's special values."""

import math
from collections.abc import Callable

from tensorweld.ir.node import Tensor
from tensorweld.ops import maps, views
from tensorweld.ops import math as real_math
from tensorweld.ops.maps import cast, complex, equal, imag, real, where


def from_pairs(pairs: Tensor) -> Tensor:
    """Complex numbers from reals, whose last axis holds the two parts."""
    return complex(*(views.squeeze(part, -1) for part in views.split(pairs, [1, 1], -1)))


def to_pairs(z: Tensor) -> Tensor:
    return views.stack([real(z), imag(z)], -1)


def conj(z: Tensor) -> Tensor:
    """Of any dtype."""
    return complex(real(z), -imag(z)) if z.dtype.is_complex else z


def angle(z: Tensor) -> Tensor:
    return maps.atan2(imag(z), real(z))


def squared_magnitude(z: Tensor) -> Tensor:
    return real(z) * real(z) + imag(z) * imag(z)


def on_parts(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda z: complex(function(real(z)), function(imag(z)))


def _turned(z: Tensor) -> Tensor:
    """Times i, which a product would spoil at infinities and zeros."""
    return complex(-imag(z), real(z))


def _turned_back(z: Tensor) -> Tensor:
    return complex(imag(z), -real(z))


def sinh(z: Tensor) -> Tensor:
    return _turned_back(maps.sin(_turned(z)))


def cosh(z: Tensor) -> Tensor:
    return maps.cos(_turned(z))


def tan(z: Tensor) -> Tensor:
    return _turned_back(maps.tanh(_turned(z)))


def exp2(z: Tensor) -> Tensor:
    return maps.exp(on_parts(lambda x: x * math.log(2))(z))


def log2(z: Tensor) -> Tensor:
    return on_parts(lambda x: x * math.log2(math.e))(maps.log(z))


def log10(z: Tensor) -> Tensor:
    return on_parts(lambda x: x * math.log10(math.e))(maps.log(z))


def reciprocal(z: Tensor) -> Tensor:
    """Unlike `1 / z`, it is NaN in both parts at zero."""
    is_wide = maps.abs(imag(z)) <= maps.abs(real(z))
    large, small = where(is_wide, real(z), imag(z)), where(is_wide, imag(z), real(z))
    ratio = small / large
    divisor = large + small * ratio
    return complex(where(is_wide, 1, ratio) / divisor, -where(is_wide, ratio, 1) / divisor)


def isnan(z: Tensor) -> Tensor:
    return real_math.isnan(real(z)) | real_math.isnan(imag(z))


def isinf(z: Tensor) -> Tensor:
    return real_math.isinf(real(z)) | real_math.isinf(imag(z))


def isfinite(z: Tensor) -> Tensor:
    return real_math.isfinite(real(z)) & real_math.isfinite(imag(z))


def direction(z: Tensor) -> Tensor:
    """`z / abs(z)`, and 0 at 0."""
    size = maps.abs(z)
    return where(equal(size, 0), 0, on_parts(lambda x: x / size)(z))


def sign(z: Tensor) -> Tensor:
    """An infinity along one axis has that axis's direction."""
    across, up = real_math.isinf(real(z)), real_math.isinf(imag(z))
    re = where(across, where(up, math.nan, maps.copysign(1, real(z))), 0)
    im = where(across & up, math.nan, where(across, 0, maps.copysign(1, imag(z))))
    return where(real_math.isinf(maps.abs(z)), complex(re, im), direction(z))


def _ordered(compare: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def in_order(a: Tensor, b: Tensor) -> Tensor:
        """By the real parts, and then by the imaginary ones."""
        are_numbers = ~real_math.isnan(imag(a)) & ~real_math.isnan(imag(b))
        tied = equal(real(a), real(b)) & compare(imag(a), imag(b))
        return ((real(a) < real(b)) & are_numbers) | tied

    return in_order


less, less_equal = _ordered(maps.less), _ordered(maps.less_equal)


def maximum(a: Tensor, b: Tensor) -> Tensor:
    return where(isnan(a) | less_equal(b, a), a, b)


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return where(isnan(a) | less_equal(a, b), a, b)


def fmax(a: Tensor, b: Tensor) -> Tensor:
    return where(isnan(b) | less_equal(b, a), a, b)


def fmin(a: Tensor, b: Tensor) -> Tensor:
    return where(isnan(b) | less_equal(a, b), a, b)


def is_number(x: Tensor, number: float) -> bool:
    """Whether `x` is that constant, and has no axes."""
    return x.value is not None and not x.rank and bool(x.value == number)


def power(z: Tensor, exponent: Tensor) -> Tensor:
    """With the exponents for which NumPy's `**` calls another function."""
    if is_number(exponent, 2):
        return z * z
    if is_number(exponent, 0.5):
        return maps.sqrt(z)
    return reciprocal(z) if is_number(exponent, -1) else z ** cast(exponent, z.dtype)
