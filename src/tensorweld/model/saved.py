"""A whole model in a saved file, a pickle or the plan cache. docs/format.md has the format."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tensorweld.errors import InputError, ModelError, UnsupportedError
from tensorweld.formats.container import Reader, Writer
from tensorweld.formats.files import writing
from tensorweld.formats.graph_format import Decoder, Encoder, reading, typed
from tensorweld.formats.plan_format import read_plan, write_plan
from tensorweld.frontends.border import form_of, input_tensors, output_tensors
from tensorweld.frontends.signature import Shapes, Spec
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ops.regions import FusionPolicy
from tensorweld.options import Options
from tensorweld.passes.runner import run_passes
from tensorweld.pipeline import backend_for, compile_graph, restore
from tensorweld.plan.backend import Progress
from tensorweld.plan.executable import Executable

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.program import OnnxProgram


@dataclass(frozen=True)
class Parts:
    """What a model is made of. What a plain call does not need is given by functions."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    options: Options
    executable: Executable | None
    """A model whose structure depends on its inputs has none."""
    program: Callable[[], OnnxProgram] | None = None
    """Makes plans for the calls that `executable` does not fit."""
    hints: Shapes = field(default_factory=dict)
    lenient: bool = False
    context_length: int | None = None
    strings: tuple[str, ...] = ()
    """Those that codes stand for, if an input or an output holds any."""
    origin: object = None
    """For a model in the cache, what tells it from all others."""


def save(parts: Parts, path: Path) -> None:
    if not path.name:
        raise InputError(f"{str(path)!r} is a folder. Give the path of a file.")
    with writing(path) as file:
        write(parts, Writer(file))


def as_bytes(parts: Parts) -> bytes:
    write(parts, Writer(file := io.BytesIO()))
    return file.getvalue()


def write(parts: Parts, writer: Writer) -> None:
    options = parts.options
    description = {
        "inputs": list(map(_describe, parts.inputs)),
        "outputs": list(map(_describe, parts.outputs)),
        "device": options.device,
        "policy": options.policy.value,
        "fuse": bool(options.fuse),
        "exact": bool(options.exact),
        "precision": options.precision,
        "shapes": parts.hints,
        "lenient": parts.lenient,
        "context_length": parts.context_length,
        "strings": parts.strings,
    }
    writer.add_document("model", description)
    # The user's passes are Python code, so the file gets their result, and no way around them.
    if executable := parts.executable:
        graph = run_passes(executable.source, options.passes)
        writer.add_document("graph", Encoder(writer).graph(graph))
    elif options.passes:
        raise UnsupportedError(
            "This model is compiled at each new kind of call, with passes of your own, and "
            "those cannot be saved. Compile it without `passes`."
        )
    if parts.program and not options.passes:
        from tensorweld.frontends.onnx.portable import SourceEncoder

        writer.add_document("onnx", SourceEncoder(writer).model(parts.program().model))
    if executable and executable.first.backend.identity:
        write_plan(writer, executable.first.stored, executable.first.backend)
    writer.finish()


def _describe(spec: Spec) -> list[Any]:
    fields = [spec.name, None if spec.dtype is None else spec.dtype.name, spec.shape]
    return [*fields, spec.type, spec.keys] if spec.type else fields


def _labels(items: Sequence[Any]) -> tuple[int | str, ...]:
    return tuple(item if type(item) is str else typed(item, int) for item in items)


def _spec(
    name: str,
    dtype: str | None,
    shape: Sequence[int | str] | None,
    kind: str = "",
    keys: Sequence[int | str] = (),
) -> Spec:
    sizes = None if shape is None else _labels(shape)
    if kind:
        if not (form := form_of(typed(kind, str))):
            raise ModelError(f"{kind!r} is not a type of input or output")
        return Spec(typed(name, str), form.dtype, sizes, kind, _labels(keys))
    return Spec(typed(name, str), None if dtype is None else DType(dtype).numpy, sizes)


class SavedFile:
    """The file must stay open until `restored` has given parts, or `compiled` has."""

    def __init__(
        self, source: BinaryIO | bytes, name: str, threads: int | None, device: str | None = None
    ) -> None:
        with reading(name):
            self.reader = Reader(source, name)
            model = self.reader.document("model")
            self.options = Options(
                threads,
                device or model["device"],
                FusionPolicy(model["policy"]),
                fuse=typed(model["fuse"], bool),
                exact=typed(model["exact"], bool),
                precision=model.get("precision"),
            )
            self._inputs = tuple(_spec(*fields) for fields in model["inputs"])
            self._outputs = tuple(_spec(*fields) for fields in model["outputs"])
            self._hints: Mapping[str, Any] = dict(model["shapes"])
            self._lenient = bool(model["lenient"])
            context = model.get("context_length")
            self._context_length = None if context is None else typed(context, int)
            self._strings = tuple(typed(string, str) for string in model.get("strings", ()))
            if not self.reader.has("graph") and not self.reader.has("onnx"):
                raise ModelError("it has no graph")

    def restored(self) -> Parts | None:
        """The model on the file's own native code, if that suits this process."""
        with reading(self.reader.name):
            plan = read_plan(self.reader, backend_for(self.options))
        if not plan:
            return None
        self._detach()
        return self._parts(restore(self._graph, self.options, plan))

    def compiled(self, progress: Progress | None = None, cached: bool = True) -> Parts:
        self._detach()
        graph = self._graph() if self.reader.has("graph") else None
        if graph is None:
            return self._parts(None)
        # Type rules cannot foresee every attribute that no front end would write.
        with reading(self.reader.name):
            return self._parts(compile_graph(graph, self.options, progress, cached))

    def _detach(self) -> None:
        with reading(self.reader.name):
            self.reader.detach(["graph", "onnx"])

    def _parts(self, executable: Executable | None) -> Parts:
        program = cache(self._program) if self.reader.has("onnx") else None
        specs = self._inputs, self._outputs
        hints, lenient, context = self._hints, self._lenient, self._context_length
        return Parts(
            *specs, self.options, executable, program, hints, lenient, context, self._strings
        )

    def _graph(self) -> Graph:
        with reading(self.reader.name):
            graph = Decoder(self.reader).graph(self.reader.document("graph"))
            inputs = [x for spec in self._inputs for x in input_tensors(spec)]
            outputs = [x for spec in self._outputs for x in output_tensors(spec)]
            if [x.dtype.numpy for x in graph.inputs] != [x.dtype for x in inputs]:
                raise ModelError("its graph does not take its inputs")
            if graph.output_names != tuple(dict.fromkeys(x.name for x in outputs)):
                raise ModelError("its graph does not give its outputs")
            return graph

    def _program(self) -> OnnxProgram:
        from tensorweld.frontends.onnx.portable import SourceDecoder
        from tensorweld.frontends.onnx.program import OnnxProgram

        with reading(self.reader.name):
            model = SourceDecoder(self.reader).model(self.reader.document("onnx"))
            program = OnnxProgram(model, self.options, self._hints, self._lenient)
            outputs = [[x.name for x in xs] for xs in (model.graph.outputs, self._outputs)]
            if program.inputs != self._inputs or outputs[0] != outputs[1]:
                raise ModelError("its ONNX graph has other inputs or outputs")
            return program
