"""Stages as a nest's statements, each given a register or a home in memory."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from tensorweld.fusion.nests.overlap import keeps_clear, offset_of
from tensorweld.fusion.nests.ranges import Ranges
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import DType
from tensorweld.ir.element import (
    Apply,
    Axis,
    Contract,
    Expr,
    Guard,
    Literal,
    Load,
    Position,
    Scatter,
    Sort,
    axes_over,
    extents,
    lookup,
    positions,
)
from tensorweld.ir.node import Node, Tensor, TensorType
from tensorweld.ir.size import Shape, Size, maximum, terms_of
from tensorweld.kernel.nest import Copy, Statement, size_of
from tensorweld.kernel.stage import Stage
from tensorweld.kernel.traverse import Rebuilder, axes_in, loads_in, lookups_in, walk
from tensorweld.ops.matmul import sum_of_products

_ON_SIZES = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class NoNest(Exception):
    """The loop or branch needs Python, or ordinary kernels."""


def element_of(x: Tensor) -> Load:
    return Load(x, positions(axes_over(x.shape, "i")))


@dataclass
class Places:
    """Where all the tensors of a nest are."""

    homes: dict[Tensor, Tensor] = field(default_factory=dict)
    scalars: dict[Tensor, Expr] = field(default_factory=dict)
    """Those that are only another name for a register, a number or a size."""
    temporaries: list[Tensor] = field(default_factory=list)
    sorted_lengths: list[Tensor] = field(default_factory=list)

    def scalar(self, x: Tensor) -> Expr:
        if x.scalar is not None:
            return Literal(x.scalar, x.dtype)
        if x.node and x.node.op.name == "size":
            return Position(x.node.attrs["size"])
        return self.scalars.get(x) or element_of(x)

    def home(self, x: Tensor) -> Tensor:
        return self.homes.setdefault(x, x) if x.value is not None else self.homes[x]


class Statements:
    """A block in the making. It may write over the tensors that it owns, once they are spent."""

    def __init__(self, places: Places, ranges: Ranges, owned: Sequence[Tensor] = ()) -> None:
        self.places, self.ranges, self.owned = places, ranges, set(owned)
        self.lines: list[Statement] = []
        self.is_spent: Callable[[Tensor], bool] = lambda x: False

    def may_take(self, x: Tensor) -> bool:
        return x in self.owned and self.is_spent(x)

    def house(self, x: Tensor, home: Tensor | None = None) -> Tensor:
        if home is None:
            home = Tensor(TensorType(x.dtype, self._room(x.shape)))
            self.places.temporaries.append(home)
        self.places.homes[x] = home
        self.owned.add(x)
        return home

    def copy(self, x: Tensor, home: Tensor | None = None) -> Tensor:
        """The home of a new copy of an array."""
        self.places.home(x)
        home = self.house(new := Tensor(x.type), home)
        self.lines.append(Copy(Stage(new, axes_over(x.shape, "i"), element_of(x), ())))
        return home

    def store(self, value: Expr, like: Tensor) -> Tensor:
        """The home of a register's value, once it is in memory."""
        home = self.house(new := Tensor(like.type))
        self.lines.append(Stage(new, axes_over(like.shape, "i"), value, ()))
        return home

    def add(self, stage: Stage) -> None:
        body = _Resolver(self.places, self.ranges).body(stage.body)
        if isinstance(body, Contract):
            body = sum_of_products(body.over, body.left, body.right, stage.tensor.dtype.widened)
        elif isinstance(body, Sort):
            length = self._room((stage.axes[body.axis].extent,))
            self.places.sorted_lengths.append(Tensor(TensorType(DType.INT64, length)))
        stage, x = replace(stage, body=body), stage.tensor
        for each in stage.reads:
            if each.value is not None:
                self.places.home(each)
        if isinstance(body, Scatter):
            self._scatter(stage, body)
        elif x.size != 1:
            self._array(stage)
        elif self._is_mere_name(body):
            self.places.scalars[x] = body
        elif isinstance(body, Expr) or stage.over:
            self.lines.append(stage)
        else:  # A scan or a sort writes from within its loop.
            self._through_memory(stage, self._array)

    def _is_mere_name(self, body: object) -> TypeGuard[Expr]:
        if isinstance(body, Position):
            return not lookups_in([body.value])
        is_register = isinstance(body, Load) and body.tensor not in self.places.homes
        return is_register or isinstance(body, Literal)

    def _room(self, shape: Shape) -> Shape:
        room = []
        for size in shape:
            if (highest := self.ranges.highest(size)) is None:
                raise NoNest
            room.append(size if highest == size else maximum(highest, 0))
            if not self.ranges.proves(room[-1] - size):  # A slice that bounds it may come later.
                self.lines.append(Check(size, room[-1], False, "a slice must fit its source", ""))
        return tuple(room)

    def _through_memory(self, stage: Stage, add: Callable[[Stage], None]) -> None:
        cell = Tensor(stage.tensor.type)
        add(replace(stage, tensor=cell))
        self.lines.append(replace(stage, body=element_of(cell), nodes=()))

    def _array(self, stage: Stage, besides: Sequence[Tensor] = ()) -> None:
        x, own = stage.tensor, element_of(stage.tensor)
        if (old := self._same_bytes(stage.body, own)) is not None and old not in besides:
            self.house(x, self.places.homes[old])
            return
        for old in stage.reads if stage.is_map else ():
            if old.type != x.type or old in besides or not self.may_take(old):
                continue
            clashes = self._clashes(stage.loads, old, own, stage.axes, is_distinct=True)
            if (apart := self._reading_ahead(stage, clashes, stage.axes)) is not None:
                self.house(x, self.places.homes[old])
                self.lines.append(apart)
                return
        self.house(x)
        self.lines.append(stage)

    def _same_bytes(self, body: object, own: Load) -> Tensor | None:
        """The spent array that a stage would only copy."""
        if isinstance(body, Load) and self.may_take(old := body.tensor):
            return (
                old if old.size == own.tensor.size and offset_of(body) == offset_of(own) else None
            )
        return None

    def _scatter(self, stage: Stage, body: Scatter) -> None:
        x = stage.tensor
        if body.kept:
            raise NoNest
        if x.size == 1 and x.node:
            return self._through_memory(stage, lambda each: self._scatter(each, body))
        target = Load(x, body.target.index)
        is_distinct = all(a in stage.independent_axes or a.extent == 1 for a in body.over)
        body = replace(body, target=target, is_distinct=is_distinct)
        updating = replace(stage, body=replace(body, base=Literal(0, x.dtype)))
        old = self._same_bytes(body.base, element_of(x))
        has_points = any(axis.extent != 1 for axis in body.over)
        indexes_itself = has_points and any(y.tensor is old for y in loads_in(target)[1:])
        if old is not None and not indexes_itself:
            self.house(x, self.places.homes[old])
            loads = loads_in(body.value) if has_points else []
            if clashes := self._clashes(loads, old, target, body.over, is_distinct):
                apart = self._reading_ahead(updating, clashes, body.over)
                updating = apart or self._computing_ahead(updating)
        else:
            self._array(replace(stage, body=body.base), besides=updating.reads)
        return self.lines.append(updating)

    def _clashes(
        self, loads: list[Load], old: Tensor, write: Load, axes: Sequence[Axis], is_distinct: bool
    ) -> list[Load]:
        own = (load for load in loads if load.tensor is old)
        return [x for x in own if not keeps_clear(x, write, axes, is_distinct, self.ranges)]

    def _reading_ahead(self, stage: Stage, loads: list[Load], axes: Sequence[Axis]) -> Stage | None:
        """The stage on copies of these loads, if they are smaller than it, as a row of a matrix."""
        real = [axis for axis in axes if axis.extent != 1]
        guarded = walk(*(x for x in stage.expressions if isinstance(x, Guard)))
        spans = {load: [axis for axis in real if axis in axes_in(load)] for load in loads}
        if any(x in guarded or lookups_in(x.index) or spans[x] == real for x in loads):
            return None
        copies = {x: self._ahead(x, span, stage.nodes) for x, span in spans.items()}
        return replace(stage, body=Rebuilder(expand=copies.get).body(stage.body))

    def _computing_ahead(self, stage: Stage) -> Stage:
        body = stage.body
        assert isinstance(body, Scatter)
        value = self._ahead(body.value, body.over, stage.nodes)
        return replace(stage, body=replace(body, value=value))

    def _ahead(self, value: Expr, axes: Sequence[Axis], nodes: tuple[Node, ...]) -> Load:
        x = Tensor(TensorType(value.dtype, extents(axes)))
        if x.size != 1:
            self.house(x)
        self.lines.append(Stage(x, tuple(axes), value, nodes))
        return Load(x, positions(axes))


class _Resolver(Rebuilder):
    """Gives each register one name, and finds the sizes among integers and indices."""

    def __init__(self, places: Places, ranges: Ranges) -> None:
        super().__init__(expand=self._named)
        self._places, self._ranges = places, ranges

    def _named(self, load: Load) -> Expr | None:
        x = load.tensor
        is_plain = x not in self._places.scalars and x.value is None and not any(load.index)
        return None if x.size != 1 or is_plain else self._places.scalar(x)

    def look_up(self, source: Expr, extent: Size, clamp: bool) -> Size:
        if (known := size_of(source)) is not None:
            proves, axes = self._ranges.proves, axes_in(source)
            for index in (known,) if clamp else (known, known + extent):
                if proves(index, axes) and proves(extent - 1 - index, axes):
                    return index
        return lookup(source, extent, clamp)

    def expr(self, expr: Expr) -> Expr:
        result = super().expr(expr)
        if isinstance(result, Apply) and result.op.name in _ON_SIZES:
            left, right = map(size_of, result.operands)
            if left is not None and right is not None and _is_slight(left, right):
                return Position(_ON_SIZES[result.op.name](left, right))
        return result


def _is_slight(*sizes: Size) -> bool:
    """Sizes are exact, and integers wrap, so the two agree only far from 64 bits."""
    terms = [term for size in sizes for term in terms_of(size).items()]
    return sum(len(atoms) for atoms, _ in terms) <= 2 and all(abs(c) < 1 << 15 for _, c in terms)
