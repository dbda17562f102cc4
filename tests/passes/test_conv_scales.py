"""Batch norm and constant scales go into a convolution's weights, where that is right."""

import numpy as np
import pytest

from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import reductions
from tensorweld.ops.conv import conv, convolution
from tensorweld.passes.conv_scales import fold_conv_scales

rng = np.random.default_rng(0)


def values(*shape):
    return constant(rng.uniform(0.5, 2, shape).astype(np.float32))


def batch_norm(y):
    return (y - values(6, 1, 1)) / values(6, 1, 1) * values(6, 1, 1) + values(1, 6, 1, 1)


def folded(function):
    """The graph after the pass, once its results have been checked against those before it."""
    x = placeholder("x", np.float32, ("n", 6, 8, 8))
    graph, arrays = Graph([x], function(x)), [rng.standard_normal((2, 6, 8, 8), np.float32)]
    expected = interpret(graph, arrays)
    after = fold_conv_scales(graph)
    for result, wanted in zip(interpret(after, arrays), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4)
    return after


def names(graph):
    return [node.op.name for node in graph.nodes if node.op.name != "reshape"]


def marked(graph):
    return ["conv_bn" in node.provenance.marks for node in graph.nodes if node.op is convolution]


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_batch_norm_leaves_only_a_bias(groups):
    graph = folded(lambda x: [batch_norm(conv(x, values(6, 6 // groups, 3, 3), groups=groups))])
    assert names(graph) == ["conv", "add"]
    assert marked(graph) == [True]


def test_a_shared_weight_is_left_as_it_was():
    weight = values(6, 6, 3, 3)
    original = weight.value.copy()
    graph = folded(lambda x: [batch_norm(conv(x, weight)), batch_norm(conv(x, weight))])
    assert marked(graph) == [True, True]
    np.testing.assert_array_equal(weight.value, original)


def test_a_plain_scale_is_folded_but_is_not_called_batch_norm():
    graph = folded(lambda x: [0.5 * conv(x, values(6, 6, 3, 3))])
    assert (names(graph), marked(graph)) == (["conv"], [False])


@pytest.mark.parametrize(
    "after",
    [
        lambda y: [y * values(6)],
        lambda y: [y * values(6, 6, 6)],
        lambda y: [values(6, 1, 1) / (y + 100)],
        lambda y: [y, batch_norm(y)],
        lambda y: [y * np.inf],
        lambda y: [(y - reductions.mean(y, (0, 2, 3), keepdims=True)) * values(6, 1, 1)],
    ],
    ids=["along the width", "full size", "dividend", "also returned", "infinite", "training"],
)
def test_what_cannot_be_folded_keeps_its_weight(after):
    weight = values(6, 6, 3, 3)
    graph = folded(lambda x: after(conv(x, weight)))
    assert [node.inputs[1] for node in graph.nodes if node.op is convolution] == [weight]
