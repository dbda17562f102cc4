"""`precision="bfloat16"`: products take bfloat16 operands, wherever that can save time."""

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import product
from tensorweld.kernel.typical import Typical
from tensorweld.ops import maps
from tensorweld.ops.conv import convolution
from tensorweld.passes.runner import Pass, graph_pass

LOWERED = "lowered_to_bfloat16"
"""The mark of a product that has less precision than its source."""
_FEWEST_TERMS = 8
"""Shallower products, such as positions by frequencies, are bound by their results."""
_FEWEST_ROWS = 12
"""That repay rounding a variable right side, which is otherwise read where it lies."""
_SMALL_SLICE = 4


def _gains(node: Node, typical: Typical) -> bool:
    (left, right), shape = node.inputs, node.output.shape
    if node.op is convolution:
        column = left.rank - len(node.attrs["kernel"]) - 1
        channels = right.shape[column]
        # A word holds two channels, so a picture's three would have to be gathered one by one.
        if channels in range(1, _FEWEST_TERMS, 2):
            return False
        terms, rows = product(right.shape[column:]), shape[0] * product(shape[column + 1 :])
    else:
        column, terms = -1, left.shape[-1]
        rows = product(shape[:-1]) if right.rank == 2 else shape[-2]
    is_repaid = right.value is not None or typical(rows) >= _FEWEST_ROWS
    return is_repaid and shape[column] != 1 and typical(terms) >= _FEWEST_TERMS


def _rounded(x: Tensor, typical: Typical) -> Tensor:
    """Where it is computed, so that it is stored at half its size."""
    views = []
    while x.node and x.node.op.name in ("reshape", "transpose", "broadcast", "slice"):
        if typical(x.node.inputs[0].size) > _SMALL_SLICE * typical(x.size):
            break
        views.append(x.node)
        [x] = x.node.inputs
    x = maps.cast(x, DType.BFLOAT16)
    for view in reversed(views):
        x = view.op(x, **view.attrs)
    return x


def lower_products(has_unit: bool) -> Pass:
    """Without a unit for them, only float32 weights are rounded, which halves what is read."""

    @graph_pass
    def bfloat16_products(graph: Graph) -> Graph:
        typical = Typical(graph)

        def rule(node: Node) -> Tensor | None:
            if node.op.name not in ("matmul", "conv") or node.output.dtype is not DType.FLOAT32:
                return None
            left, right = node.inputs
            # Winograd's transforms would magnify the rounding.
            if "winograd" in node.provenance.marks or not _gains(node, typical):
                return None
            if left.dtype is right.dtype is DType.BFLOAT16:
                return None
            if not has_unit and (right.value is None or right.dtype is not DType.FLOAT32):
                return None
            operands = _rounded(left, typical) if has_unit else left, _rounded(right, typical)
            with stamping(mark=LOWERED):
                return node.op(*operands, **{**node.attrs, "dtype": DType.FLOAT32})

        return graph.rewrite(rule)

    return bfloat16_products
