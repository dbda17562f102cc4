"""Runs a function on copies and stand-ins, so that a trace which is thrown away has no effect."""

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

from tensorweld.frontends.numpy.calls.call import Call
from tensorweld.frontends.numpy.captures.bytecode import facts_of
from tensorweld.frontends.numpy.captures.copies import Copies, reached_from
from tensorweld.frontends.numpy.captures.purity import GuardedClass, tripwire
from tensorweld.frontends.numpy.captures.snapshot import Snapshot
from tensorweld.frontends.numpy.control import statements
from tensorweld.frontends.numpy.functions.stand_ins import builtins_for, stand_in_for
from tensorweld.frontends.numpy.syntax.control import rewritten
from tensorweld.frontends.numpy.syntax.source import PREFIX
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.trace import Impure, Trace


class Sandbox:
    """With `watched`, an effect is noticed at the statement that has it, not only at the end."""

    def __init__(
        self, call: Call, trace: Trace, stand_in: Callable[[int], Any], closed: bool, watched: bool
    ) -> None:
        self._call, self._trace = call, trace
        survey, count = call.survey, call.argument_count
        holders = survey.holders
        values = [*survey.others, *(holder.value for holder in holders.values())]
        stand_ins = {key: self._tripwire(key, label) for key, label in survey.tainted().items()}
        trace.classes = {key: x for key, x in stand_ins.items() if type(x) is GuardedClass}
        stand_ins |= {id(x): found for x in values if (found := stand_in_for(x)) is not None}
        real = (key for key, x in holders.items() if not x.can_copy and key not in stand_ins)
        exposed = reached_from(real, holders)
        self._exposed = [holders[key].value for key in exposed if key in holders]

        self.arguments = [stand_in(slot) for slot in range(count)]
        twins = () if closed else call.twins  # A closed graph's inputs are independent.
        self.arguments = [self.arguments[first] for first in twins[:count]] or self.arguments
        self.constants: set[int] = set()
        """The captured leaves that some code sees as they really are."""
        for slot, found in enumerate(survey.found, count):
            first = twins[slot] if twins else slot
            stand_ins[id(found)] = self.arguments[first] if first < count else stand_in(slot)
            if id(found) in exposed:
                trace.pin(slot, call.labels[slot], call.callee.origin)
                self.constants.add(slot)
                self._exposed.append(found)

        functions = (x for x in values if type(x) is FunctionType)
        names = {name for x in functions for name in facts_of(x.__code__).globals}
        rewrite, cells = partial(rewritten, watched=watched), {PREFIX: CellType(statements)}
        self._copies = Copies(holders, stand_ins, rewrite, builtins_for(names), cells)

    def _tripwire(self, key: int, label: str) -> Any:
        survey = self._call.survey
        kind = survey.holders[key].value if key in survey.holders else None
        if not isinstance(kind, type):
            return tripwire(label)
        if survey.compares_classes:
            tripwire(label)()
        return GuardedClass(label, kind, lambda part: self._copies.of(part))

    def run(self) -> Any:
        call, trace = self._call, self._trace
        function = self._copies.of(call.callee.function)
        given = call.rebuilt(iter(self.arguments), self._copies.of)
        keywords = dict(zip(call.kwargs, given[len(call.args) :], strict=True))
        self.snapshot = snapshot = Snapshot(
            [function, *given, *self._exposed], (), call.callee.home
        )

        def watch() -> None:
            if trace.refusal:  # The function has caught it.
                raise trace.refusal.with_traceback(None)
            for _, check in trace.deputies.values():
                check()
            if change := snapshot.change():
                raise trace.refuse(hints.effect(change), Impure)

        trace.watches.append(watch)
        try:
            result = function(*given[: len(call.args)], **keywords)
            trace.has_returned = True
            for check in trace.watches:
                check()
            return result
        finally:
            snapshot.restore()
