"""Reductions and products on a tile, at the index that a reader asks for."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import e, log2, prod

from tensorweld.backends.cuda import digits
from tensorweld.backends.cuda.arithmetic import F32, INT32, accumulated_as, apply, cast, literal
from tensorweld.backends.cuda.code import Code, Value, shape_of
from tensorweld.backends.cuda.indices import Span
from tensorweld.backends.cuda.launch import Parameters
from tensorweld.backends.cuda.part import SHORT_FOLD, SMALLEST_DOT, UNROLLED, Part, is_dot
from tensorweld.backends.cuda.tile import Place, Tile, Unfit
from tensorweld.backends.cuda.tiling import Tiling
from tensorweld.fusion.softmax import SoftmaxProduct, match_softmax_product
from tensorweld.ir.element import (
    Axis,
    Contract,
    Expr,
    Load,
    Reduce,
    extents,
    spread_over,
    unflatten,
)
from tensorweld.ir.size import Atom, Size, product, substitute
from tensorweld.kernel.stage import Stage
from tensorweld.ops.matmul import sum_of_products

_MOST_REPEATS = 6
# Below this many points, one more launch costs more than any way of computing them.
_SLIGHT_WORK = 1 << 20


def fold_row(code: Code, combine: str, x: Value) -> Value:
    return code.let(f"fold_{combine}({{}})", x.dtype, x, shape=(x.rows, 1))


class Folds:
    """Makes the tile of a part, and computes for it the stages that are not maps."""

    def __init__(self, part: Part, tiling: Tiling, code: Code, parameters: Parameters) -> None:
        self.part, self.code, self.tiling, self.ceiling = part, code, tiling, part.ceiling
        self.tile = Tile(code, parameters, part.ceiling, part.layouts, part.stages, self._fold)
        self.indices = self.tile.indices
        self._evaluations: Counter[Stage] = Counter()

    def _fold(self, stage: Stage, place: Place) -> Value:
        body = stage.body
        if not isinstance(body, Reduce | Contract):
            raise Unfit(stage)
        if not self.ceiling(stage.depth):
            empty = body.identity if isinstance(body, Reduce) else 0
            return literal(self.code, empty, stage.tensor.dtype)
        inputs = [*self.indices.values_in(place.binding.values()), *place.guards]
        with self.code.outside_loops(inputs):
            self._count(stage, prod(shape_of(inputs)))
            if isinstance(body, Reduce):
                return self._reduce(stage, body, place, inputs)
            if is_dot(stage) and self._suits_dot(stage, body, place):
                return self._contract(stage, body, place)
            if is_dot(stage):
                self._prefer_memory(stage)
            wide = accumulated_as(stage.tensor.dtype)
            return self._serial(
                stage, sum_of_products(body.over, body.left, body.right, wide), place
            )

    def _count(self, stage: Stage, lanes: int) -> None:
        self._evaluations[stage] += self.tiling.programs(self.part) * self.code.trips * lanes
        if self._evaluations[stage] > _MOST_REPEATS * self.ceiling(stage.tensor.size):
            self._prefer_memory(stage, self._evaluations[stage])

    def _prefer_memory(self, stage: Stage, evaluations: int | None = None) -> None:
        work = (evaluations or self.ceiling(stage.tensor.size)) * self.ceiling(stage.depth)
        if stage is not self.part.tiled_for and work > _SLIGHT_WORK:
            raise Unfit(stage)

    # Reductions

    def _reduce(self, stage: Stage, body: Reduce, place: Place, inputs: Sequence[Value]) -> Value:
        if self.tiling.fold > 1 and all(x.columns == 1 for x in inputs):
            return self._across(stage, body, place)
        if self.ceiling(stage.depth) > SHORT_FOLD:
            self._prefer_memory(stage)
        return self._serial(stage, body, place)

    def _term(
        self, stage: Stage, body: Reduce, place: Place, position: Size, real: Iterable[Value] = ()
    ) -> Value:
        """The term at a position in the flattened `over`, or the identity past its end."""
        over = self.part.layouts.in_reading_order(stage.loads, body.over)
        longest = [substitute(axis.extent, dict.fromkeys(stage.axes, 0)) for axis in over]
        place = place.at(dict(zip(over, unflatten(position, longest), strict=True)))
        ragged = [a for a, extent in zip(over, longest, strict=True) if a.extent != extent]
        within = self.tile.conditions((a.extent - 1 - a.size for a in ragged), place)
        value = self.tile.value(body.value, place.under(within))
        value = self.tile.only_where([*real, *within], value, body.identity)
        return cast(self.code, value, accumulated_as(stage.tensor.dtype))

    def _across(self, stage: Stage, body: Reduce, place: Place) -> Value:
        """The terms of each row lie across the tile's columns."""
        block = self.part.block_for(stage.depth, self.tiling.fold)
        with self.indices.sweeping(stage.depth, block) as span:
            position, real = self.indices.across(span)
            value = self._term(stage, body, place, position, real)
            value = self.code.broadcast(value, (value.rows, block))
            if span.start != 0:
                value = self._accumulate(body, value)
        return fold_row(self.code, body.combine.name, value)

    def _serial(self, stage: Stage, body: Reduce, place: Place) -> Value:
        """Each lane folds its own terms, one after another."""
        if isinstance(stage.depth, int) and stage.depth <= UNROLLED:
            total, *rest = (self._term(stage, body, place, n) for n in range(stage.depth))
            for value in rest:
                total = apply(self.code, body.combine.name, total, value)
            return total
        with self.indices.counting(stage.depth) as position:
            value = self._term(stage, body, place, position)
            return value if position == 0 else self._accumulate(body, value)

    def _accumulate(self, body: Reduce, value: Value) -> Value:
        code = self.code
        first = literal(code, body.identity, value.dtype, value.shape)
        return code.carry([first], lambda total: [apply(code, body.combine.name, total, value)])[0]

    # Products

    def _suits_dot(self, stage: Stage, body: Contract, place: Place) -> bool:
        """Do the result's rows and columns lie along the tile's?"""

        def varying(axes: Iterable[Axis]) -> list[Value]:
            return self.indices.values_in(place.binding[axis] for axis in axes)

        column = stage.axes[body.column]
        others = [axis for axis in stage.axes if axis != column]
        return (
            self.tiling.rows >= SMALLEST_DOT
            and max((x.columns for x in varying([column])), default=1) >= SMALLEST_DOT
            and all(x.columns == 1 for x in varying(others))
            and all(x.rows == 1 for x in varying({column, *stage.batch_axes} & {*stage.axes}))
            and all(1 in (x.rows, x.columns) for x in place.guards)
        )

    def _contract(self, stage: Stage, body: Contract, place: Place) -> Value:
        column = place.binding[stage.axes[body.column]]
        shape = self.tiling.rows, shape_of(self.indices.values_in([column]))[1]
        follows_fold = self.part.follows_fold(stage)
        may_stream = (
            follows_fold
            and stage.tensor.dtype.is_float
            and not self.part.target.exact
            and not place.guards
        )
        if may_stream and (found := match_softmax_product(stage, self.part.stages)):
            return self._online_softmax(found, body, place, shape)
        index = tuple(place.binding[axis] for axis in stage.axes)
        twins = [] if follows_fold or place.guards else self.part.twins_of(stage)
        twins = [x for x in twins if (x.tensor, index, place.guards) not in self.tile.known]
        bodies = [x.body for x in (stage, *twins) if isinstance(x.body, Contract)]

        # Outer axes, such as a convolution's taps, are walked a point at a time.
        inner = len(body.over) - 1
        while inner and self.ceiling(product(extents(body.over[inner:]))) < 2 * SMALLEST_DOT:
            inner -= 1
        outer, depth = body.over[:inner], product(extents(body.over[inner:]))
        block = self.part.block_for(depth, self.tiling.fold if follows_fold else self.tiling.depth)
        block = block if stage.tensor.dtype.is_float else max(block, digits.SMALLEST_DEPTH)
        counts = product(extents(outer)), self.indices.blocks(depth, block)
        zeros = [
            literal(self.code, 0, F32 if x.tensor.dtype.is_float else INT32, shape)
            for x in (stage, *twins)
        ]

        def add_to(x: Stage, pair: tuple[Value, Value], total: Value) -> Value:
            if x.tensor.dtype.is_float:
                return self._dot(*pair, total)
            return digits.add_product(
                self.code, *pair, total, x.tensor.dtype, self.ceiling(x.depth)
            )

        with self.indices.counting(product(counts)) as step:
            point, number = map(self.indices.opaque, unflatten(step, counts), counts)
            span, there = Span(number * block, block, depth), place.at(spread_over(outer, point))
            over = body.over[inner:]
            sides = [
                (
                    self._left(x.left, there, over, span),
                    self._right(x.right, there, over, span, shape[1]),
                )
                for x in bodies
            ]
            totals = self._carried(
                step != 0, zeros, lambda *sums: list(map(add_to, (stage, *twins), sides, sums))
            )
        for twin, total in zip(twins, totals[1:], strict=True):
            self.tile.known[twin.tensor, index, place.guards] = cast(
                self.code, total, twin.tensor.dtype
            )
        return totals[0]

    def _carried(
        self, in_loop: bool, first: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        return self.code.carry(first, step) if in_loop else step(*first)

    def _left(self, expr: Expr, place: Place, over: Sequence[Axis], span: Span) -> Value:
        position, real = self.indices.across(span)
        guards = frozenset(x for x in place.guards if x.columns == 1)
        value = self.tile.value(expr, Place(_spread(place, over, position), guards))
        return self.code.broadcast(
            self.tile.only_where(real, value, 0), (self.tiling.rows, span.block)
        )

    def _right(
        self, expr: Expr, place: Place, over: Sequence[Axis], span: Span, columns: int
    ) -> Value:
        position, real = self.indices.down(span)
        guards = frozenset(x for x in place.guards if x.rows == 1)
        value = self.tile.value(expr, Place(_spread(place, over, position), guards))
        return self.code.broadcast(self.tile.only_where(real, value, 0), (span.block, columns))

    def _dot(self, left: Value, right: Value, total: Value) -> Value:
        if left.dtype is not right.dtype:
            left, right = (cast(self.code, x, F32) for x in (left, right))
        precision = self.part.target.precision if left.dtype is F32 else "ieee"
        text = f'dot({{}}, {{}}, {{}}, "{precision}")'
        return self.code.let(text, F32, left, right, total, shape=total.shape)

    def _blocks_in_sight(
        self, found: SoftmaxProduct, place: Place, key: Axis, block: int
    ) -> Value | None:
        """How many blocks of keys lie before those that a causal mask hides from all the rows."""
        if not found.horizon or self.ceiling(key.extent) <= 2 * block:
            return None
        code, (own, limit) = self.code, found.horizon
        furthest = code.broadcast(self.tile.value(limit, place), (self.tiling.rows, 1))
        furthest = code.let("largest({})", limit.dtype, furthest, shape=())
        at_once = self.part.block_for(key.extent, 1024)
        with self.indices.sweeping(key.extent, at_once) as span:
            position, real = self.indices.across(span)
            own_values = self.tile.value(own, place.at({key: position}))
            seen = apply(code, "less_equal", own_values, furthest)
            counts = self.tile.only_where(
                [seen, *real], self.indices.value(position // block + 1), 0
            )
            first = literal(code, 0, counts.dtype, counts.shape)
            [counts] = self._carried(
                span.start != 0, [first], lambda most: [apply(code, "maximum", most, counts)]
            )
        return code.let("largest({})", counts.dtype, counts, shape=())

    def _online_softmax(
        self, found: SoftmaxProduct, body: Contract, place: Place, shape: tuple[int, int]
    ) -> Value:
        """One pass over the scores, scaling down what has been summed when their peak rises."""
        code, tile, [key] = self.code, self.tile, body.over
        block, lowest = self.part.block_for(key.extent, self.tiling.fold), F32.lowest
        first = [literal(code, number, F32, (shape[0], 1)) for number in (lowest, 0)]
        enough = self._blocks_in_sight(found, place, key, block)
        with self.indices.sweeping(key.extent, block, enough) as span:
            position, real = self.indices.across(span)
            scores = cast(code, tile.value(found.scores, place.at({key: position})), F32)
            scores = code.broadcast(tile.only_where(real, scores, lowest), (shape[0], block))
            right = self._right(body.right, place, body.over, span, shape[1])

            def step(peak: Value, total: Value, mixed: Value) -> list[Value]:
                higher = apply(code, "maximum", peak, fold_row(code, "maximum", scores))
                # While every score is -inf, taking that off would give NaN.
                shift = code.let('tl.where({0} == float("-inf"), 0.0, {0})', F32, higher)
                powers, fading = (
                    code.let(f"quick_exp2(({{}} - {{}}) * {found.rate * log2(e)})", F32, x, shift)
                    for x in (scores, peak)
                )
                total = code.let("{} * {} + {}", F32, total, fading, fold_row(code, "add", powers))
                faded = apply(code, "mul", mixed, fading)
                return [higher, total, self._dot(cast(code, powers, right.dtype), right, faded)]

            peak, total, mixed = self._carried(
                span.start != 0, [*first, literal(code, 0, F32, shape)], step
            )

        def remember(load: Expr | None, value: Value) -> None:
            if isinstance(load, Load):
                known = load.tensor, tile.index(load.index, place), place.guards
                tile.known[known] = cast(code, value, load.dtype)

        peak = apply(code, "mul", peak, literal(code, found.rate, F32))
        remember(found.peak, peak)
        # This is 1, unless the program's own shift differs from the peak, as in a masked row.
        shift = cast(code, tile.value(found.shift, place), F32)
        factor = apply(code, "exp", apply(code, "sub", peak, shift))
        remember(found.total, apply(code, "mul", total, factor))
        for name, operand in found.scales:
            factor = apply(code, name, factor, cast(code, tile.value(operand, place), F32))
        if found.zeroes_nan:
            mixed = code.let('tl.where({} < float("inf"), {}, 0.0)', F32, peak, mixed)
            factor = code.let("tl.where({0} == {0}, {0}, 0.0)", F32, factor)
        return apply(code, "mul", mixed, factor)


def _spread(place: Place, over: Sequence[Axis], position: Size) -> dict[Atom, Size]:
    return place.binding | spread_over(over, position)
