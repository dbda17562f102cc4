"""`tw.custom_op`."""

import numpy as np
import pytest

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_same, sample


def test_it_is_one_named_node_with_attributes():
    @tw.custom_op
    def soft_clip(x, gain, *, limit=1.0):
        return x * gain / (limit + abs(x))

    x = sample(3, 5)
    outer = tw.jit(lambda x, gain: soft_clip(x + 1, gain, limit=2.0))
    _, node = outer.graph(x, 3.0).nodes
    assert (node.op.name, node.attrs["limit"]) == ("soft_clip", 2.0)
    assert tw.fusion_role(soft_clip) is None
    for gain in (3.0, 0.5):
        assert_same(outer(x, gain), (x + 1) * gain / (2 + abs(x + 1)))
    assert len(outer.compilations) == 1
    assert_same(soft_clip(x, 2), x * 2 / (1 + abs(x)))
    assert_same(tw.grad(lambda x: soft_clip(x, 1.0).sum())(x), 1 / (1 + abs(x)) ** 2)


def test_its_derivative_replaces_that_of_its_body_to_any_order():
    @tw.custom_op(derivative=lambda grad, result, x, step: (grad * x, None))
    def quantise(x, step):
        return np.round(x / step) * step

    assert quantise(0.8, 0.5) == 1
    assert tw.grad(quantise, argnums=(0, 1))(0.8, 0.5) == (0.8, 0)
    assert tw.grad(tw.grad(quantise))(0.8, 0.5) == 1


def test_it_may_have_several_results_and_read_captured_arrays():
    table = sample(5)

    def backward(grads, results, x):
        return grads[0] * table - grads[1]

    both = tw.custom_op(lambda x: (x * table, -x), name="both", derivative=backward)
    gradient, x = tw.grad(lambda x: sum(both(x)).sum()), sample(5, seed=1)
    for _ in range(2):
        assert_same(both(x), (x * table, -x))
        assert_same(gradient(x), table - 1)
        table *= 2


def test_a_gradient_that_its_derivative_would_lose_is_refused():
    def loss(scale):
        return tw.custom_op(lambda x: x * scale, derivative=lambda g, y, x: g)(scale + 1)

    with pytest.raises(tw.UnsupportedError, match="Make it an operand"):
        tw.grad(loss)(2.0)
