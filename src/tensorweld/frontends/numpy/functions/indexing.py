"""`x[key]` and `x[key] = value`: a strided slice, then a gather or scatter on what it leaves."""

import operator
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.numpy.functions.masks import coordinates, require_covers
from tensorweld.frontends.numpy.functions.raising import converted
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import dtype_of, fit, tensor_of, view_of
from tensorweld.frontends.numpy.tracing.scalars import Number, to_size
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Shape, Size, maximum
from tensorweld.ops import indexing, maps, views


class Selection(NamedTuple):
    starts: Shape
    steps: tuple[int, ...]
    counts: Shape
    sliced: Shape
    """The slice's shape once integers have dropped their axes and each None has added one."""
    indices: tuple[Tensor, ...]
    sources: indexing.Sources
    shape: Shape

    def _slice(self, x: Tensor) -> Tensor:
        part = _shown_inside(views.strided_slice(x, self.starts, self.steps, self.counts), x)
        return views.reshape(part, self.sliced)

    def read(self, x: Tensor) -> Tensor:
        part = self._slice(x)
        if not self.indices:
            return part
        return indexing.gather(part, self.indices, self.sources, self.shape)

    def write(self, x: Tensor, part: Tensor, combine: indexing.Combine = "replace") -> Tensor:
        if self.indices:
            part = indexing.scatter(self._slice(x), part, self.indices, self.sources, combine)
        elif combine != "replace":
            part = getattr(maps, combine)(self._slice(x), part)
        part = views.reshape(part, self.counts)
        if self.counts == x.shape and set(self.steps) <= {1}:
            return part
        return _shown_inside(views.place(x, part, self.starts, self.steps), x)


def _shown_inside(result: Tensor, source: Tensor) -> Tensor:
    """Guards or clamping keep a slice in range, so no trip of a loop has to check that."""
    if result is not source and result.node:
        varies = active_trace().varies
        kept = (x for x in result.node.checks if not (varies(x.left) or varies(x.right)))
        result.node.checks = tuple(kept)
    return result


def slice_range(item: slice, size: Size) -> tuple[Size, int, Size]:
    """Start, step and count. Guards settle the clamping, which keeps symbolic sizes simple."""
    trace = active_trace()
    step = 1 if item.step is None else operator.index(item.step)
    if not step:
        raise invalid("a slice's step cannot be zero.")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def larger(a: Size, b: Size) -> Size:
        return a if trace.always(a - b) else b if trace.always(b - a) else maximum(a, b)

    def resolve(given: Any, default: Size) -> Size | Tensor:
        if given is None:
            return default
        if type(given) is Tracer and (known := trace.known_value(given.tensor)) is not None:
            given = known
        if type(given) is not Tracer:
            bound = to_size(given)
            if (is_forward := trace.decide(bound)) is not None:
                return -larger(-bound, -high) if is_forward else larger(bound + size, low)
        if np.ndim(given):
            raise invalid("a slice's bound must be one integer.")
        x = maps.cast(index_tensor(given), DType.INT64)
        return maps.where(x < 0, maps.maximum(x + size, low), maps.minimum(x, high))

    first = resolve(item.start, low if step > 0 else high)
    end = resolve(item.stop, high if step > 0 else low)
    if isinstance(first, Tensor) or isinstance(end, Tensor):
        return _range_from_data(first, end, step)
    count = (larger(end - first if step > 0 else first - end, 0) + abs(step) - 1) // abs(step)
    return first if count != 0 else 0, step, count


def _range_from_data(first: Size | Tensor, end: Size | Tensor, step: int) -> tuple[Size, int, Size]:
    measured = active_trace().measured
    start, stop = as_tensor(first, DType.INT64), as_tensor(end, DType.INT64)
    count = maps.maximum(stop - start if step > 0 else start - stop, 0)
    if abs(step) > 1:
        count = maps.quotient(count + (abs(step) - 1), abs(step))
    if isinstance(first, Tensor):
        first = measured(first if step > 0 else maps.maximum(first, 0), "start")
    return first, step, measured(count, "count")


def _position(item: Any, size: Size) -> Size | None:
    """None if it may be out of range, or count from either end, which only the call can tell."""
    trace, position = active_trace(), to_size(item)
    for candidate in (position, position + size):
        if trace.always(candidate) and trace.always(size - 1 - candidate):
            return candidate
        if trace.decide(position) is not False:
            break
    if trace.varies(position) or trace.varies(size):
        return None
    raise invalid(f"index {position} is out of range for an axis of size {size}.", kind=IndexError)


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or type(item) is slice


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _is_fixed(item: Any) -> bool:
    """An integer that can be part of a slice. Any other is read when the call is made."""
    if type(item) is Number:
        return item.symbolic is not None
    return type(item) is not Tracer and _is_integer(item)


def _is_mask(item: Any) -> bool:
    return not _is_basic(item) and dtype_of(item) == np.bool_


def _spell_out(key: tuple[Any, ...], shape: Shape) -> list[Any]:
    """One item for each axis, besides None and the ellipsis, which then stands for no axis."""
    used = sum(np.ndim(x) if _is_mask(x) else x is not None and x is not ... for x in key)
    ellipses = sum(item is Ellipsis for item in key)
    if used > len(shape) or ellipses > 1:
        raise invalid(f"these are too many indices for an array of shape {shape}.", kind=IndexError)
    items: list[Any] = []
    for item in key if ellipses else (*key, ...):
        if item is Ellipsis:
            items += [..., *[slice(None)] * (len(shape) - used)]
        elif _is_mask(item):
            axis = sum(x is not None and x is not ... for x in items)
            if not np.ndim(item):
                raise unsupported("a single bool cannot be an index. Write x[None] or np.where.")
            items += coordinates(require_covers(tensor_of(item), shape[axis:]))
        else:
            items.append(item)
    return items


def index_tensor(item: Any) -> Tensor:
    if type(item) in (list, tuple) and not np.size(item):
        return tensor_of(item, DType.INT64)
    index = tensor_of(item)
    if not index.dtype.is_integer:
        raise invalid(
            f"an index must be an integer, not {index.dtype}. Use astype(int).", kind=IndexError
        )
    return index


def select(shape: Shape, key: tuple[Any, ...]) -> Selection:
    items = _spell_out(key, shape)
    sizes = iter(shape)
    ranges: list[tuple[Size, int, Size]] = []
    sliced: list[Size] = []
    indices: dict[int, Tensor] = {}
    advanced: list[int] = []
    first = 0
    for place, item in enumerate(items):
        if item is None:
            sliced.append(1)
        elif type(item) is slice:
            ranges.append(slice_range(item, next(sizes)))
            sliced.append(ranges[-1][2])
        elif item is not Ellipsis:
            first = first if advanced else len(sliced)
            advanced.append(place)
            size = next(sizes)
            if _is_fixed(item) and (position := _position(item, size)) is not None:
                ranges.append((position, 1, 1))
            else:
                ranges.append((0, 1, size))
                indices[len(sliced)] = index_tensor(item)
                sliced.append(size)
    # The axes of the index arrays replace the axes that they index, unless those lie apart.
    if advanced and advanced[-1] - advanced[0] >= len(advanced):
        first = 0
    operands, sources, grid = indexing.subscript(sliced, indices, first)
    starts, steps, counts = zip(*ranges, strict=True) if ranges else ((), (), ())
    return Selection(starts, steps, counts, tuple(sliced), tuple(operands), sources, grid)


def as_key(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


@implements(operator.getitem)
def getitem(x: Tracer, key: Any) -> Tracer:
    key = as_key(key)
    selection = select(x.tensor.shape, key)
    is_scalar = not selection.shape and not any(item is Ellipsis for item in key)
    if is_scalar or not all(_is_basic(item) or _is_integer(item) for item in key):
        leading = x.layout is Layout.DENSE and len(key) == 1
        dense = len(selection.shape) < 2 or leading
        layout = Layout.DENSE if dense else Layout.UNKNOWN
        return Tracer(selection.read(x.tensor), layout, is_scalar=is_scalar)
    if x.is_scalar:
        return Tracer(selection.read(x.tensor))
    inner = next((axis + 1 for axis, count in enumerate(selection.counts) if count != 1), x.ndim)
    whole_rows = selection.counts[inner:] == x.tensor.shape[inner:] and set(selection.steps) <= {1}
    one_run = whole_rows and all(map(_is_integer, key[:1])) if selection.indices else whole_rows
    layout = x.layout if one_run and len(selection.indices) < 2 else max(x.layout, Layout.ORDERED)
    return view_of(x, selection.read, selection.write, layout, selection)


@implements(operator.setitem)
def setitem(x: Tracer, key: Any, value: Any) -> None:
    key, old = as_key(key), x.tensor
    is_basic = all(_is_basic(item) or _is_integer(item) for item in key)
    new = (converted if is_basic or isinstance(value, list) else tensor_of)(value, old.dtype)
    if len(key) == 1 and _is_mask(key[0]) and new.size == 1:
        mask = require_covers(tensor_of(key[0]), old.shape)
        mask = views.reshape(mask, mask.shape + (1,) * (old.rank - mask.rank))
        x.assign(maps.where(mask, views.reshape(new, ()), old))
        return
    selection = select(old.shape, key)
    window = value.window if type(value) is Tracer else None
    if not (window and window.source is x and window.key == selection):  # As after `x[1:] += y`.
        x.assign(selection.write(old, fit(new, selection.shape)))
