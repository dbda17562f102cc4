"""Which elements of each operand reach the result that is being differentiated.

An element that a selection drops has the gradient 0, and so has whatever was computed only for it.
Multiplying by that 0 would turn an infinite derivative into NaN, so the sweep carries a mask
beside each gradient. A derivative that merely happens to be 0 drops nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import nodes_behind
from tensorweld.ir.node import PRIMITIVES, Kind, Node, Tensor, constant
from tensorweld.ir.size import Shape, product
from tensorweld.ops import indexing, maps, reductions, views
from tensorweld.ops.shapes import replace_at
from tensorweld.ops.windows import Sliding, overlap_add, window

Mask: TypeAlias = Tensor | None
"""Bools that broadcast to a tensor's shape, and are kept as small as they can be. None is all."""

_MOST_FOLDED = 4096
_ADDING = ("add", "sub", "neg", "cast", "complex", "real", "imag", "sum", "cumsum", "overlap_add")
_ANY = PRIMITIVES["max"]


def both(outer: Mask, inner: Tensor) -> Tensor:
    return inner if outer is None else outer & inner


def either(a: Mask, b: Mask) -> Mask:
    """The union. The two arms of a `where` join up again, so its mask goes no further."""
    if a is None or b is None:
        return None
    for one, other in ((a, b), (b, a)):
        (outer, inner), (other_outer, other_inner) = _factors(one), _factors(other)
        if other in (one, outer) or (other.op is _ANY and _operands(other)[0] is one):
            return other
        if outer is other_outer and inner.op is maps.not_ and _operands(inner)[0] is other_inner:
            return outer
    return a | b


def _operands(x: Tensor) -> tuple[Tensor, ...]:
    return x.node.inputs if x.node else ()


def _factors(mask: Tensor) -> tuple[Mask, Tensor]:
    return (_operands(mask)[0], _operands(mask)[1]) if mask.op is maps.and_ else (None, mask)


def narrowed(mask: Mask, shape: Shape) -> Mask:
    """Undo a broadcast from `shape`: an element is reached if any copy of it is."""
    if mask is None:
        return None
    extra = max(mask.rank - len(shape), 0)
    sizes = ((1,) * extra + shape)[len(shape) + extra - mask.rank :]
    axes = [axis for axis, size in enumerate(sizes) if size == 1]
    if _marks_every_line(mask, axes):
        return None
    mask = _any(mask, axes)
    return views.reshape(mask, mask.shape[extra:])


def _marks_every_line(mask: Tensor, axes: Sequence[int]) -> bool:
    """A loss that takes a label from each row reaches all rows, and needs no mask of them."""
    if not mask.node or mask.node.op.name != "scatter":
        return False
    points = mask.node.inputs[1]
    return unbroadcast(points).scalar == 1 and all(
        axis in axes if source is None else points.shape[source] == mask.shape[axis]
        for axis, source in enumerate(mask.node.attrs["sources"])
    )


def unbroadcast(x: Tensor) -> Tensor:
    return _operands(x)[0] if x.op is PRIMITIVES["broadcast"] else x


def _any(mask: Tensor, axes: Sequence[int]) -> Tensor:
    return reductions.max(mask, [axis for axis in axes if mask.shape[axis] != 1], keepdims=True)


def _filled(shape: Shape, value: bool) -> Tensor:
    """A small one is a constant, so that the masks of slices fold away."""
    sizes: Any = shape
    if all(isinstance(size, int) for size in shape) and product(sizes) in range(_MOST_FOLDED + 1):
        return constant(np.full(sizes, value))
    return views.full(shape, value, DType.BOOL)


def spread(mask: Mask, shape: Shape) -> Tensor:
    return _filled(shape, True) if mask is None else views.broadcast_to(mask, shape)


def operand_masks(node: Node, masks: Sequence[Mask]) -> Sequence[Mask]:
    """A mask for each operand, from those of the results. Broadcasts are not undone."""
    if node.op.kind is Kind.REGION:
        return _through_body(node, masks)
    rule = _RULES.get(node.op.name, _same if node.op.kind is Kind.MAP else None)
    if rule is None or (masks[0] is None and not selects(node)):
        return [None] * len(node.inputs)
    [mask] = masks
    if mask is not None:
        mask = views.reshape(mask, (1,) * (node.output.rank - mask.rank) + mask.shape)
    return rule(mask, node.output, *node.inputs, **node.attrs)


def selects(node: Node) -> bool:
    """Can it drop elements of its operands, even if all of its own are reached?"""
    choosing = ("where", "maximum", "minimum", "max", "min", "cummax")
    dropping = (*choosing, "slice", "place", "gather", "window")
    return node.op.name in dropping or node.attrs.get("combine") in ("replace", *dropping)


def only_moves(node: Node) -> bool:
    """Does its derivative just copy, select and add gradients, so that zeros stay zeros?"""
    moves = node.op.kind in (Kind.VIEW, Kind.GATHER) or selects(node)
    return moves or node.op.name in _ADDING


def multiplies_across(node: Node) -> bool:
    """Does its derivative add up products in which an unreached element may be a factor?"""
    names = ("matmul", "conv", "cumprod", "recurrence")
    is_product = node.op.name in names or node.attrs.get("combine") == "mul"
    return is_product and node.op.kind is not Kind.REGION


def _through_body(node: Node, masks: Sequence[Mask]) -> list[Mask]:
    reached: dict[Tensor, Mask] = {}

    def reach(tensors: Sequence[Tensor], found: Sequence[Mask]) -> None:
        for x, mask in zip(tensors, found, strict=True):
            mask = narrowed(mask, x.shape)
            reached[x] = either(reached[x], mask) if x in reached else mask

    outputs = node.attrs["body"].inline(*node.inputs)
    reach(outputs, masks)
    for inner in reversed(nodes_behind(outputs, stop=node.inputs)):
        reach(inner.inputs, operand_masks(inner, [reached.get(x) for x in inner.outputs]))
    return [reached.get(x) for x in node.inputs]


def _same(mask: Mask, out: Tensor, *operands: Tensor, **attrs: Any) -> list[Mask]:
    return [mask] * len(operands)


def _extreme(mask: Mask, out: Tensor, x: Tensor, y: Tensor) -> list[Mask]:
    return [both(mask, maps.attains(operand, out)) for operand in (x, y)]


def _reduced(mask: Mask, out: Tensor, x: Tensor, axes: Sequence[int], keepdims: bool) -> list[Mask]:
    return [mask if mask is None or keepdims else views.expand_dims(mask, axes)]


def _reduced_extreme(
    mask: Mask, out: Tensor, x: Tensor, axes: Sequence[int], keepdims: bool
) -> list[Mask]:
    [rows] = _reduced(mask, out, x, axes, keepdims)
    return [both(rows, maps.attains(x, out if keepdims else views.expand_dims(out, axes)))]


def _scanned(mask: Tensor, out: Tensor, *operands: Tensor, axis: int) -> list[Mask]:
    """Everything up to the last element that is reached."""
    if mask.shape[axis] != 1:
        places = views.iota(out.shape[axis], out.rank - 1 - axis)
        mask = places <= reductions.max(maps.where(mask, places, -1), axis, keepdims=True)
    return [mask] * len(operands)


def _running_maxima(mask: Mask, out: Tensor, x: Tensor, axis: int) -> list[Mask]:
    if mask is None:
        return [maps.attains(x, out)]
    assert out.op and out.op.vjp
    [counts] = out.op.vjp(maps.cast(spread(mask, out.shape), x.dtype), out, x, axis=axis)
    assert counts is not None
    return [counts > 0]


def _reshaped(mask: Tensor, out: Tensor, x: Tensor, shape: Shape) -> list[Mask]:
    """A mask of whole rows stays one."""
    varying = max((axis + 1 for axis, size in enumerate(mask.shape) if size != 1), default=0)
    for lead in range(varying, out.rank):
        for kept in range(x.rank + 1):
            if product(shape[:lead]) == product(x.shape[:kept]):
                rows = spread(mask, shape[:lead] + mask.shape[lead:])
                return [views.reshape(rows, x.shape[:kept] + (1,) * (x.rank - kept))]
    return [views.reshape(spread(mask, shape), x.shape)]


def _uniform(mask: Mask, shape: Shape, axes: Sequence[int]) -> Shape:
    """`shape`, with 1 for those of `axes` along which the mask does not vary."""
    return tuple(
        1 if axis in axes and (mask is None or mask.shape[axis] == 1) else size
        for axis, size in enumerate(shape)
    )


def _slice_shapes(
    mask: Mask, whole: Tensor, part: Tensor, starts: Shape, steps: tuple[int, ...]
) -> tuple[Shape, Shape]:
    """The shapes of the two masks."""
    uncut = [
        axis
        for axis, size in enumerate(whole.shape)
        if (starts[axis], steps[axis], part.shape[axis]) == (0, 1, size)
    ]
    return _uniform(mask, whole.shape, uncut), _uniform(mask, part.shape, uncut)


def _sliced(mask: Mask, out: Tensor, x: Tensor, shape: Shape, **at: Any) -> list[Mask]:
    if mask is None and shape == x.shape:
        return [None]
    whole, part = _slice_shapes(mask, x, out, **at)
    return [views.place(_filled(whole, False), spread(mask, part), **at)]


def _placed(mask: Mask, out: Tensor, base: Tensor, x: Tensor, **at: Any) -> list[Mask]:
    whole, part = _slice_shapes(mask, base, x, **at)
    marks = spread(mask, whole)
    return [
        views.place(marks, _filled(part, False), **at),
        None if mask is None else views.strided_slice(marks, shape=part, **at),
    ]


def _joined(mask: Tensor, out: Tensor, *parts: Tensor, axis: int) -> Sequence[Mask]:
    if mask.shape[axis] == 1:
        return [mask] * len(parts)
    return views.split(mask, [part.shape[axis] for part in parts], axis)


def _gathered(
    mask: Mask, out: Tensor, x: Tensor, *indices: Tensor, sources: indexing.Sources, **attrs: Any
) -> list[Mask]:
    nothing = _filled(x.shape, False)
    points = views.broadcast_to(constant(True) if mask is None else mask, out.shape)
    read = indexing.scatter(nothing, points, indices, sources, "maximum", attrs["clamp"])
    return [read, *[None] * len(indices)]


def _scattered(
    mask: Mask, out: Tensor, base: Tensor, updates: Tensor, *indices: Tensor, **attrs: Any
) -> list[Mask]:
    sources, clamp = attrs["sources"], attrs["clamp"]
    kept, taken = indexing.survivors(out, base, updates, indices, sources, attrs["combine"], clamp)
    if mask is not None:
        read = indexing.gather(spread(mask, out.shape), indices, sources, updates.shape, clamp)
        kept, taken = both(kept, mask), both(taken, read)
    return [kept, taken, *[None] * len(indices)]


def _covered(mask: Mask, sliding: Sliding, sizes: Shape, lead: int) -> Tensor:
    """The elements under the taps that are reached, after `lead` axes that stay as they are."""
    leading = (1,) * lead if mask is None else mask.shape[:lead]
    taps = spread(mask, leading + sliding.counts + sliding.kernel)
    return overlap_add(maps.cast(taps, DType.FLOAT32), sliding, sizes) > 0


def _windowed(mask: Mask, out: Tensor, x: Tensor, fill: float, **attrs: Any) -> list[Mask]:
    sliding = Sliding(**attrs)
    return [_covered(mask, sliding, x.shape[-sliding.rank :], x.rank - sliding.rank)]


def _multiplied(mask: Tensor, out: Tensor, left: Tensor, right: Tensor, **_: Any) -> list[Mask]:
    return [_any(mask, [out.rank - 1]), _any(mask, [out.rank - 2])]


def _convolved(
    mask: Tensor, out: Tensor, x: Tensor, weight: Tensor, groups: int, dtype: None, **attrs: Any
) -> list[Mask]:
    sliding = Sliding(**attrs)
    lead = x.rank - sliding.rank
    filters = _any(mask, [0, *range(lead, out.rank)])
    if (
        lead == 2 and groups > 1 and mask.shape[1] != 1
    ):  # Depthwise: each input has its own outputs.
        split = replace_at(mask.shape, 1, groups, mask.shape[1] // groups)
        windows = reductions.max(views.reshape(mask, split), 2)
    else:
        windows = _any(mask, [lead - 1])
    taps = views.reshape(windows, windows.shape + (1,) * sliding.rank)
    return [
        _covered(taps, sliding, x.shape[lead:], lead),
        views.reshape(filters, (*filters.shape[1:], 1)),
    ]


_RULES: dict[str, Callable[..., Sequence[Mask]]] = {
    "where": lambda mask, out, taken, x, y: (None, both(mask, taken), both(mask, ~taken)),
    "maximum": _extreme,
    "minimum": _extreme,
    "sum": _reduced,
    "prod": _reduced,
    "max": _reduced_extreme,
    "min": _reduced_extreme,
    "mix": lambda mask, out, x, matrix, axis: [_any(mask, [axis])],
    "cumsum": _scanned,
    "cumprod": _scanned,
    "cummax": _running_maxima,
    "recurrence": _scanned,
    "broadcast": _same,
    "check": _same,
    "reshape": _reshaped,
    "transpose": lambda mask, out, x, order: [views.transpose(mask, views.inverse_order(order))],
    "slice": _sliced,
    "place": _placed,
    "concat": _joined,
    "gather": _gathered,
    "scatter": _scattered,
    "window": _windowed,
    "overlap_add": lambda mask, out, x, sizes, **attrs: [
        window(spread(mask, mask.shape[: -len(sizes)] + sizes), Sliding(**attrs))
    ],
    "matmul": _multiplied,
    "conv": _convolved,
}
