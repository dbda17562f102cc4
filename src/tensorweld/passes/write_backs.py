"""A write through a view of a view, as one write to the tensor behind them.

Front ends spell `x[1:].T[0] = v` as a new value for each view in turn, which would cost the whole
of each.
"""

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Node, Tensor
from tensorweld.ops import views
from tensorweld.passes.runner import graph_pass


@graph_pass
def shorten_write_backs(graph: Graph) -> Graph:
    has_writes = any(node.op.name == "place" for node in graph.nodes)
    return graph.rewrite(_shortened) if has_writes else graph


def _shortened(node: Node) -> Tensor | None:
    write = node.inputs[-1].node if node.op.name in ("reshape", "transpose", "place") else None
    if not write or write.op.name != "place" or not (view := write.inputs[0].node):
        return None
    part, starts, steps = write.inputs[1], write.attrs["starts"], write.attrs["steps"]
    match node.op.name, view.op.name:
        case "transpose", "transpose":
            order = node.attrs["order"]
            if views.inverse_order(order) == view.attrs["order"]:
                starts, steps = ([each[axis] for axis in order] for each in (starts, steps))
                return views.place(view.inputs[0], views.transpose(part, order), starts, steps)
        case "reshape", "reshape" if view.inputs[0].shape == node.output.shape:
            return _with_unit_axes(view.inputs[0], write)
        case "place", "slice" if view.inputs[0] is node.inputs[0]:
            outer = node.attrs["starts"], node.attrs["steps"]
            if outer == (view.attrs["starts"], view.attrs["steps"]):
                starts = [a + step * b for a, step, b in zip(*outer, starts, strict=True)]
                steps = [a * b for a, b in zip(outer[1], steps, strict=True)]
                return views.place(node.inputs[0], part, starts, steps)
    return None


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
