"""Transforms that change each pixel's values. Colours run from 0 to 255 in every dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorweld.errors import InputError
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import maps, math, repeating, views
from tensorweld.ops.image.arguments import (
    for_each_channel,
    require_choice,
    require_fits,
    require_image,
    require_size,
)
from tensorweld.ops.image.sampling import saturate, working_dtype
from tensorweld.ops.maps import cast

_CHANNELS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1, "yuv": 3}

# ITU-R BT.601: luma, and the differences from it of blue and of red.
_LUMA = np.array([0.299, 0.587, 0.114])
_BLUE, _RED = np.array([0, 0, 1]) - _LUMA, np.array([1, 0, 0]) - _LUMA
_YUV = np.array([_LUMA, 0.492 * _BLUE, 0.877 * _RED])
# Video's YCbCr keeps 219 steps for luma, from 16, and 224 for chroma.
_VIDEO = np.array([219 * _LUMA, 112 * _BLUE / _BLUE[2], 112 * _RED / _RED[0]]) / 255


def convert_color(image: Tensor, source: str, target: str) -> Tensor:
    """Convert between "rgb", "bgr", "gray" and "yuv", or from "rgba", "bgra" or "nv12".

    The dtype is kept. An NV12 frame is `[..., height * 3 / 2, width]`, as decoders give it.
    """
    require_choice(source, [*_CHANNELS, "nv12"], "The source")
    require_choice(target, ("rgb", "bgr", "gray", "yuv"), "The target")
    if source != "nv12":
        require_image(image)
        message = f"An image in {source} has {_CHANNELS[source]} channels, not {image.shape[-1]}"
        require_size(image.shape[-1], _CHANNELS[source], message)
    if source == target:
        return image
    rgb = _to_rgb(image, source)
    if target == "gray":
        return saturate(_mix(_split(rgb), _LUMA[None], 0), image.dtype)
    if target == "yuv":
        return saturate(_mix(_split(rgb), _YUV, [0, 128, 128]), image.dtype)
    return rgb if target == "rgb" else views.flip(rgb, -1)


def _to_rgb(image: Tensor, source: str) -> Tensor:
    if source == "gray":
        return views.broadcast_to(image, (*image.shape[:-1], 3))
    if source == "nv12":
        matrix = np.linalg.inv(_VIDEO)
        luma, *chroma = _nv12_planes(image)
        grey = maps.maximum(_mix([luma], matrix[:, :1], -16 * matrix[:, 0]), 0)
        rgb = grey + _mix(chroma, matrix[:, 1:], -128 * matrix[:, 1:].sum(axis=1))
        return saturate(math.clip(rgb, 0, 255) if image.dtype.is_float else rgb, image.dtype)
    if source == "yuv":
        matrix = np.linalg.inv(_YUV)
        return saturate(_mix(_split(image), matrix, -matrix @ [0, 128, 128]), image.dtype)
    colors = views.narrow(image, -1, 0, 3)
    return colors if source.startswith("rgb") else views.flip(colors, -1)


def _split(image: Tensor) -> list[Tensor]:
    return views.split(image, [1, 1, 1], -1)


def _nv12_planes(frame: Tensor) -> list[Tensor]:
    """Y, U and V at full size. Below the rows of Y, each pair of bytes serves 2 by 2 pixels."""
    message = (
        "An NV12 frame is [..., height * 3 / 2, width], with an even height and width, "
        f"but this has shape {frame.shape}"
    )
    require_fits(2, frame.rank, message)
    rows, width = frame.shape[-2:]
    require_size(rows % 3 + width % 2, 0, message)
    planes = [views.narrow(frame, -2, 0, rows // 3 * 2)]
    pairs = views.narrow(frame, -2, rows // 3 * 2, rows // 3)
    for first in (0, 1):
        plane = views.narrow(pairs, -1, first, width // 2, 2)
        planes.append(
            repeating.repeat(repeating.repeat(plane, frame.rank - 2, 2), frame.rank - 1, 2)
        )
    return [views.expand_dims(plane, -1) for plane in planes]


def _mix(channels: Sequence[Tensor], matrix: Any, offset: Any) -> Tensor:
    """`matrix @ pixel + offset`, as maps, so that it fuses with whatever reads it."""
    wide = working_dtype(channels[0])
    total = constant(offset, wide)
    for channel, column in zip(channels, matrix.T, strict=True):
        total = maps.fma(cast(channel, wide), constant(column, wide), total)
    return total


def saturate_cast(image: Tensor, dtype: DTypeLike) -> Tensor:
    """Convert to the nearest value of `dtype`. Ties go to even, and NaN becomes the integer 0."""
    try:
        return saturate(image, DType.of(dtype))
    except TypeError:
        raise InputError(f"{dtype!r} is not a dtype.") from None


def normalize(image: Tensor, mean: Any, std: Any, scale: float = 1.0) -> Tensor:
    """`(image * scale - mean) / std` in floats, with one mean and std or one for each channel."""
    require_image(image)
    mean, std, factor = (
        for_each_channel(values, image, DType.FLOAT64, what)
        for values, what in ((mean, "The mean"), (std, "The std"), (scale, "The scale"))
    )
    dtype = working_dtype(image)
    return (cast(image, dtype) - cast(mean / factor, dtype)) * cast(factor / std, dtype)
