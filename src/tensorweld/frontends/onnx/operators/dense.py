"""Gemm, and the products that ONNX Runtime fuses with their neighbours."""

from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.operators.activations import activation_defaults, named_activation
from tensorweld.frontends.onnx.operators.conv import conv_options
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor
from tensorweld.ops import conv, views
from tensorweld.ops.maps import cast
from tensorweld.ops.matmul import matmul
from tensorweld.ops.shapes import require_broadcasts_to


def transposed(node: OnnxNode, x: Tensor, side: str) -> Tensor:
    """Operand "A" or "B", as the node's attributes turn it."""
    if node.attr(f"transBatch{side}", 0):
        x = views.move_axis(x, 0, -2)
    return views.matrix_transpose(x) if node.attr(f"trans{side}", 0) and x.rank > 1 else x


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@operator("Gemm")
@operator("FusedMatMul", domain="com.microsoft")
def gemm(node: OnnxNode) -> Tensor:
    product = matmul(transposed(node, node.input(0), "A"), transposed(node, node.input(1), "B"))
    alpha, beta = float(node.attr("alpha", 1)), float(node.attr("beta", 1))
    dtype = product.dtype
    whole = dtype.is_float or (alpha.is_integer() and beta.is_integer())
    wide = dtype if whole else DType.FLOAT64
    result = _scaled(cast(product, wide), alpha)
    if node.has_input(2) and beta:
        require_broadcasts_to(node.input(2).shape, product.shape)
        result = result + _scaled(cast(node.input(2), wide), beta)
    return cast(result, dtype)


@operator("FusedGemm", domain="com.microsoft")
def gemm_with_activation(node: OnnxNode) -> Tensor:
    activation = node.attr("activation", "")
    names = "alpha", "gamma" if activation == "Selu" else "beta"
    defaults = zip(names, activation_defaults(activation), strict=False)
    parameters = [node.attr(f"activation_{name}", default) for name, default in defaults]
    return named_activation(activation, parameters)(gemm(node))


@operator("FusedConv", domain="com.microsoft")
def conv_with_activation(node: OnnxNode) -> Tensor:
    x, weight = node.input(0), node.input(1)
    result = conv.conv(x, weight, node.optional(2), **conv_options(node, x, weight))
    activation = named_activation(node.attr("activation", ""), node.attr("activation_params", ()))
    return activation(result + node.input(3) if node.has_input(3) else result)
