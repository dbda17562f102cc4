import numpy as np
import pytest

from tensorweld.errors import BadIndex, BadValue
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor, constant, placeholder
from tensorweld.ir.size import symbol
from tensorweld.ops import checking, indexing, maps, matmul
from tensorweld.ops.bodies import Loop, branch_of, drafted, loop_of, why_sequential
from tensorweld.options import Options
from tensorweld.passes.loops import simplify_loops
from tensorweld.passes.runner import run_passes
from tensorweld.pipeline import compile_graph, optimised
from tests.passes.loops.nests import RandomNest, at, branch, controls_in, graph_of, loop, put

n, m, k = map(symbol, "nmk")
ZERO = constant(0.0)


def floats(*shapes):
    return [placeholder(f"x{i}", np.float64, shape) for i, shape in enumerate(shapes)]


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def run(graph, *arrays):
    return compile_graph(graph, Options()).run(list(arrays))


def names(graph):
    return [node.op.name for node in graph.nodes]


def assert_nests_agree(seeds, compiled=False):
    removed = 0
    for seed in seeds:
        nest = RandomNest(seed)
        simpler = run_passes(nest.graph, [simplify_loops(lambda graph: 0)])
        removed += not controls_in(simpler)
        for arrays in map(nest.arrays, range(3)):
            found = run(nest.graph, *arrays) if compiled else interpret(simpler, arrays)
            for x, y in zip(found, interpret(nest.graph, arrays), strict=True):
                np.testing.assert_array_equal(x, y, f"seed {seed}")
    assert compiled or removed > len(seeds) // 8


def test_random_nests_keep_their_meaning():
    assert_nests_agree(range(40))


@pytest.mark.slow
def test_many_random_nests_keep_their_meaning():
    assert_nests_agree(range(40, 400))
    assert_nests_agree(range(400, 425), compiled=True)


@pytest.mark.parametrize("order", ["ijk", "ikj", "kji"])
def test_a_product_by_loops_is_a_matrix_product(order):
    a, b, c = floats((n, k), (k, m), (n, m))
    trips = {"i": n, "j": m, "k": k}

    def nest(c, **index):
        if len(index) < 3:
            name = order[len(index)]
            return loop(trips[name], lambda i, c: nest(c, **index, **{name: i}), c)
        i, j, p = (index[name] for name in "ijk")
        return put(c, (i, j), at(c, i, j) - at(a, i, p) * at(b, p, j))

    graph = graph_of([a, b, c], [nest(c)], nonempty=[n, m, k])
    simpler = optimised(graph, Options())
    assert "matmul" in names(simpler) and not controls_in(simpler)
    if order == "ijk":
        x, y, z = normal((7, 13), (13, 19), (7, 19))
        np.testing.assert_allclose(run(graph, x, y, z)[0], z - x @ y)


def test_a_convolution_by_loops_is_one_sum_over_windows():
    image, taps, out = floats((n + 2, m + 4), (3, 5), (n, m))

    def pixel(i, j):
        def row(u, total):
            return loop(5, lambda v, t: t + at(image, i + u, j + v) * at(taps, u, v), total)

        return loop(3, row, ZERO)

    result = loop(n, lambda i, y: loop(m, lambda j, y: put(y, (i, j), pixel(i, j)), y), out)
    graph = graph_of([out, image, taps], [result], nonempty=[n, m])
    assert names(optimised(graph, Options())).count("sum") == 1
    arrays = normal((7, 19), (9, 23), (3, 5))
    windows = np.lib.stride_tricks.sliding_window_view(arrays[1], (3, 5))
    np.testing.assert_allclose(run(graph, *arrays)[0], (windows * arrays[2]).sum((2, 3)))


def test_a_histogram_is_a_scatter_that_still_checks_its_indices():
    bins, weights = floats((m,), (n,))
    picks = placeholder("picks", np.int64, [n])

    def step(i, h):
        pick = at(picks, i)
        return indexing.scatter(h, indexing.take(h, pick, 0) + at(weights, i), [pick], (None,))

    graph = graph_of([bins, weights, picks], [loop(n, step, bins)])
    assert not controls_in(optimised(graph, Options()))
    [found] = run(graph, np.zeros(3), np.arange(4.0), np.array([2, -1, 0, 2]))
    assert found.tolist() == [2, 0, 4]
    with pytest.raises(BadIndex):
        run(graph, np.zeros(3), np.arange(4.0), np.array([2, 3, 0, 2]))


def test_a_running_maximum_skips_nan_as_python_does():
    x, start = floats((n,), ())
    step = lambda i, top: branch(at(x, i) > top, lambda: [at(x, i)], lambda: [top])  # noqa: E731
    graph = graph_of([x, start], [loop(n, step, start)])
    simpler, values = optimised(graph, Options()), np.array([1.0, np.nan, 3.0, np.nan, 2.0])
    assert not controls_in(simpler)
    for first in (0.0, 7.0, np.nan):
        np.testing.assert_equal(
            interpret(simpler, [values, np.array(first)]), [max(first, *values)]
        )


def test_a_recurrence_stays_a_loop_and_says_why():
    [x] = floats((n,))
    graph = graph_of([x], [loop(n - 1, lambda i, x: put(x, [i + 1], at(x, i) * 0.5), x)])
    [node] = controls_in(optimised(graph, Options()))
    assert why_sequential(node) == "a trip may read or write what another writes"


def test_a_loop_of_no_trips_reads_nothing():
    x, y = floats((n,), (m,))
    graph = graph_of([x, y], [loop(n, lambda i, s: s + maps.exp(at(y, n - 1)), ZERO)])
    simpler = optimised(graph, Options())
    assert "slice" not in names(simpler)
    assert interpret(simpler, [np.ones(0), np.ones(0)]) == [0]


def test_no_intermediate_outgrows_the_arrays():
    """Sums along both axes of every pair would have to store the pairs."""
    x, rows, columns = floats((n,), (n,), (n,))

    def pair(i, j, rows, columns):
        force = maps.exp(maps.sin(at(x, i) - at(x, j)))
        return put(rows, [i], at(rows, i) + force), put(columns, [j], at(columns, j) + force)

    results = loop(n, lambda i, *s: loop(n, lambda j, *s: pair(i, j, *s), *s), rows, columns)
    [both] = controls_in(optimised(graph_of([x, rows, columns], results, [n], n=5000), Options()))
    assert "memory" in why_sequential(both)
    assert not controls_in(
        optimised(graph_of([x, rows, columns], results[:1], [n], n=5000), Options())
    )


def test_unchanged_and_unused_state_goes_and_constants_go_inside():
    [x], weights = floats((3, 5)), constant(normal((5, 5))[0])
    step = lambda i, h, w, unused: (maps.tanh(h @ w), w, unused * h)  # noqa: E731
    graph = graph_of([x], loop(4, step, x, weights, x)[:1])
    [node] = controls_in(optimised(graph, Options()))
    assert node.inputs[2:] == (x,)


@pytest.mark.parametrize("runs", [True, False])
def test_a_product_is_hoisted_only_from_a_loop_that_surely_runs(runs):
    x, w, _ = inputs = floats((3, 5), (5, 5), (n,))
    result = loop(n, lambda i, h: maps.tanh(h + matmul.matmul(x, w)), x)
    graph = graph_of(inputs, [result], nonempty=[n] * runs)
    simpler = optimised(graph, Options())
    assert ("matmul" in names(simpler)) == runs
    arrays = normal((3, 5), (5, 5), 4)
    np.testing.assert_allclose(interpret(simpler, arrays), interpret(graph, arrays))


def test_a_check_outlives_the_results_of_its_loop_and_fails_only_in_its_arm():
    [x] = floats((n,))
    number, state = Tensor(constant(0).type), Tensor(x.type)

    def check(scope):
        value = at(x, symbol("i"))
        scope.sources.append(checking.checked(value, value < 5, "too large"))
        return [state]

    def build(scope):
        scope.measure(number, "i")
        arms = [drafted([], check), drafted([], lambda scope: [state])]
        return [constant(True), *branch_of(at(x, symbol("i")) < 10, arms, [x.shape])]

    graph = graph_of([x], loop_of(n, None, [x], drafted([number, state], build), [x.shape]))
    for simpler in (optimised(graph, Options()), optimised(graph, Options(fuse=False))):
        interpret(simpler, [np.array([1.0, 20.0])])
        with pytest.raises(BadValue, match="too large"):
            interpret(simpler, [np.array([1.0, 7.0])])


def test_a_read_of_what_was_just_written_is_forwarded():
    [x] = floats((n, 3))

    def step(i, x, total):
        x = put(put(x, (i, 0), total * 0.5), (i, 1), total)
        return x, maps.sin(at(x, i, 0))

    [node] = controls_in(optimised(graph_of([x], loop(n, step, x, ZERO + 1)), Options()))
    assert "slice" not in names(Loop.of(node).body)
