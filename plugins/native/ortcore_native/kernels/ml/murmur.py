"""MurmurHash3's 32-bit hash, by which scikit-learn's feature hashing picks a column."""

from ortcore_native.kernels.ml.lookup import items, string_at
from ortcore_native.language import U8, U32, Builder, Pointer, Value


def _rotated(word: Value, bits: int) -> Value:
    return word << bits | word >> 32 - bits


def _scrambled(word: Value) -> Value:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593


def murmur_hash(
    k: Builder, x: Pointer, count: Value, strings: list[Pointer] | None, seed: Value, y: Pointer
) -> None:
    """Of a string's UTF-8, or of a number's bytes."""
    for item in items(k, count):
        if strings is None:
            key, length = (x + item).cast(U8), k.constant(x.dtype.itemsize)
        else:
            key, length = string_at(strings, x[item])
        state, tail = k.variable(seed.to(U32)), k.variable(k.constant(0, U32))
        for word in k.range(length >> 2):
            mixed = state.value ^ _scrambled(key.cast(U32)[word])
            state.value = _rotated(mixed, 13) * 5 + 0xE6546B64
        for done in k.range(length & 3):
            tail.value = tail.value << 8 | key[length - 1 - done].to(U32)
        result = state.value ^ _scrambled(tail.value) ^ length.to(U32)
        result = (result ^ result >> 16) * 0x85EBCA6B
        result = (result ^ result >> 13) * 0xC2B2AE35
        y[item] = (result ^ result >> 16).to(y.dtype)
