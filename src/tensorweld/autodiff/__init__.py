"""Reverse-mode differentiation. Gradients are ordinary tensors, so it nests to any order."""

from tensorweld.autodiff.reverse import backward_graph, gradients, watch

__all__ = ["backward_graph", "gradients", "watch"]
