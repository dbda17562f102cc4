"""Softmax and its relatives."""

from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import product
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.nn import activations
from tensorweld.ops.regions import block
from tensorweld.ops.shapes import normalize_axis


def _axes(node: OnnxNode) -> range:
    """Before opset 13, the axis and all that follow it count as one."""
    rank = node.input(0).rank
    axis = normalize_axis(node.attr("axis", 1 if node.opset < 13 else -1), rank)
    return range(axis, rank if node.opset < 13 else axis + 1)


@operator("Softmax")
def softmax(node: OnnxNode) -> Tensor:
    return activations.softmax(node.input(0), tuple(_axes(node)))


def _log_of_total(shifted: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """log(sum(exp(shifted))), where the largest is 0. The 1 that it gives would drown the rest."""
    is_peak = maps.equal(shifted, 0)
    rest = reductions.sum(maps.where(is_peak, 0, maps.exp(shifted)), axes, keepdims)
    return maps.log1p(rest + (reductions.sum(maps.cast(is_peak, rest.dtype), axes, keepdims) - 1))


@block
def precise_log_softmax(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Keeps the digits of a log-probability that is nearly 0, as ONNX's tests ask."""
    shifted = x - reductions.max(x, axes, keepdims=True)
    return shifted - _log_of_total(shifted, axes, True)


@operator("LogSoftmax")
def log_softmax(node: OnnxNode) -> Tensor:
    return precise_log_softmax(node.input(0), tuple(_axes(node)))


@operator("Log")
def log(node: OnnxNode) -> Tensor:
    """The logarithm in a LogSoftmax that is spelled out is as precise as the operator's own."""
    x = node.input(0)
    total = _made_by(x, "sum")
    powers = total and _made_by(total.inputs[0], "exp")
    shift = powers and _made_by(powers.inputs[0], "sub")
    peak = shift and _made_by(shift.inputs[1], "max")
    if not (total and shift and peak) or peak.inputs[0] is not shift.inputs[0]:
        return maps.log(x)
    same_rows = peak.attrs == {"axes": total.attrs["axes"], "keepdims": True}
    return _log_of_total(shift.output, **total.attrs) if same_rows else maps.log(x)


def _made_by(x: Tensor, name: str) -> Node | None:
    return x.node if x.node and x.node.op.name == name else None


@operator("Hardmax")
def hardmax(node: OnnxNode) -> Tensor:
    x, axes = node.input(0), _axes(node)
    count, after = product(x.shape[axis] for axis in axes), x.shape[axes.stop :]
    merged = views.reshape(x, (*x.shape[: axes.start], count, *after))
    winner = reductions.argmax(merged, axes.start, keepdims=True)
    chosen = maps.equal(winner, views.iota(count, len(after)))
    return views.reshape(maps.cast(chosen, x.dtype), x.shape)
