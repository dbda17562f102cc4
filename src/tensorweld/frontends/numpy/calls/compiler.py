"""The compilations of one function: finding the one for a call, and saying why there is none."""

import warnings
from typing import Any

from tensorweld.frontends.numpy.calls.call import Call, kind_of
from tensorweld.frontends.numpy.calls.compiled import MOST_ENTRIES, Bound, CompiledRecording, record
from tensorweld.frontends.numpy.captures.survey import Survey
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.trace import Stale
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.options import Options
from tensorweld.pipeline import compile_graph
from tensorweld.plan.variants import Variants

_WARN_AFTER = 32


class Compiler:
    """Only one thread at a time traces and compiles."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reasons: list[str] = []
        self.attributes: set[str] = set()
        self.restless: set[str] = set()
        self._last: tuple[dict[str, Any], dict[str, object]] = {}, {}
        self._variants: Variants[CompiledRecording] = Variants(MOST_ENTRIES)
        self._contexts: dict[object, object] = {}
        """A token for each key of a survey. What a trace's own side effects change shares one."""

    def _key(self, call: Call) -> object:
        return call.form, tuple([self._contexts.get(key) for key in call.survey.keys])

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
        if len(self._contexts) >= MOST_ENTRIES:
            self._contexts = {}
        settings, kinds = self._last
        changed = [k for k, v in call.survey.settings.items() if settings.get(k, v) != v]
        self.restless.update(changed)
        call = Call(call.callee, call.args, call.kwargs)
        tokens = [self._contexts.setdefault(key, object()) for key in call.survey.keys]
        misfits: list[str] = []
        if found := self._search(call, misfits):  # Another thread may have compiled it by now.
            return *found, call
        reason = misfits[0] if misfits else _difference(call, changed, kinds)
        history = [variant.recorded_at for variant in self._variants.under(self._key(call))]
        recording = record(call, history, self.options.policy)
        executable = compile_graph(recording.graph, self.options, overwrites=recording.overwrites)
        executable.on_retuning = self.reasons.append
        variant = CompiledRecording(recording, executable, call)
        try:
            found = variant.serve(call)
        except Stale:  # Only the function itself can have changed a value since it was traced.
            message = hints.write_to_constant("a captured array")
            raise unsupported(message, call.callee.origin) from None

        after = call.surveyed()
        if effect := _lasting_effect(call.survey, after):
            raise unsupported(effect, call.callee.origin)
        self._variants.add(self._key(call), variant)
        if after.labels == call.survey.labels:
            for key, token in zip(after.keys, tokens, strict=True):
                self._contexts.setdefault(key, token)
        self._last = after.settings, dict(zip(call.labels, call.kinds, strict=True))
        self.reasons.append(reason if self.reasons else "the first call")
        if len(self.reasons) == _WARN_AFTER:
            message = f"{call.callee.name} has been compiled {_WARN_AFTER} times. Now {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return *found, call


def _lasting_effect(before: Survey, after: Survey) -> str | None:
    """Why the function cannot be compiled, if later calls would need a side effect of the trace."""
    stored = [label for label in before.labels if after.settings.get(label) is Tracer]
    if stored:
        return hints.stored(repr(stored[0]))
    return next(map(hints.carried, before.carried(after)), None)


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
