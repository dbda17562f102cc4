"""A second copy of a loop over a padded window, for the windows that touch no padding."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from tensorweld.backends.cpu.elements.point import Point
from tensorweld.backends.cpu.loop_ir.values import Value
from tensorweld.ir.element import Axis, Expr, Guard, Literal
from tensorweld.ir.size import Atom, Size, atoms_of, provably_at_most, split_linear
from tensorweld.kernel.traverse import lookups_in, walk


def versions(
    point: Point, bodies: Iterable[tuple[Expr, Mapping[Atom, Size]]], axes: Sequence[Axis]
) -> Iterator[Point]:
    """The points at which to emit a loop over `axes`, each in a branch of its own.

    Every body comes with the binding of its axes. One test, ahead of the loop, stands for all
    that the guards would make inside it.
    """
    tests: list[Value] = []
    tested: set[Guard] = set()
    untested: set[Guard] = set()  # Bodies may share a guard, and bind its axes differently.
    for body, binding in bodies:
        here = point.bind(binding)
        for guard in walk(body):
            if not isinstance(guard, Guard) or not isinstance(guard.outside, Literal):
                continue
            least = [_least(here, margin, axes) for margin in guard.margins]
            known = [margin for margin in least if margin is not None]
            if len(known) == len(least):
                tests += [margin >= 0 for margin in known]
                tested.add(guard)
            else:
                untested.add(guard)
    if not tests:
        yield point
        return
    clear = reduce(Value.__and__, sorted(tests, key=lambda test: test.depth))
    for condition, guards in ((clear, frozenset(tested - untested)), (~clear, point.spared)):
        with point.code.when(condition):  # What one branch computes must not serve the other.
            yield replace(point, spared=guards, held=dict(point.held), memo={}, fetched=None)


def _least(point: Point, margin: Size, axes: Sequence[Axis]) -> Value | None:
    """A margin at its lowest over `axes` and the lanes, if that is linear and can be 0 or more."""
    margin = point.resolve(margin)
    if lookups_in([margin]):
        return None
    for axis in axes:
        step, margin = split_linear(margin, axis)
        if not isinstance(step, int):
            return None
        margin += min(step, 0) * (point.resolve(axis.extent) - 1)
    if any(axis in atoms_of(margin) for axis in axes) or provably_at_most(margin, -1):
        return None
    strided = point.strided(margin)
    if strided is None or strided.step.constant is None:
        return None
    return strided.first + min(int(strided.step.constant), 0) * (point.lanes - 1)
