"""From a function's code to its syntax tree, and from a changed tree to code again."""

import __future__

import ast
import dis
import linecache
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

N = TypeVar("N", bound=ast.AST)

PREFIX = "_tw_"
"""Of every name that a rewrite adds."""

_SUSPENDS = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_NAMING = frozenset({*dis.hasname, *dis.haslocal, *dis.hasfree})
_COMPUTING = ("BINARY", "COMPARE", "UNARY", "IS_OP", "CONTAINS", "POP_JUMP", "LOAD_CONST", "KW_")
_made: WeakKeyDictionary[CodeType, ast.FunctionDef] = WeakKeyDictionary()


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    """The tree that `code` was compiled from, which must not be changed. A lambda's is a `def`.

    A file may have been edited since it was imported, so a tree counts only if it compiles to the
    same instructions.
    """
    if code in _made or code.co_flags & _SUSPENDS:
        return _made.get(code)
    text = "".join(linecache.getlines(code.co_filename))
    for node in _definitions_in(text).get(code.co_firstlineno, ()):
        # pytest compiles assertions in a way of its own.
        assertions = (x for x in ast.walk(node) if isinstance(x, ast.Assert))
        skipped = {n for x in assertions for n in range(x.lineno, (x.end_lineno or 0) + 1)}
        try:
            again = _compiled(node, code, code.co_freevars)
        except SyntaxError:
            continue
        if list(_instructions(again, skipped)) == list(_instructions(code, skipped)):
            return _made.setdefault(code, _as_definition(node))
    return None


@lru_cache(16)
def _definitions_in(text: str) -> dict[int, list[ast.FunctionDef | ast.Lambda]]:
    found: dict[int, list[ast.FunctionDef | ast.Lambda]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return found
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _instructions(code: CodeType, skipped: Collection[int]) -> Iterator[object]:
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for step in dis.get_instructions(code):
        line = step.positions and step.positions.lineno
        if line is None or line in skipped:
            continue
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval, skipped)
        elif step.opcode in _NAMING:
            yield step.positions, step.argval
        elif "JUMP" in step.opname:
            yield step.opname if step.opname.startswith(_COMPUTING) else None
        elif step.opname.startswith(_COMPUTING) and step.argval is not None:
            yield step.opname, step.argval


def _as_definition(node: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef:
    body = node.body if isinstance(node.body, list) else [at(ast.Return(node.body), node.body)]
    definition = function_def(getattr(node, "name", "function"), (), body, node)
    definition.args = node.args
    return definition


def _compiled(node: ast.FunctionDef | ast.Lambda, like: CodeType, free: Sequence[str]) -> CodeType:
    """Decorators and defaults are left out: the function object has their results already."""
    inner = copied(node)
    inner.args.defaults, inner.args.kw_defaults = [], [None] * len(inner.args.kwonlyargs)
    if isinstance(inner, ast.FunctionDef):
        inner.decorator_list, inner.name = [], PREFIX
    statement = at(ast.Expr(inner), node) if isinstance(inner, ast.Lambda) else inner
    module = ast.Module([function_def("outer", free, [statement], node)], [])
    flags = __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code = compile(module, like.co_filename, "exec", like.co_flags & flags, dont_inherit=True)
    for _ in range(2):
        *_, code = (x for x in code.co_consts if isinstance(x, CodeType))
    found: CodeType = code.replace(co_name=like.co_name, co_qualname=like.co_qualname)
    return found


def compile_like(definition: ast.FunctionDef, like: CodeType, is_final: bool = False) -> CodeType:
    """Code that can take its closure from a function of `like`, and `_tw_` from one more cell."""
    code = _compiled(definition, like, list(dict.fromkeys((*like.co_freevars, PREFIX))))
    if not is_final:
        _made[code] = definition
    return code


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def function_of(code: CodeType, scope: dict[str, Any], cells: Mapping[str, CellType]) -> Any:
    return FunctionType(code, scope, None, None, tuple(cells[name] for name in code.co_freevars))


def copied(node: N) -> N:
    """As `copy.deepcopy`, several times as fast."""
    twin = type(node).__new__(type(node))
    for name, value in vars(node).items():
        if isinstance(value, list):
            value = [copied(x) if isinstance(x, ast.AST) else x for x in value]
        setattr(twin, name, copied(value) if isinstance(value, ast.AST) else value)
    return twin


def at(node: N, place: ast.AST) -> N:
    return ast.fix_missing_locations(ast.copy_location(node, place))


def parsed(text: str, place: ast.AST, **parts: ast.expr) -> list[Any]:
    """Statements that seem to be written at `place`, with `parts` in place of those names."""
    module = ast.parse(text)
    for node in ast.walk(module):
        ast.copy_location(node, place)

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return parts.get(node.id, node)

    return list(Filler().visit(module).body)


def expression(text: str, place: ast.AST, **parts: ast.expr) -> Any:
    return parsed(text, place, **parts)[0].value


def function_def(
    name: str, parameters: Sequence[str], body: Sequence[ast.stmt], place: ast.AST
) -> ast.FunctionDef:
    definition: ast.FunctionDef = parsed(f"def _({', '.join(parameters)}): pass", place)[0]
    definition.name, definition.body = name, list(body) or definition.body
    return definition
