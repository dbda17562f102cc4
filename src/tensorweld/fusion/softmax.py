"""Recognises, from the flow of data alone, a product whose left side is a softmax."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tensorweld.ir.dtype import DType
from tensorweld.ir.element import (
    Apply,
    Axis,
    Contract,
    Expr,
    Guard,
    Literal,
    Load,
    Position,
    Reduce,
)
from tensorweld.ir.node import Op, Tensor
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import Rebuilder, axes_in, loads_in
from tensorweld.ops import maps

_LONGEST = 200


class SoftmaxProduct(NamedTuple):
    """The left side is `exp(scores * rate - shift)`, multiplied or divided by each of `scales`.

    All are in terms of the product's axes, and only `scores` varies along its sum.
    """

    scores: Expr
    rate: float
    shift: Expr
    scales: tuple[tuple[str, Expr], ...]
    peak: Load
    """The largest of `scores * rate`, which `shift` is made from."""
    total: Load | None
    """The sum of the powers, if the kernel computes it."""
    zeroes_nan: bool
    """NaN weights become 0, as in torch's exports. A softmax has those only in whole rows."""
    horizon: tuple[Expr, Expr] | None
    """A score is -inf where the first, which only the key decides, is above the second."""


def match_softmax_product(stage: Stage, stages: Mapping[Tensor, Stage]) -> SoftmaxProduct | None:
    body = stage.body
    assert isinstance(body, Contract)
    if len(body.over) != 1 or sum(len(x.expressions) for x in stages.values()) > _LONGEST:
        return None
    [key], flow = body.over, Flow(stages)
    weights = _unrounded(flow.inlined(body.left))
    powers, scales = flow.behind_nan_to_zero(weights), []
    zeroes_nan = powers is not weights
    while isinstance(powers, Apply) and powers.op in (maps.div, maps.mul):
        varying, fixed = powers.operands
        if powers.op is maps.mul and key in axes_in(fixed):
            varying, fixed = fixed, varying
        if key in axes_in(fixed):
            return None
        scales.append((powers.op.name, fixed))
        powers = _unrounded(varying)
    if not isinstance(powers, Apply) or powers.op is not maps.exp or powers.dtype.bits > 32:
        return None
    difference = _unrounded(powers.operands[0])
    if not isinstance(difference, Apply) or difference.op is not maps.sub:
        return None
    scores, shift = difference.operands
    if key in axes_in(shift):
        return None
    peak = next((x for x in loads_in(shift) if flow.folds(x, maps.maximum, scores, key)), None)
    if peak is None:
        return None
    # A sum that only the result is divided by has no load here, and is then at the peak's index.
    sums = (Load(x, peak.index) for x in stages if x.shape == peak.tensor.shape)
    candidates = (*loads_in(*(operand for _, operand in scales)), *sums)
    total = next((x for x in candidates if flow.folds(x, maps.add, powers, key)), None)
    is_plain = _unrounded(shift) is peak and [(x, _unrounded(y)) for x, y in scales] == [
        ("div", total)
    ]
    if zeroes_nan and not is_plain:
        return None
    (plain, rate), horizon = _without_rate(scores), _horizon(scores, key)
    return SoftmaxProduct(plain, rate, shift, tuple(scales), peak, total, zeroes_nan, horizon)


def _without_rate(scores: Expr) -> tuple[Expr, float]:
    """A factor that keeps their order and cannot overflow can join the exponential's own."""
    match scores:
        case Apply(maps.mul, (plain, Literal(rate)), DType.FLOAT32) if 0 < rate <= 1:
            return plain, rate
        case Apply(maps.where, (seen, inner, Literal(value) as hidden)) if value == -math.inf:
            plain, rate = _without_rate(inner)
            return replace(scores, operands=(seen, plain, hidden)), rate
    return scores, 1


def _horizon(scores: Expr, key: Axis) -> tuple[Expr, Expr] | None:
    match _unrounded(scores):
        case Apply(maps.where, (Apply(maps.less_equal, (own, limit)), _, Literal(masked))):
            is_causal = axes_in(own) == {key} and key not in axes_in(limit)
            if is_causal and own.dtype.is_integer and masked == -math.inf:
                return own, limit
    return None


def _unrounded(expr: Expr) -> Expr:
    """What is behind copies, and casts from one float to another."""
    while isinstance(expr, Apply) and expr.op.name in ("cast", "copy", "stop_gradient"):
        if not expr.dtype.is_float or not expr.operands[0].dtype.is_float:
            break
        expr = expr.operands[0]
    return expr


class Flow:
    """Follows values back through the maps of a kernel."""

    def __init__(self, stages: Mapping[Tensor, Stage]) -> None:
        self._stages = stages
        self.inlined = Rebuilder(expand=self._body_at).expr
        self.same = cache(self._same)

    def _body_at(self, load: Load) -> Expr | None:
        stage = self._stages.get(load.tensor)
        if stage is None or not isinstance(stage.body, Expr):
            return None
        return Rebuilder(dict(zip(stage.axes, load.index, strict=True))).expr(stage.body)

    def behind_nan_to_zero(self, expr: Expr) -> Expr:
        match expr:
            case Apply(maps.where, (Apply(maps.not_equal, tested), Literal(0), kept)):
                if all(self.same(x, kept) for x in tested):
                    return _unrounded(kept)
        return expr

    def folds(self, load: Load, combine: Op, terms: Expr, key: Axis) -> bool:
        """Is the load the fold of `terms` over all of `key`?"""
        found = self.terms_of(load, combine, key)
        return found is not None and self.same(_unrounded(found), _unrounded(terms))

    def terms_of(self, load: Load, combine: Op, key: Axis) -> Expr | None:
        """What is folded, if the load is a fold over all of `key`."""
        stage = self._stages.get(load.tensor)
        if not stage or not isinstance(body := stage.body, Reduce) or body.combine is not combine:
            return None
        if [axis.extent for axis in body.over] != [key.extent]:
            return None
        there = Rebuilder(
            {**dict(zip(stage.axes, load.index, strict=True)), body.over[0]: key.size}
        )
        return self.inlined(there.expr(body.value))

    def _same(self, x: Expr, y: Expr) -> bool:
        if type(x) is not type(y) or x.dtype is not y.dtype:
            return False
        match x, y:
            case Apply(), Apply():
                return x.op is y.op and all(map(self.same, x.operands, y.operands))
            case Load(), Load():
                return x.tensor is y.tensor and x.index == y.index
            case Guard(), Guard():
                arms = self.same(x.inside, y.inside) and self.same(x.outside, y.outside)
                return arms and x.margins == y.margins
            case Literal(a) | Position(a), Literal(b) | Position(b):
                return a == b
        return False
