"""The types and values of the loop IR."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorweld.ir.dtype import DType

if TYPE_CHECKING:
    from tensorweld.backends.cpu.loop_ir.code import Code


class Type(NamedTuple):
    """A scalar or vector; with no dtype, of pointers. A bool is a bit here, a byte in memory."""

    dtype: DType | None
    lanes: int = 1


POINTER = Type(None)
BOOL = Type(DType.BOOL)
INT32 = Type(DType.INT32)
INT64 = Type(DType.INT64)
SMALL = 2**30
"""Indices up to this size can be added and compared in 32 bits."""


def _operator(name: str, swapped: bool = False) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        return self.code.binary(name, *((other, self) if swapped else (self, other)))

    return method


def _comparison(name: str) -> Callable[[Value, Number], Value]:
    return lambda self, other: self.code.compare(name, self, other)


class Value:
    """An immutable value. Operators take Python numbers, and stretch scalars to vectors.

    Integers wrap, and `//` and `%` truncate and must not meet a zero divisor.
    """

    __slots__ = ("code", "constant", "depth", "text", "type")

    def __init__(
        self, code: Code, type: Type, text: str, depth: int, constant: float | None = None
    ) -> None:
        self.code = code
        self.type = type
        self.text = text
        self.depth = depth
        self.constant = constant

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the code runs: use Code.when or Code.select.")

    @property
    def dtype(self) -> DType:
        assert self.type.dtype, "a pointer has no dtype"
        return self.type.dtype

    @property
    def lanes(self) -> int:
        return self.type.lanes

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("div"), _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    equals, differs = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> Value:
        return self.code.negate(self)

    def __invert__(self) -> Value:
        return self ^ -1

    def to(self, dtype: DType) -> Value:
        return self.code.convert(self, dtype)

    def bits_as(self, dtype: DType) -> Value:
        return self.code.bitcast(self, dtype)


Number: TypeAlias = Value | int | float
Argument: TypeAlias = "Number | tuple[Argument, ...]"
"""Of a call. An int is 64 bits, and a record is passed as its fields."""
