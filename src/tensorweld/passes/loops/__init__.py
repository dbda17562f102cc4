"""Rewrites of loops and branches: cleaning them up, and turning loops into array operations."""

from tensorweld.passes.loops.driver import simplify_loops

__all__ = ["simplify_loops"]
