"""Sequences and optionals. Both exist only at import, so a sequence's length must be known."""

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, TensorList, Value, tensors
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import views
from tensorweld.ops.shapes import normalize_axis

_LONGEST = 100_000


def _items(node: OnnxNode) -> list[Tensor]:
    sequence = node.operands[0]
    if not isinstance(sequence, TensorList):
        raise ModelError("its first input must be a sequence")
    return list(sequence.items)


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
    return constant(len(_items(node)), DType.INT64)


@operator("SequenceAt")
def item(node: OnnxNode) -> Tensor:
    items = _items(node)
    return items[_position(node, 1, len(items), len(items) - 1)]


@operator("SequenceInsert")
def insert(node: OnnxNode) -> TensorList:
    items = _items(node)
    items.insert(_position(node, 2, len(items), len(items)), node.declared(1))
    return TensorList(tuple(items))


@operator("SequenceErase")
def erase(node: OnnxNode) -> TensorList:
    items = _items(node)
    del items[_position(node, 1, len(items), len(items) - 1)]
    return TensorList(tuple(items))


@operator("ConcatFromSequence")
def concat(node: OnnxNode) -> Tensor:
    join = views.stack if node.attr("new_axis", 0) else views.concat
    return join(_items(node), node.attr("axis"))


@operator("SplitToSequence")
def split(node: OnnxNode) -> TensorList:
    x, given = node.declared(0), node.optional(1)
    axis = normalize_axis(node.attr("axis", 0), x.rank)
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
    rows = [
        node.scope.apply(
            node.attr("body"),
            [x.items[n] if isinstance(x, TensorList) else x for x in node.operands],
        )
        for n in range(len(_items(node)))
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
