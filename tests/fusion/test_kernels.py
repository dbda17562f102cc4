"""The patterns and the classic faults of fusers, compiled from plain NumPy."""

import numpy as np
import pytest

import tensorweld as tw
from tests.fusion.spellings import (
    NEAR_MISSES,
    SPELLINGS,
    arguments,
    flattened,
    gelu,
    relu,
    rms_norm,
    silu,
)
from tests.ops.composing import normal

HITS, MISSES = flattened(SPELLINGS), flattened(NEAR_MISSES)


def tiered(cases, quick):
    """Only the first `quick` cases of each pattern are in the default tier."""
    return [
        case if int(case.rpartition("-")[2]) < quick else pytest.param(case, marks=pytest.mark.slow)
        for case in cases
    ]


def checked_kernels(function, *arrays, **options):
    """The kernels of a function whose results are NumPy's."""
    arrays = arrays or arguments(function)
    compiled = tw.jit(function, **options)
    results = [x if isinstance(x, tuple) else (x,) for x in (compiled(*arrays), function(*arrays))]
    for found, wanted in zip(*results, strict=True):
        assert np.shape(found) == np.shape(wanted)
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    return compiled.report(*arrays).kernels


@pytest.mark.parametrize("case", tiered(HITS, 2))
def test_each_spelling_is_one_kernel_with_its_name(case):
    name, function = HITS[case]
    [kernel] = checked_kernels(function)
    assert name in kernel.patterns
    assert not kernel.on_host


@pytest.mark.parametrize("case", tiered(MISSES, 1))
def test_a_near_miss_is_right_and_unnamed(case):
    name, function = MISSES[case]
    assert not any(name in kernel.patterns for kernel in checked_kernels(function))


def test_a_batch_norm_with_captured_statistics_keeps_its_name():
    mean, gamma, beta, var = (np.abs(normal(19, dtype=np.float32, seed=n)) for n in range(4))
    [kernel] = checked_kernels(lambda x: (x - mean) / np.sqrt(var + 1e-5) * gamma + beta)
    assert "batch_norm" in kernel.patterns


def test_products_with_captured_weights_keep_their_names():
    w, u = (normal(19, 7, dtype=np.float32, seed=n) for n in range(2))
    [kernel] = checked_kernels(lambda x: silu(x @ w) * (x @ u))
    assert {"swiglu", "shared_input_matmul"} <= set(kernel.patterns)


def test_elementwise_arithmetic_has_numpys_bits():
    def function(x, y, z):
        return (x * y + z) / 3 - np.sqrt(np.abs(x)) * 0.1 / y

    arrays = arguments(function)
    np.testing.assert_array_equal(tw.jit(function)(*arrays), function(*arrays), strict=True)


def test_a_chain_has_no_length_limit():
    def chain(x, y):
        for _ in range(100):
            x = x * 0.5 + y
        return x

    assert len(checked_kernels(chain)) == 1


def test_a_returned_intermediate_keeps_its_own_value():
    def both(x, w, b):
        h = x @ w + b
        return h, gelu(h)

    assert len(checked_kernels(both)) == 1


def test_a_column_is_broadcast_along_rows():
    checked_kernels(lambda x, column: relu(x + column) * column, normal(6, 6), normal(6, 1))


def test_planes_with_equally_long_chains_stay_distinct_and_in_order():
    def planes(x):
        return np.stack([np.sin(x[2]) + 1, np.cos(x[0]) * 2, np.sin(x[1]) + 1])

    assert len(checked_kernels(planes)) == 1


@pytest.mark.parametrize("policy", tw.FusionPolicy)
def test_unfusing_keeps_gate_and_value_apart_and_a_norm_on_its_axis(policy):
    def function(x, y, w, u):
        return tw.nn.swiglu(x, w, u), tw.nn.residual_rms_norm(x, y, eps=1e-6, axis=0)

    x, y, w, u = arrays = arguments(function)
    graph = tw.unfuse(tw.fuse(tw.jit(function, policy=policy).graph(*arrays)))
    assert "region" not in [node.op.name for node in graph.nodes]
    gated, normed = tw.compile(graph)(*arrays)
    np.testing.assert_allclose(gated, silu(x @ w) * (x @ u), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(normed, rms_norm((x + y).T).T, rtol=1e-5)


def test_direct_compiles_each_block_to_a_kernel_of_its_own():
    def function(x, w, b):
        return tw.nn.softmax(tw.nn.relu(tw.nn.linear(x, w, b)))

    first, _, last = checked_kernels(function, policy=tw.FusionPolicy.DIRECT)
    assert "matmul_bias" in first.patterns
    assert "softmax" in last.patterns


def test_batch_norm_indexes_channels_when_every_axis_has_their_size():
    x, (mean, var, gamma, beta) = normal(3, 3, 3, 3), np.abs(normal(4, 3))
    wanted = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(var + 1e-5) * gamma + beta
    np.testing.assert_allclose(
        tw.nn.batch_norm(x, mean, var, gamma, beta), np.moveaxis(wanted, -1, 1)
    )


def test_relu_keeps_nan():
    x = np.float32([np.nan, -1, 2] * 7)
    for found in tw.jit(lambda x: (relu(x + x), tw.nn.relu_add(x, x)))(x):
        np.testing.assert_array_equal(found, [np.nan, 0, 4] * 7)


def test_rank_zero_is_a_shape_like_any_other():
    [kernel] = checked_kernels(lambda x, y: relu(x + y), np.array(1.5), np.array(2.0))
    assert "relu_add" in kernel.patterns


def test_a_large_separable_stencil_is_one_kernel():
    def edges(x):
        down, across = x[:-2] + 2 * x[1:-1] + x[2:], x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]
        return np.hypot(down[:, 2:] - down[:, :-2], across[2:] - across[:-2])

    assert len(checked_kernels(edges, normal(701, 903))) == 1
