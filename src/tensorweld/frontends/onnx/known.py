"""What can be known of small tensors at import: constants, and formulas of symbolic sizes.

Operators build ordinary nodes for Shape, Gather, Concat and the rest. This module runs those
nodes over arrays of sizes, so each operator is written once, and the nodes then go unused.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld.errors import InputError
from tensorweld.ir import size as algebra
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.interpreter import run_node
from tensorweld.ir.node import Kind, Node, Tensor, as_tensor, constant
from tensorweld.ir.size import Poly, Size, provably_at_most, provably_nonnegative
from tensorweld.ops import views

MOST_ELEMENTS = 128
"""Twice the largest rank, which is how long the pads of a Pad can be."""
_LONGEST_FORMULA = 2000
_SIZE_DTYPES = (DType.INT64, DType.INT32, DType.FLOAT32, DType.FLOAT64)

Hope = Callable[[Size], bool]
"""Whether a size may be taken not to be negative, which keeps the formulas short."""


@dataclass(frozen=True)
class Computed:
    """An element that only running the graph can give."""

    tensor: Tensor
    position: int


@dataclass(frozen=True)
class _Ratio:
    """A float quotient of sizes, which becomes a size again when it is rounded."""

    dividend: Size
    divisor: Size


def is_small(x: Tensor) -> bool:
    return all(isinstance(size, int) for size in x.shape) and 0 <= _count(x) <= MOST_ELEMENTS


def sizes_tensor(sizes: Sequence[Size]) -> Tensor:
    if all(isinstance(size, int) for size in sizes):
        return constant(sizes, DType.INT64)  # type: ignore[arg-type]
    return views.stack([as_tensor(size, DType.INT64) for size in sizes], 0)


def _shape(x: Tensor) -> tuple[int, ...]:
    return algebra.evaluate_shape(x.shape, {})


def _count(x: Tensor) -> int:
    return math.prod(_shape(x))


class Knowledge:
    """The elements of small tensors: an ordinary array if all are numbers, else one of objects."""

    def __init__(self, hope: Hope) -> None:
        self._hope = hope
        self._elements: dict[Tensor, Array | None] = {}
        """None where nothing is known of any element."""

    def elements(self, x: Tensor) -> Array:
        elements = self._follow(x)
        return _computed(x) if elements is None else elements

    def simplified(self, x: Tensor) -> Tensor:
        """A constant or a bare size in place of the nodes that compute one."""
        if not x.node or not is_small(x) or (elements := self._follow(x)) is None:
            return x
        if elements.dtype != object:
            return constant(elements, x.dtype)
        if elements.size == 1 and isinstance(size := elements.item(), Poly):
            return views.reshape(as_tensor(size, x.dtype), x.shape)
        return x

    def _follow(self, x: Tensor) -> Array | None:
        pending = [x]
        while pending:
            top = pending[-1]
            if top in self._elements:
                pending.pop()
            elif not top.node or not _is_foldable(top.node):
                self._elements[top] = top.value
            elif waiting := [y for y in top.node.inputs if y not in self._elements]:
                pending += waiting
            elif _is_lost(top.node, [self._elements[y] is None for y in top.node.inputs]):
                self._elements[top] = None
            else:
                operands = [self.elements(y) for y in top.node.inputs]
                self._elements[top] = _evaluate(top.node, operands, self._hope)
        return self._elements[x]


def _is_lost(node: Node, unknown: list[bool]) -> bool:
    """Whether unknown operands leave nothing to know. Moving them keeps which element is which."""
    selects = node.op.kind in (Kind.VIEW, Kind.GATHER) or node.op.name == "where"
    return any(unknown) and not selects and _count(node.output) > 0


def _is_foldable(node: Node) -> bool:
    if node.op.kind in (Kind.HOST, Kind.REGION) or not is_small(node.output):
        return False
    return all(x.value is not None or is_small(x) for x in node.inputs)


def _objects(items: Sequence[Any], shape: Any) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)


def _computed(x: Tensor) -> Array:
    return _objects([Computed(x, position) for position in range(_count(x))], x.shape)


def _evaluate(node: Node, operands: list[Array], hope: Hope) -> Array:
    result, name = node.output, node.op.name
    if not _count(result):
        return np.empty(_shape(result), result.dtype.numpy)
    if name == "size":
        return _settle(result, _objects([node.attrs["size"]], ()))
    if any(_is_symbolic(value) for value in node.attrs.values()):
        return _computed(result)
    symbolic = [array.dtype == object for array in operands]
    try:
        if not any(symbolic):
            return run_node(node, operands, {})[0]
        if any(array.size > MOST_ELEMENTS for array in operands):
            return _computed(result)
        if node.op.kind is Kind.VIEW:
            moved = node.op.reference(*(array.astype(object) for array in operands), **node.attrs)
        elif name == "gather" and not any(symbolic[1:]):
            moved = node.op.reference(*operands, **node.attrs)
        else:
            return _settle(result, _calculate(node, operands, hope))
    except InputError:  # An index out of range is reported if the node ever runs.
        return _computed(result)
    return _settle(result, np.asarray(moved, object))


def _is_symbolic(attribute: Any) -> bool:
    return (
        any(map(_is_symbolic, attribute)) if type(attribute) is tuple else type(attribute) is Poly
    )


def _settle(x: Tensor, elements: Array) -> Array:
    """Name the elements that came out unknown, and go back to numbers if all are."""
    items = [
        Computed(x, position) if item is None or _is_unwieldy(item) else item
        for position, item in enumerate(elements.ravel().tolist())
    ]
    if all(isinstance(item, int | float) for item in items):
        return np.array(items).astype(x.dtype.numpy).reshape(elements.shape)
    return _objects(items, elements.shape)


def _is_unwieldy(item: Any) -> bool:
    """Repeated squaring makes formulas of any length, and numbers that would have wrapped."""
    if isinstance(item, Poly):
        return len(item.key) > _LONGEST_FORMULA or any(map(_is_unwieldy, item.terms.values()))
    return isinstance(item, int) and not -(2**63) <= item < 2**63


def _calculate(node: Node, operands: list[Array], hope: Hope) -> Array:
    """A map or a reduction, element by element. None marks an element that has no formula."""
    name, result = node.op.name, node.output
    if node.op.kind is Kind.MAP:
        columns = [np.broadcast_to(array, _shape(result)).ravel().tolist() for array in operands]
        return _objects(
            [_map(node, items, hope) for items in zip(*columns, strict=True)], result.shape
        )
    if name in _FOLDS and operands[0].size and result.dtype in (DType.INT64, DType.BOOL):
        fold = np.frompyfunc(lambda a, b: _formula(_FOLDS[name], a, b), 2, 1)
        folded = operands[0]
        for axis in node.attrs["axes"]:
            folded = fold.reduce(folded, axis, keepdims=True)
        return folded.reshape(_shape(result))
    return _computed(result)


def _map(node: Node, items: Sequence[Any], hope: Hope) -> Any:
    name, dtype = node.op.name, node.output.dtype
    if all(isinstance(item, int | float) for item in items):
        arrays = [np.array(item, x.dtype.numpy) for item, x in zip(items, node.inputs, strict=True)]
        return run_node(node, arrays, {})[0].item()
    first = items[0]
    if name == "where" and (isinstance(first, int) or items[1] == items[2]):
        return items[2 if first == 0 else 1]
    if name in ("and", "or", "not") and dtype is not DType.BOOL:
        return None
    if name == "cast" and dtype is DType.BOOL:
        return _formula("not_equal", first, 0)
    if dtype not in (*_SIZE_DTYPES, DType.BOOL):
        return None
    if name == "cast":
        name = "keep" if dtype.is_float else "trunc"
    if isinstance(first, _Ratio):
        name = "floor" if name == "trunc" and hope(first.dividend) else name
        return _ROUNDINGS[name](first.dividend, first.divisor) if name in _ROUNDINGS else None
    if (
        name == "mul"
        and isinstance(scale := items[1], float)
        and math.frexp(scale)[0] == 0.5 > -scale
    ):
        numerator, denominator = scale.as_integer_ratio()  # A power of two, so it rounds nothing.
        return _formula("div", _formula("mul", first, numerator), denominator)
    if name in ("quotient", "fmod") and isinstance(first, Poly) and hope(first):
        name = f"floor_{name}"
    return _formula(name, *items)


def _formula(name: str, *items: Any) -> Any:
    sizes = [int(x) if isinstance(x, int | float) and float(x).is_integer() else x for x in items]
    if name in _FORMULAS and all(isinstance(size, int | Poly) for size in sizes):
        return _FORMULAS[name](*sizes)
    return None


def _less(left: Size, right: Size) -> Size:
    """A truth value is a size too: 1 or 0."""
    if provably_at_most(left + 1, right):
        return 1
    return algebra.minimum(algebra.maximum(right - left, 0), 1)


def not_equal(left: Size, right: Size) -> Size:
    return _less(left, right) + _less(right, left)


def _both(left: Size, right: Size) -> Size:
    """The product of two formulas would have the product of their numbers of terms."""
    is_decided = isinstance(left, int) or isinstance(right, int)
    return left * right if is_decided else algebra.minimum(left, right)


def _divides(divisor: Size) -> bool:
    return divisor != 0 and provably_nonnegative(divisor)


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    """Rounded towards zero, for either sign of the dividend."""
    if not _divides(divisor):
        return None
    if divisor == 1:
        return dividend
    above, below = algebra.maximum(dividend, 0), algebra.maximum(-dividend, 0)
    return algebra.floor_div(above, divisor) - algebra.floor_div(below, divisor)


def _fmod(dividend: Size, divisor: Size) -> Size | None:
    quotient = _quotient(dividend, divisor)
    return None if quotient is None else dividend - quotient * divisor


def _ratio(dividend: Size, divisor: Size) -> Size | _Ratio | None:
    if not _divides(divisor):
        return None
    whole = algebra.floor_div(dividend, divisor)
    return whole if whole * divisor == dividend else _Ratio(dividend, divisor)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda size: algebra.maximum(size, -size),
    "div": _ratio,
    "quotient": _quotient,
    "fmod": _fmod,
    "floor_quotient": lambda left, right: left // right if _divides(right) else None,
    "floor_fmod": lambda left, right: left % right if _divides(right) else None,
    "pow": lambda size, power: algebra.product([size] * power) if power in range(5) else None,
    "minimum": algebra.minimum,
    "maximum": algebra.maximum,
    "equal": lambda left, right: 1 - not_equal(left, right),
    "not_equal": not_equal,
    "less": _less,
    "less_equal": lambda left, right: 1 - _less(right, left),
    "and": _both,
    "or": lambda left, right: 1 - _both(1 - left, 1 - right),
    "not": lambda truth: 1 - truth,
    "where": lambda truth, left, right: truth * left + (1 - truth) * right,
    **dict.fromkeys(("keep", "floor", "ceil", "trunc", "round"), lambda size: size),
}
_ROUNDINGS: dict[str, Callable[[Size, Size], Size | None]] = {
    "floor": algebra.floor_div,
    "ceil": algebra.ceil_div,
    "trunc": _quotient,
}
_FOLDS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
