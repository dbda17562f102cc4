"""The operators that torch rewrites into simpler ones while it traces."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.nn.functional import one_hot

from tensorweld.frontends.torch.aten import rule_for

aten = torch.ops.aten

# Outside torch's core set, but their decompositions need only operators that have rules.
_MORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
    bucketize dist hinge_embedding_loss ldexp linalg_vector_norm margin_ranking_loss
    narrow_copy native_batch_norm nll_loss pairwise_distance permute_copy special_ndtr
    tril_indices triu_indices unbind_copy view_copy
"""


def _in_range(index: Tensor, size: int) -> Tensor:
    """The same indices, by way of an operator that refuses any outside `range(size)`."""
    positions = torch.arange(size, dtype=index.dtype, device=index.device)
    return positions.gather(0, index.flatten()).view_as(index)


def _along_an_axis(whole: Any, x: Tensor, axis: int, index: Tensor, *rest: Any, **more: Any) -> Any:
    return whole(x, axis, _in_range(index, x.size(axis) if x.dim() else 1), *rest, **more)


def _unpooling(whole: Any, x: Tensor, index: Tensor, sizes: list[int], *rest: Any) -> Any:
    return whole(x, _in_range(index, math.prod(sizes)), sizes, *rest)


def _cross_entropy(whole: Any, x: Tensor, target: Tensor, *rest: Any) -> Any:
    for name, chances in (("input", x), ("target", target)):
        holds = ((chances >= 0) & (chances <= 1)).all()
        aten._assert_async.msg(holds, f"all elements of {name} should be between 0 and 1")
    return whole(x, target, *rest)


def _margin_loss(whole: Any, x: Tensor, target: Tensor, *rest: Any) -> Any:
    return whole(x, _in_range(target + 1, (x.size(-1) if x.dim() else 1) + 1) - 1, *rest)


# torch's decompositions of these leave out a test of their data that eager mode makes.
_CHECKS: dict[Any, Callable[..., Any]] = {
    aten.index_add.default: _along_an_axis,
    aten.index_copy.default: _along_an_axis,
    aten.max_unpool2d.default: _unpooling,
    aten.max_unpool3d.default: _unpooling,
    aten.binary_cross_entropy.default: _cross_entropy,
    aten.multilabel_margin_loss_forward.default: _margin_loss,
}


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:
        num_classes = input.max().item() + 1  # type: ignore[assignment]
    classes = torch.arange(num_classes, device=input.device)
    return (_in_range(input, num_classes)[..., None] == classes).long()


def _assert(input: Tensor, assert_msg: str = "Expected Tensor with single nonzero value") -> None:
    """Without a message, torch drops it as dead code."""
    aten._assert_async.msg(input, assert_msg)


def restore_checks(module: fx.GraphModule) -> None:
    """Replace, in Dynamo's graph, the calls that lose their tests before any table is asked."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for target, replacement in ((one_hot, _one_hot), (torch._assert_async, _assert)):
                for node in [node for node in part.graph.nodes if node.target is target]:
                    node.target = replacement
                    part.recompile()


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """An operator that has a rule stays whole, which also makes tracing quicker."""
    more = get_decompositions([getattr(aten, name) for name in _MORE.split()])
    table = {**_core_aten_decompositions_post_autograd(), **more}
    for op, check in _CHECKS.items():
        table[op] = partial(check, table[op])
    return {op: function for op, function in table.items() if not rule_for(op)}


def export_decompositions() -> Any:
    """The same, and the composite operators, which export keeps whole unless it is told not to."""
    table: Any = torch.export.default_decompositions()
    for op in _core_aten_decompositions_post_autograd():
        if rule_for(op) and op in table:
            del table[op]
    table.update({**decompositions(), aten.one_hot.default: _one_hot})
    return table
