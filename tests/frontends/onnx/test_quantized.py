"""Quantised operators. Sums are exact; a result that is rounded again may be one step off."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import tensorweld as tw
from tests.frontends.onnx.peer import Draws, Fixed, Sized, assert_like_peer, one_node, run_peer


def quantised(draw, *shape, channels=()):
    """Bytes, their scale and their zero point."""
    zero = draw.whole(np.uint8, *channels) // 4 + 96
    return [draw.whole(np.uint8, *shape), Fixed(draw.scales(*channels)), Fixed(zero)]


def output(scale):
    return [Fixed(np.float32(scale)), Fixed(np.uint8(117))]


def test_an_integer_product_is_exact_where_int16_saturates_and_float32_rounds():
    draw = Draws()
    left, right = draw.whole(np.uint8, 2, 5, 1031), draw.whole(np.int8, 1031, 19)
    left[0, 0], right[:, 0] = 255, -128
    zeros = np.int8([127, *range(18)])
    operands = [Sized(left, ("batch", "rows")), Fixed(right), np.uint8(0), Fixed(zeros)]
    model, feeds = one_node("MatMulInteger", operands)
    wanted = left.astype(np.int32) @ (right.astype(np.int32) - zeros)
    np.testing.assert_array_equal(tw.compile(model)(**feeds), wanted, strict=True)


@pytest.mark.parametrize(("groups", "inputs"), [(1, 6), (2, 3), (6, 1)])
def test_integer_convolution_pads_with_the_zero_point(groups, inputs):
    draw = Draws()
    x, weight = draw.whole(np.uint8, 2, 6, 5, 7), Fixed(draw.whole(np.uint8, 6, inputs, 3, 2))
    operands = [x, weight, np.uint8(77), Fixed(np.uint8(130))]
    assert_like_peer("ConvInteger", operands, group=groups, pads=[1, 0, 2, 1], atol=0)


def test_linear_convolution_with_a_scale_for_each_channel():
    draw = Draws()
    weight = [Fixed(draw.whole(np.uint8, 5, 3, 3, 3)), Fixed(draw.scales(5)), Fixed(np.uint8(120))]
    bias = Fixed(draw.whole(np.int16, 5).astype(np.int32))
    operands = [*quantised(draw, 2, 3, 7, 6), *weight, *output(0.1), bias]
    assert_like_peer("QLinearConv", operands, strides=[2, 1], pads=[1, 1, 1, 1], atol=1)


@pytest.mark.parametrize("values", [[0, 0, 0], [2, 7.5, 3], [-4, -0.1, -9], [-1, 0.3, 254]])
def test_dynamic_quantisation_always_covers_zero(values):
    assert_like_peer("DynamicQuantizeLinear", [np.float32(values)], 3, atol=0)


def test_quantisation_rounds_to_even_and_saturates():
    x = np.float32([0.25, 0.75, -0.25, -1.25, 1e30, -1e30, np.inf, -np.inf, 61.75])
    assert_like_peer("QuantizeLinear", [x, np.float32(0.5), np.int8(3)], atol=0)


def test_four_bit_weights_in_blocks_that_do_not_divide_them():
    draw = Draws()
    steps, scales = draw.whole(np.int8, 7, 3) >> 4, draw.scales(2, 3)
    zeros = np.int8([[1, -8, 7], [0, 3, -2]])
    operands = [Fixed(steps.astype(ml_dtypes.int4)), scales, Fixed(zeros.astype(ml_dtypes.int4))]
    model, feeds = one_node("DequantizeLinear", operands, axis=0, block_size=4)
    wanted = (steps - zeros.repeat(4, 0)[:7]) * scales.repeat(4, 0)[:7]
    np.testing.assert_array_equal(tw.compile(model)(**feeds), wanted, strict=True)


def test_products_with_float_results():
    draw = Draws()
    left, left_scale, left_zero = quantised(draw, 2, 3, 37)
    right, scales, zeros = quantised(draw, 37, 18, channels=(18,))
    bias = draw.normal(18)
    operands = [left, right, left_scale, scales, left_zero, zeros, bias]
    assert_like_peer("com.microsoft.MatMulIntegerToFloat", operands)
    operands = [draw.normal(2, 3, 37), right, scales, zeros, bias]
    assert_like_peer("com.microsoft.DynamicQuantizeMatMul", operands)
    operands = [left, right, bias, left_scale, scales, np.int32([3, 2]), left_zero, zeros]
    assert_like_peer("com.microsoft.QAttention", operands, num_heads=2, atol=1e-4)


@pytest.mark.parametrize("rounded", [False, True])
def test_quantised_gemm(rounded):
    draw = Draws()
    operands = [*quantised(draw, 3, 37), *quantised(draw, 5, 37, channels=(5,))]
    operands += [draw.whole(np.int16, 5).astype(np.int32), *(output(0.1) if rounded else [])]
    atol = 1 if rounded else 2e-5
    assert_like_peer("com.microsoft.QGemm", operands, transB=1, alpha=0.5, atol=atol)


@pytest.mark.parametrize(
    ("op_type", "count", "attributes"),
    [
        ("Add", 2, {}),
        ("Mul", 2, {}),
        ("Sigmoid", 1, {}),
        ("LeakyRelu", 1, {"alpha": 0.3}),
        ("GlobalAveragePool", 1, {"channels_last": 1}),
        ("AveragePool", 1, {"kernel_shape": [2, 3]}),
    ],
)
def test_operators_between_a_dequantise_and_a_quantise(op_type, count, attributes):
    draw = Draws()
    operands = [x for _ in range(count) for x in quantised(draw, 2, 3, 5, 7)]
    op_type = f"com.microsoft.QLinear{op_type}"
    assert_like_peer(op_type, [*operands, *output(0.013)], atol=1, **attributes)


def test_quantised_concat():
    draw = Draws()
    parts = [*quantised(draw, 2, 3), *quantised(draw, 2, 5)]
    assert_like_peer("com.microsoft.QLinearConcat", [*output(0.02), *parts], axis=1, atol=1)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, "none"), (4, "packed"), (4, "floats"), (8, "packed"), (2, "packed")]
)
def test_a_product_with_narrow_weights(bits, zeros):
    draw = Draws()
    zero_points = {
        "none": None,
        "packed": Fixed(draw.whole(np.uint8, 7, -(-3 * bits // 8))),
        "floats": Fixed(draw.normal(7, 3) + 8),
    }[zeros]
    weights = [Fixed(draw.whole(np.uint8, 7, 3, 2 * bits)), Fixed(draw.scales(7, 3)), zero_points]
    operands = [draw.normal(2, 3, 41), *weights, None, Fixed(draw.normal(7))]
    assert_like_peer("com.microsoft.MatMulNBits", operands, K=41, N=7, bits=bits, block_size=16)


@pytest.mark.parametrize("packed", [False, True])
def test_rows_of_a_narrow_embedding(packed):
    draw = Draws()
    narrow = (draw.whole(np.int8, 5, 48) >> 4).astype(ml_dtypes.int4)
    table = Fixed(draw.whole(np.uint8, 5, 24) if packed else narrow)
    operands = [table, np.int64([[4, 0, -2]]), Fixed(draw.scales(5, 3))]
    assert_like_peer("com.microsoft.GatherBlockQuantized", operands, block_size=16)


def test_a_quantised_lstm_is_the_float_one_on_its_dequantised_weights():
    draw, attributes = Draws(), {"hidden_size": 5, "direction": "bidirectional"}
    x, bias = draw.normal(2, 3, 7), draw.normal(2, 40)
    steps = [draw.whole(np.int8, 2, depth, 20) for depth in (7, 5)]
    scales, zero = draw.scales(2, 20), np.int8([3, -5])
    parameters = [scales, zero[:, None].repeat(20, 1), scales[:, 0], zero]
    operands = [x, *map(Fixed, steps), bias, *[None] * 4, *map(Fixed, parameters)]
    model, feeds = one_node("com.microsoft.DynamicQuantizeLSTM", operands, **attributes)
    centred = [(weight - np.float32(zero)[:, None, None]).swapaxes(1, 2) for weight in steps]
    weights = [centred[0] * scales[:, :, None], centred[1] * scales[:, :1, None]]
    [wanted] = run_peer(*one_node("LSTM", [x, *weights, bias], **attributes))
    np.testing.assert_allclose(tw.compile(model)(**feeds), wanted, atol=1e-5, strict=True)


def test_quantised_softmax_keeps_the_axis_rule_of_its_opset():
    steps, scale, zero = quantised(Draws(), 2, 3, 5)
    operands = [steps, scale, zero, Fixed(np.float32(1 / 256)), Fixed(np.uint8(0))]
    for opset in (11, 13):
        model, feeds = one_node("com.microsoft.QLinearSoftmax", operands, axis=1)
        model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
        np.testing.assert_allclose(tw.compile(model)(**feeds), run_peer(model, feeds)[0], atol=1)
