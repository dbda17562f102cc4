"""A recording once compiled, and the family of them that serves calls of one form."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from tensorweld.backends.cpu.runtime.executable import CpuExecutable
from tensorweld.errors import InputError, ModelError
from tensorweld.frontends.numpy.calls.call import Call
from tensorweld.frontends.numpy.calls.recorder import Recorder, Recording
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.trace import Stale
from tensorweld.ir.dtype import Array
from tensorweld.ir.size import Shape, Size, symbol, symbols_of
from tensorweld.ops.regions import FusionPolicy
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

MOST_ENTRIES = 1024
_MOST_PROGRAMS = 64


def sizes_for(recording: Recording, shapes: Shapes, labels: Sequence[str]) -> dict[str, int]:
    """The symbols' values for leaves of these shapes. Raises `Stale` if they do not fit."""
    sizes: dict[str, int] = {}
    for label, declared, shape in zip(labels, recording.shapes, shapes, strict=True):
        for size, actual in zip(declared, shape, strict=True):
            if not isinstance(size, int):
                size = sizes.setdefault(symbols_of(size)[0], actual)
            if size != actual:
                raise Stale(f"{label!r} has shape {shape}, not {declared}")
    for check in (*recording.guards, *recording.graph.checks):
        if all(name in sizes for name in check.symbols) and not check.holds(sizes):
            raise Stale(f"{check.origin} relied on {check}")
    return sizes


def declining(*arrays: Any) -> None:
    """An entry that takes no call. A native one gives None for arrays unlike those it is for."""


class Program:
    def __init__(self, recording: Recording, options: Options) -> None:
        self.recording = recording
        self.executable = compile_graph(recording.graph, options)


class Bound:
    """A program, and the values of its symbols for leaves of certain shapes."""

    def __init__(self, program: Program, sizes: dict[str, int]) -> None:
        self.recording, self.executable, self.sizes = program.recording, program.executable, sizes
        self._entry: Callable[..., Any] | None = None

    def replay(self, leaves: Sequence[Any]) -> list[Any]:
        """The tape's slots for these leaves. Raises `Stale` if a guard fails."""
        values = [*leaves, self.sizes]
        try:
            for function, operands in self.recording.steps:
                values.append(function(*[values[slot] for slot in operands]))
        except (ArithmeticError, ValueError) as error:  # A new trace raises it at the user's line.
            raise Stale(f"arithmetic on a number failed: {error}") from None
        return values

    def inputs(self, values: list[Any]) -> list[Array]:
        return [values[slot] for slot in self.recording.feeds]

    def run(self, values: list[Any]) -> Any:
        inputs, executable = self.inputs(values), self.executable
        if self._entry is None:
            entry = executable.plan.entry(inputs) if isinstance(executable, CpuExecutable) else None
            self._entry = entry or declining
        arrays = self._entry(*inputs)
        if arrays is None:
            arrays = executable.run(inputs)
        leaves = []
        for source, where in self.recording.results:
            if source == "array":
                leaves.append(arrays[where])
            elif source == "scalar":
                leaves.append(arrays[where][()])
            else:
                leaves.append(values[where] if source == "slot" else where)
        return tree.unflatten(self.recording.structure, iter(leaves))

    def direct_entry(self) -> Callable[..., Any] | None:
        """The native entry, if the call's leaves are its inputs and its output is the result."""
        recording = self.recording
        passes_leaves = list(recording.feeds) == list(range(len(recording.shapes)))
        one_array = recording.structure is None and recording.results[0].source == "array"
        usable = passes_leaves and one_array and not recording.steps
        return self._entry if usable and self._entry is not declining else None


class Family:
    """Programs for calls that differ only in sizes, or in values that Python needed."""

    def __init__(self) -> None:
        self._programs: list[Program] = []
        self._history: list[Shapes] = []
        self._by_shapes: dict[Shapes, list[Bound]] = {}

    def find(self, call: Call) -> tuple[Bound, list[Any]]:
        """A program for the call, and its tape's slots. Raises `Stale`, with why, if none fits."""
        reasons: list[Stale] = []
        cache = self._by_shapes
        candidates = cache.get(call.shapes)
        if not candidates:
            candidates = []
            for program in self._programs:
                try:
                    sizes = sizes_for(program.recording, call.shapes, call.labels)
                    candidates.append(Bound(program, sizes))
                except Stale as reason:
                    reasons.append(reason)
            if len(cache) >= MOST_ENTRIES:
                cache.clear()
            cache[call.shapes] = candidates
        for bound in candidates:
            try:
                return bound, bound.replay(call.given)
            except Stale as reason:
                reasons.insert(0, reason)
        raise reasons[0] if reasons else Stale("")

    def add(self, call: Call, options: Options) -> tuple[Bound, list[Any]]:
        recording = self._record(call, options.policy)
        program = Program(recording, options)
        self._history = list(dict.fromkeys([*self._history, call.shapes]))
        self._programs = [program, *self._programs[: _MOST_PROGRAMS - 1]]
        self._by_shapes = {}
        bound = Bound(program, sizes_for(recording, call.shapes, call.labels))
        try:
            return bound, bound.replay(call.given)
        except Stale:  # Only the function itself can have changed a value since it was traced.
            raise unsupported(hints.write_to("a captured array"), call.callee.origin) from None

    def _record(self, call: Call, policy: FusionPolicy) -> Recording:
        recording = self._record_with(call, policy, ())
        if recording.open_ended:
            return self._record_with(call, policy, recording.open_ended)
        return recording

    def _record_with(self, call: Call, policy: FusionPolicy, lists: Collection[int]) -> Recording:
        shapes = self._generalised(call, lists)
        if shapes != list(call.shapes):
            try:
                recording = Recorder(call, shapes, policy).record()
                sizes_for(recording, call.shapes, call.labels)
                return recording
            except (Stale, InputError, ModelError):
                pass  # Either a derived size of 1 broadcasts, or literal sizes will show the fault.
        return Recorder(call, call.shapes, policy).record()

    def _generalised(self, call: Call, lists: Collection[int]) -> list[Shape]:
        """Sizes that have changed become symbols, shared by those that have always been equal."""
        symbols: dict[tuple[int, ...], Size] = {}

        def size(leaf: int, axis: int, actual: int) -> Size:
            seen = (*(shapes[leaf][axis] for shapes in self._history), actual)
            settled = actual < 2 or len(set(seen)) == 1  # 1 broadcasts, and 0 has rules of its own.
            if settled and not (axis == 0 and leaf in lists):
                return actual
            label = call.labels[leaf]
            name = f"{label if label.isidentifier() else 'size'}_{len(symbols)}"
            return symbols.setdefault(seen, symbol(name))

        return [
            tuple(size(leaf, axis, actual) for axis, actual in enumerate(shape))
            for leaf, shape in enumerate(call.shapes)
        ]
