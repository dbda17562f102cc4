"""What one program of a launch does: find its tile, compute the results there, and store them."""

from collections.abc import Iterable
from contextlib import nullcontext

from tensorweld.backends.cuda.arithmetic import (
    BOOL,
    INT32,
    accumulated_as,
    apply,
    cast,
    literal,
)
from tensorweld.backends.cuda.code import Code, Value
from tensorweld.backends.cuda.folds import Folds, fold_row
from tensorweld.backends.cuda.indices import Lanes, Span
from tensorweld.backends.cuda.launch import Parameters
from tensorweld.backends.cuda.part import Part
from tensorweld.backends.cuda.tile import Place
from tensorweld.backends.cuda.tiling import Tiling
from tensorweld.ir.element import Scan, Scatter, extents, positions, spread_over, unflatten
from tensorweld.ir.size import Size, product
from tensorweld.kernel.stage import Stage
from tensorweld.ops import maps

_ATOMIC = {maps.add: "add", maps.maximum: "max", maps.minimum: "min"}


class Writer:
    """Writes code for a part, whose programs are numbered from `first` on."""

    def __init__(
        self, part: Part, tiling: Tiling, code: Code, parameters: Parameters, first: Size
    ) -> None:
        self.part, self.tiling, self.code, self.first = part, tiling, code, first
        self.tile = Folds(part, tiling, code, parameters).tile
        self.indices = self.tile.indices
        self.count: Size = 0

    def locate(self, *counts: Size) -> list[Size]:
        """This program's position in a grid of these counts."""
        self.count = product(counts)
        number = self.code.let("tl.program_id(0)", INT32)
        if self.first != 0:
            number = self.code.let("{} - {}", INT32, number, self.indices.value(self.first))
        position = unflatten(self.indices.name(number, self.count), counts)
        return list(map(self.indices.opaque, position, counts))

    def place(self, stage: Stage, *position: Size) -> Place:
        place = Place({})
        for axes, offset in zip(self.part.frames[stage], position, strict=True):
            place = place.at(spread_over(axes, offset))
        return place

    def store(self, stage: Stage, place: Place, value: Value, real: Iterable[Value]) -> None:
        address = self.tile.address(stage.tensor, self.tile.index(positions(stage.axes), place))
        self.tile.write(address, value, real)


class PartWriter(Writer):
    def write(self) -> Size:
        """Gives the number of its programs."""
        stage = self.part.results[0]
        match stage.body:
            case Scan() as body:
                self._scan(stage, body)
            case Scatter() as body:
                self._scatter(stage, body)
            case _:
                self._store_results()
        return self.count

    def _enter(self) -> tuple[Size, Lanes, Size]:
        """Its place in the batch, its rows, and its first column."""
        tiling, (batch, rows, width) = self.tiling, self.part.sizes
        across = self.indices.blocks(width, tiling.columns) if tiling.spreads_columns else 1
        down = self.indices.blocks(rows, tiling.rows)
        outer, row, column = self.locate(batch, down, across)
        lanes = self.indices.down(Span(row * tiling.rows, tiling.rows, rows))
        return outer, lanes, column * tiling.columns

    def _store_results(self) -> None:
        tiling, (batch, rows, start) = self.tiling, self._enter()
        # From the last, so that an online softmax has run before its peak and sum are asked for.
        attends = any(map(self.part.follows_fold, self.part.dots))
        for stage in reversed(self.part.results) if attends else self.part.results:
            width = product(extents(self.part.frames[stage].columns))
            if tiling.spreads_columns:
                spans = nullcontext(Span(start, tiling.columns, width))
            else:
                block = 1 if width == 1 else self.part.block_for(width, tiling.columns)
                spans = self.indices.sweeping(width, block)  # type: ignore[assignment]
            with spans as span:
                columns = self.indices.across(
                    span, overruns=tiling.spreads_columns and width != self.part.sizes.columns
                )
                place = self.place(stage, batch, rows.position, columns.position)
                value = self.tile.element(
                    stage.tensor, self.tile.index(positions(stage.axes), place)
                )
                self.store(stage, place, value, rows.real | columns.real)

    def _scan(self, stage: Stage, body: Scan) -> None:
        code, name, (_, rows, _) = self.code, body.combine.name, self._enter()
        length, dtype = self.part.sizes.columns, accumulated_as(stage.tensor.dtype)
        shape = self.tiling.rows, self.part.block_for(length, self.tiling.columns)
        with self.indices.sweeping(length, shape[1]) as span:
            position, real = self.indices.across(span)
            place = self.place(stage, 0, rows.position, position)
            terms = code.broadcast(cast(code, self.tile.value(body.value, place), dtype), shape)

            def running(before: Value | None) -> Value:
                """This block of the result, given the total of the blocks before it."""
                if body.factor is None:
                    own = code.let(f"scan_{name}({{}})", dtype, terms)
                    return own if before is None else apply(code, name, before, own)
                factors = cast(code, self.tile.value(body.factor, place), dtype)
                factors, joined = code.broadcast(factors, shape), terms
                if before is not None:
                    joins = f"(tl.arange(0, {shape[1]})[None, :] == 0) & ({{1}} != 0)"
                    template = f"tl.where({joins}, {{0}} + {{1}} * {{2}}, {{0}})"
                    joined = code.let(template, dtype, terms, factors, before)
                return code.let("scan_recurrence({}, {})", dtype, joined, factors)

            def step(before: Value) -> list[Value]:
                value = running(before)
                self.store(stage, place, value, rows.real | real)
                last = code.let(f"tl.arange(0, {shape[1]})[None, :] == {shape[1] - 1}", BOOL)
                return [fold_row(code, "add", self.tile.only_where([last], value, 0))]

            if span.start == 0:
                self.store(stage, place, running(None), rows.real | real)
            else:
                code.carry([literal(code, body.identity, dtype, (shape[0], 1))], step)

    def _scatter(self, stage: Stage, body: Scatter) -> None:
        """A lane owns the elements that it can reach, and takes its updates in order."""
        code, tile, tiling = self.code, self.tile, self.tiling
        _, rows, start = self._enter()
        columns = self.indices.across(Span(start, tiling.columns, self.part.sizes.columns))
        framed = {axis for axes in self.part.frames[stage] for axis in axes}
        ordered = [axis for axis in body.over if axis not in framed]
        real = rows.real | columns.real
        with self.indices.counting(product(extents(ordered))) as step:
            place = self.place(stage, 0, rows.position, columns.position)
            place = place.at(spread_over(ordered, step))
            address = tile.address(stage.tensor, tile.index(body.target.index, place))
            address = code.broadcast(address, (tiling.rows, tiling.columns))
            value = tile.value(body.value, place)
            if self.part.is_atomic:
                assert body.combine
                call = f'tl.atomic_{_ATOMIC[body.combine]}({{}}, sem="relaxed")'
                return tile.write(address, value, real, call)
            # Several threads may hold one lane, and a different one may write it than read it.
            if body.combine:
                value = apply(code, body.combine.name, tile.read(code.here(address), real), value)
                code.do("tl.debug_barrier()")
            tile.write(address, value, real)
            return code.do("tl.debug_barrier()")
