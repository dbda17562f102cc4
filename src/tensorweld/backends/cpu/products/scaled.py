"""A left side of int8 blocks, as a scaled tile reads it: a run's codes, then its two factors."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorweld.backends.cpu.elements.loops import Fold
from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.products.blocks import Block
from tensorweld.backends.cpu.products.microkernel import RUN_FACTORS
from tensorweld.backends.cpu.products.packing import Range
from tensorweld.backends.cpu.products.product import Product
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size


def row_words(x: Product) -> Size:
    return x.depth + x.depth // x.tile.run * RUN_FACTORS


def pack_runs(x: Product, point: Point, left: Block, rows: Range) -> None:
    """A weight is `(code - zero) * scale`, so a run's zero point counts once for its whole sum."""
    code, tile, (blocks, within) = point.code, x.tile, x.body.over
    (codes, scale), length = x.body.left_blocks, tile.run
    terms = length * tile.group
    # A step takes every so many of the codes in a word of weights, so that one mask frees them.
    order = (
        np.arange(terms).reshape(-1, tile.group, tile.line_steps).swapaxes(1, 2).ravel().tolist()
    )
    zeros = tile.format.zeros
    zero = 1 if isinstance(zeros, DType) else zeros + tile.format.offset
    with code.loop(*rows) as row, code.loop(0, point.index(blocks.extent)) as block:
        at = point.at(x.row, row).at(blocks, block).bind(x.binding)
        with code.loop(0, tile.format.block, terms) as first:
            run = block * (tile.format.block // terms) + first // terms
            start = left.at(row - rows[0], run * (length + RUN_FACTORS), tile.dtype).start
            whole = replace(at.at(within, first), vector=within, lanes=terms)
            values = code.splat(whole.value(codes), terms)
            code.store(start, code.shuffle(values, None, order).to(tile.operands))
            total = Fold("add", 0, DType.INT16).narrow(values.to(DType.INT16), 1).to(tile.dtype)
            offset = total * -zero * at.value(scale)
            for n, factor in enumerate((at.value(scale), offset)):
                code.store(code.offset(start, length + n, tile.dtype), factor)
