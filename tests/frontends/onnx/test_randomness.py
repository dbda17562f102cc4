"""Random operators follow their distributions, and repeat only when they are given a seed."""

import numpy as np
import pytest
from scipy import stats

import tensorweld as tw
from tests.frontends.onnx.peer import Fixed, Sized, one_node


def compiled(op_type, operands, outputs=1, **attributes):
    model, feeds = one_node(op_type, operands, outputs, **attributes)
    program = tw.compile(model)
    return lambda: program(**feeds)


def test_uniform_and_normal_take_their_parameters():
    uniform = compiled("RandomUniform", [], shape=[61, 83], low=-2.0, high=5.0, seed=1.0)()
    assert stats.kstest(uniform.ravel(), stats.uniform(-2, 7).cdf).pvalue > 0.001
    like = Sized(np.zeros((61, 83)), ("rows",))
    normal = compiled("RandomNormalLike", [like], mean=3.0, scale=0.5, seed=2.0)()
    assert (normal.shape, normal.dtype) == ((61, 83), np.float64)
    assert stats.kstest(normal.ravel(), stats.norm(3, 0.5).cdf).pvalue > 0.001


def test_only_a_seed_makes_calls_repeat():
    free = compiled("RandomNormal", [], shape=[19])
    seeded = compiled("RandomNormal", [], shape=[19], seed=4.0)
    assert not np.array_equal(free(), free())
    np.testing.assert_array_equal(seeded(), seeded())


def test_bernoulli_and_multinomial_follow_their_chances():
    chances = np.float32([0, 0.1, 0.6, 0.3])
    coins = compiled("Bernoulli", [np.tile(chances, (9001, 1))], seed=1.0)()
    np.testing.assert_allclose(coins.mean(0), chances, atol=0.02)
    with np.errstate(divide="ignore"):
        picks = compiled("Multinomial", [np.log(chances)[None] + 5], sample_size=9001, seed=1.0)()
    assert picks.dtype == np.int32
    assert picks.min() == 1
    np.testing.assert_allclose(np.bincount(picks[0]) / 9001, chances, atol=0.02)


@pytest.mark.parametrize("training", [False, True])
def test_dropout_scales_what_it_keeps(training):
    x = np.arange(1, 9002, dtype=np.float32)
    y, kept = compiled("Dropout", [x, Fixed(np.float32(0.75)), np.bool_(training)], 2, seed=3)()
    assert kept.mean() == pytest.approx(0.25 if training else 1, abs=0.02)
    np.testing.assert_array_equal(y, x * kept * (4 if training else 1))
