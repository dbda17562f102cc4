"""What a function's code, with that of the functions inside it, does with names."""

import dis
from collections import Counter
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBAL_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME"})
_READS = _GLOBAL_READS | {"LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_WRITES = frozenset({"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"})


class CodeFacts(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    """The names that it reads, from objects or otherwise."""
    rebinds: bool
    """Whether it assigns to a `global` or `nonlocal` name."""
    stepped: frozenset[str]
    """The names that one line reads and writes, as `self.count += 1` does."""
    used: frozenset[str]
    """The names that some line reads more often than it writes."""


@lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> CodeFacts:
    inner = [facts_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = [
        (step.opname, step.argval, step.positions and step.positions.lineno)
        for step in dis.get_instructions(code)
    ]
    loaded = [name for op, name, _ in steps if op in _GLOBAL_READS]
    reads = Counter((name, line) for op, name, line in steps if op in _READS)
    writes = Counter((name, line) for op, name, line in steps if op in _WRITES)
    return CodeFacts(
        tuple(dict.fromkeys([*loaded, *(name for facts in inner for name in facts.globals)])),
        frozenset(name for name, _ in reads if name in code.co_names).union(
            *(facts.attributes for facts in inner)
        ),
        any(facts.rebinds for facts in inner)
        or any(op == "STORE_GLOBAL" for op, *_ in steps)
        or any(op == "STORE_DEREF" and name in code.co_freevars for op, name, _ in steps),
        frozenset(name for name, _ in reads & writes).union(*(facts.stepped for facts in inner)),
        frozenset(name for name, _ in reads - writes).union(*(facts.used for facts in inner)),
    )
