"""The register-tiled matrix product that every contraction calls.

Each result is summed in order of depth, in runs of a fixed length, so its bits do not depend on
how rows and columns were shared out.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.code import Function, Variable
from tensorweld.backends.cpu.loop_ir.shuffles import woven
from tensorweld.backends.cpu.loop_ir.values import POINTER, Type, Value
from tensorweld.backends.cpu.products.blocks import Block, Left, Pointer, Wanted, receive
from tensorweld.backends.cpu.products.instructions import FMA, as_floats, multiply_add
from tensorweld.backends.cpu.products.panels import Right, Unpacking, unpack_lines, unpacked
from tensorweld.backends.cpu.products.tiles import RUN, Tile
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.dtype import DType

DEPTH_BLOCK = 768
"""The rows and a panel of this depth stay in the second-level cache."""
_UNROLL, _SCALED_UNROLL = 4, 8
_FEW_ROWS = 2
_SHALLOW = 64
"""Deeper panels come from the second-level cache, and four at once were measured to be slower."""
RUN_FACTORS = 2
"""The floats that follow each run of a scaled left side: its scale, and what zero points add."""


def unpacked_depth(tile: Tile) -> int:
    """The steps of a panel that are unpacked at a time, or 0 if it is always read as it lies."""
    if not tile.format.bits and tile.format.element is not DType.FLOAT16:
        return 0
    return RUN


def _most_unpacking_rows(tile: Tile) -> int:
    """So many rows unpack in registers, each tile of them for itself.

    Writing a panel out for all to read was measured to pay from about 32, but codes take more
    instructions and registers to become floats.
    """
    return 4 if tile.format.bits and not tile.is_scaled else 32


class _Strip(NamedTuple):
    """Tiles of rows, one below another, to multiply by a panel."""

    left: Left
    result: Block
    wanted: Wanted
    right: Right
    ahead: Pointer
    """Prefetched from here on, `ahead_step` bytes for every two steps."""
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
    dtype, vector, length = tile.dtype, Type(tile.dtype, tile.lanes), tile.run
    word = Type(DType.INT32 if tile.is_scaled else dtype)
    summed = Type(tile.sums, tile.lanes * dtype.itemsize // tile.sums.itemsize)
    unroll = max(min(length, _SCALED_UNROLL) if tile.is_scaled else _UNROLL, tile.line_steps)
    panels = [strip.right.at(tile, n) for n in range(-(-vectors // tile.vectors))]
    starts = [strip.right.depth * (n * tile.line_bytes) for n in range(len(panels))]
    coming = code.variable(strip.ahead)
    sums = [[code.variable(0, summed) for _ in range(vectors)] for _ in range(tile.rows)]
    by_lanes = tile.instruction.by_lanes or tile.instruction
    squared = tile.rows & -2 if tile.instruction.side == 2 else 0
    """So many rows go in pairs, and each of their registers holds a square of 2x2 sums."""

    shares_loads = target.multiplies_by_lane and not windows and unroll % tile.lanes == 0
    # To save a register, LLVM would put two steps of one sum side by side, and the second waits.
    is_tight = target.vector_registers <= 16 and tile.instruction is FMA and dtype.is_float
    keeps_order = is_tight and not windows

    def factor_of(row: Value, term: Value, extra: int | None) -> Value:
        if extra is None or not shares_loads:
            place = code.offset(row, left.term_offset(term, extra or 0, dtype))
            return code.splat(code.load(place, word), tile.lanes)
        lane = extra % tile.lanes
        place = code.offset(row, left.term_offset(term, extra - lane, dtype))
        words = code.load(place, word._replace(lanes=tile.lanes), frozen=True)
        return code.shuffle(words, None, [lane] * tile.lanes)

    def step(rows: Sequence[Value], term: Value, k: Value, extra: int | None) -> None:
        weights = [x for panel in panels for x in panel.weights(tile, k, extra)]
        for row, totals in list(zip(rows, sums, strict=True))[0 if extra is None else squared :]:
            factor = factor_of(row, term, extra)
            for weight, total in zip(weights[:vectors], totals, strict=True):
                sides = (weight, factor) if tile.is_scaled else (factor, weight)
                before = code.pinned(total.get()) if keeps_order else total.get()
                total.set(multiply_add(by_lanes, *sides, before))

    def square_steps(rows: Sequence[Value], term: Value, k: Value, extra: int) -> None:
        words = [left.two_words(row, term, extra, dtype) for row in rows[:squared]]
        factors = [code.shuffle(words[n], words[n + 1], range(4)) for n in range(0, squared, 2)]
        lines = [[x for y in panels for x in y.weights(tile, k, extra + n)] for n in (0, 1)]
        for column, half in itertools.product(range(vectors), (0, 1)):
            both = woven([line[column] for line in lines])
            weight = code.shuffle(both, None, range(4 * half, 4 * half + 4))
            for factor, totals in zip(factors, sums[half::2], strict=False):
                total = totals[column]
                total.set(multiply_add(tile.instruction, factor, weight, total.get()))

    def steps(rows: Sequence[Value], term: Value, k: Value) -> None:
        """From word `term` of the rows, and step `k` of the panels."""
        for extra in range(unroll):
            if extra % 2 == 0 and not tile.format.bits:  # Codes are prefetched as they are read.
                for start in starts:
                    code.prefetch(code.offset(coming.get(), start), nearness=2)
                coming.set(code.offset(coming.get(), strip.ahead_step))
            if squared and extra % 2 == 0:
                square_steps(rows, term, k, extra)
            step(rows, term, k, extra)

    def begin_run(top: Value, start: Value | int) -> list[Value]:
        for total in itertools.chain(*sums):
            total.set(0)
        # Left alone, LLVM works out each row's address from its neighbour's, inside the loop.
        corner = left.at(top, start, dtype)
        return [code.pinned(corner.row_start(n, dtype)) for n in range(tile.rows)]

    def cells(top: Value) -> list[list[Value]]:
        corner = Block(code.pinned(left.results(result, top, dtype).start), result.pitch)
        rows = map(left.at(top, 0, dtype).result_row, range(tile.rows))
        return [[corner.at(x, n * tile.lanes, dtype).start for n in range(vectors)] for x in rows]

    def run(top: Value, first: Value) -> None:
        rows, end = begin_run(top, 0), code.minimum(first + length, depth)
        with code.loop(first, end & -unroll, unroll) as k:
            steps(rows, k, k)
        _squares_to_rows(sums[:squared])
        with code.loop(end & -unroll, end) as k:
            step(rows, k, k, None)
        pairs = list(zip(itertools.chain(*cells(top)), itertools.chain(*sums), strict=True))
        with code.when((strip.resume | first).differs(0)):
            for address, total in pairs:
                total.set(code.load(address, vector) + total.get())
        for address, total in pairs:
            code.store(address, total.get())

    def scaled_run(top: Value, first: Value) -> None:
        rows = begin_run(top, _left_position(first, tile))
        with code.loop(0, length, unroll) as k:
            steps(rows, k, first + k)
        _squares_to_rows(sums[:squared])
        parameters = [panel.parameters(tile, first, prefetches=True) for panel in panels]
        scales = [x for part, _ in parameters for x in part]
        zeros = [x for _, part in parameters for x in part or ()]
        for row, addresses, totals in zip(rows, cells(top), sums, strict=True):
            places = (code.offset(row, length + n, dtype) for n in range(RUN_FACTORS))
            scale, offset = (code.load(place, Type(dtype)) for place in places)
            for n, (address, total) in enumerate(zip(addresses, totals, strict=True)):
                shift = zeros[n] * offset if zeros else offset
                part = code.multiply_add(as_floats(total.get()), scale, shift)
                code.store(address, code.multiply_add(part, scales[n], code.load(address, vector)))

    with code.loop(0, strip.tiles * tile.rows, tile.rows) as top:
        strip.wanted.prefetch(top, tile.rows, vectors * tile.lanes, dtype)
        if tile.is_scaled:
            with code.when(strip.resume.equals(0)):
                for address in itertools.chain(*cells(top)):
                    code.store(address, code.constant(0, vector))
        with code.loop(0, code.maximum(depth, 1), length) as first:
            (scaled_run if tile.is_scaled else run)(top, first)
    return code.finish(f"tile{tile.rows}x{vectors * tile.lanes}")


def _squares_to_rows(sums: Sequence[Sequence[Variable]]) -> None:
    for upper, lower in zip(sums[::2], sums[1::2], strict=True):
        for pair in zip(upper, lower, strict=True):
            a, b = (x.get() for x in pair)
            for total, picks in zip(pair, ((0, 1, 4, 5), (2, 3, 6, 7)), strict=True):
                total.set(a.code.shuffle(a, b, picks))


def _left_position(k: Value, tile: Tile) -> Value:
    """The word of a left side's row at which a run starts."""
    shift = tile.run.bit_length() - 1
    return k + (k >> shift) * RUN_FACTORS if tile.is_scaled else k


class BlockProduct(NamedTuple):
    """Rows to multiply by a block of columns."""

    left: Left
    result: Block
    """Whole vectors are written, so it needs room for them."""
    wanted: Wanted
    rows: Value
    right: Right
    columns: Value
    depth: Value
    """The panels' later steps are left out."""
    upcoming: Pointer
    """As many bytes as the panels hold are prefetched from here, or if null, the next panel."""
    scratch: Pointer
    """For `unpacked_depth` steps of a panel."""


def _forms(tile: Tile, widths: frozenset[int]) -> list[tuple[Tile, int]]:
    """Each tile that may be called, with the vectors that it fills."""
    heights, paired = range(1, tile.rows + 1), range(1, _FEW_ROWS + 1)
    tiles = [tile._replace(rows=n) for n in heights]
    if unpacked_depth(tile):
        most = _most_unpacking_rows(tile)
        lowest = min(n // -(-n // tile.rows) for n in range(most + 1, most + tile.rows + 1))
        tiles[most:] = map(unpacked, tiles[lowest - 1 :])
    forms = [(x, width) for x in tiles for width in sorted(widths)]
    if tile.vectors in widths and not tile.is_scaled and tile.block_columns > tile.columns:
        forms += [(tile._replace(rows=n), tile.vectors + x) for n in paired for x in sorted(widths)]
    return forms + [(tile._replace(rows=1), 4 * tile.vectors)] * _takes_four(tile, widths)


def _takes_four(tile: Tile, widths: frozenset[int]) -> bool:
    """May a lone row take four panels at once? Unpacking would need its spare registers."""
    has_four = tile.vectors in widths and tile.block_columns >= 4 * tile.columns
    return has_four and not tile.is_scaled and not unpacked_depth(tile)


@cache
def block_product(target: Target, tile: Tile, windows: bool, widths: frozenset[int]) -> Function:
    """Multiplies a `BlockProduct` whose columns fill one of `widths` vectors of each panel."""
    code, job = receive(target, BlockProduct, windows)
    rows, right, depth, dtype = job.rows, job.right, job.depth, tile.dtype
    vectors = (job.columns + tile.lanes - 1) // tile.lanes
    panel_count = (vectors + tile.vectors - 1) // tile.vectors
    # A tile of one or two rows cannot hide the multiplier's latency. So rows are shared evenly,
    # and if there are no more than that, several panels are taken together. Scaled runs are short
    # enough to overlap by themselves.
    tiles = code.maximum((rows + tile.rows - 1) // tile.rows, 1)
    short, taller = rows // tiles, rows % tiles
    are_few = rows <= (0 if tile.is_scaled else _FEW_ROWS)
    together = code.select(are_few, 2, 1)
    if _takes_four(tile, widths):
        is_shallow_row = rows.equals(1) & (depth <= _SHALLOW)
        together = code.select(is_shallow_row & vectors.equals(4 * tile.vectors), 4, together)
    step_bytes = tile.line_bytes // tile.line_steps
    ahead_step = code.minimum((2 * step_bytes + tiles - 1) // tiles, CACHE_LINE)
    unpacks, depth_block = rows > _most_unpacking_rows(tile), code.constant(DEPTH_BLOCK)
    if unpacked_depth(tile):
        depth_block = code.select(unpacks, unpacked_depth(tile), code.maximum(depth, 1))

    with code.loop(0, code.maximum(depth, 1), depth_block) as k:
        length = code.minimum(depth - k, depth_block)
        is_last = k + length >= depth
        with code.loop(0, panel_count, together) as number:
            panel, column = right.at(tile, number, k), number * tile.columns
            filled = code.minimum(vectors - number * tile.vectors, together * tile.vectors)
            following = code.select(
                number + together < panel_count,
                right.at(tile, number + together, k).lines,
                code.select(
                    is_last, right.at(tile, panel_count).lines, right.at(tile, 0, k + length).lines
                ),
            )
            upcoming = code.offset(job.upcoming, (k * panel_count + number * length) * step_bytes)
            ahead = code.select(job.upcoming.equals(0), following, upcoming)
            if unpacked_depth(tile):
                with code.when(unpacks):
                    code.call(unpack_lines(target, tile), Unpacking(panel, length, job.scratch))
                panel = panel._replace(lines=code.select(unpacks, job.scratch, panel.lines))
            # First the taller tiles, if there are any, and then the rest.
            with code.loop(taller.equals(0).to(DType.INT64), 2) as part:
                is_taller = part.equals(0)
                done, height = code.select(is_taller, 0, taller), short + is_taller.to(DType.INT64)
                row, resume = done * (short + 1), k.differs(0).to(DType.INT64)
                strip = _Strip(
                    left=job.left.at(row, _left_position(k, tile), dtype),
                    result=job.left.results(job.result, row, dtype).at(0, column, dtype),
                    wanted=job.wanted.only_if(is_last)._replace(row=row, column=column),
                    right=panel,
                    ahead=code.offset(ahead, done * (length >> 1) * ahead_step),
                    ahead_step=ahead_step,
                    tiles=code.select(is_taller, taller, tiles - taller),
                    depth=length,
                    resume=resume,
                )
                chosen = code.constant(0, POINTER)
                for form, width in _forms(tile, widths):
                    fits = height.equals(form.rows) & filled.equals(width)
                    if unpacked_depth(tile):
                        fits &= ~unpacks if form.format == tile.format else unpacks
                    function = register_tiles(target, form, windows, width)
                    chosen = code.select(fits, code.address_of(function), chosen)
                with code.when(rows > 0):
                    code.call(chosen, strip)
    return code.finish("block_product")
