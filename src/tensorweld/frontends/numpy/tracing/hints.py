"""What to write instead of each thing that cannot be traced."""

import re
from collections.abc import Sequence

from tensorweld.frontends.numpy.tracing.location import source_at, user_line

_OUTSIDE = "Call it outside the jitted function and pass the result in."
_MASKED = "Keep the shape: np.where(mask, x, 0), or np.sum(x, where=mask)."
_DATA_SHAPED = {"nonzero", "flatnonzero", "argwhere", "extract", "compress", "where"}

# NumPy does not say why it wants an array's data, so the user's line has to.
_SPELLINGS = (
    (r"\b(asarray|asanyarray|ascontiguousarray)\(", "It is an array already: use x itself."),
    (r"\barray\(", "Write np.stack([a, b]), or x.copy()."),
    (r"\b(u?int\d+|float\d+|bool_?|double|single)\(", "Write x.astype(np.float32) or the like."),
    (r"\b(float|int)\(|\.item\(|\.tolist\(", "Keep it as an array; x.astype(float) converts it."),
    (r"\bmath\.", "Use NumPy's function, such as np.sqrt, in place of the math module's."),
    (r"softmax\(|logsumexp\(", "Write tw.nn.softmax, tw.nn.log_softmax or tw.nn.logsumexp."),
    (r"\.dot\(", "Write W @ x or np.dot(W, x)."),
    (r"\]\s*[-+*/]?=[^=]", "Make the target with np.zeros_like(x, shape=...), which is traced."),
    (r"\brange\(", "Pass the count as a Python int."),
    (r"\w\[", "For W[ids], pass W as an argument; for a mask, write np.where(mask, a, b)."),
)


def conversion() -> str:
    line = source_at(user_line())
    advice = [advice for pattern, advice in _SPELLINGS if re.search(pattern, line)]
    general = (
        "Use NumPy's functions on it: np.stack([a, b]) for np.array([a, b]), x.astype(t) for "
        "t(x), W @ x for W.dot(x), np.zeros_like(x) for a buffer."
    )
    problem = "this needs the data of an array, which has none while it is traced."
    return " ".join([problem, *(advice[:2] or [general])])


def branch() -> str:
    return (
        "Python's `if`, `while`, `and`, `or`, `max` and `min` cannot depend on an array's data "
        "under tw.jit. Write np.where(condition, a, b), `&`, `|`, np.maximum or np.minimum, or "
        "pass the condition as a Python bool."
    )


def mask() -> str:
    return f"a boolean mask gives a result whose size depends on data. {_MASKED}"


def missing(name: str) -> str:
    if name.rpartition(".")[2] in _DATA_SHAPED:
        return f"{name} gives a result whose size depends on data. {_MASKED}"
    return f"{name} is not supported under tw.jit. {_OUTSIDE}"


def write_to(owner: str) -> str:
    return (
        f"this writes to {owner}, which tw.jit cannot follow. Write `x = x + y` for `x += y`, "
        "or start with `x = x.copy()`."
    )


def write_to_constant(label: str) -> str:
    return (
        f"the function writes to {label}, which it reaches through a class, or through a function "
        "that rebinds a `global` or `nonlocal` name. Reach it only as an argument, or as an "
        "attribute of an object."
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


def slice_bound() -> str:
    return (
        "a slice's bounds cannot come from an array's data. For a window of fixed length, write "
        "x[start + np.arange(length)]; otherwise pass the bound as a Python int."
    )


def randomness() -> str:
    return (
        "np.random would run only while the function is traced, so every call would get the same "
        "numbers. Draw them outside, and pass them in as an argument."
    )


def stored(where: str) -> str:
    return (
        f"the function stores a traced array in {where}, which later calls would not do. "
        "Return the new value, or write it into the array that is there: a[...] = x."
    )


def carried(label: str) -> str:
    return (
        f"the function steps {label} and uses its value, but later calls would not step it. "
        "Step it outside the jitted function, where each new value is seen."
    )


def changed_container() -> str:
    return (
        "the function changes a list or dict that it was given, which later calls would not do. "
        "Build a new one, as in {**params, 'w': w}, or write into its array: params['w'][...] = w."
    )


def taken_from(kind: str) -> str:
    return (
        f"the function takes items out of a {kind}, which later calls would not do. "
        "Take them out before the call, and pass them in as arguments."
    )
