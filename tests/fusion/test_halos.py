"""Chains of stencils and convolutions, which pass their images on a band at a time."""

from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import tensorweld as tw
from tensorweld.backends.cpu import grid
from tensorweld.fusion import cost
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.node import constant, placeholder
from tensorweld.ops import maps, pooling
from tensorweld.ops.conv import conv
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tests.guards import guard_pages


def smoothed(a):
    return 0.2 * (a[1:-1, 1:-1] + a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])


def thrice(a):
    return smoothed(smoothed(smoothed(a)))


@pytest.mark.parametrize("threads", [1, 3, 64])
def test_a_chain_of_stencils_has_numpys_bits(threads):
    x = np.random.default_rng(0).random((1201, 1003), np.float32)
    function = tw.jit(thrice, threads=threads)
    assert str(function.report(x)).count("a band of lines at a time") == 2
    for part in (x, x[:9], x[:700, :801]):
        np.testing.assert_array_equal(function(part), thrice(part))


def test_an_image_that_is_returned_or_overwritten_is_whole():
    def both(a):
        once = smoothed(a)
        return once, smoothed(smoothed(once))

    def in_place(a):
        a[3:-3, 3:-3] = thrice(a)

    x = np.random.default_rng(0).random((1201, 1003), np.float32)
    for found, wanted in zip(tw.jit(both)(x), both(x), strict=True):
        np.testing.assert_array_equal(found, wanted)
    tw.jit(in_place)(ours := x.copy())
    in_place(x)
    np.testing.assert_array_equal(ours, x)


def run_in_bands(graph, arrays, step, shortest):
    """Whatever its size, with whether a chain ran."""
    ran, cut = [], grid.cut

    def eagerly(numbers, threads):
        *rest, bands = numbers
        launches = cut(
            (*rest, [(max(n, 2 * threads), 1 << 40, is_chain) for n, _, is_chain in bands]), threads
        )
        ran.extend(launches for *_, is_chain in bands if is_chain)
        return launches

    with ExitStack() as stack:
        stack.enter_context(patch.object(cost, "_PASSED_CACHES", 0))
        stack.enter_context(
            patch.object(cost.Machine, "band_of_chain", lambda *_: (step, shortest))
        )
        stack.enter_context(patch("tensorweld.backends.cpu.runtime.routine.cut", eagerly))
        stack.enter_context(guard_pages())
        return compile_graph(graph, Options(threads=3)).run(arrays), any(ran)


def assert_the_same_in_bands(graph, arrays, random):
    [found], has_chain = run_in_bands(graph, arrays, random.randint(1, 7), random.randint(1, 20))
    event(f"a chain ran: {has_chain}")
    [wanted] = interpret(graph, arrays)
    np.testing.assert_allclose(found, wanted, atol=1e-4 * max(np.abs(wanted).max(), 1))
    assert compile_graph(graph, Options(threads=1)).run(arrays)[0].tobytes() == found.tobytes()


@given(st.randoms(use_true_random=False))
@settings(max_examples=25)
def test_random_stencils(random):
    def stencil(count, stride, pads, curve):
        shifts = [(random.randrange(count), random.randrange(3)) for _ in range(5)]

        def apply(a, before):
            padded = np.pad(curve(a), [(0, 0)] * (a.ndim - 2) + [pads, (1, 1)])
            lines, width = padded.shape[-2] - count + 1, a.shape[-1]
            total = sum(padded[..., i : i + lines : stride, j : j + width] for i, j in shifts)
            return total + before if stride == 1 and before.shape == total.shape else total

        return apply

    pick, steps = random.choice, []
    for _ in range(random.randint(2, 4)):
        count = pick([3, 2, 5])
        pads = pick([(count // 2, count - 1 - count // 2), (0, 0), (7, 0), (0, 7)])
        steps.append(stencil(count, pick([1, 1, 1, 2]), pads, pick([np.tanh, np.abs])))

    def chain(a):
        before = a
        for step in steps:
            a, before = step(a, before), a
        return a

    shape = *pick([(), (3,)]), random.randint(300, 330), pick([331, 256, 600])
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    assert_the_same_in_bands(tw.jit(chain).graph(x), [x], random)


@given(st.randoms(use_true_random=False))
@settings(max_examples=12)
def test_random_networks(random):
    rng, pick = np.random.default_rng(random.getrandbits(32)), random.choice

    def layer(x, outputs, side=1, stride=1, groups=1):
        shape = outputs, x.shape[1] // groups, side, side
        weight = rng.standard_normal(shape, np.float32) / np.float32(side * shape[1] ** 0.5)
        return conv(x, constant(weight), None, stride, side // 2, groups=groups)

    image = rng.standard_normal((pick([1, 2]), 3, random.randint(70, 90), 37), np.float32)
    source = placeholder("x", "float32", pick([image.shape, ("n", 3, "h", "w")]))
    x = layer(source, 17, 3)
    for _ in range(random.randint(1, 3)):
        wide, stride = pick([24, 67]), pick([1, 1, 2])
        y = maps.maximum(layer(x, wide), 0)
        y = pick(
            [layer(y, wide, pick([3, 5]), stride, wide), pooling.max_pool(y, (3, 3), stride, 1)]
        )
        x = layer(y, 17) + x if stride == 1 else layer(y, 17, pick([1, 2]), pick([1, 3]))
    graph = Graph([source], [x]).tuned_for(dict(zip("n hw", image.shape, strict=True)))
    assert_the_same_in_bands(graph, [image], random)
