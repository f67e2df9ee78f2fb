"""Combining what the leaves of a forest give to each target."""

from typing import NamedTuple

import numpy as np

from ortcore.plugin import Array, check_choice
from ortcore_numpy.kernels.ml.forest import Forest
from ortcore_numpy.kernels.ml.scores import feature_rows

# In the order in which TreeEnsemble numbers them. fmin and fmax skip the NaN of "no vote".
AGGREGATES: dict[str, np.ufunc] = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}

# Rows in a pass, and at most so many leaves and weights found in it.
_ROWS, _LEAVES, _WEIGHTS = 4096, 1 << 21, 1 << 17


class Votes(NamedTuple):
    """Each field has an entry for each weight that a leaf gives to a target."""

    leaves: Array
    targets: Array
    weights: Array


class Ensemble:
    """Maps rows of features to [N, targets] scores. A target without votes scores zero."""

    def __init__(self, forest: Forest, votes: Votes, targets: int, aggregate: str) -> None:
        check_choice("aggregate_function", aggregate, *AGGREGATES)
        outside = votes.targets[(votes.targets < 0) | (votes.targets >= targets)]
        if outside.size:
            raise ValueError(f"a leaf votes for target {outside[0]}, but there are {targets}")
        self._forest, self._targets, self._combine = forest, targets, AGGREGATES[aggregate]
        self._divisor = max(len(forest.roots), 1) if aggregate == "AVERAGE" else 1
        self._no_vote = 0.0 if self._combine is np.add else np.nan

        # Boosting gives each tree one target, and then a leaf needs only one column.
        only = _only_targets(forest, votes)
        if only is None:
            self._groups = [(np.arange(len(forest.roots)), slice(None))]
        else:
            self._groups = [((only == t).nonzero()[0], slice(t, t + 1)) for t in np.unique(only)]
        columns = votes.targets if only is None else np.zeros_like(votes.targets)
        shape = (len(forest.is_branch), targets if only is None else 1)
        self._weights = np.full(shape, self._no_vote, votes.weights.dtype)
        self._combine.at(self._weights, (votes.leaves, columns), votes.weights)

    def __call__(self, x: Array) -> Array:
        x = feature_rows(x)
        scores = np.full((len(x), self._targets), self._no_vote, self._weights.dtype)
        step = min(_ROWS, _LEAVES // max(len(self._forest.roots), 1) + 1)
        for start in range(0, len(x), step):
            leaves = self._forest.leaves(x[start : start + step])
            for trees, columns in self._groups:
                chosen = leaves if len(trees) == len(leaves) else leaves[trees]
                self._accumulate(chosen, scores[start : start + step, columns])
        if self._combine is not np.add:
            scores[np.isnan(scores)] = 0
        return scores / self._divisor

    def _accumulate(self, leaves: Array, scores: Array) -> None:
        """Trees count in order, so that a row's score does not depend on its batch."""
        step = max(_WEIGHTS // scores.size, 1)
        for first in range(0, len(leaves), step):
            weights = self._weights.take(leaves[first : first + step], 0, mode="wrap")
            self._combine(scores, weights[0], out=weights[0])
            if scores.size == 1:  # NumPy would reduce a lone column pairwise.
                scores[...] = self._combine.accumulate(weights)[-1]
            else:
                scores[...] = self._combine.reduce(weights)


def _only_targets(forest: Forest, votes: Votes) -> Array | None:
    """The one target of each tree, unless some tree votes for several."""
    lowest = np.full(len(forest.is_branch), np.iinfo(np.int64).max)
    highest = np.full(len(forest.is_branch), -1)
    np.minimum.at(lowest, votes.leaves, votes.targets)
    np.maximum.at(highest, votes.leaves, votes.targets)
    highest = forest.over_trees(np.maximum, highest)
    return None if (forest.over_trees(np.minimum, lowest) < highest).any() else highest.clip(0)
