import numpy as np
import pytest

from tensorweld.errors import UnsupportedError
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor, constant, placeholder
from tensorweld.ir.size import evaluate, symbol
from tensorweld.ops import control, maps, reductions, views
from tensorweld.ops.bodies import Scope, drafted, loop_of, with_checks
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph, optimised
from tests.autodiff.differences import assert_matches_differences, backward_graph
from tests.passes.loops.nests import RandomNest, at, branch, graph_of, loop, put
from tests.passes.loops.test_simplify_loops import floats, normal

n, m = map(symbol, "nm")


def assert_right(graph, arrays, order=1, compiled=True):
    backward, arguments = assert_matches_differences(graph, arrays)
    if order > 1:
        assert_right(backward, arguments, order - 1, compiled=False)
    if compiled:
        found = compile_graph(backward, Options()).run(arguments)
        for x, y in zip(found, interpret(backward, arguments), strict=True):
            np.testing.assert_allclose(x, y, 1e-9, 1e-9)


def largest_tape(graph, **sizes):
    """In elements, over all the loops that stack rows."""
    backward = optimised(backward_graph(graph, range(len(graph.inputs))), Options())
    loops = [node for node in backward.nodes if node.op is control.loop]
    stacks = [x for node in loops for x in node.outputs[node.attrs["carried"] :]]
    return max(evaluate(x.size, sizes) for x in stacks)


def recurrence():
    x, gain = floats((n,), ())
    step = lambda i, y: put(y, [i + 1], maps.sin(at(y, i) * gain) + at(x, i + 1))  # noqa: E731
    return graph_of([x, gain], [loop(n - 1, step, x)], [n])


def triangular_solve():
    lower, b = floats((n, n), (n,))

    def step(i, x):
        row = views.reshape(views.strided_slice(lower, (i, 0), (1, 1), (1, i)), [i])
        known = reductions.sum(row * views.narrow(x, 0, 0, i))
        return put(x, [i], (at(x, i) - known) / (2 + at(lower, i, i) ** 2))

    return graph_of([lower, b], [loop(n, step, b)], [n])


def relaxation():
    [grid] = floats((n, m))

    def point(i, j, u):
        return put(u, (i + 1, j + 1), maps.tanh(at(u, i, j + 1) * at(u, i + 1, j)) + at(u, i, j))

    sweep = lambda i, u: loop(m - 1, lambda j, u: point(i, j, u), u)  # noqa: E731
    return graph_of([grid], [loop(n - 1, sweep, grid)], [n, m])


def newton_roots():
    [x] = floats((n,))
    number, root = Tensor(constant(0).type), Tensor(x.type)

    def build(scope):
        better = (root + (1 + x * x) / root) / 2
        return [reductions.max(maps.abs(better - root)) > 1e-3, better]

    body = drafted([number, root], build)
    return graph_of([x], loop_of(2**63 - 1, None, [1 + x * x], body, [x.shape]), [n])


def recurrent_layer():
    xs, h, w = floats((n, 3), (1, 3), (3, 3))

    def step(state, rows):
        after = maps.tanh(state[0] @ w + rows[0])
        return [after], [after * after]

    last, rows = control.scan(step, [h], [xs])
    return Graph([xs, h, w], [*last, *rows])


CASES = {
    recurrence: [(7,), ()],
    triangular_solve: [(5, 5), (5,)],
    relaxation: [(4, 5)],
    newton_roots: [(3,)],
    recurrent_layer: [(5, 3), (1, 3), (3, 3)],
}


@pytest.mark.parametrize("build", CASES)
def test_first_derivatives(build):
    assert_right(build(), normal(*CASES[build]), compiled=build is triangular_solve)


@pytest.mark.slow
@pytest.mark.parametrize("build", CASES)
def test_second_derivatives(build):
    assert_right(build(), normal(*CASES[build]), order=2)


def test_only_the_part_that_a_trip_reads_is_saved():
    assert largest_tape(recurrence(), n=100) <= 100
    assert largest_tape(relaxation(), n=100, m=30) <= 100 * 30
    assert largest_tape(triangular_solve(), n=100) <= 100 * 100


def test_a_loop_of_no_trips_passes_the_gradient_on():
    assert_right(recurrence(), normal(1, ()), compiled=False)


def test_an_arm_that_is_not_taken_and_a_value_that_is_replaced_contribute_zero():
    [x] = floats((n,))

    def step(i, y):
        old = at(y, i)
        [new] = branch(at(x, i) > 0, lambda: [old], lambda: [constant(0.0)])
        return put(y, [i], new)

    backward = backward_graph(graph_of([x], [loop(n, step, maps.sqrt(x))]), [0])
    _, found = interpret(backward, [np.array([-1.0, 0.0, 4.0]), np.ones(3)])
    assert found.tolist() == [0, 0, 0.25]


def test_state_that_grows_is_refused():
    [x] = floats((3,))
    number, state = Tensor(constant(0).type), placeholder("", np.float64, ["length"])
    body = drafted([number, state], lambda scope: [constant(True), views.concat([state, x], 0)])
    graph = graph_of([x], loop_of(4, None, [x], body, [["total"]]))
    with pytest.raises(UnsupportedError, match="data decide the shapes"):
        backward_graph(graph, [0])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_nests(seed):
    nest = RandomNest(seed, DType.FLOAT64)
    *state, picks, of_n, of_m = nest.arrays(seed)
    inputs, scope = (*nest.state, *nest.graph.inputs[-2:]), Scope()
    outputs = scope.run(nest.graph, [*nest.state, constant(picks), *inputs[-2:]])
    graph = with_checks(Graph(inputs, outputs), scope.checks)
    assert_right(graph, [*normal(*map(np.shape, state)), of_n, of_m], compiled=seed % 4 == 0)
