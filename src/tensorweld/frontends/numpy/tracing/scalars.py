"""Numbers and sizes that can change between calls without a new trace."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.tracing.dispatch import Traced
from tensorweld.frontends.numpy.tracing.trace import Trace, active_trace
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Poly, Shape, Size, terms_of
from tensorweld.ops.shapes import normalize_axis


def _differs(trace: Trace, a: Size, b: Size) -> bool | None:
    if not trace.varies(a - b):
        return not trace.equal(a, b)
    return True if trace.always(a - b - 1) or trace.always(b - a - 1) else None


_ON_SIZES: dict[Any, Callable[[Trace, Size, Size], Any]] = {
    operator.add: lambda trace, a, b: a + b,
    operator.sub: lambda trace, a, b: a - b,
    operator.mul: lambda trace, a, b: a * b if _stays_small(a * b) else None,
    operator.floordiv: lambda trace, a, b: a // b if trace.decide(b - 1) else None,
    operator.mod: lambda trace, a, b: a % b if trace.decide(b - 1) else None,
    operator.eq: lambda trace, a, b: None if (no := _differs(trace, a, b)) is None else not no,
    operator.ne: _differs,
    operator.le: lambda trace, a, b: trace.decide(b - a),
    operator.lt: lambda trace, a, b: trace.decide(b - a - 1),
    operator.ge: lambda trace, a, b: trace.decide(a - b),
    operator.gt: lambda trace, a, b: trace.decide(a - b - 1),
}
"""Each gives None where the algebra of sizes has no answer."""
_AFFINE = (operator.add, operator.sub, operator.mul)


def _stays_small(size: Size) -> bool:
    """Kernels compute sizes in 64 bits, unchecked. That suits an offset, but not a hash."""
    counters = active_trace().scope.counters
    for atoms, factor in terms_of(size).items():
        trips = sum(getattr(atom, "name", None) in counters for atom in atoms)
        if active_trace().varies(size) and (trips > 2 or abs(factor) >> (32 - 16 * (trips == 2))):
            return False
    return True


def _size_beside(x: Any, varying: bool) -> Any:
    if type(x) is not Number:
        return x
    return x.as_size() if varying and x.__class__ is int else x.symbolic


def _binary(function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: Number, other: Any) -> Any:
        if not issubclass(type(other), Number | int | float | complex | np.number | np.bool_):
            return NotImplemented
        operands = (other, self) if swapped else (self, other)
        varying = any(type(x) is Number and x.varies for x in operands)
        if function in _ON_SIZES:
            sizes = [_size_beside(x, varying) for x in operands]
            if set(map(type, sizes)) <= {int, Poly}:
                size = _ON_SIZES[function](self.require_active(), *sizes)
                if size is not None:
                    return from_size(size)
        result = compute(function, *operands)
        if function is operator.pow and not varying:  # Its type depends on values.
            compute(type, result).pinned()
        return result

    return method


def _unary(function: Callable[..., Any]) -> Any:
    return lambda self, *rest: compute(function, self, *rest)


def _on_value(function: Callable[..., Any]) -> Any:
    return lambda self, *rest: function(self.pinned(), *rest)


class Number(Traced):
    """A Python or NumPy scalar on the tape, or a symbolic size."""

    __slots__ = ("_slot", "_tensors", "formula", "label", "symbolic")

    def __init__(self, trace: Trace, source: int | Poly, label: str) -> None:
        self.tracing = trace
        self.label = label
        self.symbolic = source if isinstance(source, Poly) else None
        self._slot = None if isinstance(source, Poly) else source
        self._tensors: dict[DType, Tensor] = {}
        self.formula: tuple[Any, ...] = ()
        """The function and operands that gave it, if they would give a size from sizes."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` in the user's code takes the branch that it takes untraced."""
        return int if self.symbolic is not None else type(self.tracing.values[self.slot])

    @property
    def slot(self) -> int:
        if self._slot is None:
            assert self.symbolic is not None
            self._slot = self.tracing.size_slot(self.symbolic)
        return self._slot

    @property
    def varies(self) -> bool:
        return self.symbolic is not None and self.tracing.varies(self.symbolic)

    def as_size(self) -> Size:
        """An integer as a size, so that a loop over it serves any value."""
        if self.symbolic is not None:
            return self.symbolic
        if self.formula:
            function, *operands = self.formula
            size: Size = function(*(x.as_size() if type(x) is Number else x for x in operands))
        else:
            size = self.require_active().size_from_tape(self.slot, self.label)
        if isinstance(size, Poly) and self.__class__ is int:
            self.symbolic = size
        return size

    def pinned(self) -> Any:
        """The value in this call, behind a guard."""
        trace = self.require_active()
        if self.symbolic is not None:
            return trace.pin_size(self.symbolic)
        return trace.pin(self.slot, self.label)

    def as_tensor(self, dtype: DType) -> Tensor:
        trace = self.require_active()
        if self.symbolic is not None and (dtype.is_float or dtype is DType.INT64):
            return as_tensor(self.symbolic, dtype)
        if self.varies:
            x: Tensor = self.run(Number, dtype, [self])
            return x
        if dtype not in self._tensors:
            target = dtype.numpy
            slot = trace.record(lambda value: np.array(value, target), self.slot)
            self._tensors[dtype] = trace.feed(slot, dtype, (), self.label)
        return self._tensors[dtype]

    def __bool__(self) -> bool:
        if self.symbolic is not None:
            return not self.require_active().equal(self.symbolic, 0)
        return bool(compute(bool, self).pinned())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if issubclass(self.__class__, np.generic) and hasattr(np.ndarray, name):
            return getattr(np.copy(self)[()], name)
        return getattr(self.pinned(), name)

    def __repr__(self) -> str:
        return repr(self.pinned()) if self.tracing.running else f"<traced number {self.label}>"

    def __neg__(self) -> Any:
        return compute(operator.neg, self) if self.symbolic is None else from_size(-self.symbolic)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __copy__(self, memo: Any = None) -> Number:
        return self

    __deepcopy__ = __copy__
    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __and__, __rand__ = _binary(operator.and_), _binary(operator.and_, True)
    __or__, __ror__ = _binary(operator.or_), _binary(operator.or_, True)
    __xor__, __rxor__ = _binary(operator.xor), _binary(operator.xor, True)
    __lshift__, __rlshift__ = _binary(operator.lshift), _binary(operator.lshift, True)
    __rshift__, __rrshift__ = _binary(operator.rshift), _binary(operator.rshift, True)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __pos__, __abs__, __invert__ = _unary(operator.pos), _unary(abs), _unary(operator.invert)
    __round__, __trunc__ = _unary(round), _unary(math.trunc)
    __floor__, __ceil__ = _unary(math.floor), _unary(math.ceil)
    __index__, __int__, __float__ = _on_value(operator.index), _on_value(int), _on_value(float)
    __complex__ = _on_value(complex)
    real, imag = (property(_unary(operator.attrgetter(name))) for name in ("real", "imag"))
    conjugate = _unary(operator.methodcaller("conjugate"))
    __hash__, __str__, __format__ = _on_value(hash), _on_value(str), _on_value(format)


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """Put a call on the tape. At least one operand is a `Number`."""
    numbers = {place: x for place, x in enumerate(operands) if type(x) is Number}
    if varying := [x for x in numbers.values() if x.varies]:
        return varying[0].run(Number, function, operands)
    fixed = [None if place in numbers else x for place, x in enumerate(operands)]
    places = list(numbers)

    def step(*values: Any) -> Any:
        given = fixed.copy()
        for place, value in zip(places, values, strict=True):
            given[place] = value
        return function(*given)

    trace, *_ = [x.require_active() for x in numbers.values()]
    try:
        slot = trace.record(step, *(x.slot for x in numbers.values()))
    except (ArithmeticError, ValueError):  # The function may catch it, and go another way.
        for x in numbers.values():
            x.pinned()
        raise
    result = Number(trace, slot, numbers[places[0]].label)
    if function in _AFFINE and all(x.__class__ is int for x in operands):
        result.formula = function, *operands
    return result


def from_size(size: Size) -> Any:
    """A size as the user's code sees it."""
    return Number(active_trace(), size, f"the size {size}") if isinstance(size, Poly) else size


def to_size(value: Any) -> Size:
    if type(value) is Number and value.symbolic is not None:
        return value.symbolic
    if type(value) is Number and any(getattr(x, "symbolic", None) for x in value.formula[1:]):
        return value.as_size()
    return operator.index(value)


def to_shape(value: Any) -> Shape:
    return tuple(map(to_size, value)) if np.iterable(value) else (to_size(value),)


def to_axis(value: Any, rank: int) -> int:
    return normalize_axis(operator.index(value), rank)


def to_axes(value: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, value if np.iterable(value) else [value]))


def plain(value: Any) -> Any:
    """The value of a number that Python needs now. Anything else is left as it is."""
    return value.pinned() if type(value) is Number else value
