"""Keeps the weights of a large ONNX file out of protobuf, which would hold them three times over.

They go to a spill, as external data. Mapping the model's own file would be quicker, but its
tensors are not aligned, and writing over it would change a running model.
"""

import os
from typing import IO

from onnx import GraphProto, ModelProto, StringStringEntryProto, TensorProto

from tensorweld import spill
from tensorweld.ir.dtype import Array

SPILLED = "\0spilled"
"""The location of the external data, which no real file can have. Its offset numbers an array."""
LARGE_FILE_BYTES = 32 << 20

_MOST_FIELDS = 100_000
"""Python takes microseconds for each, so any that follow are left to protobuf."""
_MOST_MESSAGE_BYTES = 2 << 30
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_ROUTE = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)


def spill_weights(file: IO[bytes], into: spill.Spill) -> tuple[bytes, list[Array]]:
    """The model without its large tensors' data, and that data.

    A bad file raises ValueError or EOFError.
    """
    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    if end < LARGE_FILE_BYTES:
        return file.read(), []
    splitter = _Splitter(file, into)
    return splitter.message(end, _ROUTE), splitter.arrays


class _Splitter:
    def __init__(self, source: IO[bytes], into: spill.Spill) -> None:
        self._source, self._spill = source, into
        self._fields_left = _MOST_FIELDS
        self.arrays: list[Array] = []

    def message(self, end: int, route: tuple[int, ...]) -> bytes:
        source, copy, moved = self._source, bytearray(), b""
        while source.tell() < end and self._fields_left:
            self._fields_left -= 1
            field, wire_type = divmod(tag := _read_varint(source), 8)
            if not field:
                raise ValueError("no field has the number 0")
            if wire_type == _VARINT:
                copy += _varint(tag) + _varint(_read_varint(source))
            elif wire_type in _FIXED_BYTES:
                copy += _varint(tag) + source.read(_FIXED_BYTES[wire_type])
            elif wire_type != _DELIMITED:  # A group, which ONNX has none of, or junk.
                copy += _varint(tag)
                break
            elif (length := _read_varint(source)) > end - source.tell():
                raise ValueError("a field outruns its message")
            elif field != route[0] or length < spill.LARGE_BYTES:
                copy += _varint(tag) + _varint(length) + source.read(length)
            elif route[1:]:
                inner = self.message(source.tell() + length, route[1:])
                copy += _varint(tag) + _varint(len(inner)) + inner
            else:
                moved = self._moved(length)
        if not 0 <= (left := end - source.tell()) < _MOST_MESSAGE_BYTES:
            raise ValueError("not a protobuf message")
        # The last value of a field counts, and the tensor may state a data_location of its own.
        return b"".join([copy, source.read(left), moved])

    def _moved(self, length: int) -> bytes:
        """Move data, and give the fields of a TensorProto that say where it is now."""
        place = {"location": SPILLED, "offset": str(len(self.arrays))}
        self.arrays.append(self._spill.copy(self._source, self._source.tell(), length))
        entries = [StringStringEntryProto(key=key, value=value) for key, value in place.items()]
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
