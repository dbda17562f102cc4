"""The symbols and registers that a nest has at one place in its code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.backends.cpu.nests.functions import NestCode, Piece
from tensorweld.ir.element import Apply, Expr, Lookup
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Size
from tensorweld.kernel.nest import Block, reads_of, statements_in
from tensorweld.ops.checking import error_for


class _NestPoint(Point):
    def look_up(self, atom: Lookup) -> Value:
        """A check on a scalar is one branch, with no index to bring into range."""
        source, extent = atom.source, atom.extent
        if not (isinstance(extent, int) and error_for(extent) and isinstance(source, Apply)):
            return super().look_up(atom)
        if (holds := self.value(source.operands[0])).lanes > 1:
            return super().look_up(atom)
        with self.code.when(~holds, rarely=True):
            self.sweep.fail(atom, self.code.constant(0), self.code.constant(extent))
        return self.code.constant(0)


class Scope(NamedTuple):
    function: NestCode
    symbols: dict[Atom, Value]
    registers: dict[Tensor, Value]

    @property
    def code(self) -> Code:
        return self.function.code

    def point(self) -> Point:
        return _NestPoint(self.function, (), self.symbols, held=self.registers)

    def value(self, expr: Expr) -> Value:
        return self.point().value(expr)

    def size(self, size: Size) -> Value:
        return self.point().index(size)

    def inner(self) -> Scope:
        return Scope(self.function, dict(self.symbols), dict(self.registers))

    def piece(self, block: Block, temporaries: Sequence[Tensor] = ()) -> tuple[Piece, Scope]:
        """A new function for these statements, and the same scope inside it."""
        piece = Piece(self.function, block, temporaries)
        read = {x.tensor: None for each in statements_in(block) for x in reads_of(each)}
        registers = {x: piece.given(self.registers[x]) for x in read if x in self.registers}
        return piece, Scope(piece, {x: piece.given(y) for x, y in self.symbols.items()}, registers)
