"""Products of one large matrix with vectors, as in iterative solvers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.array_engines import ours
from benchmarks.workload import OURS, Group, Row, Work


def normal_equations(a, x, r):
    return a.T @ (a @ x)


def both_sides(a, x, r):
    return a @ x, r @ a


def update_then_multiply(a, x, r):
    b = a + np.outer(r, x) + np.outer(r + 1, x - 1)
    return b @ (x + 1.2 * r @ b)


def _row(name: str, formula: Callable, rows: int, columns: int, dtype: type) -> Row:
    def arrays() -> list[np.ndarray]:
        random = np.random.default_rng(0)
        return [random.random(shape, dtype) for shape in ((rows, columns), columns, rows)]

    engines = {"NumPy": lambda: partial(formula, *arrays()), OURS: lambda: ours(formula, arrays())}
    work = Work(0, rows * columns * np.dtype(dtype).itemsize)
    return Row(f"{name} {rows}x{columns} {dtype.__name__}", engines, target=1.3, work=lambda: work)


GROUP = Group(
    "A matrix with vectors",
    [
        _row("A.T @ (A @ x)", normal_equations, 4001, 5003, np.float64),
        _row("A.T @ (A @ x)", normal_equations, 200_003, 101, np.float32),
        _row("A @ x, r @ A", both_sides, 4001, 5003, np.float64),
        _row("A @ x, r @ A", both_sides, 8009, 2053, np.float32),
        _row("two rank-one updates and two products", update_then_multiply, 3001, 2003, np.float64),
    ],
)
