"""Attention stops where its mask hides the rest of a row, and reads long caches in chunks."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import pipeline
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.fusion.hidden import with_stops
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps, nn, views
from tensorweld.options import Options
from tests.backends.cpu.test_other_targets import Pretending
from tests.guards import guard_pages

rng = np.random.default_rng(0)


def expected(q, k, v, visible):
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.where(visible, q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5, -np.inf)
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max(3, keepdims=True))
    return powers / powers.sum(3, keepdims=True) @ v


def operands(queries, keys, depth=24, width=48):
    shapes = (2, 9, queries, depth), (2, 3, keys, depth), (2, 3, keys, width)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def graph_of(attend, queries="queries", keys="keys", width=48):
    shapes = ("batch", 9, queries, 24), ("batch", 3, keys, 24), ("batch", 3, keys, width)
    inputs = [placeholder(name, "float32", x) for name, x in zip("qkv", shapes, strict=True)]
    return Graph(inputs, [attend(*inputs)])


def stopped_stages(graph):
    steps = pipeline.fused(pipeline.optimised(graph, Options()), Options()).steps
    return sum(len(with_stops(kernel).stops) for step in steps for kernel in step.kernels)


def grouped(q, k, v):
    return nn.attention(q, k, v, causal=True, causal_offset=k.shape[2] - q.shape[2])


def repeated(q, k, v):
    def repeat(x):
        batch, _, *rest = x.shape
        spread = views.broadcast_to(views.expand_dims(x, 2), (batch, 3, 3, *rest))
        return views.reshape(spread, (batch, 9, *rest))

    late = views.above_diagonal(q.shape[2], k.shape[2]) > k.shape[2] - q.shape[2]
    mask = maps.where(late, views.full((), -np.inf, q.dtype), 0)
    return nn.attention(q, repeat(k), repeat(v), mask, zero_masked_rows=True)


@pytest.mark.parametrize("attend, vector_bytes", [(grouped, 64), (repeated, 16)])
def test_causal_attention_over_a_cache_of_any_length(attend, vector_bytes, monkeypatch):
    host = llvm.host_target()
    target = Pretending(host.triple, host.cpu, host.features, vector_bytes)
    monkeypatch.setattr(pipeline, "host_target", lambda: target)
    graph = graph_of(attend)
    assert stopped_stages(graph) >= 7
    with guard_pages():
        models = [tw.compile(graph, threads=n) for n in (1, 2, 5)]
        for queries, keys in (1, 1), (1, 384), (1, 1601), (2, 769), (131, 131), (203, 453), (0, 5):
            arrays = operands(queries, keys)
            first, *others = (model(*arrays) for model in models)
            visible = np.tri(queries, keys, keys - queries, bool)
            np.testing.assert_allclose(first, expected(*arrays, visible), atol=3e-6)
            assert all(x.tobytes() == first.tobytes() for x in others)


def test_stopping_changes_no_bit_and_rows_that_see_nothing_are_nan():
    arrays, visible = operands(211, 139, width=19), np.tri(211, 139, -72, bool)
    shapes = graph_of(grouped, width=19).inputs
    given = placeholder("visible", "bool", ("queries", "keys"))
    whole = Graph([*shapes, given], [nn.attention(*shapes, given)])
    assert not stopped_stages(whole)
    with guard_pages():
        found = tw.compile(graph_of(grouped, width=19))(*arrays)
    np.testing.assert_array_equal(found, tw.compile(whole)(*arrays, visible))
    np.testing.assert_allclose(found, expected(*arrays, visible), atol=3e-6)


def test_a_constant_mask_stops_at_its_furthest_key():
    visible = np.tri(150, 301, 3, bool)
    visible[7, 140] = True
    graph = graph_of(lambda *xs: nn.attention(*xs, constant(visible)), 150, 301)
    assert stopped_stages(graph) >= 7
    arrays = operands(150, 301)
    with guard_pages():
        found = tw.compile(graph)(*arrays)
    np.testing.assert_allclose(found, expected(*arrays, visible), atol=3e-6)


def test_weights_that_are_returned_too_are_written_in_full():
    def attend(q, k, v):
        scores = np.where(np.arange(201) <= np.arange(133)[:, None], q @ k.T, -np.inf)
        powers = np.exp(scores - scores.max(1, keepdims=True))
        weights = powers / powers.sum(1, keepdims=True)
        return weights, weights @ v

    arrays = [x[0, 0] for x in operands(133, 201)]
    with guard_pages():
        found = tw.jit(attend)(*arrays)
    for x, y in zip(found, attend(*arrays), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-5)


@pytest.mark.parametrize(
    "dtype, values, tolerance",
    [("float64", (803, 136), 1e-13), ("float16", (803, 32), 4e-3), ("float32", (3, 803, 80), 3e-6)],
)
def test_a_few_rows_by_other_kinds_of_values(dtype, values, tolerance):
    def attend(q, k, v):
        scores = np.where(np.arange(803) - np.arange(7)[:, None] < 510, q @ k.T, -np.inf)
        powers = np.exp(scores - scores.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True) @ v

    arrays = [rng.uniform(-1, 1, shape).astype(dtype) for shape in ((7, 5), (803, 5), values)]
    with guard_pages():
        found = tw.jit(attend)(*arrays)
    np.testing.assert_allclose(found, attend(*(x.astype(float) for x in arrays)), atol=tolerance)


def test_a_triangle_of_zeros_still_multiplies_a_nan():
    def lower(a, b):
        triangle = np.where(np.arange(201) <= np.arange(133)[:, None], a, 0)
        return (triangle / triangle.sum(1, keepdims=True)) @ b

    a, b = rng.random((133, 201), np.float32), rng.random((201, 16), np.float32)
    b[200, 3] = np.nan
    np.testing.assert_allclose(tw.jit(lower)(a, b), lower(a, b), rtol=1e-5)


def test_hidden_columns_of_a_deep_product_keep_all_their_terms():
    def attend(q, k, v):
        scores = q / np.sqrt((q * q).sum(1, keepdims=True)) @ k
        powers = np.exp(np.where(np.arange(128) <= np.arange(131)[:, None], scores, -np.inf))
        return powers / powers.sum(1, keepdims=True) @ v

    arrays = [rng.standard_normal(x, np.float32) for x in ((131, 801), (801, 128), (128, 19))]
    np.testing.assert_allclose(tw.jit(attend)(*arrays), attend(*arrays), atol=1e-5)
