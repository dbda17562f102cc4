"""Linear models and support vector machines."""

from itertools import combinations

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Value
from tensorweld.frontends.onnx.operators.ml.attributes import (
    TRANSFORMS,
    chosen,
    listed,
    numbers,
    rows_of,
    transformed,
    two_sided,
)
from tensorweld.frontends.onnx.operators.ml.coupling import coupled
from tensorweld.frontends.onnx.registry import operator
from tensorweld.frontends.onnx.source import ML
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import maps, reductions, views


def _matrix(node: OnnxNode, name: str, rows: int) -> Array:
    flat = numbers(node, name)
    if rows < 1 or not flat.size or flat.size % rows:
        raise ModelError(f"its {flat.size} {name} do not make {rows} rows")
    return flat.reshape(rows, -1)


def _times(x: Tensor, rows: Array) -> Tensor:
    return x @ constant(np.ascontiguousarray(rows.T))


def _affine(node: OnnxNode, count: int, offsets: str) -> Tensor:
    scores = _times(rows_of(node.input(0)), _matrix(node, "coefficients", count))
    return scores + constant(added) if (added := numbers(node, offsets)).size else scores


def _transform(node: OnnxNode) -> str:
    return node.choice("post_transform", *TRANSFORMS)


@operator("LinearRegressor", domain=ML)
def linear_regressor(node: OnnxNode) -> Tensor:
    return transformed(_affine(node, node.attr("targets", 1), "intercepts"), _transform(node))


@operator("LinearClassifier", domain=ML)
def linear_classifier(node: OnnxNode) -> list[Value]:
    labels, transform = listed(node, "classlabels_ints", "classlabels_strings"), _transform(node)
    count = numbers(node, "intercepts").size or len(labels)
    scores = _affine(node, count, "intercepts")
    if (count, len(labels)) == (1, 2):
        label = chosen(node, labels, maps.cast(views.squeeze(scores, 1) > 0, DType.INT32))
        return [label, transformed(two_sided(scores, transform == "NONE"), transform)]
    if count != len(labels):
        raise ModelError(f"it has {len(labels)} labels for {count} scores")
    return [chosen(node, labels, reductions.argmax(scores, 1)), transformed(scores, transform)]


def _kernel(node: OnnxNode, count: int) -> Tensor:
    """Of each row with each support vector."""
    x, vectors = rows_of(node.input(0)), _matrix(node, "support_vectors", count)
    gamma, offset, degree = node.attr("kernel_params", None) or (0.0, 0.0, 0.0)
    match node.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"):
        case "POLY":
            return (_times(x, vectors) * gamma + offset) ** degree
        case "SIGMOID":
            return maps.tanh(_times(x, vectors) * gamma + offset)
        case "RBF":  # A product would be quicker, but would cancel where features are large.
            apart = views.expand_dims(x, 2) - constant(np.ascontiguousarray(vectors.T))
            return maps.exp(reductions.sum(apart * apart, 1) * -gamma)
    return _times(x, vectors)


@operator("SVMRegressor", domain=ML)
def svm_regressor(node: OnnxNode) -> Tensor:
    if count := node.attr("n_supports", 0):
        scores = _times(_kernel(node, count), _matrix(node, "coefficients", 1))
        scores += constant(numbers(node, "rho")[:1])
    else:
        scores = _affine(node, 1, "rho")
    if node.attr("one_class", 0):
        return maps.cast(scores > 0, DType.FLOAT32) * 2 - 1
    return transformed(scores, _transform(node))


@operator("SVMClassifier", domain=ML)
def svm_classifier(node: OnnxNode) -> list[Value]:
    labels, transform = listed(node, "classlabels_ints", "classlabels_strings"), _transform(node)
    counts = numbers(node, "vectors_per_class", np.int64)
    if not counts.sum():
        scores = _affine(node, len(labels), "rho")
        return [chosen(node, labels, reductions.argmax(scores, 1)), transformed(scores, transform)]
    if len(counts) != len(labels) or len(labels) < 2:
        raise ModelError("it needs two labels or more, and a count of vectors for each")
    first, second = np.array(list(combinations(range(len(labels)), 2))).T
    kernel = _kernel(node, int(counts.sum()))
    scores = _times(kernel, _pair_weights(node, counts, first, second))
    scores += constant(numbers(node, "rho"))
    winners = maps.where(scores > 0, constant(first, DType.INT32), constant(second, DType.INT32))
    classes = constant(np.arange(len(labels))[:, None], DType.INT32)
    votes = maps.cast(maps.equal(views.expand_dims(winners, 1), classes), DType.INT32)
    label = chosen(node, labels, reductions.argmax(reductions.sum(votes, 2), 1))
    if (slopes := numbers(node, "prob_a")).size:
        odds = scores * constant(slopes) + constant(numbers(node, "prob_b"))
        scores = coupled(maps.sigmoid(-odds), len(labels))
    elif len(labels) == 2:
        scores = two_sided(scores, 0)
    return [label, transformed(scores, transform)]


def _pair_weights(node: OnnxNode, counts: Array, first: Array, second: Array) -> Array:
    """A row for each pair of classes. In the file, a vector has one for each other class."""
    given = _matrix(node, "coefficients", len(counts) - 1)
    owner = np.repeat(np.arange(len(counts)), counts)
    if given.shape[1] != len(owner):
        raise ModelError("each support vector needs a coefficient for each other class")
    of_second = np.where(owner == second[:, None], given[first], 0)
    return np.where(owner == first[:, None], given[second - 1], of_second)
