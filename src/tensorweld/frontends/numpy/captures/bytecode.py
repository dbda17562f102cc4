"""What a function's code, with that of the functions inside it, does with names."""

import dis
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

_GLOBAL_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME"})
_READS = _GLOBAL_READS | {"LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_WRITES = frozenset({"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"})


class _Step(NamedTuple):
    op: str
    argument: Any
    line: int | None


class Name(NamedTuple):
    """Of a variable or an attribute, as in `self.count`, or else a key, as in `state["count"]`."""

    text: Any
    is_key: bool = False


class CodeFacts(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    """The names that it reads, from objects or otherwise."""
    rebound: frozenset[str]
    """The `global` and `nonlocal` names that it assigns to."""
    augmented: frozenset[str]
    """Those that it applies `+=` or the like to, which leaves an array's name as it was."""
    stepped: frozenset[Name]
    """The names that one line reads and writes, as `self.count += 1` does."""
    used: frozenset[Name]
    """The names that some line reads more often than it writes."""
    compares_identity: bool
    """Whether it could tell one array that is passed twice from two equal ones."""


@lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> CodeFacts:
    inner = [facts_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = [
        _Step(step.opname, step.argval, step.positions and step.positions.lineno)
        for step in dis.get_instructions(code)
    ]
    loaded = [name for op, name, _ in steps if op in _GLOBAL_READS]
    reads, writes = _accesses(steps)
    local = set(code.co_cellvars)
    return CodeFacts(
        tuple(dict.fromkeys([*loaded, *(name for facts in inner for name in facts.globals)])),
        frozenset(x.text for x, _ in reads if not x.is_key and x.text in code.co_names).union(
            *(facts.attributes for facts in inner)
        ),
        _outer_stores(code, False).union(*(facts.rebound - local for facts in inner)),
        _outer_stores(code, True).union(*(facts.augmented - local for facts in inner)),
        frozenset(name for name, _ in reads & writes).union(*(facts.stepped for facts in inner)),
        frozenset(name for name, _ in reads - writes).union(*(facts.used for facts in inner)),
        any(facts.compares_identity for facts in inner)
        or "id" in loaded
        or any(b.op == "IS_OP" and a.op != "LOAD_CONST" for a, b in pairwise(steps)),
    )


def _outer_stores(code: CodeType, augmented: bool) -> frozenset[str]:
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return frozenset(
        store.argval
        for before, store in pairwise(steps)
        if store.opname == "STORE_GLOBAL"
        or (store.opname == "STORE_DEREF" and store.argval in code.co_freevars)
        if (before.opname == "BINARY_OP" and before.argrepr.endswith("=")) == augmented
    )


def _accesses(steps: Sequence[_Step]) -> list[Counter[tuple[Name, int | None]]]:
    """How often each line reads each name, and how often it writes it.

    A string counts as a key that is read, and also as written if its line computes an item.
    """
    reads = Counter((Name(name), line) for op, name, line in steps if op in _READS)
    writes = Counter((Name(name), line) for op, name, line in steps if op in _WRITES)
    ops = {(op, line) for op, _, line in steps}
    for op, key, line in steps:
        if op == "LOAD_CONST" and type(key) is str:
            reads[Name(key, True), line] += 1
            writes[Name(key, True), line] += {("STORE_SUBSCR", line), ("BINARY_OP", line)} <= ops
    return [reads, writes]
