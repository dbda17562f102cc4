"""Which variables statements read and assign, and which ways they can leave."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

Names: TypeAlias = frozenset[str]

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.While)
_NAMED = (*SCOPES, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)


def within(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all inside them, without entering a nested function or class."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def read_by(*nodes: ast.AST) -> Names:
    """Nested functions included, whatever they have of their own."""
    found = set()
    for x in (x for node in nodes for x in ast.walk(node)):
        if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Store):
            found.add(x.id)
        elif isinstance(x, ast.AugAssign) and isinstance(x.target, ast.Name):
            found.add(x.target.id)
    return frozenset(found)


def assigned_by(*nodes: ast.AST) -> Names:
    found: set[Any] = set()
    for x in within(nodes):
        if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load):
            found.add(x.id)
        elif isinstance(x, ast.alias):
            found.add(x.asname or x.name.partition(".")[0])
        elif isinstance(x, (*_NAMED, ast.MatchMapping)):
            found.add(getattr(x, "name", None) or getattr(x, "rest", None))
    return frozenset(found - {None})


def declared(kind: type[ast.Global | ast.Nonlocal], nodes: Iterable[ast.AST]) -> Names:
    return frozenset(name for x in nodes if isinstance(x, kind) for name in x.names)


def parameters_of(function: ast.FunctionDef) -> list[str]:
    return [x.arg for x in ast.iter_child_nodes(function.args) if isinstance(x, ast.arg)]


def closed_over(*nodes: ast.AST) -> Names:
    """The names that a function or generator, which may run at any later time, takes from here."""
    everything = list(within(nodes))
    consumed = {id(x) for call in everything if isinstance(call, ast.Call) for x in call.args}
    found: set[str] = set()
    for x in everything:
        if isinstance(x, ast.FunctionDef):
            own = {*parameters_of(x), *assigned_by(*x.body)} - declared(ast.Nonlocal, x.body)
            found |= read_by(x) - own | declared(ast.Nonlocal, ast.walk(x))
        elif isinstance(x, SCOPES) or (isinstance(x, ast.GeneratorExp) and id(x) not in consumed):
            found |= read_by(x)
    return frozenset(found)


def blocks_of(statement: ast.AST) -> Iterator[tuple[Any, str]]:
    """Each list of statements directly inside a compound one, as a node and its field."""
    if not isinstance(statement, SCOPES):
        parts = statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())
        for part in parts:
            yield from ((part, f) for f in ("body", "orelse", "finalbody") if hasattr(part, f))


def exits_of(*statements: ast.stmt) -> set[type]:
    """Those of `return`, `break` and `continue` that lead out of the statements."""
    found: set[type] = set()
    for x in statements:
        found |= {type(x)} & {ast.Return, ast.Break, ast.Continue}
        for part, field in blocks_of(x):
            inner = exits_of(*getattr(part, field))
            found |= inner & {ast.Return} if isinstance(x, LOOPS) and field == "body" else inner
    return found


def always_leaves(block: Sequence[ast.stmt]) -> bool:
    for x in block:
        if isinstance(x, ast.Return | ast.Raise | ast.Break | ast.Continue):
            return True
        if isinstance(x, ast.If) and always_leaves(x.body) and always_leaves(x.orelse):
            return True
        if isinstance(x, LOOPS) and ast.Break not in exits_of(*x.body):
            is_endless = isinstance(x, ast.While) and getattr(x.test, "value", None) in (True,)
            if is_endless or always_leaves(x.orelse):
                return True
    return False


class _Exits(NamedTuple):
    """What is live where a `break`, a `continue` or an exception leads."""

    broken: Names = frozenset()
    continued: Names = frozenset()
    raised: Names = frozenset()


class Liveness:
    """The variables whose present values may still be read, before and after each statement."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.before: dict[ast.stmt, Names] = {}
        self.after: dict[ast.stmt, Names] = {}
        self.between_trips: dict[ast.stmt, Names] = {}
        outer = declared(ast.Global, within(body)) | declared(ast.Nonlocal, within(body))
        self._block(body, frozenset(), _Exits(raised=closed_over(*body) | outer))

    def _block(self, block: Sequence[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(block):
            self.after[statement] = live = live | exits.raised
            self.before[statement] = live = self._statement(statement, live, exits) | exits.raised
        return live

    def _statement(self, x: ast.stmt, live: Names, exits: _Exits) -> Names:
        match x:
            case ast.If():
                arms = self._block(x.body, live, exits) | self._block(x.orelse, live, exits)
                return arms | read_by(x.test)
            case ast.For() | ast.While():
                return self._loop(x, live, exits)
            case ast.Break() | ast.Continue():
                return exits.broken if isinstance(x, ast.Break) else exits.continued
            case ast.Return() | ast.Raise():
                return read_by(x)
            case ast.Assign():
                return live - assigned_by(*x.targets) | read_by(x)
        live |= read_by(x)
        if blocks := list(blocks_of(x)):  # As in `try`, any statement may be the last to run.
            live |= exits.broken | exits.continued
            for part, field in blocks:
                self._block(getattr(part, field), live, exits._replace(raised=exits.raised | live))
        return live

    def _loop(self, x: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        head = self._block(x.orelse, live, exits)
        head |= read_by(x.test if isinstance(x, ast.While) else x.target)
        targets = assigned_by(x.target) if isinstance(x, ast.For) else frozenset()
        while True:
            first = self._block(x.body, head, _Exits(live, head, exits.raised))
            if first - targets <= head:
                break
            head |= first - targets
        self.between_trips[x] = head
        return head | read_by(x.iter) if isinstance(x, ast.For) else head
