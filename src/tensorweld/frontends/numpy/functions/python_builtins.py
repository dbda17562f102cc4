"""`min`, `max`, `int`, `float` and the `math` module, on values that only the graph can know."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.numpy.functions.numbers import numpy_scalar, python_number, require
from tensorweld.frontends.numpy.functions.ufunc_rules import rule_for
from tensorweld.frontends.numpy.tracing.dispatch import Traced, at_user_line
from tensorweld.frontends.numpy.tracing.kinds import Kind, common_kind, kind_of
from tensorweld.frontends.numpy.tracing.location import located
from tensorweld.frontends.numpy.tracing.operands import tensor_of
from tensorweld.frontends.numpy.tracing.scalars import Number, compute, from_size
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer, is_dynamic
from tensorweld.ir import size as sizes
from tensorweld.ir.dtype import DType
from tensorweld.ops import maps


def converting(kind: type) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], Traced):
            return kind(*args, **kwargs)
        [x] = args
        if is_dynamic(x):
            return x.run(Number, kind, args)
        return x if x.__class__ is kind else bool(x) if kind is bool else compute(kind, x)

    return convert


def _better(function: Any, best: Any, x: Any) -> Any:
    """Python keeps the earlier one unless the later is strictly better, so NaN stays if first."""
    wins = x < best if function is min else x > best
    if type(wins) is not Tracer:
        return x if wins else best
    if all(type(y) is int or (type(y) is Number and y.__class__ is int) for y in (best, x)):
        pair = [y.as_size() if type(y) is Number else y for y in (best, x)]
        return from_size((sizes.minimum if function is min else sizes.maximum)(*pair))
    kind = common_kind(kind_of(best), kind_of(x))
    if not isinstance(kind, Kind) or not kind.is_scalar:
        return x if wins else best
    with at_user_line():
        return kind.holding(maps.where(tensor_of(wins), kind.tensor(x), kind.tensor(best)))


def extreme(function: Any) -> Callable[..., Any]:
    def find(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is Tracer and args[0].ndim == 1 and not kwargs:
            [x] = args
            return np.where(x[0] != x[0], x[0], getattr(np, function.__name__)(_like_first(x)))[()]
        if kwargs or not args:
            return function(*args, **kwargs)
        items = list(args[0]) if len(args) == 1 else args
        if not any(map(is_dynamic, items)):
            return function(items)
        best = items[0]
        for item in items[1:]:
            best = _better(function, best, item)
        return best

    return find


def _like_first(x: Any) -> Any:
    return np.where(x != x, x[0], x) if x.dtype.kind == "f" else x


def total(items: Any, /, start: Any = 0) -> Any:
    if type(items) is Tracer and items.ndim and items.dtype.kind != "b" and len(items) > 1:
        return start + np.sum(items, axis=0, dtype=items.dtype)
    return sum(items, start)


_RENAMED = {"pow": "power", "atan2": "arctan2", "degrees": "rad2deg", "radians": "deg2rad"}
_RENAMED |= {f"a{f}{h}": f"arc{f}{h}" for f in ("sin", "cos", "tan") for h in ("", "h")}
_ON_FLOATS = (
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "hypot", "fabs"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "copysign", "fmod", "floor", "ceil", "trunc"),
    *("isnan", "isinf", "isfinite", "erf", *_RENAMED),
)
_TOTAL = ("cbrt", "fabs", "tanh", "atan", "asinh", "atan2", "copysign", "erf")
_ROUNDING = ("floor", "ceil", "trunc")


def _in_math(name: str) -> Callable[..., Any]:
    function, ufunc = getattr(math, name), getattr(np, _RENAMED.get(name, name), None)
    rule: Any = rule_for(ufunc) if ufunc else maps.erf

    def call(*args: Any) -> Any:
        if not any(map(is_dynamic, args)):
            return compute(function, *args) if Number in map(type, args) else function(*args)
        if len(args) != getattr(ufunc, "nin", 1) or any(map(np.ndim, args)):
            return function(*args)
        with at_user_line():
            xs = [numpy_scalar(x, DType.FLOAT64) for x in args]
            result = python_number(rule(*(x.tensor for x in xs)))
            if name in _ROUNDING:
                return converting(int)(
                    args[0] if xs[0].dtype != np.result_type(args[0]) else result
                )
            if result.__class__ is float and name not in _TOTAL and not active_trace().watched:
                is_wild = ~(np.isfinite(xs[0]) & np.isfinite(xs[-1]))
                error = UnsupportedError(located(f"math.{name} is undefined here, or overflows."))
                require(np.isfinite(result) | is_wild, error)
            return result

    return call


MATH = {id(getattr(math, name)): _in_math(name) for name in _ON_FLOATS}
