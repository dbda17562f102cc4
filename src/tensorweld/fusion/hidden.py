"""Where a mask hides the rest of a row, so that the loops around a softmax can stop early.

The mask's own expression says from which column on a row is -inf. That is followed through the
maps, to the folds and products that it would add nothing to, and then back to what only they read.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.element import (
    Apply,
    Axis,
    Contract,
    Expr,
    Literal,
    Load,
    Position,
    Reduce,
    axes_over,
    extents,
    flatten,
    positions,
)
from tensorweld.ir.node import Kind, Tensor
from tensorweld.ir.size import (
    Atom,
    Size,
    atoms_of,
    ceil_div,
    maximum,
    minimum,
    split_linear,
    substitute,
)
from tensorweld.kernel.stage import Kernel, Stage, Stop
from tensorweld.kernel.traverse import axes_in, expressions_of, lookups_in, sizes_in

_STEP = 64
"""Loops stop at a multiple of their widest vector, so that a sum keeps its order."""
_BUDGET = 1 << 12
"""Operands share it, so that a long chain of maps is not searched for ever."""


class _Tail(NamedTuple):
    """From `start` on, a row holds `value`, or else NaN."""

    value: float
    start: Size


def with_stops(kernel: Kernel) -> Kernel:
    if not kernel.has_products or not any(isinstance(x.body, Reduce) for x in kernel.stages):
        return kernel
    dims = axes_over(kernel.dims, "p")
    loops = {x: axis for x in kernel.stages if (axis := _long_axis(x, kernel))}
    tails: dict[Stage, _Tail] = {}
    for stage, axis in loops.items():
        finder = _Finder(kernel, axis, kernel.bind_rows(stage, positions(dims)), tails)
        if tail := finder.tail(expressions_of(stage.body)[0]):
            tails[stage] = tail
    ends = {x: tail.start for x, tail in tails.items() if _adds_nothing(x, tail.value)}
    if not any(isinstance(x.body, Contract) for x in ends):
        return kernel

    stops: dict[Stage, Stop] = {}
    for stage in reversed(kernel.stages):
        axis = loops.get(stage)
        if stage not in ends and stage.tensor not in kernel.stored and _can_stop(stage):
            links = [(x, y) for x in kernel.stages for y in x.loads if y.tensor is stage.tensor]
            wanted = {
                ends[x] if x in stops and kernel.reads_in_step(stage, y, stops[x].axis) else None
                for x, y in links
            }
            if len(wanted) == 1 and (end := wanted.pop()) is not None:
                ends[stage], [axis] = end, kernel.inner_axes(stage)
        if axis and stage in ends:
            rows = (flatten(positions(dim), extents(dim)) for dim in kernel.rows[stage])
            end = substitute(maximum(ends[stage], 1), dict(zip(dims, rows, strict=True)))
            if (at := minimum(ceil_div(end, _STEP) * _STEP, axis.extent)) != axis.extent:
                stops[stage] = Stop(axis, at)
    return replace(kernel, stops=stops)


def _can_stop(stage: Stage) -> bool:
    """A back end may run on past a stop, over values that nothing wrote. They must not index."""
    indexes = any(lookups_in(sizes_in(x)) for x in stage.expressions)
    return isinstance(stage.body, Expr | Contract) and not indexes


def _long_axis(stage: Stage, kernel: Kernel) -> Axis | None:
    """The terms of a product, or the only loop within another stage's row."""
    if not isinstance(stage.body, Expr | Reduce | Contract):
        return None
    axes = stage.over + (() if isinstance(stage.body, Contract) else kernel.inner_axes(stage))
    return axes[0] if len(axes) == 1 else None


def _adds_nothing(stage: Stage, value: float) -> bool:
    match stage.body:
        case Reduce(over=[_], identity=identity):
            return value == identity
        case Contract(left=Load(), coded=None):
            return value == 0 and stage.tensor.dtype.is_float and _can_stop(stage)
    return False


def _opened(load: Load) -> Expr | None:
    """What an element of a tensor that another kernel stores is made of."""
    node = load.tensor.node
    if (number := load.tensor.scalar) is not None:
        return Literal(number, load.dtype)
    if not node or node.op.kind not in (Kind.MAP, Kind.VIEW) or not node.op.lower:
        return None
    element = node.op.lower(load.index, *node.inputs, **node.attrs)
    return element if isinstance(element, Expr) else None


class _Finder(NamedTuple):
    """Finds tails along `axis`. `rows` gives the stage's other axes in terms of the kernel's."""

    kernel: Kernel
    axis: Axis
    rows: Mapping[Atom, Size]
    known: Mapping[Stage, _Tail]

    def tail(self, expr: Expr, budget: int = _BUDGET) -> _Tail | None:
        match expr:
            case Literal(value):
                return _Tail(value, 0)
            case Load(x) if x.scalar is None and x.value is not None:
                return self._of_constant(x, expr)
            case Load(x):
                if source := next((s for s in self.kernel.stages if s.tensor is x), None):
                    in_step = self.kernel.reads_in_step(source, expr, self.axis)
                    return self.known.get(source) if in_step and source.is_map else None
                return (
                    self.tail(inner, budget * 9 // 10)
                    if budget and (inner := _opened(expr))
                    else None
                )
            case Apply(op, [low, high]) if op.name in ("less", "less_equal"):
                return self._of_comparison(low, high, is_strict=op.name == "less")
            case Apply(op, operands) if budget:
                tails = [self.tail(x, budget // len(operands)) for x in operands]
                return self._of_map(expr, tails)
        return None

    def _of_map(self, expr: Apply, tails: list[_Tail | None]) -> _Tail | None:
        name, first, last = expr.op.name, tails[0], expr.operands[-1]

        def holding(value: float, among: list[_Tail | None]) -> _Tail | None:
            return next((x for x in among if x and x.value == value), None)

        match name:
            case "and" | "or" if expr.dtype is DType.BOOL:
                return holding(name == "or", tails)
            case "not" if first and expr.dtype is DType.BOOL:
                return first._replace(value=not first.value)
            case "where" if first and (arm := holding(-math.inf, [tails[2 - bool(first.value)]])):
                return arm._replace(start=maximum(first.start, arm.start))
            case "where" if tails[1] and tails[2] and tails[1].value == tails[2].value:
                return tails[1]._replace(start=maximum(tails[1].start, tails[2].start))
            case "add":
                return holding(-math.inf, tails)
            case "sub" | "cast" if expr.dtype.is_float and first and first.value == -math.inf:
                return first
            case "cast" if expr.dtype.is_float and last.dtype.is_float:
                return holding(0, [first])
            case "exp" | "decay" if first and first.value == -math.inf:
                return first._replace(value=0)
            case "mul" | "div" if isinstance(last, Literal) and 0 < last.value < math.inf:
                return holding(-math.inf, [first])
            case "mul" | "div" if self.axis not in axes_in(last):
                return holding(0, [first]) if expr.dtype.is_float else None
        return None

    def _of_comparison(self, low: Expr, high: Expr, is_strict: bool) -> _Tail | None:
        if (left := _as_size(low)) is None or (right := _as_size(high)) is None:
            return None
        step, rest = split_linear(right - left - is_strict, self.axis)
        if step == 1:
            return self._from(True, -rest)
        return self._from(False, rest + 1) if step == -1 else None

    def _of_constant(self, x: Tensor, load: Load) -> _Tail | None:
        """The diagonal above which every matrix holds what its top right corner does."""
        if x.rank < 2 or x.value is None or not x.value.size or load.index[-1] != self.axis.size:
            return None
        corner = x.value[..., 0, -1].flat[0]
        if x.dtype is not DType.BOOL and corner != -math.inf:
            return None
        differs = (x.value != corner).any(tuple(range(x.rank - 2)))
        ends = (differs.shape[1] - differs[:, ::-1].argmax(1)) * differs.any(1)
        offset = int(max(ends - np.arange(len(ends))))
        return self._from(float(corner), load.index[-2] + offset)

    def _from(self, value: float, start: Size) -> _Tail | None:
        if self.axis in atoms_of(start) or lookups_in([start]):
            return None
        return _Tail(value, substitute(start, self.rows))


def _as_size(expr: Expr, budget: int = 256) -> Size | None:
    match expr:
        case Position(value):
            return value
        case Literal(int(value)) if abs(value) < 1 << 32:
            return int(value)
        case Load() if inner := _opened(expr):
            return _as_size(inner, budget - 1) if budget > 0 else None
        case Apply(op, [x, y]) if op.name in ("add", "sub") and expr.dtype is DType.INT64:
            left, right = (_as_size(z, budget // 2) if budget > 0 else None for z in (x, y))
            if left is not None and right is not None:
                return left + right if op.name == "add" else left - right
    return None
