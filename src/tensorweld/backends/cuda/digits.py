"""Products of integers on the tensor cores, which multiply only signed bytes.

An integer is a sum of signed bytes times powers of 256. The products of those digits, shifted and
added, give the same bits as the integers' own wrapping sum.
"""

from functools import reduce

from tensorweld.backends.cuda.arithmetic import INT32, bitcast, cast, literal
from tensorweld.backends.cuda.code import Code, Value
from tensorweld.ir.dtype import DType

SMALLEST_DEPTH = 32
_UNSATURATED_TERMS = (1 << 17) - 1
"""The tensor cores' sums stop at the ends of int32, which so many terms cannot reach."""


def _digits(code: Code, x: Value, result: DType) -> list[Value]:
    if x.dtype is DType.INT8:
        return [x]
    count = min(x.dtype.itemsize + 1, result.itemsize)
    rest, digits = bitcast(code, x, INT32) if x.dtype is DType.UINT32 else cast(code, x, INT32), []
    for _ in range(count):
        digits.append(cast(code, rest, DType.INT8))
        rest = code.let("({} + 128) >> 8", INT32, rest)
    return digits


def add_product(
    code: Code, left: Value, right: Value, total: Value, result: DType, terms: int
) -> Value:
    """`total` is an int32 that sums `terms` in all. Only the bits of `result` are right."""

    def dot(sums: Value, pair: tuple[Value, Value]) -> Value:
        return code.let("byte_dot({}, {}, {})", INT32, *pair, sums, shape=total.shape)

    lefts, rights = (_digits(code, x, result) for x in (left, right))
    if len(lefts) == len(rights) == 1 and terms <= _UNSATURATED_TERMS:
        return dot(total, (lefts[0], rights[0]))
    for place in range(min(len(lefts) + len(rights) - 1, result.itemsize)):
        pairs = [
            (x, y) for n, x in enumerate(lefts) for m, y in enumerate(rights) if n + m == place
        ]
        sums = reduce(dot, pairs, literal(code, 0, INT32, total.shape))
        total = code.let(f"wrapping_add({{}}, {{}} << {8 * place})", INT32, total, sums)
    return total
