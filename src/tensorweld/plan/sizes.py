"""Binds a graph's symbols to the shapes of a call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

from tensorweld.ir.checks import Check
from tensorweld.ir.interpreter import bind_sizes, enforce_known
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Min, Poly, Symbol


class BoundSizes(NamedTuple):
    values: dict[str, int]
    waiting: list[Check]
    """The checks on sizes that only a host step will tell."""


class SizeBinder:
    def __init__(self, inputs: Sequence[Tensor], checks: Sequence[Check]) -> None:
        first_alike = {x.shape: x for x in reversed(inputs)}
        self._kinds, self._checks = [first_alike[x.shape] for x in inputs], checks
        self._inputs = inputs

    def __call__(
        self, shapes: Iterable[tuple[int, ...]], outer: Iterable[tuple[str, int]] = ()
    ) -> BoundSizes:
        """Raises `SizeMismatch` if the shapes do not fit. `outer` are an enclosing graph's."""
        # A decoder has dozens of inputs that are alike, and one of them can stand for all.
        pairs = list(zip(self._kinds, shapes, strict=True))
        distinct = dict(zip(pairs[::-1], self._inputs[::-1], strict=True))
        sizes, first = dict(outer), [(distinct[pair], pair[1]) for pair in dict.fromkeys(pairs)]
        bind_sizes([x for x, _ in first], [tuple(shape) for _, shape in first], sizes)
        return BoundSizes(sizes, enforce_known(self._checks, sizes))


def evaluator_of(sizes: Any, symbols: Sequence[str]) -> Callable[..., Any]:
    """From the symbols' values to those of nested lists of sizes, as one Python function.

    A decoder binds new sizes for every token, and `evaluate` would take a tenth of its time.
    """
    names: dict[Atom, str] = {Symbol(name): f"v{n}" for n, name in enumerate(symbols)}
    lines = [f"def evaluate({', '.join(names.values())}):"]

    def name_of(atom: Atom) -> str:
        if atom not in names:
            left, right = map(spelled, atom.operands)
            text = f"min({left}, {right})" if isinstance(atom, Min) else f"{left} // ({right} or 1)"
            lines.append(f" {names.setdefault(atom, f'v{len(names)}')} = {text}")
        return names[atom]

    def spelled(size: Any) -> str:
        if isinstance(size, Poly):
            terms = ["*".join([str(n), *map(name_of, atoms)]) for atoms, n in size.terms.items()]
            return f"sum([{', '.join(terms)}])" if terms[8:] else f"({'+'.join(terms)})"
        return str(int(size)) if isinstance(size, int) else f"[{', '.join(map(spelled, size))}]"

    result, scope = spelled(sizes), dict[str, Any]()
    exec("\n".join([*lines, f" return {result}"]), scope)
    return cast(Callable[..., Any], scope["evaluate"])
