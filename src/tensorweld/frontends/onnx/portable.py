"""A `SourceModel` as the "onnx" document of a saved file, for calls that need another import."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.formats.graph_format import Decoder, Encoder, typed
from tensorweld.frontends.onnx.loader import link_graph
from tensorweld.frontends.onnx.source import (
    Attribute,
    Declared,
    Metadata,
    Nibbles,
    SourceFunction,
    SourceGraph,
    SourceModel,
    SourceNode,
)
from tensorweld.ir.dtype import Array, DType
from tensorweld.ops.packed import BYTES

_MOST_SPELLED_OUT = 256


class SourceEncoder(Encoder):
    def model(self, model: SourceModel) -> dict[str, Any]:
        return {
            "graph": self._graph(model.graph),
            "opsets": model.opsets,
            "functions": [
                [key, self._graph(f.body), f.opsets, self._named(f.defaults)]
                for key, f in model.functions.items()
            ],
            "metadata": dataclasses.asdict(model.metadata),
        }

    def value(self, value: Any) -> Any:
        if isinstance(value, SourceGraph):
            return {"onnx_graph": self._graph(value)}
        if isinstance(value, Nibbles):
            return {"nibbles": super().value(value.codes)}
        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"strings": [value.shape, value.ravel().tolist()]}
        is_long = type(value) is tuple and len(value) > _MOST_SPELLED_OUT
        if is_long and set(map(type, value)) in ({int}, {float}):
            return {"numbers": super().value(np.array(value))}
        return super().value(value)

    def _named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.value(value) for name, value in values.items()}

    def _graph(self, graph: SourceGraph) -> dict[str, Any]:
        return {
            "inputs": self.value(graph.inputs),
            "outputs": self.value(graph.outputs),
            "initializers": self._named(graph.initializers),
            "nodes": [[*node[:-1], self._named(node.attributes)] for node in graph.nodes],
        }


class SourceDecoder(Decoder):
    def model(self, data: dict[str, Any]) -> SourceModel:
        functions = {
            tuple(key): SourceFunction(
                self._graph(body), _opsets(opsets), self._attributes(defaults)
            )
            for key, body, opsets, defaults in data["functions"]
        }
        graph, metadata = self._graph(data["graph"]), Metadata(**data["metadata"])
        if graph.captures:
            raise ModelError(f"its ONNX graph uses {min(graph.captures)!r}, which is not defined")
        return SourceModel(graph, _opsets(data["opsets"]), functions, metadata)

    def tagged(self, tag: str, content: Any) -> Any:
        match tag:
            case "onnx_graph":
                return self._graph(content)
            case "numbers":
                return tuple(self.array(content).tolist())
            case "strings":
                shape, items = content
                return np.array([typed(item, str) for item in items], object).reshape(shape)
        return super().tagged(tag, content)

    def _initializer(self, data: dict[str, Any]) -> Array | Nibbles:
        if "strings" in data:
            return np.asarray(self.value(data))
        if "nibbles" not in data:
            return self.array(data)
        codes = self.array(data["nibbles"])
        if not codes.ndim or DType.of(codes.dtype) not in BYTES:
            raise ModelError("4-bit integers must be packed in rows of bytes")
        return Nibbles(codes)

    def _attributes(self, data: dict[str, Any]) -> dict[str, Attribute]:
        return {name: Attribute(*self.value(fields)) for name, fields in data.items()}

    def _graph(self, data: dict[str, Any]) -> SourceGraph:
        inputs, outputs = (
            [Declared(*fields) for fields in self.value(data[side])]
            for side in ("inputs", "outputs")
        )
        initializers = {name: self._initializer(x) for name, x in data["initializers"].items()}
        nodes = [
            SourceNode._make([*self.value(fields), self._attributes(attributes)])
            for *fields, attributes in data["nodes"]
        ]
        return link_graph(inputs, outputs, initializers, nodes)


def _opsets(data: dict[str, Any]) -> dict[str, int]:
    return {domain: typed(version, int) for domain, version in data.items()}
