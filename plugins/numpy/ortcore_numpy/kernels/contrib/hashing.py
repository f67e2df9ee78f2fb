"""The 32-bit MurmurHash3, which scikit-learn's feature hashers use."""

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.table import MICROSOFT, register

_WORD = np.dtype("<u4")


@register("MurmurHash3", domain=MICROSOFT)
def murmur_hash_3(x: Array, *, seed: int = 0, positive: int = 1) -> Array:
    """Hashes a string's UTF-8, and a number's little-endian bytes."""
    if x.dtype == object:
        keys = [text.encode() for text in x.flat]
        lengths = np.array([len(key) for key in keys], np.int64)
        data = b"".join(key + bytes(-len(key) % 4) for key in keys)
    else:
        lengths = np.full(x.size, x.itemsize)
        data = x.astype(x.dtype.newbyteorder("<")).tobytes()
    hashes = _hash(np.frombuffer(data, _WORD).astype(np.uint32), lengths, seed % 2**32)
    return hashes.view(np.uint32 if positive == 1 else np.int32).reshape(x.shape)


def _hash(words: Array, lengths: Array, seed: int) -> Array:
    """`words` has the keys one after another, each padded with zeros to whole words."""
    words = _rotated(words * 0xCC9E2D51, 15) * 0x1B873593
    counts = -(-lengths // 4)
    starts, whole = np.cumsum(counts) - counts, lengths // 4
    state = np.full(len(lengths), seed, np.uint32)
    running = np.arange(len(lengths))
    for step in range(whole.max(initial=0)):
        running = running[whole[running] > step]
        state[running] = (
            _rotated(state[running] ^ words[starts[running] + step], 13) * 5 + 0xE6546B64
        )
    has_tail = counts > whole
    state[has_tail] ^= words[(starts + whole)[has_tail]]
    state ^= lengths.astype(np.uint32)
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return state ^ state >> 16


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> (32 - bits)
