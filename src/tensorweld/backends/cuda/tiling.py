"""How the results of a part are cut into tiles."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorweld.backends.cuda.part import SMALLEST_DOT, Part
from tensorweld.backends.cuda.target import WARP, power_of_two
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Contract, Scan
from tensorweld.ir.node import Kind
from tensorweld.ir.size import Size
from tensorweld.kernel.stage import Stage

_LONGEST_HELD_ROW = 1 << 14
_TERMS_FOR_EACH_THREAD = 16


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    fold: int = 1
    """The terms of a row's reduction that are taken at once. With 1, each lane folds alone."""
    depth: int = 1
    """The terms of a product that are taken at once."""
    spreads_columns: bool = True
    """Each block of columns has a program of its own. Otherwise one program walks them all."""
    warps: int = 4
    pipeline_stages: int = 1

    def shrunk(self) -> Tiling:
        """A product's tiling that needs less shared memory."""
        if self.pipeline_stages > 2:
            return replace(self, pipeline_stages=self.pipeline_stages - 1)
        blocks = (self.rows, self.columns, self.fold, self.depth)
        rows, columns, fold, depth = (n // 2 if n > SMALLEST_DOT else n for n in blocks)
        return replace(self, rows=rows, columns=columns, fold=fold, depth=depth)

    def programs(self, part: Part) -> int:
        """The most that it needs."""
        batch, rows, columns = map(part.ceiling, part.sizes)
        across = -(-columns // self.columns) if self.spreads_columns else 1
        return batch * -(-rows // self.rows) * across


class _ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    pipeline_stages: int
    speed: float
    """In TFLOP/s. This and `overhead` are fitted to an H100's times over a range of sizes."""
    overhead: int
    """What starting and ending it takes, in steps of depth."""


_HALF_TILES = (
    _ProductTile(128, 256, 64, 8, 3, 870, 310),
    _ProductTile(128, 128, 64, 8, 3, 830, 270),
    _ProductTile(128, 64, 64, 4, 3, 550, 150),
    _ProductTile(64, 64, 64, 4, 4, 360, 150),
    _ProductTile(64, 32, 128, 4, 4, 270, 260),
)
_SPLIT_TILES = (
    _ProductTile(128, 128, 32, 8, 3, 92, 54),
    _ProductTile(128, 64, 32, 8, 3, 81, 42),
    _ProductTile(64, 64, 64, 4, 3, 64, 22),
    _ProductTile(64, 32, 64, 4, 3, 55, 20),
    _ProductTile(16, 32, 128, 4, 3, 23, 106),
)
_FMA_TILES = (
    _ProductTile(128, 128, 16, 8, 3, 45, 22),
    _ProductTile(64, 64, 32, 4, 3, 40, 0),
    _ProductTile(32, 64, 32, 4, 3, 34, 46),
    _ProductTile(16, 32, 64, 4, 3, 18, 0),
)


def choose_tiling(part: Part, peers: int, shrinks: int) -> Tiling:
    """Its launch has `peers` parts in all. Each of `shrinks` saves a product some shared memory."""
    if isinstance(part.results[0].body, Scan):
        return _for_rows(part, [part.sizes.columns], part.results[0], most=1024)
    if not part.dots:
        if part.is_pointwise and not (part.row_folds and part.has_inner_axes):
            return _for_points(part)
        widths = [part.sizes.columns, *(stage.depth for stage in part.row_folds)]
        return _for_rows(part, widths, max(part.row_folds, key=lambda x: part.ceiling(x.points)))
    chained = part.row_folds or any(map(part.follows_fold, part.dots))
    tiling = _for_chain(part) if chained else _for_product(part, peers)
    for _ in range(shrinks):
        tiling = tiling.shrunk()
    return tiling


def _for_points(part: Part) -> Tiling:
    _, rows, width = map(part.ceiling, part.sizes)
    stage, elements = part.results[0], 1024
    if all(x.is_map for x in part.stages.values()) and stage.tensor.dtype.bits <= 16:
        elements = 2048
    while elements > 4 * WARP and rows * width < 2 * part.target.processors * elements:
        elements //= 2
    frame = part.frames[stage]
    transposes = part.lies_down(stage, frame.rows[-1:], frame.columns)
    columns = min(power_of_two(width), WARP if transposes else elements)
    while columns > WARP and -width % columns > width // 3:
        columns //= 2
    return Tiling(min(power_of_two(rows), elements // columns), columns)


def _for_rows(part: Part, widths: Iterable[Size], stage: Stage, most: int | None = None) -> Tiling:
    rows, width = part.ceiling(part.sizes.rows), power_of_two(max(map(part.ceiling, widths)))
    along = stage.over or part.frames[stage].columns
    side_by_side = part.lies_down(stage, stage.independent_axes, along)
    fewest = min(power_of_two(rows), WARP) if side_by_side else 1
    is_read_again = len(part.row_folds) > 1 or part.has_inner_axes
    held = most or (_LONGEST_HELD_ROW if is_read_again else 4096)
    block = width if width * fewest <= held else min(4096, held) // fewest
    # The rows of a matrix share their loads of the vector that it is multiplied by.
    terms = 8192 if stage.nodes and stage.nodes[-1].op.kind is Kind.CONTRACT else 2048
    count = max(min(power_of_two(rows), terms // block), fewest)
    while count > fewest and rows < 2 * part.target.processors * count:
        count //= 2
    warps = min(max(count * block // (_TERMS_FOR_EACH_THREAD * WARP), 1), 16)
    return Tiling(count, block, block, spreads_columns=False, warps=warps)


def _operand_types(part: Part) -> set[DType]:
    return {x.body.left.dtype for x in part.dots if isinstance(x.body, Contract)}


def _is_half(part: Part) -> bool:
    return all(x.is_float and x.bits == 16 for x in _operand_types(part))


def _product_tiles(part: Part) -> Iterable[_ProductTile]:
    operands = _operand_types(part)
    if operands == {DType.INT8}:  # Bytes take the room of half as many 16-bit floats.
        return (tile._replace(depth=2 * tile.depth) for tile in _HALF_TILES)
    if any(x.is_integer for x in operands):
        # Their digits pass through registers, as float32's parts do.
        return _SPLIT_TILES[1:]
    if _is_half(part):
        return _HALF_TILES
    if part.target.precision == "tf32":
        return (tile._replace(depth=tile.depth // 2) for tile in _HALF_TILES)
    return _SPLIT_TILES if part.target.precision == "split" else _FMA_TILES


def _for_product(part: Part, peers: int) -> Tiling:
    """The tile with which the busiest processor finishes soonest."""
    _, rows, width = part.sizes
    depth, sums = max(part.ceiling(x.depth) for x in part.dots), min(len(part.dots), 2)
    times: dict[Tiling, float] = {}
    for tile in _product_tiles(part):
        down, across = part.block_for(rows, tile.rows), part.block_for(width, tile.columns // sums)
        warps = tile.warps if down * across * sums >= 8192 else 4
        tiling = Tiling(down, across, 1, tile.depth, True, warps, tile.pipeline_stages)
        turns = -(-peers * tiling.programs(part) // part.target.processors)
        times[tiling] = turns * tile.rows * tile.columns * (depth + tile.overhead) / tile.speed
    return min(times, key=times.__getitem__)


def _for_chain(part: Part) -> Tiling:
    """For products whose rows are folded or multiplied again, as in attention."""
    _, rows, width = part.sizes
    columns, is_half = part.block_for(width, 256), _is_half(part)
    by_fma = not is_half and part.target.precision == "ieee"
    if any(map(part.follows_fold, part.dots)):
        fold, depth = 32 if by_fma else 64, 128 if is_half else 64
    else:
        longest = max((x.depth for x in part.row_folds), key=part.ceiling)
        fold = columns = part.block_for(longest, 256)
        # float32 operands pass through registers, beside whole rows of sums.
        depth = 64 if is_half else 16
    down = part.block_for(rows, 32 if by_fma else 64)
    warps = 8 if down * columns > (2048 if by_fma else 8192) else 4
    return Tiling(down, columns, fold, depth, False, warps, 3 if is_half else 2)
