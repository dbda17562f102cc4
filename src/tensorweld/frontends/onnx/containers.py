"""A graph's strings, sequences, optionals and maps as the tensors that cross its border."""

from collections.abc import Mapping
from itertools import count, takewhile

import numpy as np

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.border import ABSENT, companion, form_of, item_name
from tensorweld.frontends.onnx.context import (
    Entries,
    Stacked,
    Strings,
    TensorList,
    Value,
    Zipped,
    as_strings,
)
from tensorweld.frontends.onnx.known import sizes_tensor
from tensorweld.frontends.onnx.source import Declared, SourceGraph, SourceModel
from tensorweld.frontends.signature import Spec
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import views


def declared_spec(x: Declared, graph: SourceGraph) -> Spec:
    named = (f"{x.name}_dim{axis}" if s is None else s for axis, s in enumerate(x.shape or ()))
    shape = None if x.shape is None else tuple(named)
    if not (form := form_of(x.foreign_type)):
        return Spec(x.name, x.dtype and x.dtype.numpy, shape)
    keys = _zipped_keys(x.name, graph) if form.kind == "maps" else ()
    return Spec(x.name, form.dtype, shape if form.kind == "tensor" else None, x.foreign_type, keys)


def can_cross(x: Declared, graph: SourceGraph, is_input: bool) -> bool:
    """For an input or output that is not a tensor of our dtypes."""
    if not (form := form_of(x.foreign_type)):
        return False
    if form.kind == "maps":
        return not is_input and bool(_zipped_keys(x.name, graph))
    return is_input or form.kind != "map"


def _zipped_keys(name: str, graph: SourceGraph) -> tuple[int | str, ...]:
    for node in reversed(graph.nodes):
        if name in node.outputs and node.op_type == "Identity" and node.inputs:
            name = node.inputs[0]
        elif name in node.outputs and node.op_type == "ZipMap":
            lists = (x.value for x in node.attributes.values() if type(x.value) is tuple)
            return next(filter(None, lists), ())
    return ()


def input_value(x: Declared, tensors: Mapping[str, Tensor]) -> Value:
    if not (form := form_of(x.foreign_type)) or x.name not in tensors:
        return tensors.get(x.name)
    if form.kind == "sequence":
        names = takewhile(tensors.__contains__, (item_name(x.name, n) for n in count()))
        return TensorList(tuple(tensors[name] for name in names))
    values = tensors[x.name] if form.element else Strings(tensors[x.name])
    if form.kind == "tensor":
        return values
    keys = tensors[companion(x.name)]
    return Entries(Strings(keys) if form.string_keys else keys, values)


def output_values(x: Declared, value: Value, model: SourceModel) -> dict[str, Tensor]:
    """The graph's outputs for one of the model's."""
    form = form_of(x.foreign_type)
    match form and form.kind, as_strings(value, model) or value:
        case None, Tensor() as tensor:
            return {x.name: _of_dtype(x.name, tensor, x.dtype)}
        case None, _:
            raise UnsupportedError(f"The output {x.name!r} is not a tensor of our dtypes.")
        case "tensor", Strings(codes) if form and not form.element:
            return {x.name: codes}
        case "maps", Zipped(scores):
            return {x.name: scores}
        case "tensor", Tensor() as tensor if form and form.is_optional:
            return _end_to_end(x.name, (tensor,), form.stored)
        case "sequence", TensorList(items) if form:
            return _end_to_end(x.name, items, form.stored)
        case "sequence", Stacked() as sequence if form:
            return _rows_end_to_end(x.name, sequence.blocks, form.stored)
        case _, None if form and form.is_optional:
            return _end_to_end(x.name, (), form.stored) | {companion(x.name): constant([ABSENT])}
    raise ModelError(
        f"The output {x.name!r} is declared as {x.foreign_type}, but the graph makes another type."
    )


def _of_dtype(name: str, x: Tensor, dtype: DType | None) -> Tensor:
    if dtype not in (None, x.dtype):
        raise ModelError(
            f"The output {name!r} is declared as {dtype}, but the graph makes it {x.dtype}."
        )
    return x


def _end_to_end(name: str, items: tuple[Tensor, ...], dtype: DType) -> dict[str, Tensor]:
    parts = [views.reshape(_of_dtype(name, x, dtype), [x.size]) for x in items]
    return {
        name: views.concat(parts, 0) if parts else constant(np.empty(0, dtype.numpy)),
        companion(name): sizes_tensor([size for x in items for size in (x.rank, *x.shape)]),
    }


def _rows_end_to_end(name: str, blocks: tuple[Tensor, ...], dtype: DType) -> dict[str, Tensor]:
    shapes = [
        views.broadcast_to(sizes_tensor([x.rank - 1, *x.shape[1:]]), (x.shape[0], x.rank))
        for x in blocks
    ]
    numbers = _end_to_end(name, tuple(shapes), DType.INT64)[name]
    return _end_to_end(name, blocks, dtype) | {companion(name): numbers}
