"""The operators that torch rewrites into simpler ones while it traces."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from tensorweld.frontends.torch.aten import rule_for

# Outside torch's core set, but their decompositions need only operators that have rules.
_MORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
    bucketize dist hinge_embedding_loss ldexp linalg_vector_norm margin_ranking_loss
    narrow_copy native_batch_norm nll_loss pairwise_distance permute_copy special_ndtr
    tril_indices triu_indices unbind_copy view_copy
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """An operator that has a rule stays whole, which also makes tracing quicker."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    table = {**_core_aten_decompositions_post_autograd(), **more}
    return {op: function for op, function in table.items() if not rule_for(op)}


def export_decompositions() -> Any:
    """The same, and the composite operators, which export keeps whole unless it is told not to."""
    table: Any = torch.export.default_decompositions()
    for op in _core_aten_decompositions_post_autograd():
        if rule_for(op) and op in table:
            del table[op]
    table.update(decompositions())
    return table
