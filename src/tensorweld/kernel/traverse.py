"""Walking and rebuilding element expressions, the indices inside them included."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tensorweld.ir.element import (
    Accumulate,
    Apply,
    Axis,
    Body,
    Contract,
    Expr,
    Guard,
    Index,
    Load,
    Lookup,
    Position,
    Reduce,
    Scan,
    Scatter,
    Sort,
    guard,
    lookup,
)
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Atom, Size, atoms_of, substitute
from tensorweld.ops.checking import after_lookup


def expressions_of(body: Body) -> tuple[Expr, ...]:
    match body:
        case Contract():
            return body.left, body.right, *filter(None, [body.needed])
        case Scatter():
            return body.base, body.target, body.value, *filter(None, [body.kept])
        case Scan(factor=factor) if factor is not None:
            return body.value, factor
        case Reduce() | Accumulate() | Scan() | Sort():
            return (body.value,)
    return (body,)


def sizes_in(expr: Expr) -> tuple[Size, ...]:
    match expr:
        case Load():
            return expr.index
        case Guard():
            return expr.margins
        case Position():
            return (expr.value,)
    return ()


def lookups_in(sizes: Iterable[Size]) -> list[Lookup]:
    return [atom for size in sizes for atom in atoms_of(size) if isinstance(atom, Lookup)]


def walk(*roots: Expr) -> list[Expr]:
    """Every expression under the roots, once each."""
    found: dict[Expr, None] = {}
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        if expr in found:
            continue
        found[expr] = None
        if isinstance(expr, Apply):
            pending += reversed(expr.operands)
            continue
        if isinstance(expr, Guard):
            pending += (expr.outside, expr.inside)
        pending += [atom.source for atom in lookups_in(sizes_in(expr))]
    return list(found)


def loads_in(*roots: Expr) -> list[Load]:
    return [expr for expr in walk(*roots) if isinstance(expr, Load)]


def axes_in(*roots: Expr) -> set[Axis]:
    """The axes that the expressions vary with."""
    atoms = (atom for expr in walk(*roots) for size in sizes_in(expr) for atom in atoms_of(size))
    return {atom for atom in atoms if isinstance(atom, Axis)}


def _evaluating(checked: Lookup, expr: Expr) -> Expr:
    """A broadcast gives one value at any index, but an index out of range must still fail."""
    is_needed = checked in lookups_in(size for part in walk(expr) for size in sizes_in(part))
    return expr if is_needed else after_lookup(checked, expr)


class Rebuilder:
    """Copies expressions, putting `values` for atoms and what `expand` gives for loads."""

    def __init__(
        self,
        values: Mapping[Atom, Size] | None = None,
        expand: Callable[[Load], Expr | None] = lambda load: None,
    ) -> None:
        self._values = dict(values or {})
        self._expand = expand
        self._done: dict[Expr, Expr] = {}
        self._loads: dict[tuple[Tensor, Index], Load] = {}

    def size(self, size: Size) -> Size:
        for atom in lookups_in([size]):
            if atom not in self._values:
                self._values[atom] = self.look_up(self.expr(atom.source), atom.extent, atom.clamp)
        return substitute(size, self._values)

    def look_up(self, source: Expr, extent: Size, clamp: bool) -> Size:
        return lookup(source, extent, clamp)

    def expr(self, expr: Expr) -> Expr:
        if (result := self._done.get(expr)) is not None:
            return result
        match expr:
            case Apply():
                result = Apply(expr.op, tuple([self.expr(x) for x in expr.operands]), expr.dtype)
            case Load():
                result = self._load(expr)
            case Guard():
                margins = [self.size(margin) for margin in expr.margins]
                result = guard(margins, self.expr(expr.inside), self.expr(expr.outside))
            case Position():
                result = Position(self.size(expr.value))
            case _:
                result = expr
        self._done[expr] = result
        return result

    def _load(self, load: Load) -> Expr:
        if (expanded := self._expand(load)) is None:
            placed = self.place(load)
            return self._loads.setdefault((placed.tensor, placed.index), placed)
        new = [x.size for x in lookups_in(load.index) if not x.clamp and x not in self._values]
        result = self.expr(expanded)
        for checked in lookups_in(map(self.size, new)):
            result = _evaluating(checked, result)
        return result

    def place(self, load: Load) -> Load:
        return Load(load.tensor, tuple([self.size(i) for i in load.index]))

    def body(self, body: Body) -> Body:
        match body:
            case Contract():
                left, right = self.expr(body.left), self.expr(body.right)
                needed = body.needed and self.expr(body.needed)
                return replace(body, left=left, right=right, needed=needed)
            case Scatter():
                base, value = self.expr(body.base), self.expr(body.value)
                target, kept = self.place(body.target), body.kept and self.expr(body.kept)
                return replace(body, base=base, target=target, value=value, kept=kept)
            case Scan(factor=factor) if factor is not None:
                return replace(body, value=self.expr(body.value), factor=self.expr(factor))
            case Reduce() | Accumulate() | Scan() | Sort():
                return replace(body, value=self.expr(body.value))
        return self.expr(body)
