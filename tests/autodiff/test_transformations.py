"""Batching against a loop, and tangents against differences, for every primitive and block."""

import numpy as np
import pytest

from tensorweld.autodiff.batching import batched
from tensorweld.autodiff.forward import tangents
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor, TensorType, constant
from tensorweld.ir.size import symbol
from tensorweld.ir.verifier import verify
from tensorweld.ops import control, indexing, maps, reductions, views
from tensorweld.ops.host import library
from tests.autodiff.differences import STEP, backward_graph
from tests.autodiff.test_derivatives import CASES, ROW, X
from tests.ops.composing import graph_of, normal

SQUARE = normal(5, 5) + 4 * np.eye(5)


def recurrent(x, row):
    """The second state takes a trip to depend on anything, and the count never does."""

    def step(state, rows):
        a, b, count = state
        return [maps.tanh(a + rows[0]), b + a * row, count + 1], [b * count, count]

    zeros = views.full(row.shape, 0, row.dtype)
    state, rows = control.scan(step, [zeros, zeros, constant(1.0)], [x])
    return [*state, *rows]


def triangular(x):
    def step(i, state):
        total = reductions.sum(
            views.strided_slice(state[0], (i, 0), (1, 1), (1, i + 1)), keepdims=True
        )
        return [views.place(state[0], maps.sin(total), (i, 4), (1, 1))]

    return control.counted_loop("i", 3, step, [x])


def halving(x):
    """As many trips as its data needs."""
    number, y = Tensor(TensorType(DType.INT64, ())), Tensor(x.type)
    body = control.draft([number, y], lambda: [reductions.max(maps.abs(y)) > 0.4, maps.sin(y) / 2])
    attrs = {"body": body.close([]), "carried": 1, "shapes": (x.shape,)}
    return control.loop(constant(99), constant(True), x, **attrs)


def choosing(second_arm):
    def function(x, row):
        arms = [
            control.draft([], build)
            for build in (lambda: [x * row, row], lambda: [second_arm(x), row])
        ]
        then, otherwise = (arm.close([x, row]) for arm in arms)
        flag = reductions.sum(maps.sin(row * 9)) > 0
        shapes = x.shape, row.shape
        return control.branch.apply(flag, x, row, then=then, otherwise=otherwise, shapes=shapes)

    return function


def transformed(x):
    [z] = library.call("numpy.fft.rfft", x, dtypes=[DType.COMPLEX128], n=4, axis=0)
    return [maps.abs(z), maps.imag(z * z)]


EVERYTHING = CASES | {
    "scan": (recurrent, X, ROW),
    "counted loop": (triangular, X),
    "while": (halving, X),
    "branch": (choosing(maps.exp), X, ROW),
    "branch that can fail": (choosing(lambda x: indexing.take(x, constant([2, 0, 0]), 0)), X, ROW),
    "solve": (lambda a, b: library.call("numpy.linalg.solve", a, b=b), SQUARE, ROW),
    "solve for columns": (lambda a, b: library.call("numpy.linalg.solve", a, b=b), SQUARE, X.T),
    "eigh": (lambda a: [maps.abs(x) for x in library.call("numpy.linalg.eigh", a)], SQUARE),
    "scipy": (lambda a: library.call("scipy.linalg.det", a), SQUARE),
    "transform": (transformed, X),
}
WITH_SUBGRAPHS = ("scan", "counted loop", "while", "branch", "branch that can fail")


def assert_batches(graph, arrays, chosen):
    size = symbol("batch")
    stacked = {
        graph.inputs[n]: Tensor(TensorType(DType.of(arrays[n].dtype), (size, *arrays[n].shape)))
        for n in chosen
    }
    outputs, sources = batched(size, stacked, graph.outputs, graph.size_sources)
    verify(whole := Graph([stacked.get(x, x) for x in graph.inputs], outputs, size_sources=sources))
    examples = [
        [np.asarray(x * scale) if n in chosen else x for n, x in enumerate(arrays)]
        for scale in (1, 0.3, 1.1)
    ]
    given = [
        np.stack(xs) if n in chosen else xs[0] for n, xs in enumerate(zip(*examples, strict=True))
    ]
    wanted = zip(*(interpret(graph, example) for example in examples), strict=True)
    for found, each in zip(interpret(whole, given), wanted, strict=True):
        np.testing.assert_allclose(np.broadcast_to(found, np.shape(each)), each, 1e-9, 1e-12)


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_batch_is_a_loop_over_its_examples(name):
    function, *arrays = EVERYTHING[name]
    graph, positions = graph_of(function, *arrays), range(len(arrays))
    for chosen in {tuple(positions), *((n,) for n in positions)}:
        assert_batches(graph, arrays, chosen)
    if name not in WITH_SUBGRAPHS:
        seeds = [normal(*x.shape) for x in graph.outputs]
        assert_batches(backward_graph(graph, positions), [*arrays, *seeds], [0, len(arrays)])


@pytest.mark.parametrize("name", EVERYTHING)
def test_tangents_match_differences(name):
    function, *arrays = EVERYTHING[name]
    graph = graph_of(function, *arrays)
    for position, x in enumerate(graph.inputs):
        direction = normal(*x.shape, seed=7)
        new, slopes = tangents(graph.outputs, {x: constant(direction)})
        outputs = [slopes.get(y, views.full(y.shape, 0, y.dtype)) for y in graph.outputs]
        verify(pushed := Graph(graph.inputs, [*outputs, *(new.get(y, y) for y in graph.outputs)]))
        above, below, at = (
            interpret(
                graph,
                [
                    np.asarray(y + step * direction) if n == position else y
                    for n, y in enumerate(arrays)
                ],
            )
            for step in (STEP, -STEP, 0)
        )
        wanted = [(a - b) / (2 * STEP) for a, b in zip(above, below, strict=True)]
        for found, expected in zip(interpret(pushed, arrays), [*wanted, *at], strict=True):
            np.testing.assert_allclose(found, expected, 1e-6, 1e-6, equal_nan=False)
