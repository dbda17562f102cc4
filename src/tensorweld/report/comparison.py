"""Comparing a run with the reference interpreter, as a whole and a step at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensorweld.errors import InputError
from tensorweld.fusion.partition import Partition
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.interpreter import NodeRunner
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import evaluate, evaluate_shape
from tensorweld.kernel.nest import NestStep
from tensorweld.kernel.stage import FusedStep
from tensorweld.ops.views import inverse_order
from tensorweld.report.shaking import Shaker

_TOLERANCES = {DType.FLOAT64: 1e-9, DType.FLOAT32: 2e-4, DType.FLOAT16: 2e-2, DType.BFLOAT16: 1e-1}
_ROUNDING = 1 / 100
"""Of the tolerance: about what a long sum really loses."""
_MARGIN = 2
_MOST_NOISES = 8
"""One noise may by chance leave an element where it was. So many in a row will not."""
_SAMPLED = 2048
"""About so many elements of each value are kept, to see where noise first grows."""

Reference: TypeAlias = Callable[[NodeRunner], Sequence[Array]]


def _widest(x: Array) -> Array:
    return x.astype(complex if x.dtype.kind == "c" else float)


def relative_error(found: Array, wanted: Array) -> float:
    """The largest difference over the largest magnitude. Infinite if NaNs or infinities differ."""
    if found.shape != wanted.shape:
        return float("inf")
    if not DType.of(wanted.dtype).is_inexact:
        return 0.0 if np.array_equal(found, wanted) else float("inf")
    found, wanted = _widest(found), _widest(wanted)
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return float("inf")
    difference = np.abs(found[finite] - wanted[finite]).max(initial=0)
    scale = np.abs(wanted[finite]).max(initial=0) or 1
    return float(np.nan_to_num(difference / scale, nan=np.inf, posinf=np.inf))


class Trials:
    """Runs of the reference: one as it is, and others with noise.

    `coarsest` is the least tolerance to apply.
    """

    def __init__(self, reference: Reference, coarsest: float) -> None:
        self._reference, self._shaker = reference, Shaker()
        self._samples: dict[Node, list[Array]] = {}
        self.wanted = reference(self._sampling)
        own = (_TOLERANCES.get(DType.of(x.dtype).real, 0) for x in self.wanted)
        self.tolerance = max([coarsest, *own])

    def _sampling(self, node: Node, arrays: Sequence[Array], sizes: dict[str, int]) -> list[Array]:
        results = self._shaker(node, arrays, sizes)
        self._samples[node] = list(map(_sample, results))
        return results

    def shaken(
        self, amplitude: float, apply: NodeRunner | None = None
    ) -> Iterator[Sequence[Array]]:
        # Each noise is tried both ways, so that one run crosses any threshold that rounding could.
        for seed, sign in itertools.product(range(_MOST_NOISES), (1, -1)):
            self._shaker.restart(seed, sign * amplitude)
            try:
                yield self._reference(apply or self._shaker)
            except InputError:  # The noise put an index out of range, so any element may feel it.
                yield [np.full(x.shape, np.nan) for x in self.wanted]

    def instability(self) -> str:
        """A warning, if mere rounding costs the results half of the digits that are checked."""
        noise, limit = self.tolerance * _ROUNDING, math.sqrt(self.tolerance)
        culprits: list[Node] = []

        def watching(node: Node, arrays: Sequence[Array], sizes: dict[str, int]) -> list[Array]:
            results = self._shaker(node, arrays, sizes)
            if _largest_move(list(map(_sample, results)), self._samples[node]) > limit:
                culprits.append(node)
            return results

        move = _largest_move(next(self.shaken(noise, watching)), self.wanted) if noise else 0
        if move <= limit:
            return ""
        where = f", from {culprits[0].origin!r} on" if culprits else ""
        return (
            f" The graph is ill-conditioned on these inputs{where}: rounding errors of {noise:.0e} "
            f"move its results by {move:.1e}, so other runtimes may differ as much."
        )


def _sample(x: Array) -> Array:
    return x.flat[:: x.size // _SAMPLED | 1]


def _largest_move(moved: Sequence[Array], before: Sequence[Array]) -> float:
    """Of those that are floats, and stay finite."""
    errors = (relative_error(a, b) for a, b in zip(moved, before, strict=True))
    return max(filter(math.isfinite, errors), default=0)


def compare(found: Sequence[Array], trials: Trials) -> tuple[bool, float]:
    """Whether all agree, and the largest error."""
    wanted, tolerance, shaken = trials.wanted, trials.tolerance, trials.shaken
    errors = [relative_error(a, b) for a, b in zip(found, wanted, strict=True)]
    if math.inf in errors:
        return False, math.inf

    # An array may be far off only if the graph magnifies mere rounding, as requantising does.
    large = {n for n, error in enumerate(errors) if error > tolerance}
    doubts = {
        n: _Doubt(found[n], wanted[n], tolerance)
        for n, error in enumerate(errors)
        if 0 < error <= tolerance
    }
    for results in shaken(tolerance * _ROUNDING) if large else ():
        moves = {n: _MARGIN * relative_error(results[n], wanted[n]) for n in large}
        if not (large := {n for n in large if not errors[n] <= moves[n] < math.inf}):
            break
    if large:
        return False, max(errors)

    # Each element must be near, for its own size and for how far noise moves it.
    for results in shaken(tolerance) if any(doubts.values()) else ():
        for n, doubt in doubts.items():
            doubt.excuse(results[n])
        if not any(doubts.values()):
            break
    left = [doubt.error for doubt in doubts.values() if doubt]
    return not left, max(left or errors, default=0.0)


class _Doubt:
    """The elements of a result whose errors nothing has explained yet."""

    def __init__(self, found: Array, wanted: Array, tolerance: float) -> None:
        self._found, self._wanted, self._tolerance = found, wanted, tolerance
        self._tiny = np.finfo(wanted.dtype if wanted.dtype.kind in "fc" else np.float32).tiny
        self._places = np.flatnonzero(np.isfinite(wanted))
        self.error = math.inf
        """The largest of theirs, over the element's own size and sensitivity."""
        self.excuse(wanted)

    def __bool__(self) -> bool:
        return bool(self._places.size)

    def excuse(self, shaken: Array) -> None:
        arrays = self._found, self._wanted, shaken
        found, wanted, moved = (_widest(x.ravel()[self._places]) for x in arrays)
        with np.errstate(all="ignore"):
            scales = np.abs(wanted) + _MARGIN * np.abs(moved - wanted) / self._tolerance
            errors = np.abs(found - wanted) / (scales + self._tiny)
        self._places = self._places[errors > self._tolerance]
        self.error = min(self.error, float(np.nanmax(errors, initial=0)))


def tolerance_of(tensors: Iterable[Tensor]) -> float:
    """A result is only as precise as the coarsest float on the way to it."""
    return max((_TOLERANCES.get(x.dtype, 0) for x in tensors), default=0)


def check_step(
    fused: Partition, number: int, read: Callable[[Tensor], Array], sizes: Mapping[str, int]
) -> tuple[bool, float]:
    """Compare a step's results with the reference on that step's actual inputs.

    `read` gives a stored tensor's buffer, flat.
    """
    step = fused.steps[number]
    if not isinstance(step, FusedStep):
        return True, 0.0
    if any(x.tensor.node is None and number in x.consumers for x in fused.crossings):
        return True, 0.0  # It finishes a long sum whose terms it never reads, so cannot be judged.

    def logical(x: Tensor) -> Array:
        order, shape = fused.layouts.order(x), evaluate_shape(x.shape, sizes)
        if isinstance(step, NestStep):
            return read(fused.sources.get(x, x)).reshape(shape)
        return read(x).reshape([shape[axis] for axis in order]).transpose(inverse_order(order))

    values: dict[Tensor, Array] = {}

    def value_of(x: Tensor) -> Array:
        if x.value is not None or x in values:
            return values[x] if x.value is None else x.value
        if x.node and x.node.op.name == "size":
            return np.array(evaluate(x.node.attrs["size"], sizes))
        try:
            return logical(x)
        except KeyError:  # The step never reads it: a guard on it is always false.
            return np.zeros(evaluate_shape(x.shape, sizes), x.dtype.numpy)

    def reference(apply: NodeRunner) -> list[Array]:
        for node in step.nodes:
            results = apply(node, [value_of(x) for x in node.inputs], dict(sizes))
            values.update(zip(node.outputs, results, strict=True))
        return [values[x] for x in step.results]

    tolerance = tolerance_of(x for node in step.nodes for x in node.outputs)
    return compare([logical(x) for x in step.results], Trials(reference, tolerance))
