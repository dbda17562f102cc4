"""Sorts at the lengths where one method gives way to the next, and of keys that nearly tie."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.rows import sorting, word_sorts
from tests.guards import guard_pages

LENGTHS = [*range(35), 47, 64, 65, 129, 333, 512, 513, 1013, 1024, 1025, 20011]


def assert_sorts(rows_of, lengths=LENGTHS):
    argsort = tw.jit(lambda x: np.argsort(x, kind="stable"))
    with guard_pages():
        for length in lengths:
            x = rows_of(np.random.default_rng(length), (3, length))
            np.testing.assert_array_equal(argsort(x), np.argsort(x, kind="stable"))


def nearly_tied(rng, shape):
    """Clusters that differ only in their last bits, and are far apart."""
    centres = rng.choice([-1e300, -0.1, 0.3, 7e10], shape)
    return (
        centres.view(np.int64) + (rng.integers(0, 9, shape) << rng.integers(0, 30, shape))
    ).view(np.float64)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "int64", "f2", "f4", "f8"])
def test_a_sort_is_stable_with_nan_last(dtype):
    def rows_of(rng, shape):
        x = (rng.standard_normal(shape) * 40).astype(np.int64).astype(dtype)
        if x.dtype.kind == "f":
            x[:, ::7] = np.resize([np.nan, -0.0, np.inf, 0.25, -np.inf, -np.nan], x[:, ::7].shape)
        return x

    assert_sorts(rows_of)


def test_keys_that_fill_all_their_bits():
    assert_sorts(lambda rng, shape: rng.integers(-(2**63), 2**63, shape))


def test_keys_that_are_all_equal():
    assert_sorts(lambda rng, shape: np.full(shape, 2.5))


def test_keys_that_differ_only_in_their_last_bits():
    assert_sorts(nearly_tied)


def test_ties_that_take_several_rounds_as_in_rows_of_a_billion(monkeypatch):
    monkeypatch.setattr(word_sorts, "BITS", 20)
    monkeypatch.setattr(sorting, "sort_positions", sorting.sort_positions.__wrapped__)
    assert_sorts(nearly_tied, [47, 1013, 40009])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_computed_and_gathered_values_along_any_axis(axis):
    rng = np.random.default_rng(axis)
    table, codes = rng.standard_normal(99, np.float32), rng.integers(0, 99, (37, 5, 21))

    def ordered(table, codes):
        return np.sort(table[codes][::-1] * 2, axis) + np.argsort(codes, axis, kind="stable")

    with guard_pages():
        np.testing.assert_array_equal(tw.jit(ordered)(table, codes), ordered(table, codes))
