"""A loop whose body is traced once, with whatever changes from trip to trip as its state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorweld.frontends.numpy.control.bodies import (
    Absent,
    Body,
    Frozen,
    Leaf,
    Variables,
    entangle,
    forbid_changes,
    is_same,
)
from tensorweld.frontends.numpy.control.sharing import Carried, Sharing
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.kinds import Kind, common_kind
from tensorweld.frontends.numpy.tracing.location import user_line
from tensorweld.frontends.numpy.tracing.operands import tensor_of
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor, constant
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Size, symbols_of
from tensorweld.ops import control

_ENDLESS = 2**63 - 1
_MOST_PASSES = 6
_MOST_IN_PYTHON = 100_000

_Place = tuple[str, int]
"""A variable, and a leaf of its value."""


class FirstTripDiffers(Exception):
    """The loop may compile once its first trip has been traced apart."""


class OnlyPython(Exception):
    """The loop reads no array and no argument, so Python had better work it out, exactly."""


class Trip(NamedTuple):
    trips: Size | None
    """None for `while`."""
    going: Any
    """Whether there is a first trip at all, as far as a condition says."""
    run: Callable[[Size], Any]
    """Makes the trip of a number, and tells whether to go on."""
    site: object


class _Pass(Body):
    """One tracing of the body, on the assumption that these leaves change, and keep these kinds."""

    def __init__(
        self, trip: Trip, variables: Variables, first: dict[str, Frozen], kinds: dict[_Place, Kind]
    ) -> None:
        super().__init__(variables, repeats=True)
        self.number = Kind(DType.INT64).parameter()
        self.parameters = {place: kind.parameter() for place, kind in kinds.items()}
        with self.tracing():
            self.held = {at: kinds[at].holding(x) for at, x in self.parameters.items()}
            self.entered = {name: _rebuilt(name, x, self.held) for name, x in first.items()}
            variables.write(self.entered)
            counter: Size = 0
            if trip.trips is not None:
                counter = self.trace.measured(self.number, "trip")
                self.scope.counters[symbols_of(counter)[0]] = trip.trips
            self.going = tensor_of(trip.run(counter))
            values = variables.read()
            self.last = {name: Frozen.of(values[name]) for name in variables.live if name in values}
            self.touched = {
                at
                for at, x in self.held.items()
                if x.is_spoilt or x.tensor is not self.parameters[at]
            }
        self.outside = {x.inner: x.outer for x in self.scope.borrowed.values()}


def _rebuilt(name: str, value: Frozen, new: dict[_Place, Any]) -> Any:
    if not any((name, n) in new for n in range(len(value.leaves))):
        return value.value
    leaves = (new.get((name, n), leaf.value) for n, leaf in enumerate(value.leaves))
    return tree.unflatten(value.structure, leaves)


class Loop:
    def __init__(self, trip: Trip, variables: Variables) -> None:
        self._trip, self._variables, self._trace = trip, variables, active_trace()
        values = variables.read()
        self._first = {
            name: Frozen.of(values[name])
            for name in variables.live
            if values.get(name, Absent.UNBOUND) is not Absent.UNBOUND
        }
        self._kinds = {
            at: leaf.kind for at, leaf in _places(self._first) if leaf.kind and leaf.kind.is_scalar
        }
        # A nested loop is traced at each pass of those around it, and need not learn all again.
        self._memory = trip.site, tuple((at, x.kind) for at, x in _places(self._first))
        self._kinds = dict(self._trace.kinds_by_loop.get(self._memory, self._kinds))

    def compile(self) -> None:
        """If it raises, nothing has changed."""
        self._is_certain()  # The guard that this leaves helps the passes to prove ranges.
        for _ in range(_MOST_PASSES):
            body = _Pass(self._trip, self._variables, self._first, self._kinds)
            if not self._revise(body):
                self._remember()
                with stamping(user_line()):
                    return self._finish(body)
        raise self._trace.refuse("the types of this loop's variables do not settle.")

    def _remember(self) -> None:
        known = {at for at, kind in self._memory[1] if kind}
        self._trace.kinds_by_loop[self._memory] = {
            at: self._kinds[at] for at in self._kinds if at in known
        }

    def _revise(self, body: _Pass) -> bool:
        """Learn from a pass what it assumed wrongly, if anything."""
        before = dict(self._kinds), list(map(id, self._first.values()))
        for name, first in list(self._first.items()):
            if (last := body.last.get(name)) is None:
                raise self._trace.refuse(
                    f"{name} has no one type and shape after this loop's trip."
                )
            if first.value is Absent.NOTHING and last.value is not first.value:
                first = self._first[name] = last.blank()
                self._kinds |= {(name, n): x.kind for n, x in enumerate(first.leaves) if x.kind}
            if first.structure != last.structure:
                raise FirstTripDiffers(name)
            for n, (old, new) in enumerate(zip(first.leaves, last.leaves, strict=True)):
                if (name, n) in self._kinds or not is_same(old.value, new.value):
                    kind = common_kind(self._kinds.get((name, n), old.kind), new.kind)
                    if not (kind and body.can_leave(kind)):
                        raise FirstTripDiffers(name)
                    self._kinds[name, n] = kind
        return before != (self._kinds, list(map(id, self._first.values())))

    def _is_certain(self) -> bool:
        """Whether it makes a trip."""
        count, going = self._trip.trips, self._trip.going
        return going is True and (count is None or self._trace.always(count - 1))

    def _finish(self, body: _Pass) -> None:
        trace, first, last = self._trace, dict(_places(self._first)), dict(_places(body.last))
        if body.spoilt:
            raise trace.refuse("which array this loop writes to depends on its trip.")
        # What the body only assigns has its last trip's value, if there is such a trip.
        late = {
            name: x
            for name, x in body.last.items()
            if name not in self._first
            and all(body.can_leave(y.kind) for y in x.leaves)
            and self._is_certain()
        }
        kinds = self._kinds | {at: x.kind for at, x in _places(late) if x.kind}
        arrays = {
            at: Carried(first.get(at), body.held.get(at), last[at], at in body.touched)
            for at, kind in kinds.items()
            if not kind.is_scalar
        }
        sharing = Sharing(list(arrays.values()), body)
        if not sharing.can_copy():
            raise FirstTripDiffers("an array that two variables share")

        written = [body.scope.borrowed[key] for key in body.written]
        state = [
            (
                first[at].as_tensor(kind) if at in first else kind.zeros(),
                body.parameters.get(at, kind.parameter()),
                last[at].as_tensor(kind),
            )
            for at, kind in kinds.items()
        ]
        state += [(x.outer, x.inner, body.written[id(x.array)]) for x in written]
        state += sharing.tags()
        results = self._apply(body, state)

        for x, new in zip(written, results[len(kinds) :], strict=False):
            x.array.assign(new)
        made = {at: kinds[at].holding(x) for at, x in zip(kinds, results, strict=False)}
        finals = [made[at] for at in arrays]
        sharing.settle(finals, results[len(kinds) + len(written) :])
        for x, others in zip(finals, sharing.aliases(finals, self._is_certain), strict=True):
            entangle(x, others)
        values = {name: _rebuilt(name, x, made) for name, x in (self._first | late).items()}
        for name, old in self._first.items():
            if values[name] is not old.value:
                forbid_changes(values[name], old.value)
        trace.lost |= {name: user_line() for name in self._variables.live if name not in values}
        trace.lost_numbers |= any(kind.weak for kind in kinds.values())
        self._variables.write(values)

    def _apply(self, body: _Pass, state: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, ...]:
        count = self._trip.trips
        if not state:
            state = [(constant(False), *[Kind(DType.BOOL).parameter()] * 2)]  # type: ignore[list-item]
        initial, parameters, following = zip(*state, strict=True)
        draft = body.draft([body.number, *parameters], [body.going, *following])
        is_constant = not draft.captured and all(
            x.value is not None and not x.rank for x in initial
        )
        is_short = count is None or (isinstance(count, int) and count <= _MOST_IN_PYTHON)
        is_plain = self._trip.going is True and all(kind.weak for kind in self._kinds.values())
        if is_constant and is_short and is_plain and not self._trace.sizes:
            raise OnlyPython
        results = control.loop.apply(
            as_tensor(_ENDLESS if count is None else count, DType.INT64),
            tensor_of(self._trip.going),
            *initial,
            *(body.outside.get(x, x) for x in draft.captured),
            body=body.close(draft, draft.captured),
            carried=len(state),
            shapes=tuple(x.shape for x in initial),
        )
        if body.can_fail or count is None:  # An endless loop must not be optimised away either.
            self._trace.size_sources.append(min(results, key=lambda x: x.rank))
        return results


def _places(values: dict[str, Frozen]) -> Iterator[tuple[_Place, Leaf]]:
    return (((name, n), x) for name, value in values.items() for n, x in enumerate(value.leaves))
