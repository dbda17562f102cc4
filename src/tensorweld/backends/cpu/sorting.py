"""A stable sort of positions by unsigned keys: by insertion if they are few, else by radix."""

from functools import cache

from tensorweld.backends.cpu.code import Code, Function
from tensorweld.backends.cpu.target import Target
from tensorweld.backends.cpu.values import INT64, POINTER, Type, Value
from tensorweld.ir.dtype import DType

PAIR_BYTES = 16
_PAIR, _KEY = Type(DType.INT64, 2), Type(DType.UINT64)
_FEW = 48
_DIGITS = 256


def sort_key(x: Value) -> Value:
    """A uint64 in the same order as `x`, with the two zeros equal and every NaN last."""
    unsigned, top = DType(f"uint{x.dtype.bits}"), 1 << x.dtype.bits - 1
    if x.dtype.is_float:
        bits = x.bits_as(unsigned)
        x = x.code.select(x.differs(x), -1, x.code.select(bits >= top, -bits, bits + top))
    elif x.dtype.is_signed:
        x = x.to(unsigned) ^ top
    return x.to(DType.UINT64)


@cache
def sort_pairs(target: Target) -> Function:
    """`(pairs, count, key_bytes)` gives the address of the sorted (key, position) pairs.

    There must be room for `count` more pairs after them.
    """
    code = Code(target, [POINTER, INT64, INT64], POINTER)
    pairs, count, key_bytes = code.parameters
    with code.when(count <= _FEW):
        _insert_each(code, pairs, count)
        code.leave(pairs)
    source, other = code.variable(pairs), code.variable(_pair(pairs, count))
    with code.loop(0, key_bytes) as digit:
        old, new = source.get(), other.get()
        _distribute(code, old, new, count, (digit * 8).to(DType.UINT64))
        source.set(new)
        other.set(old)
    return code.finish("sort_pairs", source.get())


def _pair(pairs: Value, position: Value) -> Value:
    return pairs.code.offset(pairs, position * PAIR_BYTES)


def _insert_each(code: Code, pairs: Value, count: Value) -> None:
    with code.loop(1, count) as position:
        pair, key = (code.load(_pair(pairs, position), type) for type in (_PAIR, _KEY))
        gap = code.variable(position)
        with code.forever() as leave_if:
            here = gap.get()
            leave_if(here.equals(0))
            leave_if(code.load(_pair(pairs, here - 1), _KEY) <= key)
            code.store(_pair(pairs, here), code.load(_pair(pairs, here - 1), _PAIR))
            gap.set(here - 1)
        code.store(_pair(pairs, gap.get()), pair)


def _distribute(code: Code, old: Value, new: Value, count: Value, shift: Value) -> None:
    """One round of counting sort, on the byte of the keys at `shift`."""
    table = code.allocate(INT64, _DIGITS)

    def advance(position: Value) -> Value:
        digit = code.load(_pair(old, position), _KEY) >> shift & _DIGITS - 1
        cell = code.offset(table, digit, DType.INT64)
        before = code.load(cell, INT64)
        code.store(cell, before + 1)
        return before

    with code.loop(0, _DIGITS) as digit:
        code.store(code.offset(table, digit, DType.INT64), code.constant(0))
    with code.loop(0, count) as position:
        advance(position)
    total = code.variable(0)
    with code.loop(0, _DIGITS) as digit:
        cell, start = code.offset(table, digit, DType.INT64), total.get()
        total.set(start + code.load(cell, INT64))
        code.store(cell, start)
    with code.loop(0, count) as position:
        code.store(_pair(new, advance(position)), code.load(_pair(old, position), _PAIR))
