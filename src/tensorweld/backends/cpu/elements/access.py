"""Reading and writing memory at a point of a loop nest, with the cheapest instructions that fit."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from tensorweld.backends.cpu.elements import arithmetic, pixels
from tensorweld.backends.cpu.elements.gathers import Places, load_lanes
from tensorweld.backends.cpu.elements.site import Site, Store, Strided
from tensorweld.backends.cpu.loop_ir.shuffles import transposed, woven
from tensorweld.backends.cpu.loop_ir.values import SMALL, Type, Value
from tensorweld.backends.cpu.target import CACHE_LINE
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Index, Lookup
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, atoms_of, from_terms, provably_at_most, split_linear, terms_of
from tensorweld.ops.shapes import replace_at

INT32, INT64 = DType.INT32, DType.INT64
LONGEST_SHUFFLED_STRIDE = 4
_AnySite = TypeVar("_AnySite", bound=Site)


def load(point: Site, x: Tensor, index: Index) -> Value:
    if (channel := _channel(point, x, index)) is not None:
        return channel
    offset = point.sweep.storage.offset(x, index)
    base, frozen = point.sweep.base(x), point.sweep.is_frozen(x)
    return read(point, base, offset, x.dtype, frozen, _is_small(point, x))


def _channel(point: Site, x: Tensor, index: Index) -> Value | None:
    """A gather from a pixel whose channels fit one word, if this load is one."""
    storage = point.sweep.storage
    is_moved = x in storage.scratch or x in storage.traits.tied
    if point.lanes == 1 or not x.rank or is_moved or x.dtype is DType.BOOL:
        return None
    axis = storage.layouts.order(x)[-1]
    channels = x.shape[axis]
    if not isinstance(channels, int) or not 1 < channels * x.dtype.itemsize <= 4:
        return None
    pixel = point.resolve(storage.offset(x, replace_at(index, axis, 0)))
    if channels == 1 or point.strided(pixel) or (channel := point.index(index[axis])).lanes > 1:
        return None
    places = _places(point, point.sweep.base(x), pixel, x.dtype, _is_small(point, x))
    words = pixels.gather_pixels(point, places, x.size, channels, point.sweep.is_frozen(x))
    return pixels.channel_of(words, channel, x.dtype)


def _places(point: Site, base: Value, offset: Size, dtype: DType, small: bool) -> Places:
    if strided := point.strided(offset):
        steps = point.lane_numbers(INT64) * strided.step
        return Places(base, strided.first, steps.to(INT32 if small else INT64), dtype)
    terms = terms_of(offset)
    own = from_terms(
        {m: c for m, c in terms.items() if any(point.atom(a, INT64).lanes > 1 for a in m)}
    )
    rest = point.evaluate(own, INT32 if small else INT64)
    shared = point.evaluate(offset - own, INT64)
    return Places(base, shared, point.code.splat(rest, point.lanes), dtype)


def store(point: Site, x: Tensor, index: Index, value: Value) -> None:
    offset = point.resolve(point.sweep.storage.offset(x, index))
    pending = Store(point.sweep.base(x), offset, x.dtype, value)
    if point.deferred is None:
        return write(point, *pending)
    return point.deferred.append(pending)


@contextmanager
def interleaving(point: _AnySite) -> Iterator[_AnySite]:
    """Strided stores made inside, such as one for each channel, become one dense store."""
    stores: list[Store] = []
    yield replace(point, deferred=stores) if point.lanes > 1 and point.mask is None else point
    runs: dict[tuple[str, Size], list[Store]] = defaultdict(list)
    for each in stores:
        runs[each.base.text, each.offset - terms_of(each.offset).get((), 0)].append(each)
    for run in runs.values():
        base, first, dtype, _ = run[0]
        strided = point.strided(first)
        dense = [each.offset - first for each in run] == list(range(len(run)))
        if not (strided and dense and strided.step.constant == len(run)):
            for each in run:
                write(point, *each)
            continue
        parts = [point.code.splat(arithmetic.to_storage(x.value, dtype), point.lanes) for x in run]
        point.code.store(point.code.offset(base, strided.first, dtype), woven(parts))


def prefetch(point: Site, x: Tensor, offset: Size) -> None:
    """Ask for the cache lines of a vector that is read or written in order."""
    strided = point.strided(point.resolve(offset))
    if strided and strided.step.constant == 1 and point.mask is None:
        for lane in range(0, point.lanes, CACHE_LINE // x.dtype.itemsize):
            address = point.code.offset(point.sweep.base(x), strided.first + lane, x.dtype)
            point.code.prefetch(address)


def prefetch_line(point: Site, x: Tensor, offset: Size) -> None:
    """Ask for the cache line of the first lane."""
    if point.mask is None:
        first = replace(point, vector=None, lanes=1, memo={}).index(offset)
        point.code.prefetch(point.code.offset(point.sweep.base(x), first, x.dtype))


def _is_small(point: Site, x: Tensor) -> bool:
    return x not in point.sweep.storage.scratch and provably_at_most(x.size, SMALL)


def read(
    point: Site, base: Value, offset: Size, dtype: DType, frozen: bool = False, small: bool = False
) -> Value:
    """`small` says that offsets fit 32 bits."""
    code, offset, kept = point.code, point.resolve(offset), arithmetic.storage(dtype)
    type, strided = Type(kept, point.lanes), point.strided(offset)
    step = strided.step.constant if strided else None
    if strided and step == 0:
        value = code.load(code.offset(base, strided.first, kept), Type(kept), None, frozen)
    elif strided and step == 1:
        value = code.load(code.offset(base, strided.first, kept), type, point.mask, frozen)
    elif strided and step and abs(step) <= LONGEST_SHUFFLED_STRIDE and point.mask is None:
        reach = int(step) * (point.lanes - 1)
        lowest = code.offset(base, strided.first + min(reach, 0), kept)
        span = code.load(lowest, Type(kept, abs(reach) + 1), None, frozen)
        picks = [int(step) * lane - min(reach, 0) for lane in range(point.lanes)]
        value = code.shuffle(span, None, picks)
    elif frozen and point.square and point.mask is None and (turned := _turned(point, offset)):
        starts = _lane_addresses(point, base, turned, kept)
        code.prefetch(code.offset(starts[point.square[1]], CACHE_LINE), nearness=2)
        lines = [code.load(start, type, None, True) for start in starts]
        value = transposed(lines)[point.square[1]]
    elif strided and point.mask is None:
        value = load_lanes(_lane_addresses(point, base, strided, kept), kept, frozen)
    else:
        value = _places(point, base, offset, kept, small).gather(kept, point.mask, frozen)
    return arithmetic.from_storage(value, dtype)


def _turned(point: Site, offset: Size) -> Strided | None:
    """Where the square starts, if memory runs along its other side. All its lines share it."""
    assert point.square
    axis, line = point.square
    step, rest = split_linear(offset, axis)
    if step != 1 or any(x == axis or isinstance(x, Lookup) for x in atoms_of(rest)):
        return None
    return point.strided(offset - line)


def write(point: Site, base: Value, offset: Size, dtype: DType, value: Value) -> None:
    code, offset = point.code, point.resolve(offset)
    value = code.splat(arithmetic.to_storage(value, dtype), point.lanes)
    strided = point.strided(offset)
    apart = strided is not None and point.lanes > 1 and strided.step.constant != 1
    if strided and apart and point.mask is None:
        for lane, address in enumerate(_lane_addresses(point, base, strided, dtype)):
            code.store(address, code.shuffle(value, None, [lane]))
        return None
    if not strided or apart:
        return code.store(_places(point, base, offset, dtype, False).addresses, value, point.mask)
    address = code.offset(base, strided.first, dtype)
    if point.tail is None:
        return code.store(address, value, point.mask)
    with code.when(point.tail.is_full):  # Masked stores are slow on some processors.
        code.store(address, value)
    with code.when(~point.tail.is_full):
        if point.tail.short is None:
            return code.store(address, value, point.mask)
        return code.store(address, code.shuffle(value, None, range(point.tail.short)))


def _lane_addresses(point: Site, base: Value, offset: Strided, dtype: DType) -> list[Value]:
    first = point.code.offset(base, offset.first, dtype)
    return [point.code.offset(first, offset.step * lane, dtype) for lane in range(point.lanes)]
