"""Operators that give a tensor another shape or order."""

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Value
from tensorweld.frontends.onnx.demands import scalar_of
from tensorweld.frontends.onnx.known import Computed, not_equal
from tensorweld.frontends.onnx.registry import operator
from tensorweld.ir.checks import require_at_most, require_equal
from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, as_tensor
from tensorweld.ir.size import Poly, Shape, Size, maximum, minimum, product, substitute
from tensorweld.ops import maps, repeating, views
from tensorweld.ops.shapes import broadcast_shapes, normalize_axes, normalize_axis


@operator("Identity")
def identity(node: OnnxNode) -> Value:
    return node.operands[0]


@operator("Reshape")
def reshape(node: OnnxNode) -> Tensor:
    x, zero_copies = node.input(0), not node.attr("allowzero", 0)
    wanted = node.scope.demands.elements(node.input(1))
    for axis, size in enumerate(wanted if zero_copies else ()):
        if size == 0:
            if axis >= x.rank:
                raise ModelError(f"the 0 at position {axis} of the shape has no axis to copy")
            wanted[axis] = x.shape[axis]
        elif isinstance(size, Poly) and axis < x.rank:
            _require_zero_copies(size, x.shape[axis])
    return views.reshape(x, _resolved(node, x, wanted, zero_copies))


def _require_zero_copies(size: Poly, old: Size) -> None:
    """A symbolic size that turns out to be 0 stands for the old size, so that must be 0 too."""
    factors, *other_terms = size.terms
    if size != old and (other_terms or any(substitute(old, {atom: 0}) != 0 for atom in factors)):
        require_at_most(minimum(old, 1), size, "a 0 in a new shape copies the old size")


def _resolved(node: OnnxNode, x: Tensor, wanted: list[Size | Computed], zero_copies: bool) -> Shape:
    """Measure the sizes that come from data, any of which may turn out to be 0 or -1."""
    computed = [axis for axis, size in enumerate(wanted) if isinstance(size, Computed)]
    if not computed:
        return node.scope.demands.measure(wanted)
    sizes = [scalar_of(s) if isinstance(s, Computed) else as_tensor(s, DType.INT64) for s in wanted]
    rest = as_tensor(1, DType.INT64)
    for axis, size in enumerate(sizes):
        if zero_copies and axis in computed and axis < x.rank:
            sizes[axis] = maps.where(maps.equal(size, 0), x.shape[axis], size)
        rest = rest * maps.abs(sizes[axis])
    left_over = maps.quotient(x.size, rest)
    for axis in computed:
        wanted[axis] = Computed(maps.where(maps.equal(sizes[axis], -1), left_over, sizes[axis]), 0)
    return node.scope.demands.measure(wanted)


@operator("Flatten")
def flatten(node: OnnxNode) -> Tensor:
    x, axis = node.input(0), node.attr("axis", 1)
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return views.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def _stays(node: OnnxNode, size: Size) -> bool:
    if isinstance(size, int):
        return size != 1
    if not node.scope.demands.is_given(size):
        return node.scope.demands.guess(not_equal(size, 1), likely=True)
    require_at_most(1, maximum(size - 1, 1 - size), "a size of 1 is squeezed out")
    return True


@operator("Squeeze")
def squeeze(node: OnnxNode) -> Tensor:
    x, axes = node.input(0), node.axes(1)
    if axes is None or (not axes and not node.has_input(1)):
        return views.reshape(x, [size for size in x.shape if _stays(node, size)])
    for axis in normalize_axes(axes, x.rank):
        require_equal(x.shape[axis], 1, "a squeezed axis must have size 1")
    return views.squeeze(x, axes)


@operator("Unsqueeze")
def unsqueeze(node: OnnxNode) -> Tensor:
    return views.expand_dims(node.input(0), node.ints(1) if node.opset >= 13 else node.attr("axes"))


@operator("Transpose")
def transpose(node: OnnxNode) -> Tensor:
    x = node.input(0)
    return views.transpose(x, node.attr("perm", None) or reversed(range(x.rank)))


@operator("Expand")
def expand(node: OnnxNode) -> Tensor:
    x, demands = node.input(0), node.scope.demands
    wanted = demands.elements(node.input(1))
    for axis in range(-min(x.rank, len(wanted)), 0):
        if isinstance(item := wanted[axis], Computed) and x.shape[axis] != 1:
            size = scalar_of(item)  # It may be 1, which keeps the size that is there.
            wanted[axis] = Computed(maps.where(maps.equal(size, 1), x.shape[axis], size), 0)
    return views.broadcast_to(x, broadcast_shapes(x.shape, demands.measure(wanted)))


@operator("Tile")
def tile(node: OnnxNode) -> Tensor:
    x, repeats = node.input(0), node.sizes(1)
    if len(repeats) != x.rank:
        raise ModelError(f"it needs {x.rank} repeats, not {len(repeats)}")
    return repeating.tile(x, repeats)


@operator("Concat")
def concat(node: OnnxNode) -> Tensor:
    """As in ONNX Runtime and torch, a part that adds nothing need not line up with the others."""
    axis = node.attr("axis")
    parts = [
        x for x in node.inputs if x.shape != (0,) and x.shape[normalize_axis(axis, x.rank)] != 0
    ]
    return views.concat(parts or node.inputs, axis)


def _block_size(node: OnnxNode) -> int:
    block: int = node.attr("blocksize")
    if block < 1 or node.input(0).rank != 4:
        raise ModelError("it needs four axes and a positive blocksize")
    return block


@operator("DepthToSpace")
def depth_to_space(node: OnnxNode) -> Tensor:
    x, block = node.input(0), _block_size(node)
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        parts, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (depth, block, block), (0, 1, 4, 2, 5, 3)  # type: ignore[assignment]
    spread = views.transpose(views.reshape(x, (batch, *parts, height, width)), order)
    return views.reshape(spread, (batch, depth, height * block, width * block))


@operator("SpaceToDepth")
def space_to_depth(node: OnnxNode) -> Tensor:
    x, block = node.input(0), _block_size(node)
    batch, channels, height, width = x.shape
    rows, columns = height // block, width // block
    depth_first = node.choice("mode", "DCR", "CRD") == "DCR"
    blocks = views.reshape(x, (batch, channels, rows, block, columns, block))
    stacked = views.transpose(blocks, (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4))
    return views.reshape(stacked, (batch, channels * block**2, rows, columns))
