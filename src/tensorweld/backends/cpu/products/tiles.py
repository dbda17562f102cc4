"""The shape of the microkernel's registers, and the format in which its panels keep weights."""

from __future__ import annotations

from typing import NamedTuple

from tensorweld.backends.cpu.products.instructions import ADDING_APART, FMA, Instruction
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size, ceil_div

RUN = 384
"""Terms that are summed from zero before they join the total. Longer runs round more."""
_BLOCK_COLUMNS = 64
_IN_THREES = 3, 5, 9
"""Widths in vectors at which pairs would leave a lone one, which runs at half the speed."""
_SHORT_RUN, _LONGEST_SCALED_RUN = 8, 32
"""In steps. An int16 holds eight pairs of products of a byte and a 4-bit code."""


class Format(NamedTuple):
    """How weights are kept. By default, as the operands that the multiplier takes."""

    element: DType | None = None
    """A narrow type, which is widened as it is read."""
    bits: int = 0
    """Of a code. A word holds a column's codes for neighbouring terms, the first lowest."""
    offset: int = 0
    """What flipping a code's top bit adds, where the multiplier needs the other signedness."""
    block: int = 0
    """The terms of a column that share a scale and a zero point."""
    scales: DType | None = None
    zeros: DType | int = 0
    """The type of the zero points, or the one that all blocks have."""
    pitch: int = 0
    """From line to line of a matrix that is read where it lies, so that panels lie side by side."""


class Tile(NamedTuple):
    """The accumulators: `rows` by `vectors` registers. A step multiplies once into each."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int
    instruction: Instruction
    format: Format = Format()

    @property
    def group(self) -> int:
        """Terms in a step, which share a word: two of 16 bits, or four bytes."""
        return self.instruction.group

    @property
    def is_scaled(self) -> bool:
        """Are the left side and the weights both codes, whose integer sums join float totals?"""
        return self.dtype.is_float and self.sums.is_integer

    @property
    def operands(self) -> DType:
        return self.instruction.operands or self.dtype

    @property
    def columns(self) -> int:
        """The width of a panel: the right side is packed as [panel, line, column]."""
        return self.vectors * self.lanes

    @property
    def block_columns(self) -> int:
        return max(_BLOCK_COLUMNS // self.columns, 1) * self.columns

    @property
    def line_steps(self) -> int:
        return 32 // self.format.bits // self.group if self.format.bits else 1

    @property
    def line_bytes(self) -> int:
        return self.columns * (self.format.element or self.dtype).itemsize

    @property
    def is_paired(self) -> bool:
        """A word of bfloat16 holds the same lane of two vectors, so that no lane has to move."""
        return self.format.element is DType.BFLOAT16 and self.vectors % 2 == 0

    def panel_bytes(self, depth: Size) -> Size:
        return ceil_div(depth, self.line_steps) * self.line_bytes

    def keeping(self, element: DType) -> Tile:
        """The tile for panels of the same columns, such as those of their scales."""
        form = Format(None if element is self.dtype else element)
        return self._replace(instruction=FMA, format=form)

    @property
    def sums(self) -> DType:
        return self.instruction.sums or self.dtype

    @property
    def run(self) -> int:
        """The steps that are summed from zero before they join the total."""
        if not self.is_scaled:
            return RUN
        longest = _SHORT_RUN if self.sums is DType.INT16 else _LONGEST_SCALED_RUN
        return min(self.format.block // self.group, longest)

    def widths(self, columns: Size) -> frozenset[int]:
        """How many of its vectors a panel may fill, when there are so many columns in all."""
        if not isinstance(columns, int):
            return frozenset(range(1, self.vectors + 1))
        vectors = -(-columns // self.lanes)
        return frozenset({min(vectors, self.vectors), vectors % self.vectors} - {0})


def choose_tile(
    target: Target, result: DType, columns: Size, instruction: Instruction = FMA
) -> Tile:
    dtype = result.widened
    lanes, vectors = target.vector_bytes // dtype.itemsize, target.vector_registers // 8
    while vectors > 1 and isinstance(columns, int) and columns <= vectors // 2 * lanes:
        vectors //= 2
    if vectors == 2 and isinstance(columns, int) and -(-columns // lanes) in _IN_THREES:
        vectors = 3
    # Left over: a row of the panel, and a broadcast with temporaries. Arm multiplies by a lane
    # instead of broadcasting, which takes a register for each row.
    adds_apart = instruction in ADDING_APART
    temporaries = vectors if adds_apart else int(vectors != 3 or instruction is not FMA)
    spare = target.vector_registers - vectors - 1 - temporaries
    rows = min(spare // (vectors + target.multiplies_by_lane), 8)
    if instruction.side == 2:  # Two rows share a register.
        rows = min(spare // (2 * vectors + 1) * 2, 8)
    elif instruction.is_amx:
        rows = 2 * instruction.side
    return Tile(dtype, rows, vectors, lanes, instruction)
