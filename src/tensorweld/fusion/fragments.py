"""The registry that says which ops may fuse into their neighbours, and in what role."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

from tensorweld.concurrency import ProcessLock
from tensorweld.errors import InputError
from tensorweld.ir.node import Kind, Node, Op
from tensorweld.ops.custom import CustomOp
from tensorweld.ops.image import TRANSFORMS

ENTRY_POINT_GROUP = "tensorweld.fusion_fragments"


class FusionRole(Enum):
    """The part that an op plays in a fused kernel."""

    REGION_COMPUTE = "region_compute"
    """A step that stays in registers."""
    TRANSFORM_STEP = "transform_step"
    """Sampling or geometry. Chains compose, so only the source elements needed are read."""
    REGION_PROLOGUE = "region_prologue"
    """A transform folded into the loads of a region."""
    BATCH_PLANE = "batch_plane"
    """Independent planes in one launch."""


class Operation(NamedTuple):
    """What a fragment is asked about. `attrs` is empty when the question is not about a node."""

    name: str
    kind: Kind
    attrs: Mapping[str, Any]


@runtime_checkable
class FusionFragment(Protocol):
    """Gives a role to the ops that it matches."""

    @property
    def name(self) -> str: ...

    @property
    def role(self) -> FusionRole: ...

    def matches(self, op: Operation) -> bool: ...


@dataclass(frozen=True)
class Fragment:
    """A ready-made `FusionFragment`. With no `test`, it matches the op of its own name."""

    name: str
    role: FusionRole
    test: Callable[[Operation], bool] | None = None

    def matches(self, op: Operation) -> bool:
        return self.test(op) if self.test else op.name == self.name


_BUILT_IN = (
    Fragment("tensorweld.maps", FusionRole.REGION_COMPUTE, lambda op: op.kind is Kind.MAP),
    Fragment(
        "tensorweld.concat",
        FusionRole.BATCH_PLANE,
        lambda op: op.kind is Kind.VIEW and op.name == "concat",
    ),
    Fragment(
        "tensorweld.broadcast",
        FusionRole.REGION_PROLOGUE,
        lambda op: op.kind is Kind.VIEW and op.name == "broadcast",
    ),
    Fragment(
        "tensorweld.views",
        FusionRole.TRANSFORM_STEP,
        lambda op: op.kind in (Kind.VIEW, Kind.GATHER),
    ),
    *(Fragment(name, FusionRole.TRANSFORM_STEP) for name in TRANSFORMS),
)

# Replaced whole under the lock, so that readers need none.
_registered: tuple[FusionFragment, ...] = ()
_lock = ProcessLock()

F = TypeVar("F", bound=FusionFragment)


def _checked(fragment: F) -> F:
    if (
        isinstance(fragment, type)
        or not isinstance(fragment, FusionFragment)
        or not (isinstance(fragment.name, str) and isinstance(fragment.role, FusionRole))
        or not callable(fragment.matches)
    ):
        raise InputError(
            f"{fragment!r} is not a fusion fragment: it must be an instance with a .name, "
            "a .role that is a tw.FusionRole, and .matches(op)."
        )
    return fragment


def register_fusion_fragment(fragment: F) -> F:
    """Add a fragment, in place of any earlier one of the same name. Safe from any thread."""
    global _registered
    name = _checked(fragment).name
    with _lock():
        _registered = (fragment, *(other for other in _registered if other.name != name))
    return fragment


@cache
def _installed() -> tuple[FusionFragment, ...]:
    """The fragments that entry points name. No lock is held, since this imports others' code."""
    from importlib.metadata import entry_points

    found: list[FusionFragment] = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            loaded = entry.load()
            loaded = loaded() if isinstance(loaded, type) else loaded
            found += [_checked(x) for x in (loaded if isinstance(loaded, Iterable) else [loaded])]
        except Exception as error:  # One broken package must not stop every compilation.
            warnings.warn(f"The fusion fragment {entry.value} is skipped: {error}", stacklevel=2)
    return tuple(found)


def _by_precedence() -> Iterator[FusionFragment]:
    """Entry points are read last, so that a program of built-in ops never pays for the search."""
    yield from _registered
    yield from _BUILT_IN
    yield from _installed()


def fusion_fragments() -> list[FusionFragment]:
    """In the order they are asked: registered ones (newest first), built-in, installed."""
    return list({id(fragment): fragment for fragment in _by_precedence()}.values())


def fusion_role(op: Op | Node | CustomOp) -> FusionRole | None:
    """The role of the first fragment that matches an op, or a node with its attributes."""
    attrs = op.attrs if isinstance(op, Node) else {}
    record = getattr(op, "op", op)
    if not isinstance(record, Op):
        raise InputError(f"{op!r} is not an op. Pass a node of a graph, its .op, or a custom op.")
    operation = Operation(record.name, record.kind, attrs)
    return next((x.role for x in _by_precedence() if x.matches(operation)), None)
