"""The arithmetic of attention, in an order that no path, tiling, batch or thread count changes.

A query's product with a key is one chain of fused multiply-adds, and an elementwise expression
makes a score of it. The keys are taken in blocks. Each block has its own greatest score, and sums
its weights and its weighted values key by key. The blocks are then merged in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortcore_native.functions import exp_of_nonpositive
from ortcore_native.language import (
    F32,
    Builder,
    Pointer,
    Value,
    fma,
    maximum,
    minimum,
    where,
)

# The keys in a block. Changing it changes results.
BLOCK = 128
# The greatest score starts here, so that minus infinity weighs zero even in a block of no other.
LOWEST = float(np.finfo(np.float32).min)
# What a query gets if its softmax is NaN: that, zero if it sees no key, or zero in any case.
KEEP_NAN, ZERO_IF_BLIND, ZERO_FOR_NAN = range(3)


class Heads(NamedTuple):
    """A tensor of [batch, heads, length, size], by its strides."""

    first: Pointer
    batch: Value
    head: Value
    row: Value
    column: Value

    def at(self, batch: Value, head: Value | int, row: Value | int) -> Pointer:
        return self.first + (batch * self.batch + head * self.head + row * self.row)


class Extent(NamedTuple):
    """The sizes. Each of `heads` heads of keys and values serves `group` heads of queries."""

    heads: Value
    group: Value
    queries: Value
    keys: Value
    size: Value
    value_size: Value


def with_known(k: Builder, values: Sequence[Value], known: Sequence[int | None]) -> list[Value]:
    """Constants in place of the values that are known, so that loops need fewer registers."""
    return [value if n is None else k.constant(n) for value, n in zip(values, known, strict=True)]


class Band(NamedTuple):
    """The keys that a query sees: from `left` before its position to `right` after it."""

    # For each batch: the first query's position, and the count of keys.
    starts: Pointer
    starts_stride: Value
    ends: Pointer
    ends_stride: Value
    left: Value
    right: Value
    # Whether a query past the end, which is padding, sees what the last real one does.
    clamps: Value

    def start(self, batch: Value) -> Value:
        return self.starts[batch * self.starts_stride]

    def visible(self, batch: Value, query: Value) -> tuple[Value, Value]:
        """The first key and the one after the last. Neither falls as the query rises."""
        end, position = self.ends[batch * self.ends_stride], self.start(batch) + query
        position = where(self.clamps != 0, minimum(position, end - 1), position)
        return maximum(position - self.left, 0), minimum(position + self.right + 1, end)


class Softmax(NamedTuple):
    """The greatest score of some keys, and the sum of their weights relative to that."""

    peak: Value
    total: Value

    @classmethod
    def initial(cls, k: Builder, sink: Value | None, lanes: int) -> "Softmax":
        """A sink takes a share of the weight, as one more key would."""
        if sink is None:
            return cls(k.constant(LOWEST, F32, lanes), k.constant(0, F32, lanes))
        peak = maximum(sink, LOWEST)
        return cls(peak, exp_of_nonpositive(sink - peak))

    def merged(self, block: "Softmax") -> tuple["Softmax", "Factors"]:
        peak = maximum(block.peak, self.peak)
        old, new = (usable(exp_of_nonpositive(part.peak - peak)) for part in (self, block))
        factors = Factors(old, new)
        return Softmax(peak, factors.merge(self.total, block.total)), factors


class Factors(NamedTuple):
    old: Value
    new: Value

    def merge(self, old: Value, new: Value) -> Value:
        return fma(old, self.old, new * self.new)


def usable(weight: Value) -> Value:
    """Zero for NaN. Only the total carries a NaN score, so that `ZERO_FOR_NAN` can undo it."""
    return maximum(weight, 0)


def normalizer(total: Value, on_nan: Value) -> Value:
    is_zeroed = ((on_nan == ZERO_FOR_NAN) & (total != total)) | (
        (on_nan != KEEP_NAN) & (total == 0)
    )
    return where(is_zeroed, 0, 1 / total)


def normalized(weighted: Value, factor: Value) -> Value:
    # A skipped block could change only the sign of a zero, which the addition settles.
    return weighted * factor + 0.0
