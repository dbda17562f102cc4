"""Elementwise primitives. Operands have one dtype and broadcast as in NumPy."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import (
    ALL,
    ARITHMETIC,
    BITS,
    COMPLEX,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REAL,
    Array,
    DType,
)
from tensorweld.ir.element import Apply, Index, load_broadcast
from tensorweld.ir.node import Kind, Node, Op, Tensor, TensorType, primitive
from tensorweld.ops.shapes import broadcast_shapes, common_dtype


def _map(
    name: str,
    dtype_of: Callable[..., DType],
    reference: Callable[..., Any],
    vjp: Callable[..., Sequence[Tensor | None]] | None,
    cost: int,
) -> Op:
    def infer(*operands: Tensor, **attrs: Any) -> TensorType:
        shape = broadcast_shapes(*(x.shape for x in operands))
        return TensorType(dtype_of(*operands, **attrs), shape)

    def lower(index: Index, *operands: Tensor, **attrs: Any) -> Apply:
        loads = tuple([load_broadcast(x, index) for x in operands])
        return Apply(op, loads, dtype_of(*operands, **attrs))

    op = Op(name, Kind.MAP, infer, reference, lower, vjp, cost)
    return primitive(op)


def elementwise(
    name: str,
    dtypes: Collection[DType],
    reference: Callable[..., Any],
    vjp: Callable[..., Sequence[Tensor | None]] | None = None,
    *,
    cost: int = 1,
    result: DType | None = None,
) -> Op:
    """A map whose operands share a dtype. 16-bit floats are computed in float32 and rounded."""

    def dtype_of(*operands: Tensor) -> DType:
        dtype = common_dtype(operands, dtypes)
        return result or dtype

    return _map(name, dtype_of, lambda *xs: reference(*map(widen_array, xs)), vjp, cost)


def widen_array(array: Array) -> Array:
    return array.astype(DType.of(array.dtype).widened.numpy, copy=False)


def _no_gradient(grad: Tensor, result: Tensor, *operands: Tensor) -> list[None]:
    return [None] * len(operands)


def attains(x: Tensor, extreme: Tensor) -> Tensor:
    """Where `x` is what a maximum or minimum chose. NaN always is."""
    return equal(x, extreme) | not_equal(x, x) if x.dtype.is_float else equal(x, extreme)


def _extreme_vjp(grad: Tensor, result: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    share = where(equal(x, y), grad * 0.5, grad)
    return where(attains(x, result), share, 0), where(attains(y, result), share, 0)


def _pow_vjp(grad: Tensor, result: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    # The slope of x**0 is 0 even where 1 / x is infinite.
    exponent = y - 1 if y.scalar else where(equal(y, 0) & ~(abs(1 / x) < math.inf), 0, y - 1)
    return grad * y * x**exponent, grad * result * log(where(equal(x, 0), 1, x))


def _abs_vjp(grad: Tensor, result: Tensor, x: Tensor) -> tuple[Tensor]:
    if not x.dtype.is_complex:
        return (where(x < 0, -grad, where(x > 0, grad, 0)),)
    along = complex(grad * (real(x) / result), -grad * (imag(x) / result))
    return (where(equal(result, 0), 0, along),)


def _pow(x: Array, y: Array) -> Any:
    if x.dtype.kind != "i":
        return np.power(x, y)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y & 1, y)))


def _fma(x: Array, y: Array, z: Array) -> Any:
    wide = np.longdouble if x.dtype == np.float64 else np.float64
    return (x.astype(wide) * y + z).astype(x.dtype)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


add = elementwise("add", ARITHMETIC, np.add, lambda g, out, x, y: (g, g))
sub = elementwise("sub", ARITHMETIC, np.subtract, lambda g, out, x, y: (g, -g))
mul = elementwise("mul", ARITHMETIC, np.multiply, lambda g, out, x, y: (g * y, g * x))
div = elementwise("div", INEXACT, np.divide, lambda g, out, x, y: (g / y, -(g / y) * out), cost=5)
fma = elementwise("fma", FLOATS, _fma, lambda g, out, x, y, z: (g * y, g * x, g))
neg = elementwise("neg", ARITHMETIC, np.negative, lambda g, out, x: (-g,))
abs = _map(
    "abs",
    lambda x: common_dtype([x], ARITHMETIC).real,
    lambda x: np.abs(widen_array(x)),
    _abs_vjp,
    1,
)
copysign: Op = elementwise(
    "copysign",
    FLOATS,
    np.copysign,
    lambda g, out, x, y: (g * copysign(1, x) * copysign(1, y), None),
)
maximum = elementwise("maximum", REAL, np.maximum, _extreme_vjp, cost=2)
minimum = elementwise("minimum", REAL, np.minimum, _extreme_vjp, cost=2)

# Both round towards zero, as in C. For integers, a zero divisor gives 0.
quotient = elementwise("quotient", INTEGERS, lambda x, y: (x - np.fmod(x, y)) // y, cost=60)
fmod = elementwise(
    "fmod", NUMBERS, np.fmod, lambda g, out, x, y: (g, -g * round((x - out) / y)), cost=60
)

floor = elementwise("floor", FLOATS, np.floor, _no_gradient)
ceil = elementwise("ceil", FLOATS, np.ceil, _no_gradient)
trunc = elementwise("trunc", FLOATS, np.trunc, _no_gradient)
round: Op = elementwise("round", FLOATS, np.rint, _no_gradient)
copy = elementwise("copy", ALL, lambda x: x, lambda g, out, x: (g,), cost=0)
stop_gradient = elementwise("stop_gradient", ALL, lambda x: x, _no_gradient, cost=0)

sqrt = elementwise("sqrt", INEXACT, np.sqrt, lambda g, out, x: (g * 0.5 / out,), cost=8)
exp = elementwise("exp", INEXACT, np.exp, lambda g, out, x: (g * out,), cost=15)
expm1 = elementwise("expm1", INEXACT, np.expm1, lambda g, out, x: (g * exp(x),), cost=22)
log = elementwise("log", INEXACT, np.log, lambda g, out, x: (g / x,), cost=25)
log1p = elementwise("log1p", INEXACT, np.log1p, lambda g, out, x: (g / (x + 1),), cost=32)
tanh = elementwise("tanh", INEXACT, np.tanh, lambda g, out, x: (g * (1 - out * out),), cost=20)
sigmoid = elementwise(
    "sigmoid",
    FLOATS,
    lambda x: np.exp(-np.logaddexp(0, -x.astype(np.float64))),
    lambda g, out, x: (g * out * (1 - out),),
    cost=22,
)
erf = elementwise(
    "erf", FLOATS, _erf, lambda g, out, x: (g * (2 / math.sqrt(math.pi)) * exp(-(x * x)),), cost=22
)
sin = elementwise("sin", INEXACT, np.sin, lambda g, out, x: (g * cos(x),), cost=28)
cos: Op = elementwise("cos", INEXACT, np.cos, lambda g, out, x: (-g * sin(x),), cost=28)
atan2 = elementwise(
    "atan2",
    FLOATS,
    np.arctan2,
    lambda g, out, y, x: (g * x / (x * x + y * y), -g * y / (x * x + y * y)),
    cost=40,
)
pow = elementwise("pow", ARITHMETIC, _pow, _pow_vjp, cost=80)

equal = elementwise("equal", ALL, np.equal, result=DType.BOOL)
not_equal = elementwise("not_equal", ALL, np.not_equal, result=DType.BOOL)
less = elementwise("less", REAL, np.less, result=DType.BOOL)
less_equal = elementwise("less_equal", REAL, np.less_equal, result=DType.BOOL)

and_ = elementwise("and", BITS, np.bitwise_and)
or_ = elementwise("or", BITS, np.bitwise_or)
xor = elementwise("xor", BITS, np.bitwise_xor)
not_ = elementwise("not", BITS, np.invert)
# A count that is negative or too large shifts every bit out, as in NumPy.
shift_left = elementwise("shift_left", INTEGERS, np.left_shift)
shift_right = elementwise("shift_right", INTEGERS, np.right_shift)


def _where_dtype(condition: Tensor, x: Tensor, y: Tensor) -> DType:
    if condition.dtype is not DType.BOOL:
        raise ModelError("the condition must be bool")
    return common_dtype((x, y), ALL)


def _bitcast_dtype(x: Tensor, *, dtype: DType) -> DType:
    if x.dtype.bits != dtype.bits or {x.dtype, dtype} & {DType.BOOL, *COMPLEX}:
        raise ModelError(f"its bits cannot be read as {dtype}")
    return dtype


def _cast_array(x: Array, *, dtype: DType) -> Array:
    drops_a_part = x.dtype.kind == "c" and not dtype.is_complex and dtype is not DType.BOOL
    return widen_array(x.real if drops_a_part else x).astype(dtype.numpy)


def _complex_array(re: Array, im: Array) -> Array:
    pairs = np.stack(np.broadcast_arrays(re, im), -1)
    return np.ascontiguousarray(pairs).view(DType.of(re.dtype).complex.numpy)[..., 0]


def _part_dtype(z: Tensor) -> DType:
    return common_dtype([z], COMPLEX).real


# The gradient by x + iy is d/dx - i d/dy, as in JAX, so that analytic functions keep their rules.
complex: Op = _map(
    "complex",
    lambda re, im: common_dtype([re, im], {dtype.real for dtype in COMPLEX}).complex,
    _complex_array,
    lambda g, out, re, im: (real(g), -imag(g)),
    cost=0,
)
real: Op = _map("real", _part_dtype, np.real, lambda g, out, z: (complex(g, 0),), cost=0)
imag: Op = _map("imag", _part_dtype, np.imag, lambda g, out, z: (complex(0, -g),), cost=0)

where: Op = _map(
    "where",
    _where_dtype,
    np.where,
    lambda g, out, condition, x, y: (None, where(condition, g, 0), where(condition, 0, g)),
    cost=1,
)
_cast = _map(
    "cast",
    lambda x, dtype: dtype,
    _cast_array,
    lambda g, out, x, dtype: (cast(g, x.dtype) if x.dtype.is_inexact else None,),
    cost=1,
)
_bitcast = _map(
    "bitcast",
    _bitcast_dtype,
    lambda x, dtype: x.view(dtype.numpy),
    lambda g, out, x, dtype: (None,),
    cost=0,
)


def only_gates_gradient(node: Node) -> bool:
    """Is it `where(condition, stop_gradient(x), x)`, whose value is just `x`?"""
    if node.op is not where or not (stopped := node.inputs[1].node):
        return False
    x = node.inputs[2]
    return stopped.op is stop_gradient and stopped.inputs[0] is x and x.shape == node.output.shape


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Convert as `astype` does. A float outside an integer type's range gives any value."""
    return x if x.dtype is dtype else _cast(x, dtype=dtype)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else _bitcast(x, dtype=dtype)


def widen(x: Tensor) -> Tensor:
    """A 16-bit float as float32, and anything else as it is."""
    return cast(x, x.dtype.widened)
