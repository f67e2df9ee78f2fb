"""Hash tables of numbers or strings: packing them, and searching them from a kernel.

A table is an array of int64: the shift that leaves a bucket's number, where each bucket's entries
start, and the entries. An entry is a key and its position among the given keys. A string's key is
a hash, so its bytes are compared too.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ortcore.plugin import Array
from ortcore_native.language import I64, U64, Builder, Pointer, Value, where
from ortcore_native.runtime.conversions import encoded

# Odd, with well-mixed bits.
_SPREAD, _BASE = 0x9E3779B97F4A7C15, 0x100000001B3
_NAN_KEY = -1

# A table of strings, with `encoded` of them.
Words: TypeAlias = Sequence[Pointer]


def number_table(keys: Array, positions: Array | None = None) -> Array:
    """Of repeated keys the last is found. Any NaN matches a NaN."""
    if keys.dtype.kind == "f":
        keys = np.where(np.isnan(keys), _NAN_KEY, (keys.astype(np.float64) + 0).view(np.int64))
    keys = keys.astype(np.int64)[::-1]
    positions = (np.arange(len(keys)) if positions is None else positions)[::-1]
    bits = len(keys).bit_length() + 1
    buckets = (keys.view(np.uint64) * np.uint64(_SPREAD) >> np.uint64(64 - bits)).astype(np.int64)
    order = np.argsort(buckets, kind="stable")
    counts = np.bincount(buckets + 1, minlength=2**bits + 1)
    starts = 2 + 2**bits + 2 * counts.cumsum()
    return np.concatenate([[64 - bits], starts, np.stack([keys, positions], 1)[order].ravel()])


def string_table(strings: Sequence[str]) -> tuple[Array, Array, Array]:
    data, bounds = encoded(strings)
    lengths = np.diff(bounds)
    powers = np.full(lengths.max(initial=1), _BASE, np.uint64).cumprod()
    # Each string's bytes and the zero before them, by their distance from its end.
    distances = bounds[1:].repeat(lengths) - 1 - np.arange(len(data) - 1)
    totals = np.cumsum(data[:-1] * powers[distances], dtype=np.uint64)[bounds[1:] - 1]
    hashes = np.diff(totals, prepend=np.uint64(0))
    return number_table(hashes.view(np.int64)), data, bounds


def hashed(state: Value, byte: Value) -> Value:
    """The hash of a string with one more byte. That of no bytes is zero."""
    return (state + byte.to(I64)) * _BASE


def find_number(
    k: Builder, table: Pointer, key: Value, confirm: Callable[[Value], Value] | None = None
) -> Value:
    """The key's position, or -1. `confirm` may turn down a position."""
    if key.dtype.kind == "f":
        key = where(key != key, _NAN_KEY, (key.to(np.dtype(float)) + 0).bits_as(I64))
    key = key.to(I64)
    bucket = table + 1 + (key.to(U64) * _SPREAD >> table[0].to(U64))
    found, entry, end = k.variable(-1), k.variable(bucket[0]), bucket[1]
    with k.loop() as loop:
        at = entry.value
        loop.end_if(at >= end)
        entry.value = at + 2
        with k.when(table[at] == key):
            position = table[at + 1]
            found.value = where(confirm(position), position, -1) if confirm else position
            loop.end_if(found.value >= 0)
    return found.value


def find_string(k: Builder, words: Words, text: Pointer, length: Value, state: Value) -> Value:
    """The position of the `length` bytes at `text`, whose hash is `state`, or -1."""
    table, data, bounds = words

    def is_same(position: Value) -> Value:
        start = bounds[position] + 1
        same = k.variable(bounds[position + 1] - start == length)
        for at in k.range(where(same.value, length, 0)):
            same.value &= data[start + at] == text[at]
        return same.value

    return find_number(k, table, state, is_same)
