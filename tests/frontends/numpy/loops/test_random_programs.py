"""Compiled programs against plain Python, and their gradients against central differences."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import tensorweld as tw
from tests.frontends.numpy.loops.programs import Program, arguments, function_of

programs = st.randoms(use_true_random=True).map(lambda random: Program(random).source)
FLOATS = (0, 1, 3)


def flat(results):
    return np.concatenate([np.ravel(x) for x in results])


def moved(args, step):
    """Along one fixed direction."""
    rng = np.random.default_rng(1)
    return [x + step * rng.normal(size=x.shape) if n in FLOATS else x for n, x in enumerate(args)]


def is_stable(program, args):
    """A chaotic program would turn another order of additions into another result."""
    with np.errstate(all="ignore"):
        first, second = (flat(program(*moved(args, step))) for step in (0, 1e-12))
    return np.abs(first).max() < 1e4 and np.abs(first - second).max() < 1e-8


def assert_matches_python(program, compiled, args):
    try:
        expected = program(*args)
    except IndexError:
        with suppress(IndexError):  # An element that nothing uses is not checked.
            compiled(*args)
        return
    if is_stable(program, args):
        np.testing.assert_allclose(flat(compiled(*args)), flat(expected), 1e-9, 1e-9)


def loss_of(program):
    def loss(x, a, p, s):
        t, u, _, y, z, b = program(x, a, p, s)
        return t - 0.5 * u + y @ np.cos(x) + (z * a[0]).sum() + np.sin(b).sum()

    return loss


def slope(function, args):
    """None where there is no derivative, or differences cannot find it."""
    try:
        far, near = (
            (function(*moved(args, step)) - function(*moved(args, -step))) / (2 * step)
            for step in (4e-6, 1e-6)
        )
    except IndexError:
        return None
    return near if np.isclose(far, near, 1e-6, 1e-6) else None


def assert_matches_differences(loss, args, expected):
    grads = tw.grad(tw.jit(loss, whole=True), FLOATS)(*args)
    direction = flat(moved(args, 1)[n] - args[n] for n in FLOATS)
    np.testing.assert_allclose(flat(grads) @ direction, expected, 1e-5, 1e-5)


def tiers(quick, slow):
    return pytest.mark.parametrize("count", [quick, pytest.param(slow, marks=pytest.mark.slow)])


@tiers(20, 120)
def test_random_programs_give_pythons_results(count, tmp_path):
    @settings(max_examples=count)
    @given(programs)
    def check(source):
        note(source)
        program = function_of(source, tmp_path)
        compiled = tw.jit(program, whole=True)
        for sizes in (13, 11), (17, 5), (12, 19):
            assert_matches_python(program, compiled, arguments(*sizes))

    check()


@tiers(8, 40)
def test_their_gradients_match_differences(count, tmp_path):
    @settings(max_examples=count)
    @given(programs)
    def check(source):
        note(source)
        loss, args = loss_of(function_of(source, tmp_path)), arguments(13, 11)
        assume((expected := slope(loss, args)) is not None)
        assert_matches_differences(loss, args, expected)

    check()
