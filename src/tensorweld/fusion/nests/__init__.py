"""Loops and branches as nests: statements over registers, and arrays that are updated in place."""
