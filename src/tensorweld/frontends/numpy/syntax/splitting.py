"""Splits a function at a break, into a driver that Python runs and the pieces that it calls.

The driver is the function itself, with each run of plain statements under `if` a piece has not
done them already. So whatever a piece declines runs exactly as it was written.
"""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.frontends.numpy.syntax import flow
from tensorweld.frontends.numpy.syntax.hoisting import Hoister, Position, holds
from tensorweld.frontends.numpy.syntax.source import PREFIX, copied, function_def, parsed

_REFLECTION = frozenset({"eval", "exec", "locals", "dir", "breakpoint"})
_WORK = (ast.Call, ast.BinOp, ast.AugAssign, ast.Compare, ast.UnaryOp, ast.Subscript)
_STAYING = (ast.Import, ast.ImportFrom, ast.Delete, ast.Global, ast.Nonlocal, ast.Raise)
_RESULT = f"{PREFIX}made"


class PieceOfSource(NamedTuple):
    definition: ast.FunctionDef
    """It takes its variables, and returns those that it has assigned or the function's result."""
    inputs: flow.Names
    """The other parameters are only assigned."""
    in_loop: bool


class Split(NamedTuple):
    driver: ast.FunctionDef
    pieces: Sequence[PieceOfSource]


def split(
    definition: ast.FunctionDef,
    position: Position | None,
    variable: str | None,
    in_callee: bool,
    depth: int,
) -> Split | None:
    """`position` is where the break is. Failing that, it is where `variable` is last assigned.

    With `in_callee`, the break is inside a function that is called there.
    """
    if flow.read_by(definition) & _REFLECTION:
        return None
    splitter = _Splitter(copied(definition), depth, in_callee)
    return splitter.split(position, variable)


class _Splitter:
    def __init__(self, function: ast.FunctionDef, depth: int, in_callee: bool) -> None:
        self._function, self._hoister = function, Hoister(function, depth, in_callee)
        nodes = list(flow.within(function.body))
        self._declarations = [x for x in nodes if isinstance(x, ast.Global | ast.Nonlocal)]
        self._outer = frozenset(name for x in self._declarations for name in x.names)
        self._shared = flow.closed_over(*function.body) & self._own()
        self._rebound = flow.declared(ast.Nonlocal, ast.walk(function)) & self._own()
        last = function.body[-1]
        self._count = len(function.body) - (last.col_offset == last.end_col_offset)
        """Of the user's statements. A piece has one more, which returns its variables."""
        self._staying: set[ast.AST] = set()
        self._pieces: list[PieceOfSource] = []

    def _own(self) -> flow.Names:
        function = self._function
        return (flow.assigned_by(*function.body) | {*flow.parameters_of(function)}) - self._outer

    def split(self, position: Position | None, variable: str | None) -> Split | None:
        function = self._function
        if not (position and any(holds(x, position) for x in function.body[: self._count])):
            culprits = [x for x in function.body if variable in flow.assigned_by(x)]
            self._staying.update(culprits[-1:] or function.body[self._count - 1 : self._count])
            position = Position(0, 0, 0, 0)
        function.body = self._opened(function.body, position, is_end=True, is_tried=False)
        if not self._staying:
            return None
        self._liveness, self._variables = flow.Liveness(function.body), self._own()
        function.body = self._outlined(function.body, is_end=True, in_loop=False, is_tried=False)
        return Split(function, self._pieces)

    # First, what has to stay in the driver is cut down to as little as possible.

    def _opened(
        self, block: Sequence[ast.stmt], at: Position, is_end: bool, is_tried: bool
    ) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for n, x in enumerate(block):
            rest = block[n:]
            stays = any(holds(y, at) or self._is_bound_here(y) for y in rest)
            if not (stays or is_tried) and _is_tail(rest, is_end):
                return [*result, *rest]
            is_compound = any(flow.blocks_of(x))
            must_stay = holds(x, at) or self._is_bound_here(x) or flow.exits_of(x)
            if is_compound and (must_stay or is_tried):
                result += self._opened_compound(x, at, is_tried)
            elif holds(x, at) and not isinstance(x, flow.SCOPES):
                result += self._hoister.around(x, at, self._staying)
            elif must_stay and (self._is_bound_here(x) or not isinstance(x, ast.Return)):
                is_free = x not in self._staying and not self._needs_frame(x)
                result += self._hoister.value_of(x) if is_free else [x]
                self._staying.add(x)
            else:
                result.append(x)
        return result

    def _opened_compound(self, x: ast.stmt, at: Position, is_tried: bool) -> list[ast.stmt]:
        before: list[ast.stmt] = []
        if isinstance(x, ast.If):
            before = self._opened(self._hoister.test_of(x), at, False, is_tried)
        elif isinstance(x, ast.While) and not x.orelse and (test := self._hoister.test_of(x)):
            x.body = [*test, *parsed("if not TEST: break", x.test, TEST=x.test), *x.body]
            x.test = parsed("True", x.test)[0].value
        survives = _survives(x)
        for part, field in flow.blocks_of(x):
            setattr(
                part, field, self._opened(getattr(part, field), at, False, is_tried or survives)
            )
        self._staying.add(x)
        return [*before, x]

    def _needs_frame(self, x: ast.stmt) -> bool:
        """Whether it would mean something else with copies of the variables."""
        names = flow.read_by(x)
        is_closure = flow.closed_over(x) & self._shared or names & self._rebound
        return bool(is_closure) or "super" in names or isinstance(x, (*_STAYING, *flow.SCOPES))

    def _is_bound_here(self, x: ast.stmt) -> bool:
        stays = x in self._staying or self._needs_frame(x)
        return stays or bool(flow.assigned_by(x) & self._shared)

    # Then each run of the other statements becomes a piece.

    def _outlined(
        self, block: Sequence[ast.stmt], is_end: bool, in_loop: bool, is_tried: bool
    ) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        run: list[ast.stmt] = []
        for x in block:
            if x not in self._staying and not (is_tried and run):
                run.append(x)
                continue
            result += self._piece(run, False, in_loop)
            run = [] if x in self._staying else [x]
            if x in self._staying:
                repeats = in_loop or isinstance(x, flow.LOOPS)
                survives = _survives(x)
                for part, field in flow.blocks_of(x):
                    inner = self._outlined(
                        getattr(part, field), False, repeats, is_tried or survives
                    )
                    setattr(part, field, inner)
                result.append(x)
        return result + self._piece(run, is_end, in_loop)

    def _piece(self, run: list[ast.stmt], is_end: bool, in_loop: bool) -> list[ast.stmt]:
        if not any(isinstance(x, _WORK) for statement in run for x in ast.walk(statement)):
            return run
        is_tail = is_end or bool(flow.exits_of(*run))
        live = self._liveness.after[run[-1]] & self._variables
        outputs = [] if is_tail else sorted(flow.assigned_by(*run) & live)
        inputs = self._liveness.before[run[0]] & self._variables & {*flow.read_by(*run), *outputs}
        listed = f"({''.join(f'{name}, ' for name in outputs)})"
        body = [*self._declarations, *map(copied, run)]
        if not is_tail:
            body += _returning(outputs, run[-1])
        definition = function_def("piece", sorted({*inputs, *outputs}), body, run[0])
        piece = f"{PREFIX}.pieces[{len(self._pieces)}]"
        self._pieces.append(PieceOfSource(definition, inputs, in_loop))

        taken = f"return {_RESULT}[0]" if is_tail else f"{listed} = {_RESULT}[0].values()"
        [call] = parsed(f"if {_RESULT} := {piece}.is_active and {piece}(): {taken}", run[0])
        for name in sorted(inputs.intersection(outputs) - {*flow.parameters_of(self._function)}):
            call.body += parsed(f"if {name} is {PREFIX}.UNBOUND: del {name}", run[0])
        call.orelse = run
        return [call]


def _returning(outputs: Sequence[str], last: ast.stmt) -> list[ast.stmt]:
    """It is put just past the last statement, so that it is never taken for part of that."""
    line, column = last.end_lineno or 0, (last.end_col_offset or 0) + 1
    place = ast.Pass(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
    return parsed(f"return {{{', '.join(f'{name!r}: {name}' for name in outputs)}}}", place)


def _survives(x: ast.stmt) -> bool:
    """A piece that raises assigns nothing, so in such a statement each piece is one statement."""
    managers = map(ast.unparse, getattr(x, "items", ()))
    return isinstance(x, ast.Try | ast.TryStar) or any("suppress" in text for text in managers)


def _is_tail(block: Sequence[ast.stmt], is_end: bool) -> bool:
    """Whether the statements always end the function, and so can give its result."""
    return flow.exits_of(*block) <= {ast.Return} and (is_end or flow.always_leaves(block))
