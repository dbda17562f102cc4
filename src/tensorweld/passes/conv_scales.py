"""Fold batch norm, and any other constant scale for each channel, into a convolution's weights."""

from dataclasses import dataclass

import numpy as np

from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor, constant
from tensorweld.ir.provenance import PROVENANCE, stamping_with
from tensorweld.ir.size import evaluate_shape, symbols_of
from tensorweld.ops import maps, views
from tensorweld.ops.conv import convolution, per_channel
from tensorweld.passes.runner import graph_pass

_AFFINE = (maps.add, maps.sub, maps.mul, maps.div)


@dataclass(frozen=True)
class _Folded:
    """The chain that follows `conv`, as one convolution by `weight`, plus `shift`."""

    conv: Node
    chain: list[Node]
    weight: Array
    shift: Array | None
    is_batch_norm: bool


@graph_pass
def fold_conv_scales(graph: Graph) -> Graph:
    """Constants must be folded first. Statistics of the batch are not constant, so they stay."""
    found = (_fold_chain(node, graph) for node in graph.nodes if node.op is convolution)
    folds = {folded.chain[-1]: folded for folded in found if folded}
    if not folds:
        return graph
    old_nodes = iter(graph.nodes)
    copies: dict[Node, Node] = {}

    def replace(node: Node) -> Tensor | None:
        old = next(old_nodes)
        copies[old] = node
        if not (folded := folds.get(old)):
            return None
        conv = copies[folded.conv]
        marks = conv.provenance.marks.union(*(x.provenance.marks for x in folded.chain))
        marks |= {"conv_bn"} if folded.is_batch_norm else set()
        with stamping_with(PROVENANCE.get()._replace(origin=conv.origin, marks=marks)):
            result = convolution(conv.inputs[0], constant(folded.weight), **conv.attrs)
        result = views.reshape(result, node.output.shape)
        if folded.shift is None:
            return result
        return result + per_channel(constant(folded.shift), result)

    return graph.rewrite(replace)


def _only_reader(x: Tensor, graph: Graph) -> Node | None:
    readers = graph.readers[x]
    return readers[0] if len(readers) == 1 and x not in graph.outputs else None


def _value(x: Tensor) -> Array | None:
    if x.node and x.node.op.name == "reshape" and (source := x.node.inputs[0].value) is not None:
        return None if symbols_of(*x.shape) else source.reshape(evaluate_shape(x.shape, {}))
    return x.value


def _channel_values(operand: Tensor, x: Tensor) -> Array | None:
    """A constant's entries, if it varies along no axis of `x` but the channels."""
    shape = (1,) * (x.rank - operand.rank) + operand.shape
    value = _value(operand)
    if value is None or len(shape) != x.rank or shape[1] not in (1, x.shape[1]):
        return None
    return value.astype(np.float64).ravel() if operand.size == shape[1] else None


def _fold_chain(conv: Node, graph: Graph) -> _Folded | None:
    weight, x = _value(conv.inputs[1]), conv.output
    if weight is None or conv.inputs[1].dtype not in (DType.FLOAT32, DType.FLOAT64):
        return None
    outputs = weight.shape[: weight.ndim - len(conv.attrs["kernel"]) - 1]
    channels = int(np.prod(outputs))
    if len(outputs) == 2:  # The groups' axis is merged into the channels first.
        merge = _only_reader(x, graph)
        merged = (x.shape[0], channels, *x.shape[3:])
        if not merge or merge.op.name != "reshape" or merge.output.shape != merged:
            return None
        x = merge.output

    scale, shift = np.ones(channels), np.zeros(channels)
    chain: list[Node] = []
    with np.errstate(all="ignore"):
        while (node := _only_reader(x, graph)) and node.op in _AFFINE:
            first = node.inputs[0] is x
            values = _channel_values(node.inputs[first], x)
            if values is None or not (first or node.op in (maps.add, maps.mul)):
                break
            shift = node.op.reference(shift, values)
            if node.op in (maps.mul, maps.div):
                scale = node.op.reference(scale, values)
            chain.append(node)
            x = node.output
        is_batch_norm = _is_batch_norm(chain)
        if not is_batch_norm and (scale == 1).all():
            return None
        factors = scale.reshape(outputs + (1,) * (weight.ndim - len(outputs)))
        scaled, shift = weight * factors.astype(weight.dtype), shift.astype(weight.dtype)
    if not (np.isfinite(scaled).all() and np.isfinite(shift).all()):
        return None
    return _Folded(conv, chain, scaled, shift if shift.any() else None, is_batch_norm)


def _is_batch_norm(chain: list[Node]) -> bool:
    """Whether it is known to be one, or takes off a mean and then scales, for each channel."""
    if any("batch_norm" in node.provenance.marks for node in chain):
        return True
    steps = [node.op for node in chain if all(x.size != 1 for x in node.inputs)]
    return maps.sub in steps and not {maps.mul, maps.div}.isdisjoint(steps[steps.index(maps.sub) :])
