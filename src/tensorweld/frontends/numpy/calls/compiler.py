"""The compilations of one function: finding the one for a call, and saying why there is none."""

import math
import warnings
from collections import defaultdict
from typing import Any

from tensorweld.frontends.numpy.calls.call import Call, kind_of
from tensorweld.frontends.numpy.calls.compiled import MOST_ENTRIES, Bound, CompiledRecording, record
from tensorweld.frontends.numpy.calls.memory import ReadOnly
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.trace import Stale
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind
from tensorweld.ir.size import evaluate
from tensorweld.ops import control
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tensorweld.plan.executable import Executable
from tensorweld.plan.variants import Variants

_WARN_AFTER = 32
_MOST_OF_A_PIECE, _MOST_GRAPHS = 12, 64
_CALL_SECONDS, _ELEMENT_SECONDS = 5e-7, 4e-10
"""Of one of NumPy's operations, and of each element on top of that."""


class Untraceable(Exception):
    """The function cannot be one graph. Nothing of it has been done."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class NotWorthIt(Exception):
    """A piece is better left to NumPy. `args` are notes for the report."""


class Compiler:
    """Only one thread at a time traces and compiles.

    With `whole` left open, the function cannot be split, but may have host steps.
    For a piece of a function, `least_seconds` is what NumPy must need for it to be compiled.
    """

    def __init__(
        self, options: Options, whole: bool | None = None, least_seconds: float | None = None
    ) -> None:
        self.options, self._whole, self._least_seconds = options, whole, least_seconds
        self.can_break = whole is False
        self.reasons: list[str] = []
        self.attributes: set[str] = set()
        self.restless: set[str] = set()
        self.breaks: dict[object, Any] = {}
        """Where a piece breaks, by the form of its call."""
        self.is_retired = False
        self.latest: Executable | None = None
        self.by_graph: Variants[Executable] = Variants(_MOST_GRAPHS)
        """For a function that is rerun at every call."""
        self._last: tuple[dict[str, Any], dict[str, object]] = {}, {}
        self._variants: Variants[CompiledRecording] = Variants(MOST_ENTRIES)

    def _key(self, call: Call) -> object:
        return call.form, tuple(call.survey.keys)

    def find(self, call: Call) -> tuple[Bound, list[Any], Call]:
        """A compilation, its tape's slots, and the call as it was taken apart for that one."""
        if found := self._search(call, []):
            return *found, call
        with self._variants.making():
            return self._compile(call)

    def _search(self, call: Call, misfits: list[str]) -> tuple[Bound, list[Any]] | None:
        found = []

        def fits(variant: CompiledRecording) -> bool:
            try:
                found.append(variant.serve(call))
            except Stale as stale:
                misfits.append(str(stale))
            return bool(found)

        return found[0] if self._variants.find(self._key(call), fits) else None

    def _compile(self, call: Call) -> tuple[Bound, list[Any], Call]:
        settings, kinds = self._last
        changed = [k for k, v in call.survey.settings.items() if settings.get(k, v) != v]
        self.restless.update(changed)
        call = Call(call.callee, call.args, call.kwargs)
        misfits: list[str] = []
        if found := self._search(call, misfits):  # Another thread may have compiled it by now.
            return *found, call
        reason = misfits[0] if misfits else _difference(call, changed, kinds)
        history = [variant.recorded_at for variant in self._variants.under(self._key(call))]
        try:
            recording = record(call, history, self.options.policy, self._least_seconds is not None)
        except (ReadOnly, MemoryError):
            raise
        except Exception as error:
            raise Untraceable(error) from None
        self._require_worth(recording.graph, call, reason)
        executable = compile_graph(recording.graph, self.options, overwrites=recording.overwrites)
        if self._whole:
            _refuse_host_steps(executable)
        executable.on_retuning = self.reasons.append
        variant = CompiledRecording(recording, executable, call)
        found = variant.serve(call)
        self._variants.add(self._key(call), variant)
        self.latest = executable
        self._last = call.survey.settings, dict(zip(call.labels, call.kinds, strict=True))
        self.reasons.append(reason if self.reasons else "the first call")
        if len(self.reasons) == _WARN_AFTER:
            message = f"{call.callee.name} has been compiled {_WARN_AFTER} times. Now {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return *found, call

    def _require_worth(self, graph: Graph, call: Call, reason: str) -> None:
        if self._least_seconds is None:
            return
        seconds = _seconds_in_numpy(graph)
        if len(self.reasons) >= _MOST_OF_A_PIECE:
            why = f"it was compiled {_MOST_OF_A_PIECE} times, and now {reason}"
        elif seconds <= self._least_seconds:
            why = "it is too small to gain from a kernel"
        else:
            return
        self.is_retired = True
        note = f"NumPy runs the piece at {call.callee.origin}: {why}."
        raise NotWorthIt(*[note] * bool(seconds))


def _seconds_in_numpy(graph: Graph) -> float:
    """Roughly. Work on single numbers does not count, unless it is in a loop."""
    sizes, seconds = defaultdict(lambda: 1, graph.typical), 0.0
    for node in graph.nodes:
        tensors = (*node.inputs, *node.outputs)
        if node.op is control.loop:
            return math.inf
        if any(x.rank for x in tensors) and (node.op.kind is not Kind.VIEW or len(node.inputs) > 1):
            elements = max(evaluate(x.size, sizes) for x in tensors)
            seconds += _CALL_SECONDS + _ELEMENT_SECONDS * elements * (node.op.name != "place")
    return seconds


def _refuse_host_steps(executable: Executable) -> None:
    for kernel in executable.report().kernels:
        if kernel.on_host and kernel.ops[0] not in ("loop", "branch", "measure"):
            message = f"{kernel.ops[0]} is a host step, which whole=True does not allow."
            raise unsupported(message, next(iter(kernel.origins), None))


def _describe(kind: Any) -> str:
    if isinstance(kind, type):
        return f"a {kind.__name__}"
    dtype, rank, order = kind
    layout = "" if order is None else "transposed " if order else "strided "
    return f"a {layout}{rank}-dimensional {dtype} array"


def _difference(call: Call, changed: list[str], kinds: dict[str, object]) -> str:
    for label, leaf in zip(call.labels, call.leaves, strict=True):
        if label in kinds and kinds[label] != kind_of(leaf):
            return f"{label!r} is {_describe(kind_of(leaf))}, not {_describe(kinds[label])}"
    return f"{changed[0]} changed" if changed else "the arguments or captured values differ in form"
