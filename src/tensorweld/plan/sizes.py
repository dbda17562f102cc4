"""Binds a graph's symbols to the shapes of a call."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorweld.ir.checks import Check
from tensorweld.ir.interpreter import bind_sizes, enforce_known
from tensorweld.ir.node import Tensor


class BoundSizes(NamedTuple):
    values: dict[str, int]
    waiting: list[Check]
    """The checks on sizes that only a host step will tell."""


class SizeBinder:
    def __init__(self, inputs: Sequence[Tensor], checks: Sequence[Check]) -> None:
        first_alike = {x.shape: x for x in reversed(inputs)}
        self._inputs, self._checks = inputs, checks
        self._kinds = [first_alike[x.shape] for x in inputs]

    def __call__(
        self, shapes: Iterable[tuple[int, ...]], outer: Iterable[tuple[str, int]] = ()
    ) -> BoundSizes:
        """Raises `SizeMismatch` if the shapes do not fit. `outer` are an enclosing graph's."""
        # A decoder has dozens of inputs that are alike, and one of them can stand for all.
        distinct: dict[object, tuple[Tensor, tuple[int, ...]]] = {}
        for x, kind, shape in zip(self._inputs, self._kinds, shapes, strict=True):
            distinct.setdefault((kind, shape), (x, shape))
        sizes, pairs = dict(outer), distinct.values()
        bind_sizes([x for x, _ in pairs], [tuple(shape) for _, shape in pairs], sizes)
        return BoundSizes(sizes, enforce_known(self._checks, sizes))
