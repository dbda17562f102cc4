"""sin, cos and atan2."""

import math

from tensorweld.backends.cpu.elements.mathlib.coefficients import ATAN, SINE
from tensorweld.backends.cpu.elements.mathlib.floats import (
    FORMATS,
    PI,
    bits,
    clamp,
    flip_sign,
    fused,
    magnitude,
    polynomial,
    sign_bit,
)
from tensorweld.backends.cpu.loop_ir.values import Type, Value
from tensorweld.ir.dtype import DType

_LARGEST_ANGLE = {DType.FLOAT32: 2.0**20, DType.FLOAT64: 2.0**45}
"""Up to here, three floats hold enough of pi."""


def _odd_series(x: Value, coefficients: tuple[float, ...]) -> Value:
    square = x * x
    return x.code.multiply_add(x * square, polynomial(square, coefficients), x)


def _sine(a: Value, half_turns: Value, rounded: Value) -> Value:
    """sin(a - pi half_turns), negated if the integer in the low bits of `rounded` is odd."""
    for part in FORMATS[a.dtype].parts(PI, 3):
        a = fused(half_turns, -part, a)
    # The series can overshoot by a rounding, and callers go on to take arccos or sqrt(1 - s s).
    sine = _odd_series(a, SINE[a.dtype])
    return flip_sign(clamp(sine, -1, 1), bits(rounded) << a.dtype.bits - 1)


def sin(x: Value) -> Value:
    """A lone small angle gets the same bits sooner, which counts in a recurrence."""
    if x.lanes > 1:
        return _any_sine(x)
    code, result = x.code, x.code.variable(x)
    with code.either((magnitude(x) < 1.5) & x.differs(0)) as otherwise:
        result.set(_odd_series(x, SINE[x.dtype]))
        otherwise()
        result.set(_any_sine(x))
    return result.get()


def _any_sine(x: Value) -> Value:
    a, rounder = magnitude(x), FORMATS[x.dtype].rounder
    rounded = fused(a, 1 / math.pi, rounder)
    return _unless_huge("sin", x, flip_sign(_sine(a, rounded - rounder, rounded), sign_bit(x)))


def cos(x: Value) -> Value:
    a, rounder = magnitude(x), FORMATS[x.dtype].rounder
    rounded = fused(a, 1 / math.pi, 0.5) + rounder
    return _unless_huge("cos", x, _sine(a, rounded - rounder - 0.5, rounded))


def _unless_huge(name: str, x: Value, usual: Value) -> Value:
    """Huge angles need a thousand bits of pi. They are rare, so the C library takes them."""
    code, huge = x.code, magnitude(x) > _LARGEST_ANGLE[x.dtype]
    result = code.variable(usual)
    with code.when(code.any(huge)):
        wide, double = x.to(DType.FLOAT64), Type(DType.FLOAT64)
        cells = code.allocate(wide.type)
        code.store(cells, wide)
        with code.loop(0, x.lanes) as lane:
            cell = code.offset(cells, lane, DType.FLOAT64)
            code.store(cell, code.call_for(double, name, code.load(cell, double)))
        result.set(code.select(huge, code.load(cells, wide.type).to(x.dtype), usual))
    return result.get()


def atan2(y: Value, x: Value) -> Value:
    code, lanes = x.code, max(x.lanes, y.lanes)
    x, y = code.splat(x, lanes), code.splat(y, lanes)
    rise, run = magnitude(y), magnitude(x)
    steep = rise > run
    slope = code.select(steep, run, rise) / code.select(steep, rise, run)
    # Two zeros, or two infinities, have no quotient.
    slope = code.select(rise.equals(run), code.select(rise > 0, 1, rise), slope)
    angle = _odd_series(slope, ATAN[x.dtype])
    half_pi, its_rest = FORMATS[x.dtype].parts(PI / 2, 2)
    angle = code.select(steep, its_rest - angle + half_pi, angle)
    angle = code.select(bits(x) < 0, 2 * its_rest - angle + 2 * half_pi, angle)
    return flip_sign(angle, sign_bit(y))
