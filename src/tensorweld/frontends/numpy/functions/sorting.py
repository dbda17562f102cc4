"""Sorting, and what is found through it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.raising import require_elements
from tensorweld.frontends.numpy.functions.reducing import axes_of, flat_or_along
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid
from tensorweld.frontends.numpy.tracing.operands import (
    dtype_of,
    fresh,
    promote,
    promoted,
    tensor_of,
    tracer_of,
)
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import is_weak
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import product
from tensorweld.ops import indexing, maps, reductions, views
from tensorweld.ops import math as derived


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return fresh(indexing.sort(*flat_or_along(a, axis)), a)


@implements(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return fresh(reductions.argsort(*flat_or_along(a, axis)))


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    """A sorted array is partitioned at every position."""
    return sort(a, axis)


@implements(np.argpartition)
def argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    return argsort(a, axis)


def _order_statistic(a: Any, axis: Any, keepdims: Any, pick: Callable[[Any], Any]) -> Any:
    """`pick` gets the reduced axes as one sorted first axis, and may put axes of its own there."""
    x = tensor_of(a)
    axes = axes_of(axis, x.rank)
    require_elements(x, axes, "a quantile")
    kept = [other for other in range(x.rank) if other not in axes]
    count = product(x.shape[other] for other in axes)
    rows = views.reshape(views.transpose(x, [*kept, *axes]), [*(x.shape[k] for k in kept), count])
    ordered = np.moveaxis(fresh(indexing.sort(rows, -1)), -1, 0)
    found = pick(ordered)
    if x.dtype.is_float:
        found = np.where(np.isnan(ordered[-1]), np.nan, found)[()]
    return np.expand_dims(found, [axis - x.rank for axis in axes]) if keepdims else found


@implements(np.median)
def median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    def middle(ordered: Any) -> Any:
        count = ordered.shape[0]
        return np.mean(ordered[(count - 1) // 2 : count // 2 + 1], axis=0)

    return _order_statistic(a, axis, keepdims, middle)


@implements(np.quantile)
def quantile(a: Any, q: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    fraction = tracer_of(q).astype(np.float64)
    wanted = fraction.known(lambda: hints.missing("np.quantile at fractions that are data"))
    if not ((wanted >= 0) & (wanted <= 1)).all():
        raise invalid("quantiles lie between 0 and 1, and percentiles between 0 and 100.")
    dtype = promote(a, q, 0.0).numpy

    def between(ordered: Any) -> Any:
        last = ordered.shape[0] - 1
        if dtype_of(q).kind in "iu":  # The two ends are picked, and keep their dtype.
            return ordered[tracer_of(q) * last]
        position = fraction * last
        below = np.floor(position).astype(np.int64)
        values = ordered.astype(promote(a, 0.0).numpy)
        low, high = values[below], values[np.minimum(below + 1, last)]
        share = np.reshape(position - below, fraction.shape + (1,) * (ordered.ndim - 1))
        gap, share = high - low, share.astype(dtype)
        return np.where(share < 0.5, low + gap * share, high - gap * (1 - share))[()]

    return _order_statistic(a, axis, keepdims, between)


@implements(np.percentile)
def percentile(a: Any, q: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return quantile(a, q / 100 if is_weak(q) else tracer_of(q) / 100, axis, keepdims=keepdims)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """A binary search, unrolled for the length of `a`."""
    table, x = promoted(tracer_of(a), tracer_of(v))
    if table.rank != 1 or side not in ("left", "right"):
        raise invalid("searchsorted takes a one-dimensional array, and 'left' or 'right'.")
    size = active_trace().pin_size(table.shape[0])
    found = views.full(x.shape, 0, DType.INT64)
    for bit in reversed(range(size.bit_length())):
        further = found + (1 << bit)
        probe = indexing.take(table, further - 1, 0, clamp=True)
        if side == "left":
            passed = (probe < x) | (derived.isnan(x) & ~derived.isnan(probe))
        else:
            passed = (probe <= x) | derived.isnan(x)
        found = maps.where(passed & (further <= size), further, found)
    return fresh(found)
