"""Random operators. Without a `seed` attribute, each call draws a new seed on the host."""

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.size import Shape
from tensorweld.ops import maps, nn, random, reductions, views
from tensorweld.ops.maps import cast, where


def _seed(node: OnnxNode) -> Tensor:
    seed = node.attr("seed", None)
    return random.fresh_seed() if seed is None else constant(np.float64(seed).view(np.int64))


def _shape_and_dtype(node: OnnxNode) -> tuple[Shape, DType]:
    like = node.declared(0) if node.has_input(0) else None
    dtype = node.dtype_attr("dtype", DType.FLOAT32 if like is None else like.dtype)
    if not dtype.is_float:
        raise ModelError(f"it gives floats, not {dtype}")
    return node.attr("shape") if like is None else like.shape, dtype


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(node: OnnxNode) -> Tensor:
    low, high = float(node.attr("low", 0)), float(node.attr("high", 1))
    return random.uniform(*_shape_and_dtype(node), _seed(node)) * (high - low) + low


@operator("RandomNormal", "RandomNormalLike")
def random_normal(node: OnnxNode) -> Tensor:
    standard = random.normal(*_shape_and_dtype(node), _seed(node))
    return standard * float(node.attr("scale", 1)) + float(node.attr("mean", 0))


@operator("Bernoulli")
def bernoulli(node: OnnxNode) -> Tensor:
    chance = node.input(0)
    drawn = random.bernoulli(chance.shape, chance, _seed(node))
    return cast(drawn, node.dtype_attr("dtype", node.declared(0).dtype))


@operator("Multinomial")
def multinomial(node: OnnxNode) -> Tensor:
    logits = node.input(0)
    batch, classes = logits.shape
    bounds = reductions.cumsum(nn.softmax(cast(logits, DType.FLOAT64)), 1)
    draws = random.uniform((batch, node.attr("sample_size", 1), 1), DType.FLOAT64, _seed(node))
    passed = reductions.sum(cast(views.expand_dims(bounds, 1) <= draws, DType.INT64), 2)
    return cast(maps.minimum(passed, classes - 1), node.dtype_attr("dtype", DType.INT32))


@operator("Dropout")
def dropout(node: OnnxNode) -> list[Tensor]:
    x, training = node.input(0), node.optional(2)
    known = None if training is None else node.scope.demands.known(training)
    if training is None or (known is not None and not known.any()):
        return [x, views.full(x.shape, 1, DType.BOOL if node.opset >= 10 else x.dtype)]
    ratio = cast(node.input(1), x.dtype) if node.has_input(1) else constant(0.5, x.dtype)
    kept_share = 1 - where(views.reshape(training, ()), views.reshape(ratio, ()), 0)
    kept = random.bernoulli(x.shape, kept_share, _seed(node))
    return [x * cast(kept, x.dtype) * (1 / kept_share), kept]
