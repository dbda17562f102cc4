"""Functions that gather elements into a new array: joining, repeating and taking."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.indexing import index_tensor
from tensorweld.frontends.numpy.functions.shaping import (
    along,
    broadcast_arrays,
    expand_dims,
    ravel,
    reshape,
)
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    element_type,
    fresh,
    holds_traced,
    promote,
    tensor_of,
    tracer_of,
)
from tensorweld.frontends.numpy.tracing.scalars import (
    from_size,
    plain,
    to_axes,
    to_axis,
    to_shape,
    to_size,
)
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size
from tensorweld.ops import indexing, maps, repeating, views
from tensorweld.ops import math as derived
from tensorweld.ops.shapes import normalize_axis


@implements(np.meshgrid)
def meshgrid(*vectors: Any, indexing: str = "xy", sparse: Any = False) -> Any:
    places = list(range(len(vectors)))
    if indexing == "xy" and len(vectors) > 1:
        places[:2] = 1, 0
    grids = [
        reshape(vector, [np.size(vector) if axis == place else 1 for axis in range(len(places))])
        for vector, place in zip(vectors, places, strict=True)
    ]
    return tuple(grid.copy() for grid in (grids if sparse else broadcast_arrays(*grids)))


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    parts = [tracer_of(a) if axis is not None else ravel(a) for a in arrays]
    result = promote(*parts) if dtype is None else element_type(dtype)
    joined = views.concat([tensor_of(part, result) for part in parts], plain(axis) or 0)
    return fresh(joined, *parts)


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Any:
    return concatenate([expand_dims(a, axis) for a in arrays], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [np.atleast_1d(tracer_of(a)) for a in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None) -> Any:
    return concatenate([np.atleast_2d(tracer_of(a)) for a in tup], 0, dtype=dtype)


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return concatenate([np.atleast_3d(tracer_of(a)) for a in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    return concatenate([a if np.ndim(a) > 1 else reshape(a, (np.size(a), 1)) for a in tup], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([arr, values], axis)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    return fresh(repeating.tile(tensor_of(A), to_shape(reps)))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x = tensor_of(ravel(a) if axis is None else a)
    place = to_axis(0 if axis is None else axis, x.rank)
    size = x.shape[place]
    if np.ndim(repeats):
        if type(repeats) is Tracer:
            repeats = repeats.known(lambda: hints.missing("np.repeat with counts that are data"))
        sources = np.repeat(np.arange(from_size(size)), repeats)
        return fresh(indexing.take(x, tensor_of(sources), place))
    return fresh(repeating.repeat(x, place, to_size(repeats)))


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), np.shape(a))
    x, axes = tracer_of(a), to_axes(axis)
    shifts = list(shift) if np.iterable(shift) else [shift]
    count = max(len(axes), len(shifts))
    for amount, place in zip(cycled(shifts, count), cycled(axes, count), strict=True):
        place = normalize_axis(place, x.ndim)
        size = x.shape[place]
        if size == 0:
            continue
        if holds_traced(amount):
            positions = fresh(views.iota(to_size(size)))
            x = take(x, (positions - amount) % size, place)
        else:
            cut = -amount if abs(amount) <= size else -amount % size
            parts = x[along(place, slice(cut, None))], x[along(place, slice(cut))]
            x = concatenate(parts, place)
    return np.copy(x)


def cycled(items: Sequence[Any], count: int) -> Sequence[Any]:
    return list(items) * count if len(items) == 1 else items


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    x = tensor_of(ravel(a) if axis is None else a)
    place, index = to_axis(0 if axis is None else axis, x.rank), index_tensor(indices)
    if mode == "wrap":
        wide = maps.cast(index, DType.INT64)
        index = derived.mod(wide, x.shape[place])
    return fresh(indexing.take(x, index, place, clamp=mode == "clip"))


def _along_key(arr: Any, indices: Any, axis: Any) -> tuple[Any, ...]:
    if np.ndim(indices) != arr.ndim:
        raise invalid(f"the indices have {np.ndim(indices)} axes, but the array has {arr.ndim}.")
    key = [fresh(views.iota(size, arr.ndim - 1 - n)) for n, size in enumerate(arr.tensor.shape)]
    key[to_axis(axis, arr.ndim)] = indices
    return tuple(key)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x = tensor_of(ravel(arr) if axis is None else arr)
    return fresh(indexing.take_along_axis(x, index_tensor(indices), plain(axis) or 0), arr, indices)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        put(arr, indices, np.broadcast_to(tracer_of(values), np.shape(indices)))
    else:
        _target(arr)[_along_key(arr, indices, axis)] = values


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    x, index = _target(a).tensor, index_tensor(ind)
    index = views.reshape(maps.cast(index, DType.INT64), [index.size])
    if mode not in ("raise", "wrap", "clip"):
        raise invalid(f"mode is 'raise', 'wrap' or 'clip', not {mode!r}.")
    if np.size(v):
        index = derived.mod(index, x.size) if mode == "wrap" else index
        flat, values = views.reshape(x, [x.size]), _repeated_to(v, index.size, x.dtype)
        flat = indexing.scatter(flat, values, [index], (None,), clamp=mode == "clip")
        a.assign(views.reshape(flat, x.shape))


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    x = _target(a).tensor
    if np.size(values):
        chosen = views.reshape(tensor_of(mask, DType.BOOL), x.shape)
        new = views.reshape(_repeated_to(values, x.size, x.dtype), x.shape)
        a.assign(maps.where(chosen, new, x))


def _target(array: Any) -> Tracer:
    if type(array) is not Tracer:
        raise unsupported(hints.untraced_target())
    return array


def _repeated_to(values: Any, count: Size, dtype: DType) -> Tensor:
    x = tensor_of(values, dtype)
    x = views.reshape(x, [x.size])
    if x.size in (1, count):
        return views.broadcast_to(x, [count])
    return indexing.take(x, derived.mod(views.iota(count), x.size), 0, clamp=True)
