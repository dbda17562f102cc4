"""Words for the places where a step can meet an index out of range, or fail a check."""

from collections.abc import Callable, Iterable

from tensorweld.errors import BadIndex, InputError
from tensorweld.ir.checks import SizeMismatch
from tensorweld.ir.node import Node
from tensorweld.ir.size import Size
from tensorweld.ops.checking import check, code_of, error_for

_NEAREST = 64
MISMATCH = -1
"""In place of an axis's size, for a check on sizes that a nest makes."""


def describe_lookups(nodes: Iterable[Node]) -> tuple[tuple[Size, str], ...]:
    """The size of each axis that data indexes, with the node and the inputs behind the index."""
    described: list[tuple[Size, str]] = []
    for node in nodes:
        if node.op is check:
            where = f" ({node.origin})" if node.origin else ""
            described.append((code_of(**node.attrs), node.attrs["message"] + where))
        elif "sources" in node.attrs and not node.attrs["clamp"]:
            sizes = zip(node.inputs[0].shape, node.attrs["sources"], strict=True)
            described += [(size, _describe(node)) for size, source in sizes if source is None]
    return tuple(described)


def bad_index(
    lookups: Iterable[tuple[Size, str]], value_of: Callable[[Size], int], index: int, extent: int
) -> InputError:
    places = dict.fromkeys(words for size, words in lookups if value_of(size) == extent)
    if error := error_for(extent):
        return error(f"{', or '.join(places)}.")
    where = f" ({' or '.join(places)})" if places else ""
    allowed = f"from {-extent} to {extent - 1}" if extent else "absent, since the axis is empty"
    return BadIndex(
        f"Index {index} is out of range for an axis of size {extent}{where}. "
        f"Indices there must be {allowed}."
    )


def fault_in_nest(kind: Size, words: str, index: int, extent: int) -> InputError:
    """For a `MISMATCH`, the two numbers are the sides of the check."""
    if kind == MISMATCH:
        return SizeMismatch(f"{words}. Those are {index} and {extent}.")
    return bad_index([(extent, words)], lambda size: extent, index, extent)


def _describe(node: Node) -> str:
    behind = list(node.inputs[-node.attrs["sources"].count(None) :])
    for x in behind:
        if x.node and len(behind) < _NEAREST:
            behind += x.node.inputs
    names = {repr(x.name): None for x in behind if x.name and x.node is None and x.value is None}
    where = f"{node.op.name} at {node.origin}" if node.origin else node.op.name
    return f"{where}, whose indices come from {' and '.join(names)}" if names else where
