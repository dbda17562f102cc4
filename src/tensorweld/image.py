"""Image transforms, usable inside `tw.jit` and directly on arrays.

Images are `[..., height, width, channels]`. Inside `tw.jit` a chain of transforms is one kernel,
which reads only the source pixels that the result needs.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from tensorweld.errors import InputError
from tensorweld.frontends.numpy.tensors import array_function
from tensorweld.frontends.numpy.tracing.operands import holds_traced, tracer_of
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.ir.node import Tensor
from tensorweld.ops.custom import CustomOp
from tensorweld.ops.image import TRANSFORMS, color, geometry

__all__ = list(TRANSFORMS)


def _as_op(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make each call one node, which fragments can match by its name and its settings."""

    def by_name(*tensors: Tensor, names: tuple[str, ...], **settings: Any) -> Tensor:
        return function(**dict(zip(names, tensors, strict=True)), **settings)

    op = CustomOp(function.__name__, by_name)

    @wraps(function)
    def apply(*args: Any) -> Any:
        given = dict(zip(inspect.signature(function).parameters, args, strict=True))
        if "boxes" in given and given["boxes"].rank == 2:
            active_trace().open_ended.append(given["boxes"])
        names = tuple(name for name, value in given.items() if isinstance(value, Tensor))
        return op(*[given.pop(name) for name in names], names=names, **given)

    return apply


def _as_data(name: str, value: Any) -> Any:
    """Lists become arrays, so that new values need no new compilation."""
    if holds_traced(value):
        return tracer_of(value)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind in "OSU":
        raise InputError(f"{name} must be an array of numbers, not {type(value).__name__}.")
    return array.reshape(0, 4) if name == "boxes" and array.shape == (0,) else array


def _public(function: Callable[..., Tensor]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    compiled = array_function(_as_op(function))

    @wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def transform(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        for name, value in call.arguments.items():
            if signature.parameters[name].annotation is Tensor:
                call.arguments[name] = _as_data(name, value)
            elif type(value) is np.ndarray:
                call.arguments[name] = value.tolist()
        return compiled(*call.args)

    return transform


crop = _public(geometry.crop)
crop_resize = _public(geometry.crop_resize)
flip = _public(geometry.flip)
letterbox = _public(geometry.letterbox)
pad = _public(geometry.pad)
resize = _public(geometry.resize)
to_planar = _public(geometry.to_planar)
warp_affine = _public(geometry.warp_affine)
warp_perspective = _public(geometry.warp_perspective)

convert_color = _public(color.convert_color)
normalize = _public(color.normalize)
saturate_cast = _public(color.saturate_cast)


def __dir__() -> list[str]:
    return __all__
