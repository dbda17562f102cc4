"""`compile` and `load`, and the `Model` that they give."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tensorweld.errors import InputError, ModelError, UnsupportedError
from tensorweld.formats.container import is_container
from tensorweld.formats.fingerprints import SourceFiles, read_steadily
from tensorweld.frontends.onnx.overrides import NO_OVERRIDES, Overrides
from tensorweld.frontends.signature import Spec, checked_hints, typical_sizes
from tensorweld.ir.graph import Graph
from tensorweld.limits import within_memory
from tensorweld.model import hub, saved
from tensorweld.model.context_length import context_length
from tensorweld.model.crossing import BorderDispatcher
from tensorweld.model.dispatch import Dispatcher, Feeds
from tensorweld.model.plan_cache import PlanSlot
from tensorweld.model.state import State
from tensorweld.ops.regions import FusionPolicy
from tensorweld.options import Options
from tensorweld.passes.runner import Pass
from tensorweld.pipeline import compile_graph
from tensorweld.plan.backend import Progress
from tensorweld.plan.executable import Executable
from tensorweld.plan.waiting import showing_time

if TYPE_CHECKING:
    from tensorweld.report import FusionReport, Verification

T = TypeVar("T")
Hints = Mapping[str, Sequence[int]]


class Model:
    """A compiled program. Any number of threads may call it at once."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    context_length: int | None
    """The most tokens that a language model takes, if its files say."""

    def __init__(self, parts: saved.Parts) -> None:
        self._parts = parts
        self.inputs, self.outputs = parts.inputs, parts.outputs
        is_plain = not any(x.type for x in (*parts.inputs, *parts.outputs))
        self._dispatcher = Dispatcher(parts) if is_plain else BorderDispatcher(parts)
        self._input_names = tuple(x.name for x in self.inputs)
        self._output_names = tuple(dict.fromkeys(x.name for x in self.outputs))
        self.context_length = parts.context_length

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (saved.as_bytes(self._parts), self._parts.options.threads)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<Model {inputs} -> {outputs}>"

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """The outputs by name, in the graph's order, for the inputs by name."""
        return dict(zip(self._output_names, self._dispatcher.results(feeds), strict=True))

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """The output, or a tuple of them, for inputs by position or by name."""
        feeds = dict(zip(self._input_names, arrays, strict=False))
        if len(feeds) < len(arrays):
            raise InputError(f"The model takes {len(feeds)} inputs, but got {len(arrays)}.")
        if named and (twice := feeds.keys() & named):
            raise InputError(f"The input {min(twice)!r} is given both by position and by name.")
        results = self._dispatcher.results(feeds | named)
        return results[0] if len(results) == 1 else tuple(results)

    def report(self, feeds: Feeds | None = None) -> FusionReport:
        """What was fused, and why the rest was not. With `feeds`, the figures are for those.

        A model that is compiled for each call's parameters reports on its latest plan.
        """
        if feeds is not None:
            return self._apply(Executable.report, feeds)
        if executable := self._dispatcher.general or self._dispatcher.latest:
            return executable.report()
        return self._dispatcher.onnx_program().plan_without_call().report()

    def verify(self, feeds: Feeds) -> Verification:
        """Compare each kernel with the reference interpreter, and name the first that differs."""
        return self._apply(Executable.verify, feeds)

    def profile(self, feeds: Feeds) -> FusionReport:
        """The report, with each kernel's time, GFLOP/s and GB/s on these inputs."""
        return self._apply(Executable.profile, feeds)

    def _apply(self, action: Callable[[Executable, list[Any]], T], feeds: Feeds) -> T:
        return self._dispatcher.apply(action, self._dispatcher.tensors(feeds))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, the weights and the native code to one file, for `tw.load`."""
        saved.save(self._parts, _as_path(path))

    def state(
        self,
        pairs: Mapping[str, str] | None = None,
        *,
        capacity: int = 0,
        last: Collection[str] = (),
    ) -> State:
        """Calls that keep some outputs as the next call's inputs. `pairs` names one for each input.

        By default it pairs a decoder's caches, and `capacity` reserves room for their length. The
        outputs in `last` give only the last position of their second axis.
        """
        if isinstance(self._dispatcher, BorderDispatcher):
            raise UnsupportedError("A state needs inputs and outputs that are tensors of numbers.")
        return State(self._dispatcher, pairs, capacity, last)


def compile(
    model: Any,
    *,
    shapes: Hints | None = None,
    threads: int | None = None,
    device: str = "cpu",
    policy: FusionPolicy = FusionPolicy.FUSABLE,
    fuse: bool = True,
    passes: Sequence[Pass] = (),
    verbose: bool = False,
    exact: bool = False,
    precision: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Compile a model to fused native kernels.

    `model` is an ONNX file's path, its bytes, a `ModelProto`, "hf://owner/repo/file.onnx", a
    `tw.Graph` or a torch `ExportedProgram`. `shapes` gives typical input shapes by name, as hints.
    `progress(done, total)` is called as kernels compile. `Options` describes the rest.
    """
    options = Options(threads, device, policy, fuse, passes, verbose, exact, precision)
    if _is_instance(model, "torch.export", "ExportedProgram"):
        from tensorweld.frontends.torch.export import graph_of

        model = graph_of(model)
    if isinstance(model, Graph):
        return _compile_graph(model, options, shapes, progress)
    return compile_onnx(model, options, shapes, progress)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: nothing can be of its class until it is loaded."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _compile_graph(
    graph: Graph, options: Options, shapes: Hints | None, progress: Progress | None
) -> Model:
    names = [x.name or f"input_{position}" for position, x in enumerate(graph.inputs)]
    if len(set(names)) < len(names):
        names = [f"{name}_{position}" for position, name in enumerate(names)]
    inputs = list(map(Spec.of, names, graph.inputs))
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    symbolic = {name: x.shape for name, x in zip(names, graph.inputs, strict=True)}
    typical = graph.typical | typical_sizes(symbolic, checked_hints(shapes, inputs))
    hinted = Graph(
        graph.inputs, outputs, checks=graph.checks, size_sources=graph.size_sources, typical=typical
    )
    specs = tuple(inputs), tuple(map(Spec.of, outputs, outputs.values()))
    executable = compile_graph(hinted, options, progress)
    return Model(saved.Parts(*specs, options, executable))


@within_memory()
def compile_onnx(
    source: Any,
    options: Options,
    shapes: Hints | None = None,
    progress: Progress | None = None,
    lenient: bool = False,
    overrides: Overrides = NO_OVERRIDES,
) -> Model:
    fetch = None
    if isinstance(source, str) and source.startswith(hub.SCHEME):
        source, fetch = hub.fetch(source), partial(hub.fetch, source)
    elif isinstance(source, str | os.PathLike):
        source = _as_path(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        source = bytes(source)
    elif not _is_instance(source, "onnx", "ModelProto"):
        raise InputError(
            f"A {type(source).__name__} cannot be compiled. Give an ONNX file's path, its bytes, "
            "a ModelProto, an hf:// address, a tw.Graph or a torch ExportedProgram."
        )
    if isinstance(source, Path) and is_container(source):
        raise ModelError(f"{str(source)!r} is a saved model, not ONNX. Open it with tw.load.")

    def build() -> tuple[saved.Parts, SourceFiles]:
        """Only this loads the onnx package."""
        from tensorweld.frontends.onnx.loader import load_model
        from tensorweld.frontends.onnx.program import OnnxProgram

        name = repr(str(source)) if isinstance(source, Path) else "The data"
        model, files = read_steadily(partial(load_model, source, fetch, overrides=overrides), name)
        program = OnnxProgram(model, options, shapes, lenient)
        graph = program.general_graph()
        outputs = program.output_specs(graph)
        specs = (*program.inputs, *outputs)
        parts = saved.Parts(
            program.inputs,
            outputs,
            options,
            compile_graph(graph, options, progress, cached=not slot) if graph else None,
            lambda: program,
            checked_hints(shapes, program.inputs),
            lenient,
            context_length(program.model.graph, source, fetch),
            tuple(model.strings) if any("string" in x.type for x in specs) else (),
        )
        return parts, files

    slot = PlanSlot(None if overrides.has_weights else source, options, shapes, lenient, overrides)
    with showing_time(progress is None):
        return Model(slot.restore() or slot.keep(*build()))


@within_memory()
def load(
    path: str | os.PathLike[str],
    trust: bool = False,
    *,
    threads: int | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Model:
    """Open a file that `Model.save` wrote.

    With `trust`, the native code in the file is run, if it was made for this kind of processor
    by this version of tensorweld. That is like running a program: trust only your own files.
    Otherwise the graph in the file is compiled. `device` defaults to the one that was saved.
    """
    source, options = _as_path(path), Options(threads, device or "cpu")
    name, files = repr(str(source)), SourceFiles()
    try:
        opened = files.open(source)
    except OSError as error:
        raise ModelError(f"{name} cannot be read: {error.strerror}.") from None
    with opened:
        file = saved.SavedFile(opened, name, threads, device)
        if trust is True and (parts := file.restored()):
            return Model(parts)
        slot = PlanSlot(source, options, "saved", device)
        return Model(slot.restore() or slot.keep(file.compiled(progress, cached=not slot), files))


def _unpickle(data: bytes, threads: int | None) -> Model:
    """Whoever unpickles already trusts the data."""
    file = saved.SavedFile(data, "The data", threads)
    return Model(file.restored() or file.compiled())


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"A file's path is needed, not {path!r:.80}.")
    return Path(os.fsdecode(path))
