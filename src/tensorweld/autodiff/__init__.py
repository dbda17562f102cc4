"""Reverse-mode differentiation. Gradients are ordinary tensors, so it nests to any order."""

from tensorweld.autodiff.reverse import gradients, watch

__all__ = ["gradients", "watch"]
