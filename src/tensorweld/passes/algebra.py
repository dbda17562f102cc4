"""Algebraic clean-up. Except for small powers, every rule keeps each bit of the result."""

import math
from collections.abc import Callable

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ops import maps, views
from tensorweld.passes.runner import graph_pass

_CONCAT_RUN = 32
"""A wide concat is joined in runs of this many parts, since each part is a branch in its code."""


@graph_pass
def simplify(graph: Graph) -> Graph:
    return graph.rewrite(simplified)


def simplified(node: Node) -> Tensor | None:
    if node.op.kind is Kind.MAP and any(_source(x, "broadcast") is not None for x in node.inputs):
        # Maps broadcast by themselves, and are cheaper done before the rest of it.
        narrow = [_unwrapped(x, "broadcast") for x in node.inputs]
        small = node.op(*narrow, **node.attrs)
        assert small.node
        simpler = simplified(small.node)
        return views.broadcast_to(small if simpler is None else simpler, node.output.shape)
    rule = _RULES.get(node.op.name)
    result = rule(node, *node.inputs) if rule else None
    return None if result is None else views.broadcast_to(result, node.output.shape)


def _source(x: Tensor, name: str) -> Tensor | None:
    return x.node.inputs[0] if x.node and x.node.op.name == name else None


def _unwrapped(x: Tensor, name: str) -> Tensor:
    source = _source(x, name)
    return x if source is None else source


def _is_zero(x: Tensor, sign: float) -> bool:
    """Only -0.0 can be added to any float, and only +0.0 taken from it, to no effect."""
    return x.scalar == 0 and (not x.dtype.is_float or math.copysign(1, x.scalar) == sign)


def _add(node: Node, x: Tensor, y: Tensor) -> Tensor | None:
    return x if _is_zero(y, -1) else y if _is_zero(x, -1) else None


def _mul(node: Node, x: Tensor, y: Tensor) -> Tensor | None:
    return x if y.scalar == 1 else y if x.scalar == 1 else None


def _div(node: Node, x: Tensor, y: Tensor) -> Tensor | None:
    divisor = y.scalar
    if divisor == 1:
        return x
    if divisor and abs(math.frexp(divisor)[0]) == 0.5 and 2**-14 <= abs(divisor) <= 2**14:
        return x * (1 / divisor)
    return None


def _pow(node: Node, x: Tensor, y: Tensor) -> Tensor | None:
    if y.scalar == 1:
        return x
    if y.scalar == 2:
        return x * x
    if x.dtype.widened is not x.dtype:  # Each product would round to 16 bits.
        return None
    if y.scalar == 3:
        return x * x * x
    if y.scalar == 4:
        square = x * x
        return square * square
    return 1 / x if y.scalar == -1 and x.dtype.is_float else None


def _where(node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
    if maps.only_gates_gradient(node):
        return y
    return None if condition.scalar is None else x if condition.scalar else y


def _and(node: Node, x: Tensor, y: Tensor) -> Tensor | None:
    return _mul(node, x, y) if x.dtype is DType.BOOL else None


def _cast(node: Node, x: Tensor) -> Tensor | None:
    source = _source(x, "cast")
    if source is None or not _holds_every_value(x.dtype, source.dtype):
        return None
    return maps.cast(source, node.output.dtype)


def _holds_every_value(wide: DType, narrow: DType) -> bool:
    if DType.BFLOAT16 in (wide, narrow):
        return wide in (DType.FLOAT32, DType.FLOAT64)
    same_family = narrow is DType.BOOL or wide.is_float == narrow.is_float
    return same_family and np.can_cast(narrow.numpy, wide.numpy)


def _reshape(node: Node, x: Tensor) -> Tensor | None:
    source = _source(x, "reshape")
    return None if source is None else views.reshape(source, node.output.shape)


def _transpose(node: Node, x: Tensor) -> Tensor | None:
    order = node.attrs["order"]
    if x.node and x.node.op is node.op:
        return views.transpose(x.node.inputs[0], [x.node.attrs["order"][axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return views.reshape(_unwrapped(x, "reshape"), node.output.shape)
    return None


def _concat(node: Node, *parts: Tensor) -> Tensor | None:
    axis = node.attrs["axis"]
    kept = [part for part in parts if part.shape[axis] != 0]
    while len(kept) > 2 * _CONCAT_RUN:
        starts = range(0, len(kept), _CONCAT_RUN)
        kept = [views.concat(kept[start : start + _CONCAT_RUN], axis) for start in starts]
    return views.concat(kept, axis) if 0 < len(kept) < len(parts) else None


def _place(node: Node, base: Tensor, part: Tensor) -> Tensor | None:
    return part if part.shape == base.shape and set(node.attrs["steps"]) <= {1} else None


_RULES: dict[str, Callable[..., Tensor | None]] = {
    "add": _add,
    "sub": lambda node, x, y: x if _is_zero(y, 1) else None,
    "mul": _mul,
    "div": _div,
    "pow": _pow,
    "neg": lambda node, x: _source(x, "neg"),
    "not": lambda node, x: _source(x, "not"),
    "and": _and,
    "where": _where,
    "cast": _cast,
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": lambda node, x: _source(x, "broadcast"),
    "concat": _concat,
    "place": _place,
}
