"""Reductions and running totals."""

from collections.abc import Callable

from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import maximum, minimum, product
from tensorweld.ops import maps, math, reductions, views
from tensorweld.ops.shapes import normalize_axes, normalize_axis

Reducer = Callable[[Tensor, tuple[int, ...], bool], Tensor]


def _in_floats(reducer: Reducer) -> Reducer:
    """Work in float64 for integers."""

    def converted(x: Tensor, axes: tuple[int, ...], keep: bool) -> Tensor:
        wide = x if x.dtype.is_float else maps.cast(x, DType.FLOAT64)
        return maps.cast(reducer(wide, axes, keep), x.dtype)

    return converted


def _mean(x: Tensor, axes: tuple[int, ...], keep: bool) -> Tensor:
    if x.dtype.is_float:
        return reductions.mean(x, axes, keep)
    total = reductions.sum(x if x.dtype.bits == 64 else maps.cast(x, DType.INT64), axes, keep)
    return maps.cast(maps.quotient(total, product(x.shape[axis] for axis in axes)), x.dtype)


def _sum_of_squares(x: Tensor, axes: tuple[int, ...], keep: bool) -> Tensor:
    return reductions.sum(x * x, axes, keep)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes, keep: reductions.sum(maps.abs(x), axes, keep),
    "ReduceL2": _in_floats(lambda x, axes, keep: maps.sqrt(_sum_of_squares(x, axes, keep))),
    "ReduceLogSum": _in_floats(lambda x, axes, keep: maps.log(reductions.sum(x, axes, keep))),
    "ReduceLogSumExp": _in_floats(math.logsumexp),
    "ReduceMax": reductions.max,
    "ReduceMean": _mean,
    "ReduceMin": reductions.min,
    "ReduceProd": reductions.prod,
    "ReduceSum": reductions.sum,
    "ReduceSumSquare": _sum_of_squares,
}


@operator(*_REDUCERS)
def reduce(node: OnnxNode) -> Tensor:
    x = node.input(0)
    axes = node.axes(1) or (() if node.attr("noop_with_empty_axes", 0) else range(x.rank))
    distinct = normalize_axes({normalize_axis(axis, x.rank) for axis in axes}, x.rank)
    return _REDUCERS[node.op_type](x, distinct, bool(node.attr("keepdims", 1)))


@operator("ArgMax", "ArgMin")
def arg_extreme(node: OnnxNode) -> Tensor:
    find = reductions.argmax if node.op_type == "ArgMax" else reductions.argmin
    keep, last = node.attr("keepdims", 1), node.attr("select_last_index", 0)
    return find(node.input(0), node.attr("axis", 0), bool(keep), bool(last))


@operator("CumSum", "CumProd")
def running_total(node: OnnxNode) -> Tensor:
    x, [axis] = node.input(0), node.ints(1)
    axis = normalize_axis(axis, x.rank)
    scan, identity = (reductions.cumsum, 0) if node.op_type == "CumSum" else (reductions.cumprod, 1)
    backward = node.attr("reverse", 0)
    x = views.flip(x, axis) if backward else x
    if node.attr("exclusive", 0):
        size = x.shape[axis]
        earlier = views.narrow(x, axis, 0, maximum(size - 1, 0))
        starts = [minimum(size, 1) if other == axis else 0 for other in range(x.rank)]
        x = views.place(views.full(x.shape, identity, x.dtype), earlier, starts, [1] * x.rank)
    return views.flip(scan(x, axis), axis) if backward else scan(x, axis)
