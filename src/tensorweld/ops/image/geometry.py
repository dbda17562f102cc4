"""Transforms that move pixels. Each reads only the source pixels that its result needs."""

from collections.abc import Sequence
from typing import Any

from tensorweld.errors import InputError
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Size
from tensorweld.ops import maps, math, repeating, views
from tensorweld.ops.image import resample, sampling
from tensorweld.ops.image.arguments import (
    extent_of,
    for_each_channel,
    output_size,
    require_choice,
    require_fits,
    require_image,
    require_size,
    whole_numbers,
)
from tensorweld.ops.image.resample import along
from tensorweld.ops.image.sampling import Tap, count_up, working_dtype
from tensorweld.ops.maps import cast, where
from tensorweld.ops.shapes import broadcast_shapes

_MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
_FAR = float(1 << 22)
"""Further than any frame reaches, and near enough for float32 to hold halves of pixels."""


def crop(image: Tensor, box: Sequence[int]) -> Tensor:
    """The part of `image` in `box`: the integers x, y, width and height.

    The box must lie in the image. For boxes that change from call to call, use `crop_resize`.
    """
    require_image(image)
    x, y, width, height = sides = whole_numbers(box, ("x", "y", "width", "height"), "The box", 0)
    for end, size in ((y + height, image.shape[-3]), (x + width, image.shape[-2])):
        require_fits(end, size, f"The box {sides} leaves the image of shape {image.shape}")
    return views.narrow(views.narrow(image, -3, y, height), -2, x, width)


def flip(image: Tensor, direction: str = "horizontal") -> Tensor:
    """Mirror an image. `direction` is "horizontal", which swaps left and right, or "vertical"."""
    require_image(image)
    require_choice(direction, ("horizontal", "vertical"), "The direction")
    return views.flip(image, -2 if direction == "horizontal" else -3)


def to_planar(image: Tensor) -> Tensor:
    """Move the channels in front of the height and width, where networks take them."""
    require_image(image)
    return views.move_axis(image, -1, -3)


def pad(image: Tensor, widths: Sequence[int], border: str = "constant", fill: Any = 0) -> Tensor:
    """Add `widths` of (top, bottom, left, right) pixels. `border` is a mode of `np.pad`."""
    require_image(image)
    require_choice(border, sampling.BORDERS, "The border")
    sides = whole_numbers(widths, ("top", "bottom", "left", "right"), "The widths", 0)
    pairs = [(sides[0], sides[1]), (sides[2], sides[3])]
    if border == "constant":
        colour = for_each_channel(fill, image, image.dtype, "The fill")
        return views.pad(image, [*[(0, 0)] * (image.rank - 3), *pairs, (0, 0)], colour)
    positions = {}
    for axis, size, (before, after) in zip(_plane(image), extent_of(image), pairs, strict=True):
        places = count_up(size + before + after, DType.FLOAT32) - before
        positions[axis] = sampling.brought_inside(places, size, border)
    return resample.pick(image, positions)


def _plane(image: Tensor) -> tuple[int, int]:
    return image.rank - 3, image.rank - 2


def resize(
    image: Tensor, size: Sequence[int], mode: str = "bilinear", antialias: bool = False
) -> Tensor:
    """Resize to (height, width). `mode` is "nearest", "bilinear" or "bicubic".

    Nearest keeps the dtype, and the others give floats. `antialias` filters as Pillow does.
    """
    require_choice(mode, _MODES, "The mode")
    sizes = list(zip(_plane(image), extent_of(image), output_size(size), strict=True))
    if mode != "nearest":
        planes = views.move_axis(image, -1, -3)
        counts = [count for _, _, count in sizes]
        resized = resample.interpolate(
            planes, counts, _MODES[mode], antialias=antialias, rounded=False
        )
        return views.move_axis(resized, -3, -1)
    positions = {}
    for axis, length, count in sizes:
        if count % length == 0:
            image = repeating.repeat(image, axis, count // length)
        else:  # OpenCV's own rounding, which decides where an output falls on a pixel's edge.
            step = 1 / (as_tensor(count, DType.FLOAT64) / length)
            positions[axis] = maps.floor(count_up(count, DType.FLOAT64) * step)
    return resample.pick(image, positions)


def letterbox(image: Tensor, size: Sequence[int], fill: Any = 0) -> Tensor:
    """Resize bilinearly to fit (height, width), keep the proportions, and centre on `fill`."""
    extent, counts = extent_of(image), output_size(size)
    dtype = working_dtype(image)
    lengths = [as_tensor(length, DType.FLOAT64) for length in extent]
    scale = maps.minimum(counts[0] / lengths[0], counts[1] / lengths[1])
    coordinates, inside = {}, []
    for axis, length, count in zip(_plane(image), lengths, counts, strict=True):
        fitted = maps.maximum(maps.round(length * scale), 1)
        places = count_up(count, dtype) - cast(maps.floor((count - fitted) / 2), dtype)
        coordinates[axis] = (places + 0.5) * cast(length / fitted, dtype) - 0.5
        inside.append(along((places >= 0) & (places < cast(fitted, dtype)), axis, image.rank))
    colour = for_each_channel(fill, image, dtype, "The fill")
    return where(inside[0] & inside[1], resample.linear(image, coordinates), colour)


def crop_resize(frame: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Each of `boxes`, `[n, 4]` of x, y, width and height, resized to `size` of (height, width).

    Bilinear with half-pixel centres, clamped to the box. Gives float32
    `[..., n, height, width, channels]`. Beyond the frame, its edge pixels repeat. A box that is
    empty or not finite gives zeros.
    """
    extent_of(frame)
    height, width = output_size(size)
    message = f"The boxes must be [n, 4] of x, y, width and height, not of shape {boxes.shape}"
    require_size(boxes.rank, 2, message)
    require_size(boxes.shape[1], 4, message)
    lead = frame.rank - 3
    with stamping(mark="batch_planes"):
        sides = views.expand_dims(cast(boxes, DType.FLOAT32), (2, 3))
        x, y, box_width, box_height = (views.narrow(sides, 1, column, 1) for column in range(4))
        rows = _box_taps(y, box_height, along(count_up(height, x.dtype), 1, 4), height)
        columns = _box_taps(x, box_width, along(count_up(width, x.dtype), 2, 4), width)
        shape = (*frame.shape[:lead], boxes.shape[0], height, width, frame.shape[-1])
        pixels = sampling.blend(frame, [rows, columns], (*range(lead), None, None, lead + 3), shape)
        usable = (box_width > 0) & (box_height > 0)
        if boxes.dtype.is_float:
            usable = usable & math.isfinite(x + y + box_width + box_height)
        return where(usable, pixels, 0)


def _box_taps(start: Tensor, length: Tensor, places: Tensor, count: Size) -> list[Tap]:
    """The two pixels that each output blends, along one side of a box."""
    offset = math.clip((places + 0.5) * (length / count) - 0.5, high=length - 1)
    # The whole part of the start is added last, so that it takes no bits from the weights.
    origin = maps.floor(start)
    offset = maps.maximum(offset, 0) + (start - origin)
    low = maps.floor(offset)
    weight = offset - low
    # Even at a weight of 0, the next pixel in the box sets the derivative by the box.
    high = maps.minimum(low + 1, maps.ceil(maps.maximum(length - 1, 0) + (start - origin)))
    return [
        Tap(sampling.clamped_index(origin + low, int(_FAR)), 1 - weight),
        Tap(sampling.clamped_index(origin + high, int(_FAR)), weight, idle=maps.equal(weight, 0)),
    ]


def warp_affine(
    image: Tensor,
    matrix: Tensor,
    size: Sequence[int],
    mode: str = "bilinear",
    border: str = "constant",
    fill: Any = 0,
    inverse: bool = False,
) -> Tensor:
    """Move each pixel (x, y) to `matrix @ (x, y, 1)`, in an image of (height, width).

    `matrix` is `[..., 2, 3]`. With `inverse` it maps the result's pixels to the source's instead.
    """
    return _warp(image, _entries(matrix, 2), size, (mode, border, fill), inverse)


def warp_perspective(
    image: Tensor,
    matrix: Tensor,
    size: Sequence[int],
    mode: str = "bilinear",
    border: str = "constant",
    fill: Any = 0,
    inverse: bool = False,
) -> Tensor:
    """As `warp_affine`, for a homography `[..., 3, 3]`."""
    return _warp(image, _entries(matrix, 3), size, (mode, border, fill), inverse)


def _entries(matrix: Tensor, rows: int) -> list[list[Tensor]]:
    """Each entry in float64, as `[..., 1, 1, 1]`."""
    matrix = cast(matrix, DType.FLOAT64)
    message = f"The matrix must be [..., {rows}, 3], not of shape {matrix.shape}"
    require_fits(2, matrix.rank, message)
    for size, wanted in zip(matrix.shape[-2:], (rows, 3), strict=True):
        require_size(size, wanted, message)
    matrix = views.expand_dims(matrix, -1)
    lines = [views.narrow(matrix, -3, row, 1) for row in range(rows)]
    return [[views.narrow(line, -2, column, 1) for column in range(3)] for line in lines]


def _inverted(given: list[list[Tensor]]) -> list[list[Tensor]]:
    """By cofactors. An affine matrix has a third row of (0, 0, 1), which is left unsaid."""
    m = [*given, [as_tensor(entry, DType.FLOAT64) for entry in (0, 0, 1)]]

    def cofactor(row: int, column: int) -> Tensor:
        r, s, c, d = (row + 1) % 3, (row + 2) % 3, (column + 1) % 3, (column + 2) % 3
        return m[r][c] * m[s][d] - m[r][d] * m[s][c]

    determinant = m[0][0] * cofactor(0, 0) + m[0][1] * cofactor(0, 1) + m[0][2] * cofactor(0, 2)
    return [[cofactor(j, i) / determinant for j in range(3)] for i in range(len(given))]


def _warp(
    image: Tensor,
    matrix: list[list[Tensor]],
    size: Sequence[int],
    reading: tuple[str, str, Any],
    inverse: bool,
) -> Tensor:
    mode, border, fill = reading
    extent_of(image)
    require_choice(mode, _MODES, "The mode")
    require_choice(border, sampling.BORDERS, "The border")
    height, width = output_size(size)
    dtype = working_dtype(image)
    images, matrices = image.shape[:-3], matrix[0][0].shape[:-3]
    if any(
        1 not in (a, b) and isinstance(a - b, int) and a != b
        for a, b in zip(images[::-1], matrices[::-1], strict=False)
    ):
        raise InputError(f"A batch of {images} images cannot take a batch of {matrices} matrices.")
    lead = broadcast_shapes(images, matrices)
    y, x = along(count_up(height, dtype), 0, 3), along(count_up(width, dtype), 1, 3)
    source = [
        cast(a, dtype) * x + (cast(b, dtype) * y + cast(c, dtype))
        for a, b, c in (matrix if inverse else _inverted(matrix))
    ]
    points = source[:2] if len(source) == 2 else [source[0] / source[2], source[1] / source[2]]
    # A singular matrix, or the horizon, sends a point to no place: count that as far outside.
    points = [where(maps.abs(point) < _FAR, point, -_FAR) for point in reversed(points)]
    return sampling.sample(
        views.broadcast_to(image, (*lead, *image.shape[-3:])),
        points,
        (*range(len(lead)), None, None, len(lead) + 2),
        (*lead, height, width, image.shape[-1]),
        _MODES[mode],
        border,
        for_each_channel(fill, image, image.dtype if mode == "nearest" else dtype, "The fill"),
    )
