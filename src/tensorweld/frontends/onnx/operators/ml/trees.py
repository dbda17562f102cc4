"""Tree ensembles: the classifier and the regressor, and TreeEnsemble, which replaces both."""

import numpy as np

from tensorweld.errors import ModelError
from tensorweld.frontends.onnx.context import OnnxNode, Value
from tensorweld.frontends.onnx.operators.ml.attributes import (
    TRANSFORMS,
    chosen,
    listed,
    numbers,
    rows_of,
    transformed,
    two_sided,
)
from tensorweld.frontends.onnx.operators.ml.forest import Branches, Forest, Mode, Votes, aggregate
from tensorweld.frontends.onnx.registry import operator
from tensorweld.frontends.onnx.source import ML
from tensorweld.ir.dtype import Array, DType
from tensorweld.ir.node import Tensor, constant
from tensorweld.ops import maps, math, reductions, views

FLOAT32, FLOAT64 = DType.FLOAT32, DType.FLOAT64
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_LEAF = -1
_MODES = {f"BRANCH_{mode.name}": mode for mode in Mode if mode is not Mode.MEMBER} | {"LEAF": _LEAF}


def _rows(node: OnnxNode) -> Tensor:
    x = node.input(0)
    return rows_of(x, FLOAT64 if x.dtype is FLOAT64 else FLOAT32)


def _ints(node: OnnxNode, name: str) -> Array:
    return numbers(node, name, np.int64)


def _nan_is_true(node: OnnxNode, count: int) -> Array:
    given = _ints(node, "nodes_missing_value_tracks_true")
    return given != 0 if given.size else np.zeros(count, bool)


def _by_ids(node: OnnxNode, prefix: str, dtype: DType) -> tuple[Forest, Votes]:
    """The older form, in which leaves are nodes too, and a node has an id within its tree."""
    trees, ids = _ints(node, "nodes_treeids"), _ints(node, "nodes_nodeids")
    if unknown := set(node.attr("nodes_modes")) - _MODES.keys():
        raise ModelError(f"{min(unknown)!r} is not a mode of a node")
    modes = np.array(list(map(_MODES.__getitem__, node.attr("nodes_modes"))))
    if not 0 < len(modes) == len(trees) == len(ids):
        raise ModelError("it needs a tree, and lists of one length for its nodes")
    is_branch, keys = modes != _LEAF, (trees << 32) + ids
    numbered = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    order = np.argsort(keys, kind="stable")

    def find(trees: Array, ids: Array) -> Array:
        wanted = (trees << 32) + ids
        found = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
        if (keys[found] != wanted).any():
            raise ModelError("it names a node that does not exist")
        return np.asarray(numbered[found])

    def of_branches(values: Array) -> Array:
        if len(values) != len(modes):
            raise ModelError("it needs lists of one length for its nodes")
        return np.asarray(values[is_branch])

    branches = Branches(
        modes[is_branch],
        of_branches(_ints(node, "nodes_featureids")),
        of_branches(numbers(node, "nodes_values", dtype.numpy)),
        find(trees[is_branch], of_branches(_ints(node, "nodes_truenodeids"))),
        find(trees[is_branch], of_branches(_ints(node, "nodes_falsenodeids"))),
        of_branches(_nan_is_true(node, len(modes))),
    )
    roots = numbered[np.unique(trees, return_index=True)[1]]
    voters = find(_ints(node, f"{prefix}_treeids"), _ints(node, f"{prefix}_nodeids"))
    votes = ~voters, _ints(node, f"{prefix}_ids"), numbers(node, f"{prefix}_weights", dtype.numpy)
    return Forest.of(branches, roots), Votes(*(column[voters < 0] for column in votes))


def _combined(forest: Forest, votes: Votes, x: Tensor, count: int, function: str) -> Tensor:
    if function in ("MIN", "MAX"):
        extreme = aggregate(forest, votes, x, count, function.lower())
        return maps.where(math.isinf(extreme), 0, extreme)
    total = aggregate(forest, votes, x, count, "sum")
    return maps.cast(total / len(forest.roots) if function == "AVERAGE" else total, x.dtype)


def _based(node: OnnxNode, scores: Tensor) -> Tensor:
    base = numbers(node, "base_values", scores.dtype.numpy)
    return scores + constant(base) if base.size else scores


@operator("TreeEnsembleRegressor", domain=ML)
def regressor(node: OnnxNode) -> Tensor:
    x, function = _rows(node), node.choice("aggregate_function", "SUM", *_AGGREGATES)
    scores = _combined(*_by_ids(node, "target", x.dtype), x, node.attr("n_targets"), function)
    transform = node.choice("post_transform", *TRANSFORMS)
    return transformed(maps.cast(_based(node, scores), FLOAT32), transform)


@operator("TreeEnsembleClassifier", domain=ML)
def classifier(node: OnnxNode) -> list[Value]:
    x, labels = _rows(node), listed(node, "classlabels_int64s", "classlabels_strings")
    forest, votes = _by_ids(node, "class", x.dtype)
    transform, base = (
        node.choice("post_transform", *TRANSFORMS),
        numbers(node, "base_values", x.dtype.numpy),
    )
    if len(labels) == 2 and len(np.unique(votes.targets)) == 1:
        # One score stands for the second class: its probability, or else a margin.
        score = _combined(forest, votes._replace(targets=votes.targets * 0), x, 1, "SUM")
        score = score + constant(base[-1:]) if base.size else score
        total = int(transform == "NONE" and votes.weights.min() >= 0)
        winner = maps.cast(views.squeeze(score, 1) > total / 2, DType.INT32)
        scores = two_sided(score, total)
    else:
        scores = _based(node, _combined(forest, votes, x, len(labels), "SUM"))
        winner = reductions.argmax(scores, 1)
    return [chosen(node, labels, winner), transformed(maps.cast(scores, FLOAT32), transform)]


@operator("TreeEnsemble", domain=ML)
def ensemble(node: OnnxNode) -> Tensor:
    x, modes = _rows(node), _ints(node, "nodes_modes")
    function, transform = node.attr("aggregate_function", 1), node.attr("post_transform", 0)
    if function not in range(len(_AGGREGATES)) or transform not in range(len(TRANSFORMS)):
        raise ModelError("its aggregate_function or its post_transform has no meaning")
    if not np.isin(modes, list(Mode)).all():
        raise ModelError("a node has a mode that has no meaning")
    weights = numbers(node, "leaf_weights", x.dtype.numpy)

    def children(side: str) -> Array:
        ids, is_leaf = _ints(node, f"nodes_{side}nodeids"), _ints(node, f"nodes_{side}leafs") != 0
        if ((ids < 0) | (ids >= np.where(is_leaf, len(weights), len(modes)))).any():
            raise ModelError("it names a node that does not exist")
        return np.where(is_leaf, ~ids, ids)

    branches = Branches(
        modes,
        _ints(node, "nodes_featureids"),
        numbers(node, "nodes_splits", x.dtype.numpy),
        children("true"),
        children("false"),
        _nan_is_true(node, len(modes)),
    )
    branches = _without_sets(branches, numbers(node, "membership_values", x.dtype.numpy))
    if ((roots := _ints(node, "tree_roots")) < 0).any():
        raise ModelError("it names a node that does not exist")
    votes = Votes(np.arange(len(weights)), _ints(node, "leaf_targetids"), weights)
    forest, count = Forest.of(branches, roots), node.attr("n_targets")
    return transformed(
        _combined(forest, votes, x, count, _AGGREGATES[function]), TRANSFORMS[transform]
    )


def _without_sets(branches: Branches, members: Array) -> Branches:
    """Each test of membership becomes a binary search. A NaN ends each set."""
    owners = np.flatnonzero(branches.modes == Mode.MEMBER)
    if not owners.size:
        return branches
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    if len(sets) < len(owners):
        raise ModelError("each test of membership needs a set")
    nodes = list(zip(*(column.tolist() for column in branches), strict=True))

    def search(owner: int, values: list[float]) -> tuple[float, ...]:
        _, feature, _, *ends, nan_is_true = nodes[owner]
        if len(values) < 2:
            return Mode.EQ, feature, min(values, default=np.nan), *ends, nan_is_true
        half = len(values) // 2
        nodes.extend([search(owner, values[:half]), search(owner, values[half:])])
        return Mode.LT, feature, values[half], len(nodes) - 2, len(nodes) - 1, nan_is_true

    for owner, values in zip(owners.tolist(), sets, strict=False):
        nodes[owner] = search(owner, np.unique(values[~np.isnan(values)]).tolist())
    columns = zip(branches, zip(*nodes, strict=True), strict=True)
    return Branches(*(np.array(new, old.dtype) for old, new in columns))
