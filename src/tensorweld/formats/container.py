"""The outer layer of a saved file: numbered blobs, each checksummed, and an index of them.

docs/format.md describes the bytes. Blobs are copied rather than mapped, so that nothing that
happens to the file later can change a model or end the process.
"""

import contextlib
import hashlib
import io
import itertools
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.ir.dtype import Array
from tensorweld.pages import aligned_bytes, pieces
from tensorweld.spill import CHUNK_BYTES, Spill

MAGIC = b"\x89TWELD\r\n"
VERSION = 1
_HEAD = struct.Struct("<8sI")
_TAIL = struct.Struct("<Q32s")
_ALIGNMENT = 64


def _pieces_of(array: Array) -> Iterator[memoryview]:
    for _, piece in pieces(np.ascontiguousarray(array).reshape(-1).view(np.uint8)):
        yield piece.data


class Writer:
    """Equal blobs are stored once. The file is complete after `finish`."""

    def __init__(self, file: BinaryIO, pause: Callable[[], None] = lambda: None) -> None:
        """`pause` is called after every few megabytes."""
        self._file, self._pause = file, pause
        self._blobs: list[tuple[int, int]] = []
        self._written: dict[tuple[int, int], tuple[int, Array]] = {}
        self._numbers: dict[int, tuple[int, Array]] = {}
        self._documents: dict[str, int] = {}
        file.write(_HEAD.pack(MAGIC, VERSION))

    def add_array(self, array: Array) -> int:
        if id(array) not in self._numbers:
            self._numbers[id(array)] = self._add(array), array
        return self._numbers[id(array)][0]

    def _add(self, array: Array) -> int:
        checksum = 0
        for piece in _pieces_of(array):
            checksum = zlib.crc32(piece, checksum)
            self._pause()
        summary = array.nbytes, checksum
        if (twin := self._written.get(summary)) and _same_bytes(twin[1], array):
            return twin[0]
        self._written[summary] = len(self._blobs), array
        self._blobs.append(summary)
        for piece in _pieces_of(array):
            self._file.write(piece)
            self._pause()
        return len(self._blobs) - 1

    def add_bytes(self, data: bytes) -> int:
        return self._add(np.frombuffer(data, np.uint8))

    def add_document(self, name: str, document: Any) -> None:
        self._documents[name] = self.add_bytes(_as_json(document))

    def finish(self) -> None:
        index = _as_json({"documents": self._documents, "blobs": self._blobs})
        digest = hashlib.sha256(_HEAD.pack(MAGIC, VERSION) + index).digest()
        self._file.write(index + _TAIL.pack(len(index), digest))


def _same_bytes(first: Array, second: Array) -> bool:
    pairs = zip(_pieces_of(first), _pieces_of(second), strict=True)
    return all(np.array_equal(a, b) for a, b in pairs)


def _as_json(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def is_container(path: Path) -> bool:
    """A pipe is not looked into, since that would take its bytes."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


class Reader:
    """The file must stay open until `detach`. Checksums show if it changes meanwhile."""

    def __init__(self, source: BinaryIO | bytes, name: str = "The data") -> None:
        self.name = name
        self._file = io.BytesIO(source) if isinstance(source, bytes) else source
        size = self._file.seek(0, os.SEEK_END)
        index = self._index(size)
        self._documents: dict[str, int] = dict(index["documents"])
        self._blobs: list[tuple[int, int]] = [(int(n), int(crc)) for n, crc in index["blobs"]]
        lengths = [length for length, _ in self._blobs]
        self._starts = list(itertools.accumulate(lengths, initial=_HEAD.size))
        if min(lengths, default=0) < 0 or self._starts[-1] != self._index_start:
            raise self._damaged("its index does not match its length")
        self._loaded: dict[int, Array] = {}

    def _damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.name} is truncated or altered: {how}. Copy or save it again.")

    def _read_into(self, buffer: memoryview, start: int) -> None:
        self._file.seek(start)
        if self._file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise self._damaged("it ends too early")

    def _read(self, start: int, count: int) -> bytes:
        self._read_into(buffer := memoryview(bytearray(count)), start)
        return bytes(buffer)

    def _index(self, size: int) -> Any:
        head = self._read(0, min(size, _HEAD.size))
        if not head or not MAGIC.startswith(head[: len(MAGIC)]):
            raise ModelError(
                f"{self.name} is not a file that Model.save wrote. An ONNX file goes to tw.compile."
            )
        if size < _HEAD.size + _TAIL.size:
            raise self._damaged("it ends too early")
        if (version := _HEAD.unpack(head)[1]) > VERSION:
            raise UnsupportedError(
                f"{self.name} is in version {version} of the saved format, which is newer than "
                f"this tensorweld's version {VERSION}. Upgrade tensorweld."
            )
        length, digest = _TAIL.unpack(self._read(size - _TAIL.size, _TAIL.size))
        self._index_start = size - _TAIL.size - length
        if self._index_start < _HEAD.size:
            raise self._damaged("its index is missing")
        index = self._read(self._index_start, length)
        if hashlib.sha256(head + index).digest() != digest:
            raise self._damaged("the checksum of its index is wrong")
        return json.loads(index)

    def _check(self, number: int, chunks: Iterable[memoryview]) -> None:
        checksum = 0
        for chunk in chunks:
            checksum = zlib.crc32(chunk, checksum)
        if checksum != self._blobs[number][1]:
            raise self._damaged("a checksum is wrong")

    def _filled(self, number: int, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        position = self._starts[number]
        for chunk in chunks:
            self._read_into(chunk, position)
            position += len(chunk)
            yield chunk

    def blob(self, number: int) -> Array:
        """Aligned, read-only bytes."""
        if not 0 <= number < len(self._blobs):
            raise ModelError(f"there is no blob {number}")
        if (blob := self._loaded.get(number)) is None:
            length = self._blobs[number][0]
            blob = aligned_bytes(length, _ALIGNMENT)
            chunks = (blob.data[n : n + CHUNK_BYTES] for n in range(0, length, CHUNK_BYTES))
            self._check(number, self._filled(number, chunks))
            blob.flags.writeable = False
            self._loaded[number] = blob
        return blob

    def detach(self, documents: Iterable[str]) -> None:
        """Check every blob, and copy what these documents need, so that the file can be closed."""
        needed = {number for name in documents for number in self._arrays_of(name)}
        spill, buffer = Spill(), memoryview(bytearray(CHUNK_BYTES))
        for number, (length, _) in enumerate(self._blobs):
            if number in self._loaded:
                continue
            if number in needed:
                try:
                    self._loaded[number] = spill.copy(self._file, self._starts[number], length)
                except EOFError:
                    raise self._damaged("it ends too early") from None
                self._check(number, _pieces_of(self._loaded[number]))
            else:
                chunks = (buffer[:n] for n in range(length, 0, -CHUNK_BYTES))
                self._check(number, self._filled(number, chunks))
        self._file = io.BytesIO()

    def _arrays_of(self, name: str) -> set[int]:
        numbers: set[int] = set()

        def note(value: dict[str, Any]) -> None:
            if isinstance(array := value.get("array"), list):
                numbers.update(array[2:])

        if self.has(name):
            json.loads(self.blob(self._documents[name]).tobytes(), object_hook=note)
        return numbers

    def has(self, name: str) -> bool:
        return name in self._documents

    def document(self, name: str) -> Any:
        return json.loads(self.blob(self._documents[name]).tobytes())
