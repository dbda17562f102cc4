"""torch's symbolic numbers, which are SymPy expressions, as sizes and scalars of a graph."""

import math
import operator
from collections.abc import Callable, Container, Iterable
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch.utils._sympy.printers import PythonPrinter

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch.devices import DTYPES, require_supported
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, TensorType, as_tensor, placeholder
from tensorweld.ir.size import (
    Shape,
    Size,
    evaluate,
    maximum,
    minimum,
    product,
    provably_nonnegative,
    symbol,
)
from tensorweld.ops import maps

Expression: TypeAlias = Any
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# What the cost model assumes of a size that depends on data.
_UNKNOWN_SIZE = 64
_RELATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "==": maps.equal,
    "!=": maps.not_equal,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Sizes:
    """Translates numbers for one graph, and remembers what each call has to supply.

    `known` holds the expressions whose values a call has at hand.
    """

    def __init__(self, known: Container[Expression]) -> None:
        self.known = known
        self.translated: dict[Expression, Size] = {}
        self.typical: dict[str, int] = {}
        self.symbols: dict[str, tuple[Expression, int]] = {}
        """Each symbol is `max(sign * expression, 0)`, because a size cannot be negative."""
        self.scalars: dict[Expression, Tensor] = {}
        """Inputs for the floats and bools that are known only at the call."""

    def of(self, value: int | torch.SymInt) -> Size:
        if isinstance(value, int):
            return value
        return self._size(value.node.expr, value.node.shape_env)

    def shape(self, values: Iterable[int | torch.SymInt]) -> Shape:
        return tuple([self.of(value) for value in values])

    def type_of(self, example: torch.Tensor) -> TensorType:
        require_supported(example)
        return TensorType(DTYPES[example.dtype], self.shape(example.shape))

    def hint(self, size: Size) -> int:
        """The value that a size had in the call that torch traced."""
        return evaluate(size, self.typical)

    def number(self, value: Any) -> Size | float | Tensor:
        if not isinstance(value, torch.SymFloat | torch.SymBool):
            return value if isinstance(value, float) else self.of(value)
        expression = value.node.expr
        if expression.is_Relational and all(side.is_integer for side in expression.args):
            sides = (self._size(side, value.node.shape_env) for side in expression.args)
            return _RELATIONS[expression.rel_op](*(as_tensor(x, DType.INT64) for x in sides))
        if expression not in self.scalars:
            self._require_known(expression)
            dtype = DType.FLOAT64 if isinstance(value, torch.SymFloat) else DType.BOOL
            self.scalars[expression] = placeholder(str(expression), dtype, ())
        return self.scalars[expression]

    def _size(self, expression: Expression, shapes: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression not in self.translated:
            size = self._combine(expression, shapes)
            self.translated[expression] = self._opaque(expression, shapes) if size is None else size
        return self.translated[expression]

    def _combine(self, expression: Expression, shapes: Any) -> Size | None:
        """The expression in the graph's own algebra, if that has its operation."""
        if not expression.args or not all(
            part.is_integer and self._is_computable(part) for part in expression.args
        ):
            return None
        parts = [self._size(part, shapes) for part in expression.args]
        match type(expression).__name__, parts:
            case "Add", _:
                return sum(parts)
            case "Mul" | "Identity", _:
                return product(parts)
            case "Max", _:
                return reduce(maximum, parts)
            case "Min", _:
                return reduce(minimum, parts)
            case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
                return product([base] * power)
            case "FloorDiv" | "CleanDiv", [dividend, divisor] if provably_nonnegative(divisor):
                return dividend // divisor
            case "Mod" | "PythonMod", [dividend, divisor] if provably_nonnegative(divisor):
                return dividend % divisor
        return None

    def _opaque(self, expression: Expression, shapes: Any) -> Size:
        self._require_known(expression)
        traced = expression.xreplace(shapes.backed_var_to_val)
        hint = int(traced) if traced.is_number else _UNKNOWN_SIZE
        signs = (1,) if shapes.bound_sympy(expression).lower >= 0 else (1, -1)
        size: Size = 0
        for sign in signs:
            name = str(expression) if sign > 0 else f"-({expression})"
            self.symbols[name] = expression, sign
            self.typical[name] = max(sign * hint, 0)
            size += sign * symbol(name)
        return size

    def _is_computable(self, expression: Expression) -> bool:
        return expression in self.known or all(x in self.known for x in expression.free_symbols)

    def _require_known(self, expression: Expression) -> None:
        if not self._is_computable(expression):
            raise UnsupportedError("sizes that depend on data are not supported")


def python_function(expression: Expression, symbols: Iterable[Expression]) -> Callable[..., Any]:
    """Compile an expression as torch compiles its guards. Only torch's own names occur in it."""
    text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
    function: Callable[..., Any] = eval(text, {"__name__": __name__, "math": math, "torch": torch})
    function.__name__ = "number"  # FX calls a function by its name and module.
    return function
