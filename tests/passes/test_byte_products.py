"""Products of bytes are exact, with the instruction for them or without."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.products.instructions import VPDPBUSD
from tensorweld.backends.cpu.products.microkernel import register_tiles
from tensorweld.backends.cpu.products.tiles import choose_tile
from tensorweld.backends.cpu.target import AVX2, AVX512, Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Kind, constant, placeholder
from tensorweld.ops import conv, views
from tensorweld.ops.matmul import widening_matmul
from tensorweld.ops.quantization import centered
from tensorweld.options import Options
from tensorweld.passes.byte_products import byte_products
from tensorweld.passes.runner import run_passes
from tensorweld.pipeline import compile_graph
from tests.guards import guard_pages

BYTES = st.sampled_from([np.uint8, np.int8])
ZERO_POINTS = st.sampled_from(["none", "lowest", "constant", "input"])


def draw_bytes(rng, dtype, shape):
    """Mostly the extremes, where a sum that saturates would show."""
    info = np.iinfo(dtype)
    return rng.integers(info.min - 99, info.max + 99, shape).clip(info.min, info.max).astype(dtype)


def is_rewritten(layer, x, zero_point, weights, left=DType.UINT8):
    """Checks the result too."""
    inputs = [placeholder("x", x.dtype, ("n", *x.shape[1:])), placeholder("z", x.dtype, ())]
    arrays = [x, np.array(77, x.dtype)]
    zero = {
        "none": None,
        "lowest": constant(np.array(np.iinfo(x.dtype).min, x.dtype)),
        "constant": constant(arrays[1]),
        "input": inputs[1],
    }[zero_point]
    graph = Graph(inputs, [layer(centered(inputs[0], zero), constant(weights.astype(np.int16)))])
    rewritten = run_passes(graph, [byte_products(left)])
    with guard_pages():
        [got] = compile_graph(rewritten, Options()).run(arrays)
    np.testing.assert_array_equal(got, interpret(graph, arrays)[0], strict=True)
    [product] = [node for node in rewritten.nodes if node.op.kind is Kind.CONTRACT]
    return product.inputs[0].dtype is left


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    BYTES,
    BYTES,
    ZERO_POINTS,
    st.sampled_from([0, 1, 2, 13]),
    st.sampled_from([1, 3, 4, 5, 66, 3079]),
    st.sampled_from([1, 3, 17, 130]),
    st.sampled_from([(), (1,), (2,)]),
    st.booleans(),
)
def test_a_matrix_product(dtype, weight_dtype, zero_point, rows, depth, columns, batch, turned):
    rng = np.random.default_rng(depth)
    weights = draw_bytes(rng, weight_dtype, (*batch, depth, columns)).astype(np.int16)
    weights -= draw_bytes(rng, weight_dtype, columns) * (weight_dtype is np.uint8)
    x = draw_bytes(rng, dtype, (rows, 2, depth, 5) if turned else (rows, 2, 5, depth))

    def layer(x, weights):
        return widening_matmul(views.matrix_transpose(x) if turned else x, weights)

    assert is_rewritten(layer, x, zero_point, weights, (DType.UINT8, DType.INT8)[rows % 2])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    BYTES,
    ZERO_POINTS,
    st.sampled_from([1, 3, 8]),
    st.sampled_from([1, 7, 70]),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2]),
    st.sampled_from([0, 1, (0, 1)]),
)
def test_a_convolution(dtype, zero_point, channels, outputs, taps, stride, pad):
    rng = np.random.default_rng(channels)
    x = draw_bytes(rng, dtype, (2, channels, 9, 11))
    weights = draw_bytes(rng, np.int8, (outputs, channels, taps, taps))
    pads = [pad, pad] if isinstance(pad, tuple) else pad

    def layer(x, weights):
        return conv.conv(x, weights, strides=stride, pads=pads, dtype=DType.INT32)

    rewritten = is_rewritten(layer, x, zero_point, weights)
    assert rewritten or (pad != 0 and (zero_point != "lowest" or taps == 1))
    assert is_rewritten(layer, x, zero_point, weights, DType.INT8) or (pad != 0 and taps == 1)


def test_weights_that_span_more_than_a_byte_stay_wide():
    x, weights = np.full((3, 2), 255, np.uint8), np.array([[-128] * 9, [128] * 9])
    assert not is_rewritten(widening_matmul, x, "input", weights)


@pytest.mark.parametrize(("base", "feature"), [(AVX2, "avxvnni"), (AVX512, "avx512vnni")])
def test_vnni_is_used_where_there_is_one(base, feature):
    target = Target(base.triple, base.cpu, f"{base.features},+{feature}")
    tile = choose_tile(target, DType.INT32, 1000, VPDPBUSD)
    assembly = llvm.assembly(register_tiles(target, tile, False, tile.vectors), target)
    assert assembly.count("vpdpbusd") >= 4 * tile.rows * tile.vectors
