"""Sorting 64-bit words: by a bitonic network in vectors if they are few, else by radix."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Type, Value
from tensorweld.backends.cpu.rows.networks import PADDING_BYTES, first_lanes, run_network
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType

WORD = DType.UINT64
BITS, MARK = 61, 1 << 62
"""So few bits and this mark make a word a normal float64, whose minimum is one instruction."""
PADDING = PADDING_BYTES // WORD.itemsize
_MOST_VECTORS = 512
"""The network's work for each word grows with the square of the count's logarithm."""
_DIGIT_BITS = 8


def word_at(words: Value, place: Value) -> Value:
    return words.code.offset(words, place, WORD)


@contextmanager
def in_vectors(
    count: Value, registers: int = 1, dtype: DType = WORD
) -> Iterator[tuple[Value, Value]]:
    """A loop that gives a vector's first place and its mask."""
    lanes = registers * count.code.target.lanes(dtype)
    with count.code.loop(0, count, lanes) as start:
        yield start, first_lanes(count - start, lanes)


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
        code.call(run_network(target, DType.FLOAT64), words, count, spare)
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
