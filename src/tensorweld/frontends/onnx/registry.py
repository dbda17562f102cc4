"""The table of operators that are written by hand."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from tensorweld.frontends.onnx import operators

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.context import OnnxNode, Value

Converter: TypeAlias = "Callable[[OnnxNode], Value | Sequence[Value]]"
C = TypeVar("C", bound=Converter)

_CONVERTERS: dict[tuple[str, str], Converter] = {}


def operator(*names: str, domain: str = "") -> Callable[[C], C]:
    """Register a function as the meaning of these operators, at every opset.

    It gives the node's result, or a list of them. Those that the node does not use may be None,
    or be left off the end.
    """

    def register(converter: C) -> C:
        for name in names:
            assert (domain, name) not in _CONVERTERS, name
            _CONVERTERS[domain, name] = converter
        return converter

    return register


@cache
def converters() -> Mapping[tuple[str, str], Converter]:
    """Every converter, by domain and operator."""
    for module in pkgutil.iter_modules(operators.__path__):
        import_module(f"{operators.__name__}.{module.name}")
    return _CONVERTERS
