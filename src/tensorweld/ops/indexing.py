"""Gather and scatter: indices that come from data.

Both address a tensor from a grid of points. `sources` has an entry for each axis of the tensor:
the grid axis that it follows, or None where the next index operand gives the position. Index
operands broadcast to the grid.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tensorweld.errors import BadIndex, ModelError
from tensorweld.ir import element
from tensorweld.ir.checks import require_at_most
from tensorweld.ir.dtype import ALL, Array, DType
from tensorweld.ir.element import Index, Load, Scatter, axes_over, load_broadcast, lookup, positions
from tensorweld.ir.node import Kind, Op, Tensor, TensorType, primitive
from tensorweld.ir.size import Shape, Size, minimum, product
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.shapes import (
    broadcast_shapes,
    common_dtype,
    normalize_axis,
    replace_at,
    require_broadcasts_to,
)

Sources: TypeAlias = tuple[int | None, ...]
Combine: TypeAlias = Literal["replace", "add", "mul", "maximum", "minimum"]

_COMBINERS: dict[str, tuple[Op, np.ufunc]] = {
    "add": (maps.add, np.add),
    "mul": (maps.mul, np.multiply),
    "maximum": (maps.maximum, np.maximum),
    "minimum": (maps.minimum, np.minimum),
}


def _require_addressable(
    x: Tensor, indices: Sequence[Tensor], sources: Sources, grid: Shape
) -> None:
    if len(sources) != x.rank or sources.count(None) != len(indices):
        raise ModelError("each axis needs an index or a grid axis to follow")
    for index in indices:
        if not index.dtype.is_integer:
            raise ModelError(f"an index must be an integer, not {index.dtype}")
        require_broadcasts_to(index.shape, grid)
    for size, source in zip(x.shape, sources, strict=True):
        if source is None:
            require_at_most(minimum(product(grid), 1), size, "an empty axis cannot be indexed")
        else:
            require_at_most(grid[source], size, "the indices must not outgrow the data")


def _array_index(
    x: Array, indices: Sequence[Array], sources: Sources, grid: tuple[int, ...], clamp: bool
) -> tuple[Array, ...]:
    def in_range(index: Array, size: int) -> Array:
        index = index.astype(np.int64)
        if clamp:
            return np.clip(index, 0, size - 1)
        if 0 not in grid and (bad := index[(index < -size) | (index >= size)]).size:
            raise BadIndex(f"Index {bad[0]} is out of range for an axis of size {size}.")
        return index

    given, along = iter(indices), np.indices(grid, sparse=True)
    return tuple(
        np.broadcast_to(in_range(next(given), size) if source is None else along[source], grid)
        for size, source in zip(x.shape, sources, strict=True)
    )


def _element(
    x: Tensor, indices: Sequence[Tensor], sources: Sources, point: Index, clamp: bool
) -> Load:
    given = (load_broadcast(index, point) for index in indices)
    index = (
        lookup(next(given), size, clamp) if source is None else point[source]
        for size, source in zip(x.shape, sources, strict=True)
    )
    return Load(x, tuple(index))


def _gather_type(
    x: Tensor, *indices: Tensor, sources: Sources, shape: Shape, clamp: bool
) -> TensorType:
    _require_addressable(x, indices, sources, shape)
    return TensorType(x.dtype, shape)


def _gather_vjp(
    grad: Tensor, out: Tensor, x: Tensor, *indices: Tensor, sources: Sources, **attrs: Any
) -> list[Tensor | None]:
    zeros = views.full(x.shape, 0, x.dtype)
    return [scatter(zeros, grad, indices, sources, "add", attrs["clamp"]), *[None] * len(indices)]


_gather = primitive(
    Op(
        "gather",
        Kind.GATHER,
        _gather_type,
        lambda x, *indices, sources, shape, clamp: np.broadcast_to(
            x[_array_index(x, indices, sources, shape, clamp)], shape
        ),
        lambda index, x, *indices, sources, shape, clamp: _element(
            x, indices, sources, index, clamp
        ),
        _gather_vjp,
        cost=2,
    )
)


def _scatter_type(
    base: Tensor, updates: Tensor, *indices: Tensor, sources: Sources, combine: str, clamp: bool
) -> TensorType:
    _require_addressable(base, indices, sources, updates.shape)
    if combine != "replace" and combine not in _COMBINERS:
        raise ModelError(f"{combine!r} is not a way to combine updates")
    return TensorType(common_dtype((base, updates), ALL), base.shape)


def _scatter_array(
    base: Array, updates: Array, *indices: Array, sources: Sources, combine: str, clamp: bool
) -> Array:
    result = base.copy()
    index = tuple(i.ravel() for i in _array_index(base, indices, sources, updates.shape, clamp))
    if combine == "replace":
        result[index] = updates.ravel()
    else:
        _COMBINERS[combine][1].at(result, index, updates.ravel())
    return result


def _scatter_element(
    index: Index,
    base: Tensor,
    updates: Tensor,
    *indices: Tensor,
    sources: Sources,
    combine: str,
    clamp: bool,
) -> Scatter:
    over = axes_over(updates.shape, "r")
    target = _element(base, indices, sources, positions(over), clamp)
    how = combiner(combine, base.dtype)
    return Scatter(Load(base, index), over, target, Load(updates, positions(over)), how)


def combiner(combine: str, dtype: DType) -> Op | None:
    """The map that joins an update to an element, unless it replaces it."""
    if dtype is DType.BOOL and combine in ("add", "mul"):
        return maps.or_ if combine == "add" else maps.and_
    return None if combine == "replace" else _COMBINERS[combine][0]


def survivors(
    out: Tensor,
    base: Tensor,
    updates: Tensor,
    indices: Sequence[Tensor],
    sources: Sources,
    combine: Combine,
    clamp: bool,
) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Which elements of a scatter's base and updates are in its result, unless all are."""
    if combine in ("add", "mul"):
        return None, None
    if combine != "replace":
        written = gather(out, indices, sources, updates.shape, clamp)
        return maps.attains(base, out), maps.attains(updates, written)
    order, nothing = views.numbered(updates.shape), views.full(base.shape, -1, DType.INT64)
    last = scatter(nothing, order, indices, sources, "maximum", clamp)
    return last < 0, maps.equal(gather(last, indices, sources, updates.shape, clamp), order)


def _product_of_others(x: Tensor, groups: Tensor) -> Tensor:
    """For each element of a vector, the product of the others in its group, with no division."""

    def product_before(x: Tensor, groups: Tensor) -> Tensor:
        first = maps.not_equal(groups, reductions.shifted(groups, 0, -1))
        factors = maps.where(first, 0, reductions.shifted(x, 0, 0))
        return reductions.recurrence(maps.cast(first, x.dtype), factors, axis=0)

    order = reductions.argsort(groups, 0)
    x, groups = take(x, order, 0), take(groups, order, 0)
    after = views.flip(product_before(views.flip(x, 0), views.flip(groups, 0)), 0)
    others = product_before(x, groups) * after
    return scatter(views.full(x.shape, 0, x.dtype), others, [order], (None,), "add")


def _scatter_vjp(
    grad: Tensor,
    out: Tensor,
    base: Tensor,
    updates: Tensor,
    *indices: Tensor,
    sources: Sources,
    combine: Combine,
    clamp: bool,
) -> list[Tensor | None]:
    def at_updates(x: Tensor) -> Tensor:
        return gather(x, indices, sources, updates.shape, clamp)

    def into(x: Tensor, values: Tensor, how: Combine) -> Tensor:
        return scatter(x, values, indices, sources, how, clamp)

    kept, taken = survivors(out, base, updates, indices, sources, combine, clamp)
    if combine == "mul":
        places = at_updates(views.numbered(base.shape))
        others = _product_of_others(*(views.reshape(x, [x.size]) for x in (updates, places)))
        by_updates = at_updates(grad * base) * views.reshape(others, updates.shape)
        grads = into(grad, updates, "mul"), by_updates
    elif kept is None or taken is None:
        grads = grad, at_updates(grad)
    else:
        if combine != "replace":  # Ties share the gradient equally.
            grad = grad / into(maps.cast(kept, base.dtype), maps.cast(taken, base.dtype), "add")
        grads = maps.where(kept, grad, 0), maps.where(taken, at_updates(grad), 0)
    return [*grads, *[None] * len(indices)]


_scatter = primitive(
    Op("scatter", Kind.ORDERED, _scatter_type, _scatter_array, _scatter_element, _scatter_vjp, 8)
)


def _compact_element(
    index: Index, values: Tensor, flags: Tensor, starts: Tensor, *, count: Size, block: Size
) -> Scatter:
    blocks = element.Axis("r0", starts.size)
    passed, is_even = blocks.position * block, starts.size * block == values.size
    within = element.Axis("r1", block if is_even else minimum(block, values.size - passed))
    point, nothing = (passed + within.position,), Tensor(TensorType(values.dtype, (count,)))
    first = Load(nothing, (lookup(Load(starts, (blocks.position,)), count, clamp=True),))
    base, over = element.Literal(0, values.dtype), (blocks, within)
    return Scatter(base, over, first, Load(values, point), None, kept=Load(flags, point))


compact = primitive(
    Op(
        "compact",
        Kind.ORDERED,
        lambda values, flags, starts, count, block: TensorType(values.dtype, (count,)),
        lambda values, flags, starts, count, block: values[flags],
        _compact_element,
        cost=4,
    )
)
"""The `count` flagged elements of a vector. `starts` has how many lie before each `block`."""


def gather(
    x: Tensor, indices: Sequence[Tensor], sources: Sources, shape: Shape, clamp: bool = False
) -> Tensor:
    """Read `x` at each point of a grid of `shape`.

    A negative index counts from the end, and one out of range fails the call. With `clamp`,
    indices are clamped to the axis instead.
    """
    return _gather(x, *indices, sources=tuple(sources), shape=tuple(shape), clamp=clamp)


def scatter(
    base: Tensor,
    updates: Tensor,
    indices: Sequence[Tensor],
    sources: Sources,
    combine: Combine = "replace",
    clamp: bool = False,
) -> Tensor:
    """`base` with `updates`, whose shape is the grid, combined into it in row-major order."""
    return _scatter(base, updates, *indices, sources=tuple(sources), combine=combine, clamp=clamp)


def take(x: Tensor, index: Tensor, axis: int, clamp: bool = False) -> Tensor:
    """`np.take`."""
    axis = normalize_axis(axis, x.rank)
    after = x.rank - axis - 1
    sources = (*range(axis), None, *range(axis + index.rank, axis + index.rank + after))
    spread = views.reshape(index, index.shape + (1,) * after)
    return gather(x, [spread], sources, replace_at(x.shape, axis, *index.shape), clamp)


def subscript(
    shape: Sequence[Size], indices: Mapping[int, Tensor], lead: int
) -> tuple[list[Tensor], Sources, Shape]:
    """The index operands, sources and grid of NumPy's indexing by an array for some axes.

    The arrays broadcast to one block of axes, which comes after `lead` of the other axes.
    """
    block = broadcast_shapes(*(index.shape for index in indices.values()))
    kept = [size for axis, size in enumerate(shape) if axis not in indices]
    grid = (*kept[:lead], *block, *kept[lead:])
    follow = iter([*range(lead), *range(lead + len(block), len(grid))])
    sources = tuple(None if axis in indices else next(follow) for axis in range(len(shape)))
    after = (1,) * (len(kept) - lead)
    operands = [views.reshape(x, x.shape + after) if x.rank else x for x in indices.values()]
    return operands, sources, grid


def along_axis(rank: int, axis: int) -> Sources:
    """The sources that index one axis and follow the grid on the others."""
    axis = normalize_axis(axis, rank)
    return tuple(None if other == axis else other for other in range(rank))


def take_along_axis(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """`np.take_along_axis`: the other axes broadcast."""
    axis = normalize_axis(axis, x.rank)
    if index.rank != x.rank:
        raise ModelError(f"the index has {index.rank} axes, but the data has {x.rank}")
    wide = [index.shape[a] if a != axis and size == 1 else size for a, size in enumerate(x.shape)]
    x = views.broadcast_to(x, wide)
    shape = replace_at(x.shape, axis, index.shape[axis])
    return gather(x, [index], along_axis(x.rank, axis), shape)


def sort(x: Tensor, axis: int) -> Tensor:
    return take_along_axis(x, reductions.argsort(x, axis), axis)
