"""What primitives lower to: the value of one element, as a function of its index."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Op, Tensor
from tensorweld.ir.size import (
    Atom,
    Shape,
    Size,
    floor_div,
    key_of,
    provably_at_most,
    provably_nonnegative,
    samples_below,
)

Index: TypeAlias = tuple[Size, ...]


class Axis(Atom):
    """A loop variable, from 0 up to `extent`."""

    def __init__(self, name: str, extent: Size) -> None:
        self.name = name
        self.extent = extent
        self.key = f"{name}<{key_of(extent)}>"
        self.samples = samples_below(extent)

    def __repr__(self) -> str:
        return self.name

    @property
    def position(self) -> Size:
        return 0 if self.extent == 1 else self.size

    def relax(self, factor: Size, rest: Size, rising: bool) -> Iterable[Size]:
        return (rest if rising else factor * (self.extent - 1) + rest,)


_lookups = itertools.count()


class Lookup(Atom):
    """An index that comes from data, brought into the range from 0 up to `extent`.

    With `clamp` it is clamped. Otherwise a negative one counts from the end, and one that is
    still out of range fails the call.
    """

    def __init__(self, source: Expr, extent: Size, clamp: bool) -> None:
        self.source = source
        self.extent = extent
        self.clamp = clamp
        self.key = f"lookup{next(_lookups):012}<{key_of(extent)}>"
        self.samples = samples_below(extent)

    def relax(self, factor: Size, rest: Size, rising: bool) -> Iterable[Size]:
        return (rest if rising else factor * (self.extent - 1) + rest,)


@dataclass(frozen=True, eq=False)
class Literal:
    value: int | float
    dtype: DType


@dataclass(frozen=True, eq=False)
class Position:
    """An index or a size, used as data."""

    value: Size
    dtype = DType.INT64


@dataclass(frozen=True, eq=False)
class Load:
    tensor: Tensor
    index: Index

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype


@dataclass(frozen=True, eq=False)
class Apply:
    """A map primitive on single elements."""

    op: Op
    operands: tuple[Expr, ...]
    dtype: DType


@dataclass(frozen=True, eq=False)
class Guard:
    """`inside` where every margin is >= 0, else `outside`. The other arm reads no memory."""

    margins: tuple[Size, ...]
    inside: Expr
    outside: Expr
    dtype: DType


Expr: TypeAlias = Literal | Position | Load | Apply | Guard


@dataclass(frozen=True, eq=False)
class Reduce:
    """`value` folded over the axes `over` with the map `combine`, starting from `identity`."""

    combine: Op
    identity: int | float
    over: tuple[Axis, ...]
    value: Expr


@dataclass(frozen=True, eq=False)
class Accumulate:
    """A `Reduce` over one axis, with a result for each `chunk` of it along the result's first axis.

    That axis is the kernel's rows: each row folds its values into the results of its chunk. So it
    shares a pass over a matrix with the stages that work along its rows.
    """

    combine: Op
    identity: int | float
    over: tuple[Axis]
    value: Expr
    chunk: int
    """A power of two, as every multiple that a tile's rows must be."""


class Coded(NamedTuple):
    """A constant matrix as `(codes - zeros) * scales`. Its terms, in blocks, lie along `axis`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | int
    shape: tuple[int, int]
    """Terms and columns."""
    bits: int
    axis: int
    block: int
    left_too: bool
    """The left side is int8 codes times a scale for each block, and `over` is blocks and terms."""


@dataclass(frozen=True, eq=False)
class Contract:
    """The sum over `over` of `left * right`. `left` does not vary along the result's `column`."""

    over: tuple[Axis, ...]
    left: Expr
    right: Expr
    column: int
    needed: Expr | None = None
    """Nothing reads the rows where this is false, so they may be left unwritten."""
    coded: Coded | None = None
    """What `right` is made of, for a back end that can multiply by codes."""

    @property
    def left_blocks(self) -> tuple[Expr, Expr]:
        """The left side's code and scale, where `coded.left_too`."""
        assert isinstance(self.left, Apply)
        widened, scale = self.left.operands
        assert isinstance(widened, Apply)
        return widened.operands[0], scale


@dataclass(frozen=True, eq=False)
class Scan:
    """The running fold of `value` along the result's axis `axis`, each element included."""

    combine: Op
    axis: int
    value: Expr
    factor: Expr | None = None
    """Multiplies the total so far before each element joins it. A factor of 0 drops that total."""

    @property
    def identity(self) -> int | float:
        dtype = self.value.dtype
        if self.combine.name == "maximum":
            return dtype.lowest
        return 1 if self.combine.name == "mul" else -0.0 if dtype.is_float else 0


@dataclass(frozen=True, eq=False)
class Sort:
    """The positions that put `value` in rising order along `axis`: stable, with NaN last."""

    axis: int
    value: Expr
    over: tuple[Axis, ...] = ()
    """A longer axis that `value` runs along instead. The result is then the first positions."""
    falling: bool = False
    gives_values: bool = False
    skipped: int = 0
    """With `over`, so many of the first values are left out."""


@dataclass(frozen=True, eq=False)
class Scatter:
    """`base`, then for each point of `over` in order, `value` combined into `target`.

    `target` is a load of the base tensor; only its index matters. No `combine` means replace.
    """

    base: Expr
    over: tuple[Axis, ...]
    target: Load
    value: Expr
    combine: Op | None
    is_distinct: bool = False
    """No two points have one target, so their order is free."""
    kept: Expr | None = None
    """Along the last of `over`, only these values are written, one after another from `target`.

    Together they fill the result, so `base` is not used.
    """


Body: TypeAlias = Expr | Reduce | Accumulate | Contract | Scan | Sort | Scatter


def axes_over(shape: Sequence[Size], prefix: str) -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{n}", extent) for n, extent in enumerate(shape))


def positions(axes: Iterable[Axis]) -> Index:
    return tuple(axis.position for axis in axes)


def extents(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


def guard(margins: Iterable[Size], inside: Expr, outside: Expr) -> Expr:
    """A `Guard` on those margins that are in doubt."""
    doubtful = tuple(margin for margin in margins if not provably_nonnegative(margin))
    if any(provably_at_most(margin, -1) for margin in doubtful):
        return outside
    return Guard(doubtful, inside, outside, inside.dtype) if doubtful else inside


def lookup(source: Expr, extent: Size, clamp: bool) -> Size:
    """A `Lookup`, unless the index is known and in range."""
    if isinstance(source, Literal | Position) and not isinstance(known := source.value, float):
        for index in (known,) if clamp else (known, known + extent):
            if provably_nonnegative(index) and provably_at_most(index + 1, extent):
                return index
    return Lookup(source, extent, clamp).size


def broadcast_index(shape: Shape, index: Index) -> Index:
    """Where NumPy's broadcasting reads an operand of `shape`, for the result's `index`."""
    trailing = index[len(index) - len(shape) :]
    return tuple([0 if size == 1 else i for size, i in zip(shape, trailing, strict=True)])


def load_broadcast(x: Tensor, index: Index) -> Load:
    return Load(x, broadcast_index(x.shape, index))


def flatten(index: Iterable[Size], shape: Iterable[Size]) -> Size:
    """The row-major offset of an index."""
    offset: Size = 0
    for i, size in zip(index, shape, strict=True):
        offset = offset * size + i
    return offset


def spread_over(axes: Sequence[Axis], offset: Size) -> dict[Atom, Size]:
    """Each axis's position at a row-major offset."""
    return dict(zip(axes, unflatten(offset, extents(axes)), strict=True))


def unflatten(offset: Size, shape: Sequence[Size]) -> Index:
    """The index at a row-major offset that is in range."""
    index: list[Size] = [0] * len(shape)
    real = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(real[1:]):
        outer = floor_div(offset, shape[axis])
        index[axis], offset = offset - outer * shape[axis], outer
    if real:
        index[real[0]] = offset
    return tuple(index)
