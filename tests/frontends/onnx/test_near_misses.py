"""Graphs that look like something an optimiser rewrites, but mean something else.

Each is written in ONNX's text form. The oracle is ONNX's reference evaluator.
"""

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import tensorweld as tw
from tests.frontends.onnx.peer import Draws

f32 = np.float32


def check(text, feeds, constants=None, tolerance=1e-5):
    """Every name in `text` that starts with "out" is an output."""
    body = parser.parse_graph(f"g () => () {{ {text} }}")
    for name, x in feeds.items():
        code = helper.np_dtype_to_tensor_dtype(x.dtype)
        body.input.append(helper.make_tensor_value_info(name, code, x.shape))
    for name, x in (constants or {}).items():
        body.initializer.append(numpy_helper.from_array(np.asarray(x), name))
    names = [name for node in body.node for name in node.output if name.startswith("out")]
    body.output.extend(map(helper.make_empty_tensor_value_info, names))
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 21)])
    with np.errstate(all="ignore"):
        wanted = ReferenceEvaluator(model).run(None, feeds)
    for (name, got), right in zip(tw.compile(model).run(feeds).items(), wanted, strict=True):
        np.testing.assert_allclose(got, right, tolerance, tolerance, err_msg=name, strict=True)


@pytest.fixture
def draw():
    return Draws()


def statistics(draw, channels, tag=""):
    values = [*draw.normal(3, channels), draw.scales(channels) * 90]
    return {f"{name}{tag}": x for name, x in zip(("g", "b", "m", "v"), values, strict=True)}


def test_an_addend_may_be_wider_than_the_product(draw):
    feeds = {"x": draw.normal(5, 7), "wide": draw.normal(2, 1, 9)}
    check("p = MatMul(x, w)  out = Add(p, wide)", feeds, {"w": draw.normal(7, 1)})


def test_batch_norm_of_a_product_scales_its_rows(draw):
    constants = {"w": draw.normal(7, 5), **statistics(draw, 5)}
    text = "p = MatMul(x, w)  out = BatchNormalization(p, g, b, m, v)"
    check(text, {"x": draw.normal(3, 5, 7)}, constants)


def test_a_transpose_in_the_same_order_turns_nothing(draw):
    text = "same = Transpose<perm=[0,1]>(x)  out = Gemm(same, w, b)"
    check(text, {"x": draw.normal(5, 5)}, {"w": draw.normal(5, 3), "b": draw.normal(3)})


def test_a_stack_of_one_row_weights_is_not_a_matrix(draw):
    check("out = MatMul(x, w)", {"x": draw.normal(5, 3, 1)}, {"w": draw.normal(5, 1, 19)})


def test_folding_a_batch_norm_leaves_a_shared_weight_alone(draw):
    text = """c = Conv(x, w)  out1 = BatchNormalization(c, g, b, m, v)
              d = Conv(y, w)  out2 = BatchNormalization(d, g2, b2, m2, v2)  out3 = Conv(y, w)"""
    constants = {"w": draw.normal(5, 3, 2, 3), **statistics(draw, 5), **statistics(draw, 5, "2")}
    check(text, {"x": draw.normal(1, 3, 4, 7), "y": draw.normal(2, 3, 5, 4)}, constants)


def test_a_residual_reaches_every_group_of_a_convolution(draw):
    feeds = {"x": draw.normal(2, 6, 5, 7), "skip": draw.normal(2, 9, 5, 6)}
    check("c = Conv<group=3>(x, w)  out = Add(c, skip)", feeds, {"w": draw.normal(9, 2, 1, 2)})


def test_padding_with_zeros_is_not_the_padding_of_a_max_pool(draw):
    text = "p = Pad(x, widths)  out = MaxPool<kernel_shape=[2,3]>(p)"
    check(text, {"x": -np.abs(draw.normal(1, 3, 5, 7))}, {"widths": [0, 0, 1, 2, 0, 0, 0, 1]})


def test_a_pad_that_crops_stays_out_of_the_convolution(draw):
    text = "cut = Pad(x, widths)  out = Conv<pads=[1,1,1,1]>(cut, w)"
    constants = {"widths": [0, 0, 1, -2, 0, 0, -1, 0], "w": draw.normal(3, 2, 3, 3)}
    check(text, {"x": draw.normal(1, 2, 6, 9)}, constants)


def test_relu_keeps_its_floor_under_a_lower_clip(draw):
    text = 'r = Relu(x)  out1 = Clip(r, low)  out2 = Clip(r, "", low)'
    check(text, {"x": draw.normal(19) * 4}, {"low": f32(-2.5)})


def test_values_inside_a_gated_activation_can_be_outputs(draw):
    text = "out1 = Mul(x, slope)  out2 = Sigmoid(out1)  out3 = Mul(out2, x)"
    check(text, {"x": draw.normal(3, 11)}, {"slope": f32(0.8)})


def test_tanh_and_gelu_level_off_without_overflow():
    x = np.geomspace(0.01, 1e12, 37, dtype=f32)
    check('out1 = Tanh(x)  out2 = Gelu<approximate="tanh">(x)', {"x": np.concatenate([x, -x])})


def test_nan_wins_from_either_side(draw):
    x, y = draw.normal(2, 37)
    x[::3] = y[::5] = np.nan
    check("out1 = Min(x, y)  out2 = Max(x, y)  out3 = Relu(y)", {"x": x, "y": y})


def test_a_negative_scale_reverses_the_order_of_quantised_values(draw):
    text = """real = DequantizeLinear(x, step, zero)  top = MaxPool<kernel_shape=[3]>(real)
              out = QuantizeLinear(top, step, zero)"""
    check(text, {"x": draw.whole(np.uint8, 2, 3, 11)}, {"step": f32(-0.25), "zero": np.uint8(9)}, 0)


def test_a_norm_over_the_first_axis_of_a_cube(draw):
    text = """mean = ReduceMean(x, axes)  off = Sub(x, mean)  square = Mul(off, off)
              spread = ReduceMean(square, axes)  root = Sqrt(spread)  unit = Div(off, root)
              out = Mul(unit, g)"""
    check(text, {"x": draw.normal(5, 5, 5)}, {"axes": [0], "g": draw.normal(5)})


def test_a_residual_norm_whose_parameters_are_not_vectors(draw):
    feeds = {"x": draw.normal(3, 5, 7), "skip": draw.normal(3, 5, 7)}
    constants = {"g": draw.normal(1, 5, 7), "b": draw.normal(3, 1, 7)}
    check("total = Add(x, skip)  out = LayerNormalization(total, g, b)", feeds, constants)


def test_layer_norm_of_rows_far_from_zero(draw):
    x = (draw.whole(np.int8, 4, 32) >> 5).astype(f32)
    x[3] = 0
    feeds = {"x": x, "level": f32([[4096], [-50000], [65000], [777]])}
    check(
        "total = Add(x, level)  out = LayerNormalization(total, g)", feeds, {"g": draw.normal(32)}
    )


ATTENTION = """scores = MatMul(q, k)  scaled = Mul(scores, scale)  masked = Add(scaled, mask)
               weights = Softmax(masked)  out = MatMul(weights, v)"""


def attention_feeds(draw, keys):
    return {"q": draw.normal(2, 3, 9), "k": draw.normal(2, 9, keys), "v": draw.normal(2, keys, 5)}


def test_attention_keeps_a_scale_of_its_own(draw):
    check(ATTENTION, attention_feeds(draw, 7), {"scale": f32(-1.1), "mask": f32(0)})


def test_attention_after_a_long_run_of_hidden_keys(draw):
    mask = np.full((3, 1101), -np.inf, f32)
    mask[0, 1090:] = mask[1, :3] = mask[2, 700] = 0
    check(ATTENTION, {**attention_feeds(draw, 1101), "mask": mask}, {"scale": f32(0.3)})


def test_a_huge_mask_weight_is_not_distributed(draw):
    text = "hidden = Sub(one, seen)  penalty = Mul(hidden, huge)  out = Add(penalty, x)"
    feeds = {"x": draw.normal(19), "seen": f32(np.arange(19) % 4 > 0)}
    check(text, feeds, {"one": f32(1), "huge": np.finfo(f32).min}, 0)


def test_equal_products_cancel_exactly(draw):
    x, y = draw.normal(2, 37) * 977
    text = "left = Mul(a, b)  right = Mul(c, d)  gap = Sub(left, right)  out = Sqrt(gap)"
    check(text, {"a": x, "b": y, "c": y, "d": x}, tolerance=0)


def test_casts_there_and_back_lose_what_they_should(draw):
    text = """whole = Cast<to=7>(x)  out1 = Cast<to=1>(whole)
              half = Cast<to=10>(x)  out2 = Cast<to=1>(half)"""
    check(text, {"x": np.append(draw.normal(16) * 9, f32([3e-9, 4099, -7e4]))}, tolerance=0)


@pytest.mark.parametrize("folded", [False, True])
def test_integer_division_and_remainders_of_every_sign(folded):
    operands = {"a": np.int32([11, -11, 11, -11, -12]), "b": np.int32([3, 3, -3, -3, 4])}
    text = "out1 = Div(a, b)  out2 = Mod(a, b)  out3 = Mod<fmod=1>(a, b)"
    check(text, {} if folded else operands, operands if folded else {}, 0)


def test_a_zero_in_a_chain_of_reshapes_may_mean_zero():
    text = "first = Reshape(x, copied)  out = Reshape<allowzero=1>(first, literal)"
    check(text, {"x": np.zeros((3, 0, 7), f32)}, {"copied": [7, 0, 3], "literal": [0, 9]})
