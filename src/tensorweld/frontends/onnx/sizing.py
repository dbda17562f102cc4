"""The shapes that an import starts from, and the relations that the graph shows between them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.demands import Assumptions
from tensorweld.frontends.onnx.importer import import_graph
from tensorweld.frontends.onnx.source import SourceModel
from tensorweld.ir.checks import Check
from tensorweld.ir.graph import Graph
from tensorweld.ir.size import (
    Atom,
    Shape,
    Size,
    Symbol,
    atoms_of,
    provably_nonnegative,
    split_linear,
    substitute,
    symbols_of,
)

_MOST_ROUNDS = 4


def import_related(model: SourceModel, assumptions: Assumptions) -> Graph:
    """Import, and again with fewer symbols for as long as the graph equates some.

    Exporters give one size two names, or call a sum "past + 1". Kernels fuse only where sizes
    are spelled alike. The names are never parsed, because such text is often untrue.
    """
    graph = import_graph(model, assumptions)
    for _ in range(_MOST_ROUNDS):
        names = symbols_of(*(size for shape in assumptions.shapes.values() for size in shape))
        if not (solutions := _solve(graph.checks, names)):
            break
        assumptions = replace(assumptions, shapes=substitute_in(assumptions.shapes, solutions))
        try:
            graph = import_graph(model, assumptions)
        except ModelError:  # The equations contradict each other, so some size must be a 1.
            break
    return graph


def substitute_in(shapes: Mapping[str, Shape], values: Mapping[Atom, Size]) -> dict[str, Shape]:
    return {
        name: tuple(substitute(size, values) for size in shape) for name, shape in shapes.items()
    }


def _solve(checks: Iterable[Check], names: list[str]) -> dict[Atom, Size]:
    """Symbols as formulas of the others. Of two equal ones, the first to be declared stays."""
    solutions: dict[Atom, Size] = {}
    order = {name: position for position, name in enumerate(names)}
    for check in checks:
        if not check.equal or not all(name in order for name in check.symbols):
            continue
        difference = substitute(check.left - check.right, solutions)
        for name in sorted(symbols_of(difference), key=order.__getitem__, reverse=True):
            factor, rest = split_linear(difference, unknown := Symbol(name))
            value = -rest * factor
            if factor in (1, -1) and unknown not in atoms_of(rest) and provably_nonnegative(value):
                solutions = {k: substitute(v, {unknown: value}) for k, v in solutions.items()}
                solutions[unknown] = value
                break
    return solutions
