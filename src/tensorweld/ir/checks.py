"""Conditions on sizes that could not be proved, and so are checked at the call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensorweld.errors import InputError, ModelError
from tensorweld.ir.provenance import current_origin
from tensorweld.ir.size import Size, evaluate, key_of, provably_at_most, symbols_of


class SizeMismatch(InputError, ValueError):
    """The sizes of a call fail a check. A front end may answer by specialising on them."""

    check: "Check | None" = None


@dataclass(frozen=True)
class Check:
    """`left == right` if `equal`, and otherwise `left <= right`."""

    left: Size
    right: Size
    equal: bool
    subject: str = field(compare=False)
    origin: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.left} {'==' if self.equal else '<='} {self.right}"

    @property
    def symbols(self) -> list[str]:
        return symbols_of(self.left, self.right)

    def holds(self, symbols: Mapping[str, int]) -> bool:
        left, right = evaluate(self.left, symbols), evaluate(self.right, symbols)
        return left == right if self.equal else left <= right

    def enforce(self, symbols: Mapping[str, int]) -> None:
        if not self.holds(symbols):
            raise self.mismatch(symbols)

    def mismatch(self, symbols: Mapping[str, int]) -> SizeMismatch:
        values = " and ".join(f"{name} is {symbols[name]}" for name in self.symbols)
        where = f" at {self.origin}" if self.origin else ""
        error = SizeMismatch(f"{values}, but the program needs {self}{where}: {self.subject}.")
        error.check = self
        return error


_collected: ContextVar[list[Check]] = ContextVar("checks")


@contextmanager
def collecting_checks() -> Iterator[list[Check]]:
    """Gather what `require_*` cannot prove. Type rules run inside one of their own."""
    checks: list[Check] = []
    token = _collected.set(checks)
    try:
        yield checks
    finally:
        _collected.reset(token)


def require_equal(left: Size, right: Size, subject: str) -> Size:
    """Insist that two sizes agree, and give the simpler of them."""
    if left == right:
        return left
    if provably_at_most(left + 1, right) or provably_at_most(right + 1, left):
        raise ModelError(f"{subject}, but {left} is not {right}")
    _collected.get().append(Check(left, right, True, subject, current_origin()))
    return min(left, right, key=lambda size: (not isinstance(size, int), len(key_of(size))))


def require_at_most(left: Size, right: Size, subject: str) -> None:
    if provably_at_most(left, right):
        return
    if provably_at_most(right + 1, left):
        raise ModelError(f"{subject}, but {left} is more than {right}")
    _collected.get().append(Check(left, right, False, subject, current_origin()))
