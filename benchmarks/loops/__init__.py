"""Numerical kernels with loops, as a scientist writes them. Every engine runs the same text.

A loop that is marked `# prange` becomes one for Numba's parallel version.
"""
