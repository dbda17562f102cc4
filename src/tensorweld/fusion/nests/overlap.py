"""Whether a statement can write to an array while it reads it."""

from collections.abc import Sequence

from tensorweld.fusion.nests.ranges import Ranges
from tensorweld.ir.element import Axis, Load, Position, flatten
from tensorweld.ir.size import Atom, Size, substitute
from tensorweld.kernel.traverse import axes_in, lookups_in


def offset_of(load: Load) -> Size:
    return flatten(load.index, load.tensor.shape)


def keeps_clear(
    read: Load, write: Load, axes: Sequence[Axis], is_distinct: bool, ranges: Ranges
) -> bool:
    """Does no point of `axes` read what another one writes?"""
    if is_distinct and offset_of(read) == offset_of(write):
        return True
    if read.tensor.shape != write.tensor.shape:
        return False
    pairs = list(zip(read.index, write.index, strict=True))
    # Two rows, say, are either apart or the same, and then each point reads its own element.
    if is_distinct and all(a == b or not axes_in(Position(a), Position(b)) for a, b in pairs):
        return True
    others = [Axis(f"{axis.name}'", axis.extent) for axis in axes]
    elsewhere: dict[Atom, Size] = {x: other.size for x, other in zip(axes, others, strict=True)}
    gaps = (substitute(a, elsewhere) - b for a, b in pairs if not lookups_in([a, b]))
    return any(ranges.proves(sign * gap - 1, [*axes, *others]) for gap in gaps for sign in (1, -1))
