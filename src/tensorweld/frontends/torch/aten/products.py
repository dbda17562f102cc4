"""Matrix products."""

from tensorweld.frontends.torch.aten.registry import Call, lowers, scaled
from tensorweld.frontends.torch.border import before_reshapes
from tensorweld.ir.node import Operand, Tensor
from tensorweld.ops import views
from tensorweld.ops.maps import widen
from tensorweld.ops.matmul import matmul


def _unflattened(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Undo torch's merging of batch axes, so that a product has the axes of its neighbours."""
    a, b = before_reshapes(left), before_reshapes(right)
    if left.rank == right.rank == 2 and a.rank > 2 and a.shape[-1] == left.shape[-1]:
        return a, right
    if b.node and b.node.op.name == "broadcast" and b.shape == right.shape:
        shared = b.node.inputs[0]
        if left.rank == 3 and shared.shape == right.shape[1:]:
            return left, shared
    batch = max(a.shape[:-2], b.shape[:-2], key=len)
    if (
        left.rank == 3
        and batch
        and (a.shape[-2:], b.shape[-2:]) == (left.shape[1:], right.shape[1:])
    ):
        return views.reshape(a, batch + a.shape[-2:]), views.reshape(b, batch + b.shape[-2:])
    return left, right


@lowers("mm.default bmm.default mv dot")
def _product(call: Call, left: Tensor, right: Tensor) -> Tensor:
    return matmul(*_unflattened(left, right))


@lowers("addmm.default baddbmm.default addmv")
def _product_plus(
    call: Call, addend: Tensor, left: Tensor, right: Tensor, beta: Operand = 1, alpha: Operand = 1
) -> Tensor:
    if addend.rank <= 1:
        left, right = _unflattened(left, right)
    result = scaled(matmul(widen(left), widen(right)), alpha)
    return result if beta == 0 else result + scaled(widen(addend), beta)
