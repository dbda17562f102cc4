"""The names that a kernel can carry, built-in and the user's, and giving them."""

import inspect
from collections.abc import Callable, Sequence
from enum import StrEnum, auto
from functools import cache, partial
from typing import Any, TypeAlias

from tensorweld.errors import InputError
from tensorweld.fusion.custom_ops import op_mark
from tensorweld.fusion.patterns.elements import Scope
from tensorweld.fusion.patterns.formulas import built_in_formulas
from tensorweld.fusion.patterns.matcher import Pattern, Variable
from tensorweld.fusion.patterns.structure import STRUCTURES
from tensorweld.ir.node import Node, Op

Test: TypeAlias = Callable[[Scope], bool]


class FusionPattern(StrEnum):
    """The built-in names. A kernel lists its own in this order, the most telling first."""

    ATTENTION = auto()
    SWIGLU = auto()
    CONV_BN_ACTIVATION = auto()
    CONV_BN = auto()
    BATCH_PLANES = auto()
    TRANSFORM_REGION = auto()
    REGION_PROLOGUE = auto()
    RESIDUAL_LAYER_NORM = auto()
    RESIDUAL_RMS_NORM = auto()
    LAYER_NORM = auto()
    BATCH_NORM = auto()
    SOFTMAX = auto()
    SHARED_INPUT_MATMUL = auto()
    MATMUL_BIAS_ACTIVATION = auto()
    MATMUL_ACTIVATION = auto()
    MATMUL_BIAS = auto()
    SQUARE_MEAN_TO_VARIANCE = auto()
    SUM_DIV_TO_MEAN = auto()
    REDUCTION_ELEMENTWISE = auto()
    ADD_RELU_MUL = auto()
    RELU_ADD = auto()
    SIGMOID_MUL = auto()
    TANH_SCALE = auto()
    AFFINE = auto()
    ADD_MUL = auto()
    MUL_ADD = auto()
    ELEMENTWISE_CHAIN = auto()


_registered: dict[str, Test] = {}


def _holds(pattern: Pattern, scope: Scope) -> bool:
    return pattern.needs <= scope.op_names and any(map(pattern.matches, scope.roots))


@cache
def _built_in() -> dict[str, Test]:
    tests = STRUCTURES | {name: partial(_holds, x) for name, x in built_in_formulas().items()}
    return {name.value: tests[name] for name in FusionPattern}


def _test_for(formula: Any) -> Test:
    if isinstance(op := getattr(formula, "op", None), Op):
        mark = op_mark(op.name)
        return lambda scope: op.name in scope.op_names or mark in scope.marks
    pattern = formula
    if callable(formula):
        parameters = inspect.signature(formula).parameters.values()
        try:
            pattern = formula(*(Variable() for x in parameters if x.default is x.empty))
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"{formula!r} is not a pattern's formula: {error}. Use operators, NumPy's ufuncs, "
                "np.where, np.sum, np.mean, np.max and np.min."
            ) from error
    if not isinstance(pattern, Pattern):
        raise InputError(
            f"A pattern is a function of its operands or a custom op, not {formula!r}."
        )
    return partial(_holds, pattern)


def register_pattern(name: str, *formulas: Callable[..., Any]) -> None:
    """Give `name` to each kernel that computes one of the formulas. It changes only the report.

    A formula is a custom op, or a function such as `lambda x: x / (1 + abs(x))`. Registering a
    name again replaces it.
    """
    if not isinstance(name, str) or not name or not formulas:
        raise InputError("register_pattern takes a name, and then one formula or more.")
    if name in list(FusionPattern):
        raise InputError(f"{name!r} is a built-in pattern. Choose another name.")
    tests = [_test_for(formula) for formula in formulas]
    _registered[name] = lambda scope: any(test(scope) for test in tests)


def name_patterns(nodes: Sequence[Node]) -> list[str]:
    """The names of the kernel that computes `nodes`, which are in order.

    A pass that hides a formula keeps its name by leaving that name as a mark on the nodes.
    """
    scope = Scope(nodes)
    tests = _registered | _built_in()
    return [name for name, test in tests.items() if name in scope.marks or test(scope)]
