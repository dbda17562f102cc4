"""Operators that read an image at places that come from data."""

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.operators.conv import conv_options
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Size, product
from tensorweld.ops import conv, indexing, maps, math, reductions, views
from tensorweld.ops.image import sampling
from tensorweld.ops.image.resample import along
from tensorweld.ops.image.sampling import Tap, count_up
from tensorweld.ops.maps import cast, where
from tensorweld.ops.windows import Sliding

_MOST_SAMPLES = 4096
"""Along one side of a bin. It bounds the time that one absurd box can take."""


@operator("GridSample")
def _grid_sample(node: OnnxNode) -> Tensor:
    mode = node.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    aligned = bool(node.attr("align_corners", 0))
    borders = {"zeros": "constant", "border": "edge"}
    borders["reflection"] = "reflect" if aligned else "symmetric"
    border = borders[node.choice("padding_mode", *borders)]
    x, grid = node.input(0), node.input(1)
    return sampling.grid_sample(x, grid, mode.removeprefix("bi"), border, aligned)


@operator("AffineGrid")
def _affine_grid(node: OnnxNode) -> Tensor:
    aligned = bool(node.attr("align_corners", 0))
    return sampling.affine_grid(node.input(0), node.sizes(1)[2:], aligned)


@operator("DeformConv")
def _deform_conv(node: OnnxNode) -> Tensor:
    """Sample each tap at its own place, as `[n, offset groups, channels, taps, *out]`."""
    x, weight = node.input(0), node.input(1)
    dtype = x.dtype
    options = conv_options(node, x, weight)
    groups, families = options.pop("groups"), node.attr("offset_group", 1)
    if min(groups, families) < 1:
        raise ModelError("its group and offset_group must be 1 or more")
    sliding = Sliding.over(x.shape[2:], weight.shape[2:], **options)
    sliding.require_fits(x.shape[2:])
    rank, taps, counts = sliding.rank, product(sliding.kernel), sliding.counts
    batch, channels = x.shape[:2]
    offsets = views.reshape(cast(node.input(2), dtype), (batch, families, 1, taps, rank, *counts))
    coordinates = []
    for axis in range(rank):
        tap = along(count_up(sliding.kernel[axis], dtype) * sliding.dilations[axis], axis, rank)
        tap = views.reshape(views.broadcast_to(tap, sliding.kernel), (taps, *[1] * rank))
        start = count_up(counts[axis], dtype) * sliding.strides[axis] - sliding.before[axis]
        offset = views.squeeze(views.narrow(offsets, 4, axis, 1), 4)
        coordinates.append(along(start, axis, rank) + tap + offset)
    lead = (batch, families, channels // families)
    planes = views.reshape(x, (*lead, *x.shape[2:]))
    sources = (0, 1, 2, *[None] * rank)
    samples = sampling.sample(planes, coordinates, sources, (*lead, taps, *counts))
    if node.has_input(4):
        mask = cast(node.input(4), dtype)
        samples = samples * views.reshape(mask, (batch, families, 1, taps, *counts))
    samples = views.reshape(samples, (batch, channels * taps, *counts))
    pointwise = views.reshape(weight, (weight.shape[0], weight.shape[1] * taps, *[1] * rank))
    return conv.conv(samples, pointwise, node.optional(3), groups=groups)


def _feature_maps(node: OnnxNode, columns: int) -> tuple[Tensor, list[Tensor]]:
    """The input, and each column of the regions."""
    x, regions = node.input(0), node.input(1)
    if x.rank != 4 or regions.rank != 2:
        raise ModelError(
            f"it takes [n, c, h, w] and [regions, {columns}], not {x.type} and {regions.type}"
        )
    regions = views.reshape(cast(regions, x.dtype), (regions.shape[0], columns))
    parts = views.split(regions, [1] * columns, 1)
    return x, [views.squeeze(part, 1) for part in parts]


@operator("RoiAlign")
def _roi_align(node: OnnxNode) -> Tensor:
    """Samples lie on a grid of `[region, channel, row, column, sample row, sample column]`."""
    x, corners = _feature_maps(node, 4)
    transforms = ("half_pixel", "output_half_pixel")
    centred = (
        node.opset >= 16
        and node.choice("coordinate_transformation_mode", *transforms) == transforms[0]
    )
    scale = node.attr("spatial_scale", 1.0)
    corners = [along(corner * scale - (0.5 if centred else 0), 0, 6) for corner in corners]
    bins = node.attr("output_height", 1), node.attr("output_width", 1)
    taps, most, real, counted = [], [], [], []
    for side, (start, end) in enumerate([corners[1::2], corners[0::2]]):
        step = (end - start if centred else maps.maximum(end - start, 1)) / bins[side]
        count, limit = _samples_in_bin(node, step)
        turn = along(count_up(limit, x.dtype), 4 + side, 6)
        edge = start + along(count_up(bins[side], x.dtype), 2 + side, 6) * step
        taps.append(_region_taps(edge + (turn + 0.5) * step / count, x.shape[2 + side]))
        most.append(limit)
        real.append(turn < count)
        counted.append(count)
    images = along(node.input(2), 0, 6)
    shape = (images.shape[0], x.shape[1], *bins, *most)
    # Unlike the samples, an image's index is not clamped, so it is read through a checked gather.
    images = indexing.take(views.iota(x.shape[0]), images, 0)
    terms = [
        sampling.blend(x, [[Tap(images)], [row], [column]], (None, 1, None, None), shape)
        for row in taps[0]
        for column in taps[1]
    ]
    if node.choice("mode", "avg", "max") == "avg":
        total = reductions.sum(where(real[0] & real[1], sum(terms[1:], terms[0]), 0), (4, 5), True)
        result = total / maps.maximum(counted[0] * counted[1], 1)
    else:
        best = maps.maximum(maps.maximum(*terms[:2]), maps.maximum(*terms[2:]))
        best = reductions.max(where(real[0] & real[1], best, x.dtype.lowest), (4, 5), True)
        result = where(counted[0] * counted[1] > 0, best, 0)
    return views.squeeze(result, (4, 5))


def _samples_in_bin(node: OnnxNode, step: Tensor) -> tuple[Tensor, Size]:
    """How many samples each region takes along a side of a bin, and the most that any takes."""
    if (ratio := node.attr("sampling_ratio", 0)) > 0:
        return as_tensor(ratio, step.dtype), ratio
    count = maps.minimum(where(step > 0, maps.ceil(step), 0), _MOST_SAMPLES)
    [limit] = node.scope.demands.sizes(cast(maps.maximum(reductions.max(count), 0), DType.INT64))
    return count, limit


def _region_taps(coordinate: Tensor, size: Size) -> list[Tap]:
    """The edge repeats for one pixel beyond the image, and further out it is zero."""
    inside = (coordinate >= -1) & (coordinate <= size)
    clamped = math.clip(where(inside, coordinate, 0), 0, size - 1)
    return [
        tap._replace(inside=inside) for tap in sampling.taps_at(clamped, size, "linear", "edge")
    ]


@operator("MaxRoiPool")
def _max_roi_pool(node: OnnxNode) -> Tensor:
    """The maximum over each bin's rows, and then over its columns. An empty bin gives 0."""
    x, (images, *corners) = _feature_maps(node, 5)
    if len(bins := node.attr("pooled_shape")) != 2:
        raise ModelError(f"its pooled_shape {bins} must be a height and a width")
    scaled = [along(corner * node.attr("spatial_scale", 1.0), 0, 3) for corner in corners]
    corners = [maps.trunc(corner + maps.copysign(0.5, corner)) for corner in scaled]
    result = indexing.take(x, cast(images, DType.INT64), 0)
    filled = []
    for side, (start, end) in enumerate([corners[1::2], corners[0::2]]):
        step = maps.maximum(end - start + 1, 1) / bins[side]
        index = along(count_up(bins[side], x.dtype), 1, 3)
        places = count_up(x.shape[2 + side], x.dtype) - start
        within = (places >= maps.floor(index * step)) & (places < maps.ceil((index + 1) * step))
        lines = views.expand_dims(views.matrix_transpose(result), 3)
        result = reductions.max(where(views.expand_dims(within, (1, 2)), lines, x.dtype.lowest), 4)
        filled.append(views.expand_dims(reductions.max(within, 2), (1, 3 - side)))
    return where(filled[0] & filled[1], result, 0)
