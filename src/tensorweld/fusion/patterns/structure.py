"""The built-in patterns that are about how a kernel is put together, whatever it computes."""

from collections import Counter
from collections.abc import Callable

from tensorweld.fusion.custom_ops import role_mark
from tensorweld.fusion.fragments import FusionRole
from tensorweld.fusion.patterns.elements import COPIES, TRANSFORM, Scope, is_transform
from tensorweld.ir.node import Kind, Node, Tensor

_PROLOGUE = role_mark(FusionRole.REGION_PROLOGUE)
_PLANE = role_mark(FusionRole.BATCH_PLANE)


def _downstream(scope: Scope, test: Callable[[Node], bool]) -> set[Tensor]:
    """What the kernel computes from its nodes that pass the test, their own results included."""
    reached: set[Tensor] = set()
    for node in scope.nodes:
        if test(node) or any(scope.canonical.get(x, x) in reached for x in node.inputs):
            reached.update(node.outputs)
    return reached


def _maps(scope: Scope) -> list[Node]:
    """Not counting the preparation of lone numbers, unless the kernel does nothing else."""
    maps = [x for x in scope.nodes if x.op.kind is Kind.MAP and x.op.name not in COPIES]
    return [node for node in maps if node.output.rank] or maps


def _elementwise_chain(scope: Scope) -> bool:
    return len(_maps(scope)) > 1


def _reduction_elementwise(scope: Scope) -> bool:
    return bool(scope.op_names & {"sum", "max", "min"} and _maps(scope))


def _shared_input_matmul(scope: Scope) -> bool:
    products = {root.tensor: root for root in scope.roots if root.name == "matmul"}.values()
    inputs = Counter(product.operands[0].tensor for product in products)
    return any(count > 1 for count in inputs.values())


def _region_prologue(scope: Scope) -> bool:
    transformed = _downstream(scope, is_transform)
    return _PROLOGUE in scope.marks or any(
        node.op.kind is not Kind.VIEW and not is_transform(node) and node.outputs[0] in transformed
        for node in scope.nodes
    )


def _batch_planes(scope: Scope) -> bool:
    """Parts that are computed in the kernel, then joined along the first axis or as images."""
    computed = _downstream(scope, lambda node: node.op.kind is not Kind.VIEW)
    transformed = _downstream(scope, is_transform)
    return _PLANE in scope.marks or any(
        sum(x in transformed or (x in computed and node.attrs["axis"] == 0) for x in node.inputs)
        > 1
        for node in scope.nodes
        if node.op.name == "concat" and not is_transform(node)
    )


STRUCTURES: dict[str, Callable[[Scope], bool]] = {
    "batch_planes": _batch_planes,
    "transform_region": lambda scope: TRANSFORM in scope.marks,
    "region_prologue": _region_prologue,
    "shared_input_matmul": _shared_input_matmul,
    "reduction_elementwise": _reduction_elementwise,
    "elementwise_chain": _elementwise_chain,
}
