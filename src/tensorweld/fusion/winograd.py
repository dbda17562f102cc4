"""Winograd's 3x3 convolution, where the cost model says that its fewer multiplies pay.

The rewrite only spells out the transforms and the products. The fuser then finds that all three
work on one tile of the image at a time, and keeps them in one kernel.

The transforms mix all pixels under a tile, so one huge pixel would spoil windows that do not hold
it. A `where` takes such tiles from a direct product, which is computed for no others.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from tensorweld.fusion.cost import Machine
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.graph import Graph
from tensorweld.ir.node import Kind, Node, Tensor, constant
from tensorweld.ir.provenance import stamping
from tensorweld.ir.size import Shape, ceil_div
from tensorweld.kernel.typical import Typical
from tensorweld.ops import maps, reductions, views
from tensorweld.ops.conv import convolution
from tensorweld.ops.mixing import Matrix, mix
from tensorweld.ops.windows import Sliding, window
from tensorweld.passes.runner import FunctionPass

# Interpolation points, besides infinity, for each size of output tile. Opposite pairs keep the
# matrices sparse, and magnitudes either side of 1 keep their entries, and so the error, small.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_TRANSFORM_OPERATIONS = 24
"""For each element of a transformed tile, its trips through the cache included."""
_LEAST_GAIN = 1.15
_WIDEST_RANGE = 16
"""Of the norms of a tile's pixels. Trained ResNets stay under 6."""
_LEAST_SHARE = 1 / 32
"""Of a filter, against its channel's mean. In trained networks only dead ones are under 1/16."""
_GAIN = 2.0**16
"""More than the transforms magnify a value by, so the check overflows before they do."""
_LARGEST_FILTER = 2.0**64


class _Transforms(NamedTuple):
    data: Matrix
    weights: Array
    results: Matrix


class _Strengths(NamedTuple):
    """Each input channel's share of an output's weights: what it may be, and what it surely is."""

    for_any: Array
    for_all: Array


@cache
def _transforms(tile: int) -> _Transforms:
    """Toom-Cook: evaluate two polynomials at the points, multiply, interpolate; then transpose."""
    points = np.array(_POINTS[tile], float)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(tile + 2)).T
    # Scaling each row's leading entry to 1 saves a multiply, and the weights make up for it.
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in interpolation])[:, None]
    data, results = (
        tuple(map(tuple, matrix.round(12).tolist()))
        for matrix in (interpolation / scales, evaluation(tile).T)
    )
    return _Transforms(data, evaluation(3) * scales, results)


def winograd(machine: Machine) -> FunctionPass:
    return FunctionPass("winograd", lambda graph: _rewrite(graph, machine))


def _rewrite(graph: Graph, machine: Machine) -> Graph:
    if not any(node.op is convolution for node in graph.nodes):
        return graph
    typical = Typical(graph)
    tiled: dict[Tensor, Tensor] = {}

    def rule(node: Node) -> Tensor | None:
        tile = node.op is convolution and _best_tile(node, machine, typical)
        if tile and (strengths := _channel_strengths(node.inputs[1])):
            with stamping(mark="winograd"):
                spoiled = _spoiled_tiles(node, tile, strengths)
                tiles = maps.where(spoiled, _direct_tiles(node, tile), _convolve_tiles(node, tile))
        elif node.op.kind is Kind.MAP and (operands := _as_tiles(node, tiled)):
            tiles = node.op(*operands, **node.attrs)
        else:
            return None
        image = _as_image(tiles, node.output.shape)
        tiled[image] = tiles
        return image

    return graph.rewrite(rule)


def _best_tile(node: Node, machine: Machine, typical: Typical) -> int | None:
    (x, weight), attrs = node.inputs, node.attrs
    if weight.value is None or {x.dtype, weight.dtype} != {DType.FLOAT32} or attrs["groups"] != 1:
        return None
    if (attrs["kernel"], attrs["strides"], attrs["dilations"]) != ((3, 3), (1, 1), (1, 1)):
        return None
    outputs, channels = weight.value.shape[:2]
    height, width = map(typical, attrs["counts"])
    # A batch of unknown size may well be one image, which has the least to gain.
    batch = x.shape[0] if isinstance(x.shape[0], int) else 1

    def seconds(rows: int, matrices: int, transformed: bool) -> float:
        work: int = rows * matrices * channels * outputs
        work += transformed * rows * matrices * (channels + outputs) * _TRANSFORM_OPERATIONS
        streaming: float = 4 * matrices * channels * outputs / machine.memory_bytes_per_second
        return max(work / machine.operations_per_second, streaming)

    costs = {
        tile: seconds(batch * -(-height // tile) * -(-width // tile), (tile + 2) ** 2, True)
        for tile in _POINTS
    }
    best = min(costs, key=costs.__getitem__)
    direct = seconds(batch * height * width, 9, False)
    pays = direct > costs[best] * _LEAST_GAIN + 10 * machine.launch_seconds
    return best if pays else None


def _patches(x: Tensor, conv: Node, tile: int) -> Tensor:
    """The pixels under each tile: [..., tile row, tile column, row in patch, column in patch]."""
    counts = tuple(ceil_div(count, tile) for count in conv.attrs["counts"])
    return window(x, Sliding((tile + 2,) * 2, (tile, tile), (1, 1), conv.attrs["before"], counts))


def _spoiled_tiles(node: Node, tile: int, strengths: _Strengths) -> Tensor:
    """Where a pixel is not finite, would overflow, or would drown another window's terms."""
    x, weight = node.inputs
    assert weight.value is not None
    gain = _GAIN * float(np.abs(weight.value).sum((1, 2, 3)).max(initial=1))
    # Rounding errors add up as squares do, and float64 holds the square of any float32.
    wide, side = maps.cast(x * gain, DType.FLOAT64), tile // 2 + 1
    squares = wide * wide

    def quads(strength: Array) -> Tensor:
        """Cut a patch into quads of 2x2 pixels, and each window holds one of them whole."""
        energies = reductions.sum(squares * constant(strength[:, None, None] ** 2), 1)
        patches = _patches(energies, node, tile)
        return reductions.max(
            views.reshape(patches, (*patches.shape[:3], side, 2, side, 2)), (4, 6)
        )

    upper = quads(strengths.for_any)
    lower = upper if np.array_equal(*strengths) else quads(strengths.for_all)
    # The last tiles overhang the result, and a quad that serves only the overhang is ignored.
    used = views.full([count // 2 + 1 for count in node.attrs["counts"]], 0, wide.dtype)
    sliding = Sliding((side,) * 2, (side - 1,) * 2, (1, 1), (0, 0), upper.shape[1:3])
    least = reductions.min(lower + window(used, sliding, np.inf), (3, 4))
    # A difference, so that two infinities fail too.
    excess = reductions.max(upper, (3, 4)) * _WIDEST_RANGE**-2 - least
    return views.expand_dims(~(excess <= 0), (3, 4, 5))


def _channel_strengths(weight: Tensor) -> _Strengths | None:
    """None if the outputs read mostly different channels, as with an identity or a mask."""
    assert weight.value is not None
    filters = np.abs(weight.value).sum((2, 3), np.float64)
    if not 0 < filters.max(initial=0) < _LARGEST_FILTER:
        return None
    filters = filters[filters.any(1)]
    shares = filters / filters.sum(1, keepdims=True)
    means = shares.mean(0)
    is_common = (shares >= means * _LEAST_SHARE).all(0)
    strengths = _Strengths(np.where(is_common, means, shares.max(0)), means * is_common)
    return strengths if strengths.for_any.sum() < 4 * strengths.for_all.sum() else None


def _direct_tiles(node: Node, tile: int) -> Tensor:
    """As `_convolve_tiles`. Taps recovered from its weights would be inexact, so it has its own."""
    x, weight = node.inputs
    assert weight.value is not None
    windows = window(_patches(x, node, tile), Sliding.over((tile + 2,) * 2, 3))
    windows = views.move_axis(windows, 1, -1)
    taps = weight.value.transpose(2, 3, 1, 0).reshape(-1, len(weight.value))
    return views.reshape(windows, (*windows.shape[:5], len(taps))) @ constant(
        taps, name=weight.name
    )


def _convolve_tiles(node: Node, tile: int) -> Tensor:
    """The result as [batch, tile row, tile column, row in tile, column in tile, channel]."""
    (x, weight), transforms, span = node.inputs, _transforms(tile), tile + 2
    assert weight.value is not None
    patches = views.move_axis(_patches(x, node, tile), 1, -1)
    for axis in (3, 4):
        patches = mix(patches, matrix=transforms.data, axis=axis)

    outputs, channels = weight.value.shape[:2]
    taps = weight.value.transpose(2, 3, 1, 0).reshape(9, -1)
    spectra = (np.kron(transforms.weights, transforms.weights) @ taps).astype(np.float32)
    right = constant(spectra.reshape(span, span, 1, 1, channels, outputs), name=weight.name)
    products = views.transpose(patches, (3, 4, 0, 1, 2, 5)) @ right

    results = views.transpose(products, (2, 3, 4, 0, 1, 5))
    for axis in (3, 4):
        results = mix(results, matrix=transforms.results, axis=axis)
    return results


def _as_image(tiles: Tensor, shape: Shape) -> Tensor:
    batch, rows, columns, height, width, channels = tiles.shape
    whole = (batch, channels, rows * height, columns * width)
    image = views.reshape(views.transpose(tiles, (0, 5, 1, 3, 2, 4)), whole)
    return views.strided_slice(image, (0,) * 4, (1,) * 4, shape)


def _as_tiles(node: Node, tiled: dict[Tensor, Tensor]) -> list[Tensor] | None:
    """A map's operands, if it can run on the tiles, as a bias and an activation can."""
    forms = {(x.shape, tiled[x].shape) for x in node.inputs if x in tiled}
    if len(forms) != 1 or forms.pop()[0] != node.output.shape:
        return None
    operands = []
    for x in node.inputs:
        batch, channels, *spatial = (1,) * (4 - x.rank) + x.shape
        if x not in tiled and spatial != [1, 1]:
            return None
        operands.append(tiled[x] if x in tiled else views.reshape(x, (batch, 1, 1, 1, 1, channels)))
    return operands
