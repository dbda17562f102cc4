"""Strings, sequences, optionals and maps at a model's border. A graph sees only tensors of numbers.

A string is its place in the list of those that the model mentions. An input's parts are tensors
of their own, and an output's items lie end to end in one tensor, beside another of their shapes.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count, repeat
from operator import setitem
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensorweld.errors import InputError
from tensorweld.frontends.signature import Spec
from tensorweld.ir.dtype import REAL, Array, DType

ABSENT = -1
"""Stands in place of the shapes of an optional output that has no value."""
_ROWS_FOR_COLUMNS = 16
"""From this many rows, dicts are filled a key at a time, which takes half as long."""
_CODES = DType.INT64.numpy
_ELEMENTS: dict[str, DType | None] = {str(dtype): dtype for dtype in REAL}
_ELEMENTS |= {"float": DType.FLOAT32, "double": DType.FLOAT64, "string": None}

_Kind: TypeAlias = Literal["tensor", "sequence", "map", "maps"]
_PATTERNS: dict[_Kind, str] = {
    "tensor": r"()tensor\((\w+)\)",
    "sequence": r"()seq\(tensor\((?!string)(\w+)\)\)",
    "map": r"map\((int64|string),tensor\((\w+)\)\)",
    "maps": r"seq\(map\((int64|string),tensor\((float)\)\)\)",
}


class Form(NamedTuple):
    """A type that can cross the border."""

    kind: _Kind
    element: DType | None
    """None for strings."""
    string_keys: bool
    is_optional: bool

    @property
    def stored(self) -> DType:
        return self.element or DType.INT64

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element.numpy if self.element else np.dtype(object)

    @property
    def varies(self) -> bool:
        """Does the number of its tensors?"""
        return self.is_optional or self.kind == "sequence"


@lru_cache(256)
def form_of(type: str) -> Form | None:
    """For ONNX's spelling of a type, such as "seq(tensor(float))"."""
    optional = re.fullmatch(r"optional\((.*)\)", type)
    for kind, pattern in _PATTERNS.items():
        found = re.fullmatch(pattern, optional[1] if optional else type)
        if found and found[2] in _ELEMENTS:
            form = Form(kind, _ELEMENTS[found[2]], found[1] == "string", bool(optional))
            return None if optional and (found[1] or not form.element) else form
    return None


def item_name(name: str, number: int) -> str:
    return f"{name}[{number}]"


def companion(name: str) -> str:
    """The tensor of a map's keys, or of an output's shapes."""
    return f"{name}[]"


def input_tensors(spec: Spec) -> list[Spec]:
    """What stands for an input in the graph, apart from a sequence's items."""
    if not (form := form_of(spec.type)):
        return [spec]
    if form.kind == "tensor":
        return [Spec(spec.name, form.stored.numpy, spec.shape)]
    if form.kind == "sequence":
        return [Spec(spec.name, form.stored.numpy, (0,))]
    shape = (f"{spec.name}_dim0",)
    return [Spec(spec.name, form.stored.numpy, shape), Spec(companion(spec.name), _CODES, shape)]


def given_tensors(inputs: Sequence[Spec], given: Mapping[str, object]) -> Iterator[Spec]:
    """The tensors of a call that has those of these names."""
    for spec in inputs:
        if spec.name in given:
            yield from input_tensors(spec)
            form = form_of(spec.type)
            for number in count() if form and form.kind == "sequence" else ():
                if (name := item_name(spec.name, number)) not in given:
                    break
                yield Spec(name, spec.dtype, None)


def output_tensors(spec: Spec) -> list[Spec]:
    form = form_of(spec.type)
    names = [spec.name, companion(spec.name)] if form and form.varies else [spec.name]
    return [Spec(name, None, None) for name in names] if form else [spec]


_Strangers: TypeAlias = dict[str, int]
"""The codes that one call gives to strings that the model does not mention."""


class Border:
    def __init__(
        self, inputs: Sequence[Spec], outputs: Sequence[Spec], strings: Sequence[str]
    ) -> None:
        self._strings = np.array(strings, object)
        self._codes = {string: code for code, string in enumerate(strings)}
        self._inputs = [(spec, form) for spec in inputs if (form := form_of(spec.type))]
        self._makers = [self._maker(spec) for spec in {x.name: x for x in outputs}.values()]

    def inward(self, feeds: Mapping[str, Any]) -> tuple[Mapping[str, Any], _Strangers]:
        strangers: _Strangers = {}
        if not self._inputs:
            return feeds, strangers
        tensors = dict(feeds)
        for spec, form in self._inputs:
            value = tensors.pop(spec.name, None)
            if value is not None or not form.is_optional:
                tensors.update(self._parts(spec, form, value, strangers))
        return tensors, strangers

    def _parts(self, spec: Spec, form: Form, value: Any, strangers: _Strangers) -> dict[str, Any]:
        name = spec.name
        if form.kind == "tensor":
            return {name: value if form.element else self._encode(name, value, strangers)}
        if form.kind == "sequence":
            if not isinstance(value, list | tuple):
                raise InputError(f"{name!r} must be a list of arrays, not {type(value).__name__}.")
            items = {item_name(name, number): item for number, item in enumerate(value)}
            return {name: np.empty(0, form.dtype), **items}
        if isinstance(value, list | tuple) and len(value) == 1:
            [value] = value
        if not isinstance(value, Mapping):
            raise InputError(f"{name!r} must be one dict, not {type(value).__name__}.")
        keys, values = list(value), list(value.values())
        return {
            name: values if form.element else self._encode(name, values, strangers),
            companion(name): self._encode(name, keys, strangers) if form.string_keys else keys,
        }

    def _encode(self, name: str, value: Any, strangers: _Strangers) -> Array:
        def refusal(what: object) -> InputError:
            return InputError(f"{name!r} must hold strings, not {what}. Convert it with str().")

        def code_of(item: Any) -> int:
            # A missing value is its text, "nan" or "None", as it is in ONNX Runtime.
            if not isinstance(item, str | bytes | int | float | np.generic | None):
                raise refusal(type(item).__name__)
            text = item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item)
            if text in self._codes:
                return self._codes[text]
            return strangers.setdefault(text, len(self._codes) + len(strangers))

        if isinstance(value, np.ndarray) and value.dtype.kind not in "OSUT":
            raise refusal(value.dtype)
        try:
            array = np.asarray(value, object)
            items = array.ravel().tolist()
            codes = list(map(self._codes.get, items))
        except (TypeError, ValueError):
            raise refusal("lists of unequal lengths") from None
        if None in codes:
            codes = [code_of(x) if c is None else c for x, c in zip(items, codes, strict=True)]
        return np.array(codes, _CODES).reshape(array.shape)

    def outward(self, results: Sequence[Array], strangers: _Strangers) -> list[Any]:
        left = iter(results)
        return [make(left, strangers) if make else next(left) for make in self._makers]

    def _maker(self, spec: Spec) -> Callable[[Iterator[Array], _Strangers], Any] | None:
        if not (form := form_of(spec.type)):
            return None
        if form.kind == "maps":
            return partial(_zipped, spec.keys)
        return partial(_items, form) if form.varies else self._decode

    def _decode(self, results: Iterator[Array], strangers: _Strangers) -> Array:
        strings, codes = self._strings, _on_host(next(results))
        if strangers:
            strings = np.concatenate([strings, np.array(list(strangers), object)])
        return strings.take(codes) if codes.ndim else np.array(strings[codes], object)


def _on_host(result: Any) -> Array:
    return result if type(result) is np.ndarray else np.array(result.tolist())


def _zipped(keys: Sequence[Any], results: Iterator[Array], _: _Strangers) -> list[dict[Any, float]]:
    if len(scores := next(results)) < _ROWS_FOR_COLUMNS:
        return list(map(dict, map(zip, repeat(keys), scores.tolist())))
    rows = list(map(dict.copy, repeat(dict.fromkeys(keys, 0.0), len(scores))))
    for key, column in zip(keys, scores.T.tolist(), strict=True):
        deque(map(setitem, rows, repeat(key), column), 0)
    return rows


def _items(form: Form, results: Iterator[Array], _: _Strangers) -> Any:
    """Each shape is its rank and then its sizes."""
    flat, numbers = next(results), iter(next(results).tolist())
    items, start = [], 0
    for rank in numbers:
        if rank == ABSENT:
            return None
        shape = [next(numbers) for _ in range(rank)]
        items.append(flat[start : (start := start + math.prod(shape))].reshape(shape))
    return items if form.kind == "sequence" else items[0]
