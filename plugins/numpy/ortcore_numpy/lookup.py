"""Finding each element of a tensor among fixed keys."""

import itertools

import numpy as np

from ortcore.plugin import Array


class Lookup:
    """Gives each element's position among `keys`, or -1. Of repeated keys the last counts.

    Any NaN matches a NaN key.
    """

    def __init__(self, keys: Array) -> None:
        self._is_text = keys.dtype.hasobject
        if self._is_text:
            self._by_text = {key: position for position, key in enumerate(keys.tolist())}
        else:
            self._sorted, from_end = np.unique(keys[::-1], return_index=True)
            self._positions = len(keys) - 1 - from_end

    def __call__(self, x: Array) -> Array:
        if x.dtype.hasobject != self._is_text:
            kinds = ("strings", "numbers") if self._is_text else ("numbers", "strings")
            raise ValueError("the node looks up {}, but the input holds {}".format(*kinds))
        if self._is_text:
            found = map(self._by_text.get, x.ravel().tolist(), itertools.repeat(-1))
            return np.fromiter(found, np.intp, x.size).reshape(x.shape)
        if not self._sorted.size:
            return np.full(x.shape, -1, np.intp)
        slots = self._sorted.searchsorted(x)
        nearest = self._sorted.take(slots, mode="clip")
        matches = (nearest == x) | (np.isnan(nearest) & np.isnan(x))
        return np.where(matches, self._positions.take(slots, mode="clip"), -1)
