"""A lossless encoding in which a mask or a range takes the same few bytes at any length.

A decoder's attention mask is as long as its context, and is fed or passed on for every token.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ortcore.frontend import Array, Value, total_bytes

_WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(frozen=True)
class Compact:
    """A tensor as runs of equal differences between its elements, read as unsigned integers."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # Both are empty for a tensor of zeros.
    differences: Array
    counts: Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Self:
        return cls(tuple(shape), dtype, np.empty(0), np.empty(0))

    def array(self) -> Array:
        if not self.counts.size:
            return np.zeros(self.shape, self.dtype)
        words = np.repeat(self.differences, self.counts).cumsum(dtype=self.differences.dtype)
        return words.view(self.dtype).reshape(self.shape)


def compacted(value: Value) -> Value:
    """The value as a `Compact` if that at least halves it, and otherwise itself."""
    if type(value) is not np.ndarray or value.dtype.hasobject or value.itemsize not in _WORDS:
        return value
    words = value.ravel().view(_WORDS[value.itemsize])
    differences = words.copy()
    differences[1:] -= words[:-1]
    is_last = differences[:-1] != differences[1:]
    runs = np.count_nonzero(is_last) + 1
    if 2 * runs * (value.itemsize + np.intp().itemsize) > value.nbytes:
        return value
    lasts = np.append(np.flatnonzero(is_last), value.size - 1)
    return Compact(value.shape, value.dtype, differences[lasts], np.diff(lasts, prepend=-1))


def expanded(value: Value) -> Value:
    return value.array() if isinstance(value, Compact) else value


def bytes_sent(value: Value) -> int:
    if isinstance(value, Compact):
        return value.differences.nbytes + value.counts.nbytes
    return total_bytes(value)
