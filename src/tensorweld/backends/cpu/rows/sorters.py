"""The function that a sort calls: for all positions, for the first few, or for the values alone."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.elements.loops import Fold
from tensorweld.backends.cpu.loop_ir.code import Code, Function, Variable
from tensorweld.backends.cpu.loop_ir.values import BOOL, INT64, POINTER, Number, Type, Value
from tensorweld.backends.cpu.rows import sorting
from tensorweld.backends.cpu.rows.networks import first_lanes, run_network
from tensorweld.backends.cpu.rows.quicksort import quicksort
from tensorweld.backends.cpu.rows.word_sorts import WORD, in_vectors, word_at
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Sort
from tensorweld.ir.size import Size

_REGISTERS = 4
_FEW = 24


def scratch_bytes(count: Size) -> Size:
    """For a sort of positions, the elements, and a list of candidates."""
    return sorting.scratch_bytes(count) + (2 * count + 1) * WORD.itemsize


def elements_in(scratch: Value, count: Value) -> Value:
    return word_at(sorting.keys_in(scratch, count), count)


class Sorter(NamedTuple):
    """A native function, what it reads and where, and where its results are."""

    function: Function
    arguments: tuple[Number, ...]
    """Those after the scratch and the count."""
    element_of: Callable[[Value], Value]
    elements: Value
    results: Value
    result_dtype: DType = DType.INT64


def sorter(target: Target, sort: Sort, scratch: Value, count: Value, kept: Value) -> Sorter:
    dtype, elements = sort.value.dtype.widened, elements_in(scratch, count)
    if sort.gives_values:
        wide = dtype if dtype.bits >= 32 else DType.INT32
        results = scratch.code.offset(scratch, sort.skipped, wide)
        wanted = sort.skipped, sort.skipped + kept
        return Sorter(
            sort_values(target, wide), wanted, lambda x: x.to(wide), elements, results, wide
        )
    key = DType.UINT32 if sort.over and dtype.bits <= 32 else WORD

    def key_of(x: Value) -> Value:
        rising = sorting.sort_key(x).to(key)
        return ~rising if sort.falling else rising

    if sort.over:
        return Sorter(select_positions(target, key), (kept,), key_of, elements, scratch)
    keys = sorting.keys_in(scratch, count)
    return Sorter(sorting.sort_positions(target), (), key_of, keys, keys)


@cache
def sort_values(target: Target, dtype: DType) -> Function:
    """`(scratch, count, first, end)` gets the ranks from `first` to `end` right.

    The network would lose NaNs, and mix up the two zeros.
    """
    code = Code(target, [POINTER, INT64, INT64, INT64])
    scratch, count, *wanted = code.parameters
    values, keys = elements_in(scratch, count), sorting.keys_in(scratch, count)
    is_odd = code.variable(0, BOOL._replace(lanes=target.lanes(dtype)))
    if dtype.is_float:
        with in_vectors(count, dtype=dtype) as (start, mask):
            x = code.load(code.offset(values, start, dtype), Type(dtype, mask.lanes), mask)
            bits = x.bits_as(DType(f"int{dtype.bits}"))
            is_odd.set(is_odd.get() | x.differs(x) | bits.equals(bits.dtype.lowest))
    with code.when(~code.any(is_odd.get())):
        code.call(
            quicksort(target, dtype), values, count, scratch, word_at(scratch, count), *wanted
        )
        code.leave()
    _convert(values, dtype, keys, count, lambda x: sorting.sort_key(x).to(WORD))
    code.call(sorting.sort_positions(target), scratch, count)
    with code.loop(0, count) as place:
        source = code.offset(values, code.load(word_at(keys, place), INT64), dtype)
        code.store(code.offset(scratch, place, dtype), code.load(source, Type(dtype)))
    return code.finish("sort_values")


@cache
def select_positions(target: Target, dtype: DType) -> Function:
    """`(scratch, count, kept)` finds where the least keys are, by sorting those below a bound."""
    code = Code(target, [POINTER, INT64, INT64])
    scratch, count, kept = code.parameters
    keys = elements_in(scratch, count)
    candidates = word_at(keys, count)
    with code.when(kept.equals(0) | (count <= 2 * kept + _FEW)):
        every = sorting.keys_in(scratch, count)
        _convert(keys, dtype, every, count, lambda key: key.to(WORD))
        code.call(sorting.sort_positions(target), scratch, count)
        _convert(every, WORD, scratch, kept, lambda place: place)
        code.leave()
    bound, found = _bound(keys, count, kept, scratch, dtype), code.variable(0)

    def key_at(place: Value) -> Value:
        return code.load(code.offset(keys, place, dtype), Type(dtype))

    with in_vectors(count, dtype=dtype) as (start, mask):
        key = code.load(code.offset(keys, start, dtype), Type(dtype, mask.lanes), mask)
        # Once there are enough, a key that only ties with the bound comes too late.
        passes = mask & code.select(found.get() < kept, key <= bound, key < bound)
        with code.when(code.any(passes)):
            _append_lanes(passes, start, candidates, found)
    chosen = sorting.keys_in(scratch, found.get())
    with code.loop(0, found.get()) as number:
        place = code.load(word_at(candidates, number), INT64)
        code.store(word_at(chosen, number), key_at(place).to(WORD))
    code.call(sorting.sort_positions(target), scratch, found.get())
    with code.loop(0, kept) as number:
        winner = code.load(word_at(chosen, number), INT64)
        code.store(word_at(scratch, number), code.load(word_at(candidates, winner), INT64))
    return code.finish("select_positions")


def _convert(
    source: Value, dtype: DType, words: Value, count: Value, word_of: Callable[[Value], Value]
) -> None:
    code = count.code
    with in_vectors(count) as (start, mask):
        x = code.load(code.offset(source, start, dtype), Type(dtype, mask.lanes), mask)
        code.store(word_at(words, start), word_of(x), mask)


def _append_lanes(passes: Value, start: Value, places: Value, length: Variable) -> None:
    code = passes.code
    bits = code.select(passes, code.vector([1 << n for n in range(passes.lanes)], DType.INT32), 0)
    left = code.variable(Fold("or", 0, DType.INT32).narrow(bits, 1))
    with code.forever() as leave_if:
        lanes = left.get()
        lane = code.intrinsic("llvm.cttz.i32", lanes.type, lanes, code.constant(0, BOOL))
        code.store(word_at(places, length.get()), start + lane.to(DType.INT64))
        length.set(length.get() + 1)
        left.set(rest := lanes & lanes - 1)
        leave_if(rest.equals(0))


def _bound(keys: Value, count: Value, kept: Value, scratch: Value, dtype: DType) -> Value:
    """A key that `kept` keys do not exceed: it ranks the least keys of twice as many groups."""
    code = keys.code
    lanes = _REGISTERS * code.target.lanes(dtype)
    groups = code.minimum(2 * kept + lanes - 1 & -lanes, count)
    least = sorting.keys_in(scratch, count)
    with in_vectors(groups, _REGISTERS, dtype) as (first, is_group):
        total = code.variable(dtype.highest, Type(dtype, lanes))
        with code.loop(first, count, groups) as start:
            mask = first_lanes(count - start, lanes)
            key = code.load(code.offset(keys, start, dtype), total.type, mask)
            total.set(code.select(mask, code.minimum(total.get(), key), total.get()))
        code.store(code.offset(least, first, dtype), total.get(), is_group)
    code.call(run_network(code.target, dtype), least, groups, scratch)
    return code.load(code.offset(scratch, kept - 1, dtype), Type(dtype))
