"""Sequences and optionals. Both exist only at import, as their items or as stacks of them."""

from dataclasses import replace

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Stacked, TensorList, Value, tensors
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor, constant
from tensorweld.ops import indexing, maps, views
from tensorweld.ops.shapes import normalize_axis, replace_at

_LONGEST = 100_000


def _sequence(node: OnnxNode, operand: int = 0) -> TensorList | Stacked:
    sequence = node.operands[operand]
    if not isinstance(sequence, TensorList | Stacked):
        raise ModelError("its first input must be a sequence")
    return sequence


def _items(node: OnnxNode, operand: int = 0) -> list[Tensor]:
    """The plan is specialised on their number."""
    if isinstance(sequence := _sequence(node, operand), TensorList):
        return list(sequence.items)
    blocks = [sequence.whole()] if sequence.is_tail else sequence.blocks
    parts = (part for x in blocks for part in views.split(x, [1] * node.literal(x.shape[0]), 0))
    return [views.squeeze(part, 0) for part in parts]


def _stack(node: OnnxNode) -> Tensor | None:
    """The items as rows, unless they are at hand one by one or differ in shape."""
    sequence = _sequence(node)
    return sequence.whole() if isinstance(sequence, Stacked) and sequence.is_regular else None


def _position(node: OnnxNode, operand: int, count: int, last: int) -> int:
    [position] = node.ints(operand) if node.has_input(operand) else [last]
    if not -count <= position <= last:
        raise ModelError(f"the position {position} is outside a sequence of {count}")
    return position


@operator("SequenceConstruct", "SequenceEmpty")
def construct(node: OnnxNode) -> TensorList:
    return TensorList(tuple(map(node.declared, range(len(node.operands)))))


@operator("SequenceLength")
def length(node: OnnxNode) -> Tensor:
    stack = _stack(node)
    return as_tensor(len(_items(node)) if stack is None else stack.shape[0], DType.INT64)


@operator("SequenceAt")
def item(node: OnnxNode) -> Tensor:
    sequence, position = _sequence(node), maps.cast(node.scalar(1), DType.INT64)
    is_picked = isinstance(sequence, TensorList) and node.scope.demands.known(position) is not None
    if not is_picked and (stacked := Stacked.of(sequence)).is_regular:
        return indexing.take(stacked.whole(), position, 0)
    items = _items(node)
    return items[_position(node, 1, len(items), len(items) - 1)]


@operator("SequenceInsert")
def insert(node: OnnxNode) -> TensorList | Stacked:
    if isinstance(sequence := _sequence(node), Stacked) and not node.has_input(2):
        return replace(
            sequence, blocks=(*sequence.blocks, views.expand_dims(node.declared(1), [0]))
        )
    items = _items(node)
    items.insert(_position(node, 2, len(items), len(items)), node.declared(1))
    return TensorList(tuple(items))


@operator("SequenceErase")
def erase(node: OnnxNode) -> TensorList | Stacked:
    stack = _stack(node)
    if stack is not None and (at := node.ints(1) if node.has_input(1) else (-1,)) in ((0,), (-1,)):
        require_at_most(1, stack.shape[0], "an empty sequence has nothing to erase")
        return Stacked((views.narrow(stack, 0, at[0] + 1, stack.shape[0] - 1),))
    items = _items(node)
    del items[_position(node, 1, len(items), len(items) - 1)]
    return TensorList(tuple(items))


@operator("ConcatFromSequence")
def concat(node: OnnxNode) -> Tensor:
    axis, is_new = node.attr("axis"), node.attr("new_axis", 0)
    if isinstance(sequence := _sequence(node), TensorList):
        return (views.stack if is_new else views.concat)(sequence.items, axis)

    def joined(block: Tensor) -> Tensor:
        at = normalize_axis(axis, block.rank - (not is_new))
        x = views.move_axis(block, 0, at)
        if is_new:
            return x
        return views.reshape(
            x, replace_at(replace_at(x.shape, at), at, x.shape[at] * x.shape[at + 1])
        )

    blocks = [sequence.whole()] if sequence.is_tail else sequence.blocks
    return views.concat(list(map(joined, blocks)), axis)


@operator("SplitToSequence")
def split(node: OnnxNode) -> TensorList | Stacked:
    x, given = node.declared(0), node.optional(1)
    axis = normalize_axis(node.attr("axis", 0), x.rank)
    is_open = not isinstance(x.shape[axis], int)
    if is_open and (given is None or (not given.rank and node.ints(1) == (1,))):
        keeps = given is not None or node.attr("keepdims", 1)
        return Stacked((views.move_axis(views.expand_dims(x, [axis + 1] * keeps), axis, 0),))
    if given is not None and given.rank:
        sizes = node.sizes(1)
        require_equal(sum(sizes), x.shape[axis], "the parts of a split must add up to the whole")
    else:
        total, [part] = node.literal(x.shape[axis]), [1] if given is None else node.ints(1)
        if not 0 <= total <= part * _LONGEST or not part:
            raise ModelError(f"it cannot split {total} elements into parts of {part}")
        sizes = tuple(min(part, total - start) for start in range(0, total, part))
    parts = views.split(x, sizes, axis)
    if given is None and not node.attr("keepdims", 1):
        parts = [views.squeeze(part, axis) for part in parts]
    return TensorList(tuple(parts))


@operator("SequenceMap")
def map_over(node: OnnxNode) -> list[Value]:
    kinds = (isinstance(x, TensorList | Stacked) for x in node.operands)
    lists = {n: _items(node, n) for n, is_list in enumerate(kinds) if is_list or not n}
    rows = [
        node.scope.apply(
            node.attr("body"),
            [lists[n][row] if n in lists else x for n, x in enumerate(node.operands)],
        )
        for row in range(len(lists[0]))
    ]
    return [TensorList(tuple(tensors([row[n] for row in rows]))) for n in range(node.output_count)]


@operator("Optional", "OptionalGetElement")
def optional(node: OnnxNode) -> Value:
    if node.op_type == "OptionalGetElement" and not node.has_input(0):
        raise ModelError("the optional is empty")
    return node.operands[0] if node.operands else None


@operator("OptionalHasElement")
def has_element(node: OnnxNode) -> Tensor:
    return constant(node.has_input(0), DType.BOOL)
