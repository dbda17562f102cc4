"""The NumPy front end. Importing the package fills the table of NumPy's functions."""

from tensorweld.frontends.numpy import (
    composites,
    functions,
    gathering,
    inlining,
    making,
    padding,
    products,
    reducing,
    selecting,
    shaping,
    sorting,
    ufuncs,
)

__all__ = [
    "composites",
    "functions",
    "gathering",
    "inlining",
    "making",
    "padding",
    "products",
    "reducing",
    "selecting",
    "shaping",
    "sorting",
    "ufuncs",
]
