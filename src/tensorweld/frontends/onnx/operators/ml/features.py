"""Scalers, imputers, and the operators that assemble rows of features."""

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Zipped
from tensorweld.frontends.onnx.operators.ml.attributes import listed, numbers, rows_of
from tensorweld.frontends.onnx.registry import operator
from tensorweld.frontends.onnx.source import ML
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.size import minimum, product
from tensorweld.ops import indexing, maps, math, reductions, views

FLOAT32 = DType.FLOAT32


@operator("Scaler", domain=ML)
def scaler(node: OnnxNode) -> Tensor:
    x = node.input(0)
    x = x if x.dtype.is_float else maps.cast(x, FLOAT32)
    if (offset := numbers(node, "offset")).size:
        x = x - constant(offset, x.dtype)
    if (scale := numbers(node, "scale")).size:
        x = x * constant(scale, x.dtype)
    return maps.cast(x, FLOAT32)


@operator("Imputer", domain=ML)
def imputer(node: OnnxNode) -> Tensor:
    x = node.input(0)
    kind = "float" if x.dtype.is_float else "int64"
    fill, replaced = listed(node, f"imputed_value_{kind}s"), node.attr(f"replaced_value_{kind}", 0)
    is_missing = math.isnan(x) if replaced != replaced else maps.equal(x, replaced)
    return maps.where(is_missing, constant(fill, x.dtype), x)


@operator("Binarizer", domain=ML)
def binarizer(node: OnnxNode) -> Tensor:
    x = node.input(0)
    wide = x if x.dtype.is_float else maps.cast(x, DType.FLOAT64)
    return maps.cast(wide > node.attr("threshold", 0.0), x.dtype)


@operator("Normalizer", domain=ML)
def normalizer(node: OnnxNode) -> Tensor:
    x = maps.cast(node.input(0), FLOAT32)
    match node.choice("norm", "MAX", "L1", "L2"):
        case "MAX":
            norm = reductions.max(x, -1, keepdims=True)
        case "L1":
            norm = reductions.sum(maps.abs(x), -1, keepdims=True)
        case _:
            norm = maps.sqrt(reductions.sum(x * x, -1, keepdims=True))
    return x / maps.where(maps.equal(norm, 0), 1, norm)


@operator("ArrayFeatureExtractor", domain=ML)
def extract_features(node: OnnxNode) -> Tensor:
    x, positions = node.input(0), node.input(1)
    x = views.expand_dims(x, 0) if x.rank == 1 else x
    positions = views.reshape(positions, [positions.size])
    known = node.scope.demands.known(positions)
    if known is not None and known.size and known[0] >= 0 and (np.diff(known) == 1).all():
        return views.narrow(x, -1, int(known[0]), known.size)
    return indexing.take(x, positions, -1)


@operator("FeatureVectorizer", domain=ML)
def join_features(node: OnnxNode) -> Tensor:
    """Each input is cut, or filled with zeros, to its width."""
    widths, parts = node.attr("inputdimensions"), []
    if len(widths) != len(node.operands) or min(widths) < 0:
        raise ModelError("it needs a width for each input")
    for x, width in zip(node.inputs, widths, strict=True):
        x = rows_of(views.reshape(x, [x.shape[0], product(x.shape[1:])]) if x.rank > 2 else x)
        kept = minimum(x.shape[1], width)
        parts.append(views.pad(views.narrow(x, 1, 0, kept), [(0, 0), (0, width - kept)]))
    return views.concat(parts, 1)


@operator("ZipMap", domain=ML)
def zip_map(node: OnnxNode) -> Zipped:
    scores, keys = rows_of(node.input(0)), listed(node, "classlabels_int64s", "classlabels_strings")
    require_equal(scores.shape[1], len(keys), "each score needs a label")
    return Zipped(scores)
