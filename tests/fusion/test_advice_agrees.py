"""`can_fuse` against what the fuser then does."""

import numpy as np
import pytest

import tensorweld as tw
from tests.fusion.spellings import NEAR_MISSES, SPELLINGS, arguments, flattened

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
