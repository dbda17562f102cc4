"""What NumPy raises because of an array's data. A kernel finds it, and the call raises it."""

from typing import Any

import numpy as np

from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.dispatch import Traced
from tensorweld.frontends.numpy.tracing.location import invalid
from tensorweld.frontends.numpy.tracing.operands import fresh, tensor_of
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Size, symbols_of
from tensorweld.ops import maps, reductions
from tensorweld.ops.checking import checked


def required(x: Tensor, holds: Tensor, message: str, kind: type[Exception] = ValueError) -> Tensor:
    """`x`, but the call raises unless the condition holds everywhere, even if `x` is not used."""
    if kind is IndexError:
        result = checked(x, holds, message, indexes=True)
    else:
        result = checked(x, holds, message, raises=kind)
    active_trace().size_sources.append(result)
    return result


def require(holds: Any, message: str, kind: type[Exception] = ValueError) -> None:
    """The call raises unless every element is true."""
    if isinstance(holds, Traced):
        everywhere = reductions.min(tensor_of(holds, DType.BOOL))
        required(everywhere, everywhere, message, kind)
    elif not np.all(holds):
        raise invalid(f"{message}.", kind=kind)


def comes_from_data(size: Size) -> bool:
    """Whether only running the graph tells this size, as for the length of `x[mask]`."""
    return not active_trace().sizes.keys() >= set(symbols_of(size))


def differ(left: Size, right: Size) -> bool:
    """For sizes that must agree. Where data decides that, the call checks it."""
    if comes_from_data(left - right):
        require_equal(left, right, "the shapes must agree")
        return False
    return not active_trace().equal(left, right)


def require_elements(
    x: Tensor, axes: tuple[int, ...], name: str, kind: type[Exception] = ValueError
) -> None:
    message = f"{name} over no elements has no value"
    for size in (x.shape[axis] for axis in axes):
        if comes_from_data(size):
            require(fresh(as_tensor(size, DType.INT64) > 0), message, kind)
        elif not active_trace().at_most(1, size):
            raise invalid(f"{message}; the array's shape is {x.shape}.", kind=kind)


def converted(value: Any, dtype: DType) -> Tensor:
    """As NumPy stores a value. It casts an array, but refuses a scalar that does not fit."""
    for leaf in tree.leaves_of(value) if dtype.is_integer else ():
        if type(leaf) is Tracer and leaf.is_scalar and (dtype.is_signed or leaf.weak):
            _require_fitting(leaf.tensor, dtype)
    return tensor_of(value, dtype)


def _require_fitting(x: Tensor, dtype: DType) -> None:
    low, high = dtype.lowest, dtype.highest
    if x.dtype.is_float:
        whole = maps.trunc(maps.cast(x, DType.FLOAT64))
        require(fresh(maps.equal(x, x)), "NaN cannot be stored in an array of integers")
        fits = ~((whole < float(low)) | (whole >= float(high + 1)))
    elif x.dtype.is_integer and (x.dtype.lowest < low or x.dtype.highest > high):
        fits = (x >= max(low, x.dtype.lowest)) & (x <= min(high, x.dtype.highest))
    else:
        return
    require(fresh(fits), f"this number is outside the range of {dtype}", OverflowError)
