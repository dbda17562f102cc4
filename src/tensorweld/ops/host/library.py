"""The host step that calls a function of NumPy's or SciPy's, and the table of those functions.

Its attribute `arguments` holds a name and a value for each argument. Within a value, a dtype
stands for the next operand. Only functions in the table can be named, also by a saved file.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from tensorweld.errors import ModelError, UnsupportedError
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Kind, Op, Tensor, TensorType, placeholder, primitive
from tensorweld.ir.size import Size

Arguments: TypeAlias = tuple[tuple[str, Any], ...]
Shapes: TypeAlias = Sequence[Sequence[Size | None]]

_FAMILIES = ("linalg", "fourier_transforms", "others")
WRITING = frozenset({"out", "output"})
"""With those that start with `overwrite`, the parameters that would change an operand."""


@dataclass(frozen=True)
class Function:
    """Each rule takes the function's own arguments: the first by position, the rest by name.

    shapes(...) -> the shape of each result, in which None is a size that the data decides
    derivative(grads, results, ...) -> a gradient or None for each operand
    batched(...) -> the arguments for operands that all have one more first axis, or else None
    """

    shapes: Callable[..., Shapes] | None
    """None if only a trial at the real sizes can tell."""
    derivative: Callable[..., Sequence[Tensor | None]] | None = None
    batched: Callable[..., Mapping[str, Any] | None] | None = None
    takes_matrices: bool = False


_functions: dict[str, Function] = {}


def define(module: str, names: str, function: Function) -> None:
    _functions.update({f"{module}.{name}": function for name in names.split()})


@cache
def functions() -> Mapping[str, Function]:
    for family in _FAMILIES:
        import_module(f"{__package__}.{family}")
    return _functions


@cache
def resolve(name: str) -> Callable[..., Any]:
    module, _, attribute = name.rpartition(".")
    try:
        function: Callable[..., Any] = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"This program calls {name}, which is missing: {error}") from None
    return function


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    return tuple([_replaced(x, kind, replace) for x in value]) if type(value) is tuple else value


def without_operands(arguments: Mapping[str, Any]) -> tuple[Arguments, list[Tensor]]:
    operands: list[Tensor] = []

    def take(x: Tensor) -> DType:
        operands.append(x)
        return x.dtype

    return _replaced(tuple(arguments.items()), Tensor, take), operands


def apply_to(
    function: Callable[..., Any], arguments: Arguments, operands: Iterable[Any], *before: Any
) -> Any:
    """Call the library's function, or a rule for it, with the operands in their places."""
    given = iter(operands)
    (_, first), *rest = _replaced(arguments, DType, lambda _: next(given))
    return function(*before, first, **dict(rest))


def _declared(value: Any) -> Iterator[DType]:
    if isinstance(value, DType):
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from _declared(item)


def is_array(result: Any) -> bool:
    """Unlike a flag that a function only hands back."""
    return not isinstance(result, bool | str | None)


def _results_in(value: Any) -> list[Array]:
    if isinstance(value, tuple | list):
        return [x for item in value for x in _results_in(item)]
    return [np.asarray(value)] if is_array(value) else []


def _step_type(
    *operands: Tensor,
    function: str,
    arguments: Arguments,
    dtypes: tuple[DType, ...],
    shapes: tuple[tuple[Size | str, ...], ...],
    paired: bool = False,
) -> list[TensorType]:
    if function not in functions():
        raise ModelError(f"{function!r} is not a function that a graph may call")
    if not arguments or any(n in WRITING or str(n).startswith("overwrite") for n, _ in arguments):
        raise ModelError("it needs an argument, and may not write to any")
    declared = [dtype.real if paired else dtype for dtype in _declared(arguments)]
    if declared != [x.dtype for x in operands] or len(dtypes) != len(shapes):
        raise ModelError("it needs an operand for each dtype in its arguments, and result types")
    return [
        placeholder("", dtype.real, (*shape, 2)).type
        if paired and dtype.is_complex
        else placeholder("", dtype, shape).type
        for dtype, shape in zip(dtypes, shapes, strict=True)
    ]


def _step_arrays(
    *arrays: Array,
    function: str,
    arguments: Arguments,
    dtypes: tuple[DType, ...],
    shapes: Any,
    paired: bool = False,
) -> list[Array]:
    operands = [
        np.ascontiguousarray(x).view(dtype.numpy)[..., 0] if paired and dtype.is_complex else x
        for x, dtype in zip(arrays, _declared(arguments), strict=True)
    ]
    given = (x if x.ndim else x[()] for x in operands)
    results = _results_in(apply_to(resolve(function), arguments, given))
    if [x.dtype for x in results] != [dtype.numpy for dtype in dtypes]:
        found = ", ".join(str(x.dtype) for x in results)
        raise UnsupportedError(f"{function} gave {found}, where it had given {list(dtypes)}.")
    results = [x.copy() if any(np.may_share_memory(x, y) for y in arrays) else x for x in results]
    return [
        x[..., None].view(x.real.dtype) if paired and x.dtype.kind == "c" else x for x in results
    ]


def _step_vjp(
    grad: Any, out: Any, *operands: Tensor, function: str, arguments: Arguments, **_: Any
) -> Sequence[Tensor | None]:
    if not (derivative := functions()[function].derivative):
        raise no_derivative(function)
    grads, results = (grad, out) if isinstance(out, tuple) else ((grad,), (out,))
    found: Sequence[Tensor | None] = apply_to(derivative, arguments, operands, grads, results)
    return found


def no_derivative(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} has no derivative. Stop the gradient before it reaches this call, or wrap the "
        "call in a custom op that has one."
    )


step = primitive(Op("library", Kind.HOST, _step_type, _step_arrays, vjp=_step_vjp))
"""With `paired`, each complex operand and result is real, and has its parts along a last axis."""


def call(
    function: str, first: Tensor, *, dtypes: Sequence[DType] = (), **rest: Any
) -> tuple[Tensor, ...]:
    """For a function whose rule gives every size. By default, results have the first's dtype."""
    arguments, operands = without_operands({"": first, **rest})
    rule = functions()[function].shapes
    assert rule
    shapes = tuple(map(tuple, apply_to(rule, arguments, operands)))
    dtypes = tuple(dtypes) or (first.dtype,) * len(shapes)
    return step.apply(
        *operands, function=function, arguments=arguments, dtypes=dtypes, shapes=shapes
    )
