"""Resize and Upsample."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Size, ceil_div, maximum
from tensorweld.ops import maps, repeating, views
from tensorweld.ops.image import resample, sampling
from tensorweld.ops.maps import cast, where
from tensorweld.ops.shapes import normalize_axes, normalize_axis

_HALF_PIXEL = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (
    *_HALF_PIXEL,
    *("align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda coordinate: maps.ceil(coordinate - 0.5),
    "round_prefer_ceil": lambda coordinate: maps.floor(coordinate + 0.5),
    "floor": maps.floor,
    "ceil": maps.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """One axis, from `size` to `count`. Without a stated `scale`, it is their ratio."""

    index: int
    size: Size
    count: Size
    scale: float | None = None

    def ratio(self, dtype: DType) -> Tensor:
        if self.scale is None:
            return as_tensor(self.count, dtype) / self.size
        return as_tensor(self.scale, dtype)

    @property
    def factor(self) -> Size | None:
        """The scale, if it is a whole number."""
        factor = self.count // self.size
        return factor if self.count == factor * self.size and self.scale in (None, factor) else None


def _scaled(node: OnnxNode, size: Size, scale: float) -> Size:
    if not 0 < scale < 2**31:
        raise ModelError(f"its scale {scale} must be positive and finite")
    numerator, denominator = scale.as_integer_ratio()
    if numerator < 256:  # The product is exact, so the size can stay symbolic.
        return size * numerator // denominator
    [count] = node.scope.demands.sizes(cast(as_tensor(size, DType.FLOAT32) * scale, DType.INT64))
    return count


def _axes(node: OnnxNode, x: Tensor) -> list[_Axis]:
    listed = node.attr("axes", None) or range(x.rank)
    normalize_axes(listed, x.rank)
    indices = [normalize_axis(axis, x.rank) for axis in listed]
    by_sizes = node.has_input(3) and node.input(3).size != 0
    targets: list[Any]
    if by_sizes:
        targets = list(node.sizes(3))
    elif node.opset < 9:
        targets = list(node.attr("scales"))
    else:
        targets = node.value(1 if node.opset < 11 else 2).ravel().tolist()
    if len(targets) != len(indices):
        raise ModelError(f"it needs {len(indices)} scales or sizes, but has {len(targets)}")
    pairs = list(zip(indices, targets, strict=True))
    if not by_sizes:
        return [_Axis(i, x.shape[i], _scaled(node, x.shape[i], s), s) for i, s in pairs]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [_Axis(i, x.shape[i], count) for i, count in pairs]
    sizes = {i: node.literal(x.shape[i]) for i in indices}
    choose = min if policy == "not_larger" else max
    scale = choose(node.literal(count) / max(sizes[i], 1) for i, count in pairs)
    return [_Axis(i, size, int(scale * size + 0.5), scale) for i, size in sizes.items()]


def _coordinates(axis: _Axis, transform: str, dtype: DType, region: list[Tensor]) -> Tensor:
    """Where each output lies in the input. `region` is the start and the end, from 0 to 1."""
    places, scale = sampling.count_up(axis.count, dtype), axis.ratio(dtype)
    gaps, several = maximum(axis.count - 1, 1), as_tensor(axis.count, dtype) > 1
    centres = (places + 0.5) / scale
    match transform:
        case "asymmetric":
            return places / scale
        case "align_corners":
            return places * (axis.size - 1) / gaps
        case "tf_half_pixel_for_nn":
            return centres
        case "pytorch_half_pixel":
            return where(several, centres - 0.5, 0)
        case "half_pixel_symmetric":
            return (axis.size - axis.count / scale) / 2 + centres - 0.5
        case "tf_crop_and_resize":
            start, end = (cast(bound, dtype) for bound in region)
            spread = start * (axis.size - 1) + places * (end - start) * (axis.size - 1) / gaps
            return where(several, spread, (start + end) / 2 * (axis.size - 1))
    return centres - 0.5


def _regions(node: OnnxNode, count: int) -> list[list[Tensor]]:
    if node.input(1).shape != (2 * count,):
        raise ModelError(f"its roi must hold {count} starts and {count} ends")
    bounds = views.split(node.input(1), [1] * 2 * count, 0)
    return [bounds[position::count] for position in range(count)]


def _filtered(node: OnnxNode, x: Tensor, axis: _Axis, coordinate: Tensor, cubic: bool) -> Tensor:
    stretch = None
    if node.attr("antialias", 0):
        bound = math.ceil(1 / axis.scale) if axis.scale else ceil_div(axis.size, axis.count)
        stretch = (1 / axis.ratio(coordinate.dtype), bound)
    cubic_a = node.attr("cubic_coeff_a", -0.75) if cubic else None
    excluding = bool(node.attr("exclude_outside", 0))
    return resample.filtered(x, axis.index, coordinate, cubic_a, stretch, excluding)


@operator("Resize", "Upsample")
def _resize(node: OnnxNode) -> Tensor:
    x = result = node.input(0)
    mode = node.choice("mode", "nearest", "linear", "bilinear", "cubic")
    old = node.opset < 11 or node.op_type == "Upsample"
    transform = "asymmetric" if old else node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    cropping = transform == "tf_crop_and_resize"
    axes = _axes(node, x)
    coordinates: dict[int, Tensor] = {}
    outside = []
    with sampling.transforming():
        regions = _regions(node, len(axes)) if cropping else [[]] * len(axes)
        for axis, region in zip(axes, regions, strict=True):
            if axis.factor == 1 and not cropping:
                continue
            coordinate = _coordinates(axis, transform, sampling.working_dtype(x), region)
            if cropping:
                beyond = (coordinate < 0) | (coordinate > axis.size - 1)
                outside.append(resample.along(beyond, axis.index, x.rank))
            if mode == "nearest":
                rounding = node.choice("nearest_mode", *_ROUNDINGS)
                if old:
                    rounding = "ceil" if axis.scale and axis.scale < 1 else "floor"
                if axis.factor and _repeats(transform, rounding):
                    result = repeating.repeat(result, axis.index, axis.factor)
                else:
                    coordinates[axis.index] = _ROUNDINGS[rounding](coordinate)
            elif mode == "cubic" or node.attr("antialias", 0) or cropping:
                result = _filtered(node, result, axis, coordinate, mode == "cubic")
            else:
                coordinates[axis.index] = coordinate
        result = (resample.pick if mode == "nearest" else resample.linear)(result, coordinates)
        fill = cast(as_tensor(node.attr("extrapolation_value", 0.0), DType.FLOAT32), result.dtype)
        for beyond in outside:
            result = where(beyond, fill, result)
        return sampling.saturate(result, x.dtype)


def _repeats(transform: str, rounding: str) -> bool:
    """Whether enlarging by a whole factor just repeats each element."""
    if transform in _HALF_PIXEL:
        return rounding.startswith("round")
    return rounding == "floor" and transform in ("asymmetric", "tf_half_pixel_for_nn")
