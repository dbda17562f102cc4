"""A stable sort of positions by unsigned keys.

Each position shares a word with as many leading bits of its key as fit, and the words are sorted.
If a key does not fit whole, each run of words that tie is sorted again by the next bits.
"""

from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.elements.loops import Fold
from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import BOOL, INT64, POINTER, Type, Value
from tensorweld.backends.cpu.rows import word_sorts
from tensorweld.backends.cpu.rows.word_sorts import WORD, in_vectors, word_at
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size

_FEW = 16
"""So few keys are quicker to compare in all pairs than to pack into words."""


def sort_key(x: Value) -> Value:
    """An unsigned integer in the same order as `x`, with the two zeros equal and every NaN last."""
    unsigned, top = DType(f"uint{x.dtype.bits}"), 1 << x.dtype.bits - 1
    if x.dtype.is_float:
        bits = x.bits_as(unsigned)
        x = x.code.select(x.differs(x), -1, x.code.select(bits >= top, -bits, bits + top))
    elif x.dtype.is_signed:
        x = x.to(unsigned) ^ top
    return x


def scratch_bytes(count: Size) -> Size:
    """For spare words, the words themselves, and the keys."""
    return (3 * count + word_sorts.PADDING) * WORD.itemsize


def keys_in(scratch: Value, count: Value) -> Value:
    return word_at(scratch, 2 * count + word_sorts.PADDING)


@cache
def sort_positions(target: Target) -> Function:
    """`(scratch, count)` replaces the keys with their positions, in the order of the keys."""
    code = Code(target, [POINTER, INT64])
    spare, count = code.parameters
    keys, words = keys_in(spare, count), word_at(spare, count + word_sorts.PADDING)
    with code.when(count <= _FEW):
        _sort_by_ranks(keys, count, spare)
        code.leave()
    low, high = _extremes(keys, count)
    step = _Round(keys, words, spare, low, _bit_length(count.to(WORD)), _bit_length(high - low))
    with in_vectors(count) as (start, mask):
        key = code.load(word_at(keys, start), Type(WORD, mask.lanes), mask)
        places = code.vector(range(mask.lanes), WORD) + start.to(WORD)
        code.store(word_at(words, start), step.packed(key, places), mask)
    step.sort(code.constant(0), count)

    unsorted = code.variable(step.bits_left)
    with code.forever() as leave_if:
        step = step._replace(unsorted_bits=unsorted.get())
        leave_if(step.unsorted_bits.equals(0))
        step.sort_ties(count)
        unsorted.set(step.bits_left)

    with in_vectors(count) as (start, mask):
        word = code.load(word_at(words, start), Type(WORD, mask.lanes), mask)
        code.store(word_at(keys, start), step.position(word), mask)
    return code.finish("sort_positions")


class _Round(NamedTuple):
    """A sort by one digit: the leading part of the last `unsorted_bits` of `key - lowest`."""

    keys: Value
    words: Value
    spare: Value
    lowest: Value
    position_bits: Value
    unsorted_bits: Value

    @property
    def digit_bits(self) -> Value:
        return self.keys.code.minimum(self.unsorted_bits, word_sorts.BITS - self.position_bits)

    @property
    def bits_left(self) -> Value:
        return self.unsorted_bits - self.digit_bits

    def packed(self, key: Value, position: Value) -> Value:
        digit = _last_bits((key - self.lowest) >> self.bits_left, self.digit_bits)
        return digit << self.position_bits | position | word_sorts.MARK

    def position(self, word: Value) -> Value:
        return _last_bits(word, self.position_bits)

    def key(self, word: Value) -> Value:
        return word.code.load(word_at(self.keys, self.position(word)), Type(WORD))

    def word(self, place: Value) -> Value:
        return place.code.load(word_at(self.words, place), Type(WORD))

    def sort(self, first: Value, end: Value) -> None:
        code, bits = first.code, (self.position_bits, self.position_bits + self.digit_bits)
        run = word_at(self.words, first), end - first
        code.call(word_sorts.sort_words(code.target), *run, self.spare, *bits)

    def sort_ties(self, count: Value) -> None:
        code, start = count.code, count.code.variable(0)
        with code.loop(1, count + 1) as end:
            first, is_tied = start.get(), code.variable(0, BOOL)
            a, b = self.word(end - 1), self.word(code.minimum(end, count - 1))
            # Words that differ spare us reading their keys, which lie anywhere.
            with code.when((end < count) & ((a ^ b) >> self.position_bits).equals(0)):
                apart = (self.key(a) - self.lowest) ^ (self.key(b) - self.lowest)
                is_tied.set((apart >> self.unsorted_bits).equals(0))
            with code.when(~is_tied.get()):
                start.set(end)
                with code.when(end - first > 1):
                    with code.loop(first, end) as place:
                        word = self.word(place)
                        repacked = self.packed(self.key(word), self.position(word))
                        code.store(word_at(self.words, place), repacked)
                    self.sort(first, end)


def _sort_by_ranks(keys: Value, count: Value, ranks: Value) -> None:
    code = keys.code
    with in_vectors(count) as (start, mask):
        own = code.load(word_at(keys, start), Type(WORD, mask.lanes), mask)
        places = code.vector(range(mask.lanes), DType.INT64) + start
        rank = code.variable(0, places.type)
        with code.loop(0, count) as place:
            other = code.load(word_at(keys, place), Type(WORD))
            is_before = (other < own) | (other.equals(own) & (place < places))
            rank.set(rank.get() + is_before.to(DType.INT64))
        code.store(word_at(ranks, start), rank.get())
    with code.loop(0, count) as place:
        code.store(word_at(keys, code.load(word_at(ranks, place), INT64)), place)


def _extremes(keys: Value, count: Value) -> list[Value]:
    code, vector = keys.code, Type(WORD, keys.code.target.lanes(WORD))
    folds = [Fold("minimum", -1, WORD), Fold("maximum", 0, WORD)]
    totals = [code.variable(fold.identity, vector) for fold in folds]
    with in_vectors(count) as (start, mask):
        key = code.load(word_at(keys, start), vector, mask)
        for fold, total in zip(folds, totals, strict=True):
            total.set(fold(total.get(), code.select(mask, key, fold.identity)))
    return [fold.narrow(total.get(), 1) for fold, total in zip(folds, totals, strict=True)]


def _bit_length(x: Value) -> Value:
    return WORD.bits - x.code.intrinsic("llvm.ctlz.i64", x.type, x, x.code.constant(0, BOOL))


def _last_bits(x: Value, count: Value) -> Value:
    return x & (x.code.constant(1, count.type) << count) - 1
