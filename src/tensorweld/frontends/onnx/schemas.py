"""What ONNX itself says of its operators: their signatures and their function bodies."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper, numpy_helper
from onnx.defs import OpSchema

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.frontends.onnx.context import OnnxNode, Value, as_declared
from tensorweld.frontends.onnx.loader import load_attribute, load_function
from tensorweld.frontends.onnx.microsoft import SIGNATURES
from tensorweld.frontends.onnx.source import ML, SourceFunction
from tensorweld.frontends.onnx.weights import WeightReader, code_of
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor

OLDEST_OPSET = 7


@lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    known = domain in ("", ML) and onnx.defs.has(op_type, opset, domain)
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
    """Refuse what a converter would overlook, or could not trust when it reads it."""
    schema = schema_of(node.source.domain, node.op_type, node.opset)
    if schema:
        kinds, inputs, outputs = _signature(schema)
        if len(node.operands) not in inputs or node.output_count not in outputs:
            raise ModelError(
                f"it cannot have {len(node.operands)} inputs and {node.output_count} outputs "
                f"in opset {node.opset}"
            )
    elif signature := SIGNATURES.get(node.op_type):
        kinds = signature.attributes
        for position in filter(node.has_input, range(signature.inputs, len(node.operands))):
            raise UnsupportedError(f"its input {position}")
        for position in filter(node.has_output, range(signature.outputs, node.output_count)):
            raise UnsupportedError(f"its output {position}")
    else:
        return
    for name, attribute in node.attributes.items():
        if name.startswith("__"):  # ONNX leaves such names to tools.
            continue
        if name not in kinds:
            if schema:
                raise ModelError(f"it has no attribute {name!r} in opset {node.opset}")
            raise UnsupportedError(f"the attribute {name}")
        if attribute.kind != kinds[name]:
            wanted = onnx.AttributeProto.AttributeType.Name(kinds[name]).lower()
            raise ModelError(f"its attribute {name!r} must be of type {wanted}")


def half_results(node: OnnxNode) -> dict[int, DType]:
    """The results that take a 16-bit float type from the node's inputs, by position."""
    dtypes = {
        n: x.dtype for n, x in enumerate(map(as_declared, node.operands)) if isinstance(x, Tensor)
    }
    halves = {n: dtype for n, dtype in dtypes.items() if dtype.widened is not dtype}
    if not halves:
        return {}
    results = range(node.output_count)
    if schema := schema_of(node.source.domain, node.op_type, node.opset):
        # A type that only an absent input would give is that of the first input.
        givers = {x.type_str: 0 for x in schema.inputs if x.is_homogeneous}
        for n in reversed(dtypes):
            if (name := _type_name(schema.inputs, n)) in givers:
                givers[name] = n
        for n, dtype in dtypes.items():
            other = dtypes[givers.get(_type_name(schema.inputs, n), n)]
            if other is not dtype and other.widened is dtype.widened:
                raise ModelError(f"its inputs of {other} and {dtype} must have one type")
        like = {n: givers.get(_type_name(schema.outputs, n)) for n in results}
    elif signature := SIGNATURES.get(node.op_type):
        like = {n: signature.typed_like for n in results if n not in signature.statistics}
    else:
        raise UnsupportedError(f"16-bit floats in opset {node.opset}")
    return {n: halves[giver] for n, giver in like.items() if giver in halves}


def _type_name(formals: Sequence[OpSchema.FormalParameter], position: int) -> str:
    """The last one stands for all the rest."""
    return formals[min(position, len(formals) - 1)].type_str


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
