"""Checks on what users pass to a transform."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tensorweld.errors import InputError
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.size import Poly, Shape, Size
from tensorweld.ops.image import sampling


def require_size(size: Size, wanted: Size, message: str) -> None:
    if isinstance(size - wanted, int) and size != wanted:
        raise InputError(f"{message}.")
    require_equal(size, wanted, message)


def require_fits(part: Size, whole: Size, message: str) -> None:
    if isinstance(spare := whole - part, int) and spare < 0:
        raise InputError(f"{message}.")
    require_at_most(part, whole, message)


def require_image(image: Tensor) -> None:
    if image.rank < 3:
        raise InputError(
            f"An image is [..., height, width, channels], but this has shape {image.shape}. "
            "Give a grey image a channel axis: image[..., None]."
        )


def extent_of(image: Tensor) -> Shape:
    """The height and width of an image that has pixels to read."""
    require_image(image)
    for size in image.shape[-3:-1]:
        require_fits(1, size, f"The image of shape {image.shape} has no pixels to read")
    return image.shape[-3:-1]


def whole_numbers(values: Any, names: Sequence[str], what: str, least: int) -> Shape:
    """A tuple of Python integers, or of sizes that are known at the call."""
    if isinstance(values, Tensor):
        raise InputError(f"{what} sets the result's shape, so it must be a tuple, not an array.")
    if (
        not isinstance(values, Sequence)
        or len(values) != len(names)
        or not all(isinstance(value, Integral | Poly) for value in values)
    ):
        raise InputError(f"{what} must be integers ({', '.join(names)}), not {values!r}.")
    sizes = tuple(value if isinstance(value, Poly) else int(value) for value in values)
    for size in sizes:
        require_fits(least, size, f"{what} {sizes} must hold nothing below {least}")
    return sizes


def output_size(size: Any) -> Shape:
    return whole_numbers(size, ("height", "width"), "The size", 1)


def require_choice(choice: str, choices: Collection[str], what: str) -> None:
    if not isinstance(choice, str) or choice not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {choice!r}.")


def numbers(values: Any, what: str) -> Tensor:
    """A tensor, from one or from a number or nested lists of them."""
    if isinstance(values, Tensor):
        return values
    try:
        return constant(np.array(values, np.float64))
    except (TypeError, ValueError):
        raise InputError(f"{what} must be an array of numbers, not {values!r}.") from None


def for_each_channel(values: Any, image: Tensor, dtype: DType, what: str) -> Tensor:
    """One number, or one for each channel of `image`, in `dtype`."""
    given = numbers(values, what)
    if given.size != 1 or given.rank > 1:
        message = f"{what} has shape {given.shape}, but the image has {image.shape[-1]} channels"
        require_size(given.rank, 1, message)
        require_size(given.shape[0], image.shape[-1], message)
    return sampling.saturate(given, dtype)
