"""Standard operators under other names or with channels last, and the distances of skl2onnx."""

from dataclasses import replace

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Value
from tensorweld.frontends.onnx.operators import converters
from tensorweld.frontends.onnx.operators.microsoft.attention import microsoft
from tensorweld.ir.node import Tensor
from tensorweld.ops import maps, reductions, views

_MEANINGS = {
    "GatherND": ("", "GatherND"),
    "NhwcFusedConv": ("com.microsoft", "FusedConv"),
    "NhwcMaxPool": ("", "MaxPool"),
    "QLinearConv": ("", "QLinearConv"),
    "TransposeMatMul": ("com.microsoft", "FusedMatMul"),
    "Trilu": ("", "Trilu"),
}
_OPSET = 19


def converted_as(domain: str, op_type: str, node: OnnxNode, operands: list[Value]) -> Tensor:
    """The first result of another operator, with this node's attributes."""
    source = node.source._replace(domain=domain, op_type=op_type)
    other = replace(node, source=source, operands=operands, opset=node.attr("opset", _OPSET))
    found = converters()[domain, op_type](other)
    result = found[0] if isinstance(found, list) else found
    assert isinstance(result, Tensor)
    return result


@microsoft(*_MEANINGS)
def variant(node: OnnxNode) -> Tensor:
    meaning, operands = _MEANINGS[node.op_type], list(node.operands)
    if not node.attr("channels_last", node.op_type.startswith("Nhwc")):
        return converted_as(*meaning, node, operands)
    for position in filter(node.has_input, (0, 3) if node.op_type == "NhwcFusedConv" else (0,)):
        operands[position] = views.move_axis(node.input(position), -1, 1)
    return views.move_axis(converted_as(*meaning, node, operands), 1, -1)


@microsoft("CDist")
def distances(node: OnnxNode) -> Tensor:
    left, right = node.input(0), node.input(1)
    if left.rank != 2 or right.rank != 2:
        raise ModelError("it takes two matrices")
    apart = views.expand_dims(left, 2) - views.matrix_transpose(right)
    squares = reductions.sum(apart * apart, 1)
    is_squared = node.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean"
    return squares if is_squared else maps.sqrt(squares)
