"""Functions that make arrays, copy them or change their dtype."""

import math
import operator
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.raising import converted
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import Traced, implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    call_on_known,
    dtype_of,
    element_type,
    fit,
    fresh,
    layout_of,
    promote,
    store,
    tensor_of,
    tracer_of,
    view_of,
)
from tensorweld.frontends.numpy.tracing.scalars import from_size, to_axes, to_shape, to_size
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer, is_weak
from tensorweld.ir.dtype import COMPLEX, DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import maximum, minimum
from tensorweld.ops import complex_math, maps, views


def _dtype(dtype: Any, default: Any) -> DType:
    return element_type(default if dtype is None else dtype)


def _layout(order: Any, like: Any, rank: int) -> Layout:
    follows = order in ("K", "A", None) and layout_of(like) is Layout.UNKNOWN
    return Layout.UNKNOWN if rank > 1 and (order == "F" or follows) else Layout.DENSE


implements(np.shape)(lambda a: tracer_of(a).shape)
implements(np.ndim)(lambda a: tracer_of(a).ndim)
implements(np.result_type)(lambda *operands: np.result_type(*map(_sample, operands)))
implements(np.iscomplexobj)(lambda x: dtype_of(x).kind == "c")
implements(np.isrealobj)(lambda x: dtype_of(x).kind != "c")


@implements(np.size)
def size(a: Any, axis: Any = None) -> Any:
    return tracer_of(a).size if axis is None else math.prod(a.shape[n] for n in to_axes(axis))


def _sample(value: Any) -> Any:
    if not isinstance(value, Traced):
        return value
    return value.__class__() if is_weak(value) else promote(value).numpy


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    convert = converted if isinstance(object, list | tuple) else tensor_of
    x = convert(object, _dtype(dtype, dtype_of(object)))
    is_array = type(object) is Tracer and not object.is_scalar
    if is_array and not copy and x is object.tensor and order in ("K", "A", None):
        result = object
    elif is_array and not copy and x is object.tensor:
        # Whether NumPy copies depends on strides, which is the doubt that ravel has too.
        result = np.ravel(object, order).reshape(object.shape, order=order)
    else:
        result = Tracer(x, _layout(order, object, x.rank))
    return np.expand_dims(result, tuple(range(ndmin - x.rank))) if ndmin > x.rank else result


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.copy)
def copy(a: Any, order: Any = "K") -> Any:
    return array(a, order=order)


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: Any = True) -> Any:
    result = array(x, dtype, copy=copy)
    return result[()] if tracer_of(x).is_scalar else result


def _side_by_side(z: Tensor) -> Tensor:
    return views.reshape(complex_math.to_pairs(z), (*z.shape[:-1], z.shape[-1] * 2))


def _paired_up(x: Tensor) -> Tensor:
    return complex_math.from_pairs(views.reshape(x, (*x.shape[:-1], x.shape[-1] // 2, 2)))


@implements(np.ndarray.view)
def view(x: Tracer, dtype: Any) -> Any:
    old, new = x.tensor.dtype, _dtype(dtype, x.dtype)
    if old is not new and old.real is new.real and x.ndim and x.layout is Layout.DENSE:
        steps = (_side_by_side, _paired_up) if old.is_complex else (_paired_up, _side_by_side)
        return view_of(x, steps[0], lambda _, y: steps[1](y), x.layout)
    if old.bits != new.bits or (old is not new and {old, new} & {DType.BOOL, *COMPLEX}):
        raise unsupported(hints.missing(f"a view of {old} as {new}"))
    return view_of(x, lambda y: maps.bitcast(y, new), lambda _, y: maps.bitcast(y, old), x.layout)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not np.can_cast(promote(dst, src).numpy, dtype_of(dst), casting):
        raise invalid(
            f"{dtype_of(src)} cannot be copied to {dtype_of(dst)}. Use astype.", kind=TypeError
        )
    store(dst, tensor_of(src, element_type(dtype_of(dst))), where)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    x = fit(tensor_of(fill_value, _dtype(dtype, dtype_of(fill_value))), to_shape(shape))
    return Tracer(x, _layout(order, None, x.rank))


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Any:
    result = full(np.shape(a) if shape is None else shape, fill_value, _dtype(dtype, dtype_of(a)))
    result.layout = _layout(order, a, result.ndim)
    return result


def _filled(value: int, function: Any, like: Any) -> None:
    @implements(function)
    def filled(shape: Any, dtype: Any = None, order: Any = "C") -> Any:
        return full(shape, value, _dtype(dtype, float), order)

    @implements(like)
    def filled_like(a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None) -> Any:
        return full_like(a, value, dtype, order, shape=shape)


_filled(0, np.zeros, np.zeros_like)
_filled(0, np.empty, np.empty_like)
_filled(1, np.ones, np.ones_like)


@implements(np.arange)
def arange(*bounds: Any, dtype: Any = None) -> Any:
    if len(bounds) > 3 or not all(isinstance(bound, int | np.integer) for bound in bounds):
        found = call_on_known(
            "np.arange up to an array's value", np.arange, bounds, {"dtype": dtype}
        )
        return fresh(tensor_of(found))
    start, stop = map(to_size, bounds[:2] if len(bounds) > 1 else (0, *bounds))
    step = operator.index(bounds[2]) if len(bounds) > 2 else 1
    if not step:
        raise invalid("np.arange's step cannot be zero.", kind=ZeroDivisionError)
    distance = stop - start if step > 0 else start - stop
    positions = views.iota(maximum(distance + abs(step) - 1, 0) // abs(step))
    if (start, step) != (0, 1):
        positions = positions * step + start
    return fresh(maps.cast(positions, _dtype(dtype, int)))


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, *, dtype: Any = None
) -> Any:
    work = promote(start, stop, 0.0).numpy
    first, last = (asarray(bound, work) for bound in (start, stop))
    span, count = last - first, from_size(to_size(num))
    steps = arange(count, dtype=work).reshape((count,) + (1,) * span.ndim)
    points = steps * (span / max(count - 1 if endpoint else count, 1)) + first
    if endpoint and count > 1:
        points[-1] = last
    integral = dtype is not None and np.dtype(dtype).kind in "iu"
    return asarray(np.floor(points) if integral else points, dtype)


def _offsets(rows: Any, columns: Any) -> Any:
    """How far above the diagonal each element is."""
    return arange(rows if columns is None else columns) - arange(rows)[:, None]


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return (_offsets(N, M) == k).astype(dtype)


@implements(np.identity)
def identity(n: Any, dtype: Any = None) -> Any:
    return eye(n, dtype=dtype or float)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return (_offsets(N, M) <= k).astype(dtype)


def _where_offset(m: Any, keep: Any) -> Any:
    m = tracer_of(m)
    return np.where(keep(_offsets(m.shape[-2:][0], m.shape[-1])), m, m.dtype.type(0))


implements(np.tril)(lambda m, k=0: _where_offset(m, lambda offsets: offsets <= k))
implements(np.triu)(lambda m, k=0: _where_offset(m, lambda offsets: offsets >= k))


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Any:
    if v.ndim != 1:
        return np.diagonal(v, k)
    shift = operator.index(k)
    row = np.pad(v, (max(shift, 0), max(-shift, 0)))
    return _where_offset(row, lambda offsets: offsets == shift)


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    if np.ndim(a) != 2 or np.ndim(val) > 1:
        raise unsupported(hints.missing("np.fill_diagonal of anything but a matrix"))
    value = asarray(val, dtype_of(a))
    along = arange(from_size(minimum(*tracer_of(a).tensor.shape)))
    a[along, along] = np.take(value, along, mode="wrap") if value.ndim else value
