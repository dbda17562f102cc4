"""The probability of each class, from those within each pair: Wu, Lin and Weng's second method.

It is iterated as LIBSVM does, since the tolerance at which that stops shows in the result.
"""

import numpy as np

from tensorweld.ir.dtype import DType
from tensorweld.ir.node import Tensor, TensorType, constant
from tensorweld.ops import control, indexing, maps, math, reductions, views

_MOST_SWEEPS, _TOLERANCE, _LEAST = 100, 0.005, 1e-7


def coupled(first_wins: Tensor, count: int) -> Tensor:
    """`first_wins` has a column for each pair of `count` classes, in rising order."""
    pair, diagonal = np.zeros((count, count), np.int32), np.eye(count, dtype=bool)
    pair[np.triu_indices(count, 1)] = np.arange(count * (count - 1) // 2)
    # Rows run along the last axis, so that each step is whole vectors of them.
    wins = views.matrix_transpose(math.clip(first_wins, _LEAST, 1 - _LEAST))
    wins = indexing.take(wins, constant(pair + pair.T), 0, clamp=True)
    loses = maps.where(constant(np.tri(count, dtype=bool)[..., None]), wins, 1 - wins)
    loses = maps.where(constant(diagonal[..., None]), 0, loses)
    squares = reductions.sum(loses * loses, 1, keepdims=True)
    matrix = maps.where(constant(diagonal[..., None]), squares, -loses * (1 - loses))

    start = views.full([count, first_wins.shape[0]], 1 / count, DType.FLOAT32)
    number, p = Tensor(TensorType(DType.INT64, ())), Tensor(start.type)
    body = control.draft([number, p], lambda: _sweep(matrix, p, count))
    [result] = control.loop.apply(
        constant(_MOST_SWEEPS),
        constant(True),
        start,
        *body.captured,
        body=body.close(body.captured),
        carried=1,
        shapes=(start.shape,),
    )
    return views.matrix_transpose(result)


def _sweep(matrix: Tensor, before: Tensor, count: int) -> list[Tensor]:
    """Whether any row was still far off, and the next estimate. The other rows keep theirs."""

    def at(x: Tensor, i: int) -> Tensor:
        return views.squeeze(views.narrow(x, 0, i, 1), 0)

    p, image = before, reductions.sum(matrix * before, 1)
    value = reductions.sum(p * image, 0)
    is_far = reductions.max(maps.abs(image - value), 0) >= _TOLERANCE / count
    for i in range(count):
        own, row = at(image, i), at(matrix, i)
        step = (value - own) / at(row, i)
        scale = 1 + step
        value = (value + step * (step * at(row, i) + 2 * own)) / scale / scale
        image = (image + step * row) / scale
        p = maps.where(constant(np.arange(count)[:, None] == i), p + step, p) / scale
    return [reductions.max(is_far), maps.where(is_far, p, before)]
