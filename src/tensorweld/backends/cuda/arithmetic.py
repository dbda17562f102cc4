"""The map primitives, as Triton. A 16-bit float is computed in float32 and rounded."""

import math

from tensorweld.backends.cuda.code import Code, TileShape, Value, type_name
from tensorweld.ir.dtype import DType

BOOL, INT32, INT64 = DType.BOOL, DType.INT32, DType.INT64
BF16, F32, F64 = DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64

LIBDEVICE = (
    *("atan2", "ceil", "copysign", "cos", "erf", "exp", "expm1", "floor", "fma", "fmod", "log"),
    *("log1p", "pow", "rint", "sin", "sqrt", "tanh", "trunc"),
)
"""The functions that come from NVIDIA's library, which is more exact than Triton's own."""

_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OF_ANY = {name: f"{{0}} {sign} {{1}}" for name, sign in (_OPERATORS | _COMPARISONS).items()}
_OF_BOOLS = {
    "maximum": "{0} | {1}",
    "minimum": "{0} & {1}",
    "not": "~{0}",
    "less": "~{0} & {1}",
    "less_equal": "~{0} | {1}",
}
_OF_INTEGERS = {
    "neg": "0 - {0}",
    "abs": "tl.where({0} < 0, 0 - {0}, {0})",
    "not": "0 - {0} - 1",
    "maximum": "tl.maximum({0}, {1})",
    "minimum": "tl.minimum({0}, {1})",
    "pow": "integer_power({0}, {1})",
}
_OF_FLOATS = {
    "neg": "{0} * -1.0",  # Triton's minus is 0 - x, which loses the sign of zero.
    "abs": "tl.abs({0})",
    "div": "{0} / {1}",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "round": "libdevice.rint({0})",
}
_OF_FLOAT32 = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
# log2(erfc(x)) / x, highest power first: a minimax fit that keeps erfc within 1.1e-7 for x >= 0.
_ERFC_DECAY = (
    *(-1.900102e-05, 0.00023006485, -0.00080870406, -0.0018384799),
    *(0.02912484, -0.14884476, -0.91834825, -1.6279126),
)


def literal(code: Code, number: int | float, dtype: DType, shape: TileShape = ()) -> Value:
    if dtype.widened is not dtype:
        return cast(code, literal(code, number, F32, shape), dtype)
    if dtype.is_float and number == 0 and math.copysign(1, number) < 0:
        return bitcast(code, literal(code, -1 << dtype.bits - 1, _bits_of(dtype), shape), dtype)
    if not dtype.is_float:
        text = str(int(number))
    else:
        text = repr(float(number)) if math.isfinite(number) else f'float("{number}")'
    return code.let(f"tl.full({list(shape)}, {text}, {type_name(dtype)})", dtype, shape=shape)


def accumulated_as(dtype: DType) -> DType:
    return INT32 if not dtype.is_float and dtype.bits < 32 else dtype.widened


def _bits_of(dtype: DType) -> DType:
    return DType(f"int{dtype.bits}")


def cast(code: Code, x: Value, dtype: DType) -> Value:
    if x.dtype is dtype:
        return x
    if x.dtype is BF16:
        return cast(code, code.let("from_bfloat16({})", F32, x), dtype)
    if dtype is BF16:
        return code.let("to_bfloat16({})", BF16, cast(code, x, F32))
    if dtype is BOOL:
        return code.let("{} != 0", BOOL, x)
    if x.dtype.is_float and dtype.is_integer and dtype.bits <= 32:
        # Through a wider signed type, so that small negative values wrap as they do in NumPy.
        x = _convert(code, x, INT64 if dtype is DType.UINT32 else INT32)
    elif dtype is DType.FLOAT16 and not x.dtype.is_float:
        x = _convert(code, x, F32)
    return _convert(code, x, dtype)


def _convert(code: Code, x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else code.let(f"{{}}.to({type_name(dtype)})", dtype, x)


def bitcast(code: Code, x: Value, dtype: DType) -> Value:
    return code.let(f"{{}}.to({type_name(dtype)}, bitcast=True)", dtype, x)


def select(code: Code, condition: Value, x: Value, y: Value) -> Value:
    return code.let("tl.where({}, {}, {})", x.dtype, condition, x, y)


def apply(code: Code, name: str, *operands: Value, dtype: DType | None = None) -> Value:
    """Only the two casts need to be told the result's `dtype`."""
    if name in ("copy", "stop_gradient"):
        return operands[0]
    if name == "where":
        return select(code, *operands)
    if name in ("cast", "bitcast"):
        assert dtype
        return (cast if name == "cast" else bitcast)(code, operands[0], dtype)
    source = operands[0].dtype
    wide = [cast(code, x, source.widened) for x in operands]
    if name in _COMPARISONS:
        return code.let(_template(name, source, len(wide)), BOOL, *wide)
    if name == "sigmoid":
        result = _sigmoid(code, *wide)
    elif name in ("quotient", "fmod") and source.is_integer:
        result = _divide(code, name == "quotient", *wide)
    elif name in ("shift_left", "shift_right"):
        result = _shift(code, name == "shift_left", *wide)
    else:
        result = code.let(_template(name, source, len(wide)), source.widened, *wide)
    return cast(code, result, source)


def _template(name: str, dtype: DType, arity: int) -> str:
    if not dtype.is_float:
        return (_OF_BOOLS if dtype is BOOL else _OF_INTEGERS).get(name) or _OF_ANY[name]
    if name in _OF_FLOAT32 and dtype is not F64:
        return _OF_FLOAT32[name]
    if name in LIBDEVICE:
        return f"libdevice.{name}({', '.join(['{}'] * arity)})"
    return _OF_FLOATS.get(name) or _OF_ANY[name]


def _sigmoid(code: Code, x: Value) -> Value:
    """From exp(-|x|), which cannot overflow."""
    small = apply(code, "exp", apply(code, "neg", apply(code, "abs", x)))
    top = code.let("tl.where({} < 0, {}, 1.0)", x.dtype, x, small)
    share = "{} * quick_reciprocal(1.0 + {})" if x.dtype is F32 else "{} / (1.0 + {})"
    return code.let(share, x.dtype, top, small)


def one_plus_erf(code: Code, x: Value) -> Value:
    """For float32, as in GELU. The sum needs no more than an absolute bound, at half erf's cost."""
    size = apply(code, "abs", x)
    rate, *rest = (literal(code, number, F32) for number in _ERFC_DECAY)
    for coefficient in rest:
        rate = apply(code, "fma", rate, size, coefficient)
    tail = code.let("quick_exp2({} * {})", F32, rate, size)
    return code.let("tl.where({0} < 0, {1}, 2.0 - {1})", F32, x, tail)


def _divide(code: Code, quotient: bool, x: Value, y: Value) -> Value:
    """Division by 0, and of the lowest integer by -1, is undefined on the device."""
    zero, one = (literal(code, number, x.dtype) for number in (0, 1))
    by_zero = awkward = apply(code, "equal", y, zero)
    if x.dtype.is_signed:
        negates = apply(code, "equal", y, literal(code, -1, x.dtype))
        awkward = apply(code, "or", by_zero, negates)
        x = select(code, negates, apply(code, "neg", x), x)
    divisor = select(code, awkward, one, y)
    if not quotient:
        return code.let("{} % {}", x.dtype, x, divisor)
    return select(code, by_zero, zero, code.let("{} // {}", x.dtype, x, divisor))


def _shift(code: Code, left: bool, x: Value, count: Value) -> Value:
    fits = code.let(f"({{0}} >= 0) & ({{0}} < {x.dtype.bits})", BOOL, count)
    safe = select(code, fits, count, literal(code, x.dtype.bits - 1, x.dtype))
    shifted = code.let("{} << {}" if left else "{} >> {}", x.dtype, x, safe)
    if x.dtype.is_signed and not left:
        return shifted
    return select(code, fits, shifted, literal(code, 0, x.dtype))
