"""Where kernels begin and end, and what the fuser says about it."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.interpreter import interpret
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.graphs import RandomGraph, assert_same

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def assert_matches_numpy(function, *arguments, kernels):
    compiled = tw.jit(function)
    found, wanted = compiled(*arguments), function(*(x.astype(np.float64) for x in arguments))
    for got, expected in zip(
        *([x] if isinstance(x, np.ndarray) else x for x in (found, wanted)), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
    report = compiled.report(*arguments)
    assert len(report.kernels) == kernels, report
    return report


def test_a_whole_block_stays_in_one_kernel():
    def block(x, w1, w2):
        h = x + np.maximum(x @ w1, 0) @ w2
        return (h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True)

    assert_matches_numpy(block, normal(3, 71, 45), normal(45, 173), normal(173, 45), kernels=1)


def test_the_squares_of_a_product_are_summed_without_being_kept():
    def normalised(x, w):
        h = x @ w + 1
        return h / np.sqrt((h * h).sum(-1, keepdims=True))

    report = assert_matches_numpy(normalised, normal(71, 45), normal(45, 173), kernels=1)
    assert "fold(add, (v0 * v0)" in report.kernels[0].source()


def test_rows_are_followed_through_reshapes():
    def flattened(x, w):
        h = (np.tanh(x).reshape(-1, 45) @ w).reshape(3, 71, 19)
        return h - h.max(-1, keepdims=True)

    assert_matches_numpy(flattened, normal(3, 71, 45), normal(45, 19), kernels=1)


def test_the_right_side_of_a_product_is_finished_first():
    report = assert_matches_numpy(
        lambda x, w: x @ (x.T @ w), normal(37, 21), normal(37, 19), kernels=2
    )
    [boundary] = report.boundaries
    assert (boundary.producer, boundary.consumers) == (0, (1,))
    assert "right side" in boundary.reason


def test_a_full_reduction_of_a_large_array_ends_its_kernel():
    report = assert_matches_numpy(lambda x: x - x.mean(), normal(701, 1003), kernels=2)
    assert "far smaller" in report.boundaries[0].reason


def test_a_stencil_over_a_costly_value_does_not_read_across_rows_in_one_kernel():
    def stencil(x):
        e = np.exp(np.sin(x))
        return e[2:, 1:-1] + e[:-2, 1:-1] + e[1:-1, 2:] + e[1:-1, :-2]

    assert_matches_numpy(stencil, normal(301, 403), kernels=2)


def test_work_per_channel_runs_once_ahead_in_the_same_kernel():
    def scale(x, v):
        return x * np.exp(v)

    report = assert_matches_numpy(scale, normal(1001, 203), normal(203), kernels=1)
    assert report.kernels[0].source().count("parallel for") == 2


def test_a_sum_over_all_pairs_stores_no_partial_sums():
    def spread(x):
        return np.abs(x[:, None] - x).sum(1)

    report = assert_matches_numpy(spread, normal(2003), kernels=1)
    assert report.kernels[0].source().count("parallel for") == 1


def test_a_softmax_down_columns_that_fit_the_cache_is_one_kernel():
    def down(x):
        e = np.exp(x - x.max(0))
        return e / e.sum(0)

    [kernel] = assert_matches_numpy(down, normal(1021, 771), kernels=1).kernels
    assert "softmax" in kernel.patterns


def test_a_transposed_result_is_stored_in_place():
    def heads(q, k):
        return (q @ k).transpose(1, 0, 2).reshape(7, 3 * 19)

    assert_matches_numpy(heads, normal(3, 7, 5), normal(3, 5, 19), kernels=1)


def test_a_chain_of_any_length_is_one_kernel():
    def chain(x):
        for step in range(700):
            x = np.abs(x) * 0.5 + step % 3
        return x

    assert_matches_numpy(chain, normal(37, 53), kernels=1)


def test_shared_values_do_not_multiply_the_code():
    def doubling(x):
        for _ in range(40):
            x = (x + x.T[::-1]) * 0.5
        return x

    compiled, x = tw.jit(doubling), normal(9, 9)
    np.testing.assert_array_equal(compiled(x), doubling(x))
    assert sum(len(kernel.source()) for kernel in compiled.report(x).kernels) < 100_000


@pytest.mark.parametrize("seed", range(40))
def test_can_fuse_and_fuse_agree_with_each_other(seed):
    case = RandomGraph(seed, steps=6)
    fused = tw.fuse(case.graph)
    assert_same(interpret(fused, case.arrays), interpret(case.graph, case.arrays))
    if case.graph.nodes and not (advice := tw.can_fuse(case.graph, case.graph.nodes)).ok:
        assert len(fused.nodes) > 1
        assert advice.reason


def test_can_fuse_names_the_pattern_and_the_gain():
    graph = tw.jit(lambda x, y: np.maximum(x + y, 0)).graph(normal(999, 1001), normal(999, 1001))
    advice = tw.can_fuse(graph, graph.nodes)
    assert advice.ok
    assert "relu_add" in advice.patterns
    assert 1.3 < advice.gain < 2


def test_can_fuse_refuses_to_close_a_cycle():
    graph = tw.jit(lambda x: np.sin(e := np.exp(x)) + e).graph(normal(5))
    exp, _, add = graph.nodes
    assert "cycle" in tw.can_fuse(graph, [exp, add]).reason


def test_an_output_that_views_a_result_is_reported_in_its_own_shape():
    report = tw.jit(lambda x: np.exp(x).T.reshape(7, 5, 3)).report(normal(15, 7))
    [kernel] = report.kernels
    assert [value.type for value in kernel.outputs] == ["float32[7, 5, 3]"]


def test_long_sums_that_share_a_pass_can_be_verified_and_shown_as_regions():
    def moments(x):
        return x.sum(0), (x * x).sum(0)[:5]

    x = normal(1031, 301)
    graph = tw.jit(moments).graph(x)
    assert compile_graph(graph, Options()).verify([x]).ok
    for found, wanted in zip(interpret(tw.fuse(graph), [x]), moments(x), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "table", [lambda x: x[None] * 2, lambda x: np.broadcast_to(x, (4, 5))], ids=["map", "broadcast"]
)
def test_an_index_is_checked_even_if_every_row_is_the_same(table):
    x, pick = normal(5), tw.jit(lambda x, rows: table(x)[rows] + 1)
    np.testing.assert_array_equal(pick(x, np.array([0, -1])), table(x)[[0, -1]] + 1)
    with pytest.raises(tw.InputError, match="9"):
        pick(x, np.array([0, 9]))


@pytest.mark.parametrize("first", [np.asarray, np.transpose])
def test_padding_that_one_loop_reads_along_two_axes(first):
    def both(x, column):
        padded = np.pad(column, ((1, 1), (0, 0)))
        h = first(x) + padded
        return h, (h.T * 2 + padded).sum(1)

    assert_matches_numpy(both, normal(101, 101), normal(101, 1)[1:-1], kernels=1)


def test_a_long_sum_of_padded_columns_with_a_short_last_chunk():
    def total(x):
        return np.pad(x, ((2, 3), (0, 0)), constant_values=1).sum(0)

    assert_matches_numpy(total, normal(1030, 301), kernels=1)
