"""The table of rules, and what a rule knows about the operator that it lowers.

A rule takes a `Call` and then the operator's own arguments. Its results are rounded to torch's
dtypes and reshaped to torch's shapes afterwards, so it may compute in float32 and keep reduced
axes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import fx

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch.sizes import Sizes
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Operand, Tensor, TensorType, as_tensor, constant
from tensorweld.ir.size import Poly, Shape
from tensorweld.ops import maps, views
from tensorweld.ops.bodies import Scope
from tensorweld.ops.checking import checked

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Rule] = {}
"""These replace the former where an operand or a result is complex."""
LIBRARY_RULES: dict[str, Rule] = {}
"""Host steps, for a program that has to run without torch."""


@dataclass(frozen=True)
class Call:
    node: fx.Node
    types: Sequence[TensorType | None]
    sizes: Sizes
    randomness: Callable[[], tuple[Tensor, int]]
    """The call's seed, and a stream of it that no other operator uses."""
    scope: Scope
    inline: Callable[[fx.GraphModule, Sequence[Any], Scope], list[Any]]
    """A subgraph's results for these operands."""

    @property
    def may_fail(self) -> list[Tensor]:
        """What has to be computed in full, as in eager mode, because any element can raise."""
        return self.scope.sources

    @property
    def dtype(self) -> DType:
        """Of the first result."""
        return next(filter(None, self.types)).dtype

    @property
    def shape(self) -> Shape:
        return next(filter(None, self.types)).shape

    def in_full(self, x: Tensor) -> Tensor:
        self.may_fail.append(x)
        return x

    def require(self, x: Tensor, holds: Tensor, message: str) -> Tensor:
        """`x`, but the call raises `RuntimeError` unless the condition holds for each element."""
        return self.in_full(checked(x, holds, message))

    def example(self, position: int) -> Any:
        """An argument as torch traced it."""
        return fx.map_arg(self.node.args[position], lambda node: node.meta["val"])

    def stretchable(self, x: Tensor, shape: Shape) -> Tensor:
        """`x` with a literal 1 for each symbolic size that torch has stretched to `shape`."""
        hint = self.sizes.hint
        pairs = list(zip(reversed(x.shape), reversed(shape), strict=False))[::-1]
        return views.reshape(x, [1 if hint(n) == 1 != hint(wide) else n for n, wide in pairs])

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        """Broadcast as an assignment does, which drops leading axes of size 1."""
        return views.broadcast_to(self.stretchable(x, shape), shape)


def lowers(names: str, table: dict[str, Rule] = RULES) -> Callable[[R], R]:
    """Register a rule for operators, each named as `add`, or with an overload as `max.dim`."""

    def register(rule: R) -> R:
        for name in names.split():
            assert name not in table, name
            table[name] = rule
        return rule

    return register


def rule_for(target: Any, table: dict[str, Rule] = RULES) -> Rule | None:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return table.get(f"higher_order.{target.__name__}")
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    packet = target._schema.name.removeprefix("aten::")
    return table.get(f"{packet}.{target._overloadname}") or table.get(packet)


def is_ignored(target: Any) -> bool:
    """Whether an operator only restates what tracing has already made sure of."""
    return target is torch.ops.aten._assert_tensor_metadata.default


def refuse_unless(condition: bool, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"{what} is not supported")


def to_dtype(value: Operand, dtype: DType) -> Tensor:
    """A tensor or a number, converted as torch converts it: integers wrap around."""
    if isinstance(value, Tensor | Poly):
        x = as_tensor(value, None)
        drops_a_part = x.dtype.is_complex and not dtype.is_complex and dtype is not DType.BOOL
        return maps.cast(maps.real(x) if drops_a_part else x, dtype)
    kinds = (int, float, complex) if dtype.is_complex else (int, float)
    refuse_unless(isinstance(value, kinds), f"the number {value!r}")
    with np.errstate(all="ignore"):
        return constant(np.asarray(value).astype(dtype.numpy))


def scaled(x: Tensor, factor: Operand) -> Tensor:
    return x if factor == 1 else x * to_dtype(factor, x.dtype)


def with_an_axis(x: Tensor) -> Tensor:
    """torch lets axis 0 or -1 of a scalar be named."""
    return x if x.rank else views.reshape(x, [1])
