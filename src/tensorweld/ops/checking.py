"""Conditions on data that fail a call. Kernels report one as they do an index out of range."""

import zlib

import numpy as np

from tensorweld.errors import BadIndex, BadValue, InputError, ModelError
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.element import (
    Apply,
    Expr,
    Index,
    Literal,
    Load,
    Lookup,
    Position,
    load_broadcast,
)
from tensorweld.ir.node import Kind, Op, Tensor, TensorType, primitive
from tensorweld.ops import maps
from tensorweld.ops.shapes import require_broadcasts_to

_ERRORS = (BadValue, BadIndex)
_LONGER_THAN_ANY_AXIS = 1 << 60


def code_of(message: str, indexes: bool) -> int:
    """The size of the axis that a failed check claims to have left, which tells it from others."""
    return _LONGER_THAN_ANY_AXIS + 2 * zlib.crc32(message.encode()) + indexes


def error_for(code: int) -> type[InputError] | None:
    """None for the size of a real axis."""
    return _ERRORS[code % 2] if code >= _LONGER_THAN_ANY_AXIS else None


def after_lookup(checked: Lookup, expr: Expr) -> Expr:
    """`expr`, but still failing where an index that it does not need is out of range."""
    test = Apply(maps.less, (Position(checked.size), Position(0)), DType.BOOL)
    return Apply(maps.where, (test, expr, expr), expr.dtype)


def _type(x: Tensor, holds: Tensor, message: str, indexes: bool) -> TensorType:
    if holds.dtype is not DType.BOOL:
        raise ModelError(f"a condition must be bool, not {holds.dtype}")
    require_broadcasts_to(holds.shape, x.shape)
    return x.type


def _array(x: Array, holds: Array, message: str, indexes: bool) -> Array:
    if x.size and not np.all(holds):
        raise _ERRORS[indexes](f"{message}.")
    return x


def _element(index: Index, x: Tensor, holds: Tensor, message: str, indexes: bool) -> Expr:
    code = code_of(message, indexes)
    arms = Literal(0, DType.INT64), Literal(code, DType.INT64)
    position = Apply(maps.where, (load_broadcast(holds, index), *arms), DType.INT64)
    return after_lookup(Lookup(position, code, clamp=False), Load(x, index))


check = primitive(
    Op("check", Kind.GATHER, _type, _array, _element, lambda grad, *_, **__: [grad, None], cost=2)
)


def checked(x: Tensor, holds: Tensor, message: str, indexes: bool = False) -> Tensor:
    """`x`, but an element for which `holds` is false raises `BadValue`, or else `BadIndex`.

    Only the elements that are read count, unless the result is among a graph's `size_sources`.
    """
    return check(x, holds, message=message, indexes=indexes)
