"""Sorts at the lengths where one method gives way to the next, and of keys that nearly tie."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.rows import sorting, word_sorts
from tests.guards import guard_pages

LENGTHS = [*range(35), 47, 64, 65, 129, 333, 512, 513, 1013, 1024, 1025, 4097, 20011]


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


def awkward(dtype, shape, has_oddities):
    x = (np.random.default_rng(shape).standard_normal(shape) * 40).astype(np.int64).astype(dtype)
    if x.dtype.kind == "f":
        x[:, ::5] = np.resize([np.inf, -np.inf, 0.25], x[:, ::5].shape)
        if has_oddities:
            x[0, ::7], x[1, ::3] = np.nan, np.resize([0.0, -0.0], x[1, ::3].shape)
    return x


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "uint64", "f2", "f4", "f8"])
def test_values_alone_keep_the_bits_of_a_stable_sort(dtype):
    sort = tw.jit(lambda x: np.sort(x, kind="stable"))
    with guard_pages():
        for length in reversed(LENGTHS):
            x = awkward(dtype, (3, length), has_oddities=True)
            assert sort(x).tobytes() == np.sort(x, kind="stable").tobytes()
    assert "= sort(" in sort.report(awkward(dtype, (3, 333), False)).kernels[0].source()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "int64", "f4"])
def test_either_end_of_an_order_is_selected(dtype):
    def ends(x, y):
        first, last = np.argsort(x, kind="stable"), np.argsort(y, kind="stable")
        return first[:, :5], first[1:, 2:70:3], last[:, ::-1][:, :3], last[:, -40:]

    jitted = tw.jit(ends)
    with guard_pages():
        for length in reversed(LENGTHS):
            x = awkward(dtype, (3, length), has_oddities=True)
            for rows in (x, np.sort(x), np.sort(x)[:, ::-1].copy(), np.zeros_like(x)):
                for found, wanted in zip(jitted(rows, rows), ends(rows, rows), strict=True):
                    np.testing.assert_array_equal(found, wanted, strict=True)
    x = awkward(dtype, (3, 1013), False)
    source = "".join(kernel.source() for kernel in jitted.report(x, x).kernels)
    assert source.count(" for r0 < ") == 2


@pytest.mark.parametrize("axis", [0, 1])
def test_the_least_values_along_either_axis(axis):
    def least(x):
        return np.moveaxis(np.sort(x * 2, axis)[:3, :3], axis, 0), np.sort(x, axis)[-1:, -1:]

    x = np.random.default_rng(axis).standard_normal((131, 77), np.float32)
    jitted = tw.jit(least)
    for found, wanted in zip(jitted(x), least(x), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert jitted.verify(x)


@pytest.mark.parametrize("dtype", ["int64", "f4"])
def test_membership_in_a_table_of_any_length(dtype):
    isin, x = tw.jit(lambda x, table: np.isin(x, table)), awkward(dtype, (3, 41), True)
    for length in (129, 256, 257, 7):
        table = np.resize(np.append(x[0], awkward(dtype, (3, length), False)), length)
        table[-1] = x[2, 1]
        np.testing.assert_array_equal(isin(x, table), np.isin(x, table), strict=True)
