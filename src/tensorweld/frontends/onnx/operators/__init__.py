"""ONNX operators, a family to a module."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from tensorweld.frontends.onnx.registry import CONVERTERS, Converter


@cache
def converters() -> Mapping[tuple[str, str], Converter]:
    """Every converter, by domain and operator."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        import_module(module.name)
    return CONVERTERS
