"""Products of integers, and those of one row."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorweld as tw
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import placeholder
from tensorweld.ops.matmul import widening_matmul
from tests.backends.cuda.helpers import checked, floats
from tests.frontends.onnx.text import parse


def integers(dtype, *shape):
    """Over the whole range, with both its ends."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(shape)
    x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x.reshape(-1)[: 2 * shape[-1]] = np.repeat([limits.min, limits.max], shape[-1])
    return x


def uses_tensor_cores(kernels):
    return any("mma" in (text := x.source("asm")) and ".s8" in text for x in kernels)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_integers_wrap_as_numpys_do(place, dtype):
    x, w = integers(dtype, 37, 150), integers(dtype, 150, 21)
    multiply = tw.jit(np.matmul, device="cuda")
    np.testing.assert_array_equal(multiply(x, w), x @ w, strict=True)
    assert uses_tensor_cores(multiply.report(x, w).kernels) == (dtype != "int64")


def test_a_widening_product_wraps_where_the_tensor_cores_would_saturate(place):
    x, w = integers("int16", 19, 300), integers("int16", 21, 300).T
    inputs = [placeholder(name, "int16", a.shape) for name, a in zip("xw", (x, w), strict=True)]
    found = tw.compile(Graph(inputs, [widening_matmul(*inputs)]), device="cuda")(x, w)
    np.testing.assert_array_equal(found, np.int32(x) @ np.int32(w))


@pytest.mark.parametrize(
    ("text", "shape", "weights"),
    [
        ("y = MatMulInteger(x, w, zero)", (37, 70), (70, 21)),
        ("y = ConvInteger<pads = [1, 1, 1, 1]>(x, w, zero)", (1, 19, 6, 7), (21, 19, 3, 3)),
    ],
)
def test_a_quantised_layer_takes_one_product_of_bytes(place, text, shape, weights):
    header = f"(uint8{list(shape)} x) => (y) {{ {text} }}"
    proto = parse(header, w=integers("int8", *weights), zero=np.uint8(131))
    model, feeds = tw.compile(proto, device="cuda"), {"x": integers("uint8", *shape)}
    # Without VNNI, ONNX Runtime's own products of bytes saturate.
    np.testing.assert_array_equal(model(**feeds), ReferenceEvaluator(proto).run(None, feeds)[0])
    assert uses_tensor_cores(kernels := model.report().kernels)
    assert sum(x.source("triton").count("byte_dot") for x in kernels) == 1


def test_products_of_one_row_are_plain_sums(place):
    gate, up, down = (x / 9 for x in floats((70, 131), (70, 131), (131, 70)))

    def block(x):
        normed = tw.nn.rms_norm(x)
        y = x + (tw.nn.silu(normed @ gate) * (normed @ up)) @ down
        return y, tw.nn.rms_norm(y)

    graph, [x] = tw.jit(block).graph(*floats((1, 70))), floats((1, 70))
    model = tw.compile(graph, device="cuda")
    for found, wanted in zip(model(x), block(x), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert not any("dot(" in kernel.source("triton") for kernel in model.report().kernels)
    checked(block, *floats((2, 70)))
