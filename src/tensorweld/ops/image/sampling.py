"""Reading a tensor between its elements. Element `i` lies at the coordinate `i`.

Positions stay floats until the gather, which clamps them, so no coordinate can leave the buffer.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Shape, Size, maximum
from tensorweld.ops import indexing, maps, math, views
from tensorweld.ops.maps import cast, where

BORDERS = ("constant", "edge", "reflect", "symmetric", "wrap")
"""What lies beyond the ends of an axis, by the names that `np.pad` uses."""


class Tap(NamedTuple):
    """One of the elements along an axis that a sample blends."""

    position: Tensor
    weight: Tensor | None = None
    inside: Tensor | None = None
    """Where this is False, the border's constant stands in for the element."""
    idle: Tensor | None = None
    """Where this is True the weight is 0, and an element that is not finite must not spread."""


def transforming() -> AbstractContextManager[None]:
    """Mark the nodes built inside as a transform's, for the report."""
    return stamping(mark="transform_region")


def working_dtype(x: Tensor) -> DType:
    """The float that `x` is blended in."""
    return x.dtype.widened if x.dtype.is_float else DType.FLOAT32


def count_up(count: Size, dtype: DType) -> Tensor:
    """0, 1, ... as floats. x86 before AVX-512 converts only 32-bit integers a vector at a time."""
    return cast(cast(views.iota(count), DType.INT32), dtype)


def saturate(x: Tensor, dtype: DType) -> Tensor:
    """Convert to the nearest value of `dtype`. Ties go to even, and NaN becomes the integer 0."""
    if not dtype.is_integer or x.dtype in (dtype, DType.BOOL):
        return cast(x, dtype)
    if x.dtype.is_integer:
        low, high = max(dtype.lowest, x.dtype.lowest), min(dtype.highest, x.dtype.highest)
        return cast(maps.minimum(maps.maximum(x, low), high), dtype)
    x = maps.round(maps.widen(x))
    floor = where(x < 0, as_tensor(float(dtype.lowest), x.dtype), 0) if dtype.is_signed else 0
    x = where(x > float(dtype.lowest), x, floor)
    if dtype.bits <= 16:
        return cast(where(x < dtype.highest, x, dtype.highest), dtype)
    # The highest integer may not be a float, but the power of two above it is.
    return where(x < float(dtype.highest + 1), cast(x, dtype), dtype.highest)


def clamped_index(position: Tensor, size: Size) -> Tensor:
    """A whole float as an index into an axis of `size`. NaN becomes 0."""
    position = where(position > 0, position, 0)
    return cast(where(position < size - 1, position, size - 1), DType.INT32)


def brought_inside(position: Tensor, size: Size, border: str) -> Tensor:
    """A position, reflected or wrapped onto its axis. The other borders leave it to a clamp."""
    if border not in BORDERS:
        raise ModelError(f"the border {border!r} is not one of {', '.join(BORDERS)}")
    if border in ("constant", "edge"):
        return position
    period = {"reflect": maximum(2 * size - 2, 1), "symmetric": 2 * size, "wrap": size}[border]
    position = position - maps.floor(position / period) * period
    if border == "wrap":
        return position
    return maps.minimum(position, period - (border == "symmetric") - position)


def border_tap(position: Tensor, size: Size, border: str, weight: Tensor | None = None) -> Tap:
    """The tap for a whole float that may lie outside its axis."""
    inside = (position >= 0) & (position < size) if border == "constant" else None
    return Tap(clamped_index(brought_inside(position, size, border), size), weight, inside)


def triangle(distance: Tensor) -> Tensor:
    return maps.maximum(1 - maps.abs(distance), 0)


def cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic convolution kernel."""
    d = maps.abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return where(d <= 1, near, where(d >= 2, 0, far))


def taps_at(coordinate: Tensor, size: Size, mode: str, border: str) -> list[Tap]:
    """`mode` is "nearest", with ties to even, "linear" or "cubic"."""
    if mode == "nearest":
        return [border_tap(maps.round(coordinate), size, border)]
    low = maps.floor(coordinate)
    fraction = coordinate - low
    if mode == "linear":
        weights = {0: 1 - fraction, 1: fraction}
    elif mode == "cubic":
        weights = {step: cubic(fraction - step, -0.75) for step in range(-1, 3)}
    else:
        raise ModelError(f"the mode {mode!r} is not nearest, linear or cubic")
    return [
        border_tap(low + step if step else low, size, border, weight)
        for step, weight in weights.items()
    ]


def blend(
    x: Tensor,
    taps: Sequence[Sequence[Tap]],
    sources: indexing.Sources,
    shape: Shape,
    fill: Tensor | float = 0,
) -> Tensor:
    """The weighted sum of a gather for each combination of one tap from each indexed axis.

    Without weights the dtype is kept; with them the result has theirs.
    """
    weight = next((tap.weight for axis in taps for tap in axis if tap.weight is not None), None)

    def combine(chosen: tuple[Tap, ...]) -> Tensor:
        if len(chosen) == len(taps):
            value = indexing.gather(x, [tap.position for tap in chosen], sources, shape, clamp=True)
            value = value if weight is None else cast(value, weight.dtype)
            for tap in chosen:
                value = value if tap.inside is None else where(tap.inside, value, fill)
                if tap.idle is not None and x.dtype.is_float:
                    value = where(tap.idle & ~math.isfinite(value), 0, value)
            return value
        first, *others = taps[len(chosen)]
        total = combine((*chosen, first))
        if len(others) == 1 and not x.dtype.is_float and others[0].weight is not None:
            # Integers have no infinities to spoil the difference, which keeps flat areas exact.
            return maps.fma(combine((*chosen, others[0])) - total, others[0].weight, total)
        total = total if first.weight is None else total * first.weight
        for tap in others:
            assert tap.weight is not None
            total = maps.fma(combine((*chosen, tap)), tap.weight, total)
        return total

    return combine(())


def sample(
    x: Tensor,
    coordinates: Sequence[Tensor],
    sources: indexing.Sources,
    shape: Shape,
    mode: str = "linear",
    border: str = "constant",
    fill: Tensor | float = 0,
) -> Tensor:
    """`indexing.gather`, at coordinates that need not be whole."""
    sizes = [size for size, source in zip(x.shape, sources, strict=True) if source is None]
    taps = [taps_at(c, size, mode, border) for c, size in zip(coordinates, sizes, strict=True)]
    return blend(x, taps, sources, shape, fill)


def _folded(coordinate: Tensor, size: Size, border: str) -> Tensor:
    """The place on its axis that a coordinate stands for. On an end, its derivative is 0."""
    inside = brought_inside(coordinate, size, border)
    return where(inside <= 0, 0, where(inside >= size - 1, size - 1, inside))


def grid_sample(x: Tensor, grid: Tensor, mode: str, border: str, align_corners: bool) -> Tensor:
    """`[n, c, *sizes]` at the points of `[n, *out, rank]`: from -1 to 1, the last axis first."""
    rank = x.rank - 2
    if rank < 1 or grid.rank != x.rank or grid.shape[-1] != rank:
        raise ModelError(f"the grid {grid.type} does not hold points of the input {x.type}")
    with transforming():
        grid = cast(grid, max(working_dtype(x), working_dtype(grid), key=lambda t: t.bits))
        coordinates = []
        for axis, size in enumerate(x.shape[2:]):
            unit = views.move_axis(views.narrow(grid, -1, rank - 1 - axis, 1), -1, 1) + 1
            coordinates.append(unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2)
        if mode == "linear" and border in ("edge", "reflect", "symmetric"):
            pairs = zip(coordinates, x.shape[2:], strict=True)
            coordinates, border = [_folded(c, size, border) for c, size in pairs], "edge"
        shape = (*x.shape[:2], *grid.shape[1:-1])
        return cast(sample(x, coordinates, (0, 1, *[None] * rank), shape, mode, border), x.dtype)


def affine_grid(theta: Tensor, sizes: Sequence[Size], align_corners: bool) -> Tensor:
    """The grid `[n, *sizes, rank]` that the matrices `[n, rank, rank + 1]` map the output to."""
    rank = len(sizes)
    if theta.rank != 3 or theta.shape[1:] != (rank, rank + 1):
        raise ModelError(f"theta must be [n, {rank}, {rank + 1}], not {theta.type}")
    wide = maps.widen(theta)

    def column(index: int) -> Tensor:
        picked = views.narrow(wide, 2, index, 1)
        return views.reshape(picked, (theta.shape[0], *[1] * rank, rank))

    grid = column(rank)
    for axis, size in enumerate(sizes):
        steps = 2 * count_up(size, wide.dtype)
        unit = steps / maximum(size - 1, 1) - 1 if align_corners else (steps + 1) / size - 1
        grid = grid + views.reshape(unit, (size, *[1] * (rank - axis))) * column(rank - 1 - axis)
    return cast(grid, theta.dtype)
