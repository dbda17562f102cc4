"""Where the nodes that are being built come from."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Provenance(NamedTuple):
    origin: str = ""
    """The ONNX node, or the file and line, that the user would recognise."""
    made_by: str = ""
    """The pass that made the node, if a front end did not."""
    marks: frozenset[str] = frozenset()
    """Facts that the primitives no longer show, such as a batch norm folded into weights."""


PROVENANCE: ContextVar[Provenance] = ContextVar("provenance", default=Provenance())  # noqa: B039


def current_origin() -> str:
    return PROVENANCE.get().origin


@contextmanager
def stamping_with(provenance: Provenance) -> Iterator[None]:
    token = PROVENANCE.set(provenance)
    try:
        yield
    finally:
        PROVENANCE.reset(token)


def stamping(
    origin: str | None = None, *, made_by: str | None = None, mark: str | None = None
) -> AbstractContextManager[None]:
    """Stamp the nodes built inside. What is not given stays as it is outside."""
    outer = PROVENANCE.get()
    return stamping_with(
        Provenance(
            outer.origin if origin is None else origin,
            outer.made_by if made_by is None else made_by,
            outer.marks if mark is None else outer.marks | {mark},
        )
    )
