import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps

rng = np.random.default_rng(0)
WEIGHT = rng.standard_normal((45, 19), np.float32)


def compiled(leading, finish, **options):
    taken = placeholder("taken", "bool", (*leading, 1, 1))
    x = placeholder("x", "float32", (5, 3, "rows", 45))
    y = x @ constant(WEIGHT)
    return tw.compile(Graph([taken, x], [finish(maps.where(taken, y, 2), y)]), **options)


@pytest.mark.parametrize(
    "leading, options",
    [((5, 3), {"threads": 3}), ((5, 1), {"fuse": False}), ((1, 3), {"threads": 1}), ((1, 1), {})],
)
def test_a_product_is_computed_for_the_rows_that_take_it(leading, options):
    model = compiled(leading, lambda chosen, y: -chosen, **options)
    assert "< 45) if " in model.report().kernels[0].source()
    for share, rows in ((0, 7), (0.5, 71), (0.5, 1), (0.5, 0), (1, 33)):
        taken = rng.random((*leading, 1, 1)) < share
        x = rng.standard_normal((5, 3, rows, 45), np.float32)
        np.testing.assert_allclose(model(taken, x), -np.where(taken, x @ WEIGHT, 2), atol=2e-5)
        assert model.verify({"taken": taken, "x": x}).ok


def test_a_product_that_is_also_read_elsewhere_is_computed_in_full():
    taken, x = rng.random((5, 3, 1, 1)) < 0.5, rng.random((5, 3, 7, 45), np.float32)
    found = compiled((5, 3), lambda chosen, y: chosen - y)(taken, x)
    np.testing.assert_allclose(found, np.where(taken, 0, 2 - x @ WEIGHT), atol=2e-5)
