"""A model's inputs for the command line: read from a file, or made up. Also its outputs' file."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from tensorweld.errors import InputError
from tensorweld.formats.files import writing
from tensorweld.frontends.signature import Shapes, Spec
from tensorweld.ir.dtype import Array, DType

# For the sizes that nothing settles.
_BATCH, _OTHER = 1, 16


def parse_shapes(texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=(\d{1,18}(?:[x,]\d{1,18})*)?", text, re.DOTALL | re.ASCII)
        if not match:
            raise InputError(f"--shape takes a name and sizes, as input_ids=1x128, not {text!r}.")
        if match[1] in shapes:
            raise InputError(f"--shape names {match[1]!r} twice.")
        shapes[match[1]] = tuple(map(int, re.findall(r"\d+", match[2] or "")))
    return shapes


def read_arrays(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file))
        except Exception as error:  # zipfile, zlib and NumPy's parser each have their own.
            raise InputError(
                f"{path} is not an .npz file of arrays ({error}). "
                "Write one with np.savez(file, input_name=array)."
            ) from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As np.savez does, but under any name: it would take an output called "file" for its own."""
    with writing(path) as file, zipfile.ZipFile(_for_zipfile(file, path), "w") as archive:
        for name, array in arrays.items():
            # The format has no bfloat16, and float32 holds every such value.
            stored = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, stored)


def _for_zipfile(file: BinaryIO, path: Path) -> Any:
    """A device such as /dev/null pretends to seek, and zipfile would believe it."""
    return SimpleNamespace(write=file.write, flush=file.flush) if path.is_char_device() else file


def made_up(inputs: Sequence[Spec], given: Shapes) -> dict[str, Array]:
    """An array for each input. One with no shape given follows those that share its size names."""
    # Shapes that disagree are left for the model to refuse, in its own words.
    sizes = {
        axis: size
        for value in inputs
        for axis, size in zip(value.shape or (), given.get(value.name, ()), strict=False)
        if isinstance(axis, str)
    }

    def size_of(axis: int | str, default: int) -> int:
        if not isinstance(axis, str):
            return axis
        if axis not in sizes:
            # Decoders are exported with names such as "past_sequence_length + 1".
            terms = [term.strip() for term in axis.split("+")]
            parts = (size_of(int(t) if t.isdecimal() else t, default) for t in terms)
            sizes[axis] = sum(parts) if len(terms) > 1 else default
        return sizes[axis]

    def shape_of(value: Spec) -> tuple[int, ...]:
        if value.name in given:
            return given[value.name]
        if value.shape is None:
            raise InputError(f"The model leaves the rank of {value.name!r} open. Give its --shape.")
        return tuple(size_of(axis, _OTHER if n else _BATCH) for n, axis in enumerate(value.shape))

    random = np.random.default_rng(0)
    return {value.name: _values(value, shape_of(value), random) for value in inputs}


def _values(value: Spec, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    assert value.dtype is not None  # Only an output's may be open.
    dtype = DType.of(value.dtype)
    try:
        # Zero is the one index that every table has. A mask of zeros would hide every token.
        if "mask" in value.name.lower():
            return np.ones(shape, dtype.numpy)
        if dtype.is_float:
            return random.standard_normal(shape, np.float32).astype(dtype.numpy, copy=False)
        return np.zeros(shape, dtype.numpy)
    except (ValueError, MemoryError):
        raise InputError(f"{value.name!r} cannot have shape {shape}: it is too large.") from None
