"""The register-tiled matrix product that every contraction calls.

Each result is summed in order of depth, in blocks of a fixed length, so its bits do not depend
on how rows and columns were shared out.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.code import Code, Function
from tensorweld.backends.cpu.target import Target
from tensorweld.backends.cpu.values import INT64, POINTER, Type, Value
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size

DEPTH_BLOCK = 768
"""The rows and a panel of this depth stay in the second-level cache."""
_RUN = 384
"""Terms that are summed from zero before they join the total. Longer runs round more."""
_UNROLL = 4
_BLOCK_COLUMNS = 64
_CACHE_LINE = 64
_FEW_ROWS = 2


class Tile(NamedTuple):
    """The accumulators: `rows` by `vectors` registers."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int
    pairs: bool
    """Each element holds two int16 that are neighbours in depth."""
    halved: bool = False
    """The right side is kept as bfloat16: a word holds the same lane of two vectors."""

    @property
    def operands(self) -> DType:
        return DType.INT16 if self.pairs else self.dtype

    @property
    def group(self) -> int:
        """Terms in each element."""
        return 2 if self.pairs else 1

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


def choose_tile(target: Target, operands: DType, result: DType, columns: Size) -> Tile:
    dtype = result.widened
    lanes, vectors = target.vector_bytes // dtype.itemsize, target.vector_registers // 8
    while vectors > 1 and isinstance(columns, int) and columns <= vectors // 2 * lanes:
        vectors //= 2
    # Left over: a row of the panel, and a broadcast with temporaries. Arm multiplies by a lane
    # instead of broadcasting, which takes a register for each row.
    pairs = (operands, result) == (DType.INT16, DType.INT32)
    spare = target.vector_registers - vectors - (1 + vectors if pairs else 2)
    rows = min(spare // (vectors if target.is_x86 else vectors + 1), 8)
    return Tile(dtype, rows, vectors, lanes, pairs)


def _load_line(code: Code, tile: Tile, line: Value) -> list[Value]:
    vector = Type(DType.UINT32 if tile.halved else tile.dtype, tile.lanes)
    starts = range(0, tile.line_bytes, code.target.vector_bytes)
    loaded = [code.load(code.offset(line, start), vector) for start in starts]
    if not tile.halved:
        return loaded
    return [half.bits_as(tile.dtype) for x in loaded for half in (x << 16, x & 0xFFFF0000)]


def _multiply_add(code: Code, tile: Tile, left: Value, right: Value, total: Value) -> Value:
    if not tile.pairs:
        return code.multiply_add(left, right, total)
    a, b = left.bits_as(DType.INT16), right.bits_as(DType.INT16)
    feature, name = _PAIRWISE[code.target.vector_bytes]
    if code.target.has(feature):
        # Left alone, LLVM regroups the unrolled sums, and runs out of registers.
        return code.pinned(total + code.intrinsic(name, total.type, a, b))
    products = a.to(DType.INT32) * b.to(DType.INT32)
    even, odd = (code.shuffle(products, None, range(start, a.lanes, 2)) for start in (0, 1))
    return total + (even + odd)


# Where there is VNNI, LLVM merges these with the addition that follows.
_PAIRWISE = {
    16: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    32: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    64: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


@cache
def register_tile(target: Target, tile: Tile, panels: int = 1) -> Function:
    """Multiplies `tile.rows` rows by some panels, and adds what the result held if `resume`.

    On the way it prefetches from `ahead`, `ahead_step` bytes for each unrolled pass.
    """
    code = Code(target, [*[POINTER, INT64] * 4, INT64, INT64])
    left, left_pitch, panel, panel_bytes, result, result_pitch = code.parameters[:6]
    ahead, ahead_step, depth, resume = code.parameters[6:]
    starts = [panel_bytes * n for n in range(panels)]
    dtype, vector = tile.dtype, Type(tile.dtype, tile.lanes)
    rows = [code.offset(left, left_pitch * row, dtype) for row in range(tile.rows)]
    sums = [[code.variable(0, vector) for _ in range(tile.vectors * panels)] for _ in rows]

    def step(k: Value, extra: int) -> None:
        line = code.offset(code.offset(panel, k * tile.line_bytes), extra * tile.line_bytes)
        weights = [x for start in starts for x in _load_line(code, tile, code.offset(line, start))]
        for row, totals in zip(rows, sums, strict=True):
            element = code.load(code.offset(code.offset(row, k, dtype), extra, dtype), Type(dtype))
            for weight, total in zip(weights, totals, strict=True):
                total.set(
                    _multiply_add(code, tile, code.splat(element, tile.lanes), weight, total.get())
                )

    cells = [
        (code.offset(result, result_pitch * row + n * tile.lanes, dtype), total)
        for row, totals in enumerate(sums)
        for n, total in enumerate(totals)
    ]
    coming = code.variable(ahead)
    with code.loop(0, code.maximum(depth, 1), _RUN) as start:
        end = code.minimum(start + _RUN, depth)
        whole = end & -_UNROLL
        for _, total in cells:
            total.set(0)
        with code.loop(start, whole, _UNROLL) as k:
            for extra in range(_UNROLL):
                if extra % 2 == 0:
                    for offset in starts:
                        code.prefetch(code.offset(coming.get(), offset), nearness=2)
                    coming.set(code.offset(coming.get(), ahead_step))
                step(k, extra)
        with code.loop(whole, end) as k:
            step(k, 0)
        with code.when((resume | start).differs(0)):
            for address, total in cells:
                total.set(code.load(address, vector) + total.get())
        for address, total in cells:
            code.store(address, total.get())
    return code.finish(f"tile{tile.rows}x{tile.columns * panels}")


class Block(NamedTuple):
    """Memory in the shape of a block of results."""

    start: Value
    pitch: Value


def listed(code: Code, blocks: Collection[Block]) -> tuple[Value, int]:
    """The blocks as `block_product` takes them: a table, and its length."""
    words = list(itertools.chain(*blocks))
    table = code.allocate(INT64, len(words))
    for n, word in enumerate(words):
        code.store(code.offset(table, n, DType.INT64), word)
    return table, len(words)


def _prefetch_tile(tile: Tile, table: Value, words: Value, row: Value, column: Value) -> None:
    """The part of each listed block that one register tile covers."""
    code, dtype = table.code, tile.dtype
    with code.loop(0, words, len(Block._fields)) as entry:
        start = code.load(code.offset(table, entry, DType.INT64), POINTER)
        pitch = code.load(code.offset(table, entry + 1, DType.INT64), INT64)
        corner = code.offset(start, row * pitch + column, dtype)
        for line in range(tile.rows):
            for step in range(0, tile.columns, _CACHE_LINE // dtype.itemsize):
                code.prefetch(code.offset(corner, pitch * line + step, dtype), nearness=2)


@cache
def block_product(target: Target, tile: Tile) -> Function:
    """`(left, left_pitch, rows, panels, panel_count, depth, result, result_pitch, upcoming, ...)`.

    Pitches are in elements. Whole panels are written, so the result needs room for them. As many
    bytes as the panels hold are prefetched: from `upcoming`, or if it is null, the next panel's.
    So are the `listed` blocks that come last, which would otherwise be waited for afterwards.
    """
    sides = [POINTER, INT64, INT64, POINTER, INT64, INT64]
    code = Code(target, [*sides, POINTER, INT64, POINTER, POINTER, INT64])
    left, left_pitch, rows, panels, panel_count, depth = code.parameters[:6]
    result, result_pitch, upcoming, table, words = code.parameters[6:]
    dtype, line_bytes = tile.dtype, tile.line_bytes
    # Rows are shared evenly, since a tile of one or two cannot hide the multiplier's latency.
    tiles = code.maximum((rows + tile.rows - 1) // tile.rows, 1)
    short, taller = rows // tiles, rows % tiles
    # If there are no more rows than that, two panels at once make up for it.
    together = code.select((rows <= _FEW_ROWS) & (panel_count & 1).equals(0), 2, 1)
    ahead_step = code.minimum((2 * line_bytes + tiles - 1) // tiles, _CACHE_LINE)

    with code.loop(0, code.maximum(depth, 1), DEPTH_BLOCK) as k:
        length = code.minimum(depth - k, DEPTH_BLOCK)
        is_last = k + length >= depth
        with code.loop(0, panel_count, together) as number:
            start = number * depth + k
            after_last = code.select(is_last, panel_count * depth, k + length)
            following = code.select(
                number + together < panel_count, start + together * depth, after_last
            )
            ahead = code.select(
                upcoming.equals(0),
                code.offset(panels, following * line_bytes),
                code.offset(upcoming, (k * panel_count + number * length) * line_bytes),
            )
            with code.loop(0, tiles) as position:
                row = position * short + code.minimum(position, taller)
                height = short + (position < taller).to(DType.INT64)
                arguments = (
                    code.offset(left, row * left_pitch + k, dtype),
                    left_pitch,
                    code.offset(panels, start * line_bytes),
                    depth * line_bytes,
                    code.offset(result, row * result_pitch + number * tile.columns, dtype),
                    result_pitch,
                    code.offset(ahead, position * (length >> 1) * ahead_step),
                    ahead_step,
                    length,
                    k,
                )
                due = code.select(is_last, words, 0)
                _prefetch_tile(tile, table, due, row, number * tile.columns)
                for count, width in itertools.product(range(tile.rows, 0, -1), (1, 2)):
                    if width == 1 or count <= _FEW_ROWS:
                        function = register_tile(target, tile._replace(rows=count), width)
                        with code.when(height.equals(count) & together.equals(width)):
                            code.call(function, *arguments)
    return code.finish("block_product")
