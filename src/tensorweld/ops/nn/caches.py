"""Key/value caches that are filled from a position of each sample's own."""

from tensorweld.ir.node import Node, Tensor
from tensorweld.ir.size import Size
from tensorweld.ops import indexing, views
from tensorweld.ops.maps import where
from tensorweld.ops.regions import enclose, region, trace_body

_NAME = "cache_update"


def updated_cache(cache: Tensor | None, new: Tensor, starts: Tensor, length: Size) -> Tensor:
    """[batch, heads, length, depth], with each sample's new rows at its start and zeros after.

    It is a region, so that a model's state can tell it for an append.
    """
    if cache is None:
        return _placed(new, starts, length)
    operands, body, _ = trace_body(_updated, (cache, new, starts, length), {})
    return enclose(region, operands, body, name=_NAME)[0]


def is_cache_update(node: Node) -> bool:
    """Then its operands are the cache, the new rows and the starts."""
    return node.op is region and node.attrs["name"] == _NAME and len(node.inputs) == 3


def _placed(new: Tensor, starts: Tensor, length: Size) -> Tensor:
    batch, heads, count, depth = new.shape
    step, shape = views.iota(length, 1) - starts, (batch, heads, length, depth)
    return where(step < count, indexing.gather(new, [step], (0, 1, None, 3), shape, clamp=True), 0)


def _updated(cache: Tensor, new: Tensor, starts: Tensor, length: Size) -> Tensor:
    grown = views.pad(cache, [(0, 0), (0, 0), (0, length - cache.shape[2]), (0, 0)])
    return where(views.iota(length, 1) < starts, grown, _placed(new, starts, length))
