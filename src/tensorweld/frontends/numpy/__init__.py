"""The NumPy front end. Importing the package fills the table of NumPy's functions."""

from tensorweld.frontends.numpy import (
    composites,
    functions,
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
