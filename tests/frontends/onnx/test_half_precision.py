"""16-bit floats are computed in float32, and rounded where a file converts or hands them on."""

import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.onnx.peer import Draws, Fixed, one_node, run_peer
from tests.frontends.onnx.text import ints, normal, parse

f16 = np.float16
X = f16([300, 3.33, -1e-4, 7, -900])
"""The squares of these overflow, vanish, or need more digits than float16 has."""
SQUARES = X.astype(np.float32) ** 2
with np.errstate(over="ignore"):
    ROUNDED = SQUARES.astype(f16)


def after_squaring(text, opset=21, **weights):
    proto = parse(f"(float16[n] x) => (y) {{ p = Mul(x, x)  {text} }}", opset, **weights)
    return tw.compile(proto)(X)


def assert_close_to_peer(proto, feeds):
    for got, wanted in zip(
        tw.compile(proto).run(feeds).values(), run_peer(proto, feeds), strict=True
    ):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-3, strict=True)


def test_a_layer_norm_that_is_spelled_out_survives_an_outlier():
    text = """(float16[n, 37] x) => (y) {
        m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)
        e = Add(v, tiny)  s = Sqrt(e)  y = Div(d, s) }"""
    x = normal(3, 37).astype(f16)
    x[1, 0] = 3000
    assert_close_to_peer(parse(text, 14, two=f16(2), tiny=f16(1e-5)), {"x": x})


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("y = Sqrt(p)", np.abs(X)),
        ("y = Identity(p)", ROUNDED),
        ("y = Cast<to=1>(p)", SQUARES),
        ("q = Cast<to=10>(p)  y = Sqrt(q)", np.abs(X)),
        ("w = Cast<to=1>(p)  q = Cast<to=10>(w)  y = Sqrt(q)", np.sqrt(ROUNDED)),
        ("w = Cast<to=1>(p)  q = CastLike(w, p)  y = Sqrt(q)", np.sqrt(ROUNDED)),
        ("y = IsInf(p)", np.isinf(ROUNDED)),
        ("q = Clip(p)  y = Sqrt(q)", np.abs(X)),
        ("q = Concat<axis=0>(p, p)  y = Sqrt(q)", np.tile(np.abs(X), 2)),
        ("s = SequenceConstruct(p, x)  y = ConcatFromSequence<axis=0>(s)", np.append(ROUNDED, X)),
        ("q = Softsign(p)  y = Identity(q)", f16(SQUARES / (SQUARES + 1))),
    ],
)
def test_where_a_value_is_rounded(text, wanted):
    np.testing.assert_array_equal(after_squaring(text), wanted, strict=True)


def test_the_bits_of_a_result_are_those_of_its_declared_type():
    got = after_squaring("y = BitCast<to=4>(p)", 26)
    np.testing.assert_array_equal(got, ROUNDED.view(np.uint16), strict=True)


def test_a_function_rounds_neither_its_operands_nor_its_results():
    text = """(float16[n] x) => (y) { p = own.Square(x)  y = own.Root(p) }
        <domain: "own", opset_import: ["": 21]> Square (a) => (b) { b = Mul(a, a) }
        <domain: "own", opset_import: ["": 21]> Root (a) => (b) { b = Sqrt(a) }"""
    got = tw.compile(parse(text, others=', "own": 1'))(X)
    np.testing.assert_array_equal(got, np.abs(X), strict=True)


def test_a_branch_reads_an_outer_value_unrounded():
    text = """total = ReduceSum(x)  flag = Less(total, zero)
        y = If<then_branch = a () => (r) { r = Sqrt(p) },
               else_branch = b () => (r) { r = Neg(p) }>(flag)"""
    np.testing.assert_array_equal(after_squaring(text, zero=f16(0)), np.abs(X), strict=True)


@pytest.mark.parametrize("trips", [3, 301], ids=["unrolled", "host step"])
def test_a_loop_rounds_its_state_but_not_the_steps_of_its_body(trips):
    text = """(float16[n] x) => (y) { y = Loop<body = b (i, go, s) => (on, t) {
        on = Identity(go)  p = Mul(s, s)  r = Sqrt(p)  t = Add(r, step) }>(trips, , x) }"""
    wanted = X
    for _ in range(trips):
        wanted = np.abs(wanted) + f16(0.2)
    got = tw.compile(parse(text, trips=np.int64(trips), step=f16(0.2)))(X)
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_bfloat16_keeps_its_digits_too():
    text = "(bfloat16[n] x) => (y) { up = Add(x, big)  y = Sub(up, big) }"
    x = np.array([0.5, -3.25, 7], ml_dtypes.bfloat16)
    got = tw.compile(parse(text, big=ml_dtypes.bfloat16(4096)))(x)
    np.testing.assert_array_equal(got, x, strict=True)


def test_operands_of_two_float_types_are_refused():
    with pytest.raises(tw.ModelError, match="must have one type"):
        after_squaring("y = Add(p, one)", one=np.float32(1))


@pytest.mark.parametrize(
    ("product", "shape"),
    [
        ("MatMul(p, w)", (37, 19)),
        ("MatMul(p, w)", (37, 1)),
        ("MatMul(w, p)", (41, 7)),
        ("Conv<pads=[1, 1, 1, 1]>(p, w)", (19, 5, 3, 3)),
        ("Conv<group=5>(p, w)", (5, 1, 5, 7)),
        ("ConvTranspose<strides=[2, 2]>(p, w)", (5, 3, 3, 4)),
    ],
)
def test_a_product_takes_and_gives_numbers_beyond_float16(product, shape):
    text = f"(float16[n, 5, 7, 37] x) => (y) {{ p = Mul(x, x)  q = {product}  y = Sqrt(q) }}"
    proto = parse(text, w=np.abs(normal(*shape)).astype(f16))
    assert_close_to_peer(proto, {"x": (normal(2, 5, 7, 37) * 300).astype(f16)})


def test_a_mask_of_the_lowest_float32_does_not_become_infinite():
    draw = Draws()
    parts = [(draw.normal(*shape) / 2).astype(f16) for shape in [(2, 5, 7), (7, 24), (24,)]]
    padding = np.int32([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
    options = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": -3.4028234e38}
    assert_close_to_peer(*one_node("com.microsoft.Attention", [*parts, padding], **options))


def test_a_cache_and_its_result_keep_their_type():
    shapes = [(1, 3, 64), (1, 3, 32), (1, 3, 32), (1, 2, 4, 16), (1, 2, 4, 16)]
    draw = Draws()
    operands = [*(draw.normal(*shape).astype(f16) for shape in shapes), np.int32([6]), np.int32(7)]
    options = {"num_heads": 4, "kv_num_heads": 2}
    assert_close_to_peer(*one_node("com.microsoft.GroupQueryAttention", operands, 3, **options))


def test_statistics_stay_float32():
    x, skip, [gamma, *_] = Draws().normal(3, 2, 3, 19).astype(f16)
    operands = [x, skip, Fixed(gamma[0])]
    model, feeds = one_node("com.microsoft.SkipLayerNormalization", operands, 4)
    results = tw.compile(model)(**feeds)
    assert [y.dtype for y in results] == [f16, np.float32, np.float32, f16]
    np.testing.assert_allclose(results[1][..., 0], (np.float32(x) + skip).mean(-1), atol=1e-6)


def test_a_saved_model_gives_the_same_bits(tmp_path):
    text = "(int64[n] i) => (y) { e = Gather(w, i)  p = Mul(e, e)  q = MatMul(p, w)  y = Tanh(q) }"
    model = tw.compile(parse(text, w=normal(37, 37).astype(f16)))
    model.save(tmp_path / "half.tw")
    np.testing.assert_array_equal(tw.load(tmp_path / "half.tw")(ints(3, 5)), model(ints(3, 5)))
