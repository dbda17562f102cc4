"""The stand-in for an array. It has NumPy's operators and methods, and aliases as NumPy does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.numpy.tracing import hints
from tensorweld.frontends.numpy.tracing.dispatch import Traced
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.scalars import Number, from_size
from tensorweld.frontends.numpy.tracing.scope import Scope
from tensorweld.frontends.numpy.tracing.trace import Impure, active_trace
from tensorweld.ir.dtype import Array
from tensorweld.ir.node import Tensor


class Layout(IntEnum):
    """What is known of the strides that NumPy would give. They decide if a reshape is a view."""

    DENSE = 0
    ORDERED = 1
    """Axes in C's order, perhaps with gaps. What is computed from it is dense."""
    UNKNOWN = 2


class Window(NamedTuple):
    """How a view is read from its source, and how a write to it changes the source."""

    source: Tracer
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor]
    key: Any = None


_PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}


def is_python_number(value: Any) -> bool:
    return value.__class__ in _PYTHON_TYPES.values()


def is_dynamic(value: Any) -> bool:
    """Whether Python cannot have its value while tracing."""
    return type(value) is Tracer or (type(value) is Number and value.varies)


def is_weak(value: Any) -> bool:
    """Whether NumPy would see a Python number, which takes the dtype of the other operand."""
    return value.__class__ in (int, float, complex)


def refusing_writes(owner: str) -> Callable[[], None]:
    def refuse() -> None:
        raise unsupported(hints.write_to(owner))

    return refuse


def _operator(ufunc: np.ufunc, swapped: bool = False) -> Any:
    def method(self: Tracer, *others: Any) -> Any:
        if any(other is None or isinstance(other, str) for other in others):
            return NotImplemented
        operands = (*others, self) if swapped else (self, *others)
        if self.weak and all(map(is_python_number, operands)):
            return self.run(Number, ufunc, operands)
        return ufunc(*operands)

    return method


def _operators(ufunc: np.ufunc) -> tuple[Any, Any, Any]:
    forward = _operator(ufunc)

    def in_place(self: Tracer, other: Any) -> Any:
        return forward(self, other) if self.is_scalar else ufunc(self, other, out=self)

    return forward, _operator(ufunc, swapped=True), in_place


def _method(function: Callable[..., Any]) -> Any:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _on_value(function: Callable[..., Any], refusal: Callable[[], str]) -> Any:
    return lambda self, *args: function(self.known(refusal), *args)


class Tracer(Traced):
    __slots__ = (
        *("_before_write", "_seen", "_tensor", "is_scalar", "is_spoilt", "layout", "scope"),
        *("twins", "weak", "window"),
    )

    def __init__(
        self,
        tensor: Tensor,
        layout: Layout = Layout.DENSE,
        *,
        is_scalar: bool = False,
        before_write: Callable[[], None] | None = None,
        window: Window | None = None,
    ) -> None:
        self.tracing = active_trace()
        self._tensor = tensor
        self.layout = layout
        self.is_scalar = is_scalar and not tensor.rank
        """Whether NumPy would give a scalar here, which is immutable, and not a 0-d array."""
        self.weak = False
        """Whether it is a Python number: an argument that is differentiated, or a loop's state."""
        self.scope = self.tracing.scope
        """The body of a loop or branch in which it has its present value."""
        self.twins: list[Tracer] = []
        """Arrays that it may be, depending on data. A write to one spoils the others."""
        self.is_spoilt = False
        self._before_write = before_write
        """Given for memory that is not a temporary's. It raises if that cannot be written to."""
        self.window = window
        self._seen = window.source.tensor if window else None

    @property
    def tensor(self) -> Tensor:
        """Its value at this point of the function."""
        scope = self.require_active().scope
        if self.is_spoilt or self.scope.is_closed:
            raise self.tracing.refuse(hints.ambiguous())
        if self.window:
            if (source := self.window.source.tensor) is not self._seen:
                self._tensor, self._seen = self.window.read(source), source
        elif self.scope is not scope and not self.is_scalar:
            scope.borrow(self)
        return self._tensor

    @property
    def root(self) -> Tracer:
        """The array that owns its memory."""
        return self.window.source.root if self.window else self

    def exchange(self, tensor: Tensor, scope: Scope) -> Tensor:
        """Move into or out of a body, and give the value that it had."""
        old, self._tensor, self.scope = self._tensor, tensor, scope
        return old

    def spoil(self) -> None:
        if not self.is_spoilt and not self.scope.is_closed:
            if self.scope is not self.tracing.scope:
                self.tracing.scope.borrow(self)
            self.is_spoilt = True

    def assign(self, tensor: Tensor) -> None:
        if self._before_write:
            self._before_write()
        if self.is_scalar:
            raise unsupported("a NumPy scalar cannot be written to. Assign to its name instead.")
        if self.window:
            source = self.window.source
            source.assign(self.window.write(source.tensor, tensor))
            # What is written in place is read back, so that the next write builds on this one.
            self._seen = source.tensor if self.is_temporary() else None
        else:
            _ = self.tensor  # So that the body in hand knows of the write.
            for twin in self.twins:
                twin.spoil()
        self._tensor = tensor

    def is_temporary(self) -> bool:
        return not self._before_write and (not self.window or self.window.source.is_temporary())

    def known(self, refusal: Callable[[], str]) -> Array:
        """Its value in this call, which Python can have unless it comes from an argument."""
        trace = self.require_active()
        value = trace.known_value(self.tensor, as_text=refusal is hints.text)
        if value is None:
            raise trace.refuse(refusal())
        return value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` in the user's code takes the branch that it takes untraced."""
        if self.weak:
            return _PYTHON_TYPES[self.dtype.kind]
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._tensor.dtype.numpy

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_size, self._tensor.shape))

    @shape.setter
    def shape(self, shape: Any) -> None:
        raise unsupported("an array's shape cannot be set under tw.jit. Write x = x.reshape(...).")

    ndim = property(lambda self: self._tensor.rank)
    size = property(lambda self: from_size(self._tensor.size))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: from_size(self._tensor.nbytes))
    device = "cpu"
    T = property(np.transpose)
    mT = property(np.matrix_transpose)
    real = property(np.real, lambda self, value: np.real(self).__setitem__(..., value))
    imag = property(np.imag, lambda self, value: np.imag(self).__setitem__(..., value))

    def __repr__(self) -> str:
        return repr(self._shown()) if self.tracing.running else f"<traced {self._tensor.type}>"

    def __str__(self) -> str:
        return str(self._shown()) if self.tracing.running else repr(self)

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec) if self.tracing.running else repr(self)

    def _shown(self) -> Any:
        value = self.known(hints.text)
        return value.item() if self.weak else value[()] if self.is_scalar else value

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __getitem__(self, key: Any) -> Any:
        return self.run(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.run(operator.setitem, self, key, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.known(hints.conversion), dtype, copy=copy)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return np

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        if name in ("tofile", "dump", "resize", "setflags", "base", "flags", "strides", "ctypes"):
            raise self.tracing.refuse(hints.missing(f"ndarray.{name}"), Impure)
        return getattr(self.known(lambda: hints.missing(f"ndarray.{name}")), name)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self if self.is_scalar else np.copy(self)

    def __pow__(self, exponent: Any) -> Any:
        """NumPy turns `** 2` into `square`, whose dtype for bools is not that of `power`."""
        squares = (
            self.dtype == np.bool_
            and not self.is_scalar
            and exponent.__class__ is int
            and exponent == 2
        )
        return np.square(self) if squares else self._power(exponent)

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            return self.run(Number, int, [np.round(self)])
        return round(self._shown(), digits) if self.weak else np.round(self, digits)

    def astype(
        self: Any, dtype: Any, order: Any = "K", casting: Any = "unsafe", **options: Any
    ) -> Any:
        np.empty(0, self.dtype).astype(dtype, order, casting, **options)
        converted = np.array(self, dtype, copy=options.get("copy", True), order=order, like=self)
        return converted[()] if self.is_scalar else converted

    def copy(self, order: Any = "C") -> Any:
        return self if self.is_scalar else np.copy(self, order)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Any:
        return np.copy(np.ravel(self, order))

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return np.clip(self, min, max, **options)

    def item(self, *index: Any) -> Any:
        if index or self.tensor.size != 1 or self.dtype.kind not in "bif":
            return self.known(hints.conversion).item(*index)
        return self.run(Number, _PYTHON_TYPES[self.dtype.kind], [self.reshape(())])

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    def view(self, dtype: Any = None) -> Any:
        return self.run(np.ndarray.view, self, dtype)

    __copy__ = __deepcopy__
    __hash__ = _on_value(lambda x: hash(x[()]), hints.conversion)
    __bool__ = _on_value(bool, hints.branch)
    __int__, __float__ = _on_value(int, hints.conversion), _on_value(float, hints.conversion)
    __complex__ = _on_value(complex, hints.conversion)
    __index__ = _on_value(operator.index, hints.conversion)
    tolist = _on_value(np.ndarray.tolist, hints.conversion)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    _power, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __divmod__, __rdivmod__ = _operator(np.divmod), _operator(np.divmod, swapped=True)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    sum, prod, mean = _method(np.sum), _method(np.prod), _method(np.mean)
    var, std, max, min = _method(np.var), _method(np.std), _method(np.max), _method(np.min)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    any, all = _method(np.any), _method(np.all)
    cumsum, cumprod, argsort = _method(np.cumsum), _method(np.cumprod), _method(np.argsort)
    dot, round, take = _method(np.dot), _method(np.round), _method(np.take)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    repeat, diagonal, trace = _method(np.repeat), _method(np.diagonal), _method(np.trace)
    searchsorted, put = _method(np.searchsorted), _method(np.put)
    nonzero = _method(np.nonzero)
    compress = _method(
        lambda self, condition, *args, **kw: np.compress(condition, self, *args, **kw)
    )
    conj = conjugate = _method(np.conjugate)
