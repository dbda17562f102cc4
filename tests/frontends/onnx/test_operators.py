"""Forms of the tensor operators that ONNX's own tests leave out: old opsets and symbolic sizes."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.onnx.text import assert_like_peer, ints, normal, parse


def test_attributes_that_later_became_inputs():
    proto = parse(
        """(float[a, 3, 4] x) => (clipped, cut, padded, left, right, top, places, summed) {
            clipped = Clip<min=-0.5>(x)  cut = Slice<starts=[1], ends=[99], axes=[2]>(x)
            padded = Pad<pads=[0, 1, 0, 0, 0, -1], value=2.5>(x)
            left, right = Split<axis=2, split=[1, 3]>(x)  top, places = TopK<k=2>(x)
            wide = Unsqueeze<axes=[0, 4]>(x)  thin = Squeeze<axes=[4]>(wide)
            summed = ReduceSum<axes=[0, 2], keepdims=0>(thin) }""",
        opset=9,
    )
    assert_like_peer(proto, {"x": normal(5, 3, 4)})


def test_softmax_before_opset_13_spans_the_later_axes():
    proto = parse(
        "(float[a, 3, n] x) => (p, q, r) { p = Softmax(x) q = LogSoftmax(x) r = Hardmax(x) }", 11
    )
    assert_like_peer(proto, {"x": normal(2, 3, 5)})


def test_top_k_puts_the_earlier_of_equals_first():
    proto = parse(
        """(float[2, n] x) => (a, b, c, d, e, f) {
            a, b = TopK(x, k)  c, d = TopK<largest=0>(x, k)  e, f = TopK(x, one) }""",
        k=ints(3),
        one=ints(1),
    )
    model = assert_like_peer(proto, {"x": np.float32([[1, 4, 1, 4, 2], [0, 0, 0, 0, 0]])})
    with pytest.raises(tw.InputError, match="k cannot be more"):
        model(normal(2, 2))


def test_gathers_and_scatters_with_symbolic_sizes():
    proto = parse(
        """(float[b, n, 3] x, int64[b, k, 1] at, int64[k, 2] pairs) => (rows, last, added) {
            rows = GatherND<batch_dims=1>(x, at)  last = Gather<axis=1>(x, back)
            taken = GatherND(x, pairs)  added = ScatterND<reduction="add">(x, pairs, taken) }""",
        back=np.int64(-1),
    )
    feeds = {"x": normal(2, 5, 3), "at": ints(4, -5, 1, 0, 0, -1).reshape(2, 3, 1)}
    feeds["pairs"] = ints(1, 4, 0, -1, 1, 4).reshape(3, 2)
    model = assert_like_peer(proto, feeds)
    with pytest.raises(tw.InputError, match="out of range"):
        model.run(feeds | {"at": feeds["at"] + 1})


def test_running_totals_at_every_length():
    proto = parse(
        "(float[2, n] x) => (y) { y = CumSum<exclusive=1, reverse=1>(x, axis) }", axis=np.int64(-1)
    )
    assert_like_peer(proto, *({"x": normal(2, n)} for n in (5, 1, 0)))


def test_log_softmax_keeps_a_probability_close_to_one():
    proto = parse(
        """(float[2, 3] x) => (whole, spelled) {
            whole = LogSoftmax(x)  top = ReduceMax(x, last)  d = Sub(x, top)  e = Exp(d)
            total = ReduceSum(e, last)  l = Log(total)  spelled = Sub(d, l) }""",
        last=ints(-1),
    )
    x = np.float32([[0, -20, -21], [3, 3, -1]])
    wanted = x - np.logaddexp.reduce(x.astype(np.float64), 1, keepdims=True)
    for found in tw.compile(proto)(x):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_half_precision_softmax_survives_a_long_row():
    model = tw.compile(parse("(float16[n] x) => (y) { y = Softmax(x) }"))
    np.testing.assert_array_equal(model(np.zeros(2**17, np.float16)), np.float16(2**-17))


def test_a_range_of_floats_is_counted_in_double_precision():
    proto = parse(
        "(float start, float limit, float delta) => (y) { y = Range(start, limit, delta) }"
    )
    bounds = np.float32([[0, 0.3, 0.1], [0, 1, 0.1], [0, -0.9, -0.3]])
    assert_like_peer(
        proto, *(dict(zip(["start", "limit", "delta"], x, strict=True)) for x in bounds)
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_bounds_that_clip_leaves_out_are_the_largest_finite_numbers(dtype):
    kind = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    text = f"({kind}[5] x) => (a, b, c) {{ a = Clip(x)  b = Clip(x, one)  c = Clip(x, , one) }}"
    x, largest = dtype([-np.inf, -3, np.nan, 7, np.inf]), np.finfo(dtype).max
    bounds = [(-largest, largest), (1, largest), (-largest, 1)]
    for got, pair in zip(tw.compile(parse(text, one=dtype(1)))(x), bounds, strict=True):
        np.testing.assert_array_equal(got, np.clip(x, *pair), strict=True)
