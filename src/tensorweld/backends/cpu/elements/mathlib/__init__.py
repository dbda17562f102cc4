"""Elementary functions in the loop IR, for float32 and float64.

A lane's result depends on that lane alone, so it has the same bits at any vector length.
docs/numerics.md gives the error of each.
"""

from collections.abc import Callable

from tensorweld.backends.cpu.elements.mathlib.angles import atan2, cos, sin
from tensorweld.backends.cpu.elements.mathlib.exponentials import (
    decay,
    erf,
    exp,
    expm1,
    sigmoid,
    tanh,
)
from tensorweld.backends.cpu.elements.mathlib.logarithms import log, log1p, pow
from tensorweld.backends.cpu.loop_ir.values import Value

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "atan2": atan2,
    "cos": cos,
    "decay": decay,
    "erf": erf,
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "pow": pow,
    "sigmoid": sigmoid,
    "sin": sin,
    "tanh": tanh,
}
