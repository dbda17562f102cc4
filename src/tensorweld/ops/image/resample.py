"""Resizing. Along each resized axis, a vector of coordinates says where the outputs are read."""

from collections.abc import Mapping, Sequence

from tensorweld.errors import ModelError
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Shape, Size, ceil_div, maximum
from tensorweld.ops import indexing, maps, reductions, repeating, views
from tensorweld.ops.image import sampling
from tensorweld.ops.image.sampling import Tap, clamped_index, count_up, working_dtype
from tensorweld.ops.maps import cast, where


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """Shape `values` so that, in broadcasting, its last axis is `axis` of `rank`."""
    return views.reshape(values, (*values.shape, *[1] * (rank - 1 - axis)))


def _blend_axes(x: Tensor, taps: Mapping[int, list[Tap]], counts: Mapping[int, Size]) -> Tensor:
    sources = tuple(None if axis in taps else axis for axis in range(x.rank))
    shape: Shape = tuple(counts.get(axis, size) for axis, size in enumerate(x.shape))
    return sampling.blend(x, [taps[axis] for axis in sorted(taps)], sources, shape) if taps else x


def pick(x: Tensor, positions: Mapping[int, Tensor]) -> Tensor:
    """The elements at these whole floats, which are clamped to their axes."""
    taps = {
        axis: [Tap(clamped_index(along(position, axis, x.rank), x.shape[axis]))]
        for axis, position in positions.items()
    }
    return _blend_axes(x, taps, {axis: position.shape[0] for axis, position in positions.items()})


def linear(x: Tensor, coordinates: Mapping[int, Tensor]) -> Tensor:
    """Linear interpolation, with the edges repeated, in the dtype of the coordinates."""
    taps = {
        axis: sampling.taps_at(along(coordinate, axis, x.rank), x.shape[axis], "linear", "edge")
        for axis, coordinate in coordinates.items()
    }
    return _blend_axes(x, taps, {axis: c.shape[0] for axis, c in coordinates.items()})


def filtered(
    x: Tensor,
    axis: int,
    coordinate: Tensor,
    cubic_a: float | None = None,
    stretch: tuple[Tensor, Size] | None = None,
    exclude_outside: bool = False,
) -> Tensor:
    """Interpolate along one axis with a triangle, or a cubic of the coefficient `cubic_a`.

    `stretch` widens the filter against aliasing: a factor, and a whole number that bounds it.
    Taps beyond the ends repeat the edge, or with `exclude_outside` are left out.
    """
    size, dtype = x.shape[axis], coordinate.dtype
    reach = (1 if cubic_a is None else 2) * (maximum(stretch[1], 1) if stretch else 1)
    centre = views.expand_dims(coordinate, 1)
    positions = maps.floor(centre) + (count_up(2 * reach, dtype) - (reach - 1))
    distance = positions - centre
    if stretch:
        distance = distance / maps.maximum(stretch[0], 1)
    weights = sampling.triangle(distance) if cubic_a is None else sampling.cubic(distance, cubic_a)
    if exclude_outside:
        weights = where((positions >= 0) & (positions < size), weights, 0)
    if exclude_outside or stretch:
        total = reductions.sum(weights, 1, keepdims=True)
        weights = weights / where(maps.equal(total, 0), 1, total)
    values = cast(indexing.take(x, clamped_index(positions, size), axis, clamp=True), dtype)
    weights = along(weights, axis + 1, values.rank)
    if stretch:  # The bound is loose, and a NaN under a spare tap must not spread.
        values = where(maps.equal(weights, 0), 0, values)
    return reductions.sum(values * weights, axis + 1)


def interpolate(
    x: Tensor,
    sizes: Sequence[Size],
    mode: str,
    align_corners: bool = False,
    scales: Sequence[float | None] | None = None,
    antialias: bool = False,
    rounded: bool = True,
) -> Tensor:
    """Resize the last axes as torch does. `mode` is nearest, nearest-exact, linear or cubic.

    `scales` are the factors that the sizes were rounded from, where those set the coordinates.
    Unless `rounded`, the result stays in the float that it was blended in.
    """
    if mode not in ("nearest", "nearest-exact", "linear", "cubic"):
        raise ModelError(f"the mode {mode!r} is not nearest, nearest-exact, linear or cubic")
    dtype, result = working_dtype(x), x
    coordinates: dict[int, Tensor] = {}
    with sampling.transforming():
        for axis, count, scale in zip(
            range(x.rank - len(sizes), x.rank), sizes, scales or [None] * len(sizes), strict=True
        ):
            size = x.shape[axis]
            factor = count // size
            if count == size * factor and scale in (None, factor) and mode.startswith("nearest"):
                result = repeating.repeat(result, axis, factor)
                continue
            if align_corners:
                step = as_tensor(size - 1, dtype) / maximum(count - 1, 1)
            else:
                step = as_tensor(1 / scale, dtype) if scale else as_tensor(size, dtype) / count
            # With antialiasing, torch takes only the step from `align_corners`.
            centred = mode != "nearest" and (antialias or not align_corners)
            places = count_up(count, dtype)
            coordinate = (places + 0.5 if centred else places) * step
            if mode.startswith("nearest"):
                coordinates[axis] = maps.floor(coordinate)
                continue
            coordinate = coordinate - 0.5 if centred else coordinate
            if antialias:
                bound = ceil_div(size, maximum(count - 1, 1) if align_corners or scale else count)
                cubic_a = -0.5 if mode == "cubic" else None
                result = filtered(result, axis, coordinate, cubic_a, (step, bound), True)
            elif mode == "cubic":
                result = filtered(result, axis, coordinate, -0.75)
            elif count != size:
                coordinates[axis] = coordinate
        result = (linear if mode == "linear" else pick)(result, coordinates)
        return sampling.saturate(result, x.dtype if rounded else dtype)
