"""Triton source, a statement at a time. Each is written once, in the outermost loop that it can.

Every name in the source is made here, so none of a user's text reaches it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TypeAlias

from tensorweld.ir.dtype import DType

TileShape: TypeAlias = tuple[int, ...]
"""Rows and columns, or nothing for a scalar."""


@dataclass(frozen=True, order=True)
class Value:
    depth: int
    """How many loops it changes in."""
    shape: TileShape
    name: str
    dtype: DType = field(compare=False)
    needs: frozenset[Value] = field(default=frozenset(), compare=False)
    """Conditions that fail in the lanes that lie past the end of an axis that it varies along."""
    zero_unless: frozenset[Value] = field(default=frozenset(), compare=False)
    """It is known to be 0 wherever one of these conditions fails."""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def columns(self) -> int:
        return self.shape[1] if self.shape else 1


def shape_of(values: Iterable[Value]) -> TileShape:
    """The shape that they broadcast to."""
    return tuple(map(max, zip(*(x.shape for x in values if x.shape), strict=True)))


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype}"


@dataclass
class _Scope:
    trips: int
    lines: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)


class Code:
    def __init__(self, prefix: str) -> None:
        self._scopes = [_Scope(1)]
        self._names = (f"{prefix}{number}" for number in itertools.count())

    @property
    def lines(self) -> list[str]:
        return self._scopes[0].lines

    @property
    def trips(self) -> int:
        """How often the statements that are now being written will run, roughly."""
        return reduce(int.__mul__, (scope.trips for scope in self._scopes))

    def let(
        self, template: str, dtype: DType, *operands: Value, shape: TileShape | None = None
    ) -> Value:
        """A value that depends on nothing but the operands, which fill the template's braces."""
        depth = max((x.depth for x in operands), default=0)
        scope, text = self._scopes[depth], template.format(*(x.name for x in operands))
        if text not in scope.names:
            scope.names[text] = next(self._names)
            scope.lines.append(f"{scope.names[text]} = {text}")
        needs = frozenset[Value]().union(*(x.needs for x in operands))
        shape = shape_of(operands) if shape is None else shape
        return Value(depth, shape, scope.names[text], dtype, needs)

    def do(self, template: str, *operands: Value) -> None:
        """A statement with an effect, which stays where it is."""
        self._scopes[-1].lines.append(template.format(*(x.name for x in operands)))

    def here(self, x: Value) -> Value:
        """`x`, such that nothing made from it leaves the current loop."""
        return replace(x, depth=len(self._scopes) - 1)

    def all_of(self, conditions: Iterable[Value]) -> Value | None:
        ordered = sorted(conditions)
        if not ordered:
            return None
        return reduce(lambda x, y: self.let("{} & {}", DType.BOOL, x, y), ordered)

    def broadcast(self, x: Value, shape: TileShape) -> Value:
        if x.shape == shape:
            return x
        wide = self.let(f"tl.broadcast_to({{}}, {list(shape)})", x.dtype, x, shape=shape)
        return replace(wide, zero_unless=x.zero_unless)

    @contextmanager
    def loop(self, count: Value, trips: int) -> Iterator[Value]:
        counter, scope = next(self._names), _Scope(trips)
        self._scopes.append(scope)
        yield Value(len(self._scopes) - 1, (), counter, count.dtype)
        self._scopes.pop()
        self.do(f"for {counter} in range({count.name}):")
        self._scopes[-1].lines += [f"    {line}" for line in scope.lines]

    def carry(self, first: Sequence[Value], step: Callable[..., Sequence[Value]]) -> list[Value]:
        """Variables of the current loop: `step` gives their next values from those that they have.

        The results are their values once the loop has ended.
        """
        outer, depth = self._scopes[-2], len(self._scopes) - 1
        variables = [Value(depth, x.shape, next(self._names), x.dtype) for x in first]
        following = step(*variables)
        for variable, start, value in zip(variables, first, following, strict=True):
            outer.lines.append(f"{variable.name} = {start.name}")
            self.do("{} = {}", variable, value)
        pairs = zip(variables, following, strict=True)
        return [
            replace(x, depth=depth - 1, needs=frozenset(c for c in last.needs if c.depth < depth))
            for x, last in pairs
        ]

    @contextmanager
    def outside_loops(self, needed: Iterable[Value]) -> Iterator[None]:
        """Write ahead of the loops that none of `needed` changes in."""
        scopes = self._scopes
        self._scopes = scopes[: 1 + max((x.depth for x in needed), default=0)]
        yield
        self._scopes = scopes
