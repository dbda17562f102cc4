"""Kernels as stages over index expressions. Nothing here knows a target."""
