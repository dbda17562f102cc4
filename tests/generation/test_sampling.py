import numpy as np
import pytest
from scipy import stats

import tensorweld as tw
from tensorweld.generation.sampling import Sampler


def probabilities(logits, temperature, top_k, top_p):
    """By the definitions, with a sort."""
    order = np.argsort(-logits)[:top_k]
    shares = np.exp(np.float64(logits[order]) / temperature)
    shares /= shares.sum()
    shares[shares.cumsum() - shares >= (top_p or 2)] = 0
    result = np.zeros(len(logits))
    result[order] = shares / shares.sum()
    return result


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, None, None), (0.6, 7, None), (1.7, None, 0.6), (2, 9, 0.7), (1, 5000, 1.0)],
)
def test_draws_follow_the_distribution(temperature, top_k, top_p):
    logits = np.full(1301, -np.inf, np.float32)
    places = [0, 3, 77, 200, 511, 512, 640, 901, 1023, 1024, 1111, 1299, 1300]
    logits[places] = np.random.default_rng(0).standard_normal(len(places))
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=len(logits))
    wanted = probabilities(logits, temperature, top_k, top_p)
    assert np.array_equal(counts > 0, possible := wanted > 0)
    assert stats.chisquare(counts[possible], 2000 * wanted[possible]).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings", [(0, None, None), (1e-300, None, None), (1e-30, 3, 0.5), (1e300, 1, None)]
)
def test_the_limits_of_sampling_are_greedy(settings):
    logits = np.float16([3, -60000, 60000, 59000, -np.inf])
    assert Sampler(*settings, seed=0).choose(logits) == 2


def test_a_tiny_nucleus_of_a_flat_distribution_is_its_likeliest_token():
    logits = np.random.default_rng(0).normal(0, 0.01, 150_001).astype(np.float32)
    assert Sampler(1, None, 1e-9, seed=0).choose(logits) == logits.argmax()


@pytest.mark.parametrize("logits", [[1, np.nan, 2], [-np.inf] * 3])
def test_logits_that_allow_no_token_are_an_error(logits):
    with pytest.raises(tw.ModelError, match="no token can be chosen"):
        Sampler(0, None, None, None).choose(np.float32(logits))
