"""Functions of NumPy and SciPy that are a few lines of the functions that are traced already."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    fresh,
    inexact,
    promoted,
    tensor_of,
    tracer_of,
)
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ops import maps

_MOST_ROWS = 256


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Any:
    given = [tracer_of(m) for m in (x, y) if m is not None]
    covariance = np.cov(np.vstack([m if rowvar else m.T for m in given]))
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    edges, side = tracer_of(bins), "left" if right else "right"
    rising = np.searchsorted(edges, x, side)  # type: ignore[call-overload]
    if len(edges) < 2:
        return rising
    falling = len(edges) - np.searchsorted(edges[::-1], x, side)  # type: ignore[call-overload]
    return np.where(edges[0] <= edges[-1], rising, falling)[()]


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = (np.ravel(arr), 0) if axis is None else (arr, axis)
    if type(obj) is Tracer:
        obj = obj.known(hints.mask)
    return np.take(x, np.delete(np.arange(operator.index(x.shape[axis])), obj), axis)


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(part: Any) -> int:
        return 1 + depth(part[0]) if type(part) is list else 0

    def rank(part: Any) -> int:
        return max(map(rank, part)) if type(part) is list else np.ndim(part)

    def join(part: Any, levels: int) -> Any:
        if (type(part) is list) != (levels > 0):
            raise invalid("the lists given to np.block must all be nested equally deep.")
        if levels:
            return np.concatenate([join(inner, levels - 1) for inner in part], -levels)
        return tracer_of(part)[(None,) * (result_rank - np.ndim(part))].copy()

    result_rank = max(depth(arrays), rank(arrays))
    return join(arrays, depth(arrays))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    sizes = tuple(shape) if np.iterable(shape) else (shape,)
    total = math.prod(sizes)
    # Reading a range refuses an index that is too large, and a negative one is made so.
    flat = tracer_of(indices).astype(np.int64)
    rest = np.take(np.arange(total, like=flat), np.where(flat < 0, total, flat))[()]
    found = []
    for size in reversed(sizes):
        rest, position = divmod(rest, size)
        found.append(position)
    return tuple(reversed(found))


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kw: Any) -> Any:
    """Unrolled, like the Python loop that it is in NumPy."""
    rows = np.moveaxis(arr, axis, -1)
    outer, axis = tuple(map(operator.index, rows.shape[:-1])), axis % arr.ndim
    if np.prod(outer) > _MOST_ROWS:
        raise unsupported(
            f"np.apply_along_axis would repeat the function's code {np.prod(outer)} times. "
            "Write it for the whole array, with axis= in its reductions."
        )
    results = [tracer_of(func1d(rows[at], *args, **kw)) for at in np.ndindex(outer)]
    inner = results[0].shape
    joined = np.stack([x.astype(results[0].dtype) for x in results]).reshape(outer + inner)
    return np.moveaxis(joined, range(len(outer), joined.ndim), range(axis, axis + len(inner)))


def join_columns(parts: Sequence[Any]) -> Any:
    """`np.c_`."""
    return np.concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in parts], -1)


def _finite_peak(x: Any, axis: Any) -> Any:
    """What to take off before `exp`. It cancels, so it has no gradient."""
    peak = np.max(x, axis, keepdims=True, initial=-np.inf)
    return fresh(maps.stop_gradient(tensor_of(np.where(np.isfinite(peak), peak, 0))))


def log_total(a: Any, axis: Any = None, b: Any = None, keepdims: Any = False) -> Any:
    """`scipy.special.logsumexp`, and `np.logaddexp.reduce`."""
    if b is not None:
        a, b = np.broadcast_arrays(*map(Tracer, promoted(a, b)))
    x = inexact(a)
    peak = _finite_peak(x if b is None else np.where(b == 0, -np.inf, x), axis)
    powers = np.exp(x - peak)
    if b is not None:  # A weight of 0 drops any term, and still has a derivative.
        powers = b * np.where(b == 0, np.nan_to_num(powers), powers)
    total = np.log(powers.sum(axis, keepdims=True)) + peak
    return total if keepdims else np.squeeze(total, axis)[()]


def _softmax(x: Any, axis: Any = None) -> Any:
    x = tracer_of(x)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = (x := inexact(x)) - _finite_peak(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


implements(log_total)(log_total)  # As `ufuncs` looks up each `reduce`.
SCIPY: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": log_total,
}
