"""A stable merge sort of positions by integer keys."""

from functools import cache

from tensorweld.backends.cpu.code import Code, Function
from tensorweld.backends.cpu.target import Target
from tensorweld.backends.cpu.values import INT64, POINTER, Type, Value
from tensorweld.ir.dtype import DType

PAIR = Type(DType.INT64, 2)
PAIR_BYTES = 16


def sort_key(x: Value) -> Value:
    """An int64 in the same order as `x`, with the two zeros equal and every NaN last."""
    if x.dtype is DType.UINT64:
        return x.bits_as(DType.INT64) ^ -(2**63)
    if not x.dtype.is_float:
        return x.to(DType.INT64)
    bits = x.to(DType.FLOAT64).bits_as(DType.INT64)
    signed = x.code.select(bits < 0, -(2**63) - bits, bits)
    return x.code.select(x.differs(x), 2**63 - 1, signed)


@cache
def merge_sort(target: Target) -> Function:
    """`(pairs, count)` gives the address of the sorted (key, position) pairs.

    There must be room for `count` more pairs after them.
    """
    code = Code(target, [POINTER, INT64], POINTER)
    pairs, count = code.parameters
    source, other = code.variable(pairs), code.variable(code.offset(pairs, count * PAIR_BYTES))
    run = code.variable(1)
    with code.forever() as leave_if:
        length, old, new = run.get(), source.get(), other.get()
        leave_if(length >= count)
        with code.loop(0, count, 2 * length) as start:
            middle, end = (
                code.minimum(start + length, count),
                code.minimum(start + 2 * length, count),
            )
            left, right = code.variable(start), code.variable(middle)
            with code.loop(start, end) as position:
                i, j = left.get(), right.get()
                a, b = (
                    code.load(code.offset(old, x * PAIR_BYTES), INT64)
                    for x in (i, code.minimum(j, end - 1))
                )
                takes_left = (j >= end) | ((i < middle) & (a <= b))
                pair = code.load(code.offset(old, code.select(takes_left, i, j) * PAIR_BYTES), PAIR)
                code.store(code.offset(new, position * PAIR_BYTES), pair)
                left.set(i + takes_left.to(DType.INT64))
                right.set(j + (~takes_left).to(DType.INT64))
        source.set(new)
        other.set(old)
        run.set(2 * length)
    return code.finish("merge_sort", source.get())
