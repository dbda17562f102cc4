"""The reference with noise wherever a kernel may round differently, to see how results move."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.interpreter import bind_sizes, interpret, run_node
from tensorweld.ir.node import Kind, Node

_SUMS = {"sum", "cumsum", "mix", "overlap_add", "matmul", "conv", "scatter"}
_FUNCTIONS = {
    *("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "atan2", "pow"),
    *("fma", "prod", "cumprod"),
}
_OF_SEVERAL_STEPS = {"mul", "div", "sqrt", "abs"}
"""On complex numbers."""


class Shaker:
    """Runs nodes as `run_node` does. The first run must be one without noise."""

    def __init__(self) -> None:
        self._from_hosts: dict[Node, list[Array]] = {}
        self.restart(0, 0)

    def restart(self, seed: int, amplitude: float) -> None:
        self._random, self._amplitude = np.random.default_rng(seed), amplitude

    def __call__(self, node: Node, arrays: Sequence[Array], sizes: dict[str, int]) -> list[Array]:
        if node in self._from_hosts:  # Noise must not change a shape, or keep a loop from ending.
            results = self._from_hosts[node]
            bind_sizes(node.outputs, [x.shape for x in results], sizes)
            return [self._shaken(x, by_largest=True) for x in results]
        if node.op.kind is Kind.REGION:
            return run_node(node, arrays, sizes, partial(interpret, apply=self))
        if node.op.name in _SUMS:  # Its terms, since a sum can be far smaller than they are.
            which = int(node.op.name == "scatter")
            arrays = [self._shaken(x) if n == which else x for n, x in enumerate(arrays)]
        results = run_node(node, arrays, sizes)
        if node.op.kind is Kind.HOST:
            self._from_hosts[node] = results
        rounds = node.op.name in _FUNCTIONS or (
            node.op.name in _OF_SEVERAL_STEPS and node.inputs[0].dtype.is_complex
        )
        return [self._shaken(x) for x in results] if rounds else results

    def _shaken(self, x: Array, by_largest: bool = False) -> Array:
        if not self._amplitude or not DType.of(x.dtype).is_inexact:
            return x
        scale = np.where(np.isfinite(x), np.abs(x), 0)
        noise = (2 * self._random.random(x.shape, np.float32) - 1) * self._amplitude
        if x.dtype.kind == "c":
            noise = noise * np.exp(2j * np.pi * self._random.random(x.shape))
        with np.errstate(over="ignore"):
            return np.asarray(x + noise * (scale.max(initial=0) if by_largest else scale), x.dtype)
