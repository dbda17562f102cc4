"""Python's own arithmetic, on numbers that only the graph can know: a loop's counter and state."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import located, unsupported
from tensorweld.frontends.numpy.tracing.operands import dtype_of, element_type, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import Number
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer, is_python_number
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ops import maps

_UFUNCS: dict[Any, np.ufunc] = {
    getattr(operator, name): getattr(np, ufunc)
    for name, ufunc in [
        *(("add", "add"), ("sub", "subtract"), ("mul", "multiply"), ("truediv", "divide")),
        *(("floordiv", "floor_divide"), ("mod", "remainder"), ("pow", "power")),
        *(("and_", "bitwise_and"), ("or_", "bitwise_or"), ("xor", "bitwise_xor")),
        *(("lshift", "left_shift"), ("rshift", "right_shift"), ("invert", "invert")),
        *(("eq", "equal"), ("ne", "not_equal"), ("lt", "less"), ("le", "less_equal")),
        *(("gt", "greater"), ("ge", "greater_equal"), ("neg", "negative"), ("pos", "positive")),
    ]
} | {abs: np.absolute}
_KEEP_BOOLS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_DIVISIONS = (np.divide, np.floor_divide, np.remainder, np.divmod)
_LARGEST = 2.0**63 - 2.0**13
"""Below this, a result that was estimated in floats fits int64."""


def python_number(tensor: Tensor) -> Any:
    x = Tracer(tensor, is_scalar=True)
    x.weak = True
    return x


def numpy_scalar(value: Any, dtype: DType | None = None) -> Any:
    return Tracer(tensor_of(value, dtype), is_scalar=True)


def require(holds: Any, error: BaseException) -> None:
    if holds is not True:
        active_trace().fail_unless(tensor_of(holds), error)


@implements(Number)
def compute(function: Any, operands: Sequence[Any]) -> Any:
    """`function` is an operator, its ufunc, a number's type, or a dtype to give a tensor of."""
    if isinstance(function, DType):
        return _narrowed(operands[0], function)
    if function in (int, float, bool):
        return _converted(function, *operands)
    if function in (round, math.trunc, math.floor, math.ceil) and len(operands) == 1:
        return operands[0]  # Only an integer gets here.
    if not isinstance(ufunc := _UFUNCS.get(function, function), np.ufunc):
        raise unsupported("Python needs a number here that depends on the trip of a loop.")
    if not all(map(is_python_number, operands)):
        return ufunc(*(python_number(tensor_of(x)) if _varies(x) else x for x in operands))
    if any(type(x) is int and abs(x) >= 2**63 for x in operands):
        raise unsupported("this integer does not fit in 64 bits.")
    dtypes = [
        DType.INT64 if x.__class__ is bool and ufunc not in _KEEP_BOOLS else None for x in operands
    ]
    scalars = list(map(numpy_scalar, operands, dtypes))
    if ufunc in _DIVISIONS and not active_trace().watched:
        divisor = scalars[1] if type(operands[1]) is Tracer else operands[1]
        is_nonzero = divisor != 0
        is_nonzero = is_nonzero if type(is_nonzero) is Tracer else bool(is_nonzero)
        require(is_nonzero, ZeroDivisionError(located("division by zero.")))
    result = ufunc(*scalars)
    if isinstance(result, tuple):
        return tuple(python_number(x.tensor) for x in result)
    if (holds := _is_pythons_result(ufunc, operands, scalars, result)) is not None:
        message = "Python's own number here is complex, an error, or wider than 64 bits."
        require(holds, UnsupportedError(located(message)))
    return python_number(result.tensor)


def _varies(x: Any) -> bool:
    return type(x) is Number and x.varies


def _is_small(x: Any) -> bool:
    """Then no loop has time to overflow a sum by adding it."""
    is_size = type(x) is Number and x.symbolic is not None
    is_flag = x.__class__ is bool
    return is_size or is_flag or (type(x) is int and abs(x) < 1 << 16)


def _is_pythons_result(
    ufunc: np.ufunc, operands: Sequence[Any], scalars: Sequence[Any], result: Any
) -> Any:
    """None if it always is."""
    a, b = scalars[0], scalars[-1]
    if result.dtype.kind == "f" and ufunc is np.power and not active_trace().watched:
        return np.isfinite(result) | ~(np.isfinite(a) & np.isfinite(b))
    if result.dtype.kind != "i":
        return None
    if ufunc in (np.add, np.subtract) and any(map(_is_small, operands)):
        return None
    if ufunc in (np.add, np.subtract, np.multiply, np.power):
        return abs(ufunc(a.astype(float), b.astype(float))) < _LARGEST
    if ufunc is np.left_shift:
        return (b >= 0) & (result >> b == a)
    if ufunc is np.right_shift and not (type(operands[1]) is int and operands[1] >= 0):
        return b >= 0
    return None


def _converted(kind: type, value: Any) -> Any:
    if value.__class__ is kind:
        return value
    if np.ndim(value) or dtype_of(value).kind == "c":
        raise unsupported(f"{kind.__name__}() of this needs the data of an array.")
    x = numpy_scalar(value)
    if kind is int and (x.dtype.kind == "f" or x.dtype == np.uint64):
        message = "int() of this is an error, or is wider than 64 bits."
        require(abs(x.astype(float)) < _LARGEST, UnsupportedError(located(message)))
    return python_number(maps.cast(x.tensor, element_type(kind)))


def _narrowed(value: Any, dtype: DType) -> Tensor:
    """NumPy refuses a Python int that a dtype cannot hold."""
    is_size = type(value) is Number
    x = value.as_tensor(DType.INT64) if is_size else value.tensor
    if dtype.is_integer and dtype is not DType.INT64:
        low, high = int(dtype.lowest), min(int(dtype.highest), 2**62)
        always = active_trace().always
        if not (is_size and always(value.symbolic - low) and always(high - value.symbolic)):
            error = OverflowError(located(f"a Python integer is out of bounds for {dtype}."))
            active_trace().fail_unless((x >= low) & (x <= high), error)
    return maps.cast(x, dtype)
