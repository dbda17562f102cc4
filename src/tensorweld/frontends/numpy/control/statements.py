"""What a rewritten function calls in place of its control statements.

Each does what Python does for as long as Python can know the condition. A loop is compiled if it
is long, and if that fails it is unrolled after all.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.numpy.control import loops
from tensorweld.frontends.numpy.control.bodies import Absent, Body, Variables
from tensorweld.frontends.numpy.control.branches import branch
from tensorweld.frontends.numpy.control.sequences import SHORT, Counted, counted
from tensorweld.frontends.numpy.control.sequences import sequence as sequence
from tensorweld.frontends.numpy.functions.numbers import python_number
from tensorweld.frontends.numpy.syntax.source import cells_of
from tensorweld.frontends.numpy.tracing.dispatch import at_user_line
from tensorweld.frontends.numpy.tracing.operands import holds_traced, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import Number
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer
from tensorweld.ir.dtype import DType
from tensorweld.ir.size import Size
from tensorweld.ops import views

NOTHING = Absent.NOTHING
_MOST_PEELED = 2


class Loop(NamedTuple):
    assigned: Mapping[str, bool]
    stop: str | None
    """The variable that `break` and `return` set."""
    nests: bool


def truth(value: Any) -> Any:
    """`bool(value)`, which is traced if only the graph can know it."""
    if type(value) is Number and value.varies:
        return value != 0
    if type(value) is not Tracer or value.tensor.size != 1:
        return bool(value)
    with at_user_line():
        flag = views.reshape(tensor_of(value, DType.BOOL), ())
    known = active_trace().known_value(flag, pins=False)
    return python_number(flag) if known is None else bool(known)


def negate(flag: Any) -> Any:
    with at_user_line():
        return python_number(~flag.tensor) if type(flag) is Tracer else not flag


def run_if(
    flag: Any, then: Callable[[], Any], otherwise: Callable[[], Any], assigned: Mapping[str, bool]
) -> Any:
    if type(flag) is Tracer:
        return branch(flag.tensor, then, otherwise, assigned)
    return then() if flag else otherwise()


choose = partial(run_if, assigned={})


def both(first: Any, rest: Callable[[], Any]) -> Any:
    return choose(truth(first), rest, lambda: first)


def either(first: Any, rest: Callable[[], Any]) -> Any:
    return choose(truth(first), lambda: first, rest)


def error(kind: Any, make: Callable[[], Any], wording: str) -> Any:
    """The exception of a `raise`. In an arm that may not be taken, its message can wait."""
    trace = active_trace()
    earlier, is_vague = trace.refusal, False
    try:
        made = make()
        is_vague = holds_traced(getattr(made, "args", ()))
    except UnsupportedError:
        if not (trace.scope.parent and isinstance(kind, type)):
            raise
        trace.refusal, is_vague = earlier, True
    made = kind(wording) if is_vague else made
    made.is_vague = is_vague
    return made


def look(value: Any = None) -> Any:
    trace = active_trace()
    for watch in trace.watches if not trace.scope.parent else ():
        watch()
    return value


def _goes_on(body: Callable[..., Any], loop: Loop) -> Any:
    return negate(truth(cells_of(body)[loop.stop].cell_contents)) if loop.stop else True


def _compiled(trip: loops.Trip, variables: Variables, is_optional: bool) -> bool | None:
    """True if it is, False if Python has to make the trips, and None if only the first."""
    trace = active_trace()
    earlier = trace.refusal
    try:
        loops.Loop(trip, variables).compile()
    except loops.OnlyPython:
        return False
    except loops.FirstTripDiffers as differs:
        trace.unrolled_for = f"{differs} changes its type or shape"
        return None
    except Exception as failure:
        if not is_optional or trace.withheld or isinstance(failure, MemoryError):
            raise
        trace.refusal = earlier
        return False
    return True


def run_for(items: Iterable[Any], body: Callable[[Any], None], loop: Loop) -> None:
    trace, source = active_trace(), counted(items)
    variables = Variables([body], loop.assigned)

    def make_trip(item: Any) -> Any:
        body(item)
        return _goes_on(body, loop)

    def trip_of(rest: Counted, number: Size) -> Any:
        return make_trip(rest.item(number))

    going: Any = True
    for peeled in range(_MOST_PEELED + 1):
        if source is None or _is_short(source.count, loop):
            break
        is_optional = not trace.varies(source.count)
        if is_optional and trace.keeps_numbers:
            break
        trip = loops.Trip(source.count, going, partial(trip_of, source), body.__code__)
        if outcome := _compiled(trip, variables, is_optional):
            return
        can_peel = going is True and peeled < _MOST_PEELED
        if outcome is False or not (can_peel and trace.always(source.count - 1)):
            break
        going = make_trip(source.item(0))
        items = source = source.after_first()
        if going is False:
            return
    _unroll(items, body, loop, going)


def _is_short(count: Size, loop: Loop) -> bool:
    if not isinstance(count, int):
        return False
    is_worth_it = count * active_trace().scope.unrolled <= SHORT and (count <= 3 or not loop.nests)
    return count <= 1 or is_worth_it


def _unroll(items: Iterable[Any], body: Callable[[Any], None], loop: Loop, going: Any) -> None:
    scope = active_trace().scope
    outer, count = scope.unrolled, items.count if type(items) is Counted else None
    scope.unrolled *= count if isinstance(count, int) else operator.length_hint(items, 1) or 1
    try:
        for item in items:
            if going is True:
                body(item)
            else:
                branch(going.tensor, partial(body, item), lambda: None, loop.assigned)
            if (going := _goes_on(body, loop)) is False:
                return
    finally:
        scope.unrolled = outer


def run_while(test: Callable[[], Any], body: Callable[[], None], loop: Loop) -> None:
    trace, variables = active_trace(), Variables([test, body], loop.assigned)

    def make_trip(number: Size = 0) -> Any:
        body()
        return choose(_goes_on(body, loop), test, lambda: False)

    going, peeled = test(), 0
    in_python = going is True and (trace.keeps_numbers or _ends_soon(make_trip, variables, loop))
    while going is not False:
        if going is not True or not in_python:
            trip = loops.Trip(None, going, make_trip, body.__code__)
            if outcome := _compiled(trip, variables, is_optional=going is True):
                return
            if going is not True:
                raise trace.refuse(f"in this loop, {trace.unrolled_for}.")
            peeled += 1
            in_python = outcome is False or peeled > _MOST_PEELED
        going = make_trip()


def _ends_soon(make_trip: Callable[[], Any], variables: Variables, loop: Loop) -> bool:
    """Found by a trial, which is then taken back."""
    trace = active_trace()
    earlier, going = trace.refusal, True
    try:
        with Body(variables, repeats=False).tracing():
            for _ in range(0 if loop.nests else SHORT // trace.scope.unrolled):
                if (going := make_trip()) is not True:
                    break
    except Exception:
        trace.refusal = earlier
        return True
    return going is False
