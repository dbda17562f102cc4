"""Where a mask is true. A pass turns most uses of these positions into selects."""

from typing import Any

import numpy as np

from tensorweld.frontends.numpy.functions.raising import differ
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import invalid
from tensorweld.frontends.numpy.tracing.operands import fresh, tensor_of, tracer_of
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape
from tensorweld.ops import host, views
from tensorweld.passes.sharing import alike


def require_covers(mask: Tensor, shape: Shape) -> Tensor:
    """The mask, with its sizes spelled as those of the leading axes that it selects from."""
    covered = shape[: mask.rank]
    if len(covered) < mask.rank or any(map(differ, mask.shape, covered)):
        message = f"a mask of shape {mask.shape} cannot index axes of {covered}."
        raise invalid(message, kind=IndexError)
    return views.reshape(mask, covered)


def _positions(mask: Tensor) -> Tensor:
    """`[rank, count]`. Every use of one mask has the same count."""
    if mask.value is not None:
        return tensor_of(np.argwhere(mask.value).T)
    sources = active_trace().size_sources
    for known in sources:
        if known.node and known.node.op is host.nonzero and alike(known.node.inputs[0], mask):
            return known
    sources.append(host.nonzero(mask, count=active_trace().new_name("selected")))
    return sources[-1]


def coordinates(mask: Tensor) -> list[Any]:
    found = _positions(mask)
    rows = (views.narrow(found, 0, axis, 1) for axis in range(mask.rank))
    return [fresh(views.reshape(row, found.shape[1:])) for row in rows]


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Any, ...]:
    if not np.ndim(a):
        raise invalid("np.nonzero needs an axis. Write np.atleast_1d(x).nonzero().")
    return tuple(coordinates(tensor_of(a, DType.BOOL)))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    return nonzero(np.ravel(tracer_of(a)))[0]


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    if not np.ndim(a):
        return argwhere(np.ravel(a))[:, :0]
    return fresh(_positions(tensor_of(a, DType.BOOL))).T


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    if np.ndim(condition) != 1:
        raise invalid("np.compress takes a condition with one axis.")
    return np.take(tracer_of(a), flatnonzero(condition), axis)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return compress(np.ravel(condition), arr)
