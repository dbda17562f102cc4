"""Changes to a ModelProto before it is imported, or written out again."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.formats.files import writing
from tensorweld.frontends.onnx.overrides import Overrides
from tensorweld.frontends.onnx.weights import WeightReader
from tensorweld.ir.dtype import Array


def override(proto: ModelProto, overrides: Overrides) -> None:
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            denoted = overrides.denoted_sizes.get(dim.denotation.lower())
            size = overrides.sizes.get(dim.dim_param, denoted)
            if size is None:
                continue
            fixed = dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else size
            if fixed != size or denoted not in (None, size):
                raise ModelError(f"A size of {value.name!r} cannot be overridden with {size}.")
            dim.dim_value = size
    for tensor in proto.graph.initializer:
        if tensor.name in overrides.initializers:
            _replace(tensor, overrides.initializers[tensor.name])
    for tensor in _external_tensors(proto.graph):
        fields = {entry.key: entry.value for entry in tensor.external_data}
        if (data := overrides.files.get(fields.get("location", ""))) is not None:
            tensor.raw_data = _part(data, fields).tobytes()
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]


def _part(data: Array, fields: dict[str, str]) -> Array:
    start, length = fields.get("offset", "0"), fields.get("length", str(data.size))
    if not (start + length).isdecimal():
        raise ModelError(f"The external data at {start!r}, of length {length!r}, makes no sense.")
    return data[int(start or 0) :][: int(length or 0)]


def _replace(tensor: TensorProto, array: Array) -> None:
    new = numpy_helper.from_array(array, tensor.name)
    if (new.data_type, new.dims) != (tensor.data_type, tensor.dims):
        raise ModelError(
            f"The initializer {tensor.name!r} has the shape {tuple(tensor.dims)}, and its own "
            f"type. It cannot be replaced by {array.dtype} of shape {array.shape}."
        )
    tensor.CopyFrom(new)


def _external_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(x.t for x in attributes if x.HasField("t"))]
    yield from (x for x in tensors if x.data_location == TensorProto.EXTERNAL)
    for attribute in attributes:
        if attribute.HasField("g"):
            yield from _external_tensors(attribute.g)


def write_copy(source: Path | bytes | ModelProto, overrides: Overrides, path: Path) -> None:
    """Write a model that is known to be valid as one file, with the overrides made."""
    if path.suffix == ".ort":
        raise UnsupportedError(f"{str(path)!r} would be in ONNX Runtime's own format. Use .onnx.")
    data = source.read_bytes() if isinstance(source, Path) else source
    proto = onnx.load_from_string(data if isinstance(data, bytes) else data.SerializeToString())
    override(proto, overrides)
    weights = WeightReader(overrides.folder_for(source))
    nbytes = proto.ByteSize()
    for tensor in list(_external_tensors(proto.graph)):
        array = weights.read(tensor)
        if (nbytes := nbytes + array.nbytes) >= onnx.checker.MAXIMUM_PROTOBUF:
            raise UnsupportedError(f"The model is too large to be written to {str(path)!r}.")
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    with writing(path) as file:
        file.write(proto.SerializeToString())
