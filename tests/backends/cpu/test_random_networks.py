"""Seeded convolutional networks, wide enough for every kind of product, against the interpreter."""

import numpy as np
import pytest

from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps, views
from tensorweld.ops.conv import conv, conv_transpose
from tensorweld.ops.nn.norms import group_norm
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.guards import guard_pages


def random_network(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    arrays = [normal(pick(1, 1, 3), pick(1, 3, 12), *rng.integers(7, 24, 2).tolist())]
    _, *sizes = arrays[0].shape
    inputs = [placeholder("x", "float32", pick(("n", *sizes), ("n", sizes[0], "h", "w")))]

    def weight(*shape, terms):
        value = normal(*shape) / np.float32(terms**0.5)
        if pick(True, True, False):
            return constant(value)
        arrays.append(value)
        inputs.append(placeholder(f"w{len(inputs)}", "float32", shape))
        return inputs[-1]

    x = inputs[0]
    for _ in range(4):
        channels, outputs = x.shape[1], pick(6, 24, 36, 66, 84, 132, 192)
        groups, side = pick(1, 1, 3) if channels % 3 == 0 else 1, pick(1, 1, 2, 3)
        terms, stride = channels // groups * side**2, pick(1, 1, 2)
        if pick(*[False] * 5, True):
            w = weight(channels, outputs // groups, side, side, terms=terms)
            y = conv_transpose(x, w, strides=stride, groups=groups)
        else:
            w = weight(outputs, channels // groups, side, side, terms=terms)
            y = conv(x, w, constant(normal(outputs)), stride, side // 2, groups=groups)
        y = group_norm(y, pick(2, 3), eps=0.1) if pick(False, False, True) else y
        y = y + x if y.shape == x.shape else y
        y = maps.maximum(y - pick(0, 0, 1), 0)
        x = views.concat([x, y], 1) if y.shape[2:] == x.shape[2:] and pick(False, True) else y
    return Graph(inputs, [x]), arrays


@pytest.mark.parametrize(
    "seed", [n if n < 4 else pytest.param(n, marks=pytest.mark.slow) for n in range(40)]
)
def test_a_network_is_right_with_the_same_bits_on_any_number_of_threads(seed):
    graph, arrays = random_network(seed)
    [wanted] = interpret(graph, arrays)
    with guard_pages():
        [found] = compile_graph(graph, Options(threads=3)).run(arrays)
    np.testing.assert_allclose(found, wanted, atol=1e-4 * max(np.abs(wanted).max(), 1))
    assert compile_graph(graph, Options(threads=1)).run(arrays)[0].tobytes() == found.tobytes()
