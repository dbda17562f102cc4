"""Products on AMX, whose eight registers each hold 16 rows of 16 words."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Type, Value
from tensorweld.backends.cpu.products.blocks import Block, receive
from tensorweld.backends.cpu.products.instructions import Instruction, plainly
from tensorweld.backends.cpu.target import Target
from tensorweld.ir.dtype import DType

SIDE = 16
_WORD = DType.INT32
_LINE = Type(_WORD, SIDE)
_SUMS, _LEFTS, _RIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)
_PIECES = (2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0)
"""Which pieces of the two sides meet. One side stays in its registers from each to the next."""


class _Registers:
    """All but those of the right side have `height` rows."""

    def __init__(self, code: Code, instruction: Instruction, height: Value) -> None:
        self._code, self._instruction = code, instruction
        shapes = code.allocate(Type(DType.UINT8, 64))
        widths, heights = [4 * SIDE, 0] * 8 + [0] * 16, [SIDE] * 8 + [0] * 8
        code.store(shapes, code.vector([1, *[0] * 15, *widths, *heights], DType.UINT8))
        code.store(code.offset(shapes, 48), code.splat(height.to(DType.UINT8), _RIGHTS[0]))
        code.call("llvm.x86.ldtilecfg", shapes)

    def _numbers(self, *registers: int) -> tuple[Value, ...]:
        return tuple(self._code.constant(n, Type(DType.UINT8)) for n in registers)

    def zero(self, register: int) -> None:
        self._code.call("llvm.x86.tilezero", self._numbers(register))

    def load(self, register: int, rows: Block) -> None:
        self._code.call("llvm.x86.tileloadd64", self._numbers(register), rows.start, rows.pitch * 4)

    def store(self, register: int, rows: Block) -> None:
        name = "llvm.x86.tilestored64"
        self._code.call(name, self._numbers(register), rows.start, rows.pitch * 4)

    def multiply_add(self, sums: int, left: int, right: int) -> None:
        self._code.call(f"llvm.x86.{self._instruction.name}", self._numbers(sums, left, right))

    def release(self) -> None:
        """Or the system would save 8 kB more at each switch of threads."""
        self._code.call("llvm.x86.tilerelease")


class _PlainRegisters(_Registers):
    """The same, in memory and with plain vectors."""

    def __init__(self, code: Code, instruction: Instruction, height: Value) -> None:
        self._code, self._instruction, self._height = code, instruction, height
        self._blocks = [_square(code, SIDE) for _ in range(8)]

    def _copy(self, register: int, source: Block, target: Block) -> None:
        height = SIDE if register in _RIGHTS else self._height
        self._code.call(_copy_rows(self._code.target), source, target, height)

    def zero(self, register: int) -> None:
        self._code.store(zeros := self._code.allocate(_LINE), self._code.constant(0, _LINE))
        self.load(register, Block(zeros, self._code.constant(0)))

    def load(self, register: int, rows: Block) -> None:
        self._copy(register, rows, self._blocks[register])

    def store(self, register: int, rows: Block) -> None:
        self._copy(register, self._blocks[register], rows)

    def multiply_add(self, sums: int, left: int, right: int) -> None:
        starts = tuple(self._blocks[n].start for n in (sums, left, right))
        self._code.call(_plain_product(self._code.target, self._instruction), starts, self._height)

    def release(self) -> None:
        pass


def _square(code: Code, side: int) -> Block:
    return Block(code.allocate(_LINE, side * side // SIDE), code.constant(side))


@cache
def _copy_rows(target: Target) -> Function:
    code = Code(target, (POINTER, INT64) * 2 + (INT64,))
    source, result = Block(*code.parameters[:2]), Block(*code.parameters[2:4])
    with code.loop(0, code.parameters[4]) as row:
        line = code.load(source.at(row, 0, _WORD).start, _LINE)
        code.store(result.at(row, 0, _WORD).start, line)
    return code.finish("copy_rows")


@cache
def _plain_product(target: Target, instruction: Instruction) -> Function:
    """`(sums, left, right, height)`. An instruction sums its terms before they join the total."""
    code = Code(target, (POINTER,) * 3 + (INT64,))
    sums, left, right = (Block(x, code.constant(SIDE)) for x in code.parameters[:3])
    line = Type(instruction.sums, SIDE)
    with code.loop(0, code.parameters[3]) as row:
        total, cell = code.variable(0, line), sums.at(row, 0, _WORD).start
        with code.loop(0, SIDE) as k:
            word = code.splat(code.load(left.at(row, k, _WORD).start, Type(_WORD)), SIDE)
            weights = code.load(right.at(k, 0, _WORD).start, _LINE)
            total.set(plainly(instruction, word, weights, total.get()))
        code.store(cell, code.load(cell, line) + total.get())
    return code.finish("plain_product")


class MatrixProduct(NamedTuple):
    """Rows by one panel, all counted in words. Pieces take turns, each for 16 words of depth."""

    left: Block
    right: Block
    result: Block
    """Whole vectors are written, so it needs room for them."""
    rows: Value
    columns: Value
    depth: Value
    resume: Value
    """Whether to add what the result held."""


@cache
def matrix_product(
    target: Target, instruction: Instruction, vectors: int, pieces: tuple[int, int] = (1, 1)
) -> Function:
    """Multiplies a `MatrixProduct` whose panel has room for so many vectors."""
    code, job = receive(target, MatrixProduct)
    across, sums = min(vectors, 2), Type(instruction.sums, SIDE)
    pairs = [(a, b) for a, b in _PIECES if a < pieces[0] and b < pieces[1]]
    with code.when(job.rows <= 0):
        code.leave()
    # Strips of two registers overlap a little, so that one shape serves and no row is passed.
    strips = code.maximum((job.rows + (2 * SIDE - 1)) // (2 * SIDE), 1)
    height = (job.rows + 2 * strips - 1) // (2 * strips)
    strip = code.minimum(2 * height, job.rows)
    kind = _Registers if instruction.intrinsic(target) else _PlainRegisters
    registers, whole = kind(code, instruction, height), job.depth & -SIDE
    last_left, last_right, spare = (_square(code, 2 * SIDE) for _ in range(3))
    cells = list(itertools.product(range(2), range(across)))

    def step(left: Block, right: Block, pairs: Sequence[tuple[int, int]]) -> None:
        for (a, b), before in zip(pairs, [(-1, -1), *pairs], strict=False):
            for i, j in cells:
                if j == 0 and a != before[0]:
                    registers.load(_LEFTS[i], left.at(i * (strip - height), a * SIDE, _WORD))
                if i == 0 and b != before[1]:
                    registers.load(_RIGHTS[j], right.at(b * SIDE, j * SIDE, _WORD))
                registers.multiply_add(_SUMS[i][j], _LEFTS[i], _RIGHTS[j])

    def last_step(left: Block, right: Block) -> None:
        """The words that fill no register are copied, with zeros after them."""
        count = (job.depth - whole).to(_WORD)
        with code.loop(0, strip) as row:
            mask = code.vector(range(SIDE), _WORD) < count
            words = code.load(left.at(row, whole, _WORD).start, _LINE, mask)
            code.store(last_left.at(row, 0, _WORD).start, words)
        with code.loop(0, SIDE) as k:
            line = right.at(code.minimum(whole + k, job.depth - 1), 0, _WORD).start
            words = code.load(line, Type(_WORD, across * SIDE))
            code.store(last_right.at(k, 0, _WORD).start, code.select(k.to(_WORD) < count, words, 0))
        step(last_left, last_right, [(0, 0)])

    with (
        code.loop(0, job.rows, strip) as first,
        code.loop(0, job.columns, across * SIDE) as column,
    ):
        top = code.minimum(first, job.rows - strip)
        left, right = job.left.at(top, 0, _WORD), job.right.at(0, column, _WORD)
        for i, j in cells:
            registers.zero(_SUMS[i][j])
        with code.loop(0, whole, SIDE) as k:
            step(left.at(0, k * pieces[0], _WORD), right.at(k * pieces[1], 0, _WORD), pairs)
        if pieces == (1, 1):
            with code.when(whole < job.depth):
                last_step(left, right)
        result, resumes = job.result.at(top, column, _WORD), job.resume.differs(0)
        written = Block(*(code.select(resumes, *x) for x in zip(spare, result, strict=True)))
        for j in range(across):
            with code.when(column + j * SIDE < job.columns):
                for i in range(2):
                    registers.store(_SUMS[i][j], written.at(i * (strip - height), j * SIDE, _WORD))
                with code.when(resumes), code.loop(first - top, strip) as row:
                    part, cell = (x.at(row, j * SIDE, _WORD).start for x in (spare, result))
                    code.store(cell, code.load(cell, sums) + code.load(part, sums))
    registers.release()
    return code.finish("matrix_product")
