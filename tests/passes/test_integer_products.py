"""Which products of dequantised bytes become integer products, and that all stay right."""

import numpy as np
import pytest

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Kind, constant, placeholder
from tensorweld.ops import conv, views
from tensorweld.ops.quantization import dequantize
from tensorweld.options import Options
from tensorweld.passes.integer_products import integer_products
from tensorweld.passes.runner import run_passes
from tensorweld.pipeline import compile_graph
from tests.frontends.onnx.peer import Draws


def convolution(groups):
    return lambda x, weight: conv.conv(x, weight, pads=1, groups=groups)


def transposed(x, weight):
    return x @ views.matrix_transpose(weight)


def flattened(x, weight):
    return views.reshape(x, (3, 14)) @ weight


@pytest.mark.parametrize(
    ("layer", "x_shape", "weight_shape", "scale_shape", "integer"),
    [
        pytest.param(transposed, (2, 3, 7), (5, 7), (5, 1), True, id="a scale for each column"),
        pytest.param(transposed, (2, 3, 7), (7, 7), (7,), False, id="scales along the sum"),
        pytest.param(flattened, (3, 2, 7), (14, 5), (), True, id="through a reshape"),
        pytest.param(transposed, (1, 33027), (2, 33027), (), False, id="int32 might overflow"),
        pytest.param(convolution(1), (2, 4, 5, 7), (6, 4, 3, 3), (6, 1, 1, 1), True, id="conv"),
        pytest.param(convolution(2), (2, 4, 5, 7), (6, 2, 3, 3), (6, 1, 1, 1), True, id="grouped"),
        pytest.param(
            convolution(4), (2, 4, 5, 7), (8, 1, 3, 3), (8, 1, 1, 1), True, id="depthwise"
        ),
        pytest.param(convolution(1), (2, 4, 5, 7), (4, 4, 3, 3), (4, 1, 1), False, id="per input"),
    ],
)
def test_a_dequantised_product(layer, x_shape, weight_shape, scale_shape, integer):
    draw = Draws()
    x = placeholder("x", "uint8", x_shape)
    weight, scales = (
        constant(draw.whole(np.int8, *weight_shape)),
        constant(-draw.scales(*scale_shape)),
    )
    result = layer(
        dequantize(x, constant(np.float32(0.03)), constant(np.uint8(101))),
        dequantize(weight, scales),
    )
    graph, data = Graph([x], [result]), [draw.whole(np.uint8, *x_shape)]
    nodes = run_passes(graph, [integer_products]).nodes
    [product] = [node.output for node in nodes if node.op.kind is Kind.CONTRACT]
    assert product.dtype is (DType.INT32 if integer else DType.FLOAT32)
    [got], [wanted] = compile_graph(graph, Options()).run(data), interpret(graph, data)
    np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max(), strict=True)
