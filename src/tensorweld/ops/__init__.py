"""Primitives and blocks, a family to a module. Importing the package registers the primitives."""

from tensorweld.ops import indexing, maps, matmul, reductions, regions, views

__all__ = ["indexing", "maps", "matmul", "reductions", "regions", "views"]
