"""A chain of kernels as one sweep over the last one's lines, which calls the kernels' own sweeps.

Each thread has room for a few lines of every tensor that is passed on. A sweep is given the address
that the whole tensor would have, if the lines in that room were part of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorweld.backends.cpu.convention import SWEEP_PARAMETERS
from tensorweld.backends.cpu.elements.storage import round_up
from tensorweld.backends.cpu.grid import ALL_COLUMNS, Bands, Grid, SweepShape, cut
from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT32, INT64, POINTER, Value
from tensorweld.backends.cpu.runtime.words import Words
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.fusion.halos import Chain, Link
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size, maximum, product
from tensorweld.kernel.typical import Typical

Calls: TypeAlias = list[tuple[Function, list[Any]]]
"""Sweeps, each with what the slots of its operands hold."""
Scheduled: TypeAlias = tuple[Calls, Grid]


class _Member(NamedTuple):
    link: Link
    calls: Calls
    grid: Grid
    line_rows: Size
    tile_rows: int
    first_operand: int

    @property
    def scratch_bytes(self) -> tuple[Size, Size]:
        """Of its tile buffer, and of its sweeps' private part."""
        private: Size = 0
        for x in self.grid.sweeps:
            private = maximum(private, x.private_bytes + self.tile_rows * x.private_bytes_per_row)
        tile = self.grid.tile_bytes_per_row * self.tile_rows
        return round_up(tile, CACHE_LINE), round_up(private, CACHE_LINE)


def bands_of(chain: Chain) -> Bands:
    nbytes = sum(x.nbytes for x in chain.passed)
    return Bands(chain.images * (chain.lines(chain.links[-1]) // chain.shortest), nbytes)


def schedule_chain(
    chain: Chain, scheduled: Sequence[Scheduled], typical: Typical, target: Target
) -> Scheduled:
    """`scheduled` are the kernels, each able to start and stop at any row."""
    members, operands = list[_Member](), list[Any]()
    for link, (calls, grid) in zip(chain.links, scheduled, strict=True):
        # A schedule may have moved the last dims inside its rows.
        dims = link.kernel.dims
        [rank, *_] = [
            n for n in range(chain.dim + 1, len(dims) + 1) if product(dims[:n]) == grid.period
        ]
        line_rows = product(dims[chain.dim + 1 : rank])
        members.append(
            _Member(link, calls, grid, line_rows, _tile_rows(grid, typical), len(operands))
        )
        operands += [x for _, own in calls for x in own]
    driver = _Driver(chain, members, operands, target)
    work = sum(
        x.link.reach.stride * x.line_rows * sweep.work_per_row
        for x in members
        for sweep in x.grid.sweeps
    )
    shape = SweepShape(work, 1, driver.private_bytes)
    bands = bands_of(chain)._replace(is_chain=1)
    grid = Grid(chain.images, chain.lines(chain.links[-1]), 0, (shape,), (bands,))
    return [(driver.emit(), operands)], grid


def _tile_rows(grid: Grid, typical: Typical) -> int:
    sweeps = [list(map(typical, x)) for x in grid.sweeps]
    [launch, *_] = cut((1, 1 << 20, typical(grid.tile_bytes_per_row), sweeps, ()), threads=1)
    return launch.tile_rows


class _Driver:
    def __init__(
        self, chain: Chain, members: Sequence[_Member], operands: list[Any], target: Target
    ) -> None:
        """Adds the sizes that it reads to `operands`."""
        self.chain, self.members, self.operands = chain, members, operands
        self.borrowed = len(operands)
        self.code = Code(target, SWEEP_PARAMETERS)
        self.frame, self.slots, self.private = self.code.parameters[:3]
        self.private_bytes: Size = 0
        for member in members:
            self.private_bytes = maximum(self.private_bytes, sum(member.scratch_bytes))
        self.rooms = {}
        for link in chain.links[:-1]:
            reach = link.reach._replace(first=min(link.reach.first, link.kept))
            lines = max(reach.lines(chain.step), reach.stride * chain.step)
            for x in link.kernel.stored:
                self.rooms[x] = self.private_bytes
                self.private_bytes += round_up(lines * chain.line_bytes(link, x), CACHE_LINE)

    def operand(self, number: Value | int) -> Value:
        slot = self.code.load(self.code.offset(self.slots, number, DType.INT32), INT32)
        return Words(self.frame).number(slot.to(DType.INT64))

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.code.constant(size)
        self.operands.append(size)
        return self.operand(len(self.operands) - 1)

    def emit(self) -> Function:
        code, chain, (row, row_end) = self.code, self.chain, self.code.parameters[6:8]
        # The sweeps get a frame of their own, in which their operands stand in order.
        words, order = (
            Words(code.allocate(INT64, self.borrowed)),
            code.allocate(INT32, self.borrowed),
        )
        with code.loop(0, self.borrowed) as n:
            words.set(n, self.operand(n))
            code.store(code.offset(order, n, DType.INT32), n.to(DType.INT32))
        period = self.size(chain.lines(chain.links[-1]))
        image = row // period
        first, end = row - image * period, row_end - image * period

        def line(member: _Member, of_last: Value, shift: int) -> Value:
            unclipped = of_last * member.link.reach.stride + shift
            return code.minimum(code.maximum(unclipped, 0), self.size(chain.lines(member.link)))

        starts = [line(x, first, x.link.reach.first) for x in self.members]
        progress = [(code.variable(start), code.variable(start)) for start in starts]
        with code.loop(first, end, chain.step) as top:
            bottom = code.minimum(top + chain.step, end)
            for member, (origin, done) in zip(self.members, progress, strict=True):
                above = image * self.size(chain.lines(member.link))
                if member is not self.members[-1]:
                    old, start = origin.get(), done.get()
                    origin.set(
                        code.maximum(old, code.minimum(line(member, top, member.link.kept), start))
                    )
                    self._slide(member, words, above + old, above + origin.get(), above + start)
                stop = line(member, bottom - 1, member.link.reach.last + 1)
                self._run(member, words, order, above + done.get(), above + stop)
                done.set(stop)
        return code.finish("chain", is_hot=False)

    def _slide(self, member: _Member, words: Words, old: Value, new: Value, end: Value) -> None:
        """Move the lines from `new` up to `end` to the start of the rooms, where `old` was."""
        code = self.code
        for x in member.link.kernel.stored:
            room = code.offset(self.private, self.size(self.rooms[x]))
            pitch = self.size(self.chain.line_bytes(member.link, x))
            kept = code.offset(room, (new - old) * pitch)
            code.call_for(POINTER, "memmove", room, kept, (end - new) * pitch)
            for number in (n for n, y in enumerate(self.operands[: self.borrowed]) if y is x):
                words.set(number, code.offset(room, -new * pitch))

    def _run(self, member: _Member, words: Words, order: Value, first: Value, end: Value) -> None:
        code, rows = self.code, self.size(member.line_rows)
        first, end, most = first * rows, end * rows, member.tile_rows
        private = code.offset(self.private, self.size(member.scratch_bytes[0]))
        tiles = code.maximum((end - first + most - 1) // most, 1)
        even = code.maximum((end - first + tiles - 1) // tiles, 1)
        with code.loop(first, end, even) as row:
            span, at = (row, code.minimum(row + even, end), 0, ALL_COLUMNS), member.first_operand
            for function, own in member.calls:
                code.call(
                    function, words.address(at), order, private, self.private, row, most, *span
                )
                at += len(own)
