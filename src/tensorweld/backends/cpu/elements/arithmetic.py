"""The map primitives, as instructions. A 16-bit float is held as the float32 that equals it."""

import operator
from collections.abc import Callable

from tensorweld.backends.cpu.loop_ir.values import BOOL, Type, Value
from tensorweld.ir.dtype import DType

F16, BF16, F32, F64 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64


def apply(name: str, operands: list[Value], source: DType, result: DType) -> Value:
    """`source` is the dtype of the first operand."""
    if name == "cast":
        return cast(operands[0], source, result)
    if name == "bitcast":
        return from_storage(to_storage(operands[0], source).bits_as(storage(result)), result)
    if name in _EXACT:
        return _EXACT[name](*operands)
    lanes = max(x.lanes for x in operands)
    operands = [x.code.splat(x, lanes) for x in operands]
    if name in _ROUNDED and not (name == "pow" and source.is_float):
        return rounded(_ROUNDED[name](*operands), result)
    from tensorweld.backends.cpu.elements.mathlib import FUNCTIONS

    return rounded(FUNCTIONS[name](*operands), result)


def storage(dtype: DType) -> DType:
    """The type that memory is read and written as."""
    return dtype if dtype.widened is dtype else DType.UINT16


class _Widened(Value):
    """A bfloat16 that remembers its bits, so that storing it takes no rounding."""

    __slots__ = ("bits",)

    def __init__(self, bits: Value) -> None:
        wide = (bits.to(DType.UINT32) << 16).bits_as(F32)
        super().__init__(wide.code, wide.type, wide.text, wide.depth)
        self.bits = bits.bits_as(DType.UINT16)


def from_storage(x: Value, dtype: DType) -> Value:
    if dtype is BF16:
        return _Widened(x)
    if dtype is not F16:
        return x
    if _converts_halves(x):
        return x.bits_as(F16).to(F32)
    bits = x.to(DType.UINT32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.bits_as(F32) * 2.0**112).bits_as(DType.UINT32)
    unsigned = x.code.select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite)
    return (unsigned | (bits & 0x8000) << 16).bits_as(F32)


def to_storage(x: Value, dtype: DType) -> Value:
    """Rounds to nearest, ties to even."""
    if dtype.widened is dtype:
        return x
    if dtype is BF16 and isinstance(x, _Widened):
        return x.bits
    code, bits = x.code, x.bits_as(DType.UINT32)
    if dtype is BF16:
        nearest = bits + 0x7FFF + (bits >> 16 & 1)
        return (code.select(x.differs(x), bits | 0x400000, nearest) >> 16).to(DType.UINT16)
    if _converts_halves(x):
        return x.to(F16).bits_as(DType.UINT16)
    magnitude = bits & 0x7FFFFFFF
    # Adding a half lines a subnormal result up with the low bits.
    subnormal = (magnitude.bits_as(F32) + 0.5).bits_as(DType.UINT32) - 0x3F000000
    normal = code.minimum(magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13, 0x7C00)
    half = code.select(x.differs(x), 0x7E00, code.select(magnitude < 113 << 23, subnormal, normal))
    return (half | bits >> 16 & 0x8000).to(DType.UINT16)


def _converts_halves(x: Value) -> bool:
    return x.code.target.has("f16c") or not x.code.target.is_x86


def rounded(x: Value, dtype: DType) -> Value:
    return from_storage(to_storage(x, dtype), dtype)


def cast(x: Value, source: DType, result: DType) -> Value:
    if source is F64 and result is F16:
        return rounded(_narrow_to_odd(x), F16)
    if source.is_float and result.is_integer and result.bits <= 32:
        # Through a wider signed type, so that small negative values wrap as they do in NumPy.
        x = x.to(DType.INT64 if result is DType.UINT32 else DType.INT32)
    return rounded(x.to(result.widened), result)


def _narrow_to_odd(x: Value) -> Value:
    """A float32 that rounds to the same float16 as `x`: an inexact one gets an odd last bit."""
    near = x.to(F32)
    back, bits = near.to(F64), near.bits_as(DType.UINT32)
    truncated = bits - (_absolute(back) > _absolute(x)).to(DType.UINT32)
    return (truncated | back.differs(x).to(DType.UINT32)).bits_as(F32)


def _extreme(largest: bool) -> Callable[[Value, Value], Value]:
    def extreme(x: Value, y: Value) -> Value:
        code = x.code
        if x.dtype.is_float and y.constant is not None and y.constant == y.constant:
            return code.select(x <= y if largest else x >= y, y, x)
        plain = code.maximum(x, y) if largest else code.minimum(x, y)
        return code.select(x.differs(x), x, plain) if x.dtype.is_float else plain

    return extreme


def _absolute(x: Value) -> Value:
    return x.code.math("fabs", x) if x.dtype.is_float else x.code.select(x < 0, -x, x)


def _quotient(x: Value, y: Value) -> Value:
    code = x.code
    if y.constant not in (None, 0, -1):  # LLVM turns this into a multiplication.
        return x // y
    # Dividing by 0 traps, and so does dividing the lowest integer by -1.
    negates = y.equals(-1) if y.dtype.is_signed else code.constant(0, BOOL)
    divisor = code.select(y.equals(0) | negates, 1, y)
    if x.dtype.bits < 64:  # No processor has vectors for this, but a wide enough float is exact.
        wide = F64 if x.dtype.bits == 32 else F32
        result = cast(x.to(wide) / divisor.to(wide), wide, x.dtype)
    else:
        result = x // divisor
    return code.select(y.equals(0), 0, code.select(negates, -x, result))


def _remainder(x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        return x % y
    return x.code.select(y.equals(0), 0, x - _quotient(x, y) * y)


def _shift(left: bool) -> Callable[[Value, Value], Value]:
    def shift(x: Value, count: Value) -> Value:
        code, bits = x.code, x.dtype.bits
        fits = (count >= 0) & (count < bits)
        safe = code.select(fits, count, bits - 1)
        if not left and x.dtype.is_signed:
            return x >> safe
        return code.select(fits, x << safe if left else x >> safe, 0)

    return shift


def _integer_power(x: Value, y: Value) -> Value:
    code, negative = x.code, y < 0
    base, left = code.variable(x), code.variable(code.select(negative, y & 1, y))
    result = code.variable(1, Type(x.dtype, x.lanes))
    with code.forever() as leave_if:
        leave_if(~code.any(left.get().differs(0)))
        result.set(result.get() * code.select((left.get() & 1).differs(0), base.get(), 1))
        base.set(base.get() * base.get())
        left.set(left.get() >> 1)
    return code.select(negative & _absolute(x).differs(1), 0, result.get())


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].code.math(name, *operands)


# These give a value of the operands' own precision, which needs no rounding to 16 bits.
_EXACT: dict[str, Callable[..., Value]] = {
    "neg": operator.neg,
    "abs": _absolute,
    "copysign": _intrinsic("copysign"),
    "maximum": _extreme(largest=True),
    "minimum": _extreme(largest=False),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "trunc": _intrinsic("trunc"),
    "round": _intrinsic("roundeven"),
    "copy": lambda x: x,
    "stop_gradient": lambda x: x,
    "equal": lambda x, y: x.equals(y),
    "not_equal": lambda x, y: x.differs(y),
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": lambda condition, x, y: x.code.select(condition, x, y),
}
_ROUNDED: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": _intrinsic("fma"),
    "sqrt": _intrinsic("sqrt"),
    "quotient": _quotient,
    "fmod": _remainder,
    "pow": _integer_power,
    "shift_left": _shift(left=True),
    "shift_right": _shift(left=False),
}
