"""What ONNX itself says of its operators: their signatures and their function bodies."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode, Value
from tensorweld.frontends.onnx.loader import load_attribute, load_function
from tensorweld.frontends.onnx.source import SourceFunction
from tensorweld.frontends.onnx.weights import WeightReader, code_of
from tensorweld.ir.node import Tensor

OLDEST_OPSET = 7


@lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    known = not domain and onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if known else None


def has_body(schema: OpSchema | None) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))  # type: ignore[attr-defined]


def is_outdated(op_type: str, opset: int) -> bool:
    """Whether an operator meant something else before the oldest opset that is supported."""
    oldest = schema_of("", op_type, OLDEST_OPSET)
    return oldest is not None and opset < oldest.since_version


@lru_cache(maxsize=4096)
def _signature(schema: OpSchema) -> tuple[Mapping[str, int], range, range]:
    kinds = {name: int(a.type) for name, a in schema.attributes.items()}  # type: ignore[call-overload]
    inputs = range(schema.min_input, schema.max_input + 1)
    return kinds, inputs, range(schema.min_output, schema.max_output + 1)


def check_signature(node: OnnxNode) -> None:
    """Refuse attributes of the wrong type, so that converters can trust what they read."""
    schema = schema_of(node.source.domain, node.op_type, node.opset)
    if schema is None:
        return
    kinds, inputs, outputs = _signature(schema)
    if len(node.operands) not in inputs or node.output_count not in outputs:
        raise ModelError(
            f"it cannot have {len(node.operands)} inputs and {node.output_count} outputs "
            f"in opset {node.opset}"
        )
    for name, attribute in node.attributes.items():
        if name.startswith("__"):  # ONNX leaves such names to tools.
            continue
        if name not in kinds:
            raise ModelError(f"it has no attribute {name!r} in opset {node.opset}")
        if attribute.kind != kinds[name]:
            wanted = onnx.AttributeProto.AttributeType.Name(kinds[name]).lower()
            raise ModelError(f"its attribute {name!r} must be of type {wanted}")


def body_of(node: OnnxNode) -> SourceFunction:
    """The function that ONNX defines this node's operator as."""
    schema = schema_of(node.source.domain, node.op_type, node.opset)
    if schema is None or not has_body(schema):
        raise UnsupportedError("this form of it")
    for name, attribute in schema.attributes.items():
        if attribute.required:
            node.attr(name)
    if schema.has_function:  # type: ignore[attr-defined]
        version = _nearest(schema.function_opset_versions, node.opset)  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        version = _nearest(schema.context_dependent_function_opset_versions, node.opset)  # type: ignore[attr-defined]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version,
            _node_proto(node).SerializeToString(),
            [_type_proto(value).SerializeToString() for value in node.operands],
        )
    if not data:
        raise ModelError("ONNX defines no meaning for these attributes and input types")
    weights = WeightReader(None)
    function = load_function(FunctionProto.FromString(data), weights)
    defaults = {
        name: load_attribute(attribute.default_value, weights)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    return SourceFunction(function.body, {"": version, **function.opsets}, defaults)


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _node_proto(node: OnnxNode) -> NodeProto:
    inputs = [f"x{n}" if node.has_input(n) else "" for n in range(len(node.operands))]
    proto = helper.make_node(node.op_type, inputs, node.source.outputs)
    for name, (kind, value, _) in node.attributes.items():
        plain = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        proto.attribute.append(helper.make_attribute(name, plain, attr_type=kind))
    return proto


def _type_proto(value: Value) -> TypeProto:
    if value is None:
        return TypeProto()
    if not isinstance(value, Tensor):
        raise UnsupportedError("an input that is a sequence, or not of a supported element type")
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_type_proto(code_of(value.dtype), shape)
