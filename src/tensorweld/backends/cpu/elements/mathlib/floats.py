"""What the functions share: the two float formats, their bits, and polynomials."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.values import Number, Value
from tensorweld.ir.dtype import DType

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944")


class Format(NamedTuple):
    dtype: DType
    signed: DType
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a float to an integer, which is then found in the sum's low bits."""
        return float(3 << self.fraction_bits - 1)

    @property
    def ln2(self) -> tuple[float, float]:
        """In two parts. The first is so short that its product with any exponent is exact."""
        unit = 1 << self.fraction_bits - self.bias.bit_length() - 1
        high = Fraction(round(LN2 * unit), unit)
        return float(high), float(LN2 - high)

    def parts(self, number: Fraction, count: int) -> list[float]:
        """Floats of this format, largest first, whose sum is nearly `number`."""
        parts: list[float] = []
        for _ in range(count):
            parts.append(float(self.dtype.numpy.type(float(number - sum(map(Fraction, parts))))))
        return parts

    def power_of_two(self, biased_exponent: Value) -> Value:
        """Only the low bits of the exponent count."""
        return (biased_exponent << self.fraction_bits).bits_as(self.dtype)


FORMATS = {
    DType.FLOAT32: Format(DType.FLOAT32, DType.INT32, 23, 127),
    DType.FLOAT64: Format(DType.FLOAT64, DType.INT64, 52, 1023),
}


def bits(x: Value) -> Value:
    return x.bits_as(FORMATS[x.dtype].signed)


def magnitude(x: Value) -> Value:
    return x.code.math("fabs", x)


def flip_sign(x: Value, flips: Value) -> Value:
    """`flips` are integers that hold a sign bit or nothing."""
    return (bits(x) ^ flips).bits_as(x.dtype)


def sign_bit(x: Value) -> Value:
    return bits(x) ^ bits(magnitude(x))


def clamp(x: Value, lowest: float, highest: float) -> Value:
    """NaN stays NaN."""
    return x.code.minimum(highest, x.code.maximum(lowest, x))


def fused(a: Value, b: Number, c: Number) -> Value:
    """`a * b + c` with one rounding, even where that takes a library call."""
    return a.code.math("fma", a, b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.multiply_add(total, x, coefficient)
    return total
