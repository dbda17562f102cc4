"""Constant weights that are dequantised by blocks: products read them packed, where they can."""

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.interpreter import run_node
from tensorweld.ir.node import Node, Tensor, constant
from tensorweld.ir.size import ceil_div
from tensorweld.ops import maps
from tensorweld.ops.packed import ONE_BLOCK, dequantize_blocks, packed_matmul
from tensorweld.ops.shapes import replace_at
from tensorweld.passes.folding import fold_constants
from tensorweld.passes.runner import Pass, graph_pass
from tensorweld.passes.sharing import share_subexpressions

_WORD_BITS = 32
"""A panel keeps a word of codes for each column, and no word may lie across two blocks."""


def _is_weight(node: Node) -> bool:
    return node.op is dequantize_blocks and all(x.value is not None for x in node.inputs)


def _byte_blocks(x: Tensor, block: int) -> tuple[Tensor, Tensor] | None:
    """The int8 codes and the scales behind `x`, if whole blocks of that length fill its rows."""
    if not x.node or x.op is not dequantize_blocks or x.shape[-1] % block or block.bit_count() > 1:
        return None
    codes, scales, zeros = x.node.inputs
    blocking = {"bits": 8, "length": codes.shape[-1], "axis": x.rank - 1, "block": block}
    if codes.dtype is not DType.INT8 or zeros.scalar != 0 or x.node.attrs != blocking:
        return None
    is_full = scales.shape == (*x.shape[:-1], x.shape[-1] // block)
    return (codes, maps.widen(scales)) if is_full else None


def _packed_product(node: Node) -> Tensor | None:
    if node.op.name != "matmul" or node.inputs[1].rank != 2:
        return None
    (left, right), summed = node.inputs, 0
    while right.node and right.node.op.name == "transpose":
        summed, [right] = right.node.attrs["order"][summed], right.node.inputs
    if not right.node or not _is_weight(right.node) or right.shape[1 - summed] == 1:
        return None
    (codes, *parameters), blocking = right.node.inputs, dict(right.node.attrs)
    arrays = [np.atleast_2d(x.value) for x in parameters if x.value is not None]
    varying = {axis for array in arrays for axis in (0, 1) if array.shape[axis] > 1}
    block = blocking["block"] if blocking["axis"] == summed else 1
    if blocking["axis"] != summed and blocking["block"] > 1 and 1 - summed in varying:
        return None
    lefts = _byte_blocks(left, block) if block * blocking["bits"] >= _WORD_BITS else None
    if not lefts and summed not in varying:
        block = ONE_BLOCK
    if block * blocking["bits"] % _WORD_BITS:
        return None
    shape = replace_at(right.shape, summed, ceil_div(right.shape[summed], block))
    scales, zeros = (
        x if x.shape == shape else constant(np.broadcast_to(array, shape), name=x.name)  # type: ignore[arg-type]
        for x, array in zip(parameters, arrays, strict=True)
    )
    if (arrays[1] == (first := arrays[1].flat[0])).all() and float(first) in range(-128, 256):
        zeros = constant(np.float32(first))
    blocking.update(axis=summed, block=block)
    return packed_matmul(codes, scales, zeros, *(lefts or [maps.widen(left)]), **blocking)


def _expand_weights(graph: Graph, kept_for: tuple[str, ...]) -> Graph:
    """Turn weights into floats once, unless only ops of these names read them, through any views.

    Other readers, such as a convolution, would dequantise them again at every call.
    """

    def is_kept(x: Tensor) -> bool:
        return all(
            is_kept(reader.output)
            if reader.op.name in ("reshape", "transpose", "cast")
            else reader.op.name in kept_for
            for reader in graph.readers[x]
        )

    # A rewrite sees copies of the nodes, in the same order.
    verdicts = [is_kept(node.output) for node in graph.nodes if _is_weight(node)]
    kept = iter(verdicts)

    def expand(node: Node) -> Tensor | None:
        if not _is_weight(node) or next(kept):
            return None
        [floats] = run_node(node, [x.value for x in node.inputs if x.value is not None], {})
        return constant(floats, name=node.inputs[0].name)

    return graph if all(verdicts) else graph.rewrite(expand)


def keep_weights_packed(has_panels: bool) -> Pass:
    """A back end without panels of codes dequantises within its ordinary products."""

    @graph_pass
    def packed_weights(graph: Graph) -> Graph:
        if not any(node.op is dequantize_blocks for node in graph.nodes):
            return graph
        # Sharing comes first, so that tied weights fold to one constant.
        graph = fold_constants(share_subexpressions(graph))
        if has_panels:
            return _expand_weights(graph.rewrite(_packed_product), ("gather",))
        return _expand_weights(graph, ("gather", "matmul"))

    return packed_weights
