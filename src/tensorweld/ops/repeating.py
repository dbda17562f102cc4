"""Tensors that are made larger out of their own elements."""

from collections.abc import Sequence

from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Size, maximum, provably_at_most
from tensorweld.ops import indexing, maps, math, views
from tensorweld.ops.shapes import normalize_axis, replace_at

_THIN, _LONG = 16, 128
"""Borders up to this wide, on a long axis, are quicker as views than gathered."""


def repeat(x: Tensor, axis: int, times: Size) -> Tensor:
    """Each element `times` over, along an axis that counts from the front."""
    size = x.shape[axis]
    spaced = views.expand_dims(x, axis + 1)
    copies = views.broadcast_to(spaced, replace_at(x.shape, axis, size, times))
    return views.reshape(copies, replace_at(x.shape, axis, size * times))


def tile(x: Tensor, counts: Sequence[Size]) -> Tensor:
    """`np.tile`."""
    shape = (1,) * (len(counts) - x.rank) + x.shape
    pairs = list(zip((*[1] * (x.rank - len(counts)), *counts), shape, strict=True))
    spaced = views.reshape(x, [part for size in shape for part in (1, size)])
    copies = views.broadcast_to(spaced, [part for pair in pairs for part in pair])
    return views.reshape(copies, [count * size for count, size in pairs])


def pad_from_inside(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> Tensor:
    """`np.pad` along one axis, in the mode "edge", "wrap", "reflect" or "symmetric"."""
    if before == after == 0:
        return x
    size = x.shape[axis := normalize_axis(axis, x.rank)]
    are_thin = all(
        n in range(_THIN + 1)
        and (mode == "edge" or provably_at_most(n, size - (mode == "reflect")))
        for n in (before, after)
    )
    if are_thin and not provably_at_most(size, _LONG):
        return views.concat(_borders(x, axis, before, after, mode), axis)
    index = views.iota(before + size + after) - before
    if mode == "wrap":
        index = math.mod(index, size)
    elif mode != "edge":
        doubled = int(mode == "symmetric")  # Whether the mirror repeats the element at the end.
        period = maximum(2 * (size - 1 + doubled), 1)
        index = maps.fmod(maps.maximum(index, -doubled - index), period)
        index = maps.minimum(index, period - doubled - index)
    return indexing.take(x, index, axis, clamp=True)


def _borders(x: Tensor, axis: int, before: Size, after: Size, mode: str) -> list[Tensor]:
    """`x` between borders that are views of it, which cost nothing away from the ends."""
    last, skip = x.shape[axis] - 1, int(mode == "reflect")
    if mode == "edge":
        head, foot = (
            views.broadcast_to(views.narrow(x, axis, end, 1), replace_at(x.shape, axis, count))
            for end, count in ((0, before), (last, after))
        )
    elif mode == "wrap":
        head, foot = (
            views.narrow(x, axis, last + 1 - before, before),
            views.narrow(x, axis, 0, after),
        )
    else:
        head = views.narrow(x, axis, before - 1 + skip, before, -1)
        foot = views.narrow(x, axis, last - skip, after, -1)
    return [head, x, foot]
