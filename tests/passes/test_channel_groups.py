"""A group norm after a convolution works on the channels where they lie, however it is spelled."""

import numpy as np
import pytest

from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.conv import conv, conv_transpose
from tensorweld.ops.nn.norms import group_norm
from tensorweld.options import Options
from tensorweld.passes.channel_groups import ungroup_channels
from tensorweld.pipeline import compile_graph

rng = np.random.default_rng(0)
X = placeholder("x", np.float32, ("n", 5, 13, "width"))


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def as_exported(y, groups, scale_shape=None):
    flat = views.reshape(y, (y.shape[0], groups, y.size // y.shape[0] // groups))
    centred = flat - reductions.mean(flat, 2, keepdims=True)
    spread = maps.sqrt(reductions.mean(centred * centred, 2, keepdims=True) + 1e-5)
    return views.reshape(centred / spread * constant(normal(*scale_shape or (groups, 1))), y.shape)


def checked(graph, *shape):
    """The executable, once it has matched the interpreter, in which no pass has a part."""
    executable, arrays = compile_graph(graph, Options()), [normal(*shape)]
    for found, wanted in zip(executable.run(arrays), interpret(graph, arrays), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    return executable


@pytest.mark.parametrize("spelling", [as_exported, group_norm])
@pytest.mark.parametrize("groups", [3, 21])
def test_the_pixels_are_summed_for_each_channel(spelling, groups):
    graph = Graph([X], [spelling(conv(X, constant(normal(21, 5, 2, 1))), groups)])
    checked(graph, 2, 5, 13, 11)
    summed = [x.inputs[0].shape for x in ungroup_channels(graph).nodes if x.op.name == "sum"]
    assert [shape[1:3] for shape in summed] == [(21, 12), (groups, 21 // groups)] * 2


def test_an_operand_that_varies_within_a_group_is_left_alone():
    x = placeholder("x", np.float32, (2, 5, 4, 3))
    y = conv(x, constant(normal(6, 5, 1, 1)))
    checked(Graph([x], [as_exported(y, 2, scale_shape=(36,))]), 2, 5, 4, 3)


def test_channels_stay_last_through_a_transposed_convolution_and_a_group_norm():
    x = placeholder("x", np.float32, (1, 5, 41, 37))
    y = conv_transpose(x, constant(normal(5, 28, 4, 4)), constant(normal(28)), strides=2, pads=1)
    y = conv(maps.tanh(as_exported(y, 4)), constant(normal(9, 28, 2, 2)), strides=2)
    fused = checked(Graph([x], [y]), 1, 5, 41, 37).first.fused
    images = [x.tensor for x in fused.crossings if x.tensor.size > 10_000]
    assert images
    assert {fused.layouts.order(x)[-1] for x in images} == {1}
