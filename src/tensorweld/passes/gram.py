"""A matrix times its own transpose is symmetric, so little more than half of it is multiplied.

The rest is copied across the diagonal.
"""

import itertools

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ops import views
from tensorweld.passes.runner import graph_pass

_MOST_STRIPS = 6
_STRIP_STEP = 64
"""Strips hold whole blocks of a product's columns."""
_SIDES = range(256, 4097)
"""A larger result had better stay in tiles, in the kernel of whatever reads it."""
_FEWEST_TERMS = 256
"""With fewer, copying an element costs about as much as computing it."""


def _is_transpose_of(x: Tensor, other: Tensor) -> bool:
    if not x.node or x.node.op.name != "transpose":
        return False
    return x.node.inputs[0] is other and x.node.attrs["order"] == (1, 0)


def _by_strips(node: Node) -> Tensor | None:
    if node.op.name != "matmul":
        return None
    left, right = node.inputs
    if not (_is_transpose_of(left, right) or _is_transpose_of(right, left)):
        return None
    side, terms = left.shape
    if not isinstance(side, int) or not isinstance(terms, int):
        return None
    if side not in _SIDES or terms < _FEWEST_TERMS:
        return None
    width = -(-side // (_MOST_STRIPS * _STRIP_STEP)) * _STRIP_STEP
    # A last column on its own would be summed as a vector is, so it joins the strip before.
    spans = [(a, b - a) for a, b in itertools.pairwise([*range(0, side - 1, width), side])]
    # Each strip of columns, from the diagonal down.
    strips = [
        node.op(views.narrow(left, 0, a, side - a), views.narrow(right, 1, a, count), **node.attrs)
        for a, count in spans
    ]
    bands = []
    for n, (top, height) in enumerate(spans):
        before = [views.narrow(strips[k], 0, top - spans[k][0], height) for k in range(n)]
        bands.append(views.concat([*before, views.matrix_transpose(strips[n])], 1))
    return views.concat(bands, 0)


@graph_pass
def halve_gram_products(graph: Graph) -> Graph:
    has_products = any(node.op.name == "matmul" for node in graph.nodes)
    return graph.rewrite(_by_strips) if has_products else graph
