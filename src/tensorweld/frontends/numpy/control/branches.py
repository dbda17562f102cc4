"""A branch on a traced condition: each arm is traced once, and what they leave is merged."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorweld.errors import InputError, TensorweldError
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
from tensorweld.frontends.numpy.tracing import tree
from tensorweld.frontends.numpy.tracing.kinds import Kind, common_kind
from tensorweld.frontends.numpy.tracing.location import user_line
from tensorweld.frontends.numpy.tracing.operands import holds_traced
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.provenance import stamping
from tensorweld.ops import control

_VALUE = "the value"
_OURS_PERHAPS = (TypeError, NameError, AttributeError, RecursionError, NotImplementedError)
"""A stand-in may have caused one of these, where the real value would not."""


class _Arm(Body):
    def __init__(self, run: Callable[[], Any], variables: Variables) -> None:
        super().__init__(variables, repeats=False)
        self.error: Exception | None = None
        self.values: dict[str, Frozen] = {}
        self.outputs: list[Tensor] = []
        try:
            with self.tracing():
                values = {_VALUE: run()} | variables.read()
                live = (name for name in (_VALUE, *variables.live) if name in values)
                self.values = {name: Frozen.of(values[name]) for name in live}
        except Exception as error:
            if self.trace.refusal or not _is_the_functions_own(error):
                raise
            self.error = error.with_traceback(None)


def _is_the_functions_own(error: Exception) -> bool:
    if isinstance(error, TensorweldError):
        return isinstance(error, InputError)
    is_meant = hasattr(error, "is_vague") or not isinstance(error, _OURS_PERHAPS)
    return is_meant and not holds_traced(error.args)


def branch(
    condition: Tensor,
    then: Callable[[], Any],
    otherwise: Callable[[], Any],
    assigned: Mapping[str, bool],
) -> Any:
    """Gives the value of the arm that is taken."""
    trace, variables = active_trace(), Variables([then, otherwise], assigned)
    if (first := _Arm(then, variables)).error:
        _fail_unless(~condition, first.error)
        return _run_unless_both_fail(otherwise, variables)
    if (second := _Arm(otherwise, variables)).error:
        _fail_unless(condition, second.error)
        return then()
    with stamping(user_line()):
        merged = _Merger(first, second).merge(condition)
    if _VALUE not in merged:
        raise trace.refuse("the arms of this expression give values of different types or shapes.")
    trace.lost |= {name: user_line() for name in variables.live if name not in merged}
    variables.write(merged)
    return merged[_VALUE]


def _fail_unless(holds: Tensor, error: Exception) -> None:
    """A call that fails may not have made its writes. Outside a loop, a break sees to that."""
    trace = active_trace()
    if trace.targets and trace.can_break and not trace.scope.counters:
        raise trace.refuse("this may raise after the function has written to an array.")
    trace.fail_unless(holds, error)


def _run_unless_both_fail(arm: Callable[[], Any], variables: Variables) -> Any:
    if _Arm(arm, variables).error:
        raise active_trace().refuse("each arm of this branch raises an exception.")
    return arm()


class _Merger:
    def __init__(self, then: _Arm, otherwise: _Arm) -> None:
        self._arms, self._trace = (then, otherwise), then.trace
        self._chosen: list[tuple[Kind, tuple[Leaf, Leaf]]] = []

    def merge(self, condition: Tensor) -> dict[str, Any]:
        then, otherwise = self._arms
        plans = {
            name: plan
            for name in then.values
            if name in otherwise.values
            and (plan := self._plan(then.values[name], otherwise.values[name]))
        }
        borrowed = then.scope.borrowed | otherwise.scope.borrowed
        written = [borrowed[key] for key in then.written | otherwise.written]
        for n, arm in enumerate(self._arms):
            arm.outputs = [pair[n].as_tensor(kind) for kind, pair in self._chosen]
            arm.outputs += [arm.written.get(id(x.array), x.outer) for x in written]
        results = self._apply(condition)

        for x, new in zip(written, results[len(self._chosen) :], strict=False):
            x.array.assign(new)
        for array in then.spoilt + otherwise.spoilt:
            array.spoil()
        made = [kind.holding(x) for (kind, _), x in zip(self._chosen, results, strict=False)]
        for n, (_, pair) in enumerate(self._chosen):
            memories = [x for leaf in pair for x in leaf.memories]
            alike = [
                made[m]
                for m, (_, other) in enumerate(self._chosen[:n])
                if {id(x) for leaf in other for x in leaf.memories} & set(map(id, memories))
            ]
            entangle(made[n], memories + alike)
        return {name: plan(made) for name, plan in plans.items()}

    def _plan(self, a: Frozen, b: Frozen) -> Callable[[list[Any]], Any] | None:
        """From the branch's results to the variable's value, if one value can stand for both."""
        if a.value is b.value:
            return lambda made: a.value
        a, b = (y.blank() if x.value is Absent.NOTHING else x for x, y in ((a, b), (b, a)))
        if a.structure != b.structure:
            return None
        pairs = list(zip(a.leaves, b.leaves, strict=True))
        kinds = {
            n: common_kind(x.kind, y.kind)
            for n, (x, y) in enumerate(pairs)
            if not is_same(x.value, y.value)
        }
        if not all(arm.can_leave(kind) for kind in kinds.values() for arm in self._arms):
            return None
        places = {n: len(self._chosen) + rank for rank, n in enumerate(kinds)}
        self._chosen += [(kind, pairs[n]) for n, kind in kinds.items() if kind]

        def build(made: list[Any]) -> Any:
            leaves = (made[places[n]] if n in places else x.value for n, x in enumerate(a.leaves))
            value = tree.unflatten(a.structure, leaves)
            forbid_changes(value, a.value, b.value)
            return value

        return build

    def _apply(self, condition: Tensor) -> tuple[Tensor, ...]:
        can_fail = any(arm.can_fail for arm in self._arms)
        if not (self._arms[0].outputs or can_fail):
            return ()
        drafts = [arm.draft([], arm.outputs or [constant(False)]) for arm in self._arms]
        captured = list(dict.fromkeys(x for draft in drafts for x in draft.captured))
        then, otherwise = (
            arm.close(x, captured) for arm, x in zip(self._arms, drafts, strict=True)
        )
        shapes = tuple(x.shape for x in then.outputs)
        results = control.branch.apply(
            condition, *captured, then=then, otherwise=otherwise, shapes=shapes
        )
        if can_fail:
            self._trace.size_sources.append(min(results, key=lambda x: x.rank))
        return results
