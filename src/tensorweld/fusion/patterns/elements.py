"""A kernel as patterns see it: single elements at symbolic indices, with views looked through.

Indices are what tell a row's own mean from one that is broadcast along the wrong axis, however
the tensors were reshaped or transposed on the way.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from tensorweld.concurrency import cached_property
from tensorweld.fusion.custom_ops import role_mark
from tensorweld.fusion.fragments import FusionRole
from tensorweld.ir.element import Axis, Index, axes_over, broadcast_index, positions
from tensorweld.ir.node import Kind, Node, Tensor, TensorType
from tensorweld.ir.size import Size, atoms_of
from tensorweld.ops.maps import cast, only_gates_gradient

_VIEWS = ("reshape", "transpose", "broadcast", "slice")
COPIES = ("copy", "stop_gradient")
TRANSFORM = role_mark(FusionRole.TRANSFORM_STEP)


class Summed(Axis):
    """A variable that a reduction or a matrix product runs over."""


def axes_in(*sizes: Size) -> frozenset[Axis]:
    return frozenset(atom for size in sizes for atom in atoms_of(size) if isinstance(atom, Axis))


def is_transform(node: Node) -> bool:
    return not node.provenance.marks.isdisjoint([TRANSFORM, "transform_region"])


def only_moves(node: Node) -> bool:
    """Whether the node's elements are its operand's, give or take a change of precision."""
    if node.op.kind is Kind.MAP and node.op.name == "cast":
        return node.output.dtype.is_float
    return node.op.kind is not Kind.REGION and node.op.name in (*_VIEWS, *COPIES)


def _spelled_out(node: Node) -> list[Tensor]:
    """The steps that formulas know, for an operation that stands for them."""
    if node.op.name == "fma":
        return [product := node.inputs[0] * node.inputs[1], product + node.inputs[2]]
    if node.op.name != "packed_matmul":
        return []
    given, (dtype, shape) = node.inputs[3], node.output.type
    left, weights = cast(given, dtype), Tensor(TensorType(dtype, (given.shape[-1], shape[-1])))
    return [left @ weights] if left is given else [left, left @ weights]


class Scope:
    """The nodes of one kernel. Equal subexpressions are taken for one, and fma for x·y + z."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes: list[Node] = []
        self.canonical: dict[Tensor, Tensor] = {}
        self._first: dict[Hashable, Tensor] = {}
        self._elements: dict[tuple[Tensor, Index], Element] = {}
        self._serials = itertools.count()
        for node in nodes:
            self._add(node)
        self.inside = {node for node in self.nodes if not is_transform(node)}
        """What formulas can match. A transform's clamps and blends are not the user's formula."""
        self.marks = {mark for node in nodes for mark in node.provenance.marks}
        self.op_names = {node.op.name for node in self.nodes}

    def _add(self, node: Node) -> None:
        if node.op.kind in (Kind.REGION, Kind.HOST):
            self.nodes.append(node)
        elif only_gates_gradient(node):
            self.canonical[node.output] = self.canonical.get(node.inputs[2], node.inputs[2])
        elif parts := _spelled_out(node):
            for x in parts:
                assert x.node
                x.node.provenance = node.provenance
                self._add(x.node)
            self.canonical[node.output] = self.canonical[parts[-1]]
        else:
            operands = [
                self.canonical.get(x, x) if x.scalar is None else x.scalar for x in node.inputs
            ]
            key = (node.op, node.output.type, *operands, *node.attrs.items())
            self.canonical[node.output] = self._first.setdefault(key, node.output)
            self.nodes.append(node)

    @cached_property
    def roots(self) -> list[Element]:
        """An element of each result that the kernel computes."""
        return [
            self.element(x, positions(axes_over(x.shape, "i")))
            for node in self.nodes
            if node in self.inside and not only_moves(node)
            for x in node.outputs
        ]

    def element(self, tensor: Tensor, index: Index) -> Element:
        if (tensor, index) not in self._elements:
            self._elements[tensor, index] = Element(self, tensor, index)
        return self._elements[tensor, index]

    def fresh_axis(self, extent: Size) -> Axis:
        return Summed(f"r{next(self._serials)}", extent)


class Element:
    """`tensor[index]`, where `tensor` is what lies behind any views.

    `aliases` gives its index in each of those views as well.
    """

    def __init__(self, scope: Scope, tensor: Tensor, index: Index) -> None:
        self.scope = scope
        self.aliases: dict[Tensor, Index] = {}
        while True:
            tensor = scope.canonical.get(tensor, tensor)
            self.aliases[tensor] = index
            node = tensor.node
            if not node or not only_moves(node):
                break
            if node.op.kind is Kind.VIEW and node.op.lower:
                index = node.op.lower(index, *node.inputs, **node.attrs).index
            tensor = node.inputs[0]
        self.tensor, self.index, self.node = tensor, index, node
        self.name = node.op.name if node else ""
        self.inside = node in scope.inside
        self.scalar = tensor.scalar
        self.cache: dict[Hashable, Any] = {}

    @property
    def size(self) -> Size | None:
        """The symbolic size that this element is, if it is one."""
        return self.node.attrs["size"] if self.node and self.name == "size" else None

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The loop variables that it varies with."""
        return axes_in(*self.index)

    @cached_property
    def over(self) -> tuple[Axis, ...]:
        """The variables that a reduction or a matrix product sums over."""
        assert self.node
        shape = self.node.inputs[0].shape
        summed = self.node.attrs["axes"] if self.name != "matmul" else (-1,)
        return tuple(self.scope.fresh_axis(shape[axis]) for axis in summed)

    @cached_property
    def operands(self) -> Sequence[Element]:
        """Empty unless this is a map, a reduction or a matrix product."""
        node, index, element = self.node, self.index, self.scope.element
        if not node:
            return ()
        if node.op.kind is Kind.MAP:
            return [element(x, broadcast_index(x.shape, index)) for x in node.inputs]
        if node.op.kind is Kind.CONTRACT and self.name == "matmul":
            *batch, row, column = index
            [depth] = positions(self.over)
            pairs = zip(node.inputs, [(*batch, row, depth), (*batch, depth, column)], strict=True)
            return [element(x, broadcast_index(x.shape, at)) for x, at in pairs]
        if node.op.kind is Kind.REDUCE and "keepdims" in node.attrs:
            source = list(index)
            for axis, position in zip(node.attrs["axes"], positions(self.over), strict=True):
                source[axis : axis + node.attrs["keepdims"]] = [position]
            return [element(node.inputs[0], tuple(source))]
        return ()
