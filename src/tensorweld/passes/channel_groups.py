"""Work on groups of a convolution's channels, as in a group norm, is done channel by channel.

The result of a convolution lies in memory with its channels last. A loop over one group would
gather every element, whereas all channels can be summed, or scaled, in one pass over the pixels.
"""

from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor
from tensorweld.ir.size import Shape, product
from tensorweld.ops import reductions, views
from tensorweld.ops.conv import convolution
from tensorweld.passes.runner import graph_pass


@graph_pass
def ungroup_channels(graph: Graph) -> Graph:
    if not any(node.op is convolution for node in graph.nodes):
        return graph
    convolved: set[Tensor] = set()
    images: dict[Tensor, Tensor] = {}
    """For a tensor of [batch, group, ...], its elements as [batch, channel, *spatial]."""

    def rule(node: Node) -> Tensor | None:
        result = None
        if node.op.name == "reshape" and node.inputs[0] in convolved:
            if _groups_channels(node.inputs[0].shape, node.output.shape):
                images[node.output] = node.inputs[0]
        elif node.op.kind is Kind.MAP and (operands := _as_images(node, images)):
            image = node.op(*operands, **node.attrs)
            images[result := views.reshape(image, node.output.shape)] = image
        elif node.op.name == "sum" and node.inputs[0] in images:
            result = _sum_by_channels(node, images[node.inputs[0]])
        if node.op is convolution or not convolved.isdisjoint(node.inputs):
            convolved.update(node.outputs if result is None else [result])
        return result

    return graph.rewrite(rule)


def _groups_channels(image: Shape, grouped: Shape) -> bool:
    if len(image) < 3 or len(grouped) < 3 or image[0] != grouped[0] or image == grouped:
        return False
    channels, groups = image[1], grouped[1]
    if not isinstance(channels, int) or not isinstance(groups, int) or not 1 < groups <= channels:
        return False
    return channels % groups == 0 and grouped[2:] in (
        (channels // groups * product(image[2:]),),
        (channels // groups, *image[2:]),
    )


def _as_images(node: Node, images: dict[Tensor, Tensor]) -> list[Tensor] | None:
    """A map's operands, if each is a grouped image or has one value for a whole group."""
    shape = node.output.shape
    forms = {(x.shape, images[x].shape) for x in node.inputs if x in images}
    if len(forms) != 1 or (form := forms.pop())[0] != shape:
        return None
    _, channels, *spatial = form[1]
    operands = []
    for x in node.inputs:
        batch, groups, *within = (1,) * (len(shape) - x.rank) + x.shape
        if x in images or x.rank == 0:
            operands.append(images.get(x, x))
        elif set(within) == {1}:
            each = channels // shape[1] if groups != 1 else 1
            spread = views.broadcast_to(views.reshape(x, (batch, groups, 1)), (batch, groups, each))
            operands.append(views.reshape(spread, (batch, groups * each, *[1] * len(spatial))))
        else:
            return None
    return operands


def _sum_by_channels(node: Node, image: Tensor) -> Tensor | None:
    [x], dtype = node.inputs, image.dtype
    if node.attrs["axes"] != tuple(range(2, x.rank)) or dtype.widened is not dtype:
        return None
    sums = reductions.sum(image, range(2, image.rank))
    grouped = views.reshape(sums, (*x.shape[:2], image.shape[1] // x.shape[1]))
    return views.reshape(reductions.sum(grouped, 2), node.output.shape)
