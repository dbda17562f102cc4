"""A write through a view of a view, as one write to the tensor behind them.

Front ends spell `x[1:].T[0] = v` as a new value for each view in turn, which would cost the whole
of each.
"""

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor, constant
from tensorweld.ops import indexing, views
from tensorweld.passes.runner import graph_pass


@graph_pass
def shorten_write_backs(graph: Graph) -> Graph:
    has_writes = any(node.op.name in ("place", "scatter") for node in graph.nodes)
    return graph.rewrite(shortened) if has_writes else graph


def shortened(node: Node) -> Tensor | None:
    write = node.inputs[-1].node if node.op.name in ("reshape", "transpose", "place") else None
    if not write or write.op.name not in ("place", "scatter") or not (view := write.inputs[0].node):
        return None
    if write.op.name == "scatter":
        return _scatter_behind(node, view, write) if view.inputs else None
    part, starts, steps = write.inputs[1], write.attrs["starts"], write.attrs["steps"]
    match node.op.name, view.op.name:
        case "transpose", "transpose":
            order = node.attrs["order"]
            if views.inverse_order(order) == view.attrs["order"]:
                starts, steps = ([each[axis] for axis in order] for each in (starts, steps))
                return views.place(view.inputs[0], views.transpose(part, order), starts, steps)
        case "reshape", "reshape" if view.inputs[0].shape == node.output.shape:
            return _with_unit_axes(view.inputs[0], write)
        case "place", "slice" if _puts_back(node, view):
            outer = node.attrs["starts"], node.attrs["steps"]
            starts = [a + step * b for a, step, b in zip(*outer, starts, strict=True)]
            steps = [a * b for a, b in zip(outer[1], steps, strict=True)]
            return views.place(node.inputs[0], part, starts, steps)
    return None


def _puts_back(place: Node, view: Node) -> bool:
    is_there = all(place.attrs[name] == view.attrs[name] for name in ("starts", "steps"))
    return is_there and view.inputs[0] is place.inputs[0]


def _scatter_behind(node: Node, view: Node, write: Node) -> Tensor | None:
    """Each axis has the axis of the updates that it follows, or else its indices."""
    seen, updates, *indices = write.inputs
    given, sizes, base = iter(indices), seen.shape, view.inputs[0]
    axes: list[Tensor | int] = [next(given) if n is None else n for n in write.attrs["sources"]]
    match node.op.name, view.op.name:
        case "transpose", "transpose" if view.attrs["order"] == views.inverse_order(
            node.attrs["order"]
        ):
            axes = [axes[n] for n in node.attrs["order"]]
        case "reshape", "reshape" if base.shape == node.output.shape:
            real = [
                x for x in zip(sizes, axes, strict=True) if x[0] != 1 or isinstance(x[1], Tensor)
            ]
            if [size for size, _ in real] != [size for size in base.shape if size != 1]:
                return None
            axes = [constant(0) if size == 1 else real.pop(0)[1] for size in base.shape]
        case "place", "slice" if _puts_back(node, view):
            for n, (start, step) in enumerate(
                zip(view.attrs["starts"], view.attrs["steps"], strict=True)
            ):
                if (start, step, sizes[n]) == (0, 1, base.shape[n]):
                    continue
                places = views.narrow(views.iota(base.shape[n]), 0, start, sizes[n], step)
                if isinstance(axis := axes[n], int):
                    shape = updates.shape[axis], *[1] * (updates.rank - 1 - axis)
                    axes[n] = views.reshape(views.narrow(places, 0, 0, shape[0]), shape)
                else:  # Its indices are still checked against the slice, and count from that end.
                    axes[n] = indexing.take(places, axis, 0, write.attrs["clamp"])
        case _:
            return None
    sources = tuple(x if isinstance(x, int) else None for x in axes)
    indices = [x for x in axes if isinstance(x, Tensor)]
    return write.op(base, updates, *indices, **{**write.attrs, "sources": sources})


def _with_unit_axes(base: Tensor, write: Node) -> Tensor | None:
    """The same write to `base`, if that differs from the write's own only in axes of size 1."""
    view, part = write.inputs
    axes = zip(view.shape, write.attrs["starts"], write.attrs["steps"], part.shape, strict=True)
    real = [axis for axis in axes if (axis[0], axis[3]) != (1, 1)]
    if [axis[0] for axis in real] != [size for size in base.shape if size != 1]:
        return None
    ranges = [real.pop(0)[1:] if size != 1 else (0, 1, 1) for size in base.shape]
    starts, steps, counts = zip(*ranges, strict=True) if ranges else ((), (), ())
    return views.place(base, views.reshape(part, counts), starts, steps)
