"""Softmax and its relatives, and the activations that have no attributes."""

from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.operators.creation import positions_along
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import product
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.nn import activations
from tensorweld.ops.shapes import normalize_axis

_ACTIVATIONS = {"Relu": activations.relu, "Sigmoid": activations.sigmoid, "Tanh": activations.tanh}


@operator(*_ACTIVATIONS)
def activation(node: OnnxNode) -> Tensor:
    return _ACTIVATIONS[node.op_type](node.input(0))


def _axes(node: OnnxNode) -> range:
    """Before opset 13, the axis and all that follow it count as one."""
    rank = node.input(0).rank
    axis = normalize_axis(node.attr("axis", 1 if node.opset < 13 else -1), rank)
    return range(axis, rank if node.opset < 13 else axis + 1)


@operator("Softmax")
def softmax(node: OnnxNode) -> Tensor:
    return activations.softmax(node.input(0), tuple(_axes(node)))


@operator("LogSoftmax")
def log_softmax(node: OnnxNode) -> Tensor:
    return activations.log_softmax(node.input(0), tuple(_axes(node)))


@operator("Hardmax")
def hardmax(node: OnnxNode) -> Tensor:
    x, axes = node.input(0), _axes(node)
    count, after = product(x.shape[axis] for axis in axes), x.shape[axes.stop :]
    merged = views.reshape(x, (*x.shape[: axes.start], count, *after))
    winner = reductions.argmax(merged, axes.start, keepdims=True)
    chosen = maps.equal(winner, positions_along(count, len(after)))
    return views.reshape(maps.cast(chosen, x.dtype), x.shape)
