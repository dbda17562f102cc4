"""A call far from the sizes that a plan was made for gets a plan that suits it."""

import numpy as np
import pytest

import tensorweld as tw
from tests.serving.models import proto

ROW_SUMS = """g (float[m, n] x) => (float[m] y) {
    axes = Constant<value_ints=[1]>()
    y = ReduceSum<keepdims=0>(x, axes) }"""


def jitted():
    return tw.jit(lambda x: x.sum(1))


def from_onnx():
    return tw.compile(proto(ROW_SUMS), shapes={"x": (3, 2)})


def from_torch():
    import torch

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sum(1), backend="tensorweld", dynamic=True)
    return lambda x: compiled(torch.from_numpy(x)).numpy()


@pytest.mark.parametrize("front_end", [jitted, from_onnx, from_torch])
def test_tiny_warm_up_calls_cost_a_long_sum_no_accuracy(front_end):
    row_sums, x = front_end(), np.full((3, 3_000_001), 0.1, np.float32)
    row_sums(x[:, :2].copy()), row_sums(x[:, :5].copy())
    np.testing.assert_allclose(row_sums(x), x.sum(1, np.float64), rtol=2e-6)


def test_a_large_call_is_fused_as_in_a_fresh_function():
    def outer(x):
        return np.tanh(x)[:, None] * np.sin(x)

    warm, x = tw.jit(outer), np.linspace(0, 1, 1201, dtype=np.float32)
    warm(x[:4]), warm(x[:2])
    tiny, large = (warm.report(y).kernels[0].source() for y in (x[:2], x))
    assert tiny.count("parallel for") < large.count("parallel for")
    assert large.count("parallel for") == tw.jit(outer).report(x).kernels[0].source().count(
        "parallel for"
    )
    assert "far from" in warm.compilations[2]
    warm(x[:1100]), warm(x[:3])
    assert len(warm.compilations) == 3


def test_the_order_of_calls_changes_no_bit_of_a_model(tmp_path):
    rng = np.random.default_rng(0)
    arrays = [
        rng.random(shape, np.float32) for shape in ((3, 7), (5, 70_001), (9, 130_003), (70_001, 5))
    ]
    first = from_onnx()
    first.save(tmp_path / "sums.tw")
    second = tw.load(tmp_path / "sums.tw", trust=True)
    backwards = [second(x).tobytes() for x in arrays[::-1]]
    assert [first(x).tobytes() for x in arrays] == backwards[::-1]
