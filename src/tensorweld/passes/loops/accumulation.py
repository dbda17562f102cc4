"""Recognising `new = old + term` and its kin, however it is spelled, and summing the terms."""

from collections.abc import Iterable
from typing import NamedTuple

from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph, nodes_behind
from tensorweld.ir.node import PRIMITIVES, Node, Tensor, constant
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.einsum import einsum
from tensorweld.passes.loops.forwarding import bare, long_axes, made_by, only_adds_units

_LABELS = "abcdefghijklmnopqrstuvwxyz"
_KINDS = {"sub": "add", "or": "maximum", "and": "minimum"}


class Accumulation(NamedTuple):
    kind: str
    """The map that joins a term to the total."""
    term: Tensor
    """Of the total's shape. Its nodes may be new, and read the body's."""
    spine: frozenset[Node]
    """The nodes that carry the old total to the new one, which nothing else reads."""


class _NoAccumulation(Exception):
    pass


def accumulation(body: Graph, old: Tensor, new: Tensor, user: Node | None) -> Accumulation | None:
    """How `new` follows from `old`, if terms may join in any order. `user` may read them too."""
    carriers, spine = {old}, []
    for node in nodes_behind([new], stop=[old]):
        if not carriers.isdisjoint(node.inputs):
            carriers.update(node.outputs)
            spine.append(node)
    kept = [*body.outputs, *body.size_sources]
    allowed = [] if user else [new]
    if new not in carriers or [x for x in kept if x in carriers] != allowed:
        return None
    if not {reader for x in carriers for reader in body.readers[x]} <= {*spine, user}:
        return None
    if not _returns_in_place(old, new, spine):
        return None
    try:
        kind, term = _split(new, old, carriers)
    except _NoAccumulation:
        return None
    if term is None or not _may_reorder(kind, old.dtype):
        return None
    return Accumulation(kind, views.broadcast_to(term, new.shape), frozenset(spine))


def _returns_in_place(old: Tensor, new: Tensor, spine: Iterable[Node]) -> bool:
    """Does each element end where it began, whatever views it goes through?"""
    orders = {old: tuple(long_axes(old))}
    for node in spine:
        order, *others = {orders[x] for x in node.inputs if x in orders}
        if others or (node.op.name == "reshape" and not only_adds_units(node)):
            return False
        if node.op.name == "transpose":
            labels = dict(zip(long_axes(node.inputs[0]), order, strict=False))
            order = tuple(labels[axis] for axis in node.attrs["order"] if axis in labels)
        orders[node.output] = order
    return orders[new] == orders[old]


def _may_reorder(kind: str, dtype: DType) -> bool:
    """A float product would overflow elsewhere, and a 16-bit sum rounds too much to be one sum."""
    if kind == "mul":
        return dtype.is_integer
    return kind != "add" or dtype.is_integer or dtype is dtype.widened


def _identity(kind: str, dtype: DType) -> Tensor:
    values = {"add": 0, "mul": 1, "maximum": dtype.lowest, "minimum": dtype.highest}
    return constant(values[kind], dtype)


def _split(x: Tensor, old: Tensor, carriers: set[Tensor]) -> tuple[str, Tensor | None]:
    """The kind and the term by which `x` differs from `old`, if at all."""
    if x is old:
        return "", None
    if not (node := x.node) or x not in carriers or x.size != old.size:
        raise _NoAccumulation
    name, carried = node.op.name, [y in carriers for y in node.inputs]

    def joined(kind: str, total: Tensor, term: Tensor) -> tuple[str, Tensor]:
        earlier_kind, earlier = _split(total, old, carriers)
        if earlier_kind not in ("", kind):
            raise _NoAccumulation
        return kind, term if earlier is None else PRIMITIVES[kind](earlier, term)

    if name in ("reshape", "broadcast", "transpose"):
        [source] = node.inputs
        kind, term = _split(source, old, carriers)
        if term is not None:
            term = node.op(views.broadcast_to(term, source.shape), **node.attrs)
        return kind, term
    if name == "where" and carried == [False, True, True]:
        arms = [_split(arm, old, carriers) for arm in node.inputs[1:]]
        if len(kinds := {kind for kind, _ in arms} - {""}) == 1:
            nothing = _identity(kind := kinds.pop(), x.dtype)
            return kind, maps.where(node.inputs[0], *(nothing if t is None else t for _, t in arms))
    elif name == "where" and carried[0] and sum(carried) == 2:
        return joined(*_chosen_extreme(node, carried[1]))
    elif sum(carried) == 1 and len(carried) == 2:
        total, term = node.inputs if carried[0] else node.inputs[::-1]
        is_logical = name in ("or", "and") and x.dtype is DType.BOOL
        if name in ("add", "mul", "maximum", "minimum") or is_logical:
            return joined(_KINDS.get(name, name), total, term)
        if name == "sub" and carried[0]:
            return joined("add", total, -term)
    raise _NoAccumulation


def _chosen_extreme(node: Node, keeps_if_true: bool) -> tuple[str, Tensor, Tensor]:
    """The kind, total and term of `term if total < term else total`, which skips NaN."""
    condition, *arms = node.inputs
    total, term = arms if keeps_if_true else arms[::-1]
    strip = bare if node.output.size == 1 else lambda x: x
    test = made_by(strip(condition), "less", "less_equal")
    if not test or (keeps_if_true and term.dtype.is_float):  # There a NaN would replace the total.
        raise _NoAccumulation
    compared = [strip(x) for x in test.inputs]
    rising = compared == [strip(total), strip(term)]
    if not rising and compared != [strip(term), strip(total)]:
        raise _NoAccumulation
    kind = "maximum" if rising != keeps_if_true else "minimum"
    if term.dtype.is_float:
        term = maps.where(maps.equal(term, term), term, _identity(kind, term.dtype))
    return kind, total, term


def accumulated(kind: str, total: Tensor, terms: Tensor) -> Tensor:
    """`total` joined with the terms along their first axis."""
    reduce = {"mul": reductions.prod, "maximum": reductions.max, "minimum": reductions.min}
    result = reduce.get(kind, summed)(terms, [0])
    start = bare(total)
    if broadcast := made_by(start, "broadcast"):
        start = broadcast.inputs[0]
    if kind == "add" and start.scalar == 0:
        return result
    return PRIMITIVES[kind](total, result)


def summed(x: Tensor, axes: Iterable[int]) -> Tensor:
    """A sum, with any sum just before it taken in, and as a matrix product if it is one."""
    axes = set(axes)
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    node, inner = x.node, None
    if node and node.op.name == "transpose":
        order = node.attrs["order"]
        kept = [source for axis, source in enumerate(order) if axis not in axes]
        inner = summed(node.inputs[0], {order[axis] for axis in axes})
        inner = views.transpose(inner, map(sorted(kept).index, kept))
    elif node and only_adds_units(node):
        inner = summed(node.inputs[0], _matching(axes, x, long_axes(node.inputs[0])))
    elif node and node.op is maps.neg:
        inner = 0 - summed(node.inputs[0], axes)
    elif node and node.op.name == "sum":
        [source], earlier = node.inputs, node.attrs["axes"]
        left = [axis for axis in long_axes(source) if axis not in earlier]
        inner = summed(source, {*earlier, *_matching(axes, x, left)})
    elif node and node.op is maps.mul and x.dtype in (DType.FLOAT32, DType.FLOAT64):
        inner = _matrix_product(node, axes)
    return views.reshape(reductions.sum(x, axes) if inner is None else inner, shape)


def _matching(axes: set[int], x: Tensor, others: list[int]) -> list[int]:
    """Those of `others`, which stand for the long axes of `x`, that stand for `axes`."""
    return [other for axis, other in zip(long_axes(x), others, strict=True) if axis in axes]


def _matrix_product(node: Node, axes: set[int]) -> Tensor | None:
    rank = node.output.rank
    left, right = ([rank - x.rank + n for n in long_axes(x)] for x in node.inputs)
    rows, columns = {*left} - {*right}, {*right} - {*left}
    if not rows or not columns or not axes.isdisjoint(rows | columns) or rank > len(_LABELS):
        return None
    if axes.isdisjoint(left):
        return None
    factors = [
        (own, views.reshape(x, [node.output.shape[axis] for axis in own]))
        for own, x in zip((left, right), node.inputs, strict=True)
    ]
    if max(rows) > max(columns):  # The result's last axis is the one that vectors run along.
        factors.reverse()
    kept = [axis for axis in long_axes(node.output) if axis not in axes]
    a, b, result = ("".join(_LABELS[n] for n in own) for own in (*(f[0] for f in factors), kept))
    return einsum(f"{a},{b}->{result}", factors[0][1], factors[1][1])
