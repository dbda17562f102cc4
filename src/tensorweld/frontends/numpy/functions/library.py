"""Calls that NumPy or SciPy runs itself, as host steps.

A rule gives the results' shapes. The function is tried once on small made-up arrays, which tells
their dtypes and containers, and shows whether the rule knows these arguments.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tensorweld.errors import MALFORMED, ModelError
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.dispatch import implements
from tensorweld.frontends.numpy.tracing.location import unsupported
from tensorweld.frontends.numpy.tracing.operands import (
    element_type,
    holds_traced,
    layout_of,
    tensor_of,
    tracer_of,
)
from tensorweld.frontends.numpy.tracing.scalars import Number, plain, to_axes
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.size import Poly, Size, evaluate, symbols_of
from tensorweld.ops.host import library

_SCIPY = ("scipy.linalg", "scipy.fft", "scipy.ndimage", "scipy.signal")
_DATA = {"b", "q", "x", "zi", "in2", "coordinates", "matrix", "offset"}
"""Besides the first, the parameters whose values never decide a shape, and that take any array."""
_SMALL = 8
"""A trial keeps sizes up to this one, and of the larger ones only their order."""
_UNKNOWN = 11
"""Stands for a size that the data decides."""

_signature = cache(inspect.signature)


class _Result(NamedTuple):
    """What a trial tells of one array."""

    dtype: DType
    shape: tuple[int, ...]
    is_scalar: bool
    is_dense: bool


def name_of(function: Any) -> str | None:
    """Its name in the table, if it is there."""
    for module in ("numpy.linalg", "numpy.fft", *_SCIPY, "numpy"):
        name = getattr(function, "__name__", "")
        if getattr(sys.modules.get(module), name, None) is function:
            is_step = module != "numpy" or name.startswith("unique")
            return (
                f"{module}.{name}"
                if is_step and f"{module}.{name}" in library.functions()
                else None
            )
    return None


def stepping(name: str) -> Callable[..., Any]:
    return partial(_call, name)


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    entry, trace = library.functions()[name], active_trace()
    arguments, operands = library.without_operands(_arguments(name, args, kwargs))
    structure, leaves, shapes = _foreseen(name, arguments, operands)
    tried = [leaf for leaf in leaves if type(leaf) is _Result]
    count = trace.new_name("count")
    made = library.step.apply(
        *operands,
        function=name,
        arguments=arguments,
        dtypes=tuple(leaf.dtype for leaf in tried),
        shapes=tuple(tuple(count if size is None else size for size in shape) for shape in shapes),
    )
    if entry.takes_matrices or any(None in shape for shape in shapes):
        trace.size_sources.append(made[0])  # It can raise, or it defines a size.
    in_order = Layout.UNKNOWN not in map(layout_of, tree.leaves_of((args, kwargs)))
    results = (
        Tracer(
            x,
            Layout.DENSE if leaf.is_dense and (in_order or x.rank < 2) else Layout.UNKNOWN,
            is_scalar=leaf.is_scalar,
        )
        for x, leaf in zip(made, tried, strict=True)
    )
    return tree.unflatten(structure, (next(results) if type(x) is _Result else x for x in leaves))


def _arguments(name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, as tensors and plain values."""
    has_rule = library.functions()[name].shapes is not None
    signature, found = _signature(library.resolve(name)), dict[str, Any]()

    def converted(value: Any, is_data: bool) -> Any:
        if isinstance(value, tuple) or (isinstance(value, list | range) and not is_data):
            is_one_array = is_data and all(isinstance(x, float) for x in value)
            return (
                tensor_of(value)
                if is_one_array
                else tuple(converted(x, is_data and np.ndim(x) > 0) for x in value)
            )
        if type(value) is Number and has_rule and value.symbolic is not None:
            return value.symbolic
        if holds_traced(value) and not (is_data or has_rule):
            value = np.asarray(value).tolist()
            return converted(value, False)
        if isinstance(value, np.ndarray | list | np.inexact) or type(value) is Tracer:
            return tensor_of(value)
        if isinstance(value, complex) or (
            type(value) is Number and isinstance(value, float) and has_rule
        ):
            return tensor_of(value)
        value = plain(value)
        if not isinstance(value, bool | int | float | str | np.integer | np.bool_ | None):
            raise unsupported(hints.missing(f"{name} with a {type(value).__name__}"))
        return value.item() if isinstance(value, np.generic) else value

    for key, value in signature.bind(*args, **kwargs).arguments.items():
        is_rest = signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD
        for parameter, given in value.items() if is_rest else [(key, value)]:
            if parameter in library.WRITING and given is not None:
                raise unsupported(hints.missing(f"{name} with {parameter}="))
            if parameter not in library.WRITING and not parameter.startswith("overwrite"):
                found[parameter] = converted(given, not found or parameter in _DATA)
    return found


def _foreseen(
    name: str, arguments: library.Arguments, operands: Sequence[Tensor]
) -> tuple[tree.Structure, Sequence[Any], library.Shapes]:
    """The results' containers, their leaves in a trial, and their shapes."""
    rule, trace = library.functions()[name].shapes, active_trace()
    leaves = [x for x in tree.leaves_of(arguments) if isinstance(x, Poly)]
    sizes = [*leaves, *(size for x in operands for size in x.shape)]
    known = dict.fromkeys(symbols_of(*sizes), _UNKNOWN) | trace.sizes
    real = {size: evaluate(size, known) if rule else trace.pin_size(size) for size in sizes}
    larger = sorted({size for size in real.values() if size > _SMALL})
    small = {k: _SMALL + 1 + larger.index(n) if n > _SMALL else n for k, n in real.items()}
    reason = "its arguments do not give the shapes that are known for it"
    for values in (small, real) if rule and larger else (real,):
        literal = tree.map_leaves(partial(_literal, values), arguments)
        types = tuple(TensorType(x.dtype, tuple(values[n] for n in x.shape)) for x in operands)
        constants = tuple(_bytes_of(x, type) for x, type in zip(operands, types, strict=True))
        outcome = _trial(name, literal, repr(literal), types, constants)
        if isinstance(outcome, str):
            reason = outcome
            continue
        tried = [leaf.shape for leaf in outcome[1] if type(leaf) is _Result]
        if not rule:
            return *outcome, tried
        try:
            if _agree(library.apply_to(rule, literal, map(Tensor, types)), tried):
                return *outcome, library.apply_to(rule, arguments, operands)
        except (*MALFORMED, ModelError):
            pass
        break
    raise unsupported(hints.missing(f"this call of {name} ({reason})"))


def _literal(values: Mapping[Size, int], leaf: Any) -> Any:
    return values[leaf] if isinstance(leaf, Poly) else leaf


def _bytes_of(x: Tensor, tried: TensorType) -> bytes | None:
    """A small constant is tried as it is."""
    is_kept = x.value is not None and x.type == tried and x.value.size <= _SMALL**3
    return x.value.tobytes() if is_kept and x.value is not None else None


def _agree(ruled: library.Shapes, tried: Sequence[tuple[int, ...]]) -> bool:
    pairs = (
        pair for shapes in zip(ruled, tried, strict=True) for pair in zip(*shapes, strict=True)
    )
    return all(size in (None, found) for size, found in pairs)


def _sample(type: TensorType, contents: bytes | None, takes_matrices: bool) -> Array:
    dtype, shape = type.dtype.numpy, tuple(map(int, type.shape))  # type: ignore[arg-type]
    if contents is not None:
        return np.frombuffer(contents, dtype).reshape(shape).copy()
    if takes_matrices and len(shape) > 1:
        return np.broadcast_to(np.eye(shape[-2], shape[-1]) * 3 + 1, shape).astype(dtype)
    are_pivots = takes_matrices and type.dtype.is_integer
    return np.full(shape, 0 if are_pivots else 1, dtype)


@lru_cache(256)
def _trial(
    name: str,
    arguments: library.Arguments,
    spelled: str,
    types: tuple[TensorType, ...],
    constants: tuple[bytes | None, ...],
) -> tuple[tree.Structure, Sequence[Any]] | str:
    """Or why it failed. `spelled` tells apart the arguments that are equal, as 1 and 1.0 are."""
    takes_matrices = library.functions()[name].takes_matrices
    samples = (_sample(*pair, takes_matrices)[()] for pair in zip(types, constants, strict=True))
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            result = library.apply_to(library.resolve(name), arguments, samples)
    except Exception as error:  # The real call can raise it, if it is not the samples' fault.
        return f"{type(error).__name__}: {error}"
    leaves: list[Any] = []
    structure = tree.flatten(result, leaves)
    for n, leaf in enumerate(leaves):
        if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
            is_scalar, dtype = isinstance(leaf, np.generic), element_type(leaf.dtype)
            leaves[n] = _Result(dtype, leaf.shape, is_scalar, leaf.flags.c_contiguous)
        elif library.is_array(leaf):
            return f"it gives a {type(leaf).__name__}"
    return structure, leaves


def _shifted(sign: int, x: Any, axes: Any = None) -> Any:
    x = tracer_of(x)
    along = tuple(range(x.ndim)) if axes is None else to_axes(axes)
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in along], along)


_SHIFTS = {"fftshift": partial(_shifted, 1), "ifftshift": partial(_shifted, -1)}


def in_place_of(function: Any) -> Callable[..., Any] | None:
    """Our form of a function of SciPy's, which has no dispatch that leads here."""
    if name := name_of(function):
        return stepping(name)
    shifts = _SHIFTS.items()
    return next(
        (x for n, x in shifts if getattr(sys.modules.get("scipy.fft"), n, None) is function), None
    )


for _name, _shift in _SHIFTS.items():
    implements(getattr(np.fft, _name))(_shift)
for _name in library.functions():
    if _name.startswith(("numpy.linalg", "numpy.fft", "numpy.unique")):
        implements(library.resolve(_name))(stepping(_name))
