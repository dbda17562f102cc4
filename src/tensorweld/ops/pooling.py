"""Pooling, as reductions over windows. There are as many spatial axes as the kernel has sizes."""

from collections.abc import Sequence

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Shape, Size, ceil_div, product, provably_at_most
from tensorweld.ops import indexing, maps, reductions, views
from tensorweld.ops.maps import cast, equal, where
from tensorweld.ops.math import norm_root
from tensorweld.ops.regions import block
from tensorweld.ops.windows import Pads, Sliding, Steps, overlap_add, pad_pairs, window


def _spatial(x: Tensor, rank: int) -> Shape:
    if not 0 < rank <= x.rank:
        raise ModelError(f"{x.type} cannot be pooled over its last {rank} axes")
    return x.shape[-rank:]


def _sliding(
    sizes: Shape,
    kernel: Sequence[Size],
    strides: Steps | None,
    pads: Pads,
    dilations: Steps,
    ceil_mode: bool,
) -> Sliding:
    """Without strides, the windows lie side by side."""
    steps = [size for size in kernel if isinstance(size, int)] if strides is None else strides
    return Sliding.over(sizes, kernel, steps, pads, dilations, ceil_mode)


def _last(count: int) -> range:
    return range(-count, 0)


def _max_and_place(taps: Tensor, places: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and the first of `places` that holds it, or the last NaN's."""
    best = reductions.max(taps, _last(rank))
    found = where(equal(taps, views.expand_dims(best, _last(rank))), places, DType.INT64.highest)
    # Inverted, the places of NaN come before all others, and in reverse.
    first = reductions.min(where(maps.not_equal(taps, taps), ~places, found), _last(rank))
    return best, where(first < 0, ~first, first)


@block
def max_pool(
    x: Tensor,
    kernel: Sequence[Size],
    strides: Steps | None = None,
    pads: Pads = 0,
    dilations: Steps = 1,
    ceil_mode: bool = False,
) -> Tensor:
    sliding = _sliding(_spatial(x, len(kernel)), kernel, strides, pads, dilations, ceil_mode)
    return reductions.max(window(x, sliding, x.dtype.lowest), _last(sliding.rank))


@block
def max_pool_with_indices(
    x: Tensor,
    kernel: Sequence[Size],
    strides: Steps | None = None,
    pads: Pads = 0,
    dilations: Steps = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """Also where each maximum first occurs, as a row-major offset into its own plane."""
    sizes = _spatial(x, len(kernel))
    sliding = _sliding(sizes, kernel, strides, pads, dilations, ceil_mode)
    places = window(views.numbered(sizes), sliding, DType.INT64.highest)
    return _max_and_place(window(x, sliding, x.dtype.lowest), places, sliding.rank)


def max_pool_gradient(
    grad: Tensor,
    indices: Tensor,
    sizes: Sequence[Size],
    kernel: Sequence[Size],
    strides: Steps | None = None,
    pads: Pads = 0,
    dilations: Steps = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Send each window's gradient to its entry of `indices`, in planes of `sizes`."""
    sliding = _sliding(tuple(sizes), kernel, strides, pads, dilations, ceil_mode)
    taps = _last(sliding.rank)
    chosen = equal(window(views.numbered(sizes), sliding, -1), views.expand_dims(indices, taps))
    return overlap_add(where(chosen, views.expand_dims(grad, taps), 0), sliding, sizes)


def max_unpool(
    x: Tensor, indices: Tensor, sizes: Sequence[Size], combine: indexing.Combine = "replace"
) -> Tensor:
    """Planes of `sizes` that hold `x` at the offsets `indices`, and 0 elsewhere."""
    lead = x.shape[: -len(sizes)]
    zeros = views.full((*lead, product(sizes)), 0, x.dtype)
    planes = indexing.scatter(zeros, x, [indices], (*range(len(lead)), None), combine)
    return views.reshape(planes, (*lead, *sizes))


def _taps_inside(sliding: Sliding, sizes: Shape, dtype: DType) -> Tensor:
    """How many of each window's taps lie in `sizes`: a product of one count for each axis."""
    whole: Size = 1
    partial = []
    for axis, size in enumerate(sizes):
        line = sliding.along(axis)
        [last] = line.place((line.counts[0] - 1,), (line.kernel[0] - 1,))
        if line.before == (0,) and provably_at_most(last + 1, size):
            whole = whole * line.kernel[0]
        else:
            count = reductions.sum(window(views.full([size], 1, dtype), line), -1)
            partial.append(views.reshape(count, (*line.counts, *[1] * (len(sizes) - 1 - axis))))
    total = as_tensor(whole, dtype)
    for count in partial:
        total = total * count
    return total


@block
def average_pool(
    x: Tensor,
    kernel: Sequence[Size],
    strides: Steps | None = None,
    pads: Pads = 0,
    dilations: Steps = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
    divisor: int | None = None,
) -> Tensor:
    """What `ceil_mode` reaches beyond the padding is never counted."""
    sizes = _spatial(x, len(kernel))
    sliding = _sliding(sizes, kernel, strides, pads, dilations, ceil_mode)
    total = reductions.sum(window(maps.widen(x), sliding), _last(sliding.rank))
    if count_padding:
        pairs = zip(sizes, pad_pairs(pads, sliding.rank), strict=True)
        sizes = tuple(size + before + after for size, (before, after) in pairs)
        sliding = sliding.shifted([0] * sliding.rank)
    return cast(total / (divisor or _taps_inside(sliding, sizes, total.dtype)), x.dtype)


@block
def lp_pool(
    x: Tensor,
    p: float,
    kernel: Sequence[Size],
    strides: Steps | None = None,
    pads: Pads = 0,
    dilations: Steps = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The p-norm of each window."""
    if p <= 0:
        raise ModelError(f"the p of a norm must be positive, not {p}")
    sliding = _sliding(_spatial(x, len(kernel)), kernel, strides, pads, dilations, ceil_mode)
    taps = window(maps.widen(x), sliding)
    powers = taps * taps if p == 2 else maps.abs(taps) if p == 1 else maps.abs(taps) ** p
    total = reductions.sum(powers, _last(sliding.rank))
    return cast(norm_root(total, p), x.dtype)


def global_average_pool(x: Tensor) -> Tensor:
    """Of `[batch, channels, *spatial]`, keeping the axes."""
    return reductions.mean(x, range(2, x.rank), keepdims=True)


def global_max_pool(x: Tensor) -> Tensor:
    return reductions.max(x, range(2, x.rank), keepdims=True)


def _adaptive_windows(x: Tensor, counts: Sequence[Size]) -> tuple[Tensor, Tensor | None]:
    """`[..., *counts, *taps]`, and which taps are real if the windows differ in length.

    Window `i` of `n` reaches from floor(i * size / n) up to ceil((i + 1) * size / n). A short one
    repeats its last element.
    """
    rank = len(counts)
    lead = x.rank - len(_spatial(x, rank))
    real = None
    for axis, (size, count) in enumerate(zip(x.shape[lead:], counts, strict=True)):
        if isinstance(count, int) and count < 1:
            raise ModelError(f"the output sizes {tuple(counts)} must be 1 or more")
        place = lead + 2 * axis
        if size % count == 0:
            x = views.reshape(x, (*x.shape[:place], count, size // count, *x.shape[place + 1 :]))
            continue
        edges = views.iota(count, 1) * size
        last = maps.quotient(edges + (size - 1), count)
        taps = maps.quotient(edges, count) + views.iota(ceil_div(size, count) + 1)
        x = indexing.take(x, maps.minimum(taps, last), place, clamp=True)
        others = [other for other in range(2 * rank) if other not in (axis, rank + axis)]
        inside = views.expand_dims(taps <= last, others)
        real = inside if real is None else real & inside
    order = (*range(lead), *range(lead, x.rank, 2), *range(lead + 1, x.rank, 2))
    return views.transpose(x, order), real


@block
def adaptive_average_pool(x: Tensor, counts: Sequence[Size]) -> Tensor:
    """Pool the last axes down to `counts`, with torch's windows."""
    taps, real = _adaptive_windows(maps.widen(x), counts)
    axes = _last(len(counts))
    if real is None:
        return cast(reductions.mean(taps, axes), x.dtype)
    real = views.broadcast_to(real, taps.shape[-real.rank :])
    total = reductions.sum(where(real, taps, 0), axes)
    return cast(total / reductions.sum(cast(real, taps.dtype), axes), x.dtype)


@block
def adaptive_max_pool(x: Tensor, counts: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """The maxima and their indices, as `max_pool_with_indices` gives them."""
    places = views.numbered(_spatial(x, len(counts)))
    return _max_and_place(
        _adaptive_windows(x, counts)[0], _adaptive_windows(places, counts)[0], len(counts)
    )
