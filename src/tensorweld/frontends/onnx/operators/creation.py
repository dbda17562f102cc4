"""Operators that make a tensor out of attributes and sizes."""

import numpy as np

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode, Value, as_value
from tensorweld.frontends.onnx.known import Computed, sizes_tensor
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor, constant
from tensorweld.ops import maps, math, views
from tensorweld.ops.shapes import normalize_axis

_LITERAL_DTYPES = {"value_int": np.int64, "value_float": np.float32, "value_string": object}


@operator("Constant")
def literal(node: OnnxNode) -> Value:
    if len(node.attributes) != 1:
        raise ModelError("it needs exactly one value")
    [name] = node.attributes
    return as_value(np.asarray(node.attr(name), _LITERAL_DTYPES.get(name.removesuffix("s"))))


@operator("ConstantOfShape")
def constant_of_shape(node: OnnxNode) -> Tensor:
    fill = node.attr("value", np.zeros(1, np.float32))
    if not isinstance(scalar := as_value(fill.reshape(())), Tensor):
        raise UnsupportedError(f"the element type {fill.dtype}")
    return views.broadcast_to(scalar, node.sizes(0))


@operator("Shape")
def shape(node: OnnxNode) -> Tensor:
    return sizes_tensor(node.input(0).shape[node.attr("start", 0) : node.attr("end", None)])


@operator("Size")
def size(node: OnnxNode) -> Tensor:
    return as_tensor(node.input(0).size, DType.INT64)


@operator("Range")
def arange(node: OnnxNode) -> Tensor:
    dtype = node.input(0).dtype
    start, limit, delta = (maps.cast(node.scalar(n), dtype) for n in range(3))
    if delta.scalar == 0:
        raise ModelError("its delta is 0")
    wide = DType.FLOAT64 if dtype.is_float else DType.INT64
    first, stop, step = (maps.cast(x, wide) for x in (start, limit, delta))
    if dtype.is_float:
        count = maps.cast(maps.ceil((stop - first) / step), DType.INT64)
    else:
        count = maps.quotient(stop - first + step - math.sign(step), step)
    # A decoder's position changes at every step, so it is no value to specialise on.
    demands = node.scope.demands
    length = demands.knowledge.elements(count).item()
    if isinstance(length, Computed) or not demands.hope_nonnegative(length):
        [length] = demands.measure([demands.knowledge.elements(maps.maximum(count, 0)).item()])
    steps = maps.cast(views.iota(length), start.dtype)
    steps = steps if delta.scalar == 1 else steps * delta
    return steps if start.scalar == 0 else start + steps


@operator("EyeLike")
def eye_like(node: OnnxNode) -> Tensor:
    x = node.declared(0)
    if x.rank != 2:
        raise ModelError("it takes a matrix")
    on_diagonal = maps.equal(views.above_diagonal(*x.shape), node.attr("k", 0))
    return maps.cast(on_diagonal, node.dtype_attr("dtype", x.dtype))


@operator("OneHot")
def one_hot(node: OnnxNode) -> Tensor:
    indices, values = maps.cast(node.input(0), DType.INT64), views.reshape(node.input(2), [2])
    [depth] = node.scope.demands.sizes(maps.cast(node.scalar(1), DType.INT64))
    axis = normalize_axis(node.attr("axis", -1), indices.rank + 1)
    indices = views.expand_dims(maps.where(indices < 0, indices + depth, indices), axis)
    off, on = (views.reshape(value, ()) for value in views.split(values, [1, 1], 0))
    return maps.where(maps.equal(indices, views.iota(depth, indices.rank - 1 - axis)), on, off)


@operator("MelWeightMatrix")
def mel_weight_matrix(node: OnnxNode) -> Tensor:
    bands, length, rate, low, high = (node.value(n).item() for n in range(5))
    if not 0 < bands * length < 1 << 28:
        raise ModelError(f"it cannot have {bands} bands for a length of {length}")
    low_mel, high_mel = 2595 * np.log10(1 + np.array([low, high]) / 700)
    mels = low_mel + np.arange(bands + 2) * (high_mel - low_mel) / (bands + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.minimum(rising, falling).clip(0))
    return constant(weights, node.dtype_attr("output_datatype", DType.FLOAT32))
