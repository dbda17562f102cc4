"""Keeps the weights of a large ONNX file out of protobuf, which would hold them three times over.

They go to an unnamed temporary file, as external data. Mapping the model's own file would be
quicker, but its tensors are not aligned, and writing over it would change a running model.
"""

import mmap
import tempfile
from pathlib import Path
from typing import IO

from onnx import GraphProto, ModelProto, StringStringEntryProto, TensorProto

SPILLED = "\0spilled"
"""The location of the external data, which no real file can have."""
LARGE_FILE_BYTES = 32 << 20

_LARGE_TENSOR_BYTES = 64 << 10
_CHUNK_BYTES = 256 << 10
_ALIGNMENT = 64
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_ROUTE = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)


def spill_weights(path: Path) -> tuple[bytes, mmap.mmap]:
    """The model without its large tensors' data, and that data. A bad file raises ValueError."""
    with path.open("rb") as source, tempfile.TemporaryFile() as spill:
        model = _copy_message(source, path.stat().st_size, _ROUTE, spill)
        spill.flush()
        return model, mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ)


def _copy_message(source: IO[bytes], end: int, route: tuple[int, ...], spill: IO[bytes]) -> bytes:
    copy = bytearray()
    while source.tell() < end:
        field, wire_type = divmod(tag := _read_varint(source), 8)
        if wire_type == _VARINT:
            copy += _varint(tag) + _varint(_read_varint(source))
        elif wire_type in _FIXED_BYTES:
            copy += _varint(tag) + source.read(_FIXED_BYTES[wire_type])
        elif wire_type != _DELIMITED or (length := _read_varint(source)) > end - source.tell():
            raise ValueError("not a protobuf message")
        elif field != route[0] or length < _LARGE_TENSOR_BYTES:
            copy += _varint(tag) + _varint(length) + source.read(length)
        elif route[1:]:
            inner = _copy_message(source, source.tell() + length, route[1:], spill)
            copy += _varint(tag) + _varint(len(inner)) + inner
        else:
            copy += _spill(source, length, spill)
    if source.tell() != end:
        raise ValueError("a field outruns its message")
    return bytes(copy)


def _spill(source: IO[bytes], length: int, spill: IO[bytes]) -> bytes:
    """Move data, and give the fields of a TensorProto that say where it is now."""
    spill.write(bytes(-spill.tell() % _ALIGNMENT))
    place = {"location": SPILLED, "offset": spill.tell(), "length": length}
    for left in range(length, 0, -_CHUNK_BYTES):
        spill.write(source.read(min(left, _CHUNK_BYTES)))
    entries = [StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()]
    fields = TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries)
    return bytes(fields.SerializeToString())


def _read_varint(source: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        [byte] = source.read(1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number is too long")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
