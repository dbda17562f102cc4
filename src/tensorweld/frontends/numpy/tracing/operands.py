"""From whatever NumPy takes as an operand to a tensor, by NumPy's promotion, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.dispatch import Traced
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.scalars import Number, plain
from tensorweld.frontends.numpy.tracing.tracer import (
    Layout,
    Tracer,
    Window,
    is_weak,
    refusing_writes,
)
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import maps, views
from tensorweld.ops.shapes import require_broadcasts_to

PLAIN_ARRAYS = (np.ndarray, np.memmap)
TRACEABLE = frozenset(dtype.value for dtype in DType)


def element_type(dtype: Any) -> DType:
    try:
        return DType.of(dtype)
    except UnsupportedError:
        raise unsupported(hints.dtype(np.dtype(dtype))) from None


def refuse_subclass(value: Any) -> None:
    if issubclass(type(value), np.ndarray) and type(value) not in PLAIN_ARRAYS:
        raise unsupported(
            f"{type(value).__name__} gives NumPy's operations another meaning, which tw.jit "
            "would lose. Pass np.asarray(x), and a mask as an array of its own."
        )


def holds_traced(value: Any) -> bool:
    return any(isinstance(leaf, Traced) for leaf in tree.leaves_of(value))


def dtype_of(value: Any) -> np.dtype[Any]:
    """The dtype of `np.asarray(value)`."""
    if type(value) is Tracer:
        return value.dtype
    if type(value) is Number:
        return np.dtype(value.__class__)
    if isinstance(value, list | tuple) and holds_traced(value):
        return np.result_type(*map(dtype_of, value))
    return np.asarray(value).dtype


def promote(*values: Any) -> DType:
    """`np.result_type`: Python's numbers are weak."""
    samples = [value.__class__() if is_weak(value) else dtype_of(value) for value in values]
    return element_type(np.result_type(*samples))


def tensor_of(value: Any, dtype: DType | None = None) -> Tensor:
    """`np.asarray(value, dtype)`."""
    dtype = dtype or element_type(dtype_of(value))
    if type(value) is Tracer and value.__class__ is int and dtype.is_integer:
        narrowed: Tensor = value.run(Number, dtype, [value])
        return narrowed
    if type(value) is Tracer:
        return maps.cast(value.tensor, dtype)
    if type(value) is Number:
        return value.as_tensor(dtype)
    if isinstance(value, list | tuple) and holds_traced(value):
        return views.stack([tensor_of(item, dtype) for item in value], 0)
    refuse_subclass(value)
    return constant(np.array(value, dtype.numpy, order="C"))


def promoted(*values: Any) -> list[Tensor]:
    dtype = promote(*values)
    return [tensor_of(value, dtype) for value in values]


def tracer_of(value: Any) -> Any:
    """A `Tracer`, typed loosely because it goes where NumPy's stubs want arrays."""
    if type(value) is Tracer:
        return value
    if isinstance(value, np.ndarray):
        refuse = refusing_writes("an array that is not traced")
        return Tracer(tensor_of(value), layout_of(value), before_write=refuse)
    return Tracer(tensor_of(value), is_scalar=np.isscalar(value))


def inexact(value: Any) -> Any:
    """A `Tracer` of floats: float64, unless it has floats already."""
    x = tracer_of(value)
    return x.astype(np.float64) if x.dtype.kind in "biu" else x


def layout_of(value: Any) -> Layout:
    if type(value) is Tracer:
        return value.layout
    if isinstance(value, np.ndarray) and not value.flags.c_contiguous:
        return Layout.UNKNOWN
    return Layout.DENSE


def fresh(tensor: Tensor, *operands: Any, is_scalar: bool = True) -> Any:
    """A new array. NumPy lays it out like its operands, and makes most 0-d ones scalars."""
    unknown = tensor.rank > 1 and Layout.UNKNOWN in map(layout_of, operands)
    return Tracer(tensor, Layout.UNKNOWN if unknown else Layout.DENSE, is_scalar=is_scalar)


def view_of(
    source: Tracer,
    read: Callable[[Tensor], Tensor],
    write: Callable[[Tensor, Tensor], Tensor] | None,
    layout: Layout,
    key: Any = None,
) -> Tracer:
    """A view that follows later writes to `source`. With no `write` it is read-only."""

    def refuse(whole: Tensor, part: Tensor) -> Tensor:
        raise unsupported("this view is read-only under tw.jit. Write to a copy: x.copy().")

    if source.is_scalar:
        return Tracer(read(source.tensor), is_scalar=True)
    window = Window(source, read, write or refuse, key)
    return Tracer(read(source.tensor), layout, window=window)


def fit(x: Tensor, shape: tuple[Any, ...]) -> Tensor:
    """Broadcast a value that is being assigned. It may have spare leading axes of size 1."""
    while x.rank > len(shape) and x.shape[0] == 1:
        x = views.reshape(x, x.shape[1:])
    require_broadcasts_to(x.shape, shape)
    return views.broadcast_to(x, shape)


def store(out: Any, result: Tensor, where: Any = True) -> Tracer:
    """Do what `out=` asks."""
    if type(out) is not Tracer:
        raise unsupported(hints.untraced_target())
    old = out.tensor
    new = fit(maps.cast(result, old.dtype), old.shape)
    out.assign(new if where is True else maps.where(tensor_of(where, DType.BOOL), new, old))
    return out


def call_on_known(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Fold a call that has no traced form, if no array argument has a part in it."""

    def known(value: Any) -> Any:
        if type(value) is not Tracer:
            return plain(value)
        array = value.known(lambda: hints.missing(name))
        return array[()] if value.is_scalar else array

    args, kwargs = tree.map_leaves(known, (args, kwargs))
    return function(*args, **kwargs)
