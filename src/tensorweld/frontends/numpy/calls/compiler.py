"""The compilations of one function: finding the one for a call, and saying why there is none."""

import threading
import warnings
from typing import Any

from tensorweld.frontends.numpy.calls.call import Call, kind_of
from tensorweld.frontends.numpy.calls.program import MOST_ENTRIES, Bound, Family
from tensorweld.frontends.numpy.captures.survey import Survey
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.trace import Stale
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.options import Options

_WARN_AFTER = 32


class Compiler:
    """Lookups take no lock. Only one thread at a time traces and compiles."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reasons: list[str] = []
        self.attributes: set[str] = set()
        self.restless: set[str] = set()
        self._lock = threading.RLock()
        self._last: tuple[dict[str, Any], dict[str, object]] = {}, {}
        self._families: dict[object, Family] = {}
        self._contexts: dict[object, object] = {}
        """A token for each key of a survey. What a trace's own side effects change shares one."""

    def _key(self, call: Call) -> object:
        return call.form, tuple([self._contexts.get(key) for key in call.survey.keys])

    def find(self, call: Call) -> tuple[Bound, list[Any], Call]:
        """A program, its tape's slots, and the call as it was taken apart for that program."""
        if family := self._families.get(self._key(call)):
            try:
                return *family.find(call), call
            except Stale:
                pass
        with self._lock:
            return self._compile(call)

    def _compile(self, call: Call) -> tuple[Bound, list[Any], Call]:
        if len(self._families) >= MOST_ENTRIES or len(self._contexts) >= MOST_ENTRIES:
            self._families, self._contexts = {}, {}
        settings, kinds = self._last
        changed = [k for k, v in call.survey.settings.items() if settings.get(k, v) != v]
        self.restless.update(changed)
        call = Call(call.callee, call.args, call.kwargs)
        tokens = [self._contexts.setdefault(key, object()) for key in call.survey.keys]
        family = self._families.setdefault(self._key(call), Family())
        try:
            return *family.find(call), call  # Another thread may have compiled it by now.
        except Stale as stale:
            reason = str(stale) or _difference(call, changed, kinds)
        found = family.add(call, self.options)

        after = call.surveyed()
        if effect := _lasting_effect(call.survey, after):
            del self._families[self._key(call)]
            raise unsupported(effect, call.callee.origin)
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
