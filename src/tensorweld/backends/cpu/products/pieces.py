"""float32 products on AMX. A float32 is exactly three bfloat16 pieces, each 2^8 times the next.

Of the nine products of pieces, the three smallest are left out: together they are under a float32's
own rounding. The unit flushes denormals, and an infinity's pieces are NaN. So a row or a panel
that holds a very small or very large number is multiplied by FMA, whatever lies beside it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.code import Code, Function, Variable
from tensorweld.backends.cpu.loop_ir.values import BOOL, INT64, Type, Value
from tensorweld.backends.cpu.products.amx import SIDE, MatrixProduct, matrix_product
from tensorweld.backends.cpu.products.blocks import Block, Pointer, receive
from tensorweld.backends.cpu.products.instructions import TDPBF16PS
from tensorweld.backends.cpu.products.panels import load_line
from tensorweld.backends.cpu.products.tiles import RUN, Tile
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size, ceil_div

FEWEST_ROWS, FEWEST_TERMS, FEWEST_COLUMNS = 48, 64, 64
"""That repay splitting the other side, by a count of instructions."""
_F32, _BITS, _STEP = DType.FLOAT32, DType.UINT32, 2 * SIDE
_LEFT_RANGE, _RIGHT_RANGE = (-60, 50), (-40, 50)
"""Powers of two. What is then flushed is under 2^-26 of any term, and no sum overflows."""


def row_words(depth: Size) -> Size:
    """Of a split row. After its pieces, a word says whether it is out of range."""
    return ceil_div(depth, _STEP) * 3 * SIDE + SIDE


def panel_bytes(tile: Tile) -> int:
    """Of one run."""
    return 3 * RUN * tile.columns * 2


class _Splitter:
    """Splits vectors, and keeps the least and the largest magnitude that it has met."""

    def __init__(self, code: Code, lanes: int) -> None:
        self._least: Variable = code.variable(-1, Type(_BITS, lanes))
        self._most: Variable = code.variable(0, Type(_BITS, lanes))

    def __call__(self, x: Value, count: int) -> list[Value]:
        """Each piece is in the upper half of its word."""
        code, magnitude = x.code, x.bits_as(_BITS) & 0x7FFFFFFF
        self._least.set(code.minimum(magnitude - 1, self._least.get()))  # Zero wraps round.
        self._most.set(code.maximum(magnitude, self._most.get()))
        pieces = []
        for _ in range(count - 1):
            pieces.append(x.bits_as(_BITS) + 0x8000 & 0xFFFF0000)
            x -= pieces[-1].bits_as(_F32)
        return [*pieces, x.bits_as(_BITS)]

    def has_left(self, powers: tuple[int, int]) -> Value:
        low, high = (127 + power << 23 for power in powers)
        outside = (self._least.get() < low - 1) | (self._most.get() > high)
        return outside.code.any(outside)


class SplitRows(NamedTuple):
    source: Block
    pieces: Block
    rows: Value
    depth: Value

    def is_out_of_range(self, row: Value) -> Value:
        return row.code.load(self._flag(row), Type(_BITS)).differs(0)

    def _flag(self, row: Value) -> Value:
        return self.pieces.at(row + 1, -1, _BITS).start

    @contextmanager
    def left_over(self, done: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over the runs of rows that FMA must take, which unless `done` are all."""
        code = done.code
        row = code.variable(0, INT64)

        def pass_while(state: bool) -> Value:
            with code.forever() as leave_if:
                leave_if((here := row.get()) >= self.rows)
                leave_if((~done | self.is_out_of_range(here)).differs(state))
                row.set(here + 1)
            return row.get()

        with code.forever() as leave_if:
            start, stop = pass_while(False), pass_while(True)
            leave_if(start >= self.rows)
            yield start, stop - start


@cache
def split_rows(target: Target) -> Function:
    code, job = receive(target, SplitRows)
    with code.loop(0, job.rows) as row:
        split = _Splitter(code, _STEP)
        with code.loop(0, job.depth, _STEP) as k:
            count = code.minimum(job.depth - k, _STEP).to(DType.INT32)
            mask = code.vector(range(_STEP), DType.INT32) < count
            terms = code.load(job.source.at(row, k, _F32).start, Type(_F32, _STEP), mask)
            for n, piece in enumerate(split(terms, 3)):
                upper = code.shuffle(piece.bits_as(DType.UINT16), None, range(1, 2 * _STEP, 2))
                code.store(job.pieces.at(row, (k >> 1) * 3 + n * SIDE, _BITS).start, upper)
        code.store(job._flag(row), split.has_left(_LEFT_RANGE).to(_BITS))
    return code.finish("split_rows")


class PiecesProduct(NamedTuple):
    """Split rows by a panel of floats, which is split a run at a time into `scratch`."""

    left: Block
    panel: Pointer
    result: Block
    rows: Value
    columns: Value
    depth: Value
    scratch: Pointer


@cache
def pieces_product(target: Target, tile: Tile) -> Function:
    """Multiplies a `PiecesProduct`, and tells whether the panel was in range."""
    code, job = receive(target, PiecesProduct, returns=BOOL)
    count = 1 if tile.format.element is DType.BFLOAT16 else 3
    right, split = Block(job.scratch, code.constant(tile.columns)), _Splitter(code, SIDE)

    def line(k: Value) -> list[list[Value]]:
        start = code.offset(job.panel, code.minimum(k, job.depth - 1) * tile.line_bytes)
        return [split(code.select(k < job.depth, x, 0), count) for x in load_line(tile, start)]

    with code.loop(0, job.depth, RUN) as first:
        words = (code.minimum(job.depth - first, RUN) + (_STEP - 1) & -_STEP) >> 1
        with code.loop(0, words) as k:
            place = (k & -SIDE) * count + (k & SIDE - 1)
            vectors = zip(line(first + 2 * k), line(first + 2 * k + 1), strict=True)
            for column, terms in enumerate(vectors):
                for n, (low, high) in enumerate(zip(*terms, strict=True)):
                    cell = right.at(place + n * SIDE, column * SIDE, _BITS)
                    code.store(cell.start, low >> 16 | high)
        with code.when(split.has_left(_RIGHT_RANGE)):
            code.leave(0)
        left = job.left.at(0, (first >> 1) * 3, _BITS)
        run = MatrixProduct(left, right, job.result, job.rows, job.columns, words, first)
        code.call(matrix_product(target, TDPBF16PS, tile.vectors, (3, count)), run)
    return code.finish("pieces_product", job.depth > 0)
