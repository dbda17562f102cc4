"""What ends a detector or a vocoder: top-k, non-maximum suppression and a spectrum's phase."""

import numpy as np
import pytest
import torch

import tensorweld as tw
from tests.frontends.onnx.text import assert_like_peer, ints, normal, parse


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_ties_for_any_k_and_length(largest):
    proto = parse(
        f"(float[n, m] x, int64[1] k) => (v, i) {{ v, i = TopK<largest={largest}>(x, k) }}"
    )
    calls = [(1013, 5), (7, 5), (333, 5), (333, 90)]
    assert_like_peer(proto, *({"x": normal(3, m).round(1), "k": ints(k)} for m, k in calls))


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_among_images_and_classes(centred):
    proto = parse(
        f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] floor) => (y)
        <float[1] overlap = {{0.3}}> {{
            y = NonMaxSuppression<center_point_box={centred}>(boxes, scores, most, overlap, floor)
        }}"""
    )

    def call(images, classes, count, most, floor):
        boxes = np.abs(normal(images, count, 4))
        boxes[:, ::9, 2:] = 0 if centred else boxes[:, ::9, :2]
        scores = normal(images, classes, count).round(1)
        return {"boxes": boxes, "scores": scores, "most": ints(most), "floor": np.float32([floor])}

    calls = [(2, 3, 211, 2**62, -9), (2, 3, 211, 4, 0.5), (1, 5, 37, 9, 1.5), (1, 1, 1, 3, -9)]
    nothing = [(2, 3, 11, 0, 0), (2, 3, 11, 5, 9), (1, 2, 0, 5, 0)]
    assert_like_peer(proto, *(call(*each) for each in calls + nothing))


_ANGLE = """
    ratio = Div(im, re)  a = Atan(ratio)  up = Add(a, pi)  down = Sub(a, pi)
    above = Greater(im, zero)  left = Less(re, zero)
    turned = Where(above, up, down)  y = Where(left, turned, a) }"""
_NUMBERS = {"pi": np.float32(np.pi), "zero": np.float32(0)}


def phase_model():
    text = """(float[1, n] x) => (y) <int64 step = {5}, int64 i0 = {0}, int64 i1 = {1}> {
        s = STFT(x, step, window)  re = Gather<axis=3>(s, i0)  im = Gather<axis=3>(s, i1)"""
    return tw.compile(parse(text + _ANGLE, window=torch.hann_window(20).numpy(), **_NUMBERS))


def test_the_phase_of_a_spectrum_is_that_of_torch_on_the_real_axis_and_in_silence():
    x = normal(1, 203)
    x[:, 150:] = 0
    options = {"window": torch.hann_window(20), "center": False, "return_complex": True}
    wanted = (torch.stft(torch.tensor(x), 20, 5, **options) + 0j).angle().mT.numpy()
    np.testing.assert_allclose(phase_model()(x), wanted, atol=1e-4)


def test_the_same_formula_on_other_data_keeps_its_own_meaning():
    proto = parse("(float[4] im, float[4] re) => (y) {" + _ANGLE, **_NUMBERS)
    assert_like_peer(proto, {"im": np.float32([0, 0, 1, -2]), "re": np.float32([-1, 0, -3, 1])})


def test_verify_says_where_a_graph_is_ill_conditioned():
    verdict = phase_model().verify({"x": normal(1, 203)})
    assert verdict.ok
    assert "ill-conditioned on these inputs, from 'Where->y' on" in str(verdict)
    steady = tw.compile(parse("(float[n] x) => (y) { e = Exp(x)  y = ReduceSum(e) }"))
    assert "ill-conditioned" not in str(steady.verify({"x": normal(203)}))
