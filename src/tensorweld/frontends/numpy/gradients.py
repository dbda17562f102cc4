"""`grad`, `value_and_grad`, `vjp` and `jvp`."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, update_wrapper
from typing import Any, TypeAlias

import numpy as np

from tensorweld.autodiff import gradients, watch
from tensorweld.autodiff.forward import tangents
from tensorweld.errors import InputError
from tensorweld.frontends.numpy.breaks.differentiated import Derivative
from tensorweld.frontends.numpy.calls.compiler import Compiler
from tensorweld.frontends.numpy.calls.function import JitFunction
from tensorweld.frontends.numpy.calls.rerun import Rerun
from tensorweld.frontends.numpy.captures.copies import Copies
from tensorweld.frontends.numpy.captures.survey import Identity, Root, Survey
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.dispatch import at_user_line
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import dtype_of, layout_of, tensor_of, tracer_of
from tensorweld.frontends.numpy.tracing.trace import ACTIVE, active_trace
from tensorweld.frontends.numpy.tracing.tracer import Tracer, is_weak, refusing_writes
from tensorweld.ir.checks import require_equal
from tensorweld.ir.node import Tensor
from tensorweld.ops import views
from tensorweld.ops.regions import FusionPolicy, lowering_blocks
from tensorweld.options import Options

Function: TypeAlias = Callable[..., Any]

_DEFAULTS = Options()
_DIFFERENTIATED = "an argument that is differentiated"


def grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> JitFunction:
    """The gradient of a function whose result is one float, as a compiled function.

    `argnums` gives the position of the argument to differentiate by, or a tuple of positions. The
    gradient has that argument's containers, shapes and dtypes. With `has_aux`, the function
    returns `(value, aux)`, and its gradient `(gradient, aux)`.
    """
    return transformed(_gradient, function, _positions(argnums), has_aux)


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> JitFunction:
    """As `grad`, but it gives `(the function's result, the gradient)`."""
    return transformed(_value_and_gradient, function, _positions(argnums), has_aux)


def vjp(function: Function, *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`function(*args)`, and a function from a cotangent of it to a gradient for each argument.

    Outside `jit`, that function works on a copy of the arguments and runs the forward pass again.
    """
    if ACTIVE.get():
        return _traced_vjp(function, args)
    forward, reruns = transformed(_forward, function), []

    def once(rerun: Rerun) -> Any:
        result, pull_back = rerun(partial(_traced_vjp, function), args)
        reruns.append(partial(rerun, pull_back))
        return result

    result = forward.either(args, {}, once) if isinstance(forward, Derivative) else forward(*args)
    if reruns:
        return result, reruns[0]
    home = (getattr(function, "__module__", None) or "").partition(".")[0]
    survey = Survey([Root("", (function, args))], home, set(), set())
    [root, *_] = survey.holders.values()
    snapshots = {id(array): array.copy("K") for array in survey.leaves}
    function, args = Copies(survey.holders, snapshots).of(root.value)
    backward = transformed(_backward, function)
    return result, lambda cotangent: backward(*args, cotangent)


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`function(*primals)`, and its derivative along `tangents`, in one forward pass.

    Each tangent has the containers and shapes of its primal. None stands for one that is held.
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise InputError("jvp takes a tuple of primals and a tuple of tangents: (x,), (v,).")
    if len(primals) != len(tangents):
        raise InputError(f"jvp has {len(primals)} primals, but {len(tangents)} tangents.")
    pushed: tuple[Any, Any] = transformed(_pushed_forward, function)(*primals, *tangents)
    return pushed


def _positions(argnums: int | Sequence[int]) -> int | tuple[int, ...]:
    positions = tuple(argnums) if isinstance(argnums, list | tuple | range) else (argnums,)
    if not all(type(position) is int for position in positions):
        raise InputError(f"argnums takes a position or a tuple of positions, not {argnums!r}.")
    return argnums if isinstance(argnums, int) else positions  # type: ignore[return-value]


@lru_cache(maxsize=64)
def _shared_compiler(options: Identity, *key: object) -> Compiler:
    """So that `tw.grad(f)` in a loop compiles once, even if `f` is a new closure each time."""
    return Compiler(options.value)


def transformed(
    transform: Function, function: Function, *settings: object, may_rerun: bool = True
) -> JitFunction:
    """`transform(function, *settings, *args)`, jitted with the function's own options."""
    if not callable(function):
        raise InputError(
            f"Only a function can be differentiated or mapped, not {type(function).__name__}."
        )
    options, static = getattr(function, "_options", _DEFAULTS), getattr(function, "_static", ())
    code: Any = getattr(inspect.unwrap(function), "__code__", type(function))
    compiler = _shared_compiler(Identity(options), code, transform, repr(settings))
    wrapper = update_wrapper(partial(transform, function, *settings), function, updated=())
    is_whole = getattr(function, "_whole", type(function) is JitFunction)
    kind = Derivative if may_rerun and not is_whole else JitFunction
    return kind(wrapper, options, static, compiler)


def _forward(function: Function, /, *args: Any) -> Any:
    result, _ = _traced_vjp(function, args)
    if active_trace().targets:
        raise unsupported(
            "outside tw.jit, tw.vjp runs its function twice, so that must not write to a captured "
            "array. Call tw.vjp inside a jitted function."
        )
    return result


def _backward(function: Function, /, *args: Any) -> Any:
    return _traced_vjp(function, args[:-1])[1](args[-1])


def _gradient(function: Function, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
    result, gradient = _value_and_gradient(function, argnums, has_aux, *args, **kwargs)
    return (gradient, result[1]) if has_aux else gradient


def _value_and_gradient(
    function: Function, argnums: Any, has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    given = (argnums,) if isinstance(argnums, int) else argnums
    if not all(-len(args) <= position < len(args) for position in given):
        raise invalid(f"argnums is {argnums}, but {len(args)} arguments were given by position.")
    positions = list(dict.fromkeys(position % len(args) for position in given))
    results = []

    def value_of(*chosen: Any) -> Any:
        replaced = dict(enumerate(args)) | dict(zip(positions, chosen, strict=True))
        results.append(result := function(*replaced.values(), **kwargs))
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise invalid("with has_aux, the function must return a pair: (value, aux).")
        return result[0] if has_aux else result

    value, pull_back = _traced_vjp(value_of, [args[position] for position in positions])
    if tree.is_container(value) or np.ndim(value) or dtype_of(value).kind in "biucOSU":
        is_array = isinstance(value, np.ndarray | np.generic)
        found = f"{value.dtype} of shape {np.shape(value)}" if is_array else type(value).__name__
        raise invalid(
            f"a gradient needs a function whose result is one float, not {found}. Reduce it with "
            "sum or mean, or use has_aux or tw.vjp."
        )
    by_position = dict(zip(positions, pull_back(1.0), strict=True))
    found_all = tuple(by_position[position % len(args)] for position in given)
    return results[0], found_all[0] if isinstance(argnums, int) else found_all


def _watched(leaf: Any) -> Any:
    if leaf is None:
        return None
    if (dtype := dtype_of(leaf)).kind in "biuOSU":
        what = f"{dtype} array" if isinstance(leaf, np.ndarray) else leaf.__class__.__name__
        raise invalid(
            f"only floats have gradients, but an argument holds a value of type {what}. Convert "
            "it to a float, or leave that argument out of those that are differentiated."
        )
    is_scalar = not isinstance(leaf, np.ndarray)
    refuse = None if is_scalar else refusing_writes(_DIFFERENTIATED)
    x = Tracer(watch(tensor_of(leaf)), layout_of(leaf), is_scalar=is_scalar, before_write=refuse)
    x.weak = is_weak(leaf)
    return x


def _seed(
    output: Tensor, cotangent: Any, what: str = "cotangent", of: str = "result"
) -> Tensor | None:
    if cotangent is None or not output.dtype.is_inexact:
        return None
    seed = tensor_of(cotangent, output.dtype)
    if seed.rank not in (0, output.rank):
        raise invalid(f"a {what} has shape {seed.shape}, but its {of} has {output.shape}.")
    for given, wanted in zip(seed.shape, output.shape, strict=False):
        require_equal(given, wanted, f"a {what} must have the shape of its {of}")
    return seed


def _watching(function: Function, args: Sequence[Any]) -> tuple[Any, Any, list[Tensor]]:
    """The result, the stand-ins that the function was given, and their tensors."""
    trace = active_trace()
    with at_user_line():
        watched = tree.map_leaves(_watched, tuple(args))
    inputs = [x.tensor for x in tree.leaves_of(watched) if x is not None]
    sources = [(x, x.tensor) for x in tree.leaves_of(tuple(args)) if type(x) is Tracer]
    trace.watched.update(inputs)
    with lowering_blocks(FusionPolicy.for_autodiff()):
        result = function(*tree.map_leaves(lambda x: x, watched))
    trace.watched.difference_update(inputs)
    if any(x.tensor is not before for x, before in sources):
        raise unsupported(hints.write_to(f"the memory of {_DIFFERENTIATED}"))
    return result, watched, inputs


def _pushed_forward(function: Function, /, *args: Any) -> tuple[Any, Any]:
    leaves: list[Any] = []
    primals, given = args[: len(args) // 2], args[len(args) // 2 :]
    structure = tree.flatten(primals, leaves, records=True)
    slopes = spread(given, structure, "the tangents must have the containers of the primals")
    moving = [n for n, slope in enumerate(slopes) if slope is not None]

    def with_moving(*chosen: Any) -> Any:
        replaced = dict(enumerate(leaves)) | dict(zip(moving, chosen, strict=True))
        return function(*tree.unflatten(structure, iter(replaced.values())))

    trace = active_trace()
    first_source = len(trace.size_sources)
    result, _, inputs = _watching(with_moving, [leaves[n] for n in moving])
    outputs = [x.tensor for x in tree.leaves_of(result) if type(x) is Tracer]
    with at_user_line():
        seeds = {
            x: _seed(x, slopes[n], "tangent", "primal") for x, n in zip(inputs, moving, strict=True)
        }
        new, found = tangents(outputs, seeds, trace.size_sources[first_source:])
    trace.size_sources[first_source:] = [new.get(x, x) for x in trace.size_sources[first_source:]]

    def value_of(leaf: Any) -> Any:
        is_new = type(leaf) is Tracer and leaf.tensor in new
        return Tracer(new[leaf.tensor], leaf.layout, is_scalar=leaf.is_scalar) if is_new else leaf

    def slope_of(leaf: Any) -> Any:
        if leaf is None or dtype_of(leaf).kind in "biuOSU":
            return None
        x = tracer_of(leaf)
        slope = found.get(x.tensor, views.full(x.tensor.shape, 0, x.tensor.dtype))
        return Tracer(slope, is_scalar=x.is_scalar)

    return tree.map_leaves(value_of, result), tree.map_leaves(slope_of, result)


def spread(prefix: Any, structure: tree.Structure, mismatch: str, *wholes: Any) -> list[Any]:
    """An item of `prefix` for each leaf. None, or an instance of `wholes`, stands for many."""
    if structure is None:
        if tree.is_container(prefix):
            raise invalid(f"{mismatch}.")
        return [prefix]
    _, keys, children = structure
    if prefix is None or isinstance(prefix, wholes):
        items = [prefix] * len(children)
    elif keys is None and isinstance(prefix, tuple | list) and len(prefix) == len(children):
        items = list(prefix)
    elif keys is not None and set(
        named := prefix if isinstance(prefix, dict) else getattr(prefix, "__dict__", {})
    ) >= set(keys):
        items = [named[key] for key in keys]
    else:
        raise invalid(f"{mismatch}.")
    return [
        x for pair in zip(items, children, strict=True) for x in spread(*pair, mismatch, *wholes)
    ]


def _traced_vjp(function: Function, args: Sequence[Any]) -> tuple[Any, Any]:
    result, watched, inputs = _watching(function, args)
    leaves: list[Any] = []
    structure = tree.flatten(result, leaves, records=True)
    outputs = {n: x.tensor for n, x in enumerate(leaves) if type(x) is Tracer}

    def pull_back(cotangent: Any) -> Any:
        cotangents: list[Any] = []
        if tree.flatten(cotangent, cotangents, records=True) != structure:
            raise invalid("the cotangent must have the same containers as the function's result.")
        with at_user_line():
            seeds = [_seed(output, cotangents[n]) for n, output in outputs.items()]
            found = iter(gradients(list(outputs.values()), seeds, inputs))
        return tree.map_leaves(
            lambda x: None if x is None else Tracer(next(found), is_scalar=x.is_scalar), watched
        )

    return result, pull_back
