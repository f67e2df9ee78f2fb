"""Deciding whether the shards of a batch add up to the whole, by a trial on a few rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ortcore.errors import FallbackWarning, InvalidArgument, warn
from ortcore.frontend import Array
from ortcore_training.api.shards import Batch, Result
from ortcore_training.models.layout import Layout

Compute: TypeAlias = Callable[[Batch, Sequence[range]], Result]

_TRIAL_ROWS = 5
# Sums in another order differ by far less, and a loss that mixes rows by far more.
_TOLERANCE = 1e-4
_CURE = ". Pass exact=False to split it all the same"
_UNEVEN = f"the means in the loss count different rows{_CURE}"


class _Split(NamedTuple):
    """The inputs and the outputs that have rows."""

    inputs: frozenset[str]
    outputs: frozenset[str]


class Splitter:
    def __init__(self, layout: Layout, *, is_exact: bool) -> None:
        self._layout, self._is_exact = layout, is_exact
        self._warned: set[str] = set()
        # Once it is known: how batches are split, or why they are not.
        self._split: _Split | None = None
        self._obstacle = ""
        if layout.updates and is_exact:
            self._obstacle = f"BatchNormalization takes its statistics from all rows{_CURE}"

    def run(
        self, batch: Batch, replicas: int, compute: Compute
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The whole batch's gradients, and its other outputs."""
        if replicas > 1 and not self._split:
            self._obstacle = self._obstacle or self._trial(batch, compute)
            self._warn_once(self._obstacle)
        count = min(replicas, batch.rows)
        if count > 1 and self._split and self._split.inputs <= batch.names:
            result = compute(batch._replace(names=self._split.inputs), batch.even_parts(count))
            if result.weighing.is_exact or not self._is_exact:
                return result.gradients, result.joined(self._layout, self._split.outputs)
            self._warn_once(_UNEVEN)
        result = compute(batch, batch.even_parts(1))
        return result.gradients, result.joined(self._layout)

    def _trial(self, batch: Batch, compute: Compute) -> str:
        """Compare two unequal shards with the same rows together. Gives the obstacle, if any.

        Rows that show nothing, as when all their labels are ignored, leave it to the next batch.
        """
        if not batch.names:
            return "the model fixes the size of its batch"
        if (rows := min(batch.rows, _TRIAL_ROWS)) < 2:
            return ""
        try:
            whole = compute(batch, [range(rows)])
            split = compute(batch, [range(rows // 2), range(rows // 2, rows)])
        except InvalidArgument as error:
            compute(batch, batch.even_parts(1))  # Bad input is the caller's to hear of.
            return f"the model cannot take part of a batch ({error})"
        expected = whole.joined(self._layout)
        with_rows = {n for n, x in expected.items() if x.shape != split.outputs[0][n].shape}
        try:
            found = split.joined(self._layout, with_rows)
        except ValueError:
            return "an output has its rows along another axis than the first"
        if self._is_exact:
            if not split.weighing.is_exact:
                self._warn_once(_UNEVEN)
                return ""
            if not 0 < _norm(whole.gradients.values()) < np.inf:
                return ""
            pairs = [([found[name]], [expected[name]]) for name in expected]
            pairs.append(([*split.gradients.values()], [*whole.gradients.values()]))
            if not all(_is_close(*pair) for pair in pairs):
                return f"the model mixes rows, or they are not along its first axis{_CURE}"
        self._split = _Split(batch.names, frozenset(with_rows))
        return ""

    def _warn_once(self, reason: str) -> None:
        if reason and reason not in self._warned:
            self._warned.add(reason)
            warn(f"The batch runs on one node, since {reason}.", FallbackWarning)


def _norm(arrays: Iterable[Array]) -> float:
    return float(np.linalg.norm([np.linalg.norm(x.astype(np.float64).ravel()) for x in arrays]))


def _is_close(found: Sequence[Array], expected: Sequence[Array]) -> bool:
    """By the norm of all the arrays together. Infinities, as in masked scores, must be equal."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return False
    with np.errstate(invalid="ignore"):
        error = _norm(
            np.where(a == b, 0, a - b.astype(np.float64)) for a, b in zip(found, expected)
        )
    return error <= _TOLERANCE * _norm(np.where(np.isinf(x), 0, x) for x in expected)
