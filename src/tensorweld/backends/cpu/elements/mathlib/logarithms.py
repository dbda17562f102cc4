"""Logarithms and powers, from x = 2^k m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1))."""

import math
from fractions import Fraction

from tensorweld.backends.cpu.elements.mathlib.coefficients import LOG, PRECISE_LOG
from tensorweld.backends.cpu.elements.mathlib.exponentials import precise_exp
from tensorweld.backends.cpu.elements.mathlib.floats import (
    FORMATS,
    bits,
    flip_sign,
    fused,
    magnitude,
    polynomial,
    sign_bit,
)
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.ir.dtype import DType


def _split(x: Value) -> tuple[Value, Value]:
    """k and m, with m from sqrt(1/2) up to sqrt(2), for a positive and finite x."""
    code, format = x.code, FORMATS[x.dtype]
    width = format.fraction_bits
    denormal = x < 2.0 ** (1 - format.bias)
    normal = bits(code.select(denormal, x * 2.0**width, x))
    root_half = format.dtype.numpy.type(math.sqrt(0.5)).view(format.signed.numpy)
    k = normal - int(root_half) >> width
    m = (normal - (k << width)).bits_as(x.dtype)
    exponent = k.to(DType.INT32).to(x.dtype)
    return code.select(denormal, exponent - width, exponent), m


def _unless_special(x: Value, logarithm: Value) -> Value:
    code = x.code
    special = code.select(x < 0, math.nan, code.select(x.equals(0), -math.inf, x))
    return code.select((x > 0) & (x < math.inf), logarithm, special)


def _log(x: Value, extra: Value | None) -> Value:
    code, (k, m) = x.code, _split(x)
    high, low = FORMATS[x.dtype].ln2
    f = m - 1
    s = f / (f + 2)
    z = s * s
    # 2 s is f - s f, which keeps the rounding of s out of the leading term.
    rest = code.multiply_add(z, polynomial(z, LOG[x.dtype]), -f)
    small = k * low if extra is None else code.multiply_add(k, low, extra)
    return _unless_special(x, code.multiply_add(k, high, f + code.multiply_add(s, rest, small)))


def log(x: Value) -> Value:
    return _log(x, None)


def log1p(x: Value) -> Value:
    whole = x + 1
    return x.code.select(whole.equals(1), x, _log(whole, (x - (whole - 1)) / whole))


def _sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """A sum, and what its rounding lost."""
    total = larger + smaller
    return total, larger - total + smaller


def _product(a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
    high = a[0] * b[0]
    return high, fused(a[0], b[1], fused(a[1], b[0], fused(a[0], b[0], -high)))


def _precise_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two floats. A power multiplies its error by up to 745."""
    code, format, (k, m) = x.code, FORMATS[x.dtype], _split(x)
    above = m + 1
    quotient = (m - 1) / above
    remainder = fused(-quotient, m - (above - 1), fused(-quotient, above, m - 1))
    s = quotient, remainder / above
    z = _product(s, s)
    two_thirds, its_rest = format.parts(Fraction(2, 3), 2)
    series = z[0] * polynomial(z[0], PRECISE_LOG[x.dtype])
    factor, lost = _sum(code.constant(two_thirds, x.type), series)
    cubic = _product(_product(z, s), (factor, lost + its_rest))
    of_m, lost_first = _sum(s[0] * 2, cubic[0])
    total, lost_second = _sum(k * format.ln2[0], of_m)
    return _sum(total, fused(k, format.ln2[1], fused(s[1], 2, cubic[1]) + lost_first + lost_second))


def pow(x: Value, y: Value) -> Value:
    """With C's special cases."""
    code, lanes = x.code, max(x.lanes, y.lanes)
    x, y = code.splat(x, lanes), code.splat(y, lanes)
    base = magnitude(x)
    high, low = _precise_log(base)
    high = _unless_special(base, high)
    exponent = y * high
    power = precise_exp(exponent, fused(y, low, fused(y, high, -exponent)))
    power = code.select(base.equals(1) & y.equals(y), 1, power)

    whole, half = code.math("floor", y).equals(y), y * 0.5
    odd = whole & code.math("floor", half).differs(half)
    power = code.select(odd, flip_sign(power, sign_bit(x)), power)
    power = code.select((x < 0) & (x > -math.inf) & ~whole, math.nan, power)
    return code.select(y.equals(0) | x.equals(1), 1, power)
