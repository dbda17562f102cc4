"""The counter-based generator: its bits, its distributions and its seeds."""

import numpy as np
import pytest
from scipy import stats

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import placeholder
from tensorweld.ops import random
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph


def run(inputs, outputs, *arrays):
    return compile_graph(Graph(inputs, outputs), Options()).run(arrays)


@pytest.fixture(scope="module")
def draw():
    seed, shape = placeholder("seed", "int64", ()), (37, 541)
    outputs = {
        "uniform32": random.uniform(shape, DType.FLOAT32, seed),
        "uniform64": random.uniform(shape, DType.FLOAT64, seed, 1),
        "uniform16": random.uniform(shape, DType.FLOAT16, seed, 2),
        "normal": random.normal(shape, DType.FLOAT32, seed, 3),
        "coins": random.bernoulli(shape, 0.3, seed, 4),
    }
    program = compile_graph(Graph([seed], outputs), Options())
    return lambda value: {
        name: x.ravel() for name, x in zip(outputs, program.run([np.array(value)]), strict=True)
    }


def test_threefry_gives_the_published_answers():
    words = [placeholder(name, "uint32", (2,)) for name in "abcd"]
    extremes = [np.array([0, 0xFFFFFFFF], np.uint32)] * 4
    left, right = run(words, random.threefry(words[:2], words[2:], rounds=20), *extremes)
    assert (left.tolist(), right.tolist()) == ([0x6B200159, 0x1CB996FC], [0x99BA4EFE, 0xBB002BE7])


def test_the_numbers_follow_their_distributions(draw):
    numbers = draw(7)
    for name in ("uniform32", "uniform64", "uniform16"):
        assert 0 <= numbers[name].min() < numbers[name].max() < 1
        assert stats.kstest(numbers[name].astype(float), "uniform").pvalue > 0.001
    assert stats.kstest(numbers["normal"], "norm").pvalue > 0.001
    assert numbers["coins"].mean() == pytest.approx(0.3, abs=0.01)


def test_neighbours_streams_and_seeds_are_independent(draw):
    first, again, other = draw(7), draw(7), draw(-8)
    x = first["uniform32"]
    np.testing.assert_array_equal(x, again["uniform32"])
    for y in (np.roll(x, 1), first["uniform64"], other["uniform32"]):
        assert abs(np.corrcoef(x, y)[0, 1]) < 0.03


def test_a_fresh_seed_differs_at_each_use_and_each_call():
    draws = [random.uniform((5,), DType.FLOAT64, random.fresh_seed()) for _ in range(2)]
    program = compile_graph(Graph([], draws), Options())
    assert np.unique(program.run([]) + program.run([])).size == 20
