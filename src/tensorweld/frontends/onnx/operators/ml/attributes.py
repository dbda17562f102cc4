"""What these operators share: lists in attributes, rows of features, and transforms of scores."""

import math

import numpy as np
from numpy.typing import DTypeLike

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Strings, as_strings
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import indexing, maps, reductions, views
from tensorweld.ops.nn.activations import softmax

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147


def numbers(node: OnnxNode, name: str, dtype: DTypeLike = np.float32) -> Array:
    """A list, which later versions may hold as a tensor. An absent one is empty."""
    return np.asarray(node.attr(f"{name}_as_tensor", node.attr(name, ())), dtype).ravel()


def listed(node: OnnxNode, *names: str) -> Array:
    """The one of several lists that the node has. Strings are objects."""
    given = [name for name in names if np.size(node.attr(name, ()))]
    if len(given) != 1:
        raise ModelError(f"it needs exactly one of the attributes {', '.join(names)}")
    kinds = {"string": object, "floats": np.float32, "tensor": None}
    dtype = next((dtype for word, dtype in kinds.items() if word in given[0]), np.int64)
    return np.asarray(node.attr(given[0]), dtype).ravel()


def coded(node: OnnxNode, items: Array) -> Array:
    """Numbers as they are, and strings as their codes."""
    strings = as_strings(items, node.scope.model)
    return np.asarray(strings.codes.value) if strings else items


def chosen(node: OnnxNode, items: Array, positions: Tensor) -> Tensor | Strings:
    """The items at positions that are known to be in range."""
    table = coded(node, items)
    if table.dtype == np.int64 and np.array_equal(table, np.arange(len(table))):
        result = maps.cast(positions, DType.INT64)
    else:
        result = indexing.take(constant(table), positions, 0, clamp=True)
    return Strings(result) if items.dtype == object else result


def rows_of(x: Tensor, dtype: DType = DType.FLOAT32) -> Tensor:
    """A vector of features is one row."""
    if x.rank not in (1, 2):
        raise ModelError("it takes a row of features, or a matrix of rows")
    return maps.cast(views.expand_dims(x, 0) if x.rank == 1 else x, dtype)


def transformed(scores: Tensor, transform: str) -> Tensor:
    """As in ONNX Runtime, a lone score is not made a softmax's 1."""
    if transform == "LOGISTIC":
        return maps.sigmoid(scores)
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "SOFTMAX":
        return softmax(scores)
    peak = reductions.max(scores, 1, keepdims=True)
    terms = maps.where(maps.abs(scores) > _NEARLY_ZERO, maps.exp(scores - peak), 0)
    return terms / reductions.sum(terms, 1, keepdims=True)


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximation of the inverse of erf, which ONNX's reference uses too."""
    x = 2 * p - 1
    logarithm = maps.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + logarithm * 0.5
    root = maps.sqrt(middle * middle - logarithm / _WINITZKI) - middle
    return maps.copysign(maps.sqrt(maps.maximum(root, 0) * 2), x)


def two_sided(score: Tensor, total: float) -> Tensor:
    """A column for each of two classes, from the second's score. They add up to `total`."""
    return maps.where(constant([True, False]), total - score if total else -score, score)
