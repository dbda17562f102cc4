"""Rewrites control statements as calls, which take their bodies as functions.

The calls are to `_tw_`, which is `control.statements`. A body shares the function's variables
through its closure, where the callee can read and replace them.
"""

import ast
import itertools
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from tensorweld.frontends.numpy.syntax import flow, source
from tensorweld.frontends.numpy.syntax.exits import WithoutExits
from tensorweld.frontends.numpy.syntax.source import PREFIX, at, expression, function_def, parsed

BODY = f"{PREFIX}body"
_DECIDING = (*flow.LOOPS, ast.If, ast.IfExp, ast.BoolOp, ast.Assert, ast.Not)


@lru_cache(1024)
def rewritten(code: CodeType, watched: bool) -> CodeType:
    """`code` itself if that will do. If `watched`, it looks for effects after each statement."""
    definition = source.definition_of(code)
    if definition is None or not (watched or any(map(_decides, ast.walk(definition)))):
        return code
    try:
        return source.compile_like(_rewrite(source.copied(definition), watched), code, True)
    except (SyntaxError, RecursionError):  # Blocks nest deeper than Python allows.
        return code


def _decides(node: ast.AST) -> bool:
    return isinstance(node, _DECIDING) or (isinstance(node, ast.Compare) and len(node.ops) > 1)


def _rewrite(function: ast.FunctionDef, watched: bool) -> ast.FunctionDef:
    nodes = list(flow.within(function.body))
    overrides = any(isinstance(x, ast.Try) and flow.exits_of(*x.finalbody) for x in nodes)
    if not overrides and not any(isinstance(x, ast.Yield | ast.YieldFrom) for x in nodes):
        _Statements(function, watched)
    return function


class _Statements:
    def __init__(self, function: ast.FunctionDef, watched: bool) -> None:
        self._watched, self._numbers = watched, itertools.count()
        self._globals = flow.declared(ast.Global, flow.within(function.body))
        outer = flow.declared(ast.Nonlocal, flow.within(function.body))
        self._expressions = _Expressions(flow.parameters_of(function)[:1])
        lowered = WithoutExits(function)
        self._stops, self._liveness = lowered.stops, flow.Liveness(lowered.body)
        own = flow.assigned_by(*lowered.body) - self._globals - outer
        head = self._declarations(self._globals | outer, function)
        head += parsed(f"if False: {' = '.join(sorted(own))} = None", function) if own else []
        function.body = head + self._block(lowered.body)

    def _declarations(self, names: flow.Names, place: ast.AST) -> list[ast.stmt]:
        kinds = {"global": names & self._globals, "nonlocal": names - self._globals}
        lines = [f"{kind} {', '.join(sorted(these))}" for kind, these in kinds.items() if these]
        return parsed("\n".join(lines), place)

    def _block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        return [new for x in block for new in self._statement(x)]

    def _function(
        self, block: Sequence[ast.stmt], names: flow.Names, place: ast.AST, *parameters: str
    ) -> ast.FunctionDef:
        body = self._declarations(names, place) + self._block(block)
        return function_def(f"{BODY}{next(self._numbers)}", parameters, body, place)

    def _statement(self, x: ast.stmt) -> list[ast.stmt]:
        match x:
            case ast.If():
                return self._branch(x, x.test, x.body, x.orelse)
            case ast.Assert():
                text = "raise AssertionError(MESSAGE)" if x.msg else "raise AssertionError"
                return self._branch(x, x.test, [], parsed(text, x, MESSAGE=x.msg or x.test))
            case ast.For() | ast.While():
                return self._loop(x)
            case ast.Raise(exc=ast.Call() as call):
                wording = ast.Constant(", ".join(map(ast.unparse, call.args)))
                text = f"{PREFIX}.error(KIND, lambda: CALL, WORDING)"
                x.exc = expression(text, call, KIND=call.func, CALL=call, WORDING=at(wording, x))
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return parsed("pass", x)
            case ast.AnnAssign(value=ast.expr() as value):  # `nonlocal` forbids annotations.
                x = at(ast.Assign([x.target], value), x)
            case ast.FunctionDef():
                return [_rewrite(x, watched=False)]
        blocks = [(part, field, getattr(part, field)) for part, field in flow.blocks_of(x)]
        for part, field, _ in blocks:
            setattr(part, field, [])
        x = self._expressions.visit(x)
        for part, field, block in blocks:
            setattr(part, field, self._block(block))
        if not self._watched:
            return [x]
        if isinstance(x, ast.Return) and x.value:
            return parsed(f"return {PREFIX}.look(VALUE)", x, VALUE=x.value)
        return [x, *parsed(f"{PREFIX}.look()", x)]

    def _assigned(self, names: flow.Names, live: flow.Names) -> dict[str, bool]:
        """The variables that are assigned, and whether each may be read afterwards."""
        return {name: name in live for name in sorted(names - self._globals)}

    def _branch(self, x: ast.stmt, test: ast.expr, *arms: Sequence[ast.stmt]) -> list[ast.stmt]:
        names = flow.assigned_by(*itertools.chain(*arms))
        assigned = self._assigned(names, self._liveness.after.get(x, names))
        then, otherwise = (self._function(arm, names, x) for arm in arms)
        call = f"{PREFIX}.run_if(TEST, {then.name}, {otherwise.name}, {assigned})"
        return [then, otherwise, *parsed(call, x, TEST=self._expressions.condition(test))]

    def _loop(self, x: ast.For | ast.While) -> list[ast.stmt]:
        head = x.target if isinstance(x, ast.For) else x.test
        names = flow.assigned_by(head, *x.body)
        assigned = self._assigned(names, self._liveness.between_trips[x])
        nests = any(isinstance(inner, flow.LOOPS) for inner in flow.within(x.body))
        facts = f"{PREFIX}.Loop({assigned}, {self._stops.get(x)!r}, {nests})"
        if isinstance(x, ast.For):
            first = parsed(f"TARGET = {PREFIX}item", x, TARGET=x.target)
            body = self._function(first + x.body, names, x, f"{PREFIX}item")
            items = self._expressions.iterable(x.iter)
            return [body, *parsed(f"{PREFIX}.run_for(ITEMS, {body.name}, {facts})", x, ITEMS=items)]
        test, body = self._function([], names, x), self._function(x.body, names, x)
        test.body += parsed("return TEST", x, TEST=self._expressions.condition(x.test))
        return [test, body, *parsed(f"{PREFIX}.run_while({test.name}, {body.name}, {facts})", x)]


def _binds(node: ast.AST) -> bool:
    """Then it cannot move into a lambda."""
    return any(isinstance(x, ast.NamedExpr) for x in ast.walk(node))


class _Expressions(ast.NodeTransformer):
    def __init__(self, first_parameter: Sequence[str]) -> None:
        self._self = first_parameter

    def condition(self, x: ast.expr) -> Any:
        """Only its truth matters, so the operands of `and` and `or` need not be of one type."""
        if isinstance(x, ast.BoolOp) and not _binds(x):
            return self._chain(x, list(map(self.condition, x.values)), isinstance(x.op, ast.And))
        return expression(f"{PREFIX}.truth(X)", x, X=self.visit(x))

    def iterable(self, x: ast.expr) -> Any:
        """Calls such as `range(n)` are put off, since they would ask for the value of `n`."""
        if not isinstance(x, ast.Call) or any(isinstance(part, ast.Starred) for part in x.args):
            return self.visit(x)
        name = getattr(x.func, "id", None)
        if name not in ("range", "enumerate", "zip", "reversed"):
            return self.visit(x)
        call = expression(f"{PREFIX}.sequence({name})()", x)
        call.args += map(self.visit if name == "range" else self.iterable, x.args)
        call.keywords = list(map(self.visit, x.keywords))
        return call

    def _chain(self, place: ast.expr, values: Sequence[ast.expr], is_and: bool) -> Any:
        if len(values) == 1:
            return values[0]
        text = f"{PREFIX}.{'both' if is_and else 'either'}(FIRST, lambda: REST)"
        return expression(text, place, FIRST=values[0], REST=self._chain(place, values[1:], is_and))

    def visit_BoolOp(self, x: ast.BoolOp) -> Any:
        if _binds(x):
            return x
        return self._chain(x, list(map(self.visit, x.values)), isinstance(x.op, ast.And))

    def visit_Compare(self, x: ast.Compare) -> Any:
        if len(x.ops) == 1 or _binds(x):
            return self.generic_visit(x)
        left, middle = (at(ast.Name(PREFIX + n, ast.Load()), x) for n in ("left", "middle"))
        first = at(ast.Compare(left, x.ops[:1], [middle]), x)
        # The inner lambda's arguments are evaluated outside it, where the name is still this one.
        rest = self.visit(at(ast.Compare(middle, x.ops[1:], x.comparators[1:]), x))
        text = f"(lambda {left.id}, {middle.id}: {PREFIX}.both(FIRST, lambda: REST))(A, B)"
        a, b = self.visit(x.left), self.visit(x.comparators[0])
        return expression(text, x, FIRST=first, REST=rest, A=a, B=b)

    def visit_IfExp(self, x: ast.IfExp) -> Any:
        if _binds(x):
            return x
        text = f"{PREFIX}.choose(TEST, lambda: A, lambda: B)"
        a, b = self.visit(x.body), self.visit(x.orelse)
        return expression(text, x, TEST=self.condition(x.test), A=a, B=b)

    def visit_UnaryOp(self, x: ast.UnaryOp) -> Any:
        if not isinstance(x.op, ast.Not):
            return self.generic_visit(x)
        return expression(f"{PREFIX}.negate(X)", x, X=self.condition(x.operand))

    def visit_Call(self, x: ast.Call) -> Any:
        if getattr(x.func, "id", None) == "super" and not x.args and self._self:
            return expression(f"super(__class__, {self._self[0]})", x)
        return self.generic_visit(x)

    def visit_ClassDef(self, x: ast.ClassDef) -> Any:
        return x
