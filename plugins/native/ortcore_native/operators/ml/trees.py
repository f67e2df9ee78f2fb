"""The tree ensemble operators: two encodings of trees, read into the same tables."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortcore.plugin import Array
from ortcore_native.kernels.ml import trees as kernels
from ortcore_native.kernels.ml.forest import Forest, Mode, pack
from ortcore_native.kernels.ml.trees import GROUP
from ortcore_native.language import F64, I64, DType
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOATS, ML, lowers
from ortcore_native.lowering.tensors import Tensor, View
from ortcore_native.operators.elementwise import check_choice
from ortcore_native.operators.ml.scores import (
    FEATURES,
    TRANSFORMS,
    best_labels,
    binary_labels,
    both_classes,
    feature_rows,
    real_type,
    strings_or_integers,
    table,
    takes_probabilities,
    transformed,
)
from ortcore_native.runtime import memory

# In the order in which TreeEnsemble numbers them. fmin and fmax skip the NaN of "no vote".
_AGGREGATES: Mapping[str, np.ufunc] = {
    "AVERAGE": np.add,
    "SUM": np.add,
    "MIN": np.fmin,
    "MAX": np.fmax,
}
_MAX_TARGETS = 2**24
# A task's keys and sums should leave room for a tree in the first cache. Fewer rows than the least
# would not repay reading each tree from a farther one.
_TASK_BYTES, _LEAST_TASK_ROWS, _WANTED_TASKS = 16384, 64, 8
_STEP_WORK = 8


class _Columns:
    """A node's list attributes as arrays. Reals are float32 only if nothing needs more."""

    def __init__(self, x: Tensor, attributes: Mapping[str, Any]) -> None:
        self.attributes = attributes
        tensors = (value for value in attributes.values() if isinstance(value, np.ndarray))
        is_wide = any(tensor.dtype == F64 for tensor in tensors)
        self.real: DType = F64 if is_wide else real_type(x)

    def read(self, name: str, dtype: DType = I64, length: int | None = None) -> Array:
        given = self.attributes.get(f"{name}_as_tensor", self.attributes.get(name, ()))
        values = np.asarray(given, dtype).ravel()
        if length is not None and len(values) != length:
            raise ValueError(f"{name} must have {length} values, not {len(values)}")
        return values

    def positions(self, name: str, limit: int | Array, length: int | None = None) -> Array:
        values = self.read(name, I64, length)
        if (outside := values[(values < 0) | (values >= limit)]).size:
            raise ValueError(f"{name} holds {outside[0]}, which is out of range")
        return values

    def missing_is_true(self, length: int) -> Array:
        name = "nodes_missing_value_tracks_true"
        is_given = bool(self.attributes.get(name))
        return self.read(name, I64, length) != 0 if is_given else np.zeros(length, bool)

    def base_values(self, targets: int) -> Array:
        base = self.read("base_values", self.real)
        if len(base) not in (0, 1, targets):
            raise ValueError(f"base_values must have {targets} values, not {len(base)}")
        return base if base.size else np.zeros(1, self.real)

    def target_count(self, name: str, given: int | None) -> int:
        """`name` holds the targets that the leaves vote for."""
        limit = _MAX_TARGETS if given is None else given
        if not 1 <= limit <= _MAX_TARGETS:
            raise ValueError(f"it cannot have {given} targets")
        targets = self.positions(name, limit)
        return given or int(targets.max(initial=0)) + 1


def _node_finder(trees: Array, ids: Array) -> Callable[[Array, Array], Array]:
    """Finds nodes by the pairs of tree id and node id that the older operators name them by."""
    known_trees, known_ids = np.unique(trees), np.unique(ids)

    def key(trees: Array, ids: Array) -> Array:
        return known_trees.searchsorted(trees) * len(known_ids) + known_ids.searchsorted(ids)

    keys, order = np.unique(key(trees, ids), return_index=True)
    if len(keys) < len(ids):
        raise ValueError("two nodes of a tree have the same id")

    def find(wanted_trees: Array, wanted_ids: Array) -> Array:
        if wanted_ids.size and not ids.size:
            raise ValueError("it has votes but no nodes")
        found = order.take(keys.searchsorted(key(wanted_trees, wanted_ids)), mode="clip")
        if (
            lost := np.flatnonzero((trees[found] != wanted_trees) | (ids[found] != wanted_ids))
        ).size:
            raise ValueError(f"tree {wanted_trees[lost[0]]} has no node {wanted_ids[lost[0]]}")
        return found

    return find


def _modes_named(names: Sequence[str], count: int) -> Array:
    known = {mode.name: mode.value for mode in Mode if mode != Mode.BRANCH_MEMBER}
    modes = np.fromiter(map(known.get, names, itertools.repeat(-1)), np.int8)
    if len(modes) != count or (modes < 0).any():
        raise ValueError("nodes_modes must name a mode for each node")
    return modes


def _read_by_ids(columns: _Columns, voter: str) -> Forest:
    """The older encoding, whose votes are in the attributes that begin with `voter`."""
    trees = columns.read("nodes_treeids")
    count = len(trees)
    find = _node_finder(trees, columns.read("nodes_nodeids", I64, count))
    modes = _modes_named(columns.attributes.get("nodes_modes", ()), count)
    is_branch = modes != Mode.LEAF
    numbers = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
    children = [
        find(trees[is_branch], columns.read(f"nodes_{side}nodeids", I64, count)[is_branch])
        for side in ("false", "true")
    ]
    # A tree's root is the first of its nodes that is nobody's child.
    orphans = np.flatnonzero(np.bincount(np.concatenate(children), minlength=count) == 0)
    _, firsts = np.unique(trees[orphans], return_index=True)

    weights = columns.read(f"{voter}_weights", columns.real)
    vote_trees, vote_ids, targets = (
        columns.read(f"{voter}_{name}", I64, len(weights)) for name in ("treeids", "nodeids", "ids")
    )
    voters = ~numbers[find(vote_trees, vote_ids)]
    return Forest(
        modes[is_branch],
        columns.read("nodes_featureids", I64, count)[is_branch],
        columns.read("nodes_values", columns.real, count)[is_branch],
        numbers[np.stack(children, 1)],
        columns.missing_is_true(count)[is_branch],
        np.empty(0, columns.real),
        numbers[orphans[np.sort(firsts)]],
        int((~is_branch).sum()),
        *(field[voters >= 0] for field in (voters, targets, weights)),
    )


def _read_by_positions(columns: _Columns, voter: str) -> Forest:
    """The newer encoding."""
    modes = columns.positions("nodes_modes", Mode.LEAF)
    weights = columns.read(f"{voter}_weights", columns.real)
    branches, leaves = len(modes), len(weights)

    def children(side: str) -> Array:
        is_leaf = columns.read(f"nodes_{side}leafs", I64, branches) != 0
        limits = np.where(is_leaf, leaves, branches)
        numbers = columns.positions(f"nodes_{side}nodeids", limits, branches)
        return np.where(is_leaf, ~numbers, numbers)

    return Forest(
        modes,
        columns.read("nodes_featureids", I64, branches),
        columns.read("nodes_splits", columns.real, branches),
        np.stack([children("false"), children("true")], 1),
        # In this encoding every other runtime finds NaN unequal, whatever the flag.
        columns.missing_is_true(branches) | (modes == Mode.BRANCH_NEQ),
        columns.read("membership_values", columns.real),
        columns.positions("tree_roots", branches),
        leaves,
        np.arange(leaves),
        columns.read(f"{voter}_targetids", I64, leaves),
        weights,
    )


def _scores(
    p: Program, x: Tensor, columns: _Columns, voter: str, aggregate: str, base: Array
) -> View:
    """[N, targets] scores. `base` has a value for each target, and every vote is for one."""
    check_choice("aggregate_function", aggregate, *_AGGREGATES)
    view, real, targets = p.rows(feature_rows(p, x)), columns.real, len(base)
    rows, width = view.shape
    result = p.new((rows, targets), real)
    if p.is_trial:
        return result
    forest = (_read_by_positions if voter == "leaf" else _read_by_ids)(columns, voter)
    if (
        forest.features.min(initial=0) < 0
        or (last := int(forest.features.max(initial=-1))) >= 2**61
    ):
        raise ValueError("a feature's number is out of range")
    p.require(sizes.less(last, width), f"the trees read feature {last}, which the input lacks")
    is_sum = _AGGREGATES[aggregate] is np.add
    packed = pack(forest, _AGGREGATES[aggregate], 0.0 if is_sum else np.nan)
    nodes = memory.aligned_empty(packed.nodes.shape, packed.nodes.dtype)
    nodes[...] = packed.nodes

    votes, stride = None, targets
    if packed.votes:
        firsts, weights = packed.votes
        votes = [table(p, firsts), table(p, weights), weights.shape[1]]
        stride = max(targets, int(firsts.max()) + weights.shape[1])
    # A few trees over many features read too few of them to repay making every key.
    stores_keys = len(packed.columns) <= 2 * packed.steps
    row_bytes = (len(packed.columns) * stores_keys + stride) * real.itemsize
    most = max(_TASK_BYTES // row_bytes, _LEAST_TASK_ROWS)
    groups = sizes.minimum(rows // (_WANTED_TASKS * GROUP) + 1, most // GROUP)
    per_task = sizes.sealed(groups * GROUP)
    p.launch(
        kernels.ensemble,
        view,
        [rows, view.strides[0], targets, per_task, stride],
        table(p, nodes),
        [table(p, packed.trees), len(packed.trees)],
        [table(p, packed.columns), len(packed.columns)],
        votes,
        table(p, base),
        max(len(packed.trees), 1) if aggregate == "AVERAGE" else 1,
        result,
        tasks=sizes.ceil_div(rows, per_task),
        work=rows * (packed.steps * _STEP_WORK + row_bytes),
        scratch=per_task * row_bytes,
        aggregate="SUM" if is_sum else aggregate,
        stores_keys=stores_keys,
    )
    return result


@lowers("TreeEnsembleRegressor", domain=ML, types=FEATURES)
def tree_ensemble_regressor(
    p: Program,
    x: Tensor,
    *,
    aggregate_function: str,
    n_targets: int | None = None,
    post_transform: str,
    **attributes: Any,
) -> Tensor:
    columns = _Columns(x, attributes)
    targets = columns.target_count("target_ids", n_targets)
    base = np.broadcast_to(columns.base_values(targets), targets)
    return transformed(
        p, _scores(p, x, columns, "target", aggregate_function, base), post_transform
    )


@lowers("TreeEnsembleClassifier", domain=ML, types=FEATURES)
def tree_ensemble_classifier(
    p: Program,
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    """Exporters give a binary model one score, that of the second class, under either class id.

    It is a probability if no weight is negative and no transform makes it one; else a margin.
    """
    labels = strings_or_integers("class labels", classlabels_strings, classlabels_int64s)
    columns, classes = _Columns(x, attributes), len(labels)
    voted = np.flatnonzero(np.bincount(columns.positions("class_ids", classes))).tolist()
    base = columns.base_values(classes)
    is_mirrored = classes == 2 and voted == [0] and len(base) == 1
    if classes == 2 and len(base) == 1:
        base = np.where(np.arange(2) == min(voted, default=0), base, 0)
    base = base[:1] if is_mirrored else np.broadcast_to(base, classes)
    scores = _scores(p, x, columns, "class", "SUM", base)
    if classes != 2 or len(voted) != 1:
        return best_labels(p, scores, labels), transformed(p, scores, post_transform)
    is_probability = takes_probabilities(post_transform) and bool(
        (columns.read("class_weights", columns.real) >= 0).all()
    )
    winners = binary_labels(p, scores.sliced(1, voted[0], 1), 0.5 if is_probability else 0, labels)
    pair = both_classes(p, scores, is_probability=is_probability) if is_mirrored else scores
    return winners, transformed(p, pair, post_transform)


@lowers("TreeEnsemble", domain=ML, since=5, types=FLOATS)
def tree_ensemble(
    p: Program,
    x: Tensor,
    *,
    aggregate_function: int,
    n_targets: int | None = None,
    post_transform: int,
    **attributes: Any,
) -> Tensor:
    check_choice("aggregate_function", aggregate_function, *range(len(_AGGREGATES)))
    check_choice("post_transform", post_transform, *range(len(TRANSFORMS)))
    columns = _Columns(x, attributes)
    base = np.zeros(columns.target_count("leaf_targetids", n_targets), columns.real)
    scores = _scores(p, x, columns, "leaf", list(_AGGREGATES)[aggregate_function], base)
    return transformed(p, scores, TRANSFORMS[post_transform], x.dtype)
