"""Operators that only move or compare elements take strings too, as their codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Strings, Value, tensors
from tensorweld.frontends.onnx.registry import Converter

_FIRST, _ALL = slice(1), slice(None)
_MOVERS = """ArrayFeatureExtractor Compress Expand Flatten Gather GatherElements GatherND Reshape
    Slice Split Squeeze Tile Transpose Unsqueeze"""
_MOVED = dict.fromkeys(_MOVERS.split(), _FIRST) | {"Concat": _ALL, "Where": slice(1, None)}
_READ = _MOVED | {"Equal": _ALL, "Shape": _FIRST, "Size": _FIRST}
"""Which inputs may be strings."""


def apply(convert: Converter, node: OnnxNode) -> Value | Sequence[Value]:
    if node.op_type == "Cast" and node.attr("to") == TensorProto.STRING and node.strings(0):
        return node.strings(0)
    places = range(len(node.operands))[_READ.get(node.op_type, slice(0))]
    given = {place: strings.codes for place in places if (strings := node.strings(place))}
    if not given:
        return convert(node)
    if len(given) < len(places):
        raise ModelError("it mixes strings with numbers")
    found = convert(replace(node, operands=[given.get(n, x) for n, x in enumerate(node.operands)]))
    if node.op_type not in _MOVED:
        return found
    return [Strings(x) for x in tensors(found if isinstance(found, Sequence) else [found])]
