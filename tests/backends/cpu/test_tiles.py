"""Products whose width leaves a lone vector, and which therefore take three at a time."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.products.tiles import choose_tile
from tensorweld.backends.cpu.target import AVX2, AVX512
from tensorweld.ir.dtype import DType
from tests.guards import guard_pages


def test_three_vectors_fill_avx2s_registers():
    tiles = [choose_tile(x, DType.FLOAT32, n) for x, n in [(AVX2, 24), (AVX2, 32), (AVX512, 24)]]
    assert [(x.rows, x.columns) for x in tiles] == [(4, 24), (6, 16), (8, 32)]


@pytest.mark.parametrize(
    ("dtype", "columns"),
    [("float32", 19), ("float32", 40), ("float32", 72), ("float64", 11), ("float16", 35)],
)
def test_each_kind_of_right_side(dtype, columns):
    rng = np.random.default_rng(columns)
    x, w, u = (rng.integers(-2, 3, s).astype(dtype) for s in [(29, 801), *[(801, columns)] * 2])

    def products(x, u, turned):
        sparse = np.maximum(x - 1, 0)
        return x @ w + x @ u, x @ turned.T, sparse @ w, sparse @ u, x[:1] @ w, x[:2] @ w

    with guard_pages():
        model = tw.compile(tw.jit(products).graph(x, u, u.T.copy()), threads=3)
    for found, wanted in zip(model(x, u, u.T.copy()), products(x, u, u.T), strict=True):
        np.testing.assert_array_equal(found, wanted)
