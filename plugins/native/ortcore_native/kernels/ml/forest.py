"""Packing decision trees into the tables that `trees.py` walks.

Every test is restated as `key > threshold` on unsigned integers that are ordered as the numbers
are. A NaN's key is below all others or above, whichever sends it the right way, so a feature has up
to two columns of keys. Tests for equality and membership become small search trees.
"""

import enum
from typing import NamedTuple

import numpy as np

from ortcore.plugin import Array, Unsupported
from ortcore_native.kernels.ml.trees import GROUP, LOW_NAN, PAIR_WORDS, VOTE_LANES, Field, Tree

# A walk takes about this many steps past a tree's average depth before it looks where it is.
_BLIND_STEPS = 3
_MAX_LEAF_WEIGHTS = 2**28


class Mode(enum.IntEnum):
    """A branch's test. The numbers are TreeEnsemble's."""

    BRANCH_LEQ, BRANCH_LT, BRANCH_GTE, BRANCH_GT, BRANCH_EQ, BRANCH_NEQ, BRANCH_MEMBER = range(7)
    LEAF = 7


class Forest(NamedTuple):
    """A child or a root is the number of a branch, or the complement (~) of that of a leaf."""

    # For each branch. `children` has two columns: if the test fails, and if it holds.
    modes: Array
    features: Array
    splits: Array
    children: Array
    missing_is_true: Array
    # The sets of the membership tests, in order, each ended by a NaN.
    members: Array
    roots: Array
    leaves: int
    # For each weight that a leaf gives to a target.
    voters: Array
    targets: Array
    weights: Array


class Packed(NamedTuple):
    nodes: Array
    trees: Array
    # For each column of keys: its feature, and the key of a NaN.
    columns: Array
    # Unless each tree has one target: the first target of each leaf, and its weights from there.
    votes: tuple[Array, Array] | None
    steps: int


class _Tests(NamedTuple):
    """The second of a test's children is taken if the key is above the threshold."""

    thresholds: Array
    features: Array
    is_nan_high: Array
    children: Array


def pack(forest: Forest, combine: np.ufunc, no_vote: float) -> Packed:
    """Raises ValueError for a cycle. All numbers of nodes must be in range."""
    tests = _tests(forest)
    # With the leaves last and in reverse, a child's number indexes a table of all nodes.
    count, levels = len(tests.children) + forest.leaves, _levels(tests.children)
    depths = np.zeros((2, count))
    lowest, highest = np.full(count, np.iinfo(np.int64).max), np.full(count, -1)
    np.minimum.at(lowest, ~forest.voters, forest.targets)
    np.maximum.at(highest, ~forest.voters, forest.targets)
    deepest, average = depths
    for level in reversed(levels):
        a, b = tests.children[level].T
        deepest[level] = 1 + np.maximum(deepest[a], deepest[b])
        average[level] = 1 + (average[a] + average[b]) / 2
        lowest[level] = np.minimum(lowest[a], lowest[b])
        highest[level] = np.maximum(highest[a], highest[b])

    key, roots, votes = tests.thresholds.dtype, forest.roots, None
    if (lowest[roots] >= highest[roots]).all():
        weights = np.full(forest.leaves, no_vote, forest.weights.dtype)
        combine.at(weights, forest.voters, forest.weights)
        payloads = weights.view(key)
    else:
        leaves = ~np.arange(forest.leaves)
        votes = _vote_rows(forest, lowest[leaves], highest[leaves], combine, no_vote)
        payloads = np.arange(forest.leaves, dtype=key)

    used, column_of = np.unique(2 * tests.features + tests.is_nan_high, return_inverse=True)
    nan_keys = np.where(used % 2, -1, LOW_NAN)
    trees = np.empty((len(roots), len(Tree)), np.int64)
    trees[:, Tree.ROOT] = (len(tests.children) + np.arange(len(roots))) * PAIR_WORDS
    trees[:, Tree.STEPS] = np.minimum(deepest[roots], np.ceil(average[roots]) + _BLIND_STEPS)
    trees[:, Tree.TARGET] = highest[roots].clip(0)
    nodes = _pairs(tests, column_of, roots, payloads)
    columns = np.stack([used // 2, nan_keys], 1)
    return Packed(nodes, trees, columns, votes, int(trees[:, Tree.STEPS].sum()))


def _keys(numbers: Array) -> Array:
    """As `trees.key_of` gives them, but for NaN."""
    bits = (numbers + 0).view(f"i{numbers.itemsize}")
    return np.where(bits < 0, ~bits, bits | np.iinfo(bits.dtype).min).view(f"u{numbers.itemsize}")


def _tests(forest: Forest) -> _Tests:
    modes, splits = forest.modes, forest.splits
    is_unordered = np.isnan(splits) & (modes < Mode.BRANCH_EQ)
    is_inclusive = (modes == Mode.BRANCH_LT) | (modes == Mode.BRANCH_GTE)
    # No number is above infinity, so none passes a test against NaN.
    thresholds = _keys(np.where(is_unordered, np.inf, splits)) - (is_inclusive & ~is_unordered)
    is_swapped = ((modes <= Mode.BRANCH_LT) | (modes == Mode.BRANCH_NEQ)) & ~is_unordered
    children = np.where(is_swapped[:, None], forest.children[:, ::-1], forest.children)
    tests = _Tests(thresholds, forest.features, forest.missing_is_true != is_swapped, children)
    return _with_searches(forest, tests) if (modes >= Mode.BRANCH_EQ).any() else tests


def _members(forest: Forest, tests: _Tests) -> tuple[Array, Array]:
    """The branches that test for a set, and the sets' keys, sorted and without repeats."""
    members, asking = forest.members, np.flatnonzero(forest.modes == Mode.BRANCH_MEMBER)
    members = members if asking.size else members[:0]
    ends = np.isnan(members)
    if (sets := ends.sum() + (members.size and not ends[-1])) != len(asking):
        raise ValueError(f"membership_values has {sets} sets for {len(asking)} tests")
    is_set = forest.modes >= Mode.BRANCH_EQ
    single = np.flatnonzero(
        is_set & (forest.modes != Mode.BRANCH_MEMBER) & ~np.isnan(forest.splits)
    )
    with_nan = np.flatnonzero(is_set & tests.is_nan_high)
    owners = np.concatenate([asking[ends.cumsum()[~ends]], single, with_nan])
    nan_keys = np.full(len(with_nan), LOW_NAN, tests.thresholds.dtype)
    keys = np.concatenate([_keys(members[~ends]), tests.thresholds[single], nan_keys])
    order = np.lexsort([keys, owners])
    owners, keys = owners[order], keys[order]
    is_new = np.ones(len(keys), bool)
    is_new[1:] = (owners[1:] != owners[:-1]) | (keys[1:] != keys[:-1])
    return owners[is_new], keys[is_new]


def _with_searches(forest: Forest, tests: _Tests) -> _Tests:
    """Each set as a binary search among the bounds below and above each of its members."""
    owners, keys = _members(forest, tests)
    bounds = np.stack([keys - 1, keys], 1).ravel()
    is_set = forest.modes >= Mode.BRANCH_EQ
    # An empty set keeps its test, with the same child on both sides.
    parts = [
        tests._replace(
            is_nan_high=tests.is_nan_high & ~is_set,
            children=np.where(is_set[:, None], tests.children[:, :1], tests.children),
        )
    ]
    owner, low, sizes = np.unique(owners, return_index=True, return_counts=True)
    low, high, count = 2 * low, 2 * (low + sizes), len(is_set)
    while owner.size:
        middle = (low + high) // 2
        low, high = np.stack([low, middle + 1], 1), np.stack([middle, high], 1)
        goes_on = low < high
        # A key that is above an odd number of bounds is a member.
        children = tests.children[owner[:, None], low % 2]
        children[goes_on] = count + np.arange(goes_on.sum())
        if count == len(is_set):
            parts[0].thresholds[owner], parts[0].children[owner] = bounds[middle], children
        else:
            never = np.zeros(len(owner), bool)
            parts.append(_Tests(bounds[middle], tests.features[owner], never, children))
        count += goes_on.sum()
        owner, low, high = owner.repeat(2)[goes_on.ravel()], low[goes_on], high[goes_on]
    return _Tests(*map(np.concatenate, zip(*parts)))


def _levels(children: Array) -> list[Array]:
    """The tests, in groups that have no child in an earlier group or their own."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    levels, level = [], np.flatnonzero(parents == 0)
    while level.size:
        levels.append(level)
        below = children[level]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        level = below[parents[below] == 0]
    if parents.any():
        raise ValueError("the nodes of a tree form a cycle")
    return levels


def _vote_rows(
    forest: Forest, lowest: Array, highest: Array, combine: np.ufunc, no_vote: float
) -> tuple[Array, Array]:
    firsts = np.minimum(lowest, highest).clip(0)
    width = -(-int((highest - firsts).max() + 1) // VOTE_LANES) * VOTE_LANES
    if forest.leaves * width > max(_MAX_LEAF_WEIGHTS, 4 * len(forest.weights)):
        raise Unsupported("its leaves vote for targets that lie too far apart")
    if width >= highest.max() + 1:
        # Sums that are always read where they were written are forwarded from the store.
        firsts[:] = 0
    weights = np.full(forest.leaves * width, no_vote, forest.weights.dtype)
    places = forest.voters * width + forest.targets - firsts[forest.voters]
    combine.at(weights, places, forest.weights)
    return firsts, weights.reshape(-1, width)


def _pairs(tests: _Tests, column_of: Array, roots: Array, payloads: Array) -> Array:
    """For each test, and then each root, the records of its two children."""
    key, leaves = tests.thresholds.dtype, len(payloads)
    children = np.concatenate([tests.children, np.stack([roots, roots], 1)])
    if len(children) * PAIR_WORDS >= 2**31:
        raise Unsupported("its trees have too many nodes")
    own = np.arange(len(children))[:, None] * PAIR_WORDS + np.arange(2)
    thresholds = np.concatenate([tests.thresholds, np.full(leaves, np.iinfo(key).max, key)])
    nodes = np.empty((len(children), PAIR_WORDS // 2, 2), key)
    nodes[:, Field.THRESHOLD // 2] = thresholds[children]
    nodes[:, Field.COLUMN // 2] = np.pad(column_of * GROUP, (0, leaves))[children]
    nodes[:, Field.NEXT // 2] = np.where(children < 0, own, children * PAIR_WORDS)
    nodes[:, Field.PAYLOAD // 2] = np.pad(payloads[::-1], (len(column_of), 0))[children]
    return nodes
