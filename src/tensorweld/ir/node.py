"""Tensors, the nodes that compute them, and the record that defines an operation.

All three are immutable. Calling an `Op` on tensors makes a node, so there is no builder object.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorweld.errors import ModelError
from tensorweld.ir.checks import Check, collecting_checks
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.provenance import PROVENANCE, Provenance
from tensorweld.ir.size import Poly, Shape, Size, product, symbol


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Kind(Enum):
    """How an operation's result depends on its operands."""

    MAP = auto()
    """Each element from the same element of each operand, with NumPy's broadcasting."""
    VIEW = auto()
    """Each element is an element of an operand, or a function of its own position."""
    GATHER = auto()
    REDUCE = auto()
    CONTRACT = auto()
    ORDERED = auto()
    """Scans, sorts and scatters, whose elements cannot be computed one by one."""
    REGION = auto()
    """A subgraph that is compiled on its own."""
    HOST = auto()
    """Run by Python between kernels, through its NumPy meaning."""


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A primitive. Each rule also takes the node's attributes, as keywords.

    infer(*operands) -> TensorType, or a list of them
    reference(*arrays) -> an array, or a list; sizes arrive as ints and graphs as functions
    lower(index, *operands) -> the element at `index`, as an `Expr` or a stage body
    vjp(grad, result, *operands) -> a gradient or None for each operand, broadcasts not undone
    """

    name: str
    kind: Kind
    infer: Callable[..., TensorType | list[TensorType]]
    reference: Callable[..., Any]
    lower: Callable[..., Any] | None = None
    vjp: Callable[..., Sequence[Tensor | None]] | None = None
    cost: int = 0
    """Vector instructions for each element, roughly."""

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Operand, **attrs: Any) -> Tensor:
        [result] = self.apply(*operands, **attrs)
        return result

    def apply(self, *operands: Operand, **attrs: Any) -> tuple[Tensor, ...]:
        """Make a node. Numbers and sizes take the dtype of the last tensor among the operands."""
        like = next((x.dtype for x in reversed(operands) if isinstance(x, Tensor)), None)
        inputs = tuple([as_tensor(x, like) for x in operands])
        with collecting_checks() as checks:
            try:
                types = self.infer(*inputs, **attrs)
            except ModelError as error:
                given = ", ".join(str(x.type) for x in inputs)
                raise ModelError(f"{self.name}({given}): {error}") from None
        types = types if isinstance(types, list) else [types]
        node = Node(self, inputs, attrs, types, tuple(checks), PROVENANCE.get())
        node.typed_for = inputs
        return node.outputs


PRIMITIVES: dict[str, Op] = {}


def primitive(op: Op) -> Op:
    """Make an op known by its name, to Python's operators and to saved graphs."""
    assert op.name not in PRIMITIVES, op.name
    PRIMITIVES[op.name] = op
    return op


_serials = itertools.count()


def next_serial() -> int:
    """Every node that is made from now on has a greater one."""
    return next(_serials)


class Node:
    """One operation. A node is younger than its inputs, so age is a topological order."""

    __slots__ = ("attrs", "checks", "inputs", "op", "outputs", "provenance", "serial", "typed_for")

    def __init__(
        self,
        op: Op,
        inputs: tuple[Tensor, ...],
        attrs: Mapping[str, Any],
        types: Sequence[TensorType],
        checks: tuple[Check, ...],
        provenance: Provenance,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.outputs = tuple([Tensor(type, node=self) for type in types])
        self.checks = checks
        self.provenance = provenance
        self.serial = next(_serials)
        self.typed_for: tuple[Tensor, ...] | None = None
        """The inputs for which its types are known to be right, which spares the verifier."""

    def __repr__(self) -> str:
        return f"<{self.op.name} at {self.origin!r}>"

    @property
    def origin(self) -> str:
        return self.provenance.origin

    @property
    def made_by(self) -> str:
        return self.provenance.made_by

    @property
    def output(self) -> Tensor:
        [only] = self.outputs
        return only

    def with_inputs(self, inputs: Sequence[Tensor]) -> Node:
        """The same operation on other tensors of the same types."""
        types = [output.type for output in self.outputs]
        node = Node(self.op, tuple(inputs), self.attrs, types, self.checks, self.provenance)
        if self.typed_for is not None and [x.type for x in inputs] == [
            x.type for x in self.typed_for
        ]:
            node.typed_for = node.inputs
        return node


def _operator(name: str, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return PRIMITIVES[name](other, self) if swapped else PRIMITIVES[name](self, other)

    return method


class Tensor:
    """A value in a graph: a node's result, a constant, or else an input.

    Operators never promote dtypes, and `==` is identity, so that tensors can be keys.
    """

    __slots__ = ("dtype", "name", "node", "shape", "type", "value")
    __array_ufunc__ = None

    def __init__(
        self,
        type: TensorType,
        *,
        node: Node | None = None,
        value: Array | None = None,
        name: str = "",
    ) -> None:
        self.type = type
        self.dtype, self.shape = type
        self.node = node
        self.value = value
        self.name = name

    def __repr__(self) -> str:
        return f"<tensor {self.type}>"

    def __bool__(self) -> bool:
        raise TypeError("A graph's tensor has no truth value until the graph runs.")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def scalar(self) -> float | int | None:
        """The value of a constant that holds one real number."""
        if self.value is None or self.value.size != 1 or self.dtype.is_complex:
            return None
        return float(self.value.item()) if self.dtype.is_float else int(self.value.item())

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)
    __matmul__ = _operator("matmul")

    def __neg__(self) -> Tensor:
        return PRIMITIVES["neg"](self)

    def __invert__(self) -> Tensor:
        return PRIMITIVES["not"](self)


Operand: TypeAlias = Tensor | int | float | Poly


def placeholder(name: str, dtype: DType | DTypeLike, shape: Sequence[Size | str]) -> Tensor:
    """An input of a graph. A string in its shape names a size."""
    sizes = tuple(symbol(size) if isinstance(size, str) else size for size in shape)
    return Tensor(TensorType(DType.of(dtype), sizes), name=name)


def constant(value: ArrayLike, dtype: DType | None = None, name: str = "") -> Tensor:
    """A frozen array. It is not copied, so whoever gives it must leave it unchanged."""
    dtype = dtype or DType.of(np.asarray(value).dtype)
    with np.errstate(over="ignore"):
        array = np.asarray(value, dtype.numpy)
    return Tensor(TensorType(dtype, array.shape), value=array, name=name)


def as_tensor(operand: Operand, dtype: DType | None) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, Poly):
        size = PRIMITIVES["size"](size=operand)
        return size if dtype in (None, DType.INT64) else PRIMITIVES["cast"](size, dtype=dtype)
    if isinstance(operand, float) and dtype and not dtype.is_inexact and not operand.is_integer():
        raise ModelError(f"{operand} is not a value of {dtype}; cast the tensor first")
    return constant(operand, dtype)
