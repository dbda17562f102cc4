"""Reductions, scans and sorting."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import ARITHMETIC, FLOATS, REAL, Array, DType
from tensorweld.ir.element import Axis, Index, Load, Reduce, Scan, Sort
from tensorweld.ir.node import Kind, Op, Tensor, TensorType, as_tensor, primitive
from tensorweld.ir.size import Shape, product, provably_at_most
from tensorweld.ops import maps, views
from tensorweld.ops.maps import cast, where, widen, widen_array
from tensorweld.ops.shapes import common_dtype, normalize_axes, normalize_axis

Axes: TypeAlias = int | Iterable[int] | None


def _reduction(
    name: str,
    dtypes: Collection[DType],
    combine: Op,
    identity: Callable[[DType], int | float],
    ufunc: np.ufunc,
    vjp: Callable[[Tensor, Tensor, Tensor, tuple[int, ...]], Tensor],
) -> Op:
    """`vjp` gets the gradient and the result with their reduced axes kept."""

    def infer(x: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> TensorType:
        sizes = [
            (1 if a in axes else s) for a, s in enumerate(x.shape) if keepdims or a not in axes
        ]
        return TensorType(common_dtype([x], dtypes), tuple(sizes))

    def reference(x: Array, *, axes: tuple[int, ...], keepdims: bool) -> Any:
        dtype = DType.of(x.dtype)
        wide = x.astype(complex if dtype.is_complex else float) if dtype.is_inexact else x
        return ufunc.reduce(wide, axes, wide.dtype, keepdims=keepdims, initial=identity(dtype))

    def lower(index: Index, x: Tensor, *, axes: tuple[int, ...], keepdims: bool) -> Reduce:
        over = {axis: Axis(f"r{n}", x.shape[axis]) for n, axis in enumerate(axes)}
        kept = (i for axis, i in enumerate(index) if not (keepdims and axis in axes))
        source = tuple(over[a].position if a in over else next(kept) for a in range(x.rank))
        return Reduce(combine, identity(x.dtype), tuple(over.values()), Load(x, source))

    def backward(
        grad: Tensor, out: Tensor, x: Tensor, *, axes: tuple[int, ...], keepdims: bool
    ) -> tuple[Tensor]:
        shape = infer(x, axes=axes, keepdims=True).shape
        return (vjp(views.reshape(grad, shape), views.reshape(out, shape), x, axes),)

    return primitive(Op(name, Kind.REDUCE, infer, reference, lower, backward, combine.cost))


def _extreme_vjp(grad: Tensor, out: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Ties share the gradient equally."""
    chosen = maps.attains(x, out)
    return where(chosen, grad / sum(cast(chosen, x.dtype), axes, keepdims=True), 0)


def shifted(x: Tensor, axis: int, first: float) -> Tensor:
    """Each element's predecessor along the axis, and `first` where there is none."""
    longer = views.pad(x, [(int(other == axis), 0) for other in range(x.rank)], first)
    return views.narrow(longer, axis, 0, x.shape[axis])


def _prod_vjp(grad: Tensor, out: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The product of the other elements. Dividing `out` would fail at zeros and on underflow."""
    for axis in axes:
        before = cumprod(shifted(x, axis, 1), axis)
        after = views.flip(cumprod(shifted(views.flip(x, axis), axis, 1), axis), axis)
        grad = grad * before * after
        x = prod(x, axis, keepdims=True)
    return grad


_sum = _reduction(
    "sum",
    ARITHMETIC,
    maps.add,
    lambda dtype: 0,
    np.add,
    lambda grad, out, x, axes: views.broadcast_to(grad, x.shape),
)
_prod = _reduction("prod", ARITHMETIC, maps.mul, lambda dtype: 1, np.multiply, _prod_vjp)
_max = _reduction("max", REAL, maps.maximum, lambda dtype: dtype.lowest, np.maximum, _extreme_vjp)
_min = _reduction("min", REAL, maps.minimum, lambda dtype: dtype.highest, np.minimum, _extreme_vjp)


def _reducer(op: Op) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
        normal = normalize_axes(axes, x.rank)
        return op(x, axes=normal, keepdims=bool(keepdims)) if normal else x

    return reduce


# Over no elements, each gives its identity. On bool, max is `any` and min is `all`.
sum, prod, max, min = map(_reducer, (_sum, _prod, _max, _min))


def mean(x: Tensor, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """Of floats. The 16-bit ones are summed and divided in float32."""
    normal = normalize_axes(axes, x.rank)
    total = sum(widen(x), normal, keepdims)
    return cast(total / product(x.shape[axis] for axis in normal), x.dtype)


def sum_to(x: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape`."""
    padded = (1,) * (x.rank - len(shape)) + shape
    stretched = [axis for axis, size in enumerate(padded) if size == 1 and x.shape[axis] != 1]
    return views.reshape(sum(x, stretched, keepdims=True), shape)


def _arg_extreme(x: Tensor, extreme: Tensor, axis: int, keepdims: bool, last: bool) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    count = x.shape[axis]
    # Narrow positions fill a vector twice as well.
    dtype = DType.INT32 if provably_at_most(count, 2**31 - 1) else DType.INT64
    places = cast(views.iota(count, x.rank - 1 - axis), dtype)
    found = maps.attains(x, extreme)
    if last:
        return cast(max(where(found, places, 0), axis, keepdims), DType.INT64)
    return cast(min(where(found, places, as_tensor(count, dtype)), axis, keepdims), DType.INT64)


def argmax(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The first position of the maximum, or the last. NaN counts as the maximum."""
    return _arg_extreme(x, max(x, axis, keepdims=True), axis, keepdims, last)


def argmin(x: Tensor, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    return _arg_extreme(x, min(x, axis, keepdims=True), axis, keepdims, last)


def _scan(name: str, combine: Op, ufunc: np.ufunc, vjp: Callable[..., tuple[Tensor]]) -> Op:
    def reference(x: Array, axis: int) -> Array:
        wide = widen_array(x)
        return ufunc.accumulate(wide, axis, wide.dtype)

    return primitive(
        Op(
            name,
            Kind.ORDERED,
            lambda x, axis: TensorType(common_dtype([x], ARITHMETIC), x.shape),
            reference,
            lambda index, x, axis: Scan(combine, axis, Load(x, index)),
            vjp,
            cost=8,
        )
    )


def _sum_from_end(x: Tensor, axis: int) -> Tensor:
    return views.flip(cumsum(views.flip(x, axis), axis), axis)


def _carried_back(grad: Tensor, factors: Tensor, axis: int) -> Tensor:
    """The transpose of `recurrence` by these factors."""
    following = shifted(views.flip(factors, axis), axis, 0)
    return views.flip(recurrence(views.flip(grad, axis), following, axis=axis), axis)


def _cumprod_vjp(grad: Tensor, out: Tensor, x: Tensor, axis: int) -> tuple[Tensor]:
    """It never divides, so derivatives of every order are right at zeros and near them."""
    return (_carried_back(grad, x, axis) * shifted(out, axis, 1),)


def places_of_extremes(x: Tensor, running: Tensor, axis: int) -> Tensor:
    """Where each of the `running` maxima or minima of `x` was last attained."""
    places = views.iota(x.shape[axis], x.rank - 1 - axis)
    return cummax(where(maps.attains(x, running), places, 0), axis)


def _cummax_vjp(grad: Tensor, out: Tensor, x: Tensor, axis: int) -> tuple[Tensor]:
    """Each run of one maximum adds up its gradients, for the element that starts it."""
    starts_run = maps.attains(x, out)
    return (where(starts_run, _carried_back(grad, cast(~starts_run, grad.dtype), axis), 0),)


def _recurrence_type(terms: Tensor, factors: Tensor, *, axis: int) -> TensorType:
    if terms.shape != factors.shape or axis not in range(terms.rank):
        raise ModelError("it takes a factor for each term, and one of their axes")
    return TensorType(common_dtype([terms, factors], FLOATS), terms.shape)


def _recurrence_array(terms: Array, factors: Array, axis: int) -> Array:
    result = widen_array(terms).copy()
    totals, scales = (np.moveaxis(x, axis, 0) for x in (result, widen_array(factors)))
    for n, scale in enumerate(scales):
        totals[n] += np.where(scale == 0, 0, scale * (totals[n - 1] if n else 0))
    return result


def _recurrence_vjp(
    grad: Tensor, out: Tensor, terms: Tensor, factors: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    carried = _carried_back(grad, factors, axis)
    return carried, carried * shifted(out, axis, 0)


# y[i] = terms[i] + factors[i] * y[i - 1], from 0. A factor of 0 starts afresh, even after NaN.
recurrence: Op = primitive(
    Op(
        "recurrence",
        Kind.ORDERED,
        _recurrence_type,
        _recurrence_array,
        lambda index, x, factors, axis: Scan(maps.add, axis, Load(x, index), Load(factors, index)),
        _recurrence_vjp,
        cost=12,
    )
)
_cumsum = _scan("cumsum", maps.add, np.add, lambda g, out, x, axis: (_sum_from_end(g, axis),))
_cumprod = _scan("cumprod", maps.mul, np.multiply, _cumprod_vjp)
_cummax = _scan("cummax", maps.maximum, np.maximum, _cummax_vjp)
_argsort = primitive(
    Op(
        "argsort",
        Kind.ORDERED,
        lambda x, axis: TensorType(DType.INT64, x.shape),
        lambda x, axis: np.argsort(widen_array(x), axis, kind="stable"),
        lambda index, x, axis: Sort(axis, Load(x, index)),
        cost=400,
    )
)


def cumsum(x: Tensor, axis: int) -> Tensor:
    return _cumsum(x, axis=normalize_axis(axis, x.rank))


def cumprod(x: Tensor, axis: int) -> Tensor:
    return _cumprod(x, axis=normalize_axis(axis, x.rank))


def cummax(x: Tensor, axis: int) -> Tensor:
    numbers = cast(x, DType.UINT8) if x.dtype is DType.BOOL else x
    return cast(_cummax(numbers, axis=normalize_axis(axis, x.rank)), x.dtype)


def cummin(x: Tensor, axis: int) -> Tensor:
    return -cummax(-x, axis) if x.dtype.is_float else ~cummax(~x, axis)


def argsort(x: Tensor, axis: int, descending: bool = False) -> Tensor:
    """Stable, with NaN as the largest."""
    if descending:  # Reversed twice, so that equal elements stay in their order.
        return x.shape[axis] - 1 - views.flip(argsort(views.flip(x, axis), axis), axis)
    return _argsort(x, axis=normalize_axis(axis, x.rank))
