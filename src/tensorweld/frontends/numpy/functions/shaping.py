"""Functions that give views in NumPy, and so give views here."""

import operator
from itertools import pairwise
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import tensor_of, tracer_of, view_of
from tensorweld.frontends.numpy.tracing.scalars import (
    from_size,
    to_axes,
    to_axis,
    to_shape,
    to_size,
)
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape
from tensorweld.ops import views, windows
from tensorweld.ops.shapes import broadcast_shapes, normalize_axes, normalize_axis


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that applies `item` to one axis."""
    return (*[slice(None)] * axis, item)


def _reshaped(x: Tracer, shape: Shape, keeps_gaps: bool = True) -> Tracer:
    """A view if NumPy's surely is one. Otherwise a write that would tell is refused."""
    source, result = x.tensor, views.reshape(x.tensor, shape)
    old, new = ([size for size in y.shape if size != 1] for y in (source, result))
    is_view = x.layout is Layout.DENSE or (keeps_gaps and old == new)

    def require(sure: bool) -> None:
        if not sure:
            raise unsupported(
                "this write may or may not show through a reshape, depending on how NumPy lays "
                "the array out. Reshape a copy: x.copy().reshape(...)."
            )

    def read(whole: Tensor) -> Tensor:
        require(is_view or whole is source)
        return result if whole is source else views.reshape(whole, result.shape)

    def write(whole: Tensor, part: Tensor) -> Tensor:
        require(is_view)
        return views.reshape(part, source.shape)

    return view_of(x, read, write, x.layout)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    if order == "F":
        return reshape(np.transpose(a), tuple(map(from_size, to_shape(shape)))[::-1]).T
    if order != "C" and tracer_of(a).layout is Layout.UNKNOWN:
        raise unsupported(f"order={order!r} depends on the memory layout. Write 'C' or 'F'.")
    return _reshaped(tracer_of(a), to_shape(shape))


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    x = tracer_of(a)
    if order != "C":
        return reshape(x, (x.size,), order)
    return _reshaped(x, (x.tensor.size,), keeps_gaps=False)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Any:
    return _reshaped(tracer_of(a), views.expand_dims(tensor_of(a), to_axes(axis)).shape)


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    x, equal = tracer_of(a), active_trace().equal
    shape = x.tensor.shape
    if axis is None:
        axis = [place for place, size in enumerate(shape) if equal(size, 1)]
    dropped = normalize_axes(to_axes(axis), x.ndim)
    if not all(equal(shape[place], 1) for place in dropped):
        raise invalid(f"only an axis of size 1 can be squeezed, and the shape is {shape}.")
    return _reshaped(x, views.squeeze(x.tensor, dropped).shape)


def _at_least(function: Any, padding: dict[int, tuple[int, ...]]) -> None:
    @implements(function)
    def at_least(*arrays: Any) -> Any:
        results = tuple(expand_dims(a, padding.get(np.ndim(a), ())) for a in arrays)
        return results[0] if len(results) == 1 else results


_at_least(np.atleast_1d, {0: (0,)})
_at_least(np.atleast_2d, {0: (0, 1), 1: (0,)})
_at_least(np.atleast_3d, {0: (0, 1, 2), 1: (0, 2), 2: (2,)})


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    x = tracer_of(a)
    given = reversed(range(x.ndim)) if axes is None else to_axes(axes)
    order = [normalize_axis(axis, x.ndim) for axis in given]
    return view_of(
        x,
        lambda whole: views.transpose(whole, order),
        lambda whole, part: views.transpose(part, views.inverse_order(order)),
        x.layout if order == sorted(order) else Layout.UNKNOWN,
    )


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Any:
    order = list(range(np.ndim(a)))
    first, second = to_axis(axis1, len(order)), to_axis(axis2, len(order))
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Any:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    rank = np.ndim(a)
    sources, targets = ([to_axis(x, rank) for x in to_axes(axes)] for axes in (source, destination))
    order = [axis for axis in range(rank) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return transpose(a, order)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = normalize_axes(None if axis is None else to_axes(axis), m.ndim)
    return m[tuple(slice(None, None, -1 if place in axes else 1) for place in range(m.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    for _ in range(k % 4):
        m = swapaxes(flip(m, axes[1]), *axes)
    return m


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    sizes = to_shape(shape)
    return view_of(tracer_of(array), lambda x: views.broadcast_to(x, sizes), None, Layout.ORDERED)


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any) -> Any:
    shape = tuple(map(from_size, broadcast_shapes(*(tensor_of(a).shape for a in arrays))))
    return tuple(broadcast_to(a, shape) for a in arrays)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    place = to_axis(axis, ary.ndim)
    size = ary.shape[place]
    if np.iterable(indices_or_sections):
        bounds = [0, *indices_or_sections, size]
    else:
        count = operator.index(indices_or_sections)
        if count < 1:
            raise invalid(f"an array cannot be split into {count} parts.")
        each, spare = size // count, int(size % count)
        bounds = [part * each + min(part, spare) for part in range(count + 1)]
    return [ary[along(place, slice(start, stop))] for start, stop in pairwise(bounds)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    size = ary.shape[to_axis(axis, ary.ndim)]
    if not np.iterable(indices_or_sections) and size % indices_or_sections:
        raise invalid(f"{size} does not split into {indices_or_sections} equal parts.")
    return array_split(ary, indices_or_sections, axis)


implements(np.hsplit)(lambda ary, sections: split(ary, sections, min(1, ary.ndim - 1)))
implements(np.vsplit)(lambda ary, sections: split(ary, sections, 0))
implements(np.dsplit)(lambda ary, sections: split(ary, sections, 2))


@implements(getattr(np, "unstack", None))
def unstack(x: Any, *, axis: Any = 0) -> Any:
    return tuple(moveaxis(x, axis, 0))


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    shift = operator.index(offset)
    x = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-shift, 0) :, max(shift, 0) :]
    count = to_size(min(x.shape[-2:]))

    def read(whole: Tensor) -> Tensor:
        square = views.narrow(views.narrow(whole, -1, 0, count), -2, 0, count)
        flat = views.reshape(square, (*square.shape[:-2], count * count))
        step = active_trace().pin_size(count) + 1
        return views.narrow(flat, -1, 0, count, step)

    return view_of(x, read, None, Layout.UNKNOWN)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    lengths = to_shape(window_shape)
    axes = [to_axis(a, x.ndim) for a in (range(x.ndim) if axis is None else to_axes(axis))]

    def read(whole: Tensor) -> Tensor:
        for place, length in zip(axes, lengths, strict=True):
            whole = windows.along(whole, place, length)
        return whole

    return view_of(x, read, None, Layout.UNKNOWN)
