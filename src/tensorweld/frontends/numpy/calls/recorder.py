"""One run of the user's function on stand-ins, which gives a graph and a tape."""

from collections.abc import Collection, Sequence
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorweld.errors import TensorweldError, UnsupportedError
from tensorweld.frontends.numpy.calls.call import Call
from tensorweld.frontends.numpy.calls.memory import Memory
from tensorweld.frontends.numpy.calls.writes import WriteGuard
from tensorweld.frontends.numpy.captures.copies import Copies, out_of_reach
from tensorweld.frontends.numpy.captures.survey import COLLECTIONS, Restless
from tensorweld.frontends.numpy.functions.stand_ins import random_states, stand_in_for
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.operands import PLAIN_ARRAYS, TRACEABLE, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import Number
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, Reach, Step, Trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ir.checks import Check, collecting_checks
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.interpreter import named_sizes
from tensorweld.ir.node import Tensor
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Shape, symbols_of
from tensorweld.ops.regions import FusionPolicy, lowering_blocks

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, type, Enum)


class Result(NamedTuple):
    """Where one leaf of the function's result comes from."""

    source: Literal["array", "scalar", "slot", "constant"]
    where: Any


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


class Recorder:
    """With `closed`, only array arguments are inputs, so the graph stands on its own."""

    def __init__(
        self, call: Call, shapes: Sequence[Shape], policy: FusionPolicy, closed: bool = False
    ) -> None:
        self.call, self.shapes, self.policy, self.closed = call, shapes, policy, closed
        self.sizes = named_sizes(shapes, call.shapes)

    def record(self) -> Recording:
        # A method that asks for the type of a traced value would go wrong without being refused.
        asks_types = any(value is type for value in self.call.survey.others)
        reach = Reach.METHODS if asks_types else Reach.NONE
        targets: set[int] = set()
        self.guard = WriteGuard(self.call, targets)
        while True:
            self.trace = Trace(self.call.leaves, dict(self.sizes), reach)
            self.memory = Memory(self.trace, self.call, self.shapes, self.guard, self.closed)
            try:
                recording = self._attempt()
            except UnsupportedError:
                if not self.trace.withheld:
                    raise
                reach |= next(iter(self.trace.withheld))
                continue
            # Only a run tells what is written, and so which overlaps the next one has to follow.
            targets.update(self.trace.targets)
            if self.closed or not targets:
                return recording
            assumed, self.guard = self.guard, WriteGuard(self.call, targets)
            self._refuse_written_constants()
            if self.guard.groups == assumed.groups:
                return recording._replace(write_guard=self.guard)

    def _refuse_written_constants(self) -> None:
        """Code that holds the real array would not see the write."""
        shared = {slot for group in self.guard.groups for slot in group.members}
        if slots := self.constants & (self.guard.written | shared):
            label = f"the captured array {self.call.labels[min(slots)]!r}"
            raise unsupported(hints.write_to_constant(label), self.call.callee.origin)

    def _attempt(self) -> Recording:
        token = ACTIVE.set(self.trace)
        try:
            with (
                collecting_checks() as checks,
                lowering_blocks(self.policy),
                stamping(self.call.callee.origin),
            ):
                return self._finish(self._run(), checks)
        except (ValueError, TypeError, IndexError) as error:
            # NumPy reports a failed conversion in its own words, which hide ours.
            if isinstance(error.__cause__, TensorweldError):
                raise error.__cause__ from None
            raise
        finally:
            ACTIVE.reset(token)

    def _run(self) -> Any:
        call, survey, origin = self.call, self.call.survey, self.call.callee.origin
        count = call.argument_count
        unreachable = out_of_reach(survey.holders)
        values = [*survey.others, *(holder.value for holder in survey.holders.values())]
        stand_ins = {id(value): found for value in values if (found := stand_in_for(value))}
        arguments = [self._stand_in(slot) for slot in range(count)]
        twins = () if self.closed else call.twins  # A closed graph's inputs are independent.
        arguments = [arguments[first] for first in twins[:count]] or arguments
        self.constants: set[int] = set()
        for slot, found in enumerate(survey.found, count):
            is_array = type(found) in PLAIN_ARRAYS and found.dtype.name in TRACEABLE
            if is_array or type(found) is Restless:
                first = twins[slot] if twins else slot
                stand_ins[id(found)] = arguments[first] if first < count else self._stand_in(slot)
            if id(found) in unreachable or id(found) not in stand_ins:
                self.trace.pin(slot, call.labels[slot], origin)
                self.constants.add(slot)
        has_classes = any(isinstance(holder.value, type) for holder in survey.holders.values())
        methods = has_classes and self.trace.reaches(Reach.METHODS)
        copies = Copies(survey.holders, stand_ins, methods)
        return self._call(copies, call.rebuilt(iter(arguments), copies.of), values)

    def _call(self, copies: Copies, given: list[Any], captured: list[Any]) -> Any:
        """Call the function, and refuse side effects that later calls would go wrong without."""
        call, origin = self.call, self.call.callee.origin
        before: list[Any] = []
        structure = tree.flatten(given, before)
        states = random_states(captured, call.callee.attributes)
        collections = [x for x in captured if isinstance(x, COLLECTIONS)]
        lengths = [(x, len(x)) for x in (*collections, *map(copies.of, collections))]
        keywords = dict(zip(call.kwargs, given[len(call.args) :], strict=True))

        result = copies.of(call.callee.function)(*given[: len(call.args)], **keywords)

        if self.trace.refusal:
            raise self.trace.refusal
        after: list[Any] = []
        if tree.flatten(given, after) != structure or list(map(id, after)) != list(map(id, before)):
            raise unsupported(hints.changed_container(), origin)
        if emptied := [type(x).__name__ for x, length in lengths if len(x) < length]:
            raise unsupported(hints.taken_from(emptied[0]), origin)
        if where := copies.write_back():
            raise unsupported(hints.stored(where), origin)
        if random_states(captured, call.callee.attributes)[: len(states)] != states:
            raise unsupported(hints.randomness(), origin)
        return result

    def _stand_in(self, slot: int) -> Any:
        trace, leaf, label = self.trace, self.call.leaves[slot], self.call.labels[slot]
        if hasattr(leaf, "dtype") and leaf.dtype.name not in TRACEABLE:
            where = f" It is the dtype of {label!r}, for the function at {self.call.callee.origin}."
            raise unsupported(hints.dtype(leaf.dtype) + where)
        if not isinstance(leaf, np.ndarray):
            return leaf if self.closed else Number(trace, slot, label)
        return self.memory.stand_in(slot)

    def _finish(self, returned: Any, checks: list[Check]) -> Recording:
        trace, changes = self.trace, self.memory.changes()
        leaves: list[Any] = []
        structure = tree.flatten(returned, leaves, records=True)
        arrays: list[Tensor] = []
        written = {id(self.memory.stand_ins[n]): n for n in trace.targets if not self.closed}
        results = [
            Result("slot", written[id(leaf)]) if id(leaf) in written else self._result(leaf, arrays)
            for leaf in leaves
        ]
        outputs = {f"output_{n}": x for n, x in enumerate(arrays)}
        for x, new in changes.items():  # A captured array can have an argument's label.
            outputs[f"new_{x.name}" + f"_{len(outputs)}" * (f"new_{x.name}" in outputs)] = new
        nodes = Graph([], outputs, size_sources=trace.size_sources).nodes
        read = {*outputs.values(), *changes, *trace.data, *(x for n in nodes for x in n.inputs)}
        inputs = [x for x in trace.feeds if x in read or symbols_of(*x.shape)]
        typical = self.sizes | self.memory.typical
        graph = Graph(
            inputs, outputs, checks=checks, size_sources=trace.size_sources, typical=typical
        )
        return Recording(
            graph,
            self.shapes,
            trace.guards,
            trace.steps,
            [trace.feeds[x] for x in inputs],
            structure,
            results,
            self._open_ended(),
            overwrites=() if self.closed else tuple(map(inputs.index, changes)),
            write_guard=None,
        )

    def _open_ended(self) -> set[int]:
        slots = set()
        for x in self.trace.open_ended:
            sources = {x, *(y for node in nodes_behind([x]) for y in node.inputs)} & self.trace.data
            if isinstance(x.shape[0], int):
                slots |= {self.trace.feeds[y] for y in sources if y.shape[:1] == x.shape[:1]}
        return slots

    def _result(self, leaf: Any, outputs: list[Tensor]) -> Result:
        if type(leaf) is Number:
            return Result("slot", leaf.slot)
        if isinstance(leaf, Tracer | np.ndarray):
            outputs.append(tensor_of(leaf))
            is_scalar = type(leaf) is Tracer and leaf.is_scalar
            return Result("scalar" if is_scalar else "array", len(outputs) - 1)
        if not isinstance(leaf, _IMMUTABLE):
            raise unsupported(
                f"a jitted function cannot return a {type(leaf).__name__}. Return arrays and "
                "numbers, alone or in tuples, lists, dicts and dataclasses.",
                self.call.callee.origin,
            )
        return Result("constant", leaf)
