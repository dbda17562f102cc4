"""What each ufunc computes, on tensors of the dtypes that NumPy has picked."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ops import maps, matmul, special, views
from tensorweld.ops import math as derived
from tensorweld.ops.maps import cast, where
from tensorweld.ops.math import widened

Rule = Callable[..., Any]


def _same(x: Tensor) -> Tensor:
    return x


def _truth(x: Tensor) -> Tensor:
    return cast(x, DType.BOOL)


def _or_on_bools(logical: Rule, arithmetic: Rule) -> Rule:
    return lambda *xs: (logical if xs[0].dtype is DType.BOOL else arithmetic)(*xs)


def _rounding(rule: Rule) -> Rule:
    return lambda x: rule(x) if x.dtype.is_float else x


def _comparison(rule: Rule) -> Rule:
    def compare(x: Tensor, y: Tensor) -> Any:
        if x.dtype is y.dtype:
            return rule(x, y)
        # int64 with uint64: a negative number decides it, and otherwise both fit in uint64.
        signs = [where(z < 0, as_tensor(0, DType.INT8), 1) for z in (x, y)]
        unsigned = rule(cast(x, DType.UINT64), cast(y, DType.UINT64))
        return where(maps.equal(*signs), unsigned, rule(*signs))

    return compare


def _scaling(factor: float) -> Rule:
    return widened(lambda x: x * factor)


def _degrees(x: Tensor) -> Tensor:
    scalar = x.dtype.numpy.type
    return x * float(scalar(180) / scalar(math.pi))


def power(x: Tensor, y: Tensor) -> Tensor:
    """NumPy has exact loops for these exponents, which differ from `pow` at -0 and -inf."""
    if y.rank == 0 and y.scalar == 2:
        return x * x
    if y.rank == 0 and y.scalar == 0.5:
        return maps.sqrt(x)
    if y.rank == 0 and y.scalar == 1:
        return x
    return 1 / x if y.rank == 0 and y.scalar == -1 else maps.pow(x, y)


def _heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return where(maps.equal(x, 0), at_zero, where(derived.isnan(x), x, cast(x > 0, x.dtype)))


def _modf(x: Tensor) -> tuple[Tensor, Tensor]:
    whole = maps.trunc(x)
    return derived.with_zeros_signed(where(derived.isinf(x), 0, x - whole), x), whole


def _magnitude(x: Tensor) -> Tensor:
    return maps.bitcast(maps.abs(x), DType(f"uint{x.dtype.bits}"))


def _gcd(x: Tensor, y: Tensor) -> Tensor:
    a, b = _magnitude(x), _magnitude(y)
    # Euclid's algorithm is slowest on Fibonacci numbers, which gain 0.69 bits a step.
    for _ in range(math.ceil(x.dtype.bits / 0.69) + 1):
        a, b = where(maps.equal(b, 0), a, b), maps.fmod(a, b)
    return maps.bitcast(a, x.dtype)


def _lcm(x: Tensor, y: Tensor) -> Tensor:
    divisor = _magnitude(_gcd(x, y))
    return maps.bitcast(maps.quotient(_magnitude(x), divisor) * _magnitude(y), x.dtype)


def _bit_count(x: Tensor) -> Tensor:
    bits = cast(_magnitude(x), DType.UINT64)
    bits = bits - ((bits >> 1) & 0x5555555555555555)
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56


def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """Three factors span float64's range. The last is the largest, so only it can round."""
    left = derived.clip(cast(exponent, DType.INT64), -2200, 2200)
    result = cast(x, DType.FLOAT64)
    steps = []
    for _ in range(3):
        steps.append(derived.clip(left, -969, 1023))
        left = left - steps[-1]
    for step in reversed(steps):
        result = result * maps.bitcast((step + 1023) << 52, DType.FLOAT64)
    return result


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = cast(x, DType.FLOAT64)
    tiny = maps.abs(wide) < 2.0**-1022
    bits = maps.bitcast(where(tiny, wide * 2.0**54, wide), DType.INT64)
    exponent = ((bits >> 52) & 0x7FF) - where(tiny, as_tensor(1076, DType.INT64), 1022)
    exponent = where(derived.isfinite(x) & maps.not_equal(x, 0), exponent, 0)
    return _ldexp(x, -exponent), exponent


def _nextafter(x: Tensor, toward: Tensor) -> Tensor:
    integer = DType(f"int{x.dtype.bits}")
    step = where(maps.equal(toward > x, x > 0), as_tensor(1, integer), -1)
    moved = maps.bitcast(maps.bitcast(x, integer) + step, x.dtype)
    smallest = maps.copysign(maps.bitcast(as_tensor(1, integer), x.dtype), toward)
    if_equal = x if x.dtype is DType.FLOAT16 else toward  # NumPy's loops differ on -0 and 0.
    moved = where(maps.equal(x, toward), if_equal, where(maps.equal(x, 0), smallest, moved))
    moved = where(derived.isfinite(x), derived.with_slope_of(x, moved), moved)
    return where(derived.isnan(x) | derived.isnan(toward), math.nan, moved)


def _spacing(x: Tensor) -> Tensor:
    up = as_tensor(math.inf, x.dtype)
    gap = _nextafter(x, up if x.dtype is DType.FLOAT16 else where(x < 0, -up, up)) - x
    return where(derived.isinf(x), math.nan, gap)


def product(x: Tensor, y: Tensor) -> Tensor:
    """`np.matmul` of one dtype, bool included."""
    if x.dtype is DType.BOOL:
        return matmul.matmul(cast(x, DType.FLOAT32), cast(y, DType.FLOAT32)) > 0
    return matmul.matmul(x, y)


def _vecdot(x: Tensor, y: Tensor) -> Tensor:
    return views.squeeze(product(views.expand_dims(x, -2), views.expand_dims(y, -1)), (-2, -1))


RULES: dict[str, Rule] = {
    "add": _or_on_bools(maps.or_, maps.add),
    "subtract": maps.sub,
    "multiply": _or_on_bools(maps.and_, maps.mul),
    "divide": maps.div,
    "floor_divide": derived.floor_divide,
    "remainder": derived.mod,
    "divmod": lambda x, y: (derived.floor_divide(x, y), derived.mod(x, y)),
    "fmod": maps.fmod,
    "power": power,
    "float_power": power,
    "negative": maps.neg,
    "positive": _same,
    "conjugate": _same,
    "absolute": _or_on_bools(_same, maps.abs),
    "fabs": maps.abs,
    "square": lambda x: x * x,
    "sqrt": maps.sqrt,
    "exp": maps.exp,
    "expm1": maps.expm1,
    "log": maps.log,
    "log1p": maps.log1p,
    "logaddexp2": widened(
        lambda x, y: derived.logaddexp(x * math.log(2), y * math.log(2)) * math.log2(math.e)
    ),
    "sin": maps.sin,
    "cos": maps.cos,
    "tanh": maps.tanh,
    "arctan2": maps.atan2,
    "deg2rad": _scaling(math.pi / 180),
    "radians": _scaling(math.pi / 180),
    "rad2deg": widened(_degrees),
    "degrees": widened(_degrees),
    "maximum": maps.maximum,
    "minimum": maps.minimum,
    "copysign": maps.copysign,
    "heaviside": _heaviside,
    "floor": _rounding(maps.floor),
    "ceil": _rounding(maps.ceil),
    "trunc": _rounding(maps.trunc),
    "rint": maps.round,
    "modf": _modf,
    "frexp": _frexp,
    "ldexp": _ldexp,
    "nextafter": _nextafter,
    "spacing": _spacing,
    "gcd": _gcd,
    "lcm": _lcm,
    "bitwise_count": _bit_count,
    "equal": _comparison(maps.equal),
    "not_equal": _comparison(maps.not_equal),
    "less": _comparison(maps.less),
    "less_equal": _comparison(maps.less_equal),
    "greater": _comparison(lambda x, y: x > y),
    "greater_equal": _comparison(lambda x, y: x >= y),
    "logical_and": lambda x, y: _truth(x) & _truth(y),
    "logical_or": lambda x, y: _truth(x) | _truth(y),
    "logical_xor": lambda x, y: _truth(x) ^ _truth(y),
    "logical_not": lambda x: ~_truth(x),
    "bitwise_and": maps.and_,
    "bitwise_or": maps.or_,
    "bitwise_xor": maps.xor,
    "invert": maps.not_,
    "left_shift": maps.shift_left,
    "right_shift": maps.shift_right,
    "matmul": product,
    "vecdot": _vecdot,
    "matvec": lambda x, y: views.squeeze(product(x, views.expand_dims(y, -1)), -1),
    "vecmat": lambda x, y: views.squeeze(product(views.expand_dims(x, -2), y), -2),
}
RULES |= {f"arc{name}": getattr(derived, f"a{name}") for name in ("sin", "cos", "tan")}
RULES |= {f"arc{name}": getattr(derived, f"a{name}") for name in ("sinh", "cosh", "tanh")}
RULES |= {
    name: getattr(derived, name)
    for name in (
        *("tan", "sinh", "cosh", "exp2", "log2", "log10", "cbrt", "hypot", "logaddexp"),
        *("reciprocal", "sign", "signbit", "isnan", "isinf", "isfinite", "fmax", "fmin"),
    )
}


def _times_log(logarithm: Rule) -> Rule:
    def rule(x: Tensor, y: Tensor) -> Tensor:
        factor, vanishes = logarithm(y), maps.equal(x, 0) & ~derived.isnan(y)
        term = x * where(vanishes & ~derived.isfinite(factor), 0, factor)
        return where(vanishes, term + 0, term)  # Never -0.

    return rule


_SCIPY_RULES: dict[str, Rule] = {
    "erf": maps.erf,
    "erfc": derived.erfc,
    "ndtr": lambda x: derived.erfc(x * -math.sqrt(0.5)) * 0.5,
    "expit": maps.sigmoid,
    "log_expit": lambda x: -derived.logaddexp(0, -x),
    "logit": lambda x: where(x < 0.25, maps.log(x / (1 - x)), derived.atanh(x * 2 - 1) * 2),
    "xlogy": _times_log(maps.log),
    "xlog1py": _times_log(maps.log1p),
    "gammaln": lambda x: where(derived.isinf(x), x, special.log_gamma(x)),
    "psi": special.digamma,
    **{
        name: getattr(special, name)
        for name in ("erfcx", "log_ndtr", "erfinv", "erfcinv", "ndtri", "entr")
    },
}


def rule_for(ufunc: np.ufunc) -> Rule | None:
    name = ufunc.__name__
    if getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        return _SCIPY_RULES.get(name)
    return RULES.get(name) if getattr(np, name, None) is ufunc else None
