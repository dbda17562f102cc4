"""`break`, `continue` and early `return` as flags, since a traced condition cannot jump."""

import ast
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.frontends.numpy.syntax import flow
from tensorweld.frontends.numpy.syntax.source import PREFIX, expression, parsed

_RESULT, _DONE = f"{PREFIX}result", f"{PREFIX}done"


class _Flags(NamedTuple):
    skip: str
    """Leave out the rest of this trip."""
    stop: str


class WithoutExits:
    """`body` has one `return`, at its end, and `stops` the flag that ends each loop early."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.stops: dict[ast.stmt, str] = {}
        self._numbers = itertools.count()
        body, last = function.body, function.body[-1]
        if ast.Return not in flow.exits_of(*body[: -1 if isinstance(last, ast.Return) else None]):
            ending = [last] if isinstance(last, ast.Return) else []
            self.body = self._block(body[: len(body) - len(ending)], ()) + ending
            return
        if not flow.always_leaves(body):
            body = body + parsed("return None", last)
        result = _defer_names(body, flow.parameters_of(function))
        self.body = [
            *parsed(f"{_RESULT} = {PREFIX}.NOTHING; {_DONE} = False", function),
            *self._block(body, ()),
            *parsed(f"return {result}", last),
        ]

    def _block(self, block: Sequence[ast.stmt], loops: tuple[_Flags, ...]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for position, x in enumerate(block):
            rest, may_leave = list(block[position + 1 :]), bool(flow.exits_of(x))
            if may_leave and isinstance(x, ast.If) and flow.always_leaves(x.body):
                x.orelse, rest = x.orelse + rest, []
            elif may_leave and isinstance(x, ast.If) and flow.always_leaves(x.orelse):
                x.body, rest = x.body + rest, []
            elif flow.always_leaves([x]):
                rest = []
            lowered += self._statement(x, loops)
            if may_leave or not rest:
                return lowered + self._unless(_skip_flag(loops), rest, loops)
        return lowered

    def _unless(
        self, flag: str, block: Sequence[ast.stmt], loops: tuple[_Flags, ...]
    ) -> list[ast.stmt]:
        if not block:
            return []
        [guard] = parsed(f"if not {flag}: pass", block[0])
        guard.body = self._block(block, loops)
        return [guard]

    def _statement(self, x: ast.stmt, loops: tuple[_Flags, ...]) -> list[ast.stmt]:
        match x:
            case ast.Return():
                flags = " = ".join([_DONE, *itertools.chain(*loops)])
                value = x.value or expression("None", x)
                return parsed(f"{_RESULT} = VALUE; {flags} = True", x, VALUE=value)
            case ast.Break():
                return parsed(f"{loops[-1].skip} = {loops[-1].stop} = True", x)
            case ast.Continue():
                return parsed(f"{loops[-1].skip} = True", x)
            case ast.For() | ast.While():
                return self._loop(x, loops)
        tried_may_leave = isinstance(x, ast.Try) and bool(flow.exits_of(*x.body))
        for part, field in flow.blocks_of(x):
            if field == "orelse" and tried_may_leave:
                part.orelse = self._unless(_skip_flag(loops), part.orelse, loops)
            else:
                setattr(part, field, self._block(getattr(part, field), loops))
        return [x]

    def _loop(self, x: ast.For | ast.While, loops: tuple[_Flags, ...]) -> list[ast.stmt]:
        number, exits = next(self._numbers), flow.exits_of(*x.body)
        flags = _Flags(f"{PREFIX}skip{number}", f"{PREFIX}stop{number}")
        otherwise, x.orelse, x.body = x.orelse, [], self._block(x.body, (*loops, flags))
        if exits:
            x.body = parsed(f"{flags.skip} = False", x) + x.body
        if exits <= {ast.Continue}:
            return [x, *self._block(otherwise, loops)]
        self.stops[x] = flags.stop
        x.body += parsed(flags.stop, x)  # The loop reads it after each trip.
        return [*parsed(f"{flags.stop} = False", x), x, *self._unless(flags.stop, otherwise, loops)]


def _skip_flag(loops: Sequence[_Flags]) -> str:
    return loops[-1].skip if loops else _DONE


def _defer_names(body: Sequence[ast.stmt], parameters: Sequence[str]) -> str:
    """Take out of the `return`s each variable that they all give in one place, to read it last.

    Then an array that the body goes on writing to gets no second name. Gives the final expression.
    """
    nodes = list(flow.within(body))
    if any(isinstance(x, ast.Delete | ast.Try) for x in nodes):
        return _RESULT
    start = itertools.takewhile(lambda x: not flow.exits_of(x), body)
    bound = {*parameters, *flow.assigned_by(*(x for x in start if isinstance(x, ast.Assign)))}
    returns = [x for x in nodes if isinstance(x, ast.Return)]

    def common_name(values: Sequence[ast.expr | None]) -> str | None:
        names = {x.id if isinstance(x, ast.Name) else None for x in values}
        return names.pop() if len(names) == 1 and names <= bound else None

    if name := common_name([x.value for x in returns]):
        for x in returns:
            x.value = None
        return name
    rows = [x.value.elts for x in returns if isinstance(x.value, ast.Tuple)]
    if len(rows) < len(returns) or len(set(map(len, rows))) != 1:
        return _RESULT
    # A later item could bind the name anew, and a starred one moves those after it.
    bound -= flow.assigned_by(*returns) | flow.closed_over(*body)
    bound -= flow.declared(ast.Global, nodes) | flow.declared(ast.Nonlocal, nodes)
    names = [common_name(column) for column in zip(*rows, strict=True)]
    if not any(names) or any(isinstance(x, ast.Starred) for row in rows for x in row):
        return _RESULT
    for row in rows:
        row[:] = [expression("None", x) if name else x for name, x in zip(names, row, strict=True)]
    return "".join(f"{name or f'{_RESULT}[{n}]'}, " for n, name in enumerate(names))
