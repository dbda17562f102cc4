"""A compiled plan as JSON and blobs. Only the build of tensorweld that wrote it reads it back."""

import fnmatch
import hashlib
import importlib
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tensorweld import errors
from tensorweld.formats.container import Reader, Writer
from tensorweld.formats.graph_format import Decoder, Encoder, primitive_named
from tensorweld.ir.checks import Check
from tensorweld.ir.dtype import Array
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor, constant
from tensorweld.ir.provenance import Provenance
from tensorweld.plan.backend import Backend
from tensorweld.plan.compilation import Stored

PACKAGE = Path(errors.__file__).parent


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(PACKAGE):  # pathlib would take twice as long.
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(fnmatch.filter(names, "*.py")):
            with open(os.path.join(folder, name), "rb", 0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def _build(backend: Backend) -> str:
    return hashlib.sha256(f"{_source_digest()} {backend.identity}".encode()).hexdigest()


def write_plan(writer: Writer, stored: Stored, backend: Backend) -> None:
    plan = PlanEncoder(writer).value(stored.without_recipes())
    writer.add_document("native", {"build": _build(backend), "plan": plan})


def read_plan(reader: Reader, backend: Backend) -> Stored | None:
    """The file's plan, if it has one that suits this process. The file must be trusted."""
    native = reader.document("native") if backend.identity and reader.has("native") else None
    if not native or native["build"] != _build(backend):
        return None
    stored: Stored = PlanDecoder(reader).value(native["plan"])
    return stored


class PlanEncoder(Encoder):
    """The reader will have the `known` arrays too, so they are only referred to.

    A host step's subgraphs have their own layouts, so here they are only told apart.
    """

    def __init__(self, writer: Writer, known: Sequence[Array] = ()) -> None:
        super().__init__(writer)
        self._known = {id(array): number for number, array in enumerate(known)}
        self._subgraphs: dict[Graph, int] = {}

    def value(self, value: Any) -> Any:
        if id(value) in self._known:
            return {"known": self._known[id(value)]}
        match value:
            case Graph():
                return {"subgraph": self._subgraphs.setdefault(value, len(self._subgraphs))}
            case Node():
                taken, made = ([x.type for x in xs] for xs in (value.inputs, value.outputs))
                return {"node": self.value([value.op.name, value.attrs, taken, made, value.origin])}
            case Tensor():
                return {"constant": self.value(value.value)}
            case bytes():
                return {"bytes": self.writer.add_bytes(value)}
            case dict():
                return {"dict": list(map(self.value, value.items()))}
            case Check():
                return self._record(value, list(vars(value).values()))
            case tuple() if hasattr(value, "_fields"):
                return self._record(value, list(value))
        return super().value(value)

    def _record(self, record: object, fields: list[Any]) -> Any:
        return {f"{type(record).__module__}:{type(record).__name__}": self.value(fields)}


class PlanDecoder(Decoder):
    def __init__(self, reader: Reader, known: Sequence[Array] = ()) -> None:
        super().__init__(reader)
        self._known = known
        self._subgraphs: dict[int, Graph] = {}

    def tagged(self, tag: str, content: Any) -> Any:
        match tag:
            case "known":
                return self._known[content]
            case "subgraph":
                return self._subgraphs.setdefault(content, Graph([], []))
            case "node":
                name, attrs, taken, made, origin = self.value(content)
                inputs = tuple(map(Tensor, taken))
                return Node(primitive_named(name), inputs, attrs, made, (), Provenance(origin))
            case "constant":
                return constant(self.value(content))
            case "bytes":
                return self.reader.blob(content).tobytes()
            case "dict":
                return dict(self.value(content))
            case _ if tag.startswith("tensorweld."):
                return _record_type(tag)(*self.value(content))
        return super().tagged(tag, content)


@cache
def _record_type(tag: str) -> Any:
    module, name = tag.split(":")
    return getattr(importlib.import_module(module), name)
