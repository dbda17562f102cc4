"""A compiled plan as JSON and blobs. Only the build of tensorweld that wrote it reads it back."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from tensorweld.backends.cpu.grid import Grid, SweepShape
from tensorweld.backends.cpu.loop_ir import llvm
from tensorweld.backends.cpu.runtime.objects import link
from tensorweld.formats.container import Reader, Writer
from tensorweld.formats.graph_format import Decoder, Encoder, primitive_named
from tensorweld.ir.checks import Check
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, TensorType
from tensorweld.ir.provenance import Provenance
from tensorweld.plan.layout import HostCall, KernelLayout, Layout, Stretch
from tensorweld.plan.plan import LinkedLayout

_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (Check, Grid, HostCall, KernelLayout, Layout, Stretch, SweepShape, TensorType)
}


@cache
def build() -> str:
    """A digest of all that native code depends on: tensorweld's source, LLVM and the processor."""
    digest = hashlib.sha256(f"{llvm.VERSION} {llvm.host_target()}".encode())
    for path in sorted(map(str, Path(__file__).parents[1].rglob("*.py"))):
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()


def write_plan(writer: Writer, plan: LinkedLayout) -> None:
    objects = {name: writer.add_bytes(image) for name, image in plan.objects.items()}
    layout = _PlanEncoder(writer).value(plan.layout)
    writer.add_document("native", {"build": build(), "objects": objects, "layout": layout})


def read_plan(reader: Reader, threads: int | None) -> LinkedLayout | None:
    """Link the file's native code, if it has any that suits this process. It must be trusted."""
    if not reader.has("native") or (native := reader.document("native"))["build"] != build():
        return None
    objects = {name: reader.blob(number).tobytes() for name, number in native["objects"].items()}
    return LinkedLayout(_PlanDecoder(reader).value(native["layout"]), link(objects), threads)


class _PlanEncoder(Encoder):
    """A host step's subgraphs have their own layouts, so here they are only told apart."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self._subgraphs: dict[Graph, int] = {}

    def value(self, value: Any) -> Any:
        if isinstance(value, Graph):
            return {"subgraph": self._subgraphs.setdefault(value, len(self._subgraphs))}
        if isinstance(value, Node):
            types = [x.type for x in value.outputs]
            return {
                "node": self.value([value.op.name, [*value.attrs.items()], types, value.origin])
            }
        if (name := type(value).__name__) in _RECORDS:
            return {
                name: self.value([*(value if isinstance(value, tuple) else vars(value).values())])
            }
        return super().value(value)


class _PlanDecoder(Decoder):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._subgraphs: dict[int, Graph] = {}

    def tagged(self, tag: str, content: Any) -> Any:
        if tag == "subgraph":
            return self._subgraphs.setdefault(content, Graph([], []))
        if tag == "node":
            name, attrs, types, origin = self.value(content)
            return Node(primitive_named(name), (), dict(attrs), types, (), Provenance(origin))
        return (
            _RECORDS[tag](*self.value(content)) if tag in _RECORDS else super().tagged(tag, content)
        )
