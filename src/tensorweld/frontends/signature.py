"""A model's inputs and outputs as its callers see them, and the errors of a call that is wrong."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypeAlias

import numpy as np

from tensorweld.errors import InputError
from tensorweld.ir.dtype import Array
from tensorweld.ir.interpreter import named_sizes
from tensorweld.ir.node import Tensor
from tensorweld.ir.size import Shape, Size, Symbol, as_atom
from tensorweld.printable import printable

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
_EXACT_IN_ANY_FLOAT = 256
"""Integers up to this are, even in bfloat16."""


@dataclass(frozen=True)
class Spec:
    """An input or an output. `shape` holds ints and the names of sizes.

    What the file leaves open, and only a call would show, is None.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str, ...] | None
    type: str = ""
    """ONNX's name for what is not a tensor of numbers, such as "seq(tensor(float))"."""
    keys: tuple[int | str, ...] = ()
    """Those of each dict, in an output that is a list of dicts."""

    @staticmethod
    def of(name: str, x: Tensor) -> Spec:
        return Spec(name, x.dtype.numpy, tuple(map(_size_name, x.shape)))

    def __str__(self) -> str:
        shape = "" if self.shape is None else _spelled(self.shape)
        return f"{self.name!r} {printable(self.type) or self.dtype}{shape}"

    def convert(self, value: Any) -> Array:
        """The value as an array of this dtype. Only Python's own numbers change their type."""
        try:
            if _holds_mask(value):
                raise InputError(
                    f"{self.name!r} is a masked array, and the model would ignore the mask. "
                    "Say what stands in for the masked elements, with .filled(value)."
                )
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{self.name!r} cannot be read as an array: {error}") from None
        assert self.dtype is not None
        is_python = type(value) in (list, tuple, int, float, bool)
        # NumPy makes float64 of a mix of numbers, which may already have changed an integer.
        if array.dtype.newbyteorder("=") == self.dtype and not (is_python and self.dtype == float):
            return array.astype(self.dtype, copy=False)
        if array.dtype.kind in "OSU":
            raise InputError(f"{self.name!r} must be an array of {self.dtype}, not {_kind(value)}.")
        if is_python and array.dtype.kind not in "cmM":
            if (converted := _unchanged_as(self.dtype, value, array)) is not None:
                return converted
            raise InputError(
                f"{self.name!r} has dtype {array.dtype}, but the model takes {self.dtype}, which "
                "cannot hold all of its numbers. If they may change, convert them yourself."
            )
        raise InputError(
            f"{self.name!r} has dtype {array.dtype}, but the model takes {self.dtype}. "
            f"Convert it with .astype(np.{self.dtype})."
        )

    def require_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse a wrong rank or a wrong fixed size."""
        if self.shape is None:
            return
        if len(shape) == len(self.shape) and all(
            isinstance(wanted, str) or wanted == size
            for wanted, size in zip(self.shape, shape, strict=True)
        ):
            return
        advice = (
            f" Add a batch axis: {self.name}[None]."
            if 0 < len(shape) == len(self.shape) - 1
            else ""
        )
        raise InputError(
            f"{self.name!r} has shape {shape}, but the model takes {_spelled(self.shape)}.{advice}"
        )


def _holds_mask(value: Any) -> bool:
    if "numpy.ma" not in sys.modules:  # It is slow to load, and until then there are none.
        return False
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {int, float, bool} and any(map(_holds_mask, value))
    return isinstance(value, np.ma.MaskedArray)


def _unchanged_as(dtype: np.dtype[Any], numbers: Any, array: Array) -> Array | None:
    """A float may be rounded to a finite one. Any other number must stay exactly what it is."""
    rounds = dtype.kind not in "biu"
    if not rounds and array.dtype.kind in "biu":  # Then NumPy has read each number exactly.
        return converted if np.array_equal(converted := array.astype(dtype), array) else None
    with np.errstate(all="ignore"), contextlib.suppress(ValueError, TypeError, OverflowError):
        if rounds and not (np.abs(array.astype(float)) > _EXACT_IN_ANY_FLOAT).any():
            return array.astype(dtype)
        given = [x.item() if hasattr(x, "item") else x for x in np.array(numbers, object).flat]
        converted = array.astype(dtype) if rounds else np.array(given, dtype).reshape(array.shape)
        if all(
            old == new or (rounds and isinstance(old, float) and (old != old or math.isfinite(new)))
            for old, new in zip(given, converted.ravel().tolist(), strict=True)
        ):
            return converted
    return None


def _size_name(size: Size) -> int | str:
    if isinstance(size, int):
        return size
    return atom.name if isinstance(atom := as_atom(size), Symbol) else str(size)


def _spelled(shape: Sequence[int | str]) -> str:
    return printable(f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})")


def _kind(value: Any) -> str:
    return f"one of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__


def describe_shapes(shapes: Shapes) -> str:
    return ", ".join(f"{name!r} of shape {shape}" for name, shape in shapes.items())


def require_names(given: Sequence[str], inputs: Sequence[Spec], needed: Sequence[Spec]) -> None:
    """Refuse names that are not among `inputs`, and the lack of any that are `needed`."""
    names = [x.name for x in inputs]
    faults = []
    for name in given:
        if name not in names:
            guess = "".join(f" Did you mean {x!r}?" for x in get_close_matches(str(name), names, 1))
            faults.append(f"The model has no input {name!r}.{guess}")
    faults += [f"The input {x.name!r} is missing." for x in needed if x.name not in given]
    if faults:
        raise InputError(" ".join(faults) + f" It takes {', '.join(map(str, inputs)) or 'none'}.")


def checked_hints(hints: Mapping[str, Sequence[int]] | None, inputs: Sequence[Spec]) -> Shapes:
    """The `shapes` option, once it is known to fit the inputs."""
    if not isinstance(hints, Mapping | None):
        raise InputError(f"shapes must be a dict of shapes by input name, not {hints!r}.")
    require_names(list(hints or ()), inputs, ())
    shapes = {}
    for spec in inputs:
        if hints and spec.name in hints:
            sizes = np.asarray(hints[spec.name])
            if sizes.ndim != 1 or (
                sizes.size and (sizes.dtype.kind not in "iu" or sizes.min() < 0)
            ):
                raise InputError(f"{hints[spec.name]!r}, given for {spec.name!r}, is not a shape.")
            shapes[spec.name] = tuple(sizes.tolist())
            spec.require_shape(shapes[spec.name])
    return shapes


def typical_sizes(symbolic: Mapping[str, Shape], hints: Shapes) -> dict[str, int]:
    """The value of each symbol that stands alone in a shape that has a hint."""
    return named_sizes(symbolic.values(), (hints.get(name, ()) for name in symbolic))
