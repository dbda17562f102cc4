"""What each ufunc computes on complex numbers."""

import numpy as np

from tensorweld.frontends.numpy.functions.ufunc_rules import RULES, Rule
from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.ops import complex_math, maps
from tensorweld.ops.complex_math import conj, less, less_equal, power
from tensorweld.ops.host import library

_AS_ON_REALS = """
    add subtract multiply divide negative positive absolute square sqrt exp expm1 log log1p sin cos
    tanh equal not_equal logical_and logical_or logical_xor logical_not matmul matvec
"""
_NAMESAKES = """
    sinh cosh tan exp2 log2 log10 reciprocal sign isnan isinf isfinite less less_equal maximum
    minimum fmax fmin power
"""


def _in_numpy(name: str) -> Rule:
    return lambda z: library.call(f"numpy.{name}", z)[0]


_RULES: dict[str, Rule] = {
    **{name: RULES[name] for name in _AS_ON_REALS.split()},
    **{name: getattr(complex_math, name) for name in _NAMESAKES.split()},
    **{f"arc{x}": _in_numpy(f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "conjugate": conj,
    "float_power": power,
    "rint": complex_math.on_parts(maps.round),
    "greater": lambda a, b: less(b, a),
    "greater_equal": lambda a, b: less_equal(b, a),
    "vecdot": lambda a, b: RULES["vecdot"](conj(a), b),
    "vecmat": lambda a, b: RULES["vecmat"](conj(a), b),
}


def rule_for(ufunc: np.ufunc) -> Rule:
    name = ufunc.__name__
    if name not in _RULES or getattr(np, name) is not ufunc:
        raise unsupported(hints.missing(f"the ufunc {name} of complex numbers"))
    return _RULES[name]
