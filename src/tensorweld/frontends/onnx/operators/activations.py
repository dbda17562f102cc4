"""Activations. Those that are missing here come from ONNX's own function bodies."""

from collections.abc import Callable, Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.node import Tensor
from tensorweld.ops import maps, nn
from tensorweld.ops.math import clip
from tensorweld.ops.shapes import require_broadcasts_to

_SELU = 1.6732632423543772, 1.0507009873554805
# What recurrent and fused operators name in an attribute, with the defaults of its parameters.
_NAMED: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "": (lambda x: x, ()),
    "relu": (nn.relu, ()),
    "tanh": (maps.tanh, ()),
    "sigmoid": (maps.sigmoid, ()),
    "softplus": (nn.softplus, ()),
    "softsign": (lambda x: x / (maps.abs(x) + 1), ()),
    "hardswish": (nn.hard_swish, ()),
    "elu": (nn.elu, (1.0,)),
    "selu": (lambda x, alpha, gamma: nn.elu(x, alpha) * gamma, _SELU),
    "parametricsoftplus": (lambda x, outer, inner: nn.softplus(x * inner) * outer, (1.0, 1.0)),
    "leakyrelu": (nn.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, floor: maps.where(x > floor, x, 0), (1.0,)),
    "affine": (lambda x, scale, shift: x * scale + shift, (1.0, 0.0)),
    "scaledtanh": (lambda x, outer, inner: maps.tanh(x * inner) * outer, (1.0, 1.0)),
    "hardsigmoid": (nn.hard_sigmoid, (0.2, 0.5)),
    "clip": (clip, (float("-inf"), float("inf"))),
}


_WITHOUT_ATTRIBUTES = {
    "HardSwish": nn.hard_swish,
    "Mish": nn.mish,
    "Relu": nn.relu,
    "Sigmoid": nn.sigmoid,
    "Softplus": nn.softplus,
    "Tanh": nn.tanh,
}


def activation_defaults(name: str) -> tuple[float, ...]:
    if name.lower() not in _NAMED:
        raise UnsupportedError(f"the activation {name!r}")
    return _NAMED[name.lower()][1]


def named_activation(name: str, parameters: Sequence[float]) -> Callable[[Tensor], Tensor]:
    defaults = activation_defaults(name)
    complete = (*parameters, *defaults[len(parameters) :])[: len(defaults)]
    return lambda x: _NAMED[name.lower()][0](x, *complete)


@operator(*_WITHOUT_ATTRIBUTES)
def plain(node: OnnxNode) -> Tensor:
    return _WITHOUT_ATTRIBUTES[node.op_type](node.input(0))


@operator("LeakyRelu")
def leaky_relu(node: OnnxNode) -> Tensor:
    return nn.leaky_relu(node.input(0), node.attr("alpha", 0.01))


@operator("PRelu")
def parametric_relu(node: OnnxNode) -> Tensor:
    x, slope = node.inputs
    require_broadcasts_to(slope.shape, x.shape)
    return nn.leaky_relu(x, slope)


@operator("Elu")
def elu(node: OnnxNode) -> Tensor:
    return nn.elu(node.input(0), node.attr("alpha", 1.0))


@operator("Selu")
def selu(node: OnnxNode) -> Tensor:
    unit = nn.elu(node.input(0), node.attr("alpha", _SELU[0]))
    return unit * float(node.attr("gamma", _SELU[1]))


@operator("Gelu")
def gelu(node: OnnxNode) -> Tensor:
    return nn.gelu(node.input(0), node.choice("approximate", "none", "tanh"))


@operator("HardSigmoid")
def hard_sigmoid(node: OnnxNode) -> Tensor:
    return nn.hard_sigmoid(node.input(0), node.attr("alpha", 0.2), node.attr("beta", 0.5))


@operator("Gelu", "BiasGelu", "FastGelu", domain="com.microsoft")
def gelu_with_bias(node: OnnxNode) -> Tensor:
    x = node.input(0) + node.input(1) if node.has_input(1) else node.input(0)
    return nn.gelu(x, approximate=node.op_type == "FastGelu")


@operator("QuickGelu", domain="com.microsoft")
def quick_gelu(node: OnnxNode) -> Tensor:
    x, alpha = node.input(0), node.attr("alpha", 1.702)
    return nn.silu(x) if alpha == 1 else nn.sigmoid_mul(x * alpha, x)
