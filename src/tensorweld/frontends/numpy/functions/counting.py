"""Counts and histograms."""

from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions import making
from tensorweld.frontends.numpy.functions.raising import differ, require
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid
from tensorweld.frontends.numpy.tracing.operands import (
    call_on_known,
    fresh,
    tensor_of,
    tracer_of,
)
from tensorweld.frontends.numpy.tracing.scalars import to_size
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size
from tensorweld.ops import indexing, views


def _tally(places: Any, weights: Any, length: Size) -> Any:
    dtype = DType.INT64 if weights is None else DType.FLOAT64
    index = tensor_of(places, DType.INT64)
    terms = views.broadcast_to(tensor_of(1 if weights is None else weights, dtype), index.shape)
    zeros = views.full((length,), 0, dtype)
    return fresh(indexing.scatter(zeros, terms, [index], (None,), "add", clamp=True))


def _require_alike(a: Any, weights: Any) -> None:
    shapes = [tensor_of(x).shape for x in (a, weights) if x is not None]
    if len(shapes[0]) != len(shapes[-1]) or any(map(differ, shapes[0], shapes[-1])):
        raise invalid("the weights must have the shape of what is counted.")


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    x = tracer_of(x)
    if x.ndim != 1 or x.dtype.kind not in "biu" or x.dtype == np.uint64 or minlength < 0:
        return call_on_known("this np.bincount", np.bincount, (x, weights, minlength), {})
    _require_alike(x, weights)
    x = x.astype(np.int64)
    require(x.min(initial=0) >= 0, "np.bincount takes no negative numbers")
    length = np.maximum(x.max(initial=-1) + 1, minlength)
    return _tally(x, weights, active_trace().measured(tensor_of(length), "bins"))


def _even_edges(x: Any, bins: Any, bounds: Any) -> Any:
    if bounds is None:
        low, high = (x.min(), x.max()) if x.size else (0, 1)
    else:
        low, high = bounds
        require(low <= high, "the range of a histogram cannot be falling")
    require(np.isfinite(low) & np.isfinite(high), "the range of a histogram must be finite")
    dtype = np.result_type(low, high, x)
    dtype = np.dtype(float) if dtype.kind in "iu" else dtype
    same = low == high
    low, high = (np.where(same, y + n, y + 0.0)[()] for y, n in ((low, -0.5), (high, 0.5)))
    edges = making.linspace(low, high, bins + 1, dtype=dtype)
    require(edges[:-1] < edges[1:], "the range is too narrow for so many bins")
    return edges


def _even_places(x: Any, edges: Any, bins: Any) -> Any:
    """Rounding can put the estimate one bin off."""
    estimate = (x - edges[0]) / (edges[-1] - edges[0]) * bins
    places = np.clip(np.where(estimate > 0, estimate, 0), 0, bins - 1).astype(np.int64)
    start, end = (np.take(edges, at, mode="clip") for at in (places, places + 1))
    return places - (x < start) + (x >= end)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    x, is_even = tracer_of(a), not np.ndim(bins)
    is_plain = x.dtype.kind in "iu" or x.dtype in (np.float32, np.float64)
    is_plain &= weights is None or tracer_of(weights).dtype.kind == "f"
    if not is_plain or isinstance(bins, str | float) or np.ndim(bins) > 1 or (is_even and bins < 1):
        return call_on_known(
            "this np.histogram", np.histogram, (a, bins, range, density, weights), {}
        )
    _require_alike(x, weights)
    x = x.ravel()
    if is_even:
        edges = _even_edges(x, bins, range)
        x = x.astype(edges.dtype)
        places = _even_places(x, edges, bins)
    else:
        edges = tracer_of(bins).copy()
        require(~(edges[:-1] > edges[1:]), "the edges of the bins cannot fall")
        places, bins = np.searchsorted(edges, x, "right") - 1, edges.shape[0] - 1
    is_inside = (x >= edges[0]) & (x <= edges[-1])
    places = np.where(is_inside, np.minimum(places, bins - 1), bins)
    flat = None if weights is None else tracer_of(weights).ravel()
    counts = _tally(places, flat, to_size(bins) + 1)[:-1]
    counts = counts.astype(counts.dtype if flat is None else flat.dtype)
    return (counts / np.diff(edges).astype(float) / counts.sum() if density else counts), edges
