"""The register-tiled matrix product that every contraction calls.

Each result is summed in order of depth, in blocks of a fixed length, so its bits do not depend
on how rows and columns were shared out.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import POINTER, Type, Value
from tensorweld.backends.cpu.products.blocks import Block, Left, Pointer, Wanted, receive
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size

DEPTH_BLOCK = 768
"""The rows and a panel of this depth stay in the second-level cache."""
RUN = 384
"""Terms that are summed from zero before they join the total. Longer runs round more."""
_UNROLL = 4
_BLOCK_COLUMNS = 64
_FEW_ROWS = 2


class Tile(NamedTuple):
    """The accumulators: `rows` by `vectors` registers."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int
    group: int
    """Terms in each element, neighbours in depth: two of int16, or four of uint8 by int8."""
    halved: bool = False
    """The right side is kept as bfloat16: a word holds the same lane of two vectors."""

    @property
    def operands(self) -> DType:
        return {1: self.dtype, 2: DType.INT16, 4: DType.UINT8}[self.group]

    @property
    def columns(self) -> int:
        """The width of a panel: the right side is packed as [panel, depth, column]."""
        return self.vectors * self.lanes

    @property
    def line_bytes(self) -> int:
        return self.columns * self.dtype.itemsize // (2 if self.halved else 1)

    @property
    def block_columns(self) -> int:
        return max(_BLOCK_COLUMNS // self.columns, 1) * self.columns

    def widths(self, columns: Size) -> frozenset[int]:
        """How many of its vectors a panel may fill, when there are so many columns in all."""
        if not isinstance(columns, int):
            return frozenset(range(1, self.vectors + 1))
        vectors = -(-columns // self.lanes)
        return frozenset({min(vectors, self.vectors), vectors % self.vectors} - {0})


def choose_tile(target: Target, operands: DType, result: DType, columns: Size) -> Tile:
    dtype = result.widened
    lanes, vectors = target.vector_bytes // dtype.itemsize, target.vector_registers // 8
    while vectors > 1 and isinstance(columns, int) and columns <= vectors // 2 * lanes:
        vectors //= 2
    # Left over: a row of the panel, and a broadcast with temporaries. Arm multiplies by a lane
    # instead of broadcasting, which takes a register for each row.
    group = result.itemsize // operands.itemsize if result is DType.INT32 else 1
    adds_apart = group > 1 and not target.has_byte_products
    spare = target.vector_registers - vectors - (1 + vectors if adds_apart else 2)
    rows = min(spare // (vectors if target.is_x86 else vectors + 1), 8)
    return Tile(dtype, rows, vectors, lanes, group)


def load_line(code: Code, tile: Tile, line: Value) -> list[Value]:
    vector = Type(DType.UINT32 if tile.halved else tile.dtype, tile.lanes)
    starts = range(0, tile.line_bytes, code.target.vector_bytes)
    loaded = [code.load(code.offset(line, start), vector) for start in starts]
    if not tile.halved:
        return loaded
    return [half.bits_as(tile.dtype) for x in loaded for half in (x << 16, x & 0xFFFF0000)]


def _multiply_add(code: Code, tile: Tile, left: Value, right: Value, total: Value) -> Value:
    if tile.group == 1:
        return code.multiply_add(left, right, total)
    if code.target.has_byte_products:
        name = f"llvm.x86.avx512.vpdp{'wssd' if tile.group == 2 else 'busd'}.{32 * tile.lanes}"
        return code.intrinsic(name, total.type, total, left, right)
    a, b = (
        left.bits_as(tile.operands),
        right.bits_as(DType.INT16 if tile.group == 2 else DType.INT8),
    )
    feature, name = _PAIRWISE[code.target.vector_bytes]
    if tile.group == 2 and code.target.has(feature):
        # Left alone, LLVM regroups the unrolled sums, and runs out of registers.
        return code.pinned(total + code.intrinsic(name, total.type, a, b))
    products = a.to(DType.INT32) * b.to(DType.INT32)
    members = (range(start, a.lanes, tile.group) for start in range(tile.group))
    return sum((code.shuffle(products, None, lanes) for lanes in members), total)


_PAIRWISE = {
    16: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    32: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    64: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


class _Strip(NamedTuple):
    """Tiles of rows, one below another, to multiply by a panel."""

    left: Left
    result: Block
    wanted: Wanted
    panel: Pointer
    panel_bytes: Value
    ahead: Pointer
    """Prefetched from here on, `ahead_step` bytes for every two terms."""
    ahead_step: Value
    tiles: Value
    depth: Value
    resume: Value
    """Whether to add what the result held."""


@cache
def register_tiles(target: Target, tile: Tile, windows: bool, vectors: int) -> Function:
    """Multiplies a `_Strip`, by the first `vectors` of its panels' columns."""
    code, strip = receive(target, _Strip, windows)
    left, result, depth = strip.left, strip.result, strip.depth
    dtype, vector = tile.dtype, Type(tile.dtype, tile.lanes)
    starts = [strip.panel_bytes * n for n in range(-(-vectors // tile.vectors))]
    coming = code.variable(strip.ahead)
    sums = [[code.variable(0, vector) for _ in range(vectors)] for _ in range(tile.rows)]

    def step(rows: Sequence[Value], k: Value, extra: int) -> None:
        line = code.offset(code.offset(strip.panel, k * tile.line_bytes), extra * tile.line_bytes)
        weights = [x for start in starts for x in load_line(code, tile, code.offset(line, start))]
        offset = left.term_offset(k, extra, dtype)
        for row, totals in zip(rows, sums, strict=True):
            factor = code.splat(code.load(code.offset(row, offset), Type(dtype)), tile.lanes)
            for weight, total in zip(weights[:vectors], totals, strict=True):
                total.set(_multiply_add(code, tile, factor, weight, total.get()))

    def run(top: Value, first: Value, end: Value) -> None:
        # Left alone, LLVM works out each row's address from its neighbour's, inside the loop.
        rows = [code.pinned(left.at(top, 0, dtype).row_start(n, dtype)) for n in range(tile.rows)]
        whole = end & -_UNROLL
        for total in itertools.chain(*sums):
            total.set(0)
        with code.loop(first, whole, _UNROLL) as k:
            for extra in range(_UNROLL):
                if extra % 2 == 0:
                    for start in starts:
                        code.prefetch(code.offset(coming.get(), start), nearness=2)
                    coming.set(code.offset(coming.get(), strip.ahead_step))
                step(rows, k, extra)
        with code.loop(whole, end) as k:
            step(rows, k, 0)

    with code.loop(0, strip.tiles * tile.rows, tile.rows) as top:
        strip.wanted.prefetch(top, tile.rows, vectors * tile.lanes, dtype)
        with code.loop(0, code.maximum(depth, 1), RUN) as first:
            run(top, first, code.minimum(first + RUN, depth))
            corner = Block(code.pinned(left.results(result, top, dtype).start), result.pitch)
            rows = map(left.at(top, 0, dtype).result_row, range(tile.rows))
            cells = [
                (corner.at(row, n * tile.lanes, dtype).start, total)
                for row, totals in zip(rows, sums, strict=True)
                for n, total in enumerate(totals)
            ]
            with code.when((strip.resume | first).differs(0)):
                for address, total in cells:
                    total.set(code.load(address, vector) + total.get())
            for address, total in cells:
                code.store(address, total.get())
    return code.finish(f"tile{tile.rows}x{vectors * tile.lanes}")


class BlockProduct(NamedTuple):
    """Rows to multiply by a block of columns."""

    left: Left
    result: Block
    """Whole vectors are written, so it needs room for them."""
    wanted: Wanted
    rows: Value
    panels: Pointer
    columns: Value
    depth: Value
    upcoming: Pointer
    """As many bytes as the panels hold are prefetched from here, or if null, the next panel."""


@cache
def block_product(target: Target, tile: Tile, windows: bool, widths: frozenset[int]) -> Function:
    """Multiplies a `BlockProduct` whose columns fill one of `widths` vectors of each panel."""
    code, job = receive(target, BlockProduct, windows)
    rows, depth = job.rows, job.depth
    vectors = (job.columns + tile.lanes - 1) // tile.lanes
    panel_count = (vectors + tile.vectors - 1) // tile.vectors
    dtype, line_bytes = tile.dtype, tile.line_bytes
    # A tile of one or two rows cannot hide the multiplier's latency. So rows are shared evenly,
    # and if there are no more than that, two panels are taken together.
    tiles = code.maximum((rows + tile.rows - 1) // tile.rows, 1)
    short, taller = rows // tiles, rows % tiles
    pair = 2 * tile.vectors
    together = code.select((rows <= _FEW_ROWS) & (vectors % pair).equals(0), 2, 1)
    ahead_step = code.minimum((2 * line_bytes + tiles - 1) // tiles, CACHE_LINE)
    forms = [(n + 1, width) for n in range(tile.rows) for width in sorted(widths)]
    forms += [(n + 1, pair) for n in range(_FEW_ROWS) if tile.vectors in widths]

    with code.loop(0, code.maximum(depth, 1), DEPTH_BLOCK) as k:
        length = code.minimum(depth - k, DEPTH_BLOCK)
        is_last = k + length >= depth
        with code.loop(0, panel_count, together) as number:
            start, column = number * depth + k, number * tile.columns
            filled = code.minimum(vectors - number * tile.vectors, together * tile.vectors)
            following = code.select(
                number + together < panel_count,
                start + together * depth,
                code.select(is_last, panel_count * depth, k + length),
            )
            ahead = code.select(
                job.upcoming.equals(0),
                code.offset(job.panels, following * line_bytes),
                code.offset(job.upcoming, (k * panel_count + number * length) * line_bytes),
            )
            # First the taller tiles, if there are any, and then the rest.
            with code.loop(taller.equals(0).to(DType.INT64), 2) as part:
                is_taller = part.equals(0)
                done, height = code.select(is_taller, 0, taller), short + is_taller.to(DType.INT64)
                row, resume = done * (short + 1), k.differs(0).to(DType.INT64)
                strip = _Strip(
                    left=job.left.at(row, k, dtype),
                    result=job.left.results(job.result, row, dtype).at(0, column, dtype),
                    wanted=job.wanted.only_if(is_last)._replace(row=row, column=column),
                    panel=code.offset(job.panels, start * line_bytes),
                    panel_bytes=depth * line_bytes,
                    ahead=code.offset(ahead, done * (length >> 1) * ahead_step),
                    ahead_step=ahead_step,
                    tiles=code.select(is_taller, taller, tiles - taller),
                    depth=length,
                    resume=resume,
                )
                chosen = code.constant(0, POINTER)
                for count, width in forms:
                    function = register_tiles(target, tile._replace(rows=count), windows, width)
                    fits = height.equals(count) & filled.equals(width)
                    chosen = code.select(fits, code.address_of(function), chosen)
                with code.when(rows > 0):
                    code.call(chosen, strip)
    return code.finish("block_product")
