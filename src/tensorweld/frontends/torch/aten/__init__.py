"""The rules that lower ATen operators, a family to a module. Importing them registers them."""

from tensorweld.frontends.torch.aten import (  # noqa: F401
    attention,
    complex_numbers,
    control,
    creation,
    indexing,
    library,
    norms,
    pointwise,
    products,
    reductions,
    spatial,
    views,
)
from tensorweld.frontends.torch.aten.registry import is_ignored, rule_for

__all__ = ["is_ignored", "rule_for"]
