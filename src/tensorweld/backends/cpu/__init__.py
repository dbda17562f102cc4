"""Kernels as vector loops, compiled by LLVM."""
