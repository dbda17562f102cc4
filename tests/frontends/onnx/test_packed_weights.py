"""Weights large enough to stay packed, from each operator that can hold them."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import tensorweld as tw
from tensorweld.backends.cpu.products.constants import Constants
from tests.frontends.onnx.peer import Draws, Fixed, Sized, assert_like_peer, one_node, run_peer

NBITS = "com.microsoft.MatMulNBits"


def model_of(nodes, inputs, **weights):
    """Its output is "y"."""
    declared = [helper.make_tensor_value_info(name, *type) for name, type in inputs.items()]
    arrays = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(
        nodes, "g", declared, [helper.make_empty_tensor_value_info("y")], arrays
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def node(op_type, inputs, output, **attributes):
    domain, _, op_type = op_type.rpartition(".")
    return helper.make_node(op_type, inputs.split(), [output], domain=domain, **attributes)


def nbits(inputs, output, depth, columns, level=4):
    return node(NBITS, inputs, output, K=depth, N=columns, block_size=32, accuracy_level=level)


def source_of(model):
    return "\n".join(kernel.source() for kernel in model.report().kernels)


@pytest.mark.parametrize(("level", "bits"), [(0, 4), (4, 4), (4, 8)])
def test_a_product_with_zero_points_a_bias_and_a_short_last_block(level, bits):
    draw = Draws()
    zeros = Fixed(draw.whole(np.uint8, 15, -(-9 * bits // 8)))
    weights = [Fixed(draw.whole(np.uint8, 15, 9, 4 * bits)), Fixed(draw.scales(15, 9)), zeros]
    operands = [Sized(draw.normal(2, 3, 277), ("b", "n")), *weights, None, Fixed(draw.normal(15))]
    sizes = {"K": 277, "N": 15, "bits": bits, "block_size": 32}
    proto, feeds = one_node(NBITS, operands, accuracy_level=level, **sizes)
    [exact], [peer] = run_peer(*one_node(NBITS, operands, **sizes)), run_peer(proto, feeds)
    error = np.linalg.norm(tw.compile(proto)(**feeds) - exact)
    assert error <= 1.15 * np.linalg.norm(peer - exact) + 1e-6 * np.linalg.norm(exact)


def test_float_zero_points_keep_the_activations_in_float32():
    draw = Draws()
    weights = draw.whole(np.uint8, 15, 9, 16), draw.scales(15, 9), 8 + draw.normal(15, 9)
    operands, sizes = [draw.normal(3, 288), *map(Fixed, weights)], {"K": 288, "N": 15}
    proto, feeds = one_node(NBITS, operands, accuracy_level=4, block_size=32, **sizes)
    [exact] = run_peer(*one_node(NBITS, operands, block_size=32, **sizes))
    assert np.linalg.norm(tw.compile(proto)(**feeds) - exact) < 1e-5 * np.linalg.norm(exact)


def test_bytes_keep_zeros_and_nan_and_lose_nothing_to_another_blocks_size():
    draw = Draws()
    weights = {"w": draw.whole(np.uint8, 67, 2, 16), "s": draw.scales(67, 2)}
    weights["s"][:, 0] = 0
    model = tw.compile(model_of([nbits("x w s", "y", 64, 67)], {"x": (1, ["n", 64])}, **weights))
    x = np.tile(draw.normal(64), (5, 1))
    x[1, :32], x[2], x[3, 40], x[4, 41] = 1e20, 0, np.nan, np.inf
    y = model(x=x)
    np.testing.assert_array_equal(y[1], y[0])
    assert y[0].all() and not y[2].any() and not np.isfinite(y[3:]).any()


def test_terms_that_name_their_own_blocks():
    draw = Draws()
    groups = Fixed(draw.random.permutation(np.arange(96, dtype=np.int32) // 32))
    weights = [Fixed(draw.whole(np.uint8, 47, 3, 16)), Fixed(draw.scales(47, 3))]
    operands = [draw.normal(5, 96), *weights, Fixed(draw.normal(47, 3) + 8), groups]
    assert_like_peer(NBITS, operands, K=96, N=47, block_size=32)


def test_weights_that_are_inputs():
    draw = Draws()
    operands = [draw.normal(5, 90), draw.whole(np.uint8, 47, 3, 16), draw.scales(47, 3)]
    assert_like_peer(NBITS, operands, K=90, N=47, block_size=32)


def test_float16_activations_and_scales():
    draw = Draws()
    x, scales = np.float16(draw.normal(3, 288)), np.float16(draw.scales(15, 9))
    codes, sizes = Fixed(draw.whole(np.uint8, 15, 9, 16)), {"K": 288, "N": 15, "block_size": 32}
    proto, feeds = one_node(NBITS, [x, codes, Fixed(scales)], **sizes)
    [wide] = run_peer(*one_node(NBITS, [np.float32(x), codes, Fixed(np.float32(scales))], **sizes))
    got = tw.compile(proto)(**feeds)
    np.testing.assert_allclose(got, np.float16(wide), rtol=1e-3, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "scale_shape", "attributes", "stays_packed"),
    [
        (ml_dtypes.int4, (301, 14), (10, 14), {"axis": 0, "block_size": 32}, True),
        (ml_dtypes.uint4, (14, 302), (14, 19), {"axis": -1, "block_size": 16}, True),
        (ml_dtypes.int4, (301, 15), (15,), {}, True),
        (np.int8, (15, 301), (15,), {"axis": 0}, True),
        (np.uint8, (301, 15), (), {}, True),
        (np.int8, (301, 15), (301,), {"axis": 0}, False),
        (ml_dtypes.int4, (301, 14), (301, 4), {"block_size": 4}, False),
    ],
)
def test_a_dequantised_weight(dtype, shape, scale_shape, attributes, stays_packed):
    draw, limits = Draws(), ml_dtypes.iinfo(dtype)
    codes, zeros = (
        np.asarray(draw.random.integers(limits.min, limits.max + 1, size)).astype(dtype)
        for size in (shape, scale_shape)
    )
    nodes = [
        node("DequantizeLinear", "w s z", "weight", **attributes),
        node("Gemm", "x weight", "y", transB=shape[1] > shape[0]),
    ]
    weights = {"w": codes, "s": draw.scales(*scale_shape), "z": zeros}
    proto = model_of(nodes, {"x": (1, [3, max(shape)])}, **weights)
    model, feeds = tw.compile(proto), {"x": draw.normal(3, max(shape))}
    np.testing.assert_allclose(model(**feeds), run_peer(proto, feeds)[0], rtol=1e-5, atol=1e-4)
    assert ("int8[" in source_of(model)) == stays_packed


def test_rows_of_a_dequantised_table_and_a_convolution_with_it():
    draw = Draws()
    nodes = [
        node("DequantizeLinear", "w s", "table", axis=1, block_size=16),
        node("Gather", "table ids", "rows"),
        node("DequantizeLinear", "k t", "kernel", axis=0),
        node("Conv", "rows kernel", "y"),
    ]
    codes = (draw.whole(np.int8, 97, 46) >> 4).astype(ml_dtypes.int4)
    weights = {"w": codes, "s": draw.scales(97, 3), "t": draw.scales(59)}
    proto = model_of(nodes, {"ids": (7, [1, 5])}, k=draw.whole(np.int8, 59, 5, 15), **weights)
    model, feeds = tw.compile(proto), {"ids": np.int64([[96, 0, -2, 41, 41]])}
    np.testing.assert_allclose(model(**feeds), run_peer(proto, feeds)[0], atol=1e-5)
    assert "int8[97, 23]" in source_of(model) and "float32[59, 5, 15]" in source_of(model)


def language_model(words):
    """As onnxruntime-genai's builder writes it: a tied embedding, a norm and a SwiGLU."""
    draw = Draws()
    nodes = [
        node("Reshape", "head flat", "table"),
        node("com.microsoft.GatherBlockQuantized", "table ids hs", "h", block_size=32),
        node("SimplifiedLayerNormalization", "h gain", "normal", epsilon=1e-5),
        nbits("normal gate gs", "g", 96, 64),
        nbits("normal up us", "u", 96, 64),
        node("Sigmoid", "g", "open"),
        node("Mul", "g open", "active"),
        node("Mul", "active u", "mixed"),
        nbits("mixed down ds", "d", 64, 96),
        node("Add", "d h", "sum"),
        nbits("sum head hs", "y", 96, words),
    ]
    weights = {"flat": np.int64([words, 48]), "gain": draw.normal(96)}
    shapes = {"head": (words, 3), "gate": (64, 3), "up": (64, 3), "down": (96, 2)}
    for name, (columns, blocks) in shapes.items():
        weights[name] = draw.whole(np.uint8, columns, blocks, 16)
        weights[f"{name[0]}s"] = draw.scales(columns, blocks)
    return model_of(nodes, {"ids": (7, [1, "n"])}, **weights)


def test_a_language_model_is_one_kernel_that_rounds_each_activation_once():
    proto, feeds = language_model(192), {"ids": np.int64([[191, 0, 77, 64, -3]])}
    model, [wanted] = tw.compile(proto), run_peer(proto, feeds)
    assert np.linalg.norm(model(**feeds) - wanted) < 0.02 * np.linalg.norm(wanted)
    [kernel] = model.report().kernels
    assert kernel.source().count("int8(") == 3
    assert "swiglu" in str(model.report())


def test_a_tied_embedding_is_held_once(monkeypatch):
    held, make = {}, Constants.make

    def counting(constants, recipe):
        array = make(constants, recipe)
        held[id(array)] = array
        return array

    monkeypatch.setattr(Constants, "make", counting)
    proto, feeds = language_model(4109), {"ids": np.int64([[4108, 0, 63, 64, 4096]])}
    got, [wanted] = tw.compile(proto)(**feeds), run_peer(proto, feeds)
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)
    assert sum(array.nbytes for array in held.values()) < 1.3 * proto.ByteSize()


def test_four_bit_initialisers_are_saved_and_pickled_at_their_size(tmp_path):
    draw, path = Draws(), tmp_path / "model.tw"
    codes = (draw.whole(np.int8, 1024, 1024) >> 4).astype(ml_dtypes.int4)
    nodes = [
        node("DequantizeLinear", "w s", "weight", axis=0, block_size=128),
        node("MatMul", "x weight", "y"),
    ]
    proto = model_of(nodes, {"x": (1, ["n", 1024])}, w=codes, s=draw.scales(8, 1024))
    model, feeds = tw.compile(proto), {"x": draw.normal(3, 1024)}
    model.save(path)
    for copy in (tw.load(path), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy(**feeds), run_peer(proto, feeds)[0], atol=1e-5)
    assert path.stat().st_size < 1.5 * codes.size
