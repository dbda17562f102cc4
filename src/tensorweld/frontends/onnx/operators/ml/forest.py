"""Decision trees in one form, whatever the file's, and their walk: a gather for each level."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.ir.checks import require_at_most
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ir.size import Shape
from tensorweld.ops import control, indexing, maps, math, reductions, views

INT32, INT64 = DType.INT32, DType.INT64
_MOST_UNROLLED, _LEVELS_A_TRIP = 64, 16
_BAND, _MOST_BANDS = 16, 4
_IS_EQUALITY, _NAN_PASSES, _FLAG_BITS = 1, 2, 2


class Mode(IntEnum):
    """In the order of TreeEnsemble's codes."""

    LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)


class Branches(NamedTuple):
    """A column for each field of the nodes that are not leaves. Leaf `n` is the node `~n`."""

    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array


class Votes(NamedTuple):
    """What leaves add to the scores."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True)
class Forest:
    """Each node tests `x <= threshold`, or else `x == threshold`, and has two children."""

    features: Array
    thresholds: Array
    is_equality: Array
    nan_passes: Array
    children: Array
    """For each node, where a row goes that passes its test, and where one goes that fails."""
    roots: Array

    @staticmethod
    def of(branches: Branches, roots: Array) -> "Forest":
        modes, features, thresholds, if_true, if_false, nan_is_true = branches
        if len(set(map(len, branches))) > 1 or not roots.size:
            raise ModelError("it needs a tree, and lists of one length for its nodes")
        children = np.stack([if_true, if_false], 1)
        if max(children.max(initial=-1), roots.max()) >= len(modes) or (features < 0).any():
            raise ModelError("a node names a child or a feature that does not exist")
        is_open = (modes == Mode.LT) | (modes == Mode.GTE)
        below = np.where(thresholds == -np.inf, np.nan, np.nextafter(thresholds, -np.inf))
        # Nothing is above a threshold of NaN, as nothing is below it.
        turned = (np.isin(modes, (Mode.GTE, Mode.GT)) & ~np.isnan(thresholds)) | (modes == Mode.NEQ)
        return Forest(
            features,
            np.where(is_open, below, thresholds),
            (modes == Mode.EQ) | (modes == Mode.NEQ),
            (nan_is_true | (modes == Mode.NEQ)) != turned,
            np.where(turned[:, None], children[:, ::-1], children),
            roots,
        )

    def levels(self) -> list[Array]:
        """The trees and their nodes at each depth. Trees may share nodes."""
        levels: list[Array] = []
        level = np.stack([np.arange(len(self.roots)), self.roots])
        while level.size:
            if len(levels) > len(self.children):
                raise ModelError("a tree has a cycle")
            levels.append(level)
            trees, nodes = level[:, level[1] >= 0]
            below = np.unique((self.children[nodes] << 32) + trees[:, None])
            level = np.stack([below & 0xFFFFFFFF, below >> 32])
        return levels


def aggregate(forest: Forest, votes: Votes, x: Tensor, count: int, how: str) -> Tensor:
    """For each row and each of `count` targets, the "sum", "min" or "max" of its leaves' votes.

    Without a vote, that is the reduction's identity. Sums are float64, so that ties stay ties.
    """
    if len(set(map(len, votes))) > 1 or ((votes.targets < 0) | (votes.targets >= count)).any():
        raise ModelError(f"each vote needs a leaf, a weight and one of the {count} targets")
    require_at_most(int(forest.features.max(initial=-1)) + 1, x.shape[1], "a tree reads a feature")
    levels = forest.levels()
    trees, nodes = np.concatenate(levels, 1)
    blank = max(~nodes.min(), votes.leaves.max(initial=-1)) + 1
    combine, identity = {
        "sum": (np.add, 0),
        "min": (np.minimum, np.inf),
        "max": (np.maximum, -np.inf),
    }[how]
    weights = np.full((blank + 1, count), identity, votes.weights.dtype)
    combine.at(weights, (votes.leaves, votes.targets), votes.weights)

    has_say = np.zeros((len(forest.roots), count), bool)
    np.logical_or.at(has_say, trees[nodes < 0], weights[~nodes[nodes < 0]] != identity)
    if has_say.sum(1).max() <= 1:  # As in boosting, where each target has its own trees.
        roots = np.full((count, max(has_say.sum(0).max(), 1)), ~blank)
        for target, own in enumerate(has_say.T):
            roots[target, : own.sum()] = forest.roots[own]
        weights, bands = combine.reduce(weights, 1), [(np.s_[:], len(levels) - 1)]
    else:
        order, bands = _by_depth(levels)
        roots = forest.roots[order]

    places = np.concatenate([forest.children.ravel(), roots.ravel()])
    walk, starts = _Walk(forest, places, x), forest.children.size + np.arange(roots.size)
    parts = [walk.leaves(starts.reshape(roots.shape)[band], depth) for band, depth in bands]
    reached = views.concat(parts, 1)
    found = _at(weights[np.where(places < 0, ~places, blank)], reached)
    found = maps.cast(found, DType.FLOAT64) if how == "sum" else found
    scores: Tensor = getattr(reductions, how)(found, roots.ndim)
    return scores


def _by_depth(levels: list[Array]) -> tuple[Array, list[tuple[slice, int]]]:
    """The trees, deepest first, and runs of them that walk together, each with its depth."""
    depths = np.zeros(levels[0].shape[1], int)
    for depth, (trees, _) in enumerate(levels):
        depths[trees] = depth
    order = np.argsort(-depths, kind="stable")
    cuts = [0]
    for cut in range(_BAND, len(order) - _BAND + 1, _BAND):
        if len(cuts) < _MOST_BANDS and depths[order[cut]] < 0.9 * depths[order[cuts[-1]]]:
            cuts.append(cut)
    return order, [(slice(a, b), int(depths[order[a]])) for a, b in pairwise([*cuts, len(order)])]


def _at(table: Array, places: Tensor) -> Tensor:
    return indexing.take(constant(table), places, 0, clamp=True)


class _Walk:
    """A table has a place for each child of each node, side by side, and then for each root.

    A place holds its node's test, and where that node's first child is. A leaf's test always
    fails, and leads back to the leaf, so every row can walk to the depth of the deepest tree.
    """

    def __init__(self, forest: Forest, places: Array, x: Tensor) -> None:
        def column(values: Array, of_leaves: float) -> Array:
            return np.append(values, np.array(of_leaves, values.dtype))[np.maximum(places, -1)]

        self.x, self.count = x, len(places)
        self.has_equality, self.has_nan_rule = forest.is_equality.any(), forest.nan_passes.any()
        self.feature_bits = int(forest.features.max(initial=0)).bit_length()
        self.flag_bits = _FLAG_BITS if self.has_equality or self.has_nan_rule else 0
        before_second = np.where(places < 0, np.arange(self.count), 2 * places + 1)
        flags = column(forest.is_equality * _IS_EQUALITY + forest.nan_passes * _NAN_PASSES, 0)
        words = (before_second << self.feature_bits | column(forest.features, 0)) << self.flag_bits
        self.words, self.thresholds = words | flags, column(forest.thresholds, np.nan)
        self.is_narrow = self.words.max() < 2**31
        self.tables = self._typed(self.words, self.thresholds)

    def leaves(self, roots: Array, depth: int) -> Tensor:
        """The place that each row reaches from each root."""
        place = views.broadcast_to(constant(roots, INT32), (self.x.shape[0], *roots.shape))
        if not depth:
            return place
        place = self._step(*self._typed(self.words[roots], self.thresholds[roots]), place.shape)
        if depth <= _MOST_UNROLLED:
            return self._descend(place, depth - 1)
        trips = views.iota(-(-(depth - 1) // _LEVELS_A_TRIP))
        [place], _ = control.scan(
            lambda state, _: ([self._descend(state[0], _LEVELS_A_TRIP)], []), [place], [trips]
        )
        return place

    def _typed(self, words: Array, thresholds: Array) -> tuple[Tensor, Tensor]:
        return constant(words, INT32 if self.is_narrow else INT64), constant(thresholds)

    def _descend(self, place: Tensor, levels: int) -> Tensor:
        for _ in range(levels):
            word, threshold = (indexing.take(x, place, 0, clamp=True) for x in self.tables)
            place = self._step(word, threshold, place.shape)
        return place

    def _step(self, word: Tensor, threshold: Tensor, shape: Shape) -> Tensor:
        fields = word >> self.flag_bits if self.flag_bits else word
        feature = fields & (1 << self.feature_bits) - 1
        value = indexing.gather(self.x, [feature], (0, None), shape, clamp=True)
        passes = value <= threshold
        if self.has_equality:
            passes &= maps.equal(word & _IS_EQUALITY, 0) | (value >= threshold)
        if self.has_nan_rule:
            passes |= math.isnan(value) & maps.not_equal(word & _NAN_PASSES, 0)
        second = maps.cast(fields >> self.feature_bits, INT32)
        return maps.where(passes, second - 1, second)
