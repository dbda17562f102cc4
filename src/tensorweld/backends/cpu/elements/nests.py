"""Shaping a loop nest to the memory that it walks: splitting, merging, and what to vectorise."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from tensorweld.backends.cpu.elements.access import LONGEST_SHUFFLED_STRIDE
from tensorweld.backends.cpu.elements.storage import Storage
from tensorweld.fusion.cost import GATHER_COST, MASKED_COST
from tensorweld.ir.element import Axis, Expr, Guard, Load, Lookup, extents, spread_over
from tensorweld.ir.size import (
    Atom,
    FloorDiv,
    Size,
    as_atom,
    atoms_of,
    ceil_div,
    key_of,
    product,
    provably_at_most,
    split_linear,
    substitute,
)
from tensorweld.kernel.traverse import lookups_in, sizes_in, walk
from tensorweld.kernel.typical import Typical

_WIDEST_RIM, _SHORTEST_RIMMED = 16, 128


class Role(Enum):
    ADDRESS = auto()
    MARGIN = auto()
    DATA = auto()
    EXTENT = auto()
    """Of an inner loop, so it must be the same in every lane."""


_ROLES = {Load: Role.ADDRESS, Guard: Role.MARGIN}


class Probe(NamedTuple):
    """An integer that a loop's body computes."""

    size: Size
    role: Role = Role.ADDRESS


class Opaque(Atom):
    """Stands for a lookup while loops are shaped, showing what it depends on."""

    def __init__(self, *operands: Size) -> None:
        self.operands = operands
        self.key = f"opaque({','.join(map(key_of, operands))})"

    def rebuild(self, *operands: Size) -> Size:
        return Opaque(*operands).size


def probes_of(storage: Storage, roots: Iterable[Expr]) -> list[Probe]:
    def integers(expr: Expr) -> Sequence[Size]:
        if isinstance(expr, Load):
            return [storage.offset(expr.tensor, expr.index)]
        return sizes_in(expr)

    def stand_in(lookup: Lookup) -> Size:
        """Lookups behind it are blank, or a chain of gathers would double its length each time."""
        behind = [size for expr in walk(lookup.source) for size in integers(expr)]
        blanks: dict[Atom, Size] = dict.fromkeys(lookups_in(behind), Opaque().size)
        return Opaque(*{substitute(size, blanks): None for size in behind}).size

    probes = [
        Probe(size, _ROLES.get(type(expr), Role.DATA))
        for expr in walk(*roots)
        for size in integers(expr)
    ]
    lookups = dict.fromkeys(lookups_in(probe.size for probe in probes))
    return bound(probes, {lookup: stand_in(lookup) for lookup in lookups})


def bound(probes: Iterable[Probe], *bindings: Mapping[Atom, Size]) -> list[Probe]:
    result = list(probes)
    for binding in bindings:
        result = [probe._replace(size=substitute(probe.size, binding)) for probe in result]
    return result


class Nest(NamedTuple):
    axes: tuple[Axis, ...]
    bindings: tuple[Mapping[Atom, Size], ...]
    """From the axes that it was made from, to its own."""


def shape_nest(axes: Sequence[Axis], probes: Iterable[Probe]) -> Nest:
    """The same points in the same order, in few loops and with few divisions.

    An axis that the body divides is split, and neighbours that it walks as one are merged.
    """
    loops, sizes = list(axes), list({probe.size: None for probe in probes})
    bindings: list[Mapping[Atom, Size]] = []
    position = 0
    while position < len(loops):
        axis = loops[position]
        divisor = _divisor_of(axis, sizes)
        # A short innermost loop would leave vectors nearly empty, which costs more than dividing.
        if divisor is None or (axis is loops[-1] and divisor in range(LONGEST_SHUFFLED_STRIDE + 1)):
            position += 1
            continue
        outer, inner = Axis(f"{axis.name}o", axis.extent // divisor), Axis(f"{axis.name}i", divisor)
        bindings.append({axis: outer.size * divisor + inner.size})
        sizes = [substitute(size, bindings[-1]) for size in sizes]
        loops[position : position + 1] = outer, inner
    for position in reversed(range(len(loops) - 1)):
        pair = loops[position : position + 2]
        merged = Axis(f"{pair[0].name}m", product(extents(pair)))
        binding = spread_over(pair, merged.size)
        trial = [substitute(size, binding) for size in sizes]
        if not any(merged in atoms_of(x.operands[0]) for x in _quotients(trial)):
            loops[position : position + 2], sizes = [merged], trial
            bindings.append(binding)
    return Nest(tuple(loops), tuple(bindings))


def _quotients(sizes: Iterable[Size]) -> list[FloorDiv]:
    return [atom for size in sizes for atom in atoms_of(size) if isinstance(atom, FloorDiv)]


def _divisor_of(axis: Axis, sizes: list[Size]) -> Size | None:
    for quotient in _quotients(sizes):
        dividend, divisor = quotient.operands
        if as_atom(dividend) == axis and divisor != axis.extent and axis.extent % divisor == 0:
            return divisor
    return None


def rim_of(axis: Axis, probes: Iterable[Probe]) -> tuple[int, int]:
    """How far from each end of a long axis the guards change, as for a padded or rolled array."""
    head = foot = 0
    for probe in probes:
        step, rest = split_linear(probe.size, axis)
        if probe.role is Role.MARGIN and isinstance(step, int) and step:
            change = ceil_div(-rest, step) if step > 0 else rest // -step + 1
            if isinstance(change, int) and change <= _WIDEST_RIM:
                head = max(head, change)
            elif isinstance(left := axis.extent - change, int) and left <= _WIDEST_RIM:
                foot = max(foot, left)
    return (0, 0) if provably_at_most(axis.extent, _SHORTEST_RIMMED) else (head, foot)


def vector_cost(
    axis: Axis | None, probes: Sequence[Probe], operations: int, lanes: int, typical: Typical
) -> float:
    """Instructions for each point, if the body runs in vectors along `axis`."""
    if axis is None:
        return operations
    if any(x.role is Role.EXTENT and axis in atoms_of(x.size) for x in probes):
        return float("inf")
    extent = max(typical(axis.extent), 1)
    addresses = [x.size for x in probes if x.role is Role.ADDRESS]
    cost = operations + sum(_access_cost(offset, axis) for offset in addresses)
    if isinstance(axis.extent, int) and 2 * extent <= lanes:  # Every access is under a mask.
        cost += MASKED_COST * sum(axis in atoms_of(offset) for offset in addresses)
    return cost * -(-extent // lanes) / extent


def _access_cost(offset: Size, axis: Axis) -> int:
    step, rest = split_linear(offset, axis)
    if axis in atoms_of(rest) or not isinstance(step, int) or abs(step) > LONGEST_SHUFFLED_STRIDE:
        return GATHER_COST
    return 0 if step in (0, 1) else 2 * abs(step)
