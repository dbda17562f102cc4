"""Elementwise arithmetic, comparisons, logic, casts and matrix products."""

import math as pymath
from collections.abc import Callable
from functools import reduce

import ml_dtypes
import numpy as np

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Unrounded, Value
from tensorweld.frontends.onnx.known import not_equal
from tensorweld.frontends.onnx.operators.angles import where_or_phase
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_at_most
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import host, indexing, maps, math, views
from tensorweld.ops.einsum import einsum
from tensorweld.ops.matmul import matmul


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Extend a function to integers, truncating its result."""

    def extended(x: Tensor) -> Tensor:
        wide = x if x.dtype.is_float else maps.cast(x, DType.FLOAT64)
        return maps.cast(function(wide), x.dtype)

    return extended


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.dtype.is_float else maps.quotient(x, y)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """The exponent may have another dtype, and the result has that of the base."""
    dtype = base.dtype
    if exponent.dtype.is_float and not dtype.is_float:
        dtype = DType.FLOAT64
    return maps.cast(maps.cast(base, dtype) ** maps.cast(exponent, dtype), base.dtype)


def _mean(*terms: Tensor) -> Tensor:
    return reduce(maps.add, terms) / len(terms)


_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Abs": maps.abs,
    "Acos": math.acos,
    "Acosh": math.acosh,
    "Add": maps.add,
    "And": maps.and_,
    "Asin": math.asin,
    "Asinh": math.asinh,
    "Atan": math.atan,
    "Atanh": math.atanh,
    "BitwiseAnd": maps.and_,
    "BitwiseNot": maps.not_,
    "BitwiseOr": maps.or_,
    "BitwiseXor": maps.xor,
    "Ceil": maps.ceil,
    "Cos": maps.cos,
    "Cosh": math.cosh,
    "Det": host.determinant,
    "Div": _divide,
    "Equal": maps.equal,
    "Erf": _on_floats(maps.erf),
    "Exp": maps.exp,
    "Expm1": maps.expm1,
    "Floor": maps.floor,
    "Greater": lambda x, y: x > y,
    "GreaterOrEqual": lambda x, y: x >= y,
    "IsNaN": math.isnan,
    "Less": maps.less,
    "LessOrEqual": maps.less_equal,
    "Log1p": maps.log1p,
    "MatMul": matmul,
    "Max": lambda *xs: reduce(maps.maximum, xs),
    "Mean": _mean,
    "Min": lambda *xs: reduce(maps.minimum, xs),
    "Mul": maps.mul,
    "Neg": maps.neg,
    "Not": maps.not_,
    "Or": maps.or_,
    "Pow": _power,
    "Reciprocal": math.reciprocal,
    "Round": maps.round,
    "Sign": math.sign,
    "Sin": maps.sin,
    "Sinh": math.sinh,
    "Sqrt": _on_floats(maps.sqrt),
    "Sub": maps.sub,
    "Sum": lambda *xs: reduce(maps.add, xs),
    "Tan": math.tan,
    "Where": where_or_phase,
    "Xor": maps.xor,
}


@operator(*_PLAIN)
def without_attributes(node: OnnxNode) -> Tensor:
    broadcasts = node.op_type != "MatMul"
    return _PLAIN[node.op_type](*(_stretched(node) if broadcasts else node.inputs))


def _stretched(node: OnnxNode) -> list[Tensor]:
    """The operands. In a plan of last resort, a size that data decides stretches if it is 1."""
    demands, operands = node.scope.demands, node.inputs
    if demands.assumptions.hopeful:
        return operands
    for axis in range(-max(x.rank for x in operands), 0):
        sizes = {x.shape[axis]: None for x in operands if x.rank >= -axis and x.shape[axis] != 1}
        if len(sizes) < 2 or all(map(demands.is_given, sizes)):
            continue
        whole = reduce(lambda a, b: b + not_equal(a, 1) * (a - b), sizes)
        for size in sizes:
            clash = not_equal(size, 1) * not_equal(size, whole)
            require_at_most(clash, 0, "operands must broadcast")
        operands = [
            indexing.take(x, views.iota(whole), axis, clamp=True)
            if x.rank >= -axis and x.shape[axis] in sizes
            else x
            for x in operands
        ]
    return operands


@operator("Mod")
def mod(node: OnnxNode) -> Tensor:
    x, y = _stretched(node)
    return maps.fmod(x, y) if node.attr("fmod", 0) else math.mod(x, y)


@operator("BitShift")
def bit_shift(node: OnnxNode) -> Tensor:
    x, count = node.inputs
    return x << count if node.choice("direction", "LEFT", "RIGHT") == "LEFT" else x >> count


@operator("IsInf")
def is_inf(node: OnnxNode) -> Tensor:
    x = node.declared(0)
    signs = {"detect_positive": pymath.inf, "detect_negative": -pymath.inf}
    found = [maps.equal(x, value) for name, value in signs.items() if node.attr(name, 1)]
    return reduce(maps.or_, found) if found else views.full(x.shape, False, DType.BOOL)


@operator("Clip")
def clip(node: OnnxNode) -> Tensor:
    if node.opset < 11:
        bound = float(np.finfo(np.float32).max)
        return math.clip(node.input(0), node.attr("min", -bound), node.attr("max", bound))
    x = node.input(0)
    # A bound that is left out is the largest finite number, of the type that the value is held in.
    held = x.dtype if isinstance(node.operands[0], Unrounded) else node.declared(0).dtype
    largest = float(ml_dtypes.finfo(held.numpy).max) if held.is_float else None  # type: ignore[no-untyped-call]
    low = node.scalar(1) if node.has_input(1) else largest and -largest
    return math.clip(x, low, node.scalar(2) if node.has_input(2) else largest)


@operator("Cast")
def cast(node: OnnxNode) -> Value:
    return _converted(node, node.dtype_attr("to"))


@operator("CastLike")
def cast_like(node: OnnxNode) -> Value:
    return _converted(node, node.declared(1).dtype)


def _converted(node: OnnxNode, dtype: DType) -> Value:
    stored = node.operands[0]
    if isinstance(stored, Unrounded) and stored.rounded.dtype is dtype:
        return stored  # It converts nothing. Tools leave such casts where the source had upcasts.
    if (raw := node.foreign(0)) is not None and raw.dtype != object:  # Such as float8 weights.
        return maps.cast(constant(raw.astype(np.float32)), dtype)
    return maps.cast(node.input(0), dtype)


@operator("BitCast")
def bit_cast(node: OnnxNode) -> Tensor:
    x, dtype = node.declared(0), node.dtype_attr("to")
    if x.dtype.bits != dtype.bits:
        raise ModelError(f"{dtype} is of another width")
    if DType.BOOL in (x.dtype, dtype):
        return maps.cast(x, dtype)
    return maps.bitcast(x, dtype)


@operator("Einsum")
def einstein_sum(node: OnnxNode) -> Tensor:
    return einsum(node.attr("equation"), *node.inputs)
