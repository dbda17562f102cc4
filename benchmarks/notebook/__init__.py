"""Functions as people type them in notebooks. A parameter's name says what data it gets."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.notebook import analysis, learning, signals

SNIPPETS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (analysis, learning, signals)
    for name, function in vars(module).items()
    if inspect.isfunction(function) and function.__module__ == module.__name__
}


def arguments(snippet: Callable[..., Any], size: int) -> list[Any]:
    """Each array has about `size` elements, or a row for every 12 of them."""
    rng, side, rows = np.random.default_rng(size), math.isqrt(size), size // 12
    order = side // 2 + 1
    makers = {
        "x": lambda: rng.normal(size=size),
        "y": lambda: rng.normal(size=size),
        "gappy": lambda: np.where(rng.random(size) < 0.1, np.nan, rng.normal(size=size)),
        "prices": lambda: 100 + np.cumsum(rng.normal(size=size)) / side,
        "groups": lambda: rng.integers(0, 7, size),
        "image": lambda: rng.random((side, side + 3)),
        "photo": lambda: rng.integers(0, 256, (side, side // 2 + 1, 3), np.uint8),
        "table": lambda: rng.normal(size=(rows, 12)),
        "target": lambda: rng.normal(size=rows),
        "labels": lambda: np.arange(rows) % 5,
        "points": lambda: rng.random((side, 3)),
        "matrix": lambda: rng.normal(size=(order, order)) / order + np.eye(order),
        "steps": lambda: size // 20,
    }
    return [makers[name]() for name in inspect.signature(snippet).parameters]
