import numpy as np
import pytest

import tensorweld as tw
from tests.backends.cuda.helpers import checked, floats, launches


def order(x):
    return np.argsort(x, axis=0, kind="stable")


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint32", "bool"])
def test_a_long_sort_is_stable(place, dtype):
    x = np.random.default_rng(0).integers(-40, 40, (700, 2)).astype(dtype)
    if x.dtype.kind == "f":
        x[::53], x[5::71], x[7::90] = np.nan, -0.0, np.inf
    np.testing.assert_array_equal(tw.jit(order, device="cuda")(x), order(x))


def test_lengths_around_the_ends_of_runs(place):
    compiled, rng = tw.jit(order, device="cuda"), np.random.default_rng(0)
    for length in (300, 1, 256, 257, 511, 512, 513, 1025):
        x = rng.integers(0, 200, length).astype(np.int32)
        np.testing.assert_array_equal(compiled(x), order(x))


def test_a_million_elements_take_twelve_merges_of_one_code(place):
    [kernel] = tw.jit(order, device="cuda").report(np.empty(1 << 20, np.float32)).kernels
    assert launches(kernel) == 13
    assert len(set(kernel.source("triton").strip().split("\n\n"))) == 3


@pytest.mark.parametrize("depth, length", [(37, 70), (16, 30)])
def test_keys_that_are_products_are_each_ranked_once(place, depth, length):
    x, w = floats((3, depth), (depth, length))
    checked(lambda x, w: (np.argsort(x @ w), np.sort(x @ w + 1)), x, w)
