"""What eager mode refuses whatever the data, and torch's tracing lets pass.

An operator that takes tensors of any size is tried on single elements. If it raises, as for a
number that overflows the dtype, it is left to torch, which then raises the same at the call.
"""

from typing import Any

import torch
from torch import fx

from tensorweld.errors import UnsupportedError

# Besides those that torch tags as pointwise.
_OF_ANY_SIZE = """
    _foreach_pow argmax argmin bernoulli constant_pad_nd fill floor_divide full full_like
    index_put new_full normal_functional scalar_tensor scatter uniform
"""


class _NoStandIn(Exception):
    """The operand is a number that only the call knows, or is on a GPU."""


def require_accepted(node: fx.Node) -> None:
    op: Any = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return
    is_listed = op.overloadpacket.__name__ in _OF_ANY_SIZE.split()
    if not is_listed and torch.Tag.pointwise not in op.tags:
        return
    names = (argument.name for argument in op._schema.arguments)
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    try:
        operands = {name: _small(name, value) for name, value in given.items()}
        with torch.random.fork_rng([], enabled=torch.Tag.nondeterministic_seeded in op.tags):
            op(**operands)
    except _NoStandIn:
        return
    except (RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"eager mode refuses these operands ({error})") from None


def _small(name: str, value: Any) -> Any:
    def stand_in(node: fx.Node) -> torch.Tensor:
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor) or not example.is_cpu:
            raise _NoStandIn
        number = 0 if name in ("index", "indices") else 1
        return torch.full([1] * example.dim(), number, dtype=example.dtype, device="cpu")

    return [2] * len(value) if name in ("size", "pad") else fx.map_arg(value, stand_in)
