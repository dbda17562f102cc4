"""Sorting 64-bit words: by a bitonic network in vectors if they are few, else by radix."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from math import inf

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Type, Value
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType

WORD = DType.UINT64
BITS, MARK = 61, 1 << 62
"""So few bits and this mark make a word a normal float64, whose minimum is one instruction."""
PADDING = 16
"""Spare words beyond the count, for the network's last two registers at their widest."""
_MOST_VECTORS = 128
"""The network's work for each word grows with the square of the count's logarithm."""
_DIGIT_BITS = 8


def word_at(words: Value, place: Value) -> Value:
    return words.code.offset(words, place, WORD)


@contextmanager
def in_vectors(count: Value, registers: int = 1) -> Iterator[tuple[Value, Value]]:
    """A loop over words, which gives a vector's first place and its mask."""
    code = count.code
    lanes = registers * code.target.lanes(WORD)
    with code.loop(0, count, lanes) as start:
        yield start, code.vector(range(lanes), DType.INT64) < count - start


@cache
def sort_words(target: Target) -> Function:
    """`(words, count, spare, first_bit, end_bit)` sorts in place.

    The words differ only below `end_bit`, and are in order already of the bits below `first_bit`.
    """
    code = Code(target, [POINTER, INT64, POINTER, INT64, INT64])
    words, count, spare, first_bit, end_bit = code.parameters
    source, other = code.variable(words), code.variable(spare)
    is_few = count <= _MOST_VECTORS * target.lanes(WORD)
    with code.when(is_few):
        _run_network(words, count, spare)
        source.set(spare)
    with code.when(~is_few), code.loop(first_bit, end_bit, _DIGIT_BITS) as shift:
        old, new = source.get(), other.get()
        _distribute(old, new, count, shift.to(WORD))
        source.set(new)
        other.set(old)
    ordered = source.get()
    with code.when(ordered.differs(words)), in_vectors(count) as (start, mask):
        vector = code.load(word_at(ordered, start), Type(WORD, mask.lanes), mask)
        code.store(word_at(words, start), vector, mask)
    return code.finish("sort_words")


def _run_network(words: Value, count: Value, result: Value) -> None:
    """Every comparison puts the smaller word first, so any that reach past the end can go."""
    code = words.code
    with in_vectors(count, registers=2) as (start, mask):
        vector = Type(DType.FLOAT64, lanes := mask.lanes)
        x = code.select(mask, code.load(word_at(words, start), vector, mask), inf)
        for level in range(lanes.bit_length() - 1):
            x = _merged(_exchanged(x, (2 << level) - 1), level)
        code.store(word_at(result, start), x)

    def exchange(distance: Value, mirrored: bool) -> None:
        order = range(lanes)[:: -1 if mirrored else 1]
        with code.loop(distance, count, 2 * distance) as middle:
            end = code.minimum(middle + distance, count)
            with code.loop(middle, end, lanes) as upper:
                lower = upper ^ (2 * distance - lanes if mirrored else distance)
                a, b = (code.load(word_at(result, place), vector) for place in (lower, upper))
                b = code.shuffle(b, None, order)
                code.store(word_at(result, lower), code.minimum(a, b))
                code.store(word_at(result, upper), code.shuffle(code.maximum(a, b), None, order))

    sorted_length = code.variable(lanes)
    with code.forever() as leave_if:
        leave_if((length := sorted_length.get()) >= count)
        exchange(length, mirrored=True)
        distance = code.variable(length >> 1)
        with code.forever() as stop_if:
            stop_if((apart := distance.get()) < lanes)
            exchange(apart, mirrored=False)
            distance.set(apart >> 1)
        with code.loop(0, count, lanes) as start:
            place = word_at(result, start)
            code.store(place, _merged(code.load(place, vector), lanes.bit_length() - 1))
        sorted_length.set(2 * length)


def _merged(x: Value, levels: int) -> Value:
    """Sort each bitonic run of 2 ** levels lanes."""
    for level in reversed(range(levels)):
        x = _exchanged(x, 1 << level)
    return x


def _exchanged(x: Value, flipped: int) -> Value:
    """Put in order each pair of lanes whose numbers differ in just these bits."""
    code, lanes = x.code, range(x.lanes)
    partners = code.shuffle(x, None, [n ^ flipped for n in lanes])
    picks = [n if n < n ^ flipped else x.lanes + n for n in lanes]
    return code.shuffle(code.minimum(x, partners), code.maximum(x, partners), picks)


def _distribute(old: Value, new: Value, count: Value, shift: Value) -> None:
    """One round of counting sort, on the digit at `shift`."""
    code, digits = old.code, 1 << _DIGIT_BITS
    table = code.allocate(INT64, digits)

    def advance(word: Value) -> Value:
        cell = word_at(table, word >> shift & digits - 1)
        before = code.load(cell, INT64)
        code.store(cell, before + 1)
        return before

    with code.loop(0, digits) as digit:
        code.store(word_at(table, digit), code.constant(0))
    with code.loop(0, count) as place:
        advance(code.load(word_at(old, place), Type(WORD)))
    total = code.variable(0)
    with code.loop(0, digits) as digit:
        cell, start = word_at(table, digit), total.get()
        total.set(start + code.load(cell, INT64))
        code.store(cell, start)
    with code.loop(0, count) as place:
        word = code.load(word_at(old, place), Type(WORD))
        code.store(word_at(new, advance(word)), word)
