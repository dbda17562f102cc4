"""A stable sort. Blocks are sorted by comparing all pairs, and then runs are merged, two into one.

In both, an element's place is the count of those that come before it, so each lane works alone.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorweld.backends.cuda.arithmetic import (
    BOOL,
    INT32,
    INT64,
    accumulated_as,
    apply,
    cast,
    literal,
)
from tensorweld.backends.cuda.code import Code, Value
from tensorweld.backends.cuda.folds import fold_row
from tensorweld.backends.cuda.indices import Lanes, Span, index_type
from tensorweld.backends.cuda.launch import Launch, Parameters, function_of
from tensorweld.backends.cuda.part import Part
from tensorweld.backends.cuda.programs import Writer
from tensorweld.backends.cuda.target import power_of_two
from tensorweld.backends.cuda.tile import Unfit
from tensorweld.backends.cuda.tiling import Tiling
from tensorweld.ir.element import Sort
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import Size

_RANKED_AT_ONCE, _BLOCK, _MERGED_AT_ONCE = 64, 256, 512
_WARPS = 4


class _Runs(NamedTuple):
    """Each row's keys and their first positions, sorted within runs of `width`."""

    keys: Tensor
    positions: Tensor
    width: int


def sort_launches(part: Part) -> list[Launch]:
    [stage], (_, rows, length) = part.results, part.sizes
    assert isinstance(stage.body, Sort)
    # A key is read both down and across a tile, and a fold would round differently each way.
    if folds := [x for x in part.stages.values() if x is not stage and not x.is_map]:
        raise Unfit(folds[0])
    dtypes = accumulated_as(stage.body.value.dtype), index_type(part.ceiling(length))
    levels, width = list[_Runs](), _BLOCK
    while width < part.ceiling(length):
        keys, positions = (Tensor(TensorType(dtype, (rows, length))) for dtype in dtypes)
        levels.append(_Runs(keys, positions, width))
        width *= 2

    def launch(write: Callable[["_SortWriter"], None], target: _Runs | None) -> Launch:
        write(writer := _SortWriter(part, target))
        signature = writer.parameters.signature
        function = function_of(writer.code.lines, [*signature.values()], part.target, _WARPS, 1)
        return Launch(function, tuple(signature), writer.count)

    writes: list[Callable[[_SortWriter], None]] = [_SortWriter.rank_blocks]
    writes += [partial(_SortWriter.merge, source=runs) for runs in levels]
    return list(map(launch, writes, [*levels, None]))


class _SortWriter(Writer):
    """Writes into `target`, or else into the result."""

    def __init__(self, part: Part, target: _Runs | None) -> None:
        self.parameters, self._target = Parameters(), target
        super().__init__(
            part, Tiling(_RANKED_AT_ONCE, _RANKED_AT_ONCE), Code("v"), self.parameters, 0
        )
        [self._stage], (_, self._rows, self._length) = part.results, part.sizes

    def _less(self, x: Value, y: Value) -> Value:
        nan_last = " | (({0} == {0}) & ({1} != {1}))" * x.dtype.is_float
        return self.code.let("({0} < {1})" + nan_last, BOOL, x, y)

    def _precedes(self, other: Value, key: Value, was_earlier: Value) -> Value:
        lower, higher = self._less(other, key), self._less(key, other)
        return self.code.let("{} | ({} & ~{})", BOOL, lower, was_earlier, higher)

    def _put(self, row: Size, rank: Value, key: Value, position: Value, own: Lanes) -> None:
        tile, place = self.tile, self.indices.name(rank, self._length)
        if not self._target:
            position = cast(self.code, position, INT64)
            return self.store(
                self._stage, self.place(self._stage, 0, row, place), position, own.real
            )
        tile.write(tile.address(self._target.keys, (row, place)), key, own.real)
        return tile.write(tile.address(self._target.positions, (row, place)), position, own.real)

    def rank_blocks(self) -> None:
        code, indices, length, body = self.code, self.indices, self._length, self._stage.body
        assert isinstance(body, Sort)
        lanes = min(power_of_two(self.part.ceiling(length)), _RANKED_AT_ONCE)
        row, number = self.locate(self._rows, indices.blocks(length, lanes))
        first = indices.opaque(number // (_BLOCK // lanes), length) * _BLOCK if self._target else 0

        def key_at(span: Lanes) -> tuple[Value, Value]:
            value = self.tile.value(body.value, self.place(self._stage, 0, row, span.position))
            return cast(code, value, accumulated_as(value.dtype)), indices.value(span.position)

        own = indices.down(Span(number * lanes, lanes, length))
        key, position = key_at(own)
        with indices.sweeping(_BLOCK if self._target else length, lanes) as span:
            others = indices.across(Span(first + span.start, lanes, length), bool(self._target))
            other, other_position = key_at(others)
            before = self._precedes(other, key, code.let("{} < {}", BOOL, other_position, position))
            count = self.tile.only_where(others.real, cast(code, before, position.dtype), 0)
            if span.start != 0:
                zeros = literal(code, 0, count.dtype, count.shape)
                [count] = code.carry([zeros], lambda total: [apply(code, "add", total, count)])
        rank, start = fold_row(code, "add", count), cast(code, indices.value(first), count.dtype)
        self._put(row, apply(code, "add", rank, start), key, position, own)

    def merge(self, source: _Runs) -> None:
        """Each lane searches the run beside its own. The width is an operand, to share code."""
        code, indices, tile, length = self.code, self.indices, self.tile, self._length
        row, number = self.locate(self._rows, indices.blocks(length, _MERGED_AT_ONCE))
        own = indices.across(Span(number * _MERGED_AT_ONCE, _MERGED_AT_ONCE, length))
        dtype = index_type(2 * self.part.ceiling(length))
        at, end = (cast(code, indices.value(x), dtype) for x in (own.position, length))
        width = self.parameters.size(source.width, dtype)
        key, position = (tile.load(x, (row, own.position), frozenset()) for x in source[:2])
        is_second = code.let("({} & {}) != 0", BOOL, at, width)
        beside = code.let("({0} & -{1}) ^ {1}", dtype, at, width)
        count = code.let("tl.minimum({} - {}, {})", dtype, end, beside, width)
        steps = self.parameters.size(source.width.bit_length(), INT32)
        with code.loop(steps, source.width.bit_length()) as step:

            def halve(found: Value) -> list[Value]:
                tried = code.let("{} + ({} >> {})", dtype, found, width, step)
                is_there = code.let("{} <= {}", BOOL, tried, count)
                place = indices.name(code.let("{} + {} - 1", dtype, beside, tried), length)
                other = tile.load(source.keys, (row, place), frozenset([is_there]))
                passed = self._precedes(other, key, is_second)
                return [
                    code.let("tl.where({} & {}, {}, {})", dtype, is_there, passed, tried, found)
                ]

            [found] = code.carry([literal(code, 0, dtype, at.shape)], halve)
        self._put(row, code.let("({} & ~{}) + {}", dtype, at, width, found), key, position, own)
