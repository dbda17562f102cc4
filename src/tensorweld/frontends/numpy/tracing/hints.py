"""Why each thing cannot be traced, and what to write instead."""

import re
from collections.abc import Sequence

from tensorweld.frontends.numpy.tracing.location import source_at, user_line

# NumPy does not say why it wants an array's data, so the user's line has to.
_SPELLINGS = (
    (r"\b(asarray|asanyarray|ascontiguousarray)\(", "It is an array already: use x itself."),
    (r"\barray\(", "Write np.stack([a, b]), or x.copy()."),
    (r"\b(u?int\d+|float\d+|bool_|double|single|type)\(", "Write x.astype(t)."),
    (r"\.dot\(", "Write W @ x or np.dot(W, x)."),
    (r"\]\s*[-+*/]?=[^=]", "Make the target with np.zeros_like(x, shape=...), which is traced."),
    (r"\w\[", "For W[ids], pass W as an argument."),
)


def conversion() -> str:
    line = source_at(user_line())
    advice = [advice for pattern, advice in _SPELLINGS if re.search(pattern, line)]
    return " ".join(["Python or a library needs the data of an array here.", *advice[:2]])


def branch() -> str:
    return (
        "Python needs the truth of an array's data here. `if`, `while`, `and` and `or` compile "
        "only in a function of your own whose source can be found, and not in a comprehension. "
        "Write np.where(condition, a, b), `&` or `|`."
    )


def text() -> str:
    return "this makes text of an array's data."


def unrolled() -> str:
    return (
        "a loop that cannot be compiled repeats this line past the limit of unrolled operations. "
        "Write a `for` over a range that stores into an array, not into a list."
    )


def ambiguous() -> str:
    return (
        "which array a variable stands for depends on a loop or a branch, and one of those "
        "arrays is written to. Assign a copy there: `a = b.copy()`."
    )


def missing(name: str) -> str:
    return f"{name} cannot be compiled."


def write_to(owner: str) -> str:
    return (
        f"this writes to {owner}, which tw.jit cannot follow. Write `x = x + y` for `x += y`, "
        "or start with `x = x.copy()`."
    )


def write_to_constant(label: str) -> str:
    return (
        f"the function writes to {label}, which it reaches through a class. Reach it only as an "
        "argument, or as an attribute of an object."
    )


def repeating(label: str) -> str:
    return f"this writes to {label!r}, whose elements may overlap one another. Pass a copy."


def overlap(labels: Sequence[str], how: str) -> str:
    names = " and ".join(map(repr, labels))
    return f"{names} share memory that the function writes to, but {how}. Pass a copy of one."


def untraced_target() -> str:
    return (
        "this writes a traced value into an ordinary array. Write `a = a + x` for `a += x`, or "
        "make the target with np.zeros_like(x, shape=...), which is traced."
    )


def dtype(name: object) -> str:
    return f"the dtype {name} is not supported. Convert it with astype to a bool, int or float."


def error_state() -> str:
    return "NumPy is set to act on floating-point errors, which kernels do not notice."


def effect(what: str) -> str:
    return f"this changes {what}, which has to happen at every call."


def lost(name: str) -> str:
    return (
        f"after this, {name} has no one type and shape, or perhaps no value. Give it a value of "
        "the same type and shape on every path."
    )


def caught() -> str:
    return (
        "the function catches exceptions, and the data decides whether its array work raises one."
    )
