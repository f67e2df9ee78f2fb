"""Cutting a batch into shards of rows, and putting together what the shards give."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ortcore import OrtValue
from ortcore.frontend import Array
from ortcore_training.models.layout import Artifact, Layout


class Batch(NamedTuple):
    feed: Mapping[str, Any]
    # The inputs that have a row for each example.
    names: frozenset[str]
    rows: int

    @classmethod
    def of(cls, given: Mapping[str, Any], artifact: Artifact) -> "Batch":
        """Those have a free first axis, as long as that of the first such input."""
        feed = {name: x.numpy() if isinstance(x, OrtValue) else x for name, x in given.items()}
        shapes = {name: artifact.ports[name].type.tensor_type.shape.dim for name in feed}
        fixed = {name for name, sizes in shapes.items() if sizes and sizes[0].dim_value}
        lengths = {name: len(x) for name, x in feed.items() if np.ndim(x) and name not in fixed}
        rows = next(iter(lengths.values()), 0)
        return cls(feed, frozenset(name for name, n in lengths.items() if n == rows), rows)

    def part(self, rows: range) -> dict[str, Any]:
        cut = slice(rows.start, rows.stop)
        return {name: x[cut] if name in self.names else x for name, x in self.feed.items()}

    def even_parts(self, count: int) -> list[range]:
        bounds = (self.rows * number // count for number in range(count + 1))
        return [range(*pair) for pair in itertools.pairwise(bounds)]


@dataclass
class Weighing:
    """What each shard's loss and gradients are multiplied by before they are added."""

    counts: Sequence[str]
    weights: list[float] = field(default_factory=list)
    # Whether those suit every mean in the loss.
    is_exact: bool = True

    def __call__(self, outputs: Sequence[Mapping[str, Array]]) -> list[float]:
        self.weights = [1.0] * len(outputs)
        if self.counts:
            counts = np.array([[shard[name] for shard in outputs] for name in self.counts], float)
            counts[counts.sum(axis=1) == 0] = 1
            shares = counts / counts.sum(axis=1, keepdims=True)
            self.weights, self.is_exact = (
                shares[0].tolist(),
                np.allclose(shares, shares[0], 1e-6, 0),
            )
        return self.weights


class Result(NamedTuple):
    parts: Sequence[range]
    # Summed over the shards.
    gradients: dict[str, Array]
    # The other outputs of each shard.
    outputs: list[dict[str, Array]]
    weighing: Weighing

    def joined(self, layout: Layout, with_rows: Collection[str] = ()) -> dict[str, Array]:
        """The whole batch's outputs. Those `with_rows` are concatenated, and the others weighed."""
        statistics, found = list(layout.updates.values()), {}
        for name in (*layout.outputs, *statistics):
            arrays = [shard[name] for shard in self.outputs]
            if len(arrays) == 1:
                found[name] = arrays[0]
            elif name in with_rows:
                found[name] = np.concatenate(arrays)
            else:
                by_rows = [len(rows) / self.parts[-1].stop for rows in self.parts]
                weights = by_rows if name in statistics else self.weighing.weights
                found[name] = _weighted_sum(arrays, weights)
        return found


def _weighted_sum(arrays: Sequence[Array], weights: Sequence[float]) -> Array:
    """A shard that weighs nothing is left out, since its mean is NaN."""
    terms = (weight * x.astype(np.float64) for x, weight in zip(arrays, weights) if weight)
    return np.asarray(sum(terms)).astype(arrays[0].dtype)
