"""Inputs, outputs and element types, spelled as ONNX Runtime spells them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorweld.concurrency import cached_property
from tensorweld.frontends.signature import Spec
from tensorweld.ir.dtype import DType
from tensorweld.model import Model
from tensorweld.onnx.errors import NotSupported


class ElementType(NamedTuple):
    code: int
    """As in ONNX's `TensorProto`."""
    name: str
    numpy_name: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object) if self.name == "string" else DType(self.numpy_name).numpy


_CODES = {"uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9}
_CODES |= {"float16": 10, "uint32": 12, "uint64": 13, "bfloat16": 16}
_TYPES = [
    ElementType(1, "float", "float32"),
    ElementType(8, "string", "object"),
    ElementType(11, "double", "float64"),
    *(ElementType(code, name, name) for name, code in _CODES.items()),
]
_BY_SPELLING: dict[Any, ElementType] = {
    key: x for x in _TYPES for key in (x.code, f"tensor({x.name})", x.numpy_name)
}


def element_type(spelling: Any) -> ElementType:
    """From ONNX's code, a name such as "tensor(float)", or anything that NumPy takes as a dtype."""
    if spelling not in _BY_SPELLING:
        is_known = isinstance(spelling, type | np.dtype)
        name = np.dtype(spelling).name if is_known else str(spelling)
        if (found := _BY_SPELLING.get("object" if name.startswith("str") else name)) is None:
            raise NotSupported(f"The element type {name} is not supported.")
        return found if name.startswith("str") else _BY_SPELLING.setdefault(spelling, found)
    return _BY_SPELLING[spelling]


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` is such as "tensor(float)", and an unnamed size is None."""

    name: str
    type: str
    shape: list[int | str | None]


class Description:
    """Clients ask for these at every call, so each is worked out once."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def inputs(self) -> list[NodeArg]:
        return [_input(x) for x in self._model.inputs]

    @cached_property
    def overridable(self) -> list[NodeArg]:
        return [_input(x) for x in self._model._dispatcher.overridable()]

    @cached_property
    def outputs(self) -> list[NodeArg]:
        """Only names from the file are given, and never our formulas."""
        named = {size for x in self.inputs for size in x.shape}
        return [
            _node_arg(x, lambda size: size in named or size in self._named_in_outputs)
            for x in self._model.outputs
        ]

    @cached_property
    def _named_in_outputs(self) -> Collection[object]:
        declared = self._model._dispatcher.onnx_program().model.graph.outputs
        return {size for x in declared for size in x.shape or ()}


def _input(spec: Spec) -> NodeArg:
    made_up = [f"{spec.name}_dim{axis}" for axis in range(len(spec.shape or ()))]
    return _node_arg(spec, lambda size: size not in made_up)


def _node_arg(spec: Spec, is_named: Callable[[str], bool]) -> NodeArg:
    element = "undefined" if spec.dtype is None or spec.type else element_type(spec.dtype).name
    shape = [s if isinstance(s, int) or is_named(s) else None for s in spec.shape or ()]
    return NodeArg(spec.name, spec.type or f"tensor({element})", shape)
