"""A matrix times its own transpose."""

import numpy as np
import pytest

import tensorweld as tw


def flops(function, *arrays):
    return sum(kernel.flops for kernel in function.report(*arrays).kernels)


@pytest.mark.parametrize("side", [256, 257, 258, 451])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_it_takes_fewer_multiplies_and_gives_the_same_bits(side, dtype):
    x = np.random.default_rng(side).standard_normal((side, 403)).astype(dtype)
    x[3, 5], x[200, 7] = np.inf, np.nan
    general, by_rows = tw.jit(lambda x, y: x @ y.T, exact=True), tw.jit(lambda x: x @ x.T)
    np.testing.assert_array_equal(by_rows(x), general(x, x.copy()))
    assert flops(by_rows, x) < 0.7 * flops(general, x, x.copy())


def test_columns_of_integers_feed_a_reduction():
    x = np.random.default_rng(0).integers(-9, 9, (300, 270), np.int32)

    def nearest(x):
        return (x.T @ x - 10_000 * np.eye(270, dtype=np.int32)).argmax(axis=1)

    np.testing.assert_array_equal(tw.jit(nearest)(x), nearest(x))


def test_a_square_matrix_times_itself_is_not_taken_for_one():
    x = np.random.default_rng(0).integers(-9, 9, (256, 256)).astype(np.float32)
    np.testing.assert_array_equal(tw.jit(lambda x: x @ x)(x), x @ x)
