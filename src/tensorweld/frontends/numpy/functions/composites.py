"""Functions of NumPy and SciPy that are a few lines of the functions that are traced already."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.raising import converted, require
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    call_on_known,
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
        if obj.dtype == np.bool_ and obj.ndim == 1:
            return x[(slice(None),) * (axis % x.ndim) + (~obj,)]
        obj = obj.known(lambda: hints.missing("np.delete at places that are data"))
    return np.take(x, np.delete(np.arange(operator.index(x.shape[axis])), obj), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    x, axis = (np.ravel(tracer_of(arr)), 0) if axis is None else (tracer_of(arr), axis)
    x, new = np.moveaxis(x, axis, 0), Tracer(converted(values, tensor_of(x).dtype))
    new = new.reshape((1,) * (x.ndim - new.ndim) + new.shape)
    is_one_place = not (isinstance(obj, slice) or np.ndim(obj))
    new = np.moveaxis(np.moveaxis(new, 0, axis) if is_one_place else new, axis, 0)
    if is_one_place:
        require((-x.shape[0] <= obj) & (obj <= x.shape[0]), "the index is out of range", IndexError)
        parts = x[:obj], np.broadcast_to(new, (new.shape[0], *x.shape[1:])), x[obj:]
        return np.moveaxis(np.concatenate(parts), 0, axis)
    length, count = operator.index(x.shape[0]), operator.index(new.shape[0])
    arguments = np.arange(length), obj, length + np.arange(count)
    sources = call_on_known("np.insert at places that are data", np.insert, arguments, {})
    joined = np.concatenate([x, np.broadcast_to(new, (count, *x.shape[1:]))])
    return np.moveaxis(joined[sources], 0, axis)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = math.tau) -> Any:
    if not (isinstance(period, float) and tracer_of(p).dtype.kind == "f"):
        return call_on_known("this np.unwrap", np.unwrap, (p, discont, axis), {"period": period})
    x, half = np.moveaxis(tracer_of(p), axis, -1), period / 2
    steps = np.diff(x)
    wrapped = np.mod(steps + half, period) - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    turns = np.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    return np.moveaxis(np.concatenate([x[..., :1], x[..., 1:] + turns.cumsum(-1)], -1), -1, axis)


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
