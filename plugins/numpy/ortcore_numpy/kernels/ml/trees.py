"""The tree ensemble operators: two encodings of trees, read into the same tables."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, check_choice, tensor_dtype
from ortcore_numpy.kernels.ml.forest import Forest, Mode, Nodes
from ortcore_numpy.kernels.ml.scores import (
    TRANSFORMS,
    both_classes,
    strings_or_integers,
    takes_probabilities,
    transform_named,
)
from ortcore_numpy.kernels.ml.votes import AGGREGATES, Ensemble, Votes
from ortcore_numpy.lookup import Lookup
from ortcore_numpy.table import ML, register


class _Columns:
    """A node's list attributes as arrays. Reals are float32 only if nothing needs more."""

    def __init__(self, node: ir.Node, attributes: Mapping[str, Any]) -> None:
        self._attributes = attributes
        is_narrow = tensor_dtype(node.inputs[0]) in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        tensors = (value for value in attributes.values() if isinstance(value, np.ndarray))
        is_narrow = is_narrow and all(tensor.dtype != np.float64 for tensor in tensors)
        self._real = np.float32 if is_narrow else np.float64

    def read(self, name: str, dtype: type, length: int | None = None) -> Array:
        given = self._attributes.get(f"{name}_as_tensor", self._attributes.get(name, ()))
        values: Array = np.asarray(given, dtype).ravel()
        if length is not None and len(values) != length:
            raise ValueError(f"{name} must have {length} values, not {len(values)}")
        return values

    def integers(self, name: str, length: int | None = None) -> Array:
        return self.read(name, np.int64, length)

    def reals(self, name: str, length: int | None = None) -> Array:
        return self.read(name, self._real, length)

    def missing_is_true(self, length: int) -> Array:
        name = "nodes_missing_value_tracks_true"
        return self.integers(name, length) if self._attributes.get(name) else np.zeros(length, int)

    def base_values(self, targets: int) -> Array:
        base = self.reals("base_values")
        if len(base) not in (0, 1, targets):
            raise ValueError(f"base_values must have {targets} values, not {len(base)}")
        return base if base.size else np.zeros(1, base.dtype)


class _NodeIds:
    """Finds nodes by the pairs of tree id and node id that the older operators name them by."""

    def __init__(self, trees: Array, ids: Array) -> None:
        self._tree, self._id, self._stride = Lookup(trees), Lookup(ids), len(ids) + 1
        self._position = Lookup(self._key(trees, ids))
        if (self(trees, ids) != np.arange(len(ids))).any():
            raise ValueError("two nodes of a tree have the same id")

    def _key(self, trees: Array, ids: Array) -> Array:
        return self._tree(trees) * self._stride + self._id(ids)

    def __call__(self, trees: Array, ids: Array) -> Array:
        positions = self._position(self._key(trees, ids))
        if (positions < 0).any():
            lost = positions.argmin()
            raise ValueError(f"tree {trees[lost]} has no node {ids[lost]}")
        return positions


def _modes_named(names: Array) -> Array:
    known = [mode for mode in Mode if mode != Mode.BRANCH_MEMBER]
    positions = Lookup(np.array([mode.name for mode in known], object))(names)
    if (positions < 0).any():
        raise ValueError(f"{names[positions.argmin()]!r} is not a mode of a node")
    return np.array(known).take(positions)


def _read_by_ids(columns: _Columns, voter: str) -> tuple[Forest, Votes]:
    """The older encoding, whose votes are in the attributes that begin with `voter`."""
    trees = columns.integers("nodes_treeids")
    count = len(trees)
    ids = columns.integers("nodes_nodeids", count)
    find = _NodeIds(trees, ids)
    modes = _modes_named(columns.read("nodes_modes", object, count))
    is_branch = modes != Mode.LEAF
    if_true, if_false = (
        find(trees, np.where(is_branch, columns.integers(name, count), ids))
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    )
    features = columns.integers("nodes_featureids", count)
    splits = columns.reals("nodes_values", count)
    nodes = Nodes(modes, features, splits, if_true, if_false, columns.missing_is_true(count))
    # A tree's root is the first of its nodes that is nobody's child.
    orphans = np.isin(np.arange(count), [if_true[is_branch], if_false[is_branch]], invert=True)
    _, firsts = np.unique(trees[orphans], return_index=True)
    roots = orphans.nonzero()[0][np.sort(firsts)]

    weights = columns.reals(f"{voter}_weights")
    vote_trees, vote_ids, targets = (
        columns.integers(f"{voter}_{name}", len(weights)) for name in ("treeids", "nodeids", "ids")
    )
    return Forest(nodes, roots), Votes(find(vote_trees, vote_ids), targets, weights)


def _target_count(n_targets: int | None, votes: Votes) -> int:
    if n_targets is not None and n_targets < 1:
        raise ValueError(f"n_targets must be positive, not {n_targets}")
    return n_targets or int(votes.targets.max(initial=0)) + 1


@register("TreeEnsembleRegressor", domain=ML, factory=True)
def tree_ensemble_regressor(
    *,
    node: ir.Node,
    aggregate_function: str,
    n_targets: int | None = None,
    post_transform: str,
    **attributes: Any,
) -> Callable[[Array], Array]:
    columns = _Columns(node, attributes)
    forest, votes = _read_by_ids(columns, "target")
    targets = _target_count(n_targets, votes)
    ensemble = Ensemble(forest, votes, targets, aggregate_function)
    base, transform = columns.base_values(targets), transform_named(post_transform)
    return lambda x: transform(ensemble(x) + base).astype(np.float32, copy=False)


@register("TreeEnsembleClassifier", domain=ML, factory=True)
def tree_ensemble_classifier(
    *,
    node: ir.Node,
    classlabels_int64s: tuple[int, ...] = (),
    classlabels_strings: tuple[str, ...] = (),
    post_transform: str,
    **attributes: Any,
) -> Callable[[Array], tuple[Array, Array]]:
    """Exporters give a binary model one score, that of the second class, under either class id.

    It is a probability if no weight is negative and no transform makes it one; else a margin.
    """
    labels = strings_or_integers("class labels", classlabels_strings, classlabels_int64s)
    columns = _Columns(node, attributes)
    forest, votes = _read_by_ids(columns, "class")
    ensemble = Ensemble(forest, votes, len(labels), "SUM")
    base, transform = columns.base_values(len(labels)), transform_named(post_transform)
    voted = np.unique(votes.targets).tolist()
    has_one_score = len(labels) == 2 and len(voted) == 1
    is_probability = takes_probabilities(post_transform) and bool((votes.weights >= 0).all())
    is_mirrored = has_one_score and voted == [0] and len(base) == 1
    if len(labels) == 2 and len(base) == 1:
        base = np.where(np.arange(2) == min(voted, default=0), base, 0)

    def classify(x: Array) -> tuple[Array, Array]:
        scores = ensemble(x) + base
        if has_one_score:
            winners = scores[:, voted[0]] > (0.5 if is_probability else 0)
        else:
            winners = scores.argmax(1)
        if is_mirrored:
            scores = both_classes(scores[:, :1], is_probability)
        return labels.take(winners), transform(scores).astype(np.float32, copy=False)

    return classify


def _within(name: str, positions: Array, count: int | Array) -> Array:
    outside = positions[(positions < 0) | (positions >= count)]
    if outside.size:
        raise ValueError(f"{name} holds {outside[0]}, which is out of range")
    return positions


def _read_by_positions(columns: _Columns) -> tuple[Forest, Votes]:
    """The newer encoding. Its leaves are put after its branches."""
    modes = _within("nodes_modes", columns.integers("nodes_modes"), Mode.LEAF)
    weights = columns.reals("leaf_weights")
    branches, leaves = len(modes), len(weights)

    def children(side: str) -> Array:
        name = f"nodes_{side}nodeids"
        is_leaf = columns.integers(f"nodes_{side}leafs", branches) != 0
        at = _within(name, columns.integers(name, branches), np.where(is_leaf, leaves, branches))
        return at + branches * is_leaf

    fields = (
        columns.integers("nodes_featureids", branches),
        columns.reals("nodes_splits", branches),
        children("true"),
        children("false"),
        # In this encoding every other runtime finds NaN unequal, whatever the flag.
        columns.missing_is_true(branches) | (modes == Mode.BRANCH_NEQ),
    )
    nodes = Nodes(
        np.pad(modes, (0, leaves), constant_values=Mode.LEAF),
        *(np.pad(field, (0, leaves)) for field in fields),
    )
    roots = _within("tree_roots", columns.integers("tree_roots"), branches)
    votes = Votes(branches + np.arange(leaves), columns.integers("leaf_targetids", leaves), weights)
    return Forest(nodes, roots, columns.reals("membership_values")), votes


@register("TreeEnsemble", domain=ML, since=5, factory=True)
def tree_ensemble(
    *,
    node: ir.Node,
    aggregate_function: int,
    n_targets: int | None = None,
    post_transform: int,
    **attributes: Any,
) -> Callable[[Array], Array]:
    check_choice("aggregate_function", aggregate_function, *range(len(AGGREGATES)))
    check_choice("post_transform", post_transform, *range(len(TRANSFORMS)))
    forest, votes = _read_by_positions(_Columns(node, attributes))
    aggregate = list(AGGREGATES)[aggregate_function]
    ensemble = Ensemble(forest, votes, _target_count(n_targets, votes), aggregate)
    transform = list(TRANSFORMS.values())[post_transform]
    return lambda x: transform(ensemble(x)).astype(x.dtype, copy=False)
