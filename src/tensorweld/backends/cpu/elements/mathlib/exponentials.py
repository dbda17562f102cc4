"""exp, and the functions that are built like it: from x = n log(2) + r, with a small r."""

import math

from tensorweld.backends.cpu.elements.mathlib.coefficients import (
    ERF_FAR,
    ERF_NEAR,
    ERF_ROOT,
    EXP,
    EXPM1,
)
from tensorweld.backends.cpu.elements.mathlib.floats import (
    FORMATS,
    LN2,
    bits,
    clamp,
    flip_sign,
    magnitude,
    polynomial,
    sign_bit,
)
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.ir.dtype import DType

_LN2 = float(LN2)


def _count_steps(x: Value, step: float, bias: int) -> tuple[Value, Value]:
    """The nearest whole number of steps, as a float, and with `bias` in an integer's low bits."""
    rounder = FORMATS[x.dtype].rounder + bias
    rounded = x.code.multiply_add(x, 1 / step, rounder)
    return rounded - rounder, bits(rounded)


def _reduce(x: Value, bias: int) -> tuple[Value, Value]:
    """r, and `n + bias`."""
    n, exponent = _count_steps(x, _LN2, bias)
    for part in FORMATS[x.dtype].ln2:
        x = x.code.multiply_add(n, -part, x)
    return x, exponent


def _exp_range(x: Value) -> Value:
    """At the low end both factors of `_scale` are zero. So a masked score, however negative,
    gives zero without passing through denormals, which are slow on some processors."""
    bias = FORMATS[x.dtype].bias
    return clamp(x, -2 * bias * _LN2, (bias + 2) * _LN2)


def _scale(x: Value, twice_biased: Value) -> Value:
    """x 2^n by two factors, which reach denormal results and the very largest."""
    format, half = FORMATS[x.dtype], twice_biased >> 1
    return x * format.power_of_two(half) * format.power_of_two(twice_biased - half)


def exp(x: Value) -> Value:
    r, exponent = _reduce(_exp_range(x), 2 * FORMATS[x.dtype].bias)
    return _scale(polynomial(r, (1, *EXP[x.dtype])), exponent)


def decay(x: Value, scale: Value) -> Value:
    """`exp(x) * scale` for x <= 0. The second of `_scale`'s factors is in the coefficients."""
    assert scale.constant
    format = FORMATS[x.dtype]
    headroom = format.fraction_bits + 2
    bias, factor = format.bias + headroom, scale.constant * 2.0**-headroom
    r, exponent = _reduce(x.code.maximum(-bias * _LN2, x), bias)
    return polynomial(r, [c * factor for c in (1, *EXP[x.dtype])]) * format.power_of_two(exponent)


def precise_exp(high: Value, low: Value) -> Value:
    """exp(high + low), so close before its last rounding that an exact result comes out exact."""
    code, format, x = high.code, FORMATS[high.dtype], _exp_range(high)
    n, exponent = _count_steps(x, _LN2, 2 * format.bias)
    coarse = code.multiply_add(n, -format.ln2[0], x)
    fine = code.multiply_add(n, -format.ln2[1], code.select(x.equals(high), low, 0))
    r = coarse + fine
    head = 1 + r
    lost = code.multiply_add(coarse - r + fine, head, 1 - head + r)
    tail = code.multiply_add(r * r, polynomial(r, EXPM1[x.dtype]), lost)
    return _scale(head + tail, exponent)


def expm1(x: Value) -> Value:
    code, format = x.code, FORMATS[x.dtype]
    r, exponent = _reduce(clamp(x, -40, (format.bias + 1.25) * _LN2), format.bias - 1)
    small = code.multiply_add(r * r, polynomial(r, EXPM1[x.dtype]), r)
    half_scale = format.power_of_two(exponent)  # The whole one may overflow too early.
    half = code.multiply_add(half_scale, small, half_scale - 0.5)
    return code.select(magnitude(x) < 2.0**-60, x, half + half)


def sigmoid(x: Value) -> Value:
    """With e = exp(-|x|), 1 or e over 1 + e. Both are scaled up, so that e is never denormal."""
    code, format = x.code, FORMATS[x.dtype]
    headroom = format.fraction_bits + 1
    bias = format.bias + headroom
    r, exponent = _reduce(code.maximum(-bias * _LN2, -magnitude(x)), bias)
    series, scale = polynomial(r, (1, *EXP[x.dtype])), format.power_of_two(exponent)
    one, e = 2.0**headroom, series * scale
    return code.select(bits(x) < 0, e, one) / code.multiply_add(series, scale, one)


def tanh(x: Value) -> Value:
    """h / (h + 1), with h = expm1(2 |x|) / 2."""
    code, format = x.code, FORMATS[x.dtype]
    a = code.minimum(20, magnitude(x))
    n, exponent = _count_steps(a, _LN2 / 2, format.bias)
    # One part of log(2) is enough: where n is large, the result hardly depends on r.
    r = code.multiply_add(n, -_LN2 / 2, a)
    doubled = [c * 2 ** (power + 1) for power, c in enumerate(EXPM1[x.dtype])]
    small, scale = (
        code.multiply_add(r * r, polynomial(r, doubled), r),
        format.power_of_two(exponent),
    )
    h = code.multiply_add(scale, small, code.multiply_add(scale, 0.5, -0.5))
    return flip_sign(h / (h + 1), sign_bit(x))


def erf(x: Value) -> Value:
    positive = _erf32 if x.dtype is DType.FLOAT32 else _erf64
    return flip_sign(positive(x.code.minimum(6, magnitude(x))), sign_bit(x))


def _erf32(a: Value) -> Value:
    """1 - (1 + c w)^-4, arranged so that nothing cancels. It needs no exp, and ends at 1."""
    code, c = a.code, 0.5 / math.sqrt(math.pi)
    w = code.multiply_add(a * a, polynomial(a, ERF_ROOT[a.dtype]), a)
    squared = code.multiply_add(w * (c / 2), w, w)  # ((1 + c w)^2 - 1) / 2c
    fourth = code.multiply_add(squared * c, squared, squared)  # ((1 + c w)^4 - 1) / 4c
    return fourth / (fourth + 0.25 / c)


def _erf64(a: Value) -> Value:
    near = a.code.multiply_add(a, polynomial(a * a, ERF_NEAR[a.dtype]), a)
    return a.code.select(a < 1, near, 1 - exp(polynomial(a - 1, ERF_FAR[a.dtype])))
