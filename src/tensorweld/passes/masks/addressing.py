"""Finds the gathers and scatters that address a tensor exactly where a mask is true."""

from collections.abc import Mapping
from typing import NamedTuple

from tensorweld.ir.element import Load, axes_over, positions
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.size import Size, evaluate, product, symbols_of
from tensorweld.ops import views
from tensorweld.ops.indexing import Sources

_UNKNOWN_SIZE = 128


class Masked(NamedTuple):
    """The addressed tensor, with the mask's axes flattened into one."""

    flat: Tensor
    axis: int
    grid_axis: int
    """The axis of the grid that runs over the chosen elements."""
    sources: Sources
    indices: tuple[Tensor, ...]
    """Those of other axes."""


def count_of(nonzero: Node) -> str:
    """The symbol that it defines. In a model that was inlined, that is not the attribute's name."""
    [name] = symbols_of(nonzero.output.shape[1])
    return name


def likely(size: Size, typical: Mapping[str, int]) -> int:
    return evaluate(size, {name: typical.get(name, _UNKNOWN_SIZE) for name in symbols_of(size)})


def index_operands(node: Node) -> tuple[Tensor, ...]:
    return node.inputs[len(node.inputs) - node.attrs["sources"].count(None) :]


def addressed_by(mask: Tensor, coordinates: Tensor, node: Node) -> Masked | None:
    """`coordinates` are what `nonzero` gives for the mask."""
    x, sources = node.inputs[0], node.attrs["sources"]
    grid = node.attrs["shape"] if "shape" in node.attrs else node.inputs[1].shape
    indexed = [axis for axis, source in enumerate(sources) if source is None]
    indices = dict(zip(indexed, index_operands(node), strict=True))
    found = {
        a: at for a, index in indices.items() if (at := _origin(index, coordinates, len(grid)))
    }
    if not found:
        return None
    first, end = min(found), min(found) + mask.rank
    along = found[first][1]
    wanted = {first + n: (n, along) for n in range(mask.rank)}
    if found != wanted or x.shape[first:end] != mask.shape:
        return None
    flat = views.reshape(x, (*x.shape[:first], product(mask.shape), *x.shape[end:]))
    others = tuple(index for axis, index in indices.items() if axis not in found)
    return Masked(flat, first, along, (*sources[:first], along, *sources[end:]), others)


def _origin(index: Tensor, coordinates: Tensor, grid_rank: int) -> tuple[Size, int] | None:
    """Which coordinate an index operand is, and along which axis of the grid it runs."""
    own = positions(axes_over(index.shape, "i"))
    load = Load(index, own)
    while load.tensor is not coordinates:
        if not (node := load.tensor.node) or node.op.kind is not Kind.VIEW or not node.op.lower:
            return None
        if not isinstance(load := node.op.lower(load.index, *node.inputs, **node.attrs), Load):
            return None
    if load.index[1] not in own:
        return None
    axis = own.index(load.index[1])
    is_whole = index.shape[axis] == coordinates.shape[1]
    return (load.index[0], grid_rank - index.rank + axis) if is_whole else None
