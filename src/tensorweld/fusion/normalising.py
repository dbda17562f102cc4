"""Cheaper softmaxes, for a back end that keeps whole rows of scores.

A score less its row's peak is never positive, which spares `exp` half its range. And where the
weights only go into a product, its few results can be divided in their place. Likewise the keys can
be scaled in place of the scores.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorweld.fusion.softmax import Flow
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Apply, Axis, Contract, Expr, Literal, Load, positions
from tensorweld.ir.node import Op, Tensor
from tensorweld.kernel.stage import Kernel, Stage
from tensorweld.kernel.traverse import Rebuilder, axes_in, loads_in
from tensorweld.kernel.typical import Typical
from tensorweld.ops import maps

decay = replace(maps.exp, name="decay", reference=lambda x, scale: np.exp(x) * scale, vjp=None)
"""`exp(x) * scale`, where `x` is not positive and `scale` is a literal power of two."""

_LONGEST, _MOST_HALVINGS = 1000, 24
_FEWEST_QUERIES = 32
"""That repay scaling the keys as they are packed."""


class _Weighing(NamedTuple):
    """A product by `weights`, which are `powers` over their sum."""

    weights: Stage
    powers: Stage
    left: Load
    divisor: Expr
    """As `left`, in terms of the product's axes."""


def with_cheap_softmax(kernel: Kernel, typical: Typical, exact: bool) -> Kernel:
    stages = {x.tensor: x for x in kernel.stages}
    candidates = [x for x in kernel.stages if isinstance(x.body, Apply) and x.body.op is maps.exp]
    if not candidates or sum(len(x.expressions) for x in kernel.stages) > _LONGEST:
        return kernel
    flow = Flow(stages)
    scales = {x: 1.0 for x in candidates if _is_below_its_peak(x, flow)}
    changes: dict[Stage, list[Stage]] = {}
    for stage in () if exact else kernel.stages:
        found = _weighing(stage, kernel, stages, flow)
        if not found or found.powers not in scales or not isinstance(stage.body, Contract):
            continue
        terms = typical(stage.depth)
        if terms > typical(stage.tensor.shape[stage.body.column]):
            # So the powers sum to at most 1, as the weights did, and large values do not overflow.
            scales[found.powers] = 0.5 ** min((terms - 1).bit_length(), _MOST_HALVINGS)
            sums = Tensor(stage.tensor.type)
            total = Load(sums, positions(stage.axes))
            quotient = Apply(maps.div, (total, found.divisor), sums.dtype)
            product = replace(stage, tensor=sums, body=replace(stage.body, left=found.left))
            changes[found.weights], changes[stage] = [], [product, replace(stage, body=quotient)]
            if typical(kernel.period) >= _FEWEST_QUERIES:
                changes |= _with_scaled_keys(found.powers, kernel, stages)
    for stage, scale in scales.items():
        body = stage.body
        assert isinstance(body, Apply)
        operands = *body.operands, Literal(scale, body.dtype)
        changes[stage] = [replace(stage, body=Apply(decay, operands, body.dtype))]
    return kernel.replacing(changes)


def _readers(x: Tensor, kernel: Kernel) -> set[Stage] | None:
    return None if x in kernel.stored else {y for y in kernel.stages if x in y.reads}


def _with_scaled_keys(
    powers: Stage, kernel: Kernel, stages: Mapping[Tensor, Stage]
) -> dict[Stage, list[Stage]]:
    """Where the scores are only a product times a power of two, which rounds nothing."""
    for scores in (stages[x] for x in powers.reads if x in stages):
        match scores.body:
            case Apply(maps.mul, (Load(x, index), Literal(rate) as factor), dtype) if x in stages:
                source, is_plain = stages[x], index == positions(scores.axes)
            case _:
                continue
        body = source.body
        if not isinstance(body, Contract) or _readers(x, kernel) != {scores}:
            continue
        is_packed = isinstance(body.right, Load) and body.right.tensor.value is None
        is_exact = 0.5**8 <= rate < 1 and math.frexp(rate)[0] == 0.5 and body.right.dtype is dtype
        is_alike = x.type == scores.tensor.type and scores.tensor not in kernel.stored
        if is_plain and is_packed and is_exact and is_alike:
            body = replace(body, right=Apply(maps.mul, (body.right, factor), dtype))
            return {source: [replace(source, tensor=scores.tensor, body=body)], scores: []}
    return {}


def _unless(expr: Expr, special: float, flow: Flow) -> Expr:
    """`x`, if this is `where(x == special, ..., x)`, as for a row whose scores are all hidden."""
    match expr:
        case Apply(maps.where, (Apply(maps.equal, (x, Literal(value))), Literal(), kept)):
            if value == special and flow.same(x, kept):
                return kept
    return expr


def _is_below_its_peak(stage: Stage, flow: Flow) -> bool:
    assert isinstance(stage.body, Apply)
    match flow.inlined(stage.body.operands[0]):
        case Apply(maps.sub, (scores, shift), DType.FLOAT32 | DType.FLOAT64):
            peak = _unless(shift, -math.inf, flow)
        case _:
            return False
    if isinstance(peak, Apply) and peak.op is maps.stop_gradient:
        [peak] = peak.operands
    keys = (axis for axis in stage.axes if axis not in axes_in(peak))
    return any(_is_fold(peak, maps.maximum, scores, key, flow) for key in keys)


def _is_fold(expr: Expr, combine: Op, terms: Expr, key: Axis, flow: Flow) -> bool:
    found = flow.terms_of(expr, combine, key) if isinstance(expr, Load) else None
    return found is not None and flow.same(found, terms)


def _weighing(
    stage: Stage, kernel: Kernel, stages: Mapping[Tensor, Stage], flow: Flow
) -> _Weighing | None:
    """Only if nothing else sees the weights, the powers or their sum."""
    match stage.body:
        case Contract(over=[key], left=Load(x, index), needed=None, coded=None) if x in stages:
            weights = stages[x]
        case _:
            return None
    match Rebuilder(dict(zip(weights.axes, index, strict=True))).body(weights.body):
        case Apply(maps.div, (Load() as left, divisor), stage.tensor.dtype):
            total = _unless(divisor, 0, flow)
        case _:
            return None
    if key in axes_in(divisor) or not _is_fold(total, maps.add, flow.inlined(left), key, flow):
        return None
    [summed] = loads_in(total)
    readers = {
        weights.tensor: {stage},
        left.tensor: {weights, stages[summed.tensor]},
        summed.tensor: {weights},
    }
    if left.tensor not in stages or any(_readers(x, kernel) != y for x, y in readers.items()):
        return None
    return _Weighing(weights, stages[left.tensor], left, divisor)
