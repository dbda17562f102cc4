"""What the tests of convolution, pooling and resampling share."""

import numpy as np
import pytest
import torch

from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.ops.composing import graph_of


def run(function, *arrays, symbolic=()):
    return compile_graph(graph_of(function, *arrays, symbolic=symbolic), Options()).run(arrays)


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        wanted = wanted.detach().numpy() if torch.is_tensor(wanted) else wanted
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=2e-5, atol=2e-5)


def ints(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def seeds(quick, total):
    return [s if s < quick else pytest.param(s, marks=pytest.mark.slow) for s in range(total)]
