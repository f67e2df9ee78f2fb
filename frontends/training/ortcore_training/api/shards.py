"""Splitting a batch by rows, and putting together what the shards give."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ortcore.frontend import Array
from ortcore_training.models.layout import Artifact, Layout

# Sums in another order differ by far less, and a loss that mixes rows by far more.
_TOLERANCE = 1e-4


class Batch(NamedTuple):
    feed: Mapping[str, Array]
    # The inputs that have a row for each example.
    names: Collection[str]
    rows: int

    @classmethod
    def of(cls, feed: Mapping[str, Array], artifact: Artifact) -> "Batch":
        """Those have a free first axis, as long as that of the first such input."""
        shapes = {name: artifact.ports[name].type.tensor_type.shape.dim for name in feed}
        free = [
            n for n, dims in shapes.items() if feed[n].ndim and not (dims and dims[0].dim_value)
        ]
        rows = len(feed[free[0]]) if free else 0
        return cls(feed, [name for name in free if len(feed[name]) == rows], rows)

    def part(self, rows: range) -> dict[str, Array]:
        return {
            n: x[rows.start : rows.stop] if n in self.names else x for n, x in self.feed.items()
        }

    def even_parts(self, count: int) -> list[range]:
        bounds = (self.rows * number // count for number in range(count + 1))
        return [range(*pair) for pair in itertools.pairwise(bounds)]


@dataclass
class Weighing:
    """What each shard's loss and gradients are multiplied by before they are added."""

    layout: Layout
    weights: list[float] = field(default_factory=list)
    # Whether those suit every mean in the loss.
    is_exact: bool = True

    def __call__(self, outputs: Sequence[Mapping[str, Array]]) -> list[float]:
        counts = np.array([[shard[n] for shard in outputs] for n in self.layout.counts], np.float64)
        self.weights, self.is_exact = [1.0] * len(outputs), True
        if self.layout.counts:
            counts[counts.sum(axis=1) == 0] = 1
            shares = counts / counts.sum(axis=1, keepdims=True)
            self.weights, self.is_exact = (
                shares[0].tolist(),
                np.allclose(shares, shares[0], 1e-6, 0),
            )
        return self.weights


def weighted_sum(arrays: Sequence[Array], weights: Sequence[float]) -> Array:
    """A shard that weighs nothing is left out, since its mean is NaN."""
    total = sum(
        weight * array.astype(np.float64) for array, weight in zip(arrays, weights) if weight
    )
    return np.asarray(total).astype(arrays[0].dtype)


def is_close(found: Sequence[Array], expected: Sequence[Array]) -> bool:
    """By the norm of all the arrays together."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return False
    error = sum(np.sum(np.square(np.float64(a) - np.float64(b))) for a, b in zip(found, expected))
    return bool(error <= _TOLERANCE**2 * sum(np.sum(np.square(np.float64(x))) for x in expected))
