"""Whether NumPy is set to act on floating-point errors, quickly enough to ask at every call."""

from contextvars import Context
from importlib import import_module

import numpy as np

current = import_module("numpy._core.umath")._extobj_contextvar.get
DEFAULT = Context().run(current)
QUIET = frozenset({None, "ignore", "warn"})


def heeds_errors() -> bool:
    return current() is not DEFAULT and not QUIET.issuperset(np.geterr().values())
