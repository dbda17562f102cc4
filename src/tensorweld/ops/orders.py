"""How many times the gradient that is being built may yet be differentiated.

A product's derivative takes a round of work for each zero that it must see past, and the nth
derivative sees past n of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_open: ContextVar[int] = ContextVar("differentiations", default=0)


@contextmanager
def differentiating() -> Iterator[None]:
    """What is built inside will be differentiated, gradients included."""
    token = _open.set(_open.get() + 1)
    try:
        yield
    finally:
        _open.reset(token)


def highest_order() -> int:
    """At least 2, since a graph that is built by hand does not say what will become of it."""
    return max(_open.get() + 1, 2)
