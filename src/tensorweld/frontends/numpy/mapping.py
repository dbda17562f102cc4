"""`vmap`: a function of one example, traced once and compiled for a batch."""

from typing import Any

from tensorweld.autodiff.batching import batched
from tensorweld.errors import InputError
from tensorweld.frontends.numpy.calls.function import JitFunction
from tensorweld.frontends.numpy.gradients import Function, spread, transformed
from tensorweld.frontends.numpy.tracing import hints, tree
from tensorweld.frontends.numpy.tracing.dispatch import at_user_line
from tensorweld.frontends.numpy.tracing.location import invalid, unsupported
from tensorweld.frontends.numpy.tracing.operands import layout_of, tensor_of
from tensorweld.frontends.numpy.tracing.scalars import plain, to_axis
from tensorweld.frontends.numpy.tracing.trace import active_trace
from tensorweld.frontends.numpy.tracing.tracer import Layout, Tracer, refusing_writes
from tensorweld.ir.checks import require_equal
from tensorweld.ir.node import Tensor, TensorType
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Size
from tensorweld.ops import views


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> JitFunction:
    """`function` applied to each example along an axis, with its results stacked, as one program.

    `in_axes` is the axis of every argument, or a tuple with an entry for each, in which None marks
    one that all examples share. An entry may also have the containers of its argument. Keyword
    arguments are mapped along their first axes. `out_axes` says the same of the results.
    """
    for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        if not all(plain(x) is None or type(plain(x)) is int for x in tree.leaves_of(axes)):
            raise InputError(f"{name} takes axes and None, alone or in containers, not {axes!r}.")
    return transformed(
        _mapped, function, *tree.map_leaves(plain, (in_axes, out_axes)), may_rerun=False
    )


def _mapped(function: Function, in_axes: Any, out_axes: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace, leaves = active_trace(), list[Any]()
    structure = tree.flatten((args, kwargs), leaves, records=True)
    mismatch = f"in_axes is {in_axes!r}, which does not fit the {len(args)} positional arguments"
    stacked: dict[Tensor, Tensor] = {}
    with at_user_line():
        for n, axis in enumerate(spread((in_axes, 0), structure, mismatch, int)):
            if axis is not None and leaves[n] is not None:
                leaves[n] = _example_of(leaves[n], axis, stacked)
        size = _common_size(stacked)
    first_source, writes = len(trace.size_sources), len(trace.targets)
    args, kwargs = tree.unflatten(structure, iter(leaves))
    result = function(*args, **kwargs)
    if len(trace.targets) > writes:
        raise unsupported(hints.write_to("an array that all examples of tw.vmap share"))

    leaves = []
    structure = tree.flatten(result, leaves, records=True)
    axes = spread(
        out_axes, structure, f"out_axes is {out_axes!r}, which does not fit the result", int
    )
    with at_user_line(), stamping(made_by="vmap"):
        outputs = {n: tensor_of(x) for n, x in enumerate(leaves) if x is not None}
        sources = trace.size_sources[first_source:]
        found, trace.size_sources[first_source:] = batched(
            size, stacked, [*outputs.values()], sources
        )
        for (n, one), x in zip(outputs.items(), found, strict=True):
            leaves[n] = _result(x, one, size, axes[n])
    return tree.unflatten(structure, iter(leaves))


def _example_of(leaf: Any, axis: int, stacked: dict[Tensor, Tensor]) -> Tracer:
    whole = tensor_of(leaf)
    if not whole.rank:
        raise invalid("tw.vmap cannot map over a single number. Give None for it in in_axes.")
    whole = views.move_axis(whole, to_axis(axis, whole.rank), 0)
    stacked[one := Tensor(TensorType(whole.dtype, whole.shape[1:]))] = whole
    layout = max(layout_of(leaf), Layout.ORDERED if axis else Layout.DENSE)
    refuse = refusing_writes("an argument that is mapped")
    return Tracer(one, layout, is_scalar=True, before_write=refuse)


def _common_size(stacked: dict[Tensor, Tensor]) -> Size:
    if not stacked:
        raise invalid("tw.vmap needs an argument to map over, but in_axes gives it none.")
    size, *others = (x.shape[0] for x in stacked.values())
    for other in others:
        size = require_equal(size, other, "the axes that tw.vmap maps over must have one size")
    stacked.update({one: views.reshape(x, (size, *one.shape)) for one, x in stacked.items()})
    return size


def _result(x: Tensor, one: Tensor, size: Size, axis: int | None) -> Tracer:
    if axis is None:
        if x.rank > one.rank:
            raise invalid("out_axes is None for a result that differs between the examples.")
        return Tracer(x, is_scalar=True)
    x = views.broadcast_to(x, (size, *one.shape))
    return Tracer(views.move_axis(x, 0, to_axis(axis, x.rank)))
