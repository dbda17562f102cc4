"""Norms, dense layers and recurrent layers, in the forms that ONNX's own tests leave out."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.onnx.peer import Draws, Fixed, Sized, assert_like_peer, one_node, run_peer


@pytest.mark.parametrize("op_type", ["BiasGelu", "FastGelu"])
def test_gelu_with_a_bias(op_type):
    draw = Draws()
    assert_like_peer(f"com.microsoft.{op_type}", [draw.normal(2, 3, 19) * 3, draw.normal(19)])


def test_quick_gelu():
    assert_like_peer("com.microsoft.QuickGelu", [Draws().normal(3, 19)], alpha=1.3)


@pytest.mark.parametrize(
    ("left", "right", "turns"),
    [
        ((2, 7, 3), (5, 7), {"transA": 1, "transB": 1}),
        ((3, 2, 7), (7, 2, 5), {"transBatchA": 1, "transBatchB": 1}),
        ((7, 2, 3), (2, 7, 5), {"transBatchA": 1, "transA": 1}),
    ],
)
def test_fused_matmul(left, right, turns):
    draw = Draws()
    operands = [draw.normal(*left), draw.normal(*right)]
    assert_like_peer("com.microsoft.FusedMatMul", operands, alpha=0.3, **turns)


def test_fused_gemm_and_conv():
    draw = Draws()
    dense = [draw.normal(3, 7), draw.normal(5, 7), draw.normal(5)]
    activation = {"activation": "LeakyRelu", "activation_alpha": 0.2}
    assert_like_peer("com.microsoft.FusedGemm", dense, transB=1, beta=0.5, **activation)
    planes = [draw.normal(2, 3, 5, 7), draw.normal(4, 3, 3, 3), draw.normal(4)]
    activation = {"activation": "Clip", "activation_params": [-1.0, 2.0]}
    assert_like_peer("com.microsoft.FusedConv", [*planes, draw.normal(2, 4, 3, 5)], **activation)


def test_gemm_ignores_an_addend_that_it_scales_by_zero():
    x, weight = np.float32([[1, 2]]), np.float32([[3], [4]])
    model, feeds = one_node("Gemm", [x, weight, np.float32([np.nan])], beta=0.0)
    assert tw.compile(model)(**feeds).tolist() == [[11]]


@pytest.mark.parametrize("skip", [(2, 3, 19), (3, 19)])
@pytest.mark.parametrize(("form", "vectors"), [("", 3), ("Simplified", 2)])
def test_skip_layer_norm_and_the_sum_inside_it(form, vectors, skip):
    draw = Draws()
    operands = [draw.normal(2, 3, 19), draw.normal(*skip), *draw.normal(vectors, 19)]
    op_type = f"com.microsoft.Skip{form}LayerNormalization"
    assert_like_peer(op_type, operands, (0, 3), epsilon=0.01)


def test_simplified_layer_norm():
    draw = Draws()
    operands = [draw.normal(2, 3, 7), draw.normal(3, 7)]
    assert_like_peer("SimplifiedLayerNormalization", operands, axis=1, epsilon=0.1, opset=14)


def test_embedding_layer_norm():
    draw = Draws()
    ids, segments = np.int32([[3, 0, 10], [7, 7, 1]]), np.int32([[0, 0, 1], [1, 0, 0]])
    tables = [Fixed(draw.normal(rows, 19)) for rows in (11, 5, 2)]
    mask = np.int32([[1, 1, 0], [1, 1, 1]])
    operands = [ids, segments, *tables, *draw.normal(2, 19), mask]
    assert_like_peer("com.microsoft.EmbedLayerNormalization", operands, 3)


def test_old_group_norm_has_a_scale_for_each_group():
    draw = Draws()
    x, gamma, beta = draw.normal(2, 6, 5), draw.normal(3), draw.normal(3)
    model, feeds = one_node("GroupNormalization", [x, gamma, beta], num_groups=3, opset=18)
    groups = x.reshape(2, 3, 10)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    wanted = (normal * gamma[:, None] + beta[:, None]).reshape(x.shape)
    np.testing.assert_allclose(tw.compile(model)(**feeds), wanted, atol=1e-5)


def test_old_batch_norm_with_statistics_for_each_position():
    draw = Draws()
    operands = [draw.normal(2, 3, 5), *draw.normal(3, 3, 5), draw.scales(3, 5) * 50]
    assert_like_peer("BatchNormalization", operands, spatial=0, opset=7)


def recurrent_operands(op_type, directions, lengths):
    draw, hidden = Draws(), 5
    width = {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type] * hidden
    weights = [(directions, width, 7), (directions, width, hidden), (directions, 2 * width)]
    operands = [Sized(draw.normal(6, 3, 7), ("length", "batch"))]
    operands += [Fixed(draw.normal(*shape) / 2) for shape in weights]
    operands += [lengths, draw.normal(directions, 3, hidden)]
    if op_type == "LSTM":
        operands += [draw.normal(directions, 3, hidden), draw.normal(directions, 3 * hidden)]
    return operands


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"activations": ["LeakyRelu", "Tanh"], "activation_alpha": [0.3]}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.8}),
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1, "clip": 0.8}),
    ],
)
def test_both_directions_over_samples_of_unequal_length(op_type, attributes):
    operands = recurrent_operands(op_type, 2, np.int32([6, 2, 0]))
    outputs = 3 if op_type == "LSTM" else 2
    attributes = {"hidden_size": 5, "direction": "bidirectional", **attributes}
    assert_like_peer(op_type, operands, outputs, **attributes)


def test_a_reversed_lstm_without_lengths():
    operands = recurrent_operands("LSTM", 1, None)
    assert_like_peer("LSTM", operands, 3, hidden_size=5, direction="reverse")


def test_group_norm_with_channels_last_and_silu():
    draw = Draws()
    x, gamma, beta = draw.normal(2, 3, 5, 6), draw.normal(6), draw.normal(6)
    model, feeds = one_node("com.microsoft.GroupNorm", [x, gamma, beta], groups=2, activation=1)
    plain = one_node("GroupNormalization", [np.moveaxis(x, 3, 1), gamma, beta], num_groups=2)
    normal = np.moveaxis(run_peer(*plain)[0], 1, 3)
    np.testing.assert_allclose(
        tw.compile(model)(**feeds), normal / (1 + np.exp(-normal)), atol=1e-5
    )
