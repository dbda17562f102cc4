"""Running a function over tensors on arrays."""

import numpy as np

from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import Tensor, placeholder
from tensorweld.ir.verifier import verify
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph


def normal(*shape, dtype=np.float64, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def graph_of(function, *arrays, symbolic=()):
    """`symbolic` lists the axes of the first array that are left open."""
    shapes = [list(x.shape) for x in arrays]
    for axis in symbolic:
        shapes[0][axis] = f"s{axis}"
    inputs = [placeholder(f"x{n}", x.dtype, shapes[n]) for n, x in enumerate(arrays)]
    results = function(*inputs)
    graph = Graph(inputs, [results] if isinstance(results, Tensor) else results)
    verify(graph)
    return graph


def evaluate(function, *arrays, native=False):
    graph = graph_of(function, *arrays)
    results = compile_graph(graph, Options()).run(arrays) if native else interpret(graph, arrays)
    return results[0] if len(results) == 1 else results
