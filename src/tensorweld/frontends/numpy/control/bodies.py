"""Tracing a body once, in a way that can be taken back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any, NamedTuple, cast

import numpy as np

from tensorweld.frontends.numpy.captures.snapshot import Snapshot
from tensorweld.frontends.numpy.syntax.source import cells_of
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.kinds import Kind, kind_of
from tensorweld.frontends.numpy.tracing.scope import Scope
from tensorweld.frontends.numpy.tracing.trace import Impure, active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ir.checks import collecting_checks
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Tensor, constant, next_serial
from tensorweld.ir.size import symbols_of
from tensorweld.ops import control


class Absent(Enum):
    UNBOUND = auto()
    """Passed for a variable that has no value yet, to a piece of a function that has breaks."""
    NOTHING = auto()
    """The result of a function that has not returned yet. Any value can stand for it."""


class Variables:
    """Those that some bodies assign. `assigned` tells whether each is read afterwards.

    One that no single kind of value can stand for is left unbound, so that only a read of it fails.
    """

    def __init__(self, bodies: Sequence[Callable[..., Any]], assigned: Mapping[str, bool]) -> None:
        functions = (getattr(body, "func", body) for body in bodies)
        cells = {name: cell for x in functions for name, cell in cells_of(x).items()}
        self._cells = {name: cells[name] for name in assigned}
        self._bodies, self.live = bodies, [name for name in assigned if assigned[name]]

    def read(self) -> dict[str, Any]:
        """Those that are bound."""
        values = {}
        for name, cell in self._cells.items():
            with suppress(ValueError):
                values[name] = cell.cell_contents
        return values

    def write(self, values: Mapping[str, Any]) -> None:
        """The others become unbound."""
        for name, cell in self._cells.items():
            cell.cell_contents = values.get(name)
            if name not in values:
                del cell.cell_contents

    def snapshot(self) -> Snapshot:
        """Of all else that the bodies can change."""
        return Snapshot([*self._bodies, *self.read().values()], list(self._cells.values()))


class Leaf(NamedTuple):
    """A value as it is at one point, since an array's contents change."""

    value: Any
    kind: Kind | None
    contents: Any
    memories: tuple[Tracer, ...]
    """The arrays whose memory it may lie in."""

    @staticmethod
    def of(value: Any) -> Leaf:
        kind = kind_of(value)
        if type(value) is not Tracer:
            is_array = kind and isinstance(value, np.ndarray)
            return Leaf(value, kind, value, (_deputy_of(value),) if is_array else ())
        memories = () if value.is_scalar else (value.root, *value.root.twins)
        return Leaf(value, kind, value.tensor, memories)

    def as_tensor(self, kind: Kind) -> Tensor:
        return kind.zeros() if self.contents is None else kind.tensor(self.contents)


def _deputy_of(array: Any) -> Tracer:
    """Stands for an ordinary array as a twin. A write to it or to its twin stops the trace."""
    trace = active_trace()
    owner = array.base if isinstance(array.base, np.ndarray) else array
    if id(owner) not in trace.deputies:
        deputy, contents = Tracer(constant(False)), owner.tobytes()
        while deputy.scope.parent:
            deputy.scope = deputy.scope.parent

        def watch() -> None:
            if deputy.is_spoilt or (deputy.twins and owner.tobytes() != contents):
                raise trace.refuse(hints.ambiguous())

        trace.deputies[id(owner)] = deputy, watch
    return cast("Tracer", trace.deputies[id(owner)][0])


class Frozen(NamedTuple):
    value: Any
    structure: tree.Structure
    leaves: list[Leaf]

    @staticmethod
    def of(value: Any) -> Frozen:
        leaves: list[Any] = []
        return Frozen(value, tree.flatten(value, leaves, records=True), list(map(Leaf.of, leaves)))

    def blank(self) -> Frozen:
        """A value of the same form, which nothing will read."""
        leaves = [Leaf(object(), x.kind, None, ()) if x.kind else x for x in self.leaves]
        return Frozen(None, self.structure, leaves)


def is_same(a: Any, b: Any) -> bool:
    plain = type(a) is type(b) and type(a) in (bool, int, float, str, slice, range)
    return a is b or (plain and repr(a) == repr(b))


def entangle(array: Any, others: Sequence[Tracer]) -> None:
    """`array` was made as a copy, where Python may have one of the others itself."""
    for other in {id(x): x for x in others if x is not array and not x.scope.is_closed}.values():
        array.twins.append(other)
        other.twins.append(array)


def forbid_changes(*containers: Any) -> None:
    """One of them was rebuilt, where Python may have another itself."""
    trace = active_trace()
    if not all(map(_is_immutable, containers)):
        snapshot = Snapshot(containers)

        def watch() -> None:
            if snapshot.change():
                raise trace.refuse("this changes a list or dict that a branch or a loop chose.")

        trace.watches.append(watch)


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return tree.flatten(value, [], records=True) is None


class Body:
    """After `tracing`, variables, objects and arrays are as they were before."""

    def __init__(self, variables: Variables, repeats: bool) -> None:
        self.trace, self._variables = active_trace(), variables
        self.scope = Scope(self.trace.scope, repeats)
        self.written: dict[int, Tensor] = {}
        """The last value of each array from outside that it wrote to."""
        self.spoilt: list[Tracer] = []

    @contextmanager
    def tracing(self) -> Iterator[None]:
        trace, outer, variables = self.trace, self.trace.scope, self._variables
        before, snapshot = variables.read(), variables.snapshot()
        if snapshot.is_partial:
            raise trace.refuse("a loop or a branch here can reach an iterator or a generator.")
        trace.scope, self._since, watches = self.scope, next_serial(), len(trace.watches)
        try:
            with collecting_checks() as self._checks:
                yield
            if change := snapshot.change():
                raise trace.refuse(f"a loop or a branch here changes {change}.", Impure)
            for watch in trace.watches[watches:]:
                watch()
        finally:
            trace.scope = outer
            del trace.watches[watches:]
            self.spoilt = [x.array for x in self.scope.borrowed.values() if x.array.is_spoilt]
            for array in self.spoilt:
                array.is_spoilt = False
            self.written = self.scope.close()
            snapshot.restore()
            variables.write(before)

    def can_leave(self, kind: Kind | None) -> bool:
        """Whether the sizes mean something outside."""
        names = set(symbols_of(*kind.shape)) - self.trace.sizes.keys() if kind else None
        return names is not None and names.isdisjoint(self.scope.symbols - self.trace.scope.symbols)

    def draft(self, parameters: Sequence[Tensor], outputs: Sequence[Tensor]) -> control.Draft:
        sources = self.scope.size_sources
        return control.draft_since(self._since, parameters, outputs, self._checks, sources)

    def close(self, draft: control.Draft, captured: Sequence[Tensor]) -> Graph:
        graph = draft.close(captured)
        self.trace.assume(graph.checks, in_region=True)
        return graph

    @property
    def can_fail(self) -> bool:
        """Then it has to run even if nothing reads its results."""
        nodes = (x.node for x in self.scope.size_sources)
        return any(node and node.op.name != "measure" for node in nodes)
