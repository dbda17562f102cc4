"""From a file, bytes or a ModelProto to a `SourceModel`, refusing what is not well formed."""

import copy
import heapq
import io
from collections.abc import Iterable, Sequence, Sized
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.formats.fingerprints import SourceFiles
from tensorweld.frontends.onnx import spilling
from tensorweld.frontends.onnx.editing import override
from tensorweld.frontends.onnx.overrides import NO_OVERRIDES, Overrides
from tensorweld.frontends.onnx.source import (
    Attribute,
    Declared,
    Metadata,
    NotOnnx,
    SourceFunction,
    SourceGraph,
    SourceModel,
    SourceNode,
)
from tensorweld.frontends.onnx.weights import Fetch, WeightReader, own_dtype, type_name
from tensorweld.limits import MOST_NODES


def load_model(
    source: Path | bytes | ModelProto,
    fetch: Fetch | None = None,
    files: SourceFiles | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> SourceModel:
    """The result depends on no file. `files` notes those that it was read from."""
    weights = WeightReader(overrides.folder_for(source), fetch, files)
    proto = source if isinstance(source, ModelProto) else _parse(source, weights)
    if not proto.HasField("graph") or not proto.opset_import:
        lacking = "opset" if proto.HasField("graph") else "graph"
        raise NotOnnx(
            f"{_describe(source)} is not an ONNX model, or is truncated: it has no {lacking}."
        )
    _require_few(proto.opset_import, proto.functions, proto.metadata_props)
    if overrides:
        override(proto := copy.deepcopy(proto) if proto is source else proto, overrides)
    opsets, graph = _opsets(proto.opset_import), _graph(proto.graph, weights)
    if graph.captures:
        raise ModelError(
            f"The model uses {min(graph.captures)!r}, which no input, initializer or node defines."
        )
    functions = {
        (_domain(f.domain), _text(f.name), _text(f.overload)): load_function(f, weights)
        for f in proto.functions
    }
    metadata = Metadata(
        _text(proto.producer_name),
        _text(proto.graph.name),
        _text(proto.graph.doc_string),
        _text(proto.domain),
        _text(proto.doc_string),
        proto.model_version,
        {_text(entry.key): _text(entry.value) for entry in proto.metadata_props},
    )
    return SourceModel(graph, opsets, functions, metadata)


def load_function(proto: FunctionProto, weights: WeightReader) -> SourceFunction:
    _require_few(proto.input, proto.output, proto.node, proto.attribute_proto, proto.opset_import)
    inputs, outputs = (
        [Declared(_text(name), None, None) for name in names]
        for names in (proto.input, proto.output)
    )
    body = link_graph(inputs, outputs, {}, [_node(node, weights) for node in proto.node])
    defaults = {_text(a.name): load_attribute(a, weights) for a in proto.attribute_proto}
    return SourceFunction(body, _opsets(proto.opset_import), defaults)


def load_attribute(proto: AttributeProto, weights: WeightReader) -> Attribute:
    if proto.ref_attr_name:
        return Attribute(proto.type, None, _text(proto.ref_attr_name))
    value: Any = None
    match proto.type:
        case AttributeProto.INT:
            value = proto.i
        case AttributeProto.FLOAT:
            value = proto.f
        case AttributeProto.STRING:
            value = _text(proto.s)
        case AttributeProto.INTS:
            value = tuple(proto.ints)
        case AttributeProto.FLOATS:
            value = tuple(proto.floats)
        case AttributeProto.STRINGS:
            value = tuple(map(_text, proto.strings))
        case AttributeProto.TENSOR:
            value = weights.read(proto.t)
        case AttributeProto.SPARSE_TENSOR:
            value = weights.read_sparse(proto.sparse_tensor)
        case AttributeProto.GRAPH:
            value = _graph(proto.g, weights)
    return Attribute(proto.type, value)


def _describe(source: Path | bytes | ModelProto) -> str:
    return repr(str(source)) if isinstance(source, Path) else "The data"


def _parse(source: Path | bytes, weights: WeightReader) -> ModelProto:
    try:
        with weights.files.open(source) if isinstance(source, Path) else io.BytesIO(source) as file:
            data, weights.spilled = spilling.spill_weights(file, weights.spill)
        return onnx.load_from_string(data)
    except OSError as error:
        raise ModelError(f"{_describe(source)} cannot be read: {error.strerror}.") from None
    except (DecodeError, ValueError, EOFError):
        raise NotOnnx(
            f"{_describe(source)} is not an ONNX model, or is truncated: it cannot be parsed. "
            "If it was downloaded, check that the download finished."
        ) from None


def _require_few(*lists: Sized) -> None:
    """Junk can parse as millions of empty entries, which Python would take minutes over."""
    if (count := max(map(len, lists))) > MOST_NODES:
        raise UnsupportedError(
            f"The model lists {count:,} nodes or other entries, over the limit of {MOST_NODES:,}."
        )


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    version, newest = opsets.get("", 1), onnx.defs.onnx_opset_version()
    if version > newest:
        raise UnsupportedError(
            f"The model uses opset {version}, and the newest that is known here is {newest}. "
            "Export it with an older opset, or upgrade tensorweld and onnx."
        )
    if version < 1:
        raise ModelError(f"The model asks for opset {version}, which does not exist.")
    return opsets


def _declared(proto: ValueInfoProto) -> Declared:
    name, kind = _text(proto.name), proto.type.WhichOneof("value")
    tensor = (
        proto.type.optional_type.elem_type if kind == "optional_type" else proto.type
    ).tensor_type
    dtype = own_dtype(tensor.elem_type) if kind == "tensor_type" else None
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (_text(dim.dim_param) if dim.dim_param not in ("", "?", "None", "-1") else None)
        for dim in tensor.shape.dim
    )
    is_open = not kind or (kind == "tensor_type" and not tensor.elem_type)
    foreign = "" if dtype or is_open else _spelled(proto.type)
    return Declared(name, dtype, shape if tensor.HasField("shape") else None, foreign)


def _spelled(proto: onnx.TypeProto) -> str:
    """As ONNX Runtime spells a type."""
    match kind := proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type:
            return f"tensor({type_name(proto.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_spelled(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(proto.optional_type.elem_type)})"
        case "map_type":
            return (
                f"map({type_name(proto.map_type.key_type)},{_spelled(proto.map_type.value_type)})"
            )
    return kind.removesuffix("_type") if kind else "undefined"


def _node(proto: NodeProto, weights: WeightReader) -> SourceNode:
    _require_few(proto.input, proto.output, proto.attribute)
    if not proto.op_type:
        raise ModelError(f"The node {_text(proto.name)!r} has no operator.")
    return SourceNode(
        _domain(proto.domain),
        _text(proto.op_type),
        _text(proto.overload),
        _text(proto.name),
        tuple(map(_text, proto.input)),
        tuple(map(_text, proto.output)),
        {_text(a.name): load_attribute(a, weights) for a in proto.attribute},
    )


def _graph(proto: GraphProto, weights: WeightReader) -> SourceGraph:
    _require_few(proto.input, proto.output, proto.node, proto.initializer)
    initializers = {_text(t.name): weights.read_initializer(t) for t in proto.initializer}
    initializers |= {_text(t.values.name): weights.read_sparse(t) for t in proto.sparse_initializer}
    inputs, outputs = ([_declared(x) for x in side] for side in (proto.input, proto.output))
    return link_graph(inputs, outputs, initializers, [_node(node, weights) for node in proto.node])


def link_graph(
    inputs: Sequence[Declared],
    outputs: Sequence[Declared],
    initializers: dict[str, Any],
    nodes: Sequence[SourceNode],
) -> SourceGraph:
    """Check that each name has one definition, and put the nodes in order."""
    if len({x.name for x in inputs}) != len(inputs):
        raise ModelError("The model has two inputs of one name.")
    given = {x.name for x in inputs} | initializers.keys()
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ModelError(f"The model defines {name!r} twice, once at {node.label!r}.")
            makers[name] = position
    reads = [set(node.inputs).union(*(g.captures for g in node.subgraphs)) for node in nodes]
    used = {x.name for x in outputs}.union(*reads)
    ordered = _sorted(
        nodes, [{makers[name] for name in names if name in makers} for names in reads]
    )
    captures = frozenset(used - given - makers.keys() - {""})
    return SourceGraph(tuple(inputs), tuple(outputs), initializers, ordered, captures)


def _sorted(nodes: Sequence[SourceNode], needs: list[set[int]]) -> tuple[SourceNode, ...]:
    """A topological order that departs from the file's own only where it must."""
    readers: list[list[int]] = [[] for _ in nodes]
    for position, makers in enumerate(needs):
        for maker in makers:
            readers[maker].append(position)
    ready = [position for position, makers in enumerate(needs) if not makers]
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            needs[reader].remove(done)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        position, seen = next(n for n, makers in enumerate(needs) if makers), set()
        while position not in seen:
            seen.add(position)
            position = min(needs[position])
        raise ModelError(
            f"The graph has a cycle: the node {nodes[position].label!r} depends on its own result."
        )
    return tuple(nodes[position] for position in order)
