"""Central differences in float64, as the oracle for gradients."""

import numpy as np

from tensorweld.autodiff import gradients
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor
from tensorweld.ir.verifier import verify
from tensorweld.ops.regions import unfuse
from tests.ops.composing import normal

STEP = 1e-6


def backward_graph(graph, by):
    """From the graph's inputs and a cotangent for each output, to its outputs and gradients.

    `by` holds the positions of the inputs to differentiate by.
    """
    graph = unfuse(graph)
    names = graph.output_names
    seeds = [Tensor(x.type, name=f"grad_{n}") for n, x in zip(names, graph.outputs, strict=True)]
    grads = gradients(graph.outputs, seeds, [graph.inputs[position] for position in by])
    return Graph(
        [*graph.inputs, *seeds],
        [*graph.outputs, *grads],
        checks=graph.checks,
        size_sources=graph.size_sources,
        typical=graph.typical,
    )


def assert_matches_differences(graph, arrays):
    """Check each gradient along random directions. Gives the backward graph and its arguments."""
    seeds = [normal(*x.shape, seed=50 + n) for n, x in enumerate(interpret(graph, arrays))]
    backward = backward_graph(graph, range(len(arrays)))
    verify(backward)
    grads = interpret(backward, [*arrays, *seeds])[len(seeds) :]

    def loss(position, shift):
        moved = [np.asarray(x + shift) if n == position else x for n, x in enumerate(arrays)]
        return sum((y * seed).sum() for y, seed in zip(interpret(graph, moved), seeds, strict=True))

    for position, (x, grad) in enumerate(zip(arrays, grads, strict=True)):
        assert (grad.shape, grad.dtype) == (x.shape, x.dtype)
        for seed in (80, 81):
            direction = normal(*x.shape, seed=seed)
            slope = (
                (loss(position, STEP * direction) - loss(position, -STEP * direction)) / 2 / STEP
            )
            np.testing.assert_allclose(
                (grad * direction).sum(), slope, 1e-6, 1e-6, equal_nan=False, err_msg=f"{position=}"
            )
    return backward, [*arrays, *seeds]
