"""Where each tensor lives while a sweep runs, and how the sweep reaches its operands."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeAlias

from tensorweld.backends.cpu.convention import FAULT, FAULT_EXTENT, FAULT_INDEX, SWEEP_PARAMETERS
from tensorweld.backends.cpu.grid import SweepShape
from tensorweld.backends.cpu.loop_ir.code import Code, Function
from tensorweld.backends.cpu.loop_ir.values import INT32, INT64, POINTER, Value
from tensorweld.backends.cpu.target import CACHE_LINE, Target
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import Axis, Index, Lookup, extents, flatten
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Size, ceil_div, product, substitute
from tensorweld.kernel.layout import Layouts
from tensorweld.kernel.stage import Kernel, Stage


class Register(Atom):
    """An integer that a schedule provides, for use in offsets."""

    def __init__(self, name: str) -> None:
        self.key = f"${name}"


ROW = Register("row")
"""The current row, counted from the start of the tile buffer."""
ORIGIN = Register("origin")
LANE = Register("lane")
NEIGHBOUR = Register("neighbour")
"""The current row, among those whose windows were folded together."""


def round_up(size: Size, step: int) -> Size:
    return ceil_div(size, step) * step


def row_pitch(elements: Size, dtype: DType) -> Size:
    """Rows start on cache lines, and not a multiple of 1 kB apart, which would share cache sets."""
    if elements == 1:
        return 1
    line = CACHE_LINE // dtype.itemsize
    pitch = round_up(elements, line)
    return pitch + line if not isinstance(pitch, int) or pitch % (16 * line) == 0 else pitch


class Scratch(NamedTuple):
    """A stage's result within a row, outside the arena."""

    stage: Stage
    axes: tuple[Axis, ...]
    start: Size
    """In bytes: into the private scratch, or into the tile buffer for each row of its capacity."""
    pitch: Size | None = None
    """Elements from row to row in the tile buffer. None for the private scratch of one row."""
    lanes: int = 1
    """How many rows the private scratch interleaves."""
    neighbours: int = 1
    """How many rows it holds one after another."""

    @property
    def elements(self) -> Size:
        return product(extents(self.axes)) * self.lanes * self.neighbours

    def offset(self, index: Index) -> Size:
        inner = flatten((index[self.stage.axes.index(a)] for a in self.axes), extents(self.axes))
        if self.pitch is not None:
            return ROW.size * self.pitch + inner
        if self.neighbours > 1:
            return NEIGHBOUR.size * product(extents(self.axes)) + inner
        return inner * self.lanes + LANE.size if self.lanes > 1 else inner


class Packed(Protocol):
    """A constant in a layout of a schedule's own."""

    @property
    def source(self) -> Tensor: ...

    def offset(self, index: Index) -> Size: ...


class Traits(NamedTuple):
    """What is known of a kernel's values, besides their shapes."""

    narrow: Collection[Tensor] = ()
    """The constant weights and scales of products that a 16-bit float holds exactly."""
    sparse: Collection[Tensor] = ()
    """The products whose left side may be mostly zeros, and whose constants are finite."""
    tied: Mapping[Tensor, Packed] = {}
    """The codes that some product packs. Their other readers find them there too."""
    chunked: Collection[Tensor] = ()
    """The products that were cut along their depth, and read their right side where it lies."""
    banded: Collection[Tensor] = ()
    """The results of a kernel that a chain may start and stop at any row."""


@dataclass
class Storage:
    """Tensors with no entry in `scratch` are in memory, unless they stay in registers."""

    kernel: Kernel
    layouts: Layouts
    scratch: dict[Tensor, Scratch] = field(default_factory=dict)
    traits: Traits = field(default_factory=Traits)

    def inner_axes(self, stage: Stage) -> tuple[Axis, ...]:
        return self.layouts.in_memory_order(stage, self.kernel.inner_axes(stage))

    def offset(self, x: Tensor, index: Index) -> Size:
        place = self.scratch.get(x) or self.traits.tied.get(x)
        return place.offset(index) if place else self.layouts.offset(x, index)

    def keeps(self, x: Tensor) -> bool:
        return x in self.scratch or x in self.kernel.stored

    def with_scratch(self, more: Mapping[Tensor, Scratch]) -> Storage:
        return replace(self, scratch={**self.scratch, **more})


Operand: TypeAlias = Tensor | Packed | Size


class Sweep(NamedTuple):
    function: Function
    operands: tuple[Operand, ...]
    shape: SweepShape


class SweepCode:
    """A sweep being built. Operands are numbered by first use, so equal sweeps get equal text."""

    def __init__(self, target: Target, storage: Storage) -> None:
        self.code = Code(target, SWEEP_PARAMETERS)
        self.storage = storage
        self.frame, self._slots, self.private, self._tile, *numbers = self.code.parameters
        self.origin, self._capacity, self.row, self.row_end, self.column, self.column_end = numbers
        self.operands: dict[Operand, Value] = {}
        self.prefers_scalar_tails = False
        self._substituted: dict[tuple[Size | None, ...], Size] = {}
        self._written = {stage.tensor for stage in storage.kernel.stages}

    def substitute(self, size: Size, values: Mapping[Atom, Size]) -> Size:
        """Remembered, since the copies of an unrolled body differ only in their last bindings."""
        if isinstance(size, int) or size.atoms.keys().isdisjoint(values.keys()):
            return size
        if (known := self._substituted.get(key := (size, *map(values.get, size.atoms)))) is None:
            known = self._substituted[key] = substitute(size, values)
        return known

    def operand(self, operand: Operand) -> Value:
        if operand not in self.operands:
            code, type = self.code, INT64 if isinstance(operand, Size) else POINTER
            entry = code.offset(self._slots, len(self.operands), DType.INT32)
            word = code.offset(self.frame, code.load_once(entry, INT32), DType.INT64)
            self.operands[operand] = code.load_once(word, type)
        return self.operands[operand]

    def size(self, size: Size) -> Value:
        """A size that holds no loop variable."""
        return self.code.constant(size) if isinstance(size, int) else self.operand(size)

    def base(self, x: Tensor) -> Value:
        scratch = self.storage.scratch.get(x)
        if scratch is None:
            return self.operand(self.storage.traits.tied.get(x, x))
        if scratch.pitch is None:
            return self.code.offset(self.private, self.size(scratch.start))
        return self.code.offset(self._tile, self._capacity * self.operand(scratch.start))

    def finish(self, label: str, shape: SweepShape) -> Sweep:
        return Sweep(self.code.finish(label), tuple(self.operands), shape)

    def fail(self, lookup: Lookup, index: Value, extent: Value) -> None:
        """Note an index that is out of range."""
        words = {FAULT_INDEX: index, FAULT_EXTENT: extent, FAULT: self.code.constant(1)}
        for position, word in words.items():
            self.code.store(self.code.offset(self.frame, position, DType.INT64), word)

    def is_frozen(self, x: Tensor) -> bool:
        return x not in self._written
