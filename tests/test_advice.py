"""`can_fuse` against what a compilation then does."""

import random

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Kind, constant, placeholder
from tensorweld.ir.provenance import stamping
from tensorweld.ops import maps
from tests.fusion.spellings import NEAR_MISSES, SPELLINGS, arguments, flattened
from tests.graphs import RandomGraph

CASES = {
    **flattened(SPELLINGS),
    **{f"not {case}": entry for case, entry in flattened(NEAR_MISSES).items()},
    "sorted": ("", lambda x: np.sort(x * 2, 0) + np.cumsum(x, 1)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_whole_graph_can_fuse_exactly_if_it_becomes_one_region(case):
    _, function = CASES[case]
    graph = tw.jit(function).graph(*arguments(function))
    answer = tw.can_fuse(graph, graph.nodes)
    assert answer.ok == (len(tw.fuse(graph).nodes) == 1)
    assert answer.gain >= 1 if answer.ok else answer.reason


def test_nodes_that_would_close_a_cycle_are_refused_with_a_reason():
    graph = tw.jit(lambda x: np.cos(np.cumsum(np.sin(x)))).graph(np.ones(5))
    answer = tw.can_fuse(graph, [graph.nodes[0], graph.nodes[-1]])
    assert not answer.ok
    assert answer.reason


def untidy_graph(seed):
    """A random graph with duplicates and foldable nodes.

    Each node has an origin of its own, except that duplicates have the same, as they are one.
    """
    draw, graph = random.Random(seed), RandomGraph(seed, steps=5).graph
    numbers = iter(range(10_000))

    def fresh(op, *operands, **attrs):
        with stamping(f"node {next(numbers)}"):
            return op.apply(*operands, **attrs)[0]

    def rule(node):
        if node.op.kind is Kind.REGION:
            return tw.unfuse(node.attrs["body"]).rewrite(rule).inline(*node.inputs)
        x = fresh(node.op, *node.inputs, **node.attrs)
        if node.op.kind is Kind.HOST or x.node is None or draw.random() < 0.6:
            return x
        if draw.random() < 0.5:
            return fresh(maps.maximum, x, x.node.with_inputs(x.node.inputs).output)
        one = constant(np.ones((), x.dtype.numpy))
        return fresh(maps.maximum, x, fresh(maps.minimum, one, one))

    return graph.rewrite(rule)


@pytest.mark.parametrize("seed", range(16))
def test_it_agrees_with_the_report_on_random_graphs(seed):
    graph, draw = untidy_graph(seed), random.Random(seed)
    options = {"fuse": seed % 6 > 0, "exact": seed % 2 > 0}
    kernels = tw.compile(graph, **options).report().kernels
    listed = [x for x in graph.nodes if any(x.origin in kernel.origins for kernel in kernels)]
    pairs = [[x.node, node] for node in listed for x in node.inputs if x.node in listed]
    pairs += [draw.choices(listed, k=2) for _ in listed]
    for nodes in filter(None, [*draw.sample(pairs, min(len(pairs), 8)), listed]):
        answer, origins = tw.can_fuse(graph, nodes, **options), {x.origin for x in nodes}
        holders = [x for x in kernels if not origins.isdisjoint(x.origins)]
        if answer.ok:
            assert any(origins <= set(x.origins) and not x.on_host for x in holders), nodes
        elif len(holders) == 1 and not holders[0].on_host:
            assert "reads one of these nodes" in answer.reason, (nodes, answer)
    if options.pop("fuse"):
        assert len(tw.fuse(graph, **options).nodes) == len(kernels)


def test_work_on_constants_is_no_obstacle():
    x, w = placeholder("x", DType.FLOAT32, [5, 7]), constant(np.ones((7, 3), np.float32))
    graph = tw.Graph([x], [x @ (w @ constant(np.ones((3, 9), np.float32)))])
    assert tw.can_fuse(graph, graph.nodes)
    assert len(tw.fuse(graph).nodes) == len(tw.compile(graph).report().kernels) == 1


def test_a_duplicate_is_wherever_its_twin_is():
    x, y = placeholder("x", DType.FLOAT32, [5, 7]), placeholder("y", DType.FLOAT32, [7, 3])
    first, second = maps.exp(y), maps.exp(y)
    graph = tw.Graph([x, y], [first, product := x @ second])
    assert "right side" in tw.can_fuse(graph, [second.node, product.node]).reason


def test_a_convolution_is_followed_into_the_one_that_takes_its_scale():
    weight = np.ones((5, 3, 1, 1), np.float32)

    def function(x):
        return np.ones((2, 7), np.float32) @ (tw.nn.conv(x, weight) * 3)

    graph = tw.jit(function).graph(np.ones((1, 3, 7, 9), np.float32))
    [conv] = [x for x in graph.nodes if x.op.name == "conv"]
    assert not tw.can_fuse(graph, graph.nodes[graph.nodes.index(conv) :])
    assert not tw.can_fuse(graph, [conv, graph.nodes[-1]])


def test_the_answer_is_for_the_device_asked_about():
    """A GPU's tile cannot hold whole rows of a deep product."""
    x, w = np.ones((2003, 601), np.float32), np.ones((601, 503), np.float32)
    graph = tw.jit(lambda x, w: (x @ w).max(1)).graph(x, w)
    assert tw.can_fuse(graph, graph.nodes)
    assert "registers" in tw.can_fuse(graph, graph.nodes, device="cuda").reason
    assert [len(tw.fuse(graph, device=name).nodes) for name in ("cpu", "cuda")] == [1, 2]
