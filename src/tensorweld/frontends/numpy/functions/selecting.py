"""Elementwise functions that are not ufuncs, and differences between neighbours."""

import operator
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.shaping import along
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    fresh,
    inexact,
    promote,
    promoted,
    store,
    tensor_of,
    tracer_of,
)
from tensorweld.frontends.numpy.tracing.scalars import to_axes, to_axis
from tensorweld.frontends.numpy.tracing.tracer import is_weak
from tensorweld.ir.dtype import DType
from tensorweld.ops import maps
from tensorweld.ops import math as derived

_MOST_COMPARED = 128
"""`isin` searches a longer table, once it is sorted."""


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2:
        raise invalid("np.where takes a condition and two choices.")
    result = maps.where(tensor_of(condition, DType.BOOL), *promoted(*choices))
    return fresh(result, condition, *choices, is_scalar=False)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = maps.where(tensor_of(condition), choice, result)
    return fresh(result, *condlist, *choicelist, is_scalar=False)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x = tracer_of(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if (kind := x.tensor.dtype).is_integer:  # A Python int past the dtype's range is no bound.
        low = None if low.__class__ is int and low <= kind.lowest else low
        high = None if high.__class__ is int and high >= kind.highest else high
    dtype = promote(x, *(bound for bound in (low, high) if bound is not None))
    bounds = [None if bound is None else tensor_of(bound, dtype) for bound in (low, high)]
    return fresh(derived.clip(tensor_of(x, dtype), *bounds), x, low, high)


@implements(np.round, np.around)
def round_(a: Any, decimals: Any = 0) -> Any:
    x, digits = tracer_of(a), operator.index(decimals)
    if x.tensor.dtype.is_integer and digits >= 0:
        return fresh(x.tensor, x)
    if not digits:
        return np.rint(x)
    scale = 10.0 ** abs(digits)
    return (np.rint(x * scale) / scale if digits > 0 else np.rint(x / scale) * scale).astype(
        x.dtype
    )


implements(np.fix)(lambda x: np.trunc(x))
implements(np.isposinf)(lambda x: np.isinf(x) & (x > 0))
implements(np.isneginf)(lambda x: np.isinf(x) & (x < 0))


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    y = tensor_of(x)
    if y.dtype.is_float:
        largest = float(np.finfo(y.dtype.numpy).max)
        high = tensor_of(largest if posinf is None else posinf, y.dtype)
        low = tensor_of(-largest if neginf is None else neginf, y.dtype)
        finite = maps.where(derived.isinf(y), maps.where(y > 0, high, low), y)
        y = maps.where(derived.isnan(y), tensor_of(nan, y.dtype), finite)
    return fresh(y, x) if copy or tracer_of(x).is_scalar else store(x, y)


@implements(np.sinc)
def sinc(x: Any) -> Any:
    return fresh(derived.sinc(tensor_of(np.pi * tracer_of(x))), x)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    b = (b if is_weak(b) else tracer_of(b)) * 1.0
    close = (abs(np.subtract(a, b)) <= atol + rtol * abs(b)) & np.isfinite(b) | np.equal(a, b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, *args: Any, **options: Any) -> Any:
    return np.all(isclose(a, b, *args, **options))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and np.all(np.equal(a1, a2))


@implements(np.isin)
def isin(element: Any, test_elements: Any, *, invert: Any = False) -> Any:
    x, table = tracer_of(element), np.ravel(tracer_of(test_elements))
    kinds = {x.dtype.kind, table.dtype.kind, np.result_type(x.dtype, table.dtype).kind}
    # int64 and uint64 compare exactly, but have no type in common to be sorted in.
    if "c" in kinds or kinds == {*"iuf"} or table.size <= _MOST_COMPARED:
        found = np.any(x[..., None] == table, axis=-1)
    else:
        found = _last_at_most(np.sort(table), x) == x
    return (~found if invert else found)[...]


def _last_at_most(table: Any, x: Any) -> Any:
    """A binary search, whose steps serve tables of up to 16 times the length too."""
    steps, last, place = 8, table.size - 1, np.zeros_like(x, np.int64)
    while last >= 1 << steps:
        steps += 4
    for step in reversed(range(steps)):
        further = np.minimum(place + (1 << step), last)
        place = np.where(table[further] <= x, further, place)
    return table[place]


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    total = np.zeros_like(tracer_of(x))
    for coefficient in tracer_of(p):
        total = total * x + coefficient
    return total


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (tracer_of(values).astype(np.float64) for values in (x, xp, fp))
    high = np.minimum(np.maximum(np.searchsorted(xp, x, "right"), 1), xp.size - 1)
    low = np.maximum(high - 1, 0)
    start = np.where(x == xp[high], high, low)
    slope = (fp[high] - fp[low]) / (xp[high] - xp[low])
    line, from_high = (slope * (x - xp[knot]) + fp[knot] for knot in (start, high))
    # Beside an infinity, NumPy tries the other end too.
    is_level = (x == xp[start]) | (fp[low] == fp[high]) & (~np.isnan(x) | (low == high))
    inside = np.where(np.isnan(line), np.where(is_level, fp[start], from_high), line)
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return np.where(x > xp[-1], fp[-1] if right is None else right, inside)[()]


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x = tracer_of(a)
    place = to_axis(axis, x.ndim)
    if n and (prepend is not None or append is not None):
        edge = tuple(1 if other == place else size for other, size in enumerate(x.shape))
        parts = [tracer_of(part) for part in (prepend, x, append) if part is not None]
        x = np.concatenate([y if y.ndim else np.broadcast_to(y, edge) for y in parts], place)
    difference = np.not_equal if x.dtype == np.bool_ else np.subtract
    for _ in range(n):
        x = difference(x[along(place, slice(1, None))], x[along(place, slice(-1))])
    return x


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights = np.moveaxis(tracer_of(y), axis, -1)
    if x is not None:
        dx = diff(x) if np.ndim(x) == 1 else diff(np.moveaxis(x, axis, -1))
    return np.sum(dx * (heights[..., 1:] + heights[..., :-1]) / 2.0, axis=-1)


@implements(np.gradient)
def gradient(f: Any, spacing: Any = 1.0, *, axis: Any = None) -> Any:
    """For evenly spaced samples: central differences, and one-sided ones at the ends."""
    x = inexact(f)
    if np.ndim(spacing):
        raise unsupported(hints.missing("np.gradient with uneven spacing"))
    slopes = []
    for given in range(x.ndim) if axis is None else to_axes(axis):
        y = np.moveaxis(x, given, 0)
        ends = (y[[1, -1]] - y[[0, -2]]) / spacing
        parts = [ends[:1], (y[2:] - y[:-2]) / (2.0 * spacing), ends[1:]]
        slopes.append(np.moveaxis(np.concatenate(parts, dtype=x.dtype), 0, given))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)
