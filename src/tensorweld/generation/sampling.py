"""From logits to a token, in a few passes over the vocabulary and with no sort."""

import math

import numpy as np

from tensorweld.errors import InputError, ModelError
from tensorweld.generation.arguments import real_number, whole_number
from tensorweld.ir.dtype import Array

# A running sum is serial and slow, so a draw first picks one of these blocks by its plain sum.
_BLOCK = 512
_FLOAT32 = np.finfo(np.float32)


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        self._temperature = real_number("temperature", temperature)
        if not 0 <= self._temperature < math.inf:
            raise InputError(f"temperature must be finite and at least 0, not {temperature}.")
        self._top_k = None if top_k is None else whole_number("top_k", top_k, least=1)
        self._top_p = 1.0 if top_p is None else real_number("top_p", top_p)
        if not 0 < self._top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p}.")
        seed = None if seed is None else whole_number("seed", seed, least=0)
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Array) -> int:
        logits = logits.astype(np.float32, copy=False)
        best = int(logits.argmax())  # This finds a NaN, if there is one.
        highest = logits[best]
        if not highest > -math.inf:
            raise ModelError(f"The model's logits are {highest}, so no token can be chosen.")
        if self._temperature < float(_FLOAT32.tiny) or highest == math.inf:
            return best
        ids = None
        if self._top_k is not None and self._top_k < len(logits):
            logits = logits[ids := _largest(logits, self._top_k)]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - highest) / min(self._temperature, float(_FLOAT32.max)))
        chosen = self._draw_from_nucleus(weights) if self._top_p < 1 else self._draw(weights)
        return chosen if ids is None else int(ids[chosen])

    def _draw_from_nucleus(self, weights: Array) -> int:
        """A token is in the nucleus if those that outweigh it hold less than `top_p` of the mass.

        One that is not rules out all that are no heavier, which halves the excess on average.
        """
        mass = self._top_p * float(weights.sum())
        while True:
            chosen = self._draw(weights)
            weights = weights * (weights > weights[chosen])
            if float(weights.sum()) < mass:
                return chosen

    def _draw(self, weights: Array) -> int:
        if len(weights) > _BLOCK:
            sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
            start = self._draw(sums) * _BLOCK
            return start + self._draw(weights[start : start + _BLOCK])
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted((1 - self._random.random()) * running[-1]))


def _largest(logits: Array, count: int) -> Array:
    """Their positions. Of equal ones the first count, as for `argmax`."""
    least = np.partition(logits, -count)[-count]
    above, equal = np.flatnonzero(logits > least), np.flatnonzero(logits == least)
    return np.concatenate([above, equal[: count - len(above)]])
