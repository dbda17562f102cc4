"""The size algebra against Python's integers."""

import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorweld.ir.element import Axis, flatten, unflatten
from tensorweld.ir.size import (
    evaluate,
    floor_div,
    maximum,
    minimum,
    product,
    provably_nonnegative,
    substitute,
    symbol,
)
from tests.graphs import slice_bounds

A, B = symbol("a"), symbol("b")
ROW, COLUMN = Axis("row", A), Axis("column", 12)
LEAVES = {"a": A, "b": B, "row": ROW.size, "column": COLUMN.size}
SYMBOLIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": minimum, "max": maximum}
SYMBOLIC |= {"//": floor_div, "%": operator.mod}
PLAIN = SYMBOLIC | {"min": min, "max": max, "//": operator.floordiv}

divisors = st.sampled_from([2, 3, 4, 12, 24, "a", ("*", "a", 12), ("+", "a", "b"), ("+", "b", 1)])
trees = st.recursive(
    st.sampled_from(list(LEAVES)) | st.integers(-13, 25),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=7,
)


def compute(tree, leaves, operations):
    if isinstance(tree, tuple):
        return operations[tree[0]](*(compute(x, leaves, operations) for x in tree[1:]))
    return leaves.get(tree, tree)


@settings(max_examples=1000)
@given(trees, st.integers(1, 30), st.integers(0, 30), st.integers(0, 29), st.integers(0, 11))
def test_simplifying_keeps_the_value_and_proofs_are_sound(tree, a, b, row, column):
    size = compute(tree, LEAVES, SYMBOLIC)
    wanted = compute(tree, {"a": a, "b": b, "row": row % a, "column": column}, PLAIN)
    assert evaluate(substitute(size, {ROW: row % a, COLUMN: column}), {"a": a, "b": b}) == wanted
    assert wanted >= 0 or not provably_nonnegative(size)


@pytest.mark.parametrize("shape", [(A, B, 6), (3, A + B, 1, 4), (A * B, 12, 32)])
def test_an_index_survives_a_trip_through_its_offset(shape):
    index = tuple(Axis(f"i{n}", size).position for n, size in enumerate(shape))
    assert unflatten(flatten(index, shape), shape) == index


def test_a_product_of_many_sums_stays_short():
    size = product(symbol(f"s{n}") + A // (n + 2) + 1 for n in range(12))
    assert len(size.terms) < 100
    values = {"a": 20, **{f"s{n}": n for n in range(12)}}
    assert evaluate(size, values) == math.prod(n + 20 // (n + 2) + 1 for n in range(12))


def test_a_remainder_is_known_to_be_in_range():
    assert provably_nonnegative(A % 8)
    assert provably_nonnegative(7 - A % 8)
    assert not provably_nonnegative(6 - A % 8)


@pytest.mark.parametrize("start, stop", [(1, None), (None, -1), (2, -3)])
def test_the_size_of_a_slice_of_a_slice_stays_short(start, stop):
    size, items = A, range(100)
    for _ in range(12):
        size, items = slice_bounds(size, start, stop, 1)[1], items[start:stop]
    assert evaluate(size, {"a": 100}) == len(items)
    assert evaluate(size, {"a": 5}) == 0
    assert len(str(size)) < 200
