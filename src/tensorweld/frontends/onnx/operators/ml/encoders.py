"""Operators that look categories up: numbers, or the codes of strings."""

import numpy as np

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import Entries, OnnxNode, Strings
from tensorweld.frontends.onnx.operators.ml.attributes import chosen, coded, listed
from tensorweld.frontends.onnx.registry import operator
from tensorweld.frontends.onnx.source import ML, UNUSED_STRING
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import checking, indexing, maps, math, reductions, views

_WIDEST_TABLE = 1 << 16


def _categories(x: Tensor | Strings, keys: Array) -> Tensor:
    if isinstance(x, Strings) != (keys.dtype == object):
        raise ModelError("its input and its categories must both be strings, or both be numbers")
    return x.codes if isinstance(x, Strings) else x


def _position_among(node: OnnxNode, keys: Array, given: Tensor | Strings) -> Tensor:
    """Where each element is among the keys, or their count. Of equal keys, the last counts."""
    x, keys, absent = _categories(given, keys), coded(node, keys), len(keys)
    ordered, from_end = np.unique(keys[::-1], return_index=True)
    places = (absent - 1 - from_end).astype(np.int32)
    x = maps.cast(x, DType.INT64 if keys.dtype.kind == "i" else DType.of(keys.dtype))
    low, high = ordered[0].item(), ordered[-1].item()
    if keys.dtype.kind == "i" and max(-low, high) < max(_WIDEST_TABLE, 4 * absent):
        table = np.full(high - low + 3, absent, np.int32)
        table[ordered.astype(np.int64) - low + 1] = places
        return _at(table, math.clip(x, low - 1, high + 1) - (low - 1))
    ordered = ordered.astype(x.dtype.numpy)
    found = views.full(x.shape, 0, DType.INT32)
    for bit in reversed(range((len(ordered) - 1).bit_length())):
        further = maps.minimum(found + (1 << bit), len(ordered) - 1)
        found = maps.where(_at(ordered, further) <= x, further, found)
    result = maps.where(maps.equal(_at(ordered, found), x), _at(places, found), absent)
    return maps.where(math.isnan(x), int(places[-1]), result) if high != high else result


def _at(table: Array, positions: Tensor) -> Tensor:
    return indexing.take(constant(table), positions, 0, clamp=True)


def _translated(node: OnnxNode, keys: Array, values: Array) -> Tensor | Strings:
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys, but {len(values)} values")
    name, usual = {"O": ("string", UNUSED_STRING), "f": ("float", -0.0)}.get(
        values.dtype.kind, ("int64", -1)
    )
    default = np.asarray(node.attr("default_tensor", node.attr(f"default_{name}", usual)), object)
    items = np.append(values, default.astype(values.dtype).reshape(1))
    return chosen(node, items, _position_among(node, keys, node.strings(0) or node.input(0)))


def _either_way(node: OnnxNode, strings: Array, integers: Array) -> Tensor | Strings:
    return _translated(node, *((strings, integers) if node.strings(0) else (integers, strings)))


@operator("LabelEncoder", domain=ML)
def label_encoder(node: OnnxNode) -> Tensor | Strings:
    if node.opset < 2:
        classes = listed(node, "classes_strings")
        return _either_way(node, classes, np.arange(len(classes), dtype=np.int64))
    keys, values = (
        listed(node, *(f"{side}_{kind}" for kind in ("strings", "int64s", "floats", "tensor")))
        for side in ("keys", "values")
    )
    return _translated(node, keys, values)


@operator("CategoryMapper", domain=ML)
def category_mapper(node: OnnxNode) -> Tensor | Strings:
    return _either_way(node, listed(node, "cats_strings"), listed(node, "cats_int64s"))


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(node: OnnxNode) -> Tensor:
    keys = listed(node, "cats_int64s", "cats_strings")
    given = node.strings(0) or node.input(0)
    place = views.expand_dims(_position_among(node, keys, given), -1)
    if not node.attr("zeros", 1):
        message = f"{node.source.label!r} got a category that it does not know"
        place = checking.checked(place, place < len(keys), message)
    is_hot = maps.equal(place, constant(np.arange(len(keys)), DType.INT32))
    return maps.cast(is_hot, DType.FLOAT32)


def _entries(node: OnnxNode) -> tuple[Tensor | Strings, Tensor]:
    if not isinstance(entries := node.operands[0], Entries):
        raise ModelError("it takes a map")
    if isinstance(entries.values, Strings):
        raise UnsupportedError("a map whose values are strings")
    return entries.keys, entries.values


def _spread(values: Tensor, places: Tensor, width: int) -> Tensor:
    """A row with each value in its place. Those beyond its width are dropped."""
    zeros = views.full([width + 1], 0, values.dtype)
    row = indexing.scatter(zeros, values, [places], (None,), clamp=True)
    return views.reshape(views.narrow(row, 0, 0, width), [1, width])


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(node: OnnxNode) -> Tensor:
    (keys, values), words = _entries(node), listed(node, "int64_vocabulary", "string_vocabulary")
    return _spread(values, _position_among(node, words, keys), len(words))


@operator("CastMap", domain=ML)
def cast_map(node: OnnxNode) -> Tensor:
    keys, values = _entries(node)
    if isinstance(keys, Strings):
        raise ModelError("its keys must be integers")
    if (target := node.choice("cast_to", "TO_FLOAT", "TO_INT64", "TO_STRING")) == "TO_STRING":
        raise UnsupportedError("numbers as strings")
    values = maps.cast(values, DType.FLOAT32 if target == "TO_FLOAT" else DType.INT64)
    if node.choice("map_form", "DENSE", "SPARSE") == "DENSE":
        return views.expand_dims(indexing.take(values, reductions.argsort(keys, 0), 0), 0)
    keys = checking.checked(keys, keys >= 0, "The keys of a sparse map must not be negative")
    return _spread(values, keys, node.attr("max_map", 1))
