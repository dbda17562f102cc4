"""The table of operators that are written by hand."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from tensorweld.frontends.onnx.context import OnnxNode, Value

Converter: TypeAlias = "Callable[[OnnxNode], Value | Sequence[Value]]"
C = TypeVar("C", bound=Converter)

CONVERTERS: dict[tuple[str, str], Converter] = {}


def operator(*names: str, domain: str = "") -> Callable[[C], C]:
    """Register a function as the meaning of these operators, at every opset.

    It gives the node's result, or a list of them. Those that the node does not use may be None,
    or be left off the end.
    """

    def register(converter: C) -> C:
        for name in names:
            assert (domain, name) not in CONVERTERS, name
            CONVERTERS[domain, name] = converter
        return converter

    return register
