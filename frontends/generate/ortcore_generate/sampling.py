"""Choosing the next token from its logits."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from ortcore.errors import Fail, InvalidArgument
from ortcore.frontend import Array


class Sampler:
    """At temperature 0 the likeliest token. Otherwise one random number is drawn for each token."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise InvalidArgument(f"temperature is {temperature!r}, but must be 0 or more.")
        if not 0 < top_p <= 1:
            raise InvalidArgument(f"top_p is {top_p!r}, but must be above 0 and at most 1.")
        check_count("top_k", top_k, least=1)
        check_count("seed", seed, least=0)
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        logits = logits.astype(np.float32, copy=False)
        best = int(logits.argmax())  # A NaN's position, if there is one.
        if not math.isfinite(logits[best]):
            raise Fail(f"The model gave {logits[best]} as a logit, so no token can be chosen.")
        if not self._temperature:
            return best
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        (candidates,) = np.nonzero(weights >= self._least_weight(weights))
        totals = weights[candidates].cumsum()
        return int(candidates[totals.searchsorted(self._random.random() * totals[-1])])

    def _least_weight(self, weights: Array) -> float:
        """Of the `top_k` likeliest, the fewest that have `top_p` of their weight. Ties stay in."""
        if self._top_k is None and self._top_p == 1:
            return math.ulp(0)
        ranked = np.sort(weights)[::-1][: self._top_k]
        totals = ranked.cumsum()
        return float(ranked[totals.searchsorted(self._top_p * totals[-1])])


def check_count(name: str, value: Any, *, least: int) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise InvalidArgument(f"{name} is {value!r}, but must be a whole number from {least} up.")
