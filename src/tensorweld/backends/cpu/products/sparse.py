"""The product for a left side that is mostly zeros, as one is after a ReLU.

It takes a row at a time, and multiplies only that row's other terms. The sums are the dense
microkernel's, in the same order, less terms that are zero. So while the right side is finite, a
task may choose either, and only the sign of a zero result could tell.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import BOOL, INT64, POINTER, Type, Value
from tensorweld.backends.cpu.products.blocks import Block, Pointer, Wanted, receive
from tensorweld.backends.cpu.products.instructions import multiply_add
from tensorweld.backends.cpu.products.panels import load_line
from tensorweld.backends.cpu.products.product import Product
from tensorweld.backends.cpu.products.tiles import RUN, Tile
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size, ceil_div

_SPAN = 64
"""Terms to a word of marks. So many lines of the right side stay in the first-level cache."""
_BREAK_EVEN = 0.6
"""The share of nonzero terms at which both products took as long, with eight accumulators."""
_ROWS_TO_CHECK = 24
"""The fewest that repay looking for infinities in a variable right side."""
_MOST_LINES_AHEAD = 4
_F32 = DType.FLOAT32


def mark_bytes(depth: Size) -> Size:
    """For each row."""
    return 8 * ceil_div(depth, _SPAN)


class Terms(NamedTuple):
    """A left side, with room for a bit for each term, as [span, row]."""

    left: Block
    rows: Value
    depth: Value
    marks: Pointer


class _SparseProduct(NamedTuple):
    """Marked terms to multiply by a whole block of columns."""

    terms: Terms
    wanted: Wanted
    panels: Pointer
    result: Pointer
    spare: Pointer
    """As large as the result, for the sums of each run after the first."""


class Marks(NamedTuple):
    """A left side whose nonzero terms have been found."""

    terms: Terms
    nonzeros: Value
    spare: Value

    def try_product(
        self, x: Product, panels: Value, width: Value, result: Value, wanted: Wanted
    ) -> Value:
        """Multiply by a block of columns if that pays and is safe, and tell whether it did."""
        code, tile, rows, depth = panels.code, x.tile, self.terms.rows, self.terms.depth
        # Fewer than eight accumulators cannot hide the multiplier's latency.
        share = _BREAK_EVEN * min(tile.block_columns // tile.lanes, 8) / 8
        are_few = self.nonzeros * 100 < rows * depth * round(100 * share)
        goes = code.variable(are_few & width.equals(tile.block_columns))
        if not x.packed_constant:  # Zero times infinity is not zero.
            goes.set(goes.get() & (rows >= _ROWS_TO_CHECK))
            with code.when(goes.get()):
                goes.set(code.call_for(BOOL, _all_finite(code.target, tile), panels, depth))
        with code.when(goes.get()):
            job = _SparseProduct(self.terms, wanted, panels, result, self.spare)
            code.call(_sparse_product(code.target, tile), job)
        return goes.get()


def mark(terms: Terms, tile: Tile, spare: Value) -> Marks:
    function = _mark_nonzeros(spare.code.target, _F32 if tile.group == 1 else DType.INT32)
    return Marks(terms, spare.code.call_for(INT64, function, terms), spare)


@cache
def _mark_nonzeros(target: Target, words: DType) -> Function:
    """Marks the nonzero `Terms`, and counts them."""
    code, (left, rows, depth, marks) = receive(target, Terms, returns=INT64)
    count, whole = code.variable(0), depth & -_SPAN

    def mark_span(row: Value, k: Value, mask: Value | None) -> None:
        terms = code.load(left.at(row, k, _F32).start, Type(words, _SPAN), mask)
        word = terms.differs(0).bits_as(DType.INT64)
        code.store(code.offset(marks, k // _SPAN * rows + row, DType.INT64), word)
        count.set(count.get() + code.math("ctpop", word))

    with code.loop(0, rows) as row:
        with code.loop(0, whole, _SPAN) as k:
            mark_span(row, k, None)
        with code.when(whole < depth):
            mark_span(
                row, whole, code.vector(range(_SPAN), DType.INT32) < (depth - whole).to(DType.INT32)
            )
    return code.finish("mark_nonzeros", count.get())


@cache
def _all_finite(target: Target, tile: Tile) -> Function:
    """`(panels, depth)` looks at a whole block of columns."""
    code = Code(target, [POINTER, INT64], BOOL)
    (panels, depth), lanes = code.parameters, tile.block_columns
    zeros = code.variable(0, Type(_F32, lanes))
    with code.loop(0, depth * lanes, lanes) as position:
        weights = code.load(code.offset(panels, position, _F32), zeros.type)
        zeros.set(code.multiply_add(weights, 0, zeros.get()))
    return code.finish("all_finite", ~code.any(zeros.get().differs(0)))


@cache
def _sparse_product(target: Target, tile: Tile) -> Function:
    code, job = receive(target, _SparseProduct)
    (left, rows, depth, marks), panels, result = job.terms, job.panels, job.result
    vector, width = Type(_F32, tile.lanes), tile.block_columns
    starts = [depth * (n * tile.line_bytes) for n in range(width // tile.columns)]
    sums = {column: code.variable(0, vector) for column in range(0, width, tile.lanes)}
    share = code.minimum((rows + (_SPAN - 1)) // code.maximum(rows, 1), _MOST_LINES_AHEAD)

    def cell(block: Value, row: Value, column: int) -> Value:
        return code.offset(code.offset(block, row * width, _F32), column, _F32)

    def multiply(terms: Value, lines: list[Value], word: Value) -> None:
        unvisited = code.variable(word)
        with code.when(word.differs(0)), code.forever() as leave_if:
            bits = unvisited.get()
            k = code.intrinsic("llvm.cttz.i64", INT64, bits, code.constant(1, BOOL))
            factor = code.splat(code.load(code.offset(terms, k, _F32), Type(_F32)), tile.lanes)
            here = (code.offset(line, k * tile.line_bytes) for line in lines)
            weights = (weight for line in here for weight in load_line(tile, line))
            for weight, total in zip(weights, sums.values(), strict=True):
                total.set(multiply_add(tile.instruction, factor, weight, total.get()))
            unvisited.set(bits := bits & bits - 1)
            leave_if(bits.equals(0))

    with code.loop(0, depth, _SPAN) as k:
        is_last, end = k + _SPAN >= depth, k + _SPAN
        totals = code.select(k < RUN, result, job.spare)
        joins = (k >= RUN) & (is_last | (end % RUN).equals(0))
        lines = [code.pinned(code.offset(panels, x + k * tile.line_bytes)) for x in starts]
        ahead = code.offset(
            panels, code.select(is_last, depth * len(starts), end) * tile.line_bytes
        )
        with code.loop(0, rows) as row:
            job.wanted.only_if(is_last).prefetch(row, 1, width, _F32)
            with code.loop(row * share, code.minimum((row + 1) * share, _SPAN)) as line:
                for start in starts:
                    for part in range(0, tile.line_bytes, CACHE_LINE):
                        code.prefetch(code.offset(ahead, start + part + line * tile.line_bytes), 2)
            for total in sums.values():
                total.set(0)
            with code.when((k % RUN).differs(0)):
                for column, total in sums.items():
                    total.set(code.load(cell(totals, row, column), vector))
            word = code.load(code.offset(marks, k // _SPAN * rows + row, DType.INT64), INT64)
            multiply(left.at(row, k, _F32).start, lines, word)
            with code.when(joins):
                for column, total in sums.items():
                    total.set(code.load(cell(result, row, column), vector) + total.get())
            for column, total in sums.items():
                code.store(cell(code.select(joins, result, totals), row, column), total.get())
    return code.finish("sparse_product")
