"""One run of the user's function on stand-ins, which gives a graph and a tape."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld.errors import TensorweldError
from tensorweld.frontends.numpy.calls.call import Call
from tensorweld.frontends.numpy.calls.memory import Memory
from tensorweld.frontends.numpy.calls.results import BadResult, Result, Results
from tensorweld.frontends.numpy.calls.sandbox import Sandbox
from tensorweld.frontends.numpy.calls.writes import WriteGuard
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.scalars import Number
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, Reach, Step, Trace
from tensorweld.ir.checks import Check, collecting_checks
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.interpreter import named_sizes
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Shape, symbols_of
from tensorweld.ops import control
from tensorweld.ops.regions import FusionPolicy, lowering_blocks


class Recording(NamedTuple):
    graph: Graph
    shapes: Sequence[Shape]
    """Of the call's leaves. Each size is a literal or a symbol."""
    guards: Sequence[Check]
    steps: Sequence[Step]
    feeds: Sequence[int]
    structure: tree.Structure
    results: Sequence[Result]
    open_ended: Collection[int]
    """The leaves whose first size is literal here, but can be expected to change."""
    overwrites: tuple[int, ...]
    """The inputs whose new values are the graph's last outputs."""
    write_guard: WriteGuard | None
    failures: Mapping[str, BaseException]


class Recorder:
    """With `closed`, only array arguments are inputs, so the graph stands on its own.

    A piece of a function has to keep the identities and the views among its results.
    """

    def __init__(
        self,
        call: Call,
        shapes: Sequence[Shape],
        policy: FusionPolicy,
        closed: bool = False,
        is_piece: bool = False,
    ) -> None:
        self.call, self.shapes, self.policy, self.closed = call, shapes, policy, closed
        self.sizes, self._is_piece = named_sizes(shapes, call.shapes), is_piece
        self._reach, self._keeps_numbers, self._watched = Reach.NONE, False, False

    def record(self) -> Recording:
        """An attempt has no effect, so it can be made again with what it has shown."""
        targets: set[int] = set()
        self.guard = WriteGuard(self.call, targets)
        while True:
            try:
                recording = self._attempt()
            except Exception:
                if self._adapt():
                    continue
                raise
            # Only a run tells what is written, and so which overlaps the next one has to follow.
            targets.update(self.trace.targets)
            if self.closed or not targets:
                return recording
            assumed, self.guard = self.guard, WriteGuard(self.call, targets)
            self._refuse_written_constants()
            if self.guard.groups == assumed.groups:
                return recording._replace(write_guard=self.guard)

    def _adapt(self) -> bool:
        """Whether another attempt could get further, or tell better where it stops."""
        trace = self.trace
        if trace.withheld:
            self._reach |= next(iter(trace.withheld))
        elif trace.lost_numbers and not self._keeps_numbers and not trace.has_returned:
            self._keeps_numbers = True
        elif trace.has_returned and not self._watched:
            self._watched = True
        else:
            return False
        return True

    def _refuse_written_constants(self) -> None:
        """Code that holds the real array would not see the write."""
        shared = {slot for group in self.guard.groups for slot in group.members}
        if slots := self.sandbox.constants & (self.guard.written | shared):
            label = f"the captured array {self.call.labels[min(slots)]!r}"
            raise unsupported(hints.write_to_constant(label), self.call.callee.origin)

    def _attempt(self) -> Recording:
        call = self.call
        trace = self.trace = Trace(call.leaves, dict(self.sizes), self._reach)
        trace.catches, trace.keeps_numbers = call.survey.catches, self._keeps_numbers
        trace.can_break = call.callee.can_break
        trace.barred = ~Reach.BUFFERS if call.survey.compares_classes else Reach.NONE
        self.memory = Memory(trace, call, self.shapes, self.guard, self.closed)
        token = ACTIVE.set(trace)
        try:
            with (
                collecting_checks() as checks,
                lowering_blocks(self.policy),
                stamping(call.callee.origin),
            ):
                self.sandbox = Sandbox(call, trace, self._stand_in, self.closed, self._watched)
                return self._finish(self.sandbox.run(), checks)
        except Exception as error:
            raise self._explained(error).with_traceback(error.__traceback__) from None
        finally:
            ACTIVE.reset(token)

    def _explained(self, error: Exception) -> Exception:
        """NumPy reports a failed conversion in its own words, and Python a lost variable."""
        name = str(error).partition("'")[2].partition("'")[0]
        if isinstance(error, NameError) and name in self.trace.lost:
            return _about(name, unsupported(hints.lost(name), self.trace.lost[name]))
        if isinstance(error, TensorweldError):
            return error
        cause = error.__cause__
        return self.trace.refusal or (cause if isinstance(cause, TensorweldError) else error)

    def _stand_in(self, slot: int) -> Any:
        leaf = self.call.leaves[slot]
        if not isinstance(leaf, np.ndarray):
            return leaf if self.closed else Number(self.trace, slot, self.call.labels[slot])
        return self.memory.stand_in(slot)

    def _results(self, returned: Any) -> Results:
        stand_ins = self.memory.stand_ins
        slots = stand_ins if self._is_piece else () if self.closed else self.trace.targets
        given = {slot: stand_ins[slot] for slot in slots}
        try:
            return Results(returned, given, self.sandbox.snapshot.ids if self._is_piece else None)
        except BadResult as bad:
            reason, name = bad.args
            raise _about(name, unsupported(reason, self.call.callee.origin)) from None

    def _finish(self, returned: Any, checks: list[Check]) -> Recording:
        trace, changes, results = self.trace, self.memory.changes(), self._results(returned)
        arrays = results.arrays
        outputs = {f"output_{n}": x for n, x in enumerate(arrays)}
        for x, new in changes.items():  # A captured array can have an argument's label.
            outputs[f"new_{x.name}" + f"_{len(outputs)}" * (f"new_{x.name}" in outputs)] = new
        nodes = Graph([], outputs, size_sources=trace.size_sources).nodes
        read = {*outputs.values(), *changes, *trace.data, *(x for n in nodes for x in n.inputs)}
        inputs = [x for x in trace.feeds if x in read or symbols_of(*x.shape)]
        typical = trace.sizes | self.memory.typical
        trace.assume([*checks, *(check for node in nodes for check in node.checks)], False)
        if any(node.op is control.loop for node in nodes):  # Passes prove ranges from them.
            checks = [*checks, *trace.all_guards]
        graph = Graph(
            inputs, outputs, checks=checks, size_sources=trace.size_sources, typical=typical
        )
        return Recording(
            graph,
            self.shapes,
            trace.guards,
            trace.steps,
            [trace.feeds[x] for x in inputs],
            results.structure,
            results.leaves,
            self._open_ended(),
            overwrites=() if self.closed else tuple(map(inputs.index, changes)),
            write_guard=None,
            failures=trace.failures,
        )

    def _open_ended(self) -> set[int]:
        slots = set()
        for x in self.trace.open_ended:
            sources = {x, *(y for node in nodes_behind([x]) for y in node.inputs)} & self.trace.data
            if isinstance(x.shape[0], int):
                slots |= {self.trace.feeds[y] for y in sources if y.shape[:1] == x.shape[:1]}
        return slots


def _about(variable: object, error: Exception) -> Exception:
    vars(error)["variable"] = variable
    return error
