"""Reductions, statistics, scans and norms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.raising import differ, require, require_elements
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    dtype_of,
    element_type,
    fit,
    fresh,
    inexact,
    tensor_of,
    tracer_of,
)
from tensorweld.frontends.numpy.tracing.scalars import plain, to_axes, to_axis
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ops import maps, reductions, views
from tensorweld.ops import math as derived
from tensorweld.ops.maps import cast
from tensorweld.ops.shapes import normalize_axes


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    return normalize_axes(None if axis is None else to_axes(axis), rank)


def _result_type(function: Callable[..., Any], a: Any, dtype: Any) -> DType:
    """NumPy's own answer: sums of small integers widen, and their means are float64."""
    return element_type(function(np.ones((1, 1), dtype_of(a)), axis=0, dtype=dtype).dtype)


def _masked(x: Tensor, where: Any, neutral: float) -> Tensor:
    if where is True:
        return x
    return maps.where(fit(tensor_of(where, DType.BOOL), x.shape), x, neutral)


def _total(function: Any, reduce: Any, on_bools: Any, combine: np.ufunc) -> None:
    @implements(function)
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        result = _result_type(function, a, dtype)
        x = _masked(cast(tensor_of(a, result), result.widened), where, combine.identity)
        y = (on_bools if result is DType.BOOL else reduce)(x, axes_of(axis, x.rank), bool(keepdims))
        out = fresh(cast(y, result), a)
        return out if initial is None else combine(out, fresh(tensor_of(initial, result)))


def _extreme(functions: tuple[Any, ...], reduce: Any, combine: Any, neutral: str) -> None:
    @implements(*functions)
    def extreme(
        a: Any, axis: Any = None, *, keepdims: Any = False, initial: Any = None, where: Any = True
    ) -> Any:
        x = tensor_of(a)
        axes = axes_of(axis, x.rank)
        if initial is None and where is not True:
            raise invalid(f"{functions[0].__name__} with where= needs initial= too.")
        if initial is None:
            require_elements(x, axes, functions[0].__name__)
        y = reduce(_masked(x, where, getattr(x.dtype, neutral)), axes, bool(keepdims))
        return fresh(y if initial is None else combine(y, tensor_of(initial, x.dtype)), a)


def _logical(function: Any, reduce: Any, neutral: bool) -> None:
    @implements(function)
    def logical(a: Any, axis: Any = None, *, keepdims: Any = False, where: Any = True) -> Any:
        x = _masked(tensor_of(a, DType.BOOL), where, neutral)
        return fresh(reduce(x, axes_of(axis, x.rank), bool(keepdims)), a)


def flat_or_along(a: Any, axis: Any, dtype: DType | None = None) -> tuple[Tensor, int]:
    """A tensor and one axis of it. No axis means the flattened array."""
    x = tensor_of(a, dtype)
    if axis is None or not x.rank:
        return views.reshape(x, (x.size,)), 0
    [position] = axes_of(axis, x.rank)
    return x, position


def _position(function: Any, find: Any) -> None:
    @implements(function)
    def position(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        x, along = flat_or_along(a, axis)
        require_elements(x, (along,), function.__name__)
        y = find(x, along, bool(keepdims))
        return fresh(views.reshape(y, (1,) * np.ndim(a)) if axis is None and keepdims else y)


def _scan(function: Any, scan: Any) -> None:
    @implements(function)
    def running(a: Any, axis: Any = None, dtype: Any = None) -> Any:
        result = _result_type(function, a, dtype)
        x, along = flat_or_along(a, axis, result)
        return fresh(
            cast(scan(cast(x, DType.INT64) if result is DType.BOOL else x, along), result), a
        )


_total(np.sum, reductions.sum, reductions.max, np.add)
_total(np.prod, reductions.prod, reductions.min, np.multiply)
_extreme((np.max, np.amax), reductions.max, maps.maximum, "lowest")
_extreme((np.min, np.amin), reductions.min, maps.minimum, "highest")
_logical(np.any, reductions.max, False)
_logical(np.all, reductions.min, True)
_position(np.argmax, reductions.argmax)
_position(np.argmin, reductions.argmin)
_scan(np.cumsum, reductions.cumsum)
_scan(np.cumprod, reductions.cumprod)


def _floats(a: Any, function: Any, dtype: Any) -> tuple[Tensor, DType]:
    result = _result_type(function, a, dtype)
    if not result.is_inexact:
        raise unsupported(f"{function.__name__} needs a float dtype. Use astype on its result.")
    return tensor_of(a, result.widened), result


def _masked_mean(x: Tensor, axes: Any, keepdims: bool, where: Any, ddof: Any = 0) -> Tensor:
    count = reductions.sum(_masked(views.full(x.shape, 1, x.dtype.real), where, 0), axes, keepdims)
    divisor = cast(maps.maximum(count - tensor_of(ddof, count.dtype), 0), x.dtype)
    return reductions.sum(_masked(x, where, 0), axes, keepdims) / divisor


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True
) -> Any:
    x, result = _floats(a, np.mean, dtype)
    axes = axes_of(axis, x.rank)
    if where is True:
        return fresh(cast(reductions.mean(x, axes, bool(keepdims)), result), a)
    return fresh(cast(_masked_mean(x, axes, bool(keepdims), where), result), a)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    correction: Any = None,
) -> Any:
    x, result = _floats(a, np.var, dtype)
    axes, ddof = axes_of(axis, x.rank), plain(ddof if correction is None else correction)
    if where is True:
        return fresh(cast(derived.variance(x, axes, bool(keepdims), float(ddof)), result), a)
    centred = _masked(x - _masked_mean(x, axes, True, where), where, 0)
    return fresh(
        cast(_masked_mean(centred * centred, axes, bool(keepdims), where, ddof), result), a
    )


def _root(total: Any, order: float = 2) -> Any:
    return fresh(derived.norm_root(tensor_of(total), order), total)


@implements(np.std)
def std(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return _root(np.var(tracer_of(a), axis, dtype, **options))


def _skipping_nan(function: Any, reduce: Any) -> None:
    @implements(function)
    def skipping(a: Any, axis: Any = None, *args: Any, where: Any = True, **options: Any) -> Any:
        return reduce(a, axis, *args, where=~np.isnan(a) & where, **options)


def _nan_extreme(function: Any, reduce: Any, neutral: float) -> None:
    @implements(function)
    def skipping(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        if dtype_of(a).kind in "biu":
            return reduce(a, axis, keepdims=keepdims)
        missing = np.isnan(a)
        found = reduce(np.where(missing, neutral, a), axis, keepdims=keepdims)
        return np.where(np.all(missing, axis, keepdims=keepdims), np.nan, found)[()]


def _var_or_nan(a: Any, axis: Any, *args: Any, where: Any, **options: Any) -> Any:
    """With no degrees of freedom left, `nanvar` gives NaN where `var` gives infinity."""
    found = np.var(a, axis, *args, where=where, **options)
    count = np.sum(where, axis, keepdims=options.get("keepdims", False))
    return np.where(count > options.get("correction", options.get("ddof", 0)), found, np.nan)[()]


_skipping_nan(np.nansum, np.sum)
_skipping_nan(np.nanprod, np.prod)
_skipping_nan(np.nanmean, np.mean)
_skipping_nan(np.nanvar, _var_or_nan)
implements(np.nanstd)(lambda *args, **options: _root(np.nanvar(*args, **options)))
_nan_extreme(np.nanmax, np.max, -math.inf)
_nan_extreme(np.nanmin, np.min, math.inf)


def _without_nan(a: Any, neutral: float) -> Any:
    return np.where(np.isnan(a), neutral, a) if dtype_of(a).kind in "fc" else a


def _nan_position(function: Any, find: Any, neutral: float) -> None:
    @implements(function)
    def skipping(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        require(~np.all(np.isnan(a), axis), f"{function.__name__} needs a number in each slice")
        return find(_without_nan(a, neutral), axis, keepdims=keepdims)


_nan_position(np.nanargmax, np.argmax, -math.inf)
_nan_position(np.nanargmin, np.argmin, math.inf)
implements(np.nancumsum)(lambda a, *args, **kw: np.cumsum(_without_nan(a, 0), *args, **kw))
implements(np.nancumprod)(lambda a, *args, **kw: np.cumprod(_without_nan(a, 1), *args, **kw))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(a != 0, axis, keepdims=keepdims)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = tracer_of(a), tracer_of(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *(["f8"] if a.dtype.kind in "biu" else []))
    along = tuple(range(a.ndim)) if axis is None or weights.ndim == a.ndim else to_axes(axis)
    sizes = [a.tensor.shape[to_axis(n, a.ndim)] for n in along]
    if len(sizes) != weights.ndim or any(map(differ, sizes, weights.tensor.shape)):
        kind = TypeError if axis is None else ValueError
        raise invalid("weights need the array's shape, or that of the axes given.", kind=kind)
    spread = weights.reshape(weights.shape + (1,) * (a.ndim - weights.ndim))
    weights = np.moveaxis(spread, range(weights.ndim), along)
    total = np.sum(np.multiply(a, weights, dtype=dtype), axis, keepdims=keepdims)
    scale = np.sum(weights, axis, dtype, keepdims=keepdims)
    require(scale != 0, "weights that sum to zero cannot be normalised", ZeroDivisionError)
    return total / scale


def _vector_norm(x: Any, ord: Any, axis: Any, keepdims: Any) -> Any:
    over = {"axis": axis, "keepdims": keepdims}
    if ord == 2:
        return _root(np.sum(x * x, **over))
    if ord in (math.inf, -math.inf):
        return np.max(abs(x), initial=0, **over) if ord > 0 else np.min(abs(x), **over)
    if ord == 0:
        return np.sum((x != 0).astype(x.dtype), **over)
    return _root(np.sum(abs(x) ** ord, **over), float(ord))


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    return _vector_norm(inexact(x), plain(ord), axis, keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, ord = inexact(x), plain(ord)
    axes = tuple(range(x.ndim)) if axis is None else to_axes(axis)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return _vector_norm(x, 2, axes, keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(x, ord, axes, keepdims)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        found = (np.sum if ord == "nuc" else np.max if ord > 0 else np.min)(values, -1)
        return np.expand_dims(found, axes) if keepdims else found
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise unsupported(hints.missing(f"np.linalg.norm with ord={ord!r} over {len(axes)} axes"))
    sums = np.sum(abs(x), axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)
