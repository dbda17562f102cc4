"""A loop's later trips enter native code directly, and are still checked."""

import numpy as np
import pytest

from tensorweld import InputError
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import control, indexing
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph


@pytest.fixture(scope="module")
def running_totals():
    table, picks = (
        placeholder("table", "int64", (7, "width")),
        placeholder("picks", "int64", ("n",)),
    )

    def step(state, rows):
        total = 2 * state[0] + indexing.take(table, rows[0], 0)
        return [total], [total]

    _, totals = control.scan(step, [indexing.take(table, constant(0), 0)], [picks])
    return compile_graph(Graph([table, picks], totals), Options())


def test_each_call_has_its_own_sizes(running_totals):
    for width, count in ((3, 5), (19, 4), (3, 1)):
        table, picks = np.arange(7 * width).reshape(7, width), np.arange(count)[::-1] + 1
        wanted = [table[0]]
        for pick in picks:
            wanted.append(2 * wanted[-1] + table[pick])
        np.testing.assert_array_equal(running_totals.run([table, picks])[0], wanted[1:])


def test_a_bad_index_on_a_late_trip_is_reported(running_totals):
    with pytest.raises(InputError, match="41"):
        running_totals.run([np.ones((7, 3), np.int64), np.array([1, 2, 3, 41, 4])])
