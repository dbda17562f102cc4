"""A quicksort in vectors, for values without NaN. The network sorts the short parts."""

from collections.abc import Callable
from functools import cache

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Type, Value
from tensorweld.backends.cpu.rows.compaction import store_chosen
from tensorweld.backends.cpu.rows.networks import first_lanes, run_network
from tensorweld.backends.cpu.rows.word_sorts import word_at
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType

_LEAF_VECTORS = 32
_DEEPEST = 64
"""Pivots that are so bad leave the rest to the network, whose time does not depend on the data."""


@cache
def quicksort(target: Target, dtype: DType) -> Function:
    """`(values, count, result, spare, first, end)` sorts the parts that hold those ranks.

    It reorders `values`, and may overrun `result` and `spare`. Parts finish from left to right,
    so what overruns a result is overwritten by the next.
    """
    code = Code(target, [POINTER, INT64, POINTER, POINTER, INT64, INT64])
    values, count, result, spare, lowest, highest = code.parameters
    ends, depths = (code.allocate(INT64, _DEEPEST + 2) for _ in range(2))
    start, top = code.variable(0), code.variable(0)
    code.store(ends, count)
    code.store(depths, code.constant(0))
    with code.forever() as leave_if:
        first, level = start.get(), top.get()
        end, depth = (code.load(word_at(x, level), INT64) for x in (ends, depths))
        part, done = (code.offset(x, first, dtype) for x in (values, result))
        length = end - first
        is_leaf = (length <= _LEAF_VECTORS * target.lanes(dtype)) | (depth >= _DEEPEST)
        is_wanted = (first < highest) & (end > lowest)
        with code.either(is_leaf | ~is_wanted) as otherwise:
            with code.when(is_wanted):
                code.call(run_network(target, dtype), part, length, done)
            start.set(end)
            top.set(level - 1)
            otherwise()
            pivot = _pivot(part, length, dtype)
            lower = _partition(part, length, spare, dtype, lambda x: x < pivot)
            code.store(word_at(depths, level), depth + 1)
            with code.either(lower > 0) as if_none:
                code.store(word_at(ends, level + 1), first + lower)
                code.store(word_at(depths, level + 1), depth + 1)
                top.set(level + 1)
                if_none()
                equal = _partition(part, length, spare, dtype, lambda x: x <= pivot)
                _copy(part, done, equal, dtype)
                start.set(first + equal)
        leave_if(top.get() < 0)
    return code.finish("quicksort")


def _pivot(values: Value, count: Value, dtype: DType) -> Value:
    code = values.code

    def median(a: Value, b: Value, c: Value) -> Value:
        return code.maximum(code.minimum(a, b), code.minimum(code.maximum(a, b), c))

    places = ((count * (7 * n + 4)) >> 6 for n in range(9))
    samples = [code.load(code.offset(values, at, dtype), Type(dtype)) for at in places]
    return median(*(median(*samples[n::3]) for n in range(3)))


def _partition(
    values: Value, count: Value, spare: Value, dtype: DType, is_low: Callable[[Value], Value]
) -> Value:
    """Moves the low values to the front, and gives their count."""
    code = values.code
    vector = Type(dtype, lanes := code.target.lanes(dtype))
    lows, whole = code.variable(0), count & -lanes
    with code.loop(0, whole, lanes) as at:
        flags = is_low(x := code.load(code.offset(values, at, dtype), vector))
        before = lows.get()
        store_chosen(code.offset(spare, at - before, dtype), x, ~flags, dtype)
        lows.set(before + store_chosen(code.offset(values, before, dtype), x, flags, dtype))
    with code.loop(whole, count) as at:
        x, before = code.load(code.offset(values, at, dtype), Type(dtype)), lows.get()
        code.store(code.offset(spare, at - before, dtype), x)
        code.store(code.offset(values, before, dtype), x)
        lows.set(before + is_low(x).to(DType.INT64))
    found = lows.get()
    _copy(spare, code.offset(values, found, dtype), count - found, dtype)
    return found


def _copy(source: Value, target: Value, count: Value, dtype: DType) -> None:
    code = count.code
    vector = Type(dtype, lanes := code.target.lanes(dtype))
    whole = count & -lanes
    with code.loop(0, whole, lanes) as at:
        code.store(
            code.offset(target, at, dtype), code.load(code.offset(source, at, dtype), vector)
        )
    mask = first_lanes(count - whole, lanes)
    rest = code.load(code.offset(source, whole, dtype), vector, mask)
    code.store(code.offset(target, whole, dtype), rest, mask)
