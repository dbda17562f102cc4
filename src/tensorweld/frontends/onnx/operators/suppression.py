"""Non-maximum suppression as a loop. Each trip keeps one box of every image and class."""

from typing import NamedTuple

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, TensorType, constant
from tensorweld.ops import control, indexing, maps, reductions, views

_KEPT = 2**31 - 1
_DROPPED = _KEPT - 1
"""The state of any other box is its rank, so the least state is the best that is undecided."""


class Boxes(NamedTuple):
    """Each edge is [images, classes, rank], from the best score down."""

    top: Tensor
    left: Tensor
    bottom: Tensor
    right: Tensor

    @property
    def area(self) -> Tensor:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: "Boxes") -> Tensor:
        height = maps.minimum(self.bottom, other.bottom) - maps.maximum(self.top, other.top)
        width = maps.minimum(self.right, other.right) - maps.maximum(self.left, other.left)
        shared = maps.maximum(height, 0) * maps.maximum(width, 0)
        return shared / (self.area + other.area - shared)


def survivors(boxes: Boxes, counts: Tensor, most: Tensor, overlap: Tensor) -> Tensor:
    """Which are kept, of the first `counts` boxes of each class."""
    ranks = maps.cast(views.iota(boxes.top.shape[2]), DType.INT32)
    start = maps.where(ranks < counts, ranks, _DROPPED)
    number, state = Tensor(TensorType(DType.INT64, ())), Tensor(start.type)

    def trip() -> list[Tensor]:
        best = reductions.min(state, 2, keepdims=True)
        chosen = Boxes(*(indexing.gather(x, [best], (0, 1, None), best.shape, True) for x in boxes))
        after = maps.where(chosen.overlap(boxes) > overlap, _DROPPED, state)
        after = maps.where(state < _DROPPED, maps.where(state > best, after, _KEPT), state)
        return [reductions.min(best) < _DROPPED, after]

    body = control.draft([number, state], trip)
    [final] = control.loop.apply(
        maps.minimum(maps.cast(most, DType.INT64), ranks.size),
        constant(True),
        start,
        *body.captured,
        body=body.close(body.captured),
        carried=1,
        shapes=(start.shape,),
    )
    return maps.equal(final, _KEPT)
