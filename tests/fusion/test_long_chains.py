"""Programs whose indices or code would grow without bound if all of them were inlined."""

import numpy as np

import tensorweld as tw
from tensorweld.fusion.cost import CPU
from tensorweld.fusion.partition import partition

rng = np.random.default_rng(0)


def assert_equals_numpy(function, *arguments):
    np.testing.assert_array_equal(tw.jit(function)(*arguments), function(*arguments))


def test_reshapes_of_transposes():
    def shuffle(x):
        for rows in (10, 14, 6) * 8:
            x = x.reshape(rows, -1).T
        return x

    assert_equals_numpy(shuffle, rng.standard_normal((6, 35), np.float32))


def test_indices_that_are_gathered_from_indices():
    def follow(links):
        places = links
        for _ in range(30):
            places = links[places]
        return places

    assert_equals_numpy(follow, rng.permutation(37))


def test_a_wide_concat():
    def weave(x, y):
        return np.concatenate([(x, y)[n % 2][n] for n in range(131)])

    assert_equals_numpy(weave, rng.standard_normal((131, 3)), rng.standard_normal((131, 5)))


def test_concats_of_concats():
    def grow(x):
        pile = x
        for _ in range(6):
            pile = np.concatenate([x] * 15 + [pile])
        return pile

    x = rng.standard_normal((1, 3), np.float32)
    graph = tw.jit(grow).graph(x)
    stages = [stage for step in partition(graph, CPU).steps for stage in step.stages]
    assert max(len(stage.expressions) for stage in stages) < 64
    assert_equals_numpy(grow, x)


def test_a_chain_of_overlapping_writes_makes_code_of_a_size_to_match():
    def differences(x):
        x = x * 2
        for _ in [0] * 20:
            x[1:] -= x[:-1] * 0.25
        return x

    x = np.arange(7.0)
    np.testing.assert_array_equal(tw.jit(differences)(x), differences(x))
