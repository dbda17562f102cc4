"""Operators that pick elements by their values. Most have shapes that depend on data."""

import math

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.known import Computed
from tensorweld.frontends.onnx.operators.suppression import Boxes, survivors
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import host, indexing, maps, reductions, views
from tensorweld.ops.shapes import normalize_axis


def _nonzero(node: OnnxNode, x: Tensor) -> Tensor:
    demands = node.scope.demands
    if (known := demands.known(x)) is not None:
        return constant(host.nonzero.reference(known, count=""), DType.INT64)
    if x.rank == 1 and x.node and x.node.op.name == "broadcast" and x.node.inputs[0].scalar:
        return views.expand_dims(views.iota(x.size), 0)  # How old exporters spell arange.
    return demands.define(host.nonzero, maps.cast(x, DType.BOOL))[0]


@operator("NonZero")
def nonzero(node: OnnxNode) -> Tensor:
    return _nonzero(node, node.input(0))


def _along_axis(node: OnnxNode) -> tuple[Tensor, int]:
    """The first input, flattened unless the node names an axis."""
    x, axis = node.input(0), node.attr("axis", None)
    return (views.reshape(x, [x.size]), 0) if axis is None else (x, normalize_axis(axis, x.rank))


@operator("Compress")
def compress(node: OnnxNode) -> Tensor:
    x, axis = _along_axis(node)
    if node.input(1).rank != 1:
        raise ModelError("the condition must have one axis")
    return indexing.take(x, views.squeeze(_nonzero(node, node.input(1)), 0), axis)


@operator("Unique")
def unique(node: OnnxNode) -> list[Tensor]:
    x, axis = _along_axis(node)
    rows, by_value = views.move_axis(x, axis, 0), bool(node.attr("sorted", 1))
    first, inverse, counts = node.scope.demands.define(host.unique, rows, by_value=by_value)
    return [indexing.take(x, first, axis), first, inverse, counts]


@operator("TopK")
def top_k(node: OnnxNode) -> list[Tensor]:
    x = node.input(0)
    axis = normalize_axis(node.attr("axis", -1), x.rank)
    [k] = node.sizes(1) if node.opset >= 10 else [node.attr("k")]
    require_at_most(k, x.shape[axis], "k cannot be more than the size of the axis")
    largest = bool(node.attr("largest", 1))
    if largest and k == 1:
        order = reductions.argmax(x, axis, keepdims=True)
    else:
        order = views.narrow(reductions.argsort(x, axis, largest), axis, 0, k)
    return [indexing.gather(x, [order], indexing.along_axis(x.rank, axis), order.shape), order]


@operator("NonMaxSuppression")
def non_max_suppression(node: OnnxNode) -> Tensor:
    boxes, scores = node.input(0), node.input(1)
    if boxes.rank != 3 or scores.rank != 3:
        raise ModelError("the boxes and the scores must have three axes")
    require_equal(boxes.shape[0], scores.shape[0], "the boxes and scores must have one batch size")
    require_equal(boxes.shape[1], scores.shape[2], "each box needs a score")
    require_equal(boxes.shape[2], 4, "a box is four numbers")
    first, second = views.split(views.matrix_transpose(boxes), [2, 2], 1)
    if node.attr("center_point_box", 0):
        first, second = first - second * 0.5, first + second * 0.5
    most, overlap, floor = (
        node.scalar(position) if node.has_input(position) else constant(default)
        for position, default in enumerate((0, 0.0, -math.inf), 2)
    )
    passes = scores > maps.cast(floor, scores.dtype)
    counts = reductions.sum(maps.cast(passes, DType.INT32), 2, keepdims=True)
    [width] = node.scope.demands.measure([Computed(maps.maximum(reductions.max(counts), 0), 0)])
    ranking = reductions.argsort(maps.where(passes, scores, -math.inf), 2, descending=True)
    order = views.narrow(ranking, 2, 0, width)
    edges = [
        indexing.gather(edge, [order], (0, None), order.shape, clamp=True)
        for corner in (maps.minimum(first, second), maps.maximum(first, second))
        for edge in (views.squeeze(part, 1) for part in views.split(corner, [1, 1], 1))
    ]
    kept = survivors(Boxes(*edges), counts, most, maps.cast(overlap, boxes.dtype))
    batch, category, rank = views.split(_nonzero(node, kept), [1, 1, 1], 0)
    box = indexing.gather(order, [batch, category, rank], (None,) * 3, rank.shape, clamp=True)
    return views.matrix_transpose(views.concat([batch, category, box], 0))
