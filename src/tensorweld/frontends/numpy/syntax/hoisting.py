"""Takes a statement apart, in Python's order of evaluation, so that a break can stand alone."""

import ast
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorweld.frontends.numpy.syntax import flow
from tensorweld.frontends.numpy.syntax.source import PREFIX, expression, parsed

_WORK = (ast.Call, ast.BinOp, ast.Compare, ast.UnaryOp)
_EAGER = (ast.BinOp, ast.UnaryOp, ast.Call, ast.Subscript, ast.Attribute, ast.Tuple, ast.List)
_GLUE = (ast.keyword, ast.Starred, ast.Slice, ast.FormattedValue)


class Position(NamedTuple):
    line: int
    column: int
    end_line: int
    end_column: int


def holds(node: Any, at: Position) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return bool(start <= at[:2] and at[2:] <= end)


def _operands(node: ast.AST) -> Iterator[tuple[Any, Any]]:
    """What it always evaluates, in order, each as the node that has it and the operand."""
    is_eager = isinstance(node, (*_EAGER, *_GLUE, ast.JoinedStr))
    if is_eager or (isinstance(node, ast.Compare) and len(node.ops) == 1):
        for child in ast.iter_child_nodes(node):
            if isinstance(child, (*_GLUE, ast.JoinedStr)) and not _is_text(node, child):
                yield from _operands(child)
            elif isinstance(child, ast.expr):
                yield node, child


def _is_text(parent: ast.AST, child: ast.AST) -> bool:
    """An f-string is one operand, unless it is the format inside another."""
    return isinstance(child, ast.JoinedStr) and not isinstance(parent, ast.FormattedValue)


def _replace(parent: ast.AST, old: ast.expr, new: ast.expr) -> None:
    for field, value in ast.iter_fields(parent):
        if isinstance(value, list):
            value[:] = [new if x is old else x for x in value]
        elif value is old:
            setattr(parent, field, new)


def _is_path(x: ast.AST) -> bool:
    return isinstance(x, ast.Name) or (isinstance(x, ast.Attribute) and _is_path(x.value))


def _has_work(x: ast.AST) -> bool:
    return any(isinstance(node, _WORK) for node in ast.walk(x))


class Hoister:
    def __init__(self, function: ast.FunctionDef, depth: int, in_callee: bool) -> None:
        self._names = (f"{PREFIX}{depth}_{n}" for n in itertools.count())
        self._in_callee = in_callee
        self._loops = [x for x in flow.within(function.body) if isinstance(x, flow.LOOPS)]
        outer = flow.declared(ast.Global, ast.walk(function))
        outer |= flow.declared(ast.Nonlocal, ast.walk(function))
        self._fixed = (flow.assigned_by(*function.body) | {*flow.parameters_of(function)}) - outer

    def _in_loop(self, at: Position) -> bool:
        return any(holds(x, at) for x in self._loops)

    def _hoisted(self, parent: ast.AST, x: ast.expr) -> Any:
        name = next(self._names)
        _replace(parent, x, expression(name, x))
        return parsed(f"{name} = VALUE", x, VALUE=x)[0]

    def value_of(self, x: ast.stmt) -> list[ast.stmt]:
        """The work of an assignment, apart from the store."""
        if isinstance(x, ast.Assign) and _has_work(x.value):
            return [self._hoisted(x, x.value), x]
        return [x]

    def test_of(self, x: ast.If | ast.While) -> list[ast.stmt]:
        if not any(
            isinstance(node, ast.Call | ast.Subscript | ast.BinOp) for node in ast.walk(x.test)
        ):
            return []
        x.test = expression("not not TEST", x.test, TEST=x.test)
        return [self._hoisted(x, x.test)]

    def around(self, x: ast.stmt, at: Position, staying: set[ast.AST]) -> list[ast.stmt]:
        """The statements that do the same. Those that the driver must run go into `staying`."""
        value = getattr(x, "value", None)
        is_update = isinstance(x, ast.AugAssign) and getattr(x.target, "id", "") not in self._fixed
        if value is None or any(isinstance(node, ast.NamedExpr) for node in ast.walk(x)):
            staying.add(x)
            return [x]
        is_store = not isinstance(x, ast.Expr | ast.Return) and any(
            not isinstance(target, ast.Name) or target.id not in self._fixed
            for target in getattr(x, "targets", None) or [x.target]  # type: ignore[attr-defined]
        )
        path = self._path(x, value, at, is_store)
        # `a.b += f()` reads `a.b` before it calls, and the call may change that.
        if is_update and any(_may_store(node) for node in ast.walk(value)):
            staying.add(x)
            return [x]
        if not path:
            staying.add(x)
            return [self._hoisted(x, value), x] if _has_work(value) else [x]

        before: list[ast.stmt] = []
        for (_, node), (_, inner) in itertools.pairwise([*path, (x, x)]):
            for parent, operand in list(_operands(node)):
                if operand is inner:
                    break
                before += self._evaluated(node, parent, operand, staying)
        parent, culprit = path[-1]
        if self._in_callee and isinstance(culprit, ast.Call):
            culprit.func = expression(
                f"{PREFIX}.callee(F, {self._in_loop(at)})", culprit.func, F=culprit.func
            )
        if culprit is value:
            staying.add(x)
            return [*before, x]
        staying.add(alone := self._hoisted(parent, culprit))
        return [*before, alone, x]

    def _evaluated(
        self, node: ast.AST, parent: ast.AST, x: ast.expr, staying: set[ast.AST]
    ) -> list[ast.stmt]:
        """An operand that comes before the break, and whose value the break might change."""
        is_function = isinstance(node, ast.Call) and x is node.func
        if isinstance(x, ast.Constant) or getattr(x, "id", None) in self._fixed:
            return []
        if is_function and _is_path(x):
            return []
        if is_function and isinstance(x, ast.Attribute):
            return self._evaluated(x, x, x.value, staying)
        statement = self._hoisted(parent, x)
        if not _has_work(x) or isinstance(x, (*flow.SCOPES, ast.GeneratorExp, ast.JoinedStr)):
            staying.add(statement)
        return [statement]

    def _path(self, x: ast.stmt, value: ast.expr, at: Position, is_store: bool) -> list[Any]:
        """From the value down to the part that breaks, or nothing if the store does."""
        if not holds(value, at):
            calls = [node for node in flow.within([value]) if isinstance(node, ast.Call)]
            if is_store or not calls or isinstance(x, ast.Return | ast.AugAssign):
                return []
            last = max(calls, key=lambda call: (call.end_lineno, call.end_col_offset))
            at = Position(last.lineno, last.col_offset, last.end_lineno, last.end_col_offset)  # type: ignore[arg-type]
        path = [(x, value)]
        while inner := [pair for pair in _operands(path[-1][1]) if holds(pair[1], at)]:
            path.append(inner[0])
        # Of `rng.normal(size=3)`, the whole call stays, and not only `rng.normal`.
        while len(path) > 1 and _is_head(path[-2][1], path[-1][1]):
            path.pop()
        return path


def _is_head(parent: ast.AST, x: ast.AST) -> bool:
    if isinstance(parent, ast.JoinedStr):
        return _is_path(x)
    if isinstance(parent, ast.Call):
        return x is parent.func
    return isinstance(parent, ast.Attribute | ast.Subscript) and x is parent.value and _is_path(x)


def _may_store(node: ast.AST) -> bool:
    """Calls of NumPy's own functions change no attribute."""
    return isinstance(node, ast.Call) and not ast.unparse(node.func).startswith(("np.", "numpy."))
