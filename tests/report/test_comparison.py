"""What `verify` must catch, and the rounding that it must let pass."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.fusion import winograd
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import conv, maps
from tensorweld.passes.runner import graph_pass

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


@graph_pass
def add_a_little_to_tanh(graph):
    return graph.rewrite(lambda node: node.output + 0.01 if node.op is maps.tanh else None)


@pytest.mark.parametrize("policy", list(tw.FusionPolicy))
def test_a_large_element_hides_no_error_in_the_others(policy):
    def layer(x, w):
        return np.tanh(x) + tw.nn.linear(x, w)

    x, w = normal(7, 19), normal(19, 19) / 4
    x[3, 5] = 1e9
    assert tw.jit(layer, policy=policy).verify(x, w).ok
    outcome = tw.jit(layer, policy=policy, passes=[add_a_little_to_tanh]).verify(x, w)
    assert not outcome.ok and outcome.max_error > 1e-3 and "a pass" in outcome.message


def test_winograd_without_its_check_is_caught(monkeypatch):
    given = placeholder("x", "float32", (1, 64, 28, 31))
    graph = Graph([given], [conv.conv(given, constant(normal(64, 64, 3, 3) / 24), pads=1)])
    sound = tw.compile(graph)
    monkeypatch.setattr(winograd, "_WIDEST_RANGE", 1e30)
    unsound = tw.compile(graph)
    x = normal(1, 64, 28, 31)
    assert unsound.verify({"x": x}).ok
    for value in (1e5, 1e9):
        x[0, 0, 21, 21] = value
        assert sound.verify({"x": x}).ok
        assert not unsound.verify({"x": x}).ok


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_cancellation_in_rows_of_any_size_is_no_fault(dtype):
    def centred(x, w):
        y = x @ w
        return np.maximum(y - y.mean(-1, keepdims=True), 0), np.exp(x / 1e4) - 1

    x = normal(301, 403, dtype=dtype) * np.logspace(-3, 2, 301, dtype=dtype)[:, None]
    w = normal(403, 67, dtype=dtype)
    x[:, 200:400], w[200:400, :9], w[400:, :9] = x[:, :200], -w[:200, :9], 0
    assert tw.jit(centred).verify(x, w).ok


def test_rounding_that_tips_a_quantised_value_is_no_fault():
    x, w = normal(301, 1403), normal(1403, 67)
    outcome = tw.jit(lambda x, w: np.round(x @ w * 100) % 2).verify(x, w)
    assert outcome.ok and outcome.max_error == 1
