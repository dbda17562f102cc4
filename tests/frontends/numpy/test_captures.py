"""A jitted function sees what the plain one would see, however its surroundings change."""

import dataclasses
import functools
import math
import sys
from types import SimpleNamespace

import numpy as np

import tensorweld as tw
from tests.frontends.numpy.helpers import assert_matches_numpy, assert_same, sample

WEIGHT = sample(5, 7)
SCALE = 2.0
X = sample(3, 5)


def project(x):
    return x @ (WEIGHT * SCALE)


def test_globals_are_read_at_each_call_through_helpers_too(monkeypatch):
    function = lambda x: np.tanh(project(x))  # noqa: E731
    jitted = assert_matches_numpy(function, X)
    monkeypatch.setattr(sys.modules[__name__], "WEIGHT", sample(5, 7, seed=1))
    assert_matches_numpy(function, X, jitted=jitted)
    WEIGHT[0] = 0
    assert_matches_numpy(function, X, jitted=jitted)
    assert len(jitted.compilations) == 1
    for scale in (0.5, 0.25, -1.0):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        assert_matches_numpy(function, X, jitted=jitted)
    assert jitted.compilations[1:] == ["SCALE changed"]
    monkeypatch.setattr(sys.modules[__name__], "project", lambda x: -x)
    assert_matches_numpy(function, X, jitted=jitted)


def test_captured_arrays_can_be_indexed_and_have_methods():
    table, shift = sample(7, 5), sample(5)
    layers = [{"w": sample(5, 3)}, SimpleNamespace(w=sample(3))]

    def embed(ids, offset=shift):
        return layers[1].w.dot((table[ids] + offset).dot(layers[0]["w"]).T)

    ids = np.array([6, 0, -1, 2])
    jitted = assert_matches_numpy(embed, ids)
    table *= 2
    shift += 1
    layers[0] = {"w": sample(5, 3, seed=1)}
    layers[1].w = sample(3, seed=1)
    assert_matches_numpy(embed, ids, jitted=jitted)
    assert len(jitted.compilations) == 1


def test_python_may_use_a_captured_arrays_data_and_a_change_is_still_seen():
    matrix, keep = sample(5, 5), np.array([True, False, True])

    def function(x):
        y = x[keep] @ np.linalg.inv(matrix)
        return y if matrix.sum() > 0 else -y

    jitted = assert_matches_numpy(function, X)
    assert_matches_numpy(function, X, jitted=jitted)
    assert len(jitted.compilations) == 1
    matrix *= -2
    assert_matches_numpy(function, X, jitted=jitted)
    keep[1] = True
    assert_matches_numpy(function, X, jitted=jitted)


class Layer:
    offset = np.ones(7, np.float32)

    def __init__(self, seed):
        self.weight, self.steps, self.training = sample(5, 7, seed=seed), 1, True
        self.itself = self

    @property
    def doubled(self):
        return self.itself.weight * 2

    def shifted(self, y):
        return y + Layer.offset * 3

    def plain(self, x):
        y = self.shifted(x @ self.doubled) / self.steps
        return y if self.training else -y

    forward = tw.jit(plain)


def test_a_method_follows_its_instance_and_its_class(monkeypatch):
    first, second = Layer(0), Layer(1)
    for layer in (first, second):
        assert_same(layer.forward(X), layer.plain(X))
    assert len(first.forward.compilations) == 1
    monkeypatch.setattr(Layer, "offset", Layer.offset.copy())
    for change in (
        lambda: first.weight.fill(0.5),
        lambda: setattr(first, "training", False),
        lambda: setattr(first, "steps", 4),
        lambda: Layer.offset.fill(2),
    ):
        change()
        assert_same(first.forward(X), first.plain(X))
    assert [x.name for x in first.forward.graph(X).inputs] == ["x"]


def test_records_with_slots_and_partial_functions():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Settings:
        weight: np.ndarray
        repeats: int

    def function(settings, x, *, act):
        return [act(x @ settings.weight.copy()) for _ in range(settings.repeats)]

    jitted = tw.jit(function)
    for seed, act in enumerate([np.tanh, np.negative, functools.partial(np.maximum, WEIGHT[0])]):
        settings = Settings(sample(5, 7, seed=seed), seed + 1)
        assert_matches_numpy(function, settings, X, act=act, jitted=jitted)


def test_random_numbers_need_no_break_if_their_seed_is_inside():
    seeded = lambda x, seed: x + np.random.default_rng(seed).normal(size=5)  # noqa: E731
    jitted = assert_matches_numpy(seeded, X, 1)
    assert_matches_numpy(seeded, X, 2, jitted=jitted)


def test_a_number_that_changes_is_not_confused_with_an_equal_one():
    settings = SimpleNamespace(step=1, heads=2)
    function = lambda x: x * settings.step + settings.heads  # noqa: E731
    jitted = tw.jit(function)
    for settings.step in (1, 2, 3):
        assert_matches_numpy(function, X, jitted=jitted)
    assert len(jitted.compilations) == 2


def test_less_usual_ways_to_reach_an_array():
    weight, constant = sample(5), np.complex64([1, 2j])
    total = weight.sum
    inner = tw.jit(lambda y: y * weight)
    inner(np.ones(5))

    def with_attribute(x):
        return x + with_attribute.shift * 2

    with_attribute.shift = sample(5, seed=1)
    functions = [
        lambda x: x * total(),
        lambda x: x + inner(np.ones(5)),
        lambda x: x * abs(constant).sum(),
        with_attribute,
    ]
    jitted = [assert_matches_numpy(function, X) for function in functions]
    for array in (weight, constant, with_attribute.shift):
        array *= 3
    for function, compiled in zip(functions, jitted, strict=True):
        assert_matches_numpy(function, X, jitted=compiled)


def test_functions_written_in_c_are_told_apart():
    jitted = tw.jit(lambda x, function: x * function(1.0))
    for function in (math.sin, math.cos, np.sin, np.cos):
        assert_same(jitted(X, function), X * function(1.0))


def test_a_nonlocal_array_is_updated_in_place():
    weight = before = sample(5)

    def decay(x):
        nonlocal weight
        weight *= 0.5
        return x * weight

    assert_same(tw.jit(decay)(X), X * (sample(5) * 0.5))
    assert weight is before
    assert_same(weight, sample(5) * 0.5)


def test_a_function_can_tell_that_two_arrays_are_one():
    def function(query, key):
        return query * 2 if query is key else query - key

    def with_captured(x):
        return x + (x is X)

    other = X + 1
    jitted, second = tw.jit(function), tw.jit(with_captured)
    for a, b in [(X, other), (X, other), (X, X), (X, X), (other, X), (other, other)]:
        assert_matches_numpy(function, a, b, jitted=jitted)
        assert_matches_numpy(with_captured, a, jitted=second)
    assert len(jitted.compilations) == 2
    assert_same(tw.compile(jitted.graph(X, X))(X, other), X - other)
