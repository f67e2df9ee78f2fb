"""Decision trees as flat tables, descended a level at a time for many rows and trees at once."""

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.lookup import Lookup

# Pairs of a row and a tree that descend together: few enough that their tables stay in cache.
_WALKERS = 1 << 14
# Looking for walkers that have arrived costs about half a level, so it is not done at each.
_LEVELS_BETWEEN_CHECKS = 3
_WORTH_DROPPING = 0.7
_FEW_WALKERS = 512


class Mode(enum.IntEnum):
    """A branch's test. The numbers are TreeEnsemble's."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


@dataclass(frozen=True)
class Nodes:
    """Each field has an entry for each node. Children are positions; those of leaves are unused."""

    modes: Array
    features: Array
    splits: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array


class Forest:
    """Finds the leaf that each row reaches in each tree.

    Every ordering test is restated as `value > threshold`, which picks the second of a node's two
    children. A leaf is its own child, so a walker that has arrived needs no special care.
    `members` lists the sets of the membership tests in their order, each ended by a NaN.
    """

    def __init__(self, nodes: Nodes, roots: Array, members: Array | None = None) -> None:
        modes, is_branch = nodes.modes, nodes.modes != Mode.LEAF
        self.roots, self.is_branch = roots, is_branch
        self.dtype: np.dtype[Any] = nodes.splits.dtype
        self._features = np.where(is_branch, nodes.features, 0).astype(np.intp)
        if self._features.min(initial=0) < 0:
            raise ValueError(f"feature {self._features.min()} is negative")
        self._width = int(self._features.max(initial=0)) + 1

        is_inclusive = np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE))
        self._thresholds = np.where(is_inclusive, np.nextafter(nodes.splits, -np.inf), nodes.splits)
        true_is_second = ~np.isin(modes, (Mode.BRANCH_LEQ, Mode.BRANCH_LT, Mode.BRANCH_NEQ))
        # No value exceeds NaN, so a test with a foregone result puts that result first.
        is_always_met = is_inclusive & (nodes.splits == -np.inf)
        self._thresholds[is_always_met] = np.nan
        true_is_second ^= is_always_met
        true_is_second |= np.isnan(nodes.splits) & (modes != Mode.BRANCH_NEQ)

        children = np.stack([nodes.if_false, nodes.if_true], 1).astype(np.intp)
        children = np.where(true_is_second[:, None], children, children[:, ::-1])
        children = np.where(is_branch[:, None], children, np.arange(len(modes))[:, None])
        self._children = children.ravel()
        self._levels = _levels(children, is_branch)
        self._depth = len(self._levels)

        self._nan_is_second = (nodes.missing_is_true != 0) == true_is_second
        is_equality = np.isin(modes, (Mode.BRANCH_EQ, Mode.BRANCH_NEQ))
        self._is_equality = is_equality if is_equality.any() else None
        is_membership = modes == Mode.BRANCH_MEMBER
        self._sets = _Sets(is_membership, members) if is_membership.any() else None

    def over_trees(self, combine: np.ufunc, by_leaf: Array) -> Array:
        """For each tree, the entries of its leaves combined. `by_leaf` has one for every node."""
        combined, children = by_leaf.copy(), self._children.reshape(-1, 2)
        for level in reversed(self._levels):
            combined[level] = combine(*combined[children[level].T])
        return combined[self.roots]

    def leaves(self, x: Array) -> Array:
        """[trees, rows] positions of leaves."""
        rows, width = x.shape
        if width < self._width:
            raise IndexError(f"the trees read feature {self._width - 1}; the input has {width}")
        values = x.astype(self.dtype, copy=False).ravel()
        has_nan = bool(np.isnan(values).any())
        step = max(_WALKERS // max(rows, 1), 1)
        starts = np.tile(np.arange(rows) * width, min(step, len(self.roots)))
        found = np.empty((len(self.roots), rows), np.intp)
        for first in range(0, len(self.roots), step):
            at = self.roots[first : first + step].repeat(rows)
            self._descend(at, starts[: len(at)], values, has_nan, found[first : first + step])
        return found

    def _descend(self, at: Array, starts: Array, values: Array, has_nan: bool, out: Array) -> None:
        """Take walkers from the nodes `at` to their leaves. `starts` locates their rows."""
        out = out.reshape(-1)
        walking: Array | slice = slice(None)
        for level in range(1, self._depth + 1):
            where = self._features.take(at, mode="wrap")
            where += starts
            second = self._picks_second(at, values.take(where, mode="wrap"), has_nan)
            at += at
            at += second
            at = self._children.take(at, mode="wrap")
            if level % _LEVELS_BETWEEN_CHECKS == 0 and level + 1 < self._depth:
                going_on = self.is_branch.take(at, mode="wrap")
                count = np.count_nonzero(going_on)
                if not count:
                    break
                if len(at) > _FEW_WALKERS and count < _WORTH_DROPPING * len(at):
                    out[walking] = at
                    kept = going_on.nonzero()[0]
                    at, starts = at.take(kept), starts.take(kept)
                    walking = kept if isinstance(walking, slice) else walking.take(kept)
        out[walking] = at

    def _picks_second(self, at: Array, values: Array, has_nan: bool) -> Array:
        thresholds = self._thresholds.take(at, mode="wrap")
        second = values > thresholds
        if self._is_equality is not None:
            second ^= self._is_equality.take(at) & (values >= thresholds)
        if self._sets is not None:
            asking = self._sets.is_owner.take(at).nonzero()[0]
            second[asking] = self._sets.contain(at.take(asking), values.take(asking))
        if has_nan:
            second |= np.isnan(values) & self._nan_is_second.take(at)
        return second


class _Sets:
    """The sets of all membership tests, as one table of (node, value) pairs."""

    def __init__(self, is_owner: Array, members: Array | None) -> None:
        self.is_owner = is_owner
        owners = is_owner.nonzero()[0]
        members = np.empty(0) if members is None else members
        if members.size and not np.isnan(members[-1]):
            members = np.append(members, np.nan)
        ends = np.isnan(members)
        if ends.sum() != len(owners):
            raise ValueError(f"membership_values has {ends.sum()} sets for {len(owners)} tests")
        values, self._stride = members[~ends], len(members)
        self._code_of = Lookup(values)
        self._pairs = Lookup(self._pair(owners[ends.cumsum()[~ends]], values))

    def _pair(self, nodes: Array, values: Array) -> Array:
        return nodes * self._stride + self._code_of(values)

    def contain(self, nodes: Array, values: Array) -> Array:
        return self._pairs(self._pair(nodes, values)) >= 0


def _levels(children: Array, is_branch: Array) -> list[Array]:
    """The branches by depth. They may share a child, but not form a cycle."""
    parents = np.bincount(children[is_branch].ravel(), minlength=len(children))
    levels, level = [], (is_branch & (parents == 0)).nonzero()[0]
    while level.size:
        levels.append(level)
        below, counts = np.unique(children[level], return_counts=True)
        parents[below] -= counts
        level = below[is_branch[below] & (parents[below] == 0)]
    if parents.any():
        raise ValueError("the nodes of a tree form a cycle")
    return levels
