"""A loop's later trips enter native code directly, and are still checked."""

import numpy as np
import pytest

from tensorweld import InputError
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor, constant, placeholder
from tensorweld.ops import control, indexing, maps
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tensorweld.plan import plan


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


def test_many_trips_are_made_natively(running_totals, monkeypatch):
    monkeypatch.setattr(plan, "run_node", None)
    for width, count in ((3, 8), (0, 9), (19, 31), (40_000, 12)):
        table, picks = np.arange(7 * width).reshape(7, width), np.arange(count) % 7
        wanted = [table[0]]
        for pick in picks:
            wanted.append(2 * wanted[-1] + table[pick])
        np.testing.assert_array_equal(running_totals.run([table, picks])[0], wanted[1:])
    with pytest.raises(InputError, match="41"):
        running_totals.run([np.ones((7, 3), np.int64), np.array([1] * 20 + [41, 4])])


@pytest.mark.parametrize("limit", [0, 1, 2, 500, 501])
def test_a_loop_that_stops_early_gives_its_last_state_and_keeps_its_first(limit):
    first, last = placeholder("first", "int64", (999,)), placeholder("last", "int64", ())
    number, a, b = (Tensor(x.type) for x in (last, first, first))
    body = control.draft([number, a, b], lambda: [maps.less(number, last), b, a + number, a])
    results = control.loop.apply(
        *(constant(np.int64(2**63 - 1)), constant(True), first, first, *body.captured),
        body=body.close(body.captured),
        carried=2,
        shapes=((999,), (999,), ("made", 999)),
    )
    graph, arrays = Graph([first, last], results), [np.arange(999), np.array(limit)]
    given = compile_graph(graph, Options()).run(arrays)
    np.testing.assert_array_equal(arrays[0], np.arange(999))
    for result, wanted in zip(given, interpret(graph, arrays), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
