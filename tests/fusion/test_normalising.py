"""A softmax is rewritten only where nothing can tell, but for the rounding of a product."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.fusion.cost import CPU
from tensorweld.fusion.normalising import with_cheap_softmax
from tensorweld.fusion.partition import partition
from tensorweld.ir.element import Apply, Contract


def powers(x):
    return np.exp(x - x.max(-1, keepdims=True))


def weights(q, k):
    e = powers(q @ k.swapaxes(1, 2) * 0.25)
    return e / e.sum(-1, keepdims=True)


def attention(q, k, v):
    return weights(q, k) @ v


def operands(dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(x, dtype) for x in ((3, 37, 9), (3, 133, 9), (3, 133, 21))]


def outline(function, *arrays):
    fused = partition(tw.jit(function).graph(*arrays), CPU)
    kernels = (x for step in fused.steps for x in step.kernels)
    stages = (x for y in kernels for x in with_cheap_softmax(y, fused.model.typical, False).stages)
    names = {Apply: lambda x: x.op.name, Contract: lambda _: "product"}
    return [names[type(x.body)](x.body) for x in stages if type(x.body) in names]


def test_the_results_are_divided_and_the_keys_scaled():
    assert outline(attention, *operands()) == ["product", "decay", "product", "div"]


def test_weights_that_are_returned_are_divided():
    def both(q, k, v):
        return (w := weights(q, k)), w @ v

    assert outline(both, *operands()) == ["product", "mul", "decay", "div", "product"]


def test_another_peak_bounds_nothing():
    def shifted(x):
        return (e := np.exp(x - (x * 0.5).max(-1, keepdims=True))), e.sum(-1)

    assert outline(shifted, operands()[0]) == ["exp"]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_powers_keep_the_bits_of_exp(dtype):
    lowest = 1.3 * np.log(np.finfo(dtype).smallest_subnormal)
    x = np.linspace(lowest, 0, 5 * 4001, dtype=dtype).reshape(-1, 5).T.copy()
    x[1, 7], x[2, 9], x[3, 0], x[4, 5] = np.nan, np.inf, -np.inf, np.finfo(dtype).min
    with np.errstate(invalid="ignore"):
        wanted = tw.jit(np.exp)(x - x.max(-1, keepdims=True))
    assert outline(powers, x) == ["decay"]
    np.testing.assert_array_equal(tw.jit(powers)(x), wanted)


def test_extreme_values():
    q, k, v = operands()
    q[:, :9] = 0  # Even weights, whose powers have the largest sum.
    v[0], v[1] = 3e38 * np.tanh(abs(v[0])), v[1] * 1e-33
    v[2, 5, :3], q[2, 20, 0] = (np.inf, -np.inf, np.nan), np.nan
    found, wanted = tw.jit(attention)(q, k, v), attention(*map(np.float64, (q, k, v)))
    for batch, size in enumerate((3e38, 1e-33, 1)):
        np.testing.assert_allclose(found[batch], wanted[batch], atol=1e-6 * size)
