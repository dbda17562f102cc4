"""Primitives and blocks, a family to a module. Importing the package registers the primitives."""

from tensorweld.ops import (
    conv,
    indexing,
    maps,
    matmul,
    mixing,
    packed,
    reductions,
    regions,
    views,
    windows,
)

__all__ = [
    "conv",
    "indexing",
    "maps",
    "matmul",
    "mixing",
    "packed",
    "reductions",
    "regions",
    "views",
    "windows",
]
