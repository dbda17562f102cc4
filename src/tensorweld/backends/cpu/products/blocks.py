"""How the microkernel is told where rows lie in memory. Each record is passed as its fields."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_type_hints

from tensorweld.backends.cpu.loop_ir.code import Code
from tensorweld.backends.cpu.loop_ir.values import INT64, POINTER, Number, Type, Value
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.dtype import DType

_WORD = DType.INT64
Pointer: TypeAlias = Annotated[Value, POINTER]


class Block(NamedTuple):
    """Rows that are evenly spaced. The pitch is in elements."""

    start: Pointer
    pitch: Value

    def at(self, row: Number, column: Number, dtype: DType) -> Block:
        start = self.start.code.offset(self.start, self.pitch * row + column, dtype)
        return Block(start, self.pitch)

    def row_start(self, row: int, dtype: DType) -> Value:
        return self.at(row, 0, dtype).start

    def term_offset(self, k: Value, extra: int, dtype: DType) -> Value:
        """In bytes from the start of a row, for term `k + extra`."""
        return k * dtype.itemsize + extra * dtype.itemsize

    def two_words(self, row: Value, k: Value, extra: int, dtype: DType) -> Value:
        return k.code.load(k.code.offset(row, self.term_offset(k, extra, dtype)), Type(dtype, 2))

    def results(self, result: Block, row: Value, dtype: DType) -> Block:
        """Where `result_row` counts from, for the rows from `row` on."""
        return result.at(row, 0, dtype)

    def result_row(self, row: int) -> Number:
        return row


class Windows(NamedTuple):
    """Rows that start anywhere and have their terms at the same offsets, as a convolution's do."""

    rows: Pointer
    """Two words for each: its address, and the row of the result that it gives."""
    terms: Pointer
    """A word for each, in bytes."""

    def at(self, row: Number, column: Number, dtype: DType) -> Windows:
        code = self.rows.code
        return Windows(
            code.offset(self.rows, 2 * row, _WORD), code.offset(self.terms, column, _WORD)
        )

    def row_start(self, row: int, dtype: DType) -> Value:
        code = self.rows.code
        return code.load(code.offset(self.rows, 2 * row, _WORD), POINTER)

    def term_offset(self, k: Value, extra: int, dtype: DType) -> Value:
        return k.code.load(k.code.offset(k.code.offset(self.terms, k, _WORD), extra, _WORD), INT64)

    def two_words(self, row: Value, k: Value, extra: int, dtype: DType) -> Value:
        places = (k.code.offset(row, self.term_offset(k, extra + n, dtype)) for n in (0, 1))
        first, second = (k.code.load(place, Type(dtype)) for place in places)
        return k.code.insert(k.code.splat(first, 2), 1, second)

    def results(self, result: Block, row: Value, dtype: DType) -> Block:
        return result

    def result_row(self, row: int) -> Number:
        code = self.rows.code
        return code.load(code.offset(self.rows, 2 * row + 1, _WORD), INT64)

    def set_term(self, k: Value, offset: Value) -> None:
        k.code.store(k.code.offset(self.terms, k, _WORD), offset)

    def set_row(self, position: Value, start: Value, result_row: Value) -> None:
        code = self.rows.code
        for n, word in enumerate((start, result_row)):
            code.store(code.offset(self.rows, 2 * position + n, _WORD), word)


class Wanted(NamedTuple):
    """A table of the blocks that will be needed next, from a row and a column of theirs on."""

    table: Pointer
    words: Value
    row: Value
    column: Value

    @staticmethod
    def of(code: Code, blocks: Collection[Block]) -> Wanted:
        words = list(itertools.chain(*blocks))
        table = code.allocate(INT64, len(words))
        for n, word in enumerate(words):
            code.store(code.offset(table, n, _WORD), word)
        return Wanted(table, *map(code.constant, (len(words), 0, 0)))

    def only_if(self, condition: Value) -> Wanted:
        return self._replace(words=condition.code.select(condition, self.words, 0))

    def prefetch(self, row: Value, rows: int, columns: int, dtype: DType) -> None:
        """So many rows and columns of each."""
        code = self.table.code
        with code.loop(0, self.words, len(Block._fields)) as entry:
            start = code.load(code.offset(self.table, entry, _WORD), POINTER)
            pitch = code.load(code.offset(self.table, entry + 1, _WORD), INT64)
            corner = Block(start, pitch).at(self.row + row, self.column, dtype)
            for line in range(rows):
                for column in range(0, columns, CACHE_LINE // dtype.itemsize):
                    code.prefetch(corner.at(line, column, dtype).start, nearness=2)


Left: TypeAlias = Block | Windows
Part: TypeAlias = tuple[Left, Value]
"""Some rows of a left side, and their count."""
_Record = TypeVar("_Record", bound=NamedTuple)


def receive(
    target: Target, record: type[_Record], windows: bool = False, returns: Type | None = None
) -> tuple[Code, _Record]:
    """Begin a function that is called with a record. A field is an int64 unless it says more."""

    def fill(kind: Any, parameter: Callable[[Type], object]) -> Any:
        if kind in (Value, Pointer):
            return parameter(INT64 if kind is Value else POINTER)
        if kind == Left:
            kind = Windows if windows else Block
        fields = get_type_hints(kind, include_extras=True).values()
        return kind._make(fill(field, parameter) for field in fields)

    types: list[Type] = []
    fill(record, types.append)
    code = Code(target, types, returns)
    given = iter(code.parameters)
    return code, fill(record, lambda _: next(given))
