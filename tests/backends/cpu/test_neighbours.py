"""Windows that are folded for several pixels at once, against the interpreter."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorweld.backends.cpu.rows import row_sweep
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps, pooling, reductions, views
from tensorweld.ops.conv import conv
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.guards import guard_pages


def on_pixels(function, shape, dtype="float32"):
    """The function gets its channels second, though they are last in memory."""
    x = placeholder("x", dtype, shape)
    return Graph([x], [views.move_axis(function(views.move_axis(x, -1, 1)), 1, -1)])


def compiled_with_neighbours(graph, threads):
    watch = patch.object(row_sweep, "run_neighbours", wraps=row_sweep.run_neighbours)
    with guard_pages(), watch as spy:
        executable = compile_graph(graph, Options(threads=threads))
    return executable, spy.called


@given(st.randoms(use_true_random=False), st.sampled_from(["float32", "float64", "float16"]))
@settings(max_examples=40)
def test_a_random_window_is_right_with_the_same_bits_on_any_number_of_threads(random, dtype):
    rng, pick = np.random.default_rng(random.getrandbits(32)), random.choice
    rank, channels = pick([2, 2, 1, 3]), pick([16, 19, 37])
    taps = [pick([3, 1, 2, 5]) for _ in range(rank)]
    strides, dilations = ([pick([1, 1, 2, 3]) for _ in taps] for _ in range(2))
    pads = [(random.randrange(n), random.randrange(n)) for n in taps]
    spans = [(n - 1) * d + 1 for n, d in zip(taps, dilations, strict=True)]
    sizes = [n + random.randrange(1 + 90 // rank**2) for n in spans]

    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    def depthwise(x):
        return conv(
            x, constant(normal(channels, 1, *taps)), None, strides, pads, dilations, channels
        )

    def pool(x):
        return pooling.max_pool(x, taps, strides, pads, dilations)

    window = pick([depthwise, depthwise, pool, lambda x: depthwise(x) + pool(x)])
    after = pick(
        [
            lambda y: y,
            lambda y: maps.maximum(y + 1, 0),
            lambda y: y - reductions.max(y, axes=(1,), keepdims=True),
            lambda y: conv(y, constant(normal(21, channels, *[1] * rank) / 8)),
        ]
    )
    x = normal(2, *sizes, channels)
    declared = pick([x.shape, ("n", *"dhw"[:rank], channels)])
    graph = on_pixels(lambda x: after(window(x)), declared, dtype)
    [wanted], [found] = interpret(graph, [x]), compiled_with_neighbours(graph, 3)[0].run([x])
    tolerance = (
        50 * np.finfo(dtype).eps * max(float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1)), 1)
    )
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)
    assert compile_graph(graph, Options(threads=1)).run([x])[0].tobytes() == found.tobytes()


@pytest.mark.parametrize("pads", [0, 1])
def test_any_width_is_right_and_padding_is_multiplied(pads):
    weight = np.random.default_rng(0).standard_normal((19, 1, 3, 3), np.float32)
    weight[4, 0, 0, 2] = np.inf
    shape = 1, "h", "w", 19
    graph = on_pixels(lambda x: conv(x, constant(weight), pads=pads, groups=19), shape)
    executable, has_neighbours = compiled_with_neighbours(graph, threads=2)
    assert has_neighbours
    for width in range(3 - 2 * pads, 21):
        x = np.random.default_rng(width).standard_normal((1, 5, width, 19), np.float32)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(executable.run([x]), interpret(graph, [x]), atol=1e-5)
