"""ONNX models on the GPU, against ONNX Runtime."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.onnx.peer import run_peer
from tests.frontends.onnx.test_packed_weights import language_model
from tests.frontends.onnx.text import normal, parse


@pytest.mark.parametrize("exact", [False, True])
def test_float16_attention_between_products(place, exact):
    text = """(float16[1, 19, 32] x) => (y) {
        q = MatMul(x, w)  k = Tanh(q)  a = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, x)
        y = MatMul(left, a) }"""
    weights = {"w": np.float16(normal(32, 32) / 6), "left": np.float16(normal(21, 19) / 4)}
    proto = parse(text, others=', "com.microsoft": 1', **weights)
    feeds = {"x": np.float16(normal(1, 19, 32))}
    model = tw.compile(proto, device="cuda", exact=exact)
    got = model(**feeds)
    np.testing.assert_allclose(got, run_peer(proto, feeds)[0], atol=3e-3, strict=True)
    one_pass = any("quick_exp2(" in kernel.source("triton") for kernel in model.report().kernels)
    assert one_pass != exact


def test_packed_weights_in_a_gather_and_in_products(place):
    proto, feeds = language_model(67), {"ids": np.int64([[66, 0, 17]])}
    got, [wanted] = tw.compile(proto, device="cuda")(**feeds), run_peer(proto, feeds)
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)
