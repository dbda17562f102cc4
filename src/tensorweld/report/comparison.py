"""Comparing a run with the reference interpreter, as a whole and a step at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from tensorweld.fusion.partition import Partition
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.interpreter import run_node
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import evaluate_shape
from tensorweld.kernel.stage import FusedStep
from tensorweld.ops.views import inverse_order

_TOLERANCES = {DType.FLOAT64: 1e-9, DType.FLOAT32: 2e-4, DType.FLOAT16: 2e-2, DType.BFLOAT16: 1e-1}


def relative_error(found: Array, wanted: Array) -> float:
    """The largest difference over the largest magnitude. Infinite if NaNs or infinities differ."""
    if found.shape != wanted.shape:
        return float("inf")
    if not DType.of(wanted.dtype).is_float:
        return 0.0 if np.array_equal(found, wanted) else float("inf")
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return float("inf")
    difference = np.abs(found[finite] - wanted[finite]).max(initial=0)
    scale = np.abs(wanted[finite]).max(initial=0) or 1
    return float(np.nan_to_num(difference / scale, nan=np.inf, posinf=np.inf))


def compare(found: Iterable[Array], wanted: Iterable[Array], coarsest: float) -> tuple[bool, float]:
    """Whether all agree, and the largest error. `coarsest` is the least tolerance to apply."""
    pairs = [(relative_error(a, b), DType.of(b.dtype)) for a, b in zip(found, wanted, strict=True)]
    agree = all(error <= max(_TOLERANCES.get(dtype, 0), coarsest) for error, dtype in pairs)
    return agree, max((error for error, _ in pairs), default=0.0)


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
        return read(x).reshape([shape[axis] for axis in order]).transpose(inverse_order(order))

    values: dict[Tensor, Array] = {}

    def value_of(x: Tensor) -> Array:
        if x.value is not None or x in values:
            return values[x] if x.value is None else x.value
        try:
            return logical(x)
        except KeyError:  # The step never reads it: a guard on it is always false.
            return np.zeros(evaluate_shape(x.shape, sizes), x.dtype.numpy)

    for node in step.nodes:
        [values[node.output]] = run_node(node, [value_of(x) for x in node.inputs], dict(sizes))
    wanted = [values[x] for x in step.results]
    return compare(map(logical, step.results), wanted, tolerance_of(values))
