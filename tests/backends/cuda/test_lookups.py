"""Random programs that index a table by what they have folded or sorted, against NumPy."""

import numpy as np
import pytest

import tensorweld as tw

SCORES = [
    lambda x, w: x,
    lambda x, w: x @ w,
    lambda x, w: (x @ w).T,
    lambda x, w: x[:1] @ w,
    lambda x, w: x - x.max(0),
    lambda x, w: x * x.sum(1, keepdims=True),
]
INDICES = [
    lambda y: y.argmax(-1),
    lambda y: y.argmin(0),
    lambda y: (y > 0).sum(1),
    lambda y: np.abs(y[:2]).astype(np.int64) % 71,
    lambda y: np.argsort(y, axis=1, kind="stable")[:2],
]
READS = [
    lambda table, i: table[i],
    lambda table, i: table[i].sum(-1),
    lambda table, i: table.T[:, i],
    lambda table, i: table[i].argmax(-1),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_table_indexed_by_folds(place, seed):
    rng = np.random.default_rng(seed)
    score, index, read = (rng.choice(options) for options in (SCORES, INDICES, READS))
    rows, depth, columns, width = rng.choice([3, 16, 20, 37, 60], 4)
    shapes = (rows, depth), (depth, columns), (71, width)
    arrays = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]

    def program(x, w, table):
        return read(table, index(score(x, w)))

    found = tw.jit(program, device="cuda", whole=True)(*arrays)
    np.testing.assert_array_equal(found, program(*arrays), strict=True)
