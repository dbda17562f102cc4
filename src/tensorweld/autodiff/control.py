"""The reverse sweep through loops and branches.

A loop is run again to stack what its backward trips need, and then a second loop takes the trips
from last to first. If data decide the length of a stack, one more run finds that first.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorweld.autodiff import reach
from tensorweld.autodiff.in_place import WHOLE_VIEWS, InPlaceSweep
from tensorweld.autodiff.sweep import Gradient
from tensorweld.autodiff.tape import Tape
from tensorweld.errors import UnsupportedError
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import Node, Tensor, TensorType, as_tensor, constant
from tensorweld.ir.size import (
    Atom,
    Shape,
    Size,
    maximum,
    split_linear,
    symbol,
    symbols_of,
)
from tensorweld.ops import control, host, maps, views
from tensorweld.ops.bodies import (
    Loop,
    Scope,
    bodies_of,
    branch_of,
    drafted,
    is_control,
    loop_of,
    size_of,
    symbols_defined,
)

_names = itertools.count()


class ControlSweep(InPlaceSweep):
    def __init__(self, inputs: Iterable[Tensor], overwritten: Collection[Tensor] = ()) -> None:
        super().__init__(inputs)
        self.overwritten = overwritten
        """The inputs whose memory a loop further out reuses."""
        self.recorders: dict[Node, Sequence[Tensor]] = {}
        """For a loop or branch, the results of the one that also saves values."""

    def pull_back(self, node: Node) -> None:
        if not is_control(node):
            super().pull_back(node)
        elif symbols_defined(node) or not _keeps_shapes(node):
            raise UnsupportedError(
                f"The {node.op.name} at {node.origin} has no derivative, because data decide the "
                "shapes of its results. Keep them fixed, or stop the gradient before it."
            )
        elif node.op is control.loop:
            _Loop(self, node).pull_back()
        else:
            _pull_back_branch(self, node)

    def is_overwritten(self, x: Tensor) -> bool:
        while x.node and x.node.op.name in WHOLE_VIEWS:
            x = x.node.inputs[0]
        return self.is_body and (x in self.overwritten or _is_written(x))

    def inside(
        self,
        body: Graph,
        active: Iterable[Tensor],
        overwritten: Collection[Tensor],
        seeds: Iterable[tuple[Tensor, Gradient]],
    ) -> ControlSweep:
        """The finished sweep of a subgraph."""
        sweep = ControlSweep(active, overwritten)
        sweep.is_body = True
        sweep.schedule(body.nodes)
        for x, grad in seeds:
            sweep.accumulate(x, grad)
        sweep.run()
        return sweep

    def tape(
        self, body: Graph, state: Sequence[Tensor], results: Sequence[Tensor], counter: str | None
    ) -> Tape:
        """Each recorder takes the place of the node that it repeats."""
        forward: list[Node] = []
        aliases: dict[Tensor, Tensor] = {}
        for node in body.nodes:
            recorded = self.recorders.get(node)
            forward += nodes_behind(recorded, stop=node.inputs) if recorded else [node]
            aliases.update(zip(node.outputs, recorded or (), strict=False))
        return Tape(forward, aliases, body.checks, state, self.overwritten, results, counter)

    def result(self, x: Tensor) -> Gradient:
        grad = self.grads.get(x)
        return Gradient(grad.zeroed, grad.reached) if grad else _nothing(x)

    def take(self, x: Tensor) -> Gradient:
        """The gradient so far, for a subgraph to add to and give back."""
        grad = self.result(x)
        self.grads.pop(x, None)
        return grad


def _nothing(x: Tensor) -> Gradient:
    return Gradient(views.full(x.shape, 0, x.dtype), constant(False))


def _is_written(x: Tensor) -> bool:
    return x.node is not None and (x.node.op.name in ("place", "scatter") or is_control(x.node))


def _keeps_shapes(node: Node) -> bool:
    if node.op is control.loop:
        return Loop.of(node).keeps_shapes
    types = [x.type for x in (*node.inputs[1:], *node.outputs)]
    return all([x.type for x in (*arm.inputs, *arm.outputs)] == types for arm in bodies_of(node))


def _measured(values: Sequence[Tensor]) -> tuple[list[Size], Sequence[Tensor]]:
    """A size for each int64, and the tensors that keep those defined for whatever takes them."""
    names = tuple(f"saved_{next(_names)}" for _ in values)
    return list(map(symbol, names)), host.measure.apply(*values, names=names) if names else ()


def _taking(draft: control.Draft, anchors: Sequence[Tensor]) -> control.Draft:
    return replace(draft, captured=[*draft.captured, *anchors])


def _flat(grads: Iterable[Gradient], masks: Iterable[Shape | None]) -> list[Tensor]:
    """Each gradient, followed by its mask if it has a shape for one."""
    flat = []
    for grad, shape in zip(grads, masks, strict=True):
        flat += [grad.value] if shape is None else [grad.value, reach.spread(grad.reached, shape)]
    return flat


def _paired(flat: Iterable[Tensor], masks: Iterable[Shape | None]) -> list[Gradient]:
    rest = iter(flat)
    return [Gradient(next(rest), None if shape is None else next(rest)) for shape in masks]


def _widest(x: Tensor, *masks: reach.Mask) -> Shape | None:
    """The shape of a mask for `x` that can hold any of these."""
    if all(mask is None for mask in masks):
        return None
    return (1,) * x.rank if all(mask is None or mask.size == 1 for mask in masks) else x.shape


def _pull_back_branch(outer: ControlSweep, node: Node) -> None:
    condition, *operands = node.inputs
    arms = [node.attrs["then"], node.attrs["otherwise"]]
    active = [n for n, x in enumerate(operands) if x in outer.active]
    seeds = {n: outer.result(x) for n, x in enumerate(node.outputs) if x in outer.grads}
    totals = {n: outer.take(operands[n]) for n in active if operands[n] in outer.grads}
    reused = [n for n, x in enumerate(operands) if outer.is_overwritten(x)]
    outside: dict[Tensor, Tensor] = {}

    def as_input(x: Tensor) -> Tensor:
        """So that the sweeps of the arms do not look behind it."""
        outside[inner := Tensor(x.type)] = x
        return inner

    for grads in (seeds, totals):
        for n, (value, mask, _) in grads.items():
            grads[n] = Gradient(as_input(value), None if mask is None else as_input(mask))
    sweeps = [
        outer.inside(
            arm,
            [arm.inputs[n] for n in active],
            {arm.inputs[n] for n in reused},
            [(arm.inputs[n], x) for n, x in totals.items()]
            + [(arm.outputs[n], x) for n, x in seeds.items()],
        )
        for arm in arms
    ]
    pairs = list(zip(arms, sweeps, strict=True))
    reached = [n for n in active if any(arm.inputs[n] in sweep.grads for arm, sweep in pairs)]
    if not reached:
        return
    found = [[sweep.result(arm.inputs[n]) for n in reached] for arm, sweep in pairs]
    masks = [
        _widest(operands[n], x.reached, y.reached) for n, x, y in zip(reached, *found, strict=True)
    ]
    tapes = [
        sweep.tape(arm, (), _flat(grads, masks), None)
        for (arm, sweep), grads in zip(pairs, found, strict=True)
    ]
    inputs = [dict(zip(arm.inputs, operands, strict=True)) for arm in arms]

    def either(
        build: Callable[[int, Scope], Sequence[Tensor]], anchors: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        drafts = [drafted([], lambda scope, side=side: build(side, scope)) for side in (0, 1)]  # type: ignore[misc]
        shapes = [x.shape for x in drafts[0].outputs]
        return branch_of(condition, [_taking(x, anchors) for x in drafts], shapes)

    ragged = [(side, size) for side, tape in enumerate(tapes) for size in tape.ragged]

    def sizes(side: int, scope: Scope) -> list[Tensor]:
        tapes[side].run_forward(scope, inputs[side])
        return [as_tensor(size if side == own else 0, DType.INT64) for own, size in ragged]

    limits, anchors = _measured(either(sizes) if ragged else ())
    bounds: list[dict[Size, Size]] = [{}, {}]
    for (side, size), limit in zip(ragged, limits, strict=True):
        bounds[side][size] = limit

    def record(side: int, scope: Scope) -> list[Tensor]:
        new = tapes[side].run_forward(scope, inputs[side])
        entries = [tape.blank(each) for tape, each in zip(tapes, bounds, strict=True)]
        entries[side] = tapes[side].record(new, bounds[side])
        return [*(new.get(x, x) for x in arms[side].outputs), *entries[0], *entries[1]]

    entries: Sequence[Tensor] = ()
    if not all(tape.is_empty for tape in tapes):
        outer.recorders[node] = either(record, anchors)
        entries = outer.recorders[node][len(node.outputs) :]
    first = len(tapes[0].sizes) + len(tapes[0].saved)

    def backward(side: int, scope: Scope) -> list[Tensor]:
        own = entries[first:] if side else entries[:first]
        return tapes[side].run_backward(scope, inputs[side] | outside, own, {})

    for n, grad in zip(reached, _paired(either(backward, anchors), masks), strict=True):
        outer.accumulate(operands[n], grad)


class _Trip(NamedTuple):
    """The backward half of a body."""

    sweep: ControlSweep
    state: list[Tensor]
    rows: list[Tensor]
    results: list[Gradient]


class _Loop:
    def __init__(self, outer: ControlSweep, node: Node) -> None:
        self.outer, self.node = outer, node
        self.loop = loop = Loop.of(node)
        self.operands = dict(zip(loop.body.inputs[1:], node.inputs[2:], strict=True))
        self.active = self._active()
        carried = len(loop.before)
        given = [n for n, x in enumerate(node.outputs) if x in outer.grads]
        self.rows = [n for n in given if n >= carried]
        behind = self._behind(given)
        self.state = [n for n, x in enumerate(loop.before) if x in behind and x in self.active]
        self.captured = [x for x in loop.constants if x in behind and x in self.active]

    def _active(self) -> set[Tensor]:
        """The body's inputs that depend, in some trip, on what is differentiated by."""
        active = {x for x, operand in self.operands.items() if operand in self.outer.active}
        while True:
            probe = ControlSweep(active)
            probe.schedule(self.loop.body.nodes)
            pairs = zip(self.loop.before, self.loop.after, strict=True)
            if (later := {x for x, after in pairs if after in probe.active}) <= active:
                return active
            active |= later

    def _behind(self, given: Iterable[int]) -> set[Tensor]:
        """The floats of the body that these results of the loop depend on, in some trip."""
        loop = self.loop
        afters = dict(zip(loop.before, loop.after, strict=True))
        pending, found = [(*loop.before, *loop.rows)[n] for n in given], set()
        while pending:
            if (x := pending.pop()) not in found and x.dtype.is_inexact:
                found.add(x)
                pending += x.node.inputs if x.node else [afters.get(x, x)]
        return found

    def pull_back(self) -> None:
        loop, outer, node = self.loop, self.outer, self.node
        inputs = [*(loop.before[n] for n in self.state), *self.captured]
        if not inputs:
            return
        grads = [outer.result(node.outputs[n]) for n in self.state]
        grads += [outer.take(self.operands[x]) for x in self.captured]
        rows = [outer.result(node.outputs[n]) for n in self.rows]
        row_masks = [None if x.reached is None else x.value.shape for x in rows]
        masks = [_widest(x, grad.reached) for x, grad in zip(inputs, grads, strict=True)]
        for k, x in enumerate(inputs):  # These would nearly always have to be widened below.
            is_state = k < len(self.state)
            if _is_written(loop.after[self.state[k]]) if is_state else masks[k] is not None:
                masks[k] = x.shape
        while True:
            trip = self._trip(inputs, masks, row_masks)
            wider = [
                shape if shape == x.shape or grad.reached is None else _widest(x, grad.reached)
                for x, grad, shape in zip(inputs, trip.results, masks, strict=True)
            ]
            if wider == masks:
                break
            masks = wider
        counter = loop.counter.name if loop.counter else None
        tape = trip.sweep.tape(loop.body, loop.before, _flat(trip.results, masks), counter)
        trips, bounds, anchors = self._extent(tape)
        stacks = _flat(rows, row_masks)
        if not tape.is_empty:
            outer.recorders[node] = self._record(tape, trips, bounds, anchors)
            stacks += outer.recorders[node][len(node.outputs) :]
        found = self._backward(tape, trip, trips, _flat(grads, masks), stacks, anchors)
        for x, grad in zip(inputs, _paired(found, masks), strict=True):
            outer.accumulate(self.operands[x], grad)

    def _trip(
        self,
        inputs: Sequence[Tensor],
        masks: Sequence[Shape | None],
        row_masks: Sequence[Shape | None],
    ) -> _Trip:
        loop = self.loop
        outputs = [loop.body.outputs[1 + n] for n in (*self.state, *self.rows)]
        rows = outputs[len(self.state) :]
        row_masks = [None if shape is None else shape[1:] for shape in row_masks]
        state, given = (
            [Tensor(x.type) for x in _flat(map(_nothing, tensors), shapes)]
            for tensors, shapes in ((inputs, masks), (rows, row_masks))
        )
        targets = [*outputs[: len(self.state)], *self.captured, *rows]
        seeds = zip(targets, _paired([*state, *given], [*masks, *row_masks]), strict=True)
        reused = [x for x in loop.constants if self.outer.is_overwritten(self.operands[x])]
        sweep = self.outer.inside(loop.body, inputs, {*loop.before, *reused}, seeds)
        return _Trip(sweep, state, given, list(map(sweep.result, inputs)))

    def _again(
        self,
        tape: Tape,
        extra: Sequence[Tensor],
        outputs: Callable[[Mapping[Tensor, Tensor]], Sequence[Tensor]],
    ) -> control.Draft:
        """The forward body with `extra` state."""
        loop = self.loop
        parameters = {x: Tensor(x.type) for x in (loop.number, *loop.before)}
        return drafted(
            [*parameters.values(), *extra],
            lambda scope: outputs(tape.run_forward(scope, self.operands | parameters)),
        )

    def _extent(self, tape: Tape) -> tuple[Size, dict[Size, Size], Sequence[Tensor]]:
        """The number of trips, the most that each ragged size comes to, and `_measured` anchors."""
        loop = self.loop
        trips = None if loop.can_end_early else size_of(loop.trips)
        bounds: dict[Size, Size] = {}
        if trips is not None and (counter := loop.counter):
            for size in tape.ragged:
                rise, first = split_linear(size, counter)
                if isinstance(rise, int) and tape.own_symbols.isdisjoint(symbols_of(first)):
                    bounds[size] = maximum(first + max(rise, 0) * (trips - 1), 0)
        unknown = [size for size in tape.ragged if size not in bounds]
        if trips is not None and not unknown:
            return trips, bounds, ()
        count, *most = extra = [Tensor(TensorType(DType.INT64, ())) for _ in (0, *unknown)]

        def outputs(new: Mapping[Tensor, Tensor]) -> list[Tensor]:
            kept = [new.get(x, x) for x in (loop.goes_on, *loop.after)]
            return [*kept, count + 1, *map(maps.maximum, most, unknown)]

        initial = [*loop.initial, *(constant(0, DType.INT64) for _ in extra)]
        body = self._again(tape, extra, outputs)
        results = loop_of(loop.trips, loop.going, initial, body, [x.shape for x in initial])
        sizes, anchors = _measured(results[len(loop.initial) + (trips is not None) :])
        trips = sizes.pop(0) if trips is None else trips
        return trips, bounds | dict(zip(unknown, sizes, strict=True)), anchors

    def _record(
        self, tape: Tape, trips: Size, bounds: Mapping[Size, Size], anchors: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        loop = self.loop

        def outputs(new: Mapping[Tensor, Tensor]) -> list[Tensor]:
            kept = [new.get(x, x) for x in (*loop.after, *loop.rows)]
            return [constant(True), *kept, *tape.record(new, bounds)]

        body, count = _taking(self._again(tape, (), outputs), anchors), maximum(trips, 0)
        shapes = [*self.node.attrs["shapes"], *((count, *x.shape) for x in tape.blank(bounds))]
        return loop_of(count, None, loop.initial, body, shapes)

    def _backward(
        self,
        tape: Tape,
        trip: _Trip,
        trips: Size,
        initial: Sequence[Tensor],
        stacks: Sequence[Tensor],
        anchors: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        loop, name = self.loop, f"back_{next(_names)}"
        number, position = Tensor(loop.number.type), trips - 1 - symbol(name)
        sizes: dict[Atom, Size] = {loop.counter: position} if loop.counter else {}

        def build(scope: Scope) -> list[Tensor]:
            scope.measure(number, name)
            rows = [views.reshape(views.narrow(x, 0, position, 1), x.shape[1:]) for x in stacks]
            inputs = self.operands | dict(zip(trip.rows, rows, strict=False))
            inputs[loop.number] = as_tensor(position, DType.INT64)
            return [
                constant(True),
                *tape.run_backward(scope, inputs, rows[len(trip.rows) :], sizes),
            ]

        body = _taking(drafted([number, *trip.state], build), anchors)
        return loop_of(trips, None, initial, body, [x.shape for x in initial])
