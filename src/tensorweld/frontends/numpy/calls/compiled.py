"""A recording once compiled, and how far a new one generalises over the sizes seen."""

import copy
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

from tensorweld.errors import BadValue, InputError, UnsupportedError
from tensorweld.frontends.numpy.calls.call import Call
from tensorweld.frontends.numpy.calls.recorder import Recorder, Recording
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.trace import Stale
from tensorweld.ir.checks import SizeMismatch
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import placeholder
from tensorweld.ir.size import Shape, Size, symbol
from tensorweld.ops.regions import FusionPolicy
from tensorweld.plan.backend import Entry, declining
from tensorweld.plan.executable import Executable
from tensorweld.plan.sizes import SizeBinder

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

MOST_ENTRIES = 1024


class Redo(Exception):
    """The kernels met something that only Python can do exactly, and have changed nothing."""


def _binder(recording: Recording, labels: Sequence[str]) -> SizeBinder:
    pairs = zip(labels, recording.shapes, strict=True)
    leaves = [placeholder(label, DType.BOOL, shape) for label, shape in pairs]
    return SizeBinder(leaves, (*recording.guards, *recording.graph.checks))


class CompiledRecording:
    def __init__(self, recording: Recording, executable: Executable, call: Call) -> None:
        self.recorded_at = call.shapes
        bind = partial(_bound, recording, executable, _binder(recording, call.labels))
        self._bound = lru_cache(MOST_ENTRIES)(bind)

    def serve(self, call: Call) -> tuple["Bound", list[Any]]:
        """With the tape's slots for the call. Raises `Stale`, with why, if it does not fit."""
        if isinstance(bound := self._bound(call.shapes), str):
            raise Stale(bound)
        return bound, bound.replay(call.given)


def _bound(
    recording: Recording, executable: Executable, binder: SizeBinder, shapes: Shapes
) -> "Bound | str":
    try:
        return Bound(recording, executable, binder(shapes).values)
    except SizeMismatch as mismatch:
        return str(mismatch).removesuffix(".")


class Bound:
    """A compiled recording, and the values of its symbols for leaves of certain shapes."""

    def __init__(self, recording: Recording, executable: Executable, sizes: dict[str, int]) -> None:
        self.recording, self.executable, self.sizes = recording, executable, sizes
        self._entry: Entry | None = None

    def replay(self, leaves: Sequence[Any]) -> list[Any]:
        """The tape's slots for these leaves. Raises `Stale` if a guard fails."""
        if self.recording.write_guard:
            self.recording.write_guard.check(leaves)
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
        inputs, executable = [values[slot] for slot in self.recording.feeds], self.executable
        try:
            self._entry = self._entry or executable.entry(inputs)
            arrays = self._entry(*inputs)
            if arrays is None:
                arrays = executable.run(inputs)
        except (BadValue, SizeMismatch) as error:
            raise self._meaning_of(error) from None
        leaves = []
        for source, where in self.recording.results:
            if source == "array":
                leaves.append(arrays[where])
            elif source == "scalar":
                leaves.append(arrays[where][()])
            elif source == "number":
                leaves.append(arrays[where].item())
            else:
                leaves.append(values[where] if source == "slot" else where)
        structure = self.recording.structure
        return leaves[0] if structure is None else tree.unflatten(structure, iter(leaves))

    def _meaning_of(self, error: InputError) -> BaseException:
        """A size from data may have turned out to be 1, which NumPy broadcasts."""
        recording = self.recording
        meant = (x for message, x in recording.failures.items() if message in error.args[0])
        found = copy.copy(next(meant, error))
        is_vague = isinstance(found, SizeMismatch | UnsupportedError) or vars(found).get("is_vague")
        return Redo(found) if is_vague and not recording.overwrites else found

    def direct_entry(self) -> Entry | None:
        """The native entry, if the call's leaves are its inputs and its output is the result."""
        recording = self.recording
        passes_leaves = list(recording.feeds) == list(range(len(recording.shapes)))
        one_array = recording.structure is None and recording.results[0].source == "array"
        needs_python = recording.steps or recording.write_guard or recording.graph.size_sources
        usable = passes_leaves and one_array and not needs_python
        return self._entry if usable and self._entry is not declining else None


def record(
    call: Call, history: Sequence[Shapes], policy: FusionPolicy, is_piece: bool
) -> Recording:
    """`history` has the shapes at which calls of this form were recorded before."""

    def attempt(lists: Collection[int]) -> Recording:
        shapes = _generalised(call, history, lists)
        if shapes != list(call.shapes):
            try:
                recording = Recorder(call, shapes, policy, is_piece=is_piece).record()
                _binder(recording, call.labels)(call.shapes)
                return recording
            except Exception:
                pass  # Either a derived size of 1 broadcasts, or literal sizes will show the fault.
        return Recorder(call, call.shapes, policy, is_piece=is_piece).record()

    recording = attempt(())
    return attempt(recording.open_ended) if recording.open_ended else recording


def _generalised(call: Call, history: Sequence[Shapes], lists: Collection[int]) -> list[Shape]:
    """Sizes that have changed become symbols, shared by those that have always been equal."""
    symbols: dict[tuple[int, ...], Size] = {}

    def size(leaf: int, axis: int, actual: int) -> Size:
        seen = (*(shapes[leaf][axis] for shapes in history), actual)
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
