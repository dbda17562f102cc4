"""Sorting, and what is found through it."""

import math
from functools import partial
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.raising import require, require_elements
from tensorweld.frontends.numpy.functions.reducing import axes_of, flat_or_along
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
from tensorweld.frontends.numpy.tracing.scalars import from_size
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


class _Ranked:
    """The reduced axes as one sorted first axis. With `skips`, NaN is left out of the count."""

    def __init__(self, a: Any, axis: Any, skips: bool) -> None:
        x = tensor_of(a)
        self._axes = axes = axes_of(axis, x.rank)
        require_elements(x, axes, "a quantile")
        kept = [other for other in range(x.rank) if other not in axes]
        shape = [*(x.shape[k] for k in kept), product(x.shape[other] for other in axes)]
        rows = views.reshape(views.transpose(x, [*kept, *axes]), shape)
        self.count: Any = from_size(shape[-1])
        self._rank, self._is_void = x.rank, None
        if x.dtype.is_float:  # A sort is much quicker without NaN.
            is_nan = derived.isnan(rows)
            rows, missing = maps.where(is_nan, math.inf, rows), np.sum(fresh(is_nan), -1)
            self._is_void = missing == self.count if skips else missing > 0
            self.count = np.maximum(self.count - missing, 1) if skips else self.count
        self._ordered = np.moveaxis(fresh(indexing.sort(rows, -1)), -1, 0)
        self.row_rank = len(kept)

    def at(self, places: Any) -> Any:
        """An array of places ends in an axis for each of the rows' own."""
        lead = np.shape(places)[: np.ndim(places) - self.row_rank]
        flat = np.reshape(places, (math.prod(lead), *np.shape(places)[len(lead) :]))
        found = np.take_along_axis(self._ordered, flat, 0)
        return found.reshape((*lead, *found.shape[1:]))

    def finished(self, found: Any, keepdims: Any) -> Any:
        if self._is_void is not None:
            found = np.where(self._is_void, np.nan, found)[()]
        return np.expand_dims(found, [n - self._rank for n in self._axes]) if keepdims else found


def _median(skips: bool, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    ranked = _Ranked(a, axis, skips)
    below, above = (ranked.count - 1) // 2, ranked.count // 2
    places = np.stack([tracer_of(below), tracer_of(above)])
    pair = ranked.at(places if places.ndim > 1 else places.reshape(2, *[1] * ranked.row_rank))
    return ranked.finished(np.where(ranked.count % 2, pair[0], np.mean(pair, 0))[()], keepdims)


def _quantile(skips: bool, a: Any, q: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    fraction, ranked = tracer_of(q).astype(np.float64), _Ranked(a, axis, skips)
    is_valid = (fraction >= 0) & (fraction <= 1)
    require(is_valid, "quantiles lie between 0 and 1, and percentiles between 0 and 100")
    last = ranked.count - 1
    position = np.reshape(np.clip(fraction, 0, 1), fraction.shape + (1,) * ranked.row_rank) * last
    below = np.floor(np.nan_to_num(position)).astype(np.int64)
    if dtype_of(q).kind in "iu":  # The two ends are picked, and keep their dtype.
        return ranked.finished(ranked.at(below), keepdims)
    dtype = promote(a, 0.0).numpy
    low, high = (ranked.at(x).astype(dtype) for x in (below, np.minimum(below + 1, last)))
    gap, share = high - low, (position - below).astype(promote(a, q, 0.0).numpy)
    found = np.where(share < 0.5, low + gap * share, high - gap * (1 - share))[()]
    return ranked.finished(found, keepdims)


def _percentile(skips: bool, a: Any, q: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    fraction = q / 100 if is_weak(q) else tracer_of(q) / 100
    return _quantile(skips, a, fraction, axis, keepdims=keepdims)


for _name, _statistic in ("median", _median), ("quantile", _quantile), ("percentile", _percentile):
    implements(getattr(np, _name))(partial(_statistic, False))
    implements(getattr(np, f"nan{_name}"))(partial(_statistic, True))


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
