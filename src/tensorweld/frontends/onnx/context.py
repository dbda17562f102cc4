"""A node as an operator's converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.demands import Demands
from tensorweld.frontends.onnx.source import (
    Attribute,
    Nibbles,
    SourceGraph,
    SourceModel,
    SourceNode,
)
from tensorweld.frontends.onnx.weights import dtype_of
from tensorweld.ir.dtype import REAL, Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.size import Size
from tensorweld.ops import maps, views


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence, whose length is known at import."""

    items: tuple[Tensor, ...]


@dataclass(frozen=True)
class Stacked:
    """An ONNX sequence of tensors of one type, whose length may be known only as the model runs."""

    blocks: tuple[Tensor, ...]
    """Its items are their rows, in order."""
    is_tail: bool = False
    """These are only what one trip of a loop appends, so they cannot be read."""

    @staticmethod
    def of(sequence: TensorList | Stacked) -> Stacked:
        if isinstance(sequence, Stacked):
            return sequence
        return Stacked(tuple(views.expand_dims(x, [0]) for x in sequence.items))

    @property
    def is_regular(self) -> bool:
        return len({(x.dtype, x.shape[1:]) for x in self.blocks}) == 1

    def whole(self) -> Tensor:
        if self.is_tail or not self.is_regular:
            raise UnsupportedError("a sequence of unequal shapes, whose length depends on data")
        return views.concat(self.blocks, 0)


@dataclass(frozen=True)
class Unrounded:
    """A result that the file declares as a 16-bit float. Operators read it in float32."""

    wide: Tensor
    rounded: Tensor


@dataclass(frozen=True)
class Strings:
    """A tensor of strings, as their codes in `SourceModel.strings`. Others have higher codes."""

    codes: Tensor


@dataclass(frozen=True)
class Entries:
    """An ONNX map, as two vectors."""

    keys: Tensor | Strings
    values: Tensor | Strings


@dataclass(frozen=True)
class Zipped:
    """The rows that ZipMap makes maps of. Only the border does that."""

    scores: Tensor


Value: TypeAlias = (
    "Tensor | Unrounded | TensorList | Stacked | Strings | Entries | Zipped | Array | Nibbles"
    " | None"
)
"""An array is a constant of a type that is not among our dtypes, such as int4."""

_REQUIRED: Any = object()
_DTYPES = {str(dtype): dtype for dtype in REAL}


def as_value(array: Array | Nibbles, name: str = "") -> Value:
    if isinstance(array, Nibbles):
        return array
    dtype = _DTYPES.get(array.dtype.name)
    return constant(array, dtype, name) if dtype else array


def as_strings(value: Value, model: SourceModel) -> Strings | None:
    if isinstance(value, np.ndarray) and value.dtype == object:
        codes = np.array([model.strings[item] for item in value.flat], np.int64)
        return Strings(constant(codes.reshape(value.shape)))
    return value if isinstance(value, Strings) else None


def as_declared(value: Value) -> Value:
    return value.rounded if isinstance(value, Unrounded) else value


def tensors(values: Sequence[Value]) -> list[Tensor]:
    found = [x for x in map(as_declared, values) if isinstance(x, Tensor)]
    if len(found) < len(values):
        raise UnsupportedError("a sequence, an optional or strings where data decides what runs")
    return found


class Surroundings(Protocol):
    """What a converter may ask of the importer."""

    @property
    def model(self) -> SourceModel: ...
    @property
    def demands(self) -> Demands: ...
    def apply(self, graph: SourceGraph, operands: Sequence[Value]) -> list[Value]: ...
    def attempt(self, build: Callable[[], Sequence[Value]]) -> Sequence[Value] | None: ...
    def expand(self, node: OnnxNode) -> list[Value]: ...
    def simplified(self, x: Tensor) -> Tensor: ...


@dataclass
class OnnxNode:
    """Inputs are taken by position. A fault in the file is a `ModelError`, which needs no more
    than the cause: the importer adds the node. An `UnsupportedError` names just what is missing.
    """

    source: SourceNode
    opset: int
    """The version of the node's domain."""
    attributes: Mapping[str, Attribute]
    operands: Sequence[Value]
    scope: Surroundings

    @property
    def op_type(self) -> str:
        return self.source.op_type

    @property
    def output_count(self) -> int:
        return len(self.source.outputs)

    def has_output(self, position: int) -> bool:
        return position < self.output_count and bool(self.source.outputs[position])

    def attr(self, name: str, default: Any = _REQUIRED) -> Any:
        """An int, float or str, a tuple of them, or an array."""
        if name in self.attributes:
            return self.attributes[name].value
        if default is _REQUIRED:
            raise ModelError(f"it needs the attribute {name!r}")
        return default

    def choice(self, name: str, *options: str) -> str:
        """A text attribute that must be one of `options`, of which the first is the default."""
        chosen: str = self.attr(name, options[0])
        if chosen not in options:
            raise ModelError(f"its {name} is {chosen!r}, which is not one of {options}")
        return chosen

    def dtype_attr(self, name: str, default: DType | None = None) -> DType:
        """An attribute that names an element type."""
        code = self.attr(name, 0) if default else self.attr(name)
        return default if default and not code else dtype_of(code)

    def refuse_flags(self, *names: str) -> None:
        """Attributes that turn on something that is not implemented."""
        for name in names:
            if self.attr(name, 0) not in (0, "NONE"):
                raise UnsupportedError(f"the attribute {name}")

    def has_input(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    def input(self, position: int) -> Tensor:
        """An input to compute with, so float32 in place of a 16-bit float."""
        x, value = self.declared(position), self.operands[position]
        if isinstance(value, Unrounded):
            return value.wide
        return x if x.dtype.widened is x.dtype else self.scope.simplified(maps.widen(x))

    def declared(self, position: int) -> Tensor:
        """An input in the type that the file gives it, for an operator that depends on that."""
        if not self.has_input(position):
            raise ModelError(f"its input {position} is missing")
        value = as_declared(self.operands[position])
        if (raw := self.foreign(position)) is not None:
            raise UnsupportedError(f"the element type {raw.dtype}")
        if isinstance(value, Strings):
            raise UnsupportedError("the element type string")
        if not isinstance(value, Tensor):
            raise ModelError(f"its input {position} is a sequence or a map, not a tensor")
        return value

    def strings(self, position: int) -> Strings | None:
        """The input, if it holds strings."""
        given = self.has_input(position)
        return as_strings(self.operands[position], self.scope.model) if given else None

    def foreign(self, position: int) -> Array | None:
        """The input, if it is a constant of a type that is not among our dtypes."""
        value = self.operands[position] if self.has_input(position) else None
        if isinstance(value, Nibbles):
            return value.expanded()
        return value if isinstance(value, np.ndarray) else None

    def optional(self, position: int) -> Tensor | None:
        return self.input(position) if self.has_input(position) else None

    def scalar(self, position: int) -> Tensor:
        """An input of one element, without its axes."""
        return views.reshape(self.input(position), ())

    @property
    def inputs(self) -> list[Tensor]:
        return [self.input(position) for position in range(len(self.operands))]

    def value(self, position: int) -> Array:
        """An input's numbers, now. The plan is specialised on whatever inputs they come from.

        This also reads constants of types that are not our dtypes.
        """
        if (raw := self.foreign(position)) is not None:
            return raw
        return self.scope.demands.value(self.input(position))

    def ints(self, position: int) -> tuple[int, ...]:
        """`value`, flat, for axes and the like."""
        value = self.value(position)
        if value.dtype.kind not in "iu":
            raise ModelError(f"its input {position} must hold integers, not {value.dtype}")
        return tuple(value.ravel().tolist())

    def sizes(self, position: int, signed: bool = False) -> tuple[Size, ...]:
        """A small integer input as sizes, which may be symbolic.

        An element that depends on data gets a new symbol, and must not be negative unless `signed`.
        """
        return self.scope.demands.sizes(self.input(position), signed)

    def literal(self, size: Size) -> int:
        """A size that has to be a number. The plan is specialised on the symbols in it."""
        return self.scope.demands.literal(size)

    def axes(self, position: int, name: str = "axes") -> tuple[int, ...] | None:
        """A list that was an attribute in old opsets, and is an optional input in new ones."""
        return self.ints(position) if self.has_input(position) else self.attr(name, None)

    def expand(self) -> list[Value]:
        """The node's results by the function body that ONNX defines for its operator."""
        return self.scope.expand(self)
