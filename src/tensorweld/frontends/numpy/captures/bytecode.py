"""What a function's code, with that of the functions inside it, does with names."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_GLOBALS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"})
_REBINDING = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"})


class CodeFacts(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    """The names that it reads or assigns, of objects or otherwise."""
    compares_identity: bool
    """Whether it could tell one array that is passed twice from two equal ones."""
    reads_classes: bool
    """Whether it asks for a class in a way that no stand-in can answer: `x.dtype.type`."""
    catches: bool
    """Whether it has a `try` or a `with`."""
    escapes: bool
    """Whether it imports or assigns a global, which only a copy of it can do unnoticed."""
    rebinds: bool
    """Whether it assigns a global, or a variable of a function around it."""


@lru_cache(maxsize=4096)
def facts_of(code: CodeType) -> CodeFacts:
    inner = [facts_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = list(dis.get_instructions(code))
    names, ops = [x.argval for x in steps if x.opname in _GLOBALS], {x.opname for x in steps}
    pairs = {(a.opname, b.opname) for a, b in pairwise(steps)}
    return CodeFacts(
        tuple(dict.fromkeys([*names, *(name for facts in inner for name in facts.globals)])),
        frozenset(code.co_names).union(*(facts.attributes for facts in inner)),
        any(facts.compares_identity for facts in inner)
        or "id" in names
        or any(b == "IS_OP" and a != "LOAD_CONST" for a, b in pairs),
        any(facts.reads_classes for facts in inner)
        or any(x.opname == "LOAD_ATTR" and x.argval in ("type", "__class__") for x in steps),
        "PUSH_EXC_INFO" in ops or any(facts.catches for facts in inner),
        bool(ops & {"IMPORT_NAME", "STORE_GLOBAL"}) or any(facts.escapes for facts in inner),
        any(x.opname in _REBINDING and x.argval not in code.co_cellvars for x in steps)
        or any(facts.rebinds for facts in inner),
    )
