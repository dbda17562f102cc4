"""Arrays from ONNX's tensors. External data is copied, so its files may change later."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.formats.fingerprints import SourceFiles
from tensorweld.frontends.onnx.source import Nibbles
from tensorweld.frontends.onnx.spilling import SPILLED
from tensorweld.ir.dtype import REAL, Array, DType
from tensorweld.spill import Spill

_DTYPES = {int(helper.np_dtype_to_tensor_dtype(dtype.numpy)): dtype for dtype in REAL}
_NIBBLE_BYTES: dict[int, int] = {
    TensorProto.INT4: TensorProto.INT8,
    TensorProto.UINT4: TensorProto.UINT8,
}
_MOST_SPARSE_ELEMENTS = 1 << 30

Fetch = Callable[[str], object]
"""Downloads a file of external data into the model's folder."""


def type_name(code: int) -> str:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not one of ONNX's element types")
    return str(TensorProto.DataType.Name(code)).lower()


def own_dtype(code: int) -> DType | None:
    return _DTYPES.get(code)


def dtype_of(code: int) -> DType:
    """The dtype for a `TensorProto.DataType`."""
    if code not in _DTYPES:
        raise UnsupportedError(f"the element type {type_name(code)}")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype.numpy))


class WeightReader:
    """Reads the tensors of one model, whose external data must lie under `folder`."""

    def __init__(
        self, folder: Path | None, fetch: Fetch | None = None, files: SourceFiles | None = None
    ) -> None:
        self.folder, self._fetch = folder, fetch
        self.files, self.spill = files or SourceFiles(), Spill()
        self.spilled: Sequence[Array] = ()
        self._paths: dict[str, Path] = {}
        self._copies: dict[tuple[Path, int, int], Array] = {}

    def read(self, tensor: TensorProto) -> Array:
        kind = type_name(tensor.data_type)
        shape = tuple(tensor.dims)
        if any(size < 0 for size in shape):
            raise ModelError(f"The tensor {tensor.name!r} has the shape {shape}.")
        try:
            return self._decode(tensor, shape)
        except (ValueError, TypeError, OverflowError, IndexError) as error:
            raise ModelError(
                f"The data of the tensor {tensor.name!r} is not {kind} of shape {shape}: {error}."
            ) from None

    def read_initializer(self, tensor: TensorProto) -> Array | Nibbles:
        """4-bit integers stay packed, unless a byte would lie across two rows."""
        is_raw = tensor.data_location == TensorProto.EXTERNAL or tensor.HasField("raw_data")
        *rows, length = tensor.dims or [1]
        if tensor.data_type not in _NIBBLE_BYTES or length % 2 or not is_raw:
            return self.read(tensor)
        pairs = TensorProto()
        pairs.CopyFrom(tensor)
        pairs.data_type, pairs.dims[:] = _NIBBLE_BYTES[tensor.data_type], [*rows, length // 2]
        return Nibbles(self.read(pairs))

    def read_sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        name, shape = tensor.values.name, tuple(tensor.dims)
        if math.prod(shape) > _MOST_SPARSE_ELEMENTS:
            raise UnsupportedError(f"The sparse tensor {name!r} is too large to make dense.")
        try:
            dense = np.zeros(shape, values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (ValueError, IndexError) as error:
            raise ModelError(f"The sparse tensor {name!r} is not valid: {error}.") from None
        return dense

    def _decode(self, tensor: TensorProto, shape: tuple[int, ...]) -> Array:
        dtype = own_dtype(tensor.data_type)
        if tensor.data_location == TensorProto.EXTERNAL:
            data: Any = self._external_bytes(tensor, dtype and math.prod(shape) * dtype.itemsize)
            if dtype is None:
                tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(data))
                return numpy_helper.to_array(tensor)
        elif dtype and tensor.HasField("raw_data"):
            data = tensor.raw_data
        else:
            return numpy_helper.to_array(tensor)
        if dtype is DType.BOOL:  # Kernels rely on a bool being 0 or 1.
            return np.not_equal(np.frombuffer(data, np.uint8), 0).reshape(shape)
        return np.require(np.frombuffer(data, dtype.numpy).reshape(shape), requirements="A")

    def _external_bytes(self, tensor: TensorProto, needed: int | None) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, start = fields.get("location", ""), int(fields.get("offset", 0))
        if location == SPILLED:
            return self.spilled[start]
        if location not in self._paths:
            self._paths[location] = self._find(location)
        try:
            with self.files.open(path := self._paths[location]) as file:
                size = file.seek(0, os.SEEK_END)
                length = int(fields.get("length", size - start if needed is None else needed))
                if not 0 <= start <= start + length <= size:
                    raise EOFError
                if (place := (path, start, length)) not in self._copies:  # Tied weights share one.
                    self._copies[place] = self.spill.copy(file, start, length)
                return self._copies[place]
        except EOFError:
            raise ModelError(
                f"The external data file {location!r} is too short: it has {size} bytes, but "
                f"the tensor {tensor.name!r} lies from {start} to {start + length}. "
                "Copy or download it again."
            ) from None
        except OSError as error:
            raise ModelError(f"The external data file {location!r}: {error.strerror}.") from None

    def _find(self, location: str) -> Path:
        if self.folder is None:
            raise ModelError(
                f"The model keeps its weights in the external data file {location!r}. "
                "Give the model's path, so that the file can be found beside it."
            )
        path = self.folder / location
        if not self._is_inside(path):
            raise ModelError(
                f"The external data file {location!r} is outside the model's folder, "
                f"{self.folder}, and is not read."
            )
        if self._fetch:
            self._fetch(location)
        if not path.is_file():
            raise ModelError(f"The external data file {location!r} is missing from {self.folder}.")
        return path

    def _is_inside(self, path: Path) -> bool:
        assert self.folder
        if not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(self.folder)):
            return False
        folder, real = self.folder.resolve(), Path(os.path.realpath(path))
        return real.is_relative_to(folder) or any(
            _is_hub_blob(path, real, up.parent) for up in folder.parents if up.name == "snapshots"
        )


def _is_hub_blob(path: Path, real: Path, repository: Path) -> bool:
    """Hugging Face's cache links each file of a snapshot to one of its repository's blobs.

    That may in turn be a link into a store that all repositories share.
    """
    if real.is_relative_to(repository / "blobs"):
        return True
    return (
        path.is_symlink()
        and (path.parent / path.readlink()).parent.resolve() == repository / "blobs"
        and real.is_relative_to(repository.parent / "blobs")
    )
