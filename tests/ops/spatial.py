"""What the tests of convolution, pooling and resampling share."""

import numpy as np
import pytest
import torch

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import placeholder
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph


def run(function, *arrays, symbolic=()):
    """Compile and run. `symbolic` lists the axes of the first array that are left open."""
    shapes = [list(a.shape) for a in arrays]
    for axis in symbolic:
        shapes[0][axis] = f"s{axis}"
    inputs = [placeholder(f"x{n}", a.dtype, shapes[n]) for n, a in enumerate(arrays)]
    results = function(*inputs)
    graph = Graph(inputs, results if isinstance(results, list | tuple) else [results])
    return compile_graph(graph, Options()).run(arrays)


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        wanted = wanted.detach().numpy() if torch.is_tensor(wanted) else wanted
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=2e-5, atol=2e-5)


def ints(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def seeds(quick, total):
    return [s if s < quick else pytest.param(s, marks=pytest.mark.slow) for s in range(total)]
