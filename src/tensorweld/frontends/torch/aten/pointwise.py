"""Elementwise operators, with torch's promotion of dtypes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from tensorweld.frontends.torch.aten.registry import RULES, Call, R, Rule, lowers, scaled, to_dtype
from tensorweld.frontends.torch.devices import DTYPES
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor
from tensorweld.ops import maps, nn, special, views
from tensorweld.ops import math as functions
from tensorweld.ops.maps import where

# The operators that mean just what our functions of the same names do.
_NAMESAKES = {
    maps: "abs atan2 copysign cos erf exp expm1 log log1p maximum minimum mul neg sigmoid sin "
    "sqrt tanh",
    functions: "acos acosh asin asinh atan atanh cosh erfc exp2 fmax fmin hypot log10 "
    "log2 logaddexp reciprocal rsqrt sinh tan",
    special: "digamma erfinv",
    nn: "gelu leaky_relu relu silu",
}
_FOR_EACH = """abs add clamp_max clamp_min copy div exp lerp maximum minimum mul neg pow reciprocal
    rsqrt sign sqrt sub"""


def _arithmetic_dtype(call: Call) -> DType:
    return DType.INT8 if call.dtype is DType.BOOL else call.dtype.widened


def _result_dtype(call: Call) -> DType:
    return call.dtype


def _common_dtype(call: Call) -> DType:
    examples = map(call.example, range(len(call.node.args)))
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    dtype: torch.dtype = elementwise_dtypes(*examples, type_promotion_kind=kind)[1]
    return DTYPES[dtype]


def _operand(call: Call, value: Operand, dtype: DType) -> Tensor:
    return call.stretchable(to_dtype(value, dtype), call.shape)


def pointwise(
    names: str,
    dtype_of: Callable[[Call], DType] = _arithmetic_dtype,
    check: Callable[..., list[Tensor]] = lambda call, *operands: list(operands),
    table: dict[str, Rule] = RULES,
) -> Callable[[R], R]:
    """Register a function whose positional operands, numbers too, arrive in one dtype.

    They pass through `check`, which stands for the tests that eager mode makes of their values.
    """

    def register(function: R) -> R:
        @lowers(names, table)
        def rule(call: Call, *args: Any, **kwargs: Any) -> Tensor:
            dtype = dtype_of(call)
            operands = [None if x is None else _operand(call, x, dtype) for x in args]
            return views.broadcast_to(function(*check(call, *operands), **kwargs), call.shape)

        return function

    return register


def _no_zero_divisor(call: Call, x: Tensor, y: Tensor) -> list[Tensor]:
    """Eager mode looks for one only on the CPU."""
    if y.dtype.is_float or y.scalar or 0 in call.shape or call.node.meta["val"].is_cuda:
        return [x, y]
    return [x, call.require(y, maps.not_equal(y, 0), "ZeroDivisionError")]


def _no_negative_power(call: Call, x: Tensor, y: Tensor) -> list[Tensor]:
    """Eager mode allows it in a tensor, but not as a number."""
    if not y.dtype.is_float and isinstance(call.example(1), torch.SymInt):
        y = call.require(y, y >= 0, "Integers to negative integer powers are not allowed")
    return [x, y]


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.dtype.is_float else x


for _module, _names in _NAMESAKES.items():
    for _name in _names.split():
        pointwise(_name)(getattr(_module, _name))
pointwise("lgamma")(special.log_gamma)
for _name in ("entr", "erfcx", "log_ndtr", "ndtri"):
    pointwise(f"special_{_name}")(getattr(special, _name))
for _name in ("floor", "ceil", "trunc"):
    pointwise(_name)(_on_floats(getattr(maps, _name)))
for _name in ("isnan", "isinf", "signbit"):
    pointwise(_name, _common_dtype)(getattr(functions, _name))

# Eager mode rounds a divisor to 16 bits, which moves a remainder by as much as a whole period.
pointwise("remainder", _result_dtype, _no_zero_divisor)(functions.mod)
pointwise("fmod", _result_dtype, _no_zero_divisor)(maps.fmod)
pointwise("floor_divide", check=_no_zero_divisor)(functions.floor_divide)
pointwise("clamp clamp_min")(functions.clip)
pointwise("clamp_max")(maps.minimum)
pointwise("hardtanh")(lambda x, low=-1, high=1: functions.clip(x, low, high))
pointwise("add")(lambda x, y, alpha=1: x + scaled(y, alpha))
pointwise("sub")(lambda x, y, alpha=1: x - scaled(y, alpha))
pointwise("rsub")(lambda x, y, alpha=1: y - scaled(x, alpha))
pointwise("addcmul")(lambda x, y, z, value=1: x + scaled(y, value) * z)
pointwise("addcdiv")(lambda x, y, z, value=1: x + scaled(y, value) / z)
pointwise("prims::fma")(nn.mul_add)

pointwise("eq", _common_dtype)(maps.equal)
pointwise("ne", _common_dtype)(maps.not_equal)
pointwise("lt", _common_dtype)(maps.less)
pointwise("le", _common_dtype)(maps.less_equal)
pointwise("gt", _common_dtype)(lambda x, y: y < x)
pointwise("ge", _common_dtype)(lambda x, y: y <= x)

pointwise("bitwise_and logical_and", _result_dtype)(maps.and_)
pointwise("bitwise_or logical_or", _result_dtype)(maps.or_)
pointwise("bitwise_xor logical_xor", _result_dtype)(maps.xor)
pointwise("bitwise_not logical_not", _result_dtype)(maps.not_)
pointwise("bitwise_left_shift __lshift__", _result_dtype)(maps.shift_left)
pointwise("bitwise_right_shift __rshift__", _result_dtype)(maps.shift_right)


@pointwise("sign sgn")
def _sign(x: Tensor) -> Tensor:
    """Unlike NumPy's, it gives 0 for NaN."""
    return maps.cast(x > 0, x.dtype) - maps.cast(x < 0, x.dtype)


@pointwise("div true_divide", check=_no_zero_divisor)
def _divide(x: Tensor, y: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return functions.floor_divide(x, y)
    if rounding_mode == "trunc":
        return maps.trunc(x / y) if x.dtype.is_float else maps.quotient(x, y)
    return x / y


@pointwise("round")
def _round(x: Tensor, decimals: int = 0) -> Tensor:
    if not x.dtype.is_float:
        return x
    power = 10.0 ** abs(decimals)
    if decimals < 0:
        return maps.round(x / power) * power
    return maps.round(x * power) / power if decimals else maps.round(x)


@pointwise("pow", check=_no_negative_power)
def _power(x: Tensor, y: Tensor) -> Tensor:
    """The exponents that eager mode also computes by multiplying or by a root."""
    match y.scalar:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5:
            return maps.sqrt(x)
        case -0.5:
            return functions.rsqrt(x)
        case -1 if x.dtype.is_float:
            return 1 / x
        case -2 if x.dtype.is_float:
            return 1 / (x * x)
    return x**y


@pointwise("lerp")
def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    gap = end - start
    return where(maps.abs(weight) < 0.5, start + gap * weight, end - gap * (1 - weight))


@pointwise("elu")
def _elu(x: Tensor, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Tensor:
    return scaled(where(x > 0, x, maps.expm1(scaled(x, input_scale)) * alpha), scale)


pointwise("threshold_backward")(lambda grad, x, threshold: where(x <= threshold, 0, grad))
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("native_dropout_backward")(lambda grad, kept, scale: grad * kept * scale)


@pointwise("silu_backward")
def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = maps.sigmoid(x)
    return grad * gate * (x * (1 - gate) + 1)


@pointwise("gelu_backward")
def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        density = maps.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return grad * ((maps.erf(x * math.sqrt(0.5)) + 1) * 0.5 + x * density)
    outer, cubic, square = math.sqrt(2 / math.pi), 0.044715, x * x
    tanh = maps.tanh((x + square * x * cubic) * outer)
    slope = (1 - tanh * tanh) * (square * (3 * cubic) + 1) * outer
    return grad * (tanh + 1 + x * slope) * 0.5


@lowers("where.self")
def _where(call: Call, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    x, y = (_operand(call, arm, call.dtype) for arm in (x, y))
    return where(_operand(call, condition, DType.BOOL), x, y)


@lowers("masked_fill")
def _masked_fill(call: Call, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return _where(call, mask, value, x)


@lowers("clone detach_copy _to_copy lift_fresh_copy prims::convert_element_type")
def _copy_of(call: Call, x: Operand, *_: Any, **__: Any) -> Tensor:
    """Under `vmap` and its kin, a Python number arrives here to become a tensor."""
    return to_dtype(x, call.dtype)


@lowers("_assert_async.msg")
def _assert(call: Call, x: Tensor, message: str) -> None:
    holds = maps.cast(x, DType.BOOL)
    call.require(holds, holds, message)


@lowers("copy fill")
def _copy_into(call: Call, target: Tensor, source: Operand, non_blocking: bool = False) -> Tensor:
    return call.expand(to_dtype(source, call.dtype), call.shape)


def _for_each(name: str, *overloads: str) -> None:
    """The form over lists of tensors, which optimisers use."""

    @lowers(" ".join(f"_foreach_{name}{overload}" for overload in overloads or [""]))
    def rule(call: Call, *args: Any, **kwargs: Any) -> list[Tensor]:
        return [
            RULES[name](
                replace(call, types=[type]),
                *(arg[position] if isinstance(arg, list) else arg for arg in args),
                **kwargs,
            )
            for position, type in enumerate(call.types)
        ]


for _name in _FOR_EACH.split():
    _for_each(_name)
for _name in ("addcmul", "addcdiv"):
    _for_each(_name, ".Scalar", ".ScalarList")
