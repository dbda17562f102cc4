"""What a node of a saved graph may look like.

An operation's type rule relies on its callers for the form of its attributes. A file is no such
caller, and a kernel that is built on nonsense can leave its buffers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tensorweld.errors import ModelError
from tensorweld.ir.dtype import DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Op, Tensor
from tensorweld.ir.size import Poly

_Test: TypeAlias = Callable[[Any], bool]
_LARGEST_STEP = 1 << 31
_MAP_OPERANDS = {
    3: "fma where",
    2: "add sub mul div copysign maximum minimum pow quotient fmod atan2 equal not_equal less "
    "less_equal complex and or xor shift_left shift_right",
}


def _of_type(*kinds: type) -> _Test:
    return lambda value: type(value) in kinds


def _each(test: _Test) -> _Test:
    return lambda value: type(value) is tuple and all(map(test, value))


def _between(least: int, end: int) -> _Test:
    return lambda value: type(value) is int and least <= value < end


def _is_offset(value: Any) -> bool:
    return type(value) is Poly or _between(-_LARGEST_STEP, _LARGEST_STEP)(value)


def _is_plain(value: Any) -> bool:
    return _of_type(type(None), bool, int, float, str, Poly, DType)(value) or _each(_is_plain)(
        value
    )


_is_size = _of_type(int, Poly)
_FORMS: dict[str, _Test] = {
    name: test
    for names, test in {
        "shape starts sizes": _each(_is_size),
        "moves": _each(_each(_is_size)),
        "kernel counts before": _each(_is_offset),
        "strides dilations": _each(_between(1, _LARGEST_STEP)),
        "steps order": _each(_of_type(int)),
        "size length": _is_size,
        "count": _of_type(int, Poly, str),
        "groups bits block": _between(1, _LARGEST_STEP),
        "carried": _between(0, _LARGEST_STEP),
        "fill": _of_type(bool, int, float),
        "matrix": _each(_each(_of_type(int, float))),
        "keepdims clamp by_value inverse onesided indexes paired": _of_type(bool),
        "combine name message function raises": _of_type(str),
        "names": _each(_of_type(str)),
        "shapes": _each(_each(_of_type(int, Poly, str))),
        "dtype": _of_type(DType, type(None)),
        "dtypes": _each(_of_type(DType)),
        "arguments": _each(lambda pair: _is_plain(pair) and len(pair) == 2),
        "body then otherwise": _of_type(Graph),
    }.items()
    for name in names.split()
}


def require_well_formed(op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> None:
    if op.name in ("packed_matmul", "compact", "leading", "ordered"):
        raise ModelError(f"{op.name} is made only by the compiler")
    is_axis = _between(0, inputs[0].rank if inputs else 0)
    forms = _FORMS | {
        "axis": is_axis,
        "axes": lambda axes: _each(is_axis)(axes) and len(set(axes)) == len(axes),
        "sources": _each(lambda axis: axis is None or _between(0, _LARGEST_STEP)(axis)),
    }
    for name, value in attrs.items():
        if name not in forms or not forms[name](value):
            raise ModelError(f"{op.name} cannot have {name}={value!r:.80}")
    if "kernel" in attrs:
        sliding = [attrs[name] for name in ("kernel", "strides", "dilations", "before", "counts")]
        if len(set(map(len, sliding))) > 1 or not sliding[0]:
            raise ModelError(f"the windows of {op.name} must have one rank")
    if op.kind is Kind.MAP:
        wanted = next((n for n, names in _MAP_OPERANDS.items() if op.name in names.split()), 1)
        if len(inputs) != wanted:
            raise ModelError(f"{op.name} takes {wanted} operands, not {len(inputs)}")
