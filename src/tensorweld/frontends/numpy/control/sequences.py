"""What a compiled `for` can run over: something with a length, and an item for each number."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.numbers import python_number
from tensorweld.frontends.numpy.tracing.dispatch import Traced, at_user_line
from tensorweld.frontends.numpy.tracing.operands import dtype_of, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import Number, from_size
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer, is_dynamic
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size, minimum
from tensorweld.ops import maps

SHORT = 9
"""So many trips are unrolled, in all, since that lets them fuse."""


@dataclass(frozen=True)
class Counted:
    count: Size
    """It may be negative, which means none."""
    item: Callable[[Size], Any]
    plain: Callable[[], Iterable[Any]]
    """Gives what Python would iterate over."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.plain())

    def after_first(self) -> "Counted":
        def plain() -> Iterator[Any]:
            next(items := iter(self.plain()))
            return items

        return Counted(self.count - 1, lambda n: self.item(n + 1), plain)


def counted(items: Any) -> Counted | None:
    if type(items) is Counted:
        return items
    if type(items) is range:
        return _range(items.start, items.stop, items.step)
    if type(items) is Tracer and items.ndim:
        return Counted(items.tensor.shape[0], lambda n: items[from_size(n)], lambda: items)
    return None


def sequence(function: Any) -> Callable[..., Any]:
    """In place of `range`, `enumerate`, `zip` or `reversed`, if that name still means the same."""
    ours = _BUILTINS.get(id(function))

    def call(*args: Any, **kwargs: Any) -> Any:
        if ours and (found := ours(*args, **kwargs)) is not None:
            return found
        return function(*(x.plain() if type(x) is Counted else x for x in args), **kwargs)

    return call


def _range(*bounds: Any) -> Counted | None:
    is_integer = (not np.ndim(x) and isinstance(x, Traced | int | np.integer) for x in bounds)
    if not 1 <= len(bounds) <= 3 or not all(is_integer):
        return None
    if any(dtype_of(x).kind not in "iu" for x in bounds):
        return None
    start, stop = bounds[:2] if len(bounds) > 1 else (0, *bounds)
    step = operator.index(bounds[2]) if len(bounds) > 2 else 1
    if not step:
        return None
    if Tracer in (type(start), type(stop)):
        return _range_from_data(start, stop, step)
    if not any(map(is_dynamic, bounds)) and _is_short(start, stop, step):
        start, stop = (x if _is_size(x) else operator.index(x) for x in (start, stop))
    first, end = (x.as_size() if type(x) is Number else int(x) for x in (start, stop))
    count = ((end - first if step > 0 else first - end) + abs(step) - 1) // abs(step)
    return Counted(count, lambda n: from_size(first + n * step), lambda: range(start, stop, step))


def _is_size(x: Any) -> bool:
    return type(x) is Number and x.symbolic is not None


def _is_short(start: Any, stop: Any, step: int) -> bool:
    """At their values in this call. Only then is a compilation for each value worth while."""
    values = active_trace().values
    now = [values[x.slot] if type(x) is Number else x for x in (start, stop)]
    return (now[1] - now[0]) // step <= SHORT  # type: ignore[no-any-return]


def _range_from_data(start: Any, stop: Any, step: int) -> Counted:
    with at_user_line():
        first, end = (tensor_of(x, DType.INT64) for x in (start, stop))
        distance = maps.maximum(end - first if step > 0 else first - end, 0)
        trips = distance if abs(step) == 1 else maps.quotient(distance + abs(step) - 1, abs(step))
        count = active_trace().measured(trips, "trips")

    def item(n: Size) -> Any:
        if type(start) is not Tracer:
            return start + from_size(n * step)
        return python_number(first + n * step)

    return Counted(count, item, lambda: range(start, stop, step))


def _enumerate(items: Any, start: Any = 0) -> Counted | None:
    if (inner := counted(items)) is None:
        return None

    def item(n: Size) -> Any:
        return start + from_size(n), inner.item(n)

    return Counted(inner.count, item, lambda: enumerate(inner, start))


def _zip(*sequences: Any, strict: bool = False) -> Counted | None:
    parts = [x for x in map(counted, sequences) if x is not None]
    if not parts or len(parts) < len(sequences):
        return None
    trace, counts = active_trace(), [x.count for x in parts]
    if strict and not all(trace.equal(counts[0], count) for count in counts):
        return None

    def shorter(a: Size, b: Size) -> Size:
        is_first = trace.decide(b - a)
        return minimum(a, b) if is_first is None else a if is_first else b

    def item(n: Size) -> Any:
        return tuple(x.item(n) for x in parts)

    return Counted(reduce(shorter, counts), item, lambda: zip(*parts, strict=strict))


def _reversed(items: Any) -> Counted | None:
    if (inner := counted(items)) is None:
        return None
    plain: Any = inner.plain
    return Counted(
        inner.count, lambda n: inner.item(inner.count - 1 - n), lambda: reversed(plain())
    )


_BUILTINS: dict[int, Callable[..., Counted | None]] = {
    id(range): _range,
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(reversed): _reversed,
}
