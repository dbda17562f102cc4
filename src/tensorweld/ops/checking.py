"""Conditions on data that fail a call. Kernels report one as they do an index out of range."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorweld.errors import BadIndex, BadValue, InputError, ModelError, input_error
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

RAISED = {
    kind.__name__: kind
    for kind in (ValueError, OverflowError, ZeroDivisionError, FloatingPointError)
}
"""The classes of Python's that a check can name. Saved plans rely on their order."""
_ERRORS = (BadValue, BadIndex, *RAISED.values())
_LONGER_THAN_ANY_AXIS, _CLASS_BIT = 1 << 60, 33


def code_of(message: str, indexes: bool, raises: str = "") -> int:
    """The size of the axis that a failed check claims to have left, which tells it from others."""
    kind = _ERRORS.index(RAISED[raises]) if raises else int(indexes)
    text = 2 * zlib.crc32(message.encode())
    return _LONGER_THAN_ANY_AXIS + (kind // 2 << _CLASS_BIT) + text + kind % 2


def error_for(code: int) -> Callable[[str], InputError] | None:
    """None for the size of a real axis."""
    if code < _LONGER_THAN_ANY_AXIS:
        return None
    pair = code - _LONGER_THAN_ANY_AXIS >> _CLASS_BIT
    return partial(input_error, _ERRORS[(2 * pair + code % 2) % len(_ERRORS)])


def after_lookup(checked: Lookup, expr: Expr) -> Expr:
    """`expr`, but still failing where an index that it does not need is out of range."""
    test = Apply(maps.less, (Position(checked.size), Position(0)), DType.BOOL)
    return Apply(maps.where, (test, expr, expr), expr.dtype)


def _type(x: Tensor, holds: Tensor, message: str, indexes: bool, raises: str = "") -> TensorType:
    if raises and raises not in RAISED:
        raise ModelError(f"a check cannot raise {raises!r}")
    if holds.dtype is not DType.BOOL:
        raise ModelError(f"a condition must be bool, not {holds.dtype}")
    require_broadcasts_to(holds.shape, x.shape)
    return x.type


def _array(x: Array, holds: Array, message: str, indexes: bool, raises: str = "") -> Array:
    if x.size and not np.all(holds):
        raise input_error(RAISED[raises] if raises else _ERRORS[indexes], f"{message}.")
    return x


def _element(index: Index, x: Tensor, holds: Tensor, **attrs: Any) -> Expr:
    code = code_of(**attrs)
    arms = Literal(0, DType.INT64), Literal(code, DType.INT64)
    position = Apply(maps.where, (load_broadcast(holds, index), *arms), DType.INT64)
    return after_lookup(Lookup(position, code, clamp=False), Load(x, index))


check = primitive(
    Op("check", Kind.GATHER, _type, _array, _element, lambda grad, *_, **__: [grad, None], cost=2)
)


def checked(
    x: Tensor,
    holds: Tensor,
    message: str,
    indexes: bool = False,
    raises: type[Exception] | None = None,
) -> Tensor:
    """`x`, but an element for which `holds` is false raises `BadValue`, or else `BadIndex`.

    One of `RAISED` may be named instead. Only the elements that are read count, unless the result
    is among a graph's `size_sources`.
    """
    named = {"raises": raises.__name__} if raises else {}
    return check(x, holds, message=message, indexes=indexes, **named)
