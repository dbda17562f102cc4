"""The body of a loop or the arm of a branch, while it is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorweld.ir.element import Axis
from tensorweld.ir.node import Kind, Tensor
from tensorweld.ir.size import (
    Atom,
    Size,
    Symbol,
    atoms_of,
    provably_nonnegative,
    split_linear,
    substitute,
)
from tensorweld.ir.verifier import defined_symbols


class Borrowed(NamedTuple):
    """An array from outside, with its value there and its first value inside."""

    array: Any
    outer: Tensor
    inner: Tensor


class Scope:
    """The function's own body is the scope with no parent."""

    def __init__(self, parent: Scope | None, repeats: bool = False) -> None:
        self.parent, self._repeats = parent, repeats
        self.counters: dict[str, Size] = dict(parent.counters) if parent else {}
        """The symbol of each enclosing loop's trip number, outermost first, and its trips."""
        self.unrolled: int = parent.unrolled if parent else 1
        """How many times over the enclosing loops are being unrolled."""
        self.size_sources: list[Tensor] = []
        self.borrowed: dict[int, Borrowed] = {}
        self.is_closed = False

    @property
    def symbols(self) -> set[str]:
        """Those that it and the scopes around it define."""
        hosts = (x.node for x in self.size_sources if x.node and x.node.op.kind is Kind.HOST)
        own = set(defined_symbols(x for node in hosts for x in node.outputs))
        return own | self.parent.symbols if self.parent else own

    def borrow(self, array: Any) -> None:
        """A later trip may find other contents in the array, so there it becomes a parameter."""
        assert self.parent
        if array.scope is not self.parent:
            self.parent.borrow(array)
        outer = array.exchange(None, self)
        inner = Tensor(outer.type) if self._repeats else outer
        array.exchange(inner, self)
        self.borrowed[id(array)] = Borrowed(array, outer, inner)

    def close(self) -> dict[int, Tensor]:
        """Give the arrays back as they were. Tells the last value of each that was written to."""
        self.is_closed = True
        last = {key: x.array.exchange(x.outer, self.parent) for key, x in self.borrowed.items()}
        return {key: x for key, x in last.items() if x is not self.borrowed[key].inner}

    def worst_cases(self, margin: Size, always: Callable[[Size], bool]) -> Iterator[Size]:
        """Sizes free of trip numbers, any of which being >= 0 shows that `margin` always is."""
        # Inside a loop, its count is at least one.
        for case in (margin, *(margin - (trips - 1) for trips in self.counters.values())):
            for name, trips in reversed(self.counters.items()):
                if (counter := Symbol(name)) in atoms_of(case):
                    factor, rest = split_linear(case, counter)
                    if counter in atoms_of(factor) or counter in atoms_of(rest):
                        break
                    if always(factor):
                        case = rest
                    elif always(-factor):
                        case = rest + factor * (trips - 1)
            yield case
            if not any(Symbol(name) in atoms_of(margin) for name in self.counters):
                return
        axes: dict[Atom, Size] = {}
        for name, trips in self.counters.items():
            axes[Symbol(name)] = Axis(name, substitute(trips, axes)).size
        if provably_nonnegative(substitute(margin, axes)):
            yield 0
