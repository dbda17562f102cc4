"""An ONNX model as plain data, which outlives the protobuf and can be imported many times."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorweld.concurrency import cached_property
from tensorweld.errors import ModelError
from tensorweld.ir.dtype import Array, DType
from tensorweld.ops.packed import unpack_array

ML = "ai.onnx.ml"
UNUSED_STRING = "_Unused"
"""What the encoders of that domain give by default."""


class NotOnnx(ModelError):
    """The data is no ONNX model at all."""


class Declared(NamedTuple):
    """An input or output as the file declares it. None stands for whatever is left open."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    foreign_type: str = ""
    """ONNX's name for its type, if that is not a tensor of one of our dtypes."""


@dataclass(frozen=True, eq=False)
class Nibbles:
    """An int4 or uint4 initialiser as the file has it: two to a byte of int8 or uint8."""

    codes: Array

    def expanded(self) -> Array:
        import ml_dtypes  # Slow to load, and few models need it.

        narrow = ml_dtypes.int4 if self.codes.dtype.kind == "i" else ml_dtypes.uint4
        return unpack_array(self.codes, 4).astype(narrow)


class Attribute(NamedTuple):
    kind: int
    """An `AttributeProto.AttributeType`."""
    value: Any
    """Lists are tuples, text is `str`, a tensor is an array and a graph is a `SourceGraph`."""
    refers_to: str = ""
    """In a function's body, the function's own attribute that this one stands for."""


class SourceNode(NamedTuple):
    domain: str
    op_type: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]

    @property
    def full_type(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def label(self) -> str:
        """What a user would look for in the file."""
        return self.name or f"{self.op_type}->{self.outputs[0] if self.outputs else ''}"

    @property
    def subgraphs(self) -> list[SourceGraph]:
        return [a.value for a in self.attributes.values() if isinstance(a.value, SourceGraph)]


@dataclass(frozen=True, eq=False)
class SourceGraph:
    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]
    initializers: Mapping[str, Array | Nibbles]
    nodes: tuple[SourceNode, ...]
    """Each after the nodes that it reads from."""
    captures: frozenset[str]
    """The names that it takes from the graphs around it."""

    def walk(self) -> Iterator[SourceNode]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()


@dataclass(frozen=True, eq=False)
class SourceFunction:
    body: SourceGraph
    opsets: Mapping[str, int]
    defaults: Mapping[str, Attribute]


@dataclass(frozen=True)
class Metadata:
    """The descriptive fields of a file, under the names that ONNX Runtime gives them."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True, eq=False)
class SourceModel:
    graph: SourceGraph
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], SourceFunction]
    """By domain, name and overload."""
    metadata: Metadata

    @cached_property
    def strings(self) -> dict[str, int]:
        """A code for each string that a tensor can get from the model."""
        found = {UNUSED_STRING}.union(*map(_strings_in, self._graphs()))
        return {string: code for code, string in enumerate(sorted(found))}

    def _graphs(self) -> Iterator[SourceGraph]:
        for graph in (self.graph, *(function.body for function in self.functions.values())):
            yield graph
            yield from (inner for node in graph.walk() for inner in node.subgraphs)


def _strings_in(graph: SourceGraph) -> Iterator[str]:
    constants = list(graph.initializers.values())
    for node in graph.nodes:
        for name, (_, value, _) in node.attributes.items():
            constants.append(np.asarray(value, object) if "string" in name else value)
    for array in constants:
        if isinstance(array, np.ndarray) and array.dtype == object:
            yield from (item for item in array.flat if isinstance(item, str))
