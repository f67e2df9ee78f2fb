"""Bringing a model's weights into memory that the session owns.

They are never left mapped from the model's files, because programs overwrite and truncate those. A
cache's files are only ever replaced whole, so a copy there can be mapped: it loads sooner, and
costs memory only for the pages that are read.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from ortcore.contract.cache import BlobCache, cache_key
from ortcore.contract.types import Array

LAYOUT_VERSION = 2
_ALIGNMENT = 64
_MIN_CACHED_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**18
# NumPy asks for huge pages from 4 MB on, which fill several times as fast. Smaller arrays share a
# slab, except the tiny ones, which tend to outlive the rest.
_SHARED_BYTES, _SLAB_BYTES = range(2**16, 2**22), 2**24


class Piece(NamedTuple):
    """Bytes of a file or buffer. `read(offset, target)` fills `target` from there."""

    read: Callable[[int, Array], None]
    offset: int
    length: int


def read_weights(pieces: Sequence[Piece], cache: BlobCache | None) -> list[Array]:
    """Each piece's bytes, aligned."""
    if cache and _MIN_CACHED_BYTES <= sum(p.length for p in pieces) < cache.max_bytes / 2:
        return _through_cache(pieces, cache)
    weights = _allocated([piece.length for piece in pieces])
    for piece, target in zip(pieces, weights):
        piece.read(piece.offset, target)
    return weights


def _allocated(lengths: Sequence[int]) -> list[Array]:
    remaining = sum(n + -n % _ALIGNMENT for n in lengths if n in _SHARED_BYTES)
    arrays, free = [], np.empty(0, np.uint8)
    for length in lengths:
        if length not in _SHARED_BYTES:
            arrays.append(_aligned_bytes(length))
            continue
        if length > len(free):
            free = _aligned_bytes(min(remaining, _SLAB_BYTES))
        arrays.append(free[:length])
        padded = length + -length % _ALIGNMENT
        free, remaining = free[padded:], remaining - padded
    return arrays


def _through_cache(pieces: Sequence[Piece], cache: BlobCache) -> list[Array]:
    places, size = [], 0
    for piece in pieces:
        places.append(slice(size, size + piece.length))
        size += piece.length + -piece.length % _ALIGNMENT
    if (blob := cache.get(_key(pieces, _checksum(pieces)))) is None:
        block, stored = _aligned_bytes(size), xxhash.xxh3_128()
        block[:] = 0
        for piece, place in zip(pieces, places):
            piece.read(piece.offset, block[place])
            stored.update(block[place].data)
        # The file may have changed since the first pass, so the key comes from this one.
        key = _key(pieces, stored.hexdigest())
        cache.put(key, block.data)
        blob = cache.get(key) or block.data
    data = np.frombuffer(blob, np.uint8)
    return [data[place] for place in places]


def _key(pieces: Sequence[Piece], checksum: str) -> str:
    return cache_key("weights", LAYOUT_VERSION, [piece.length for piece in pieces], checksum)


def _checksum(pieces: Sequence[Piece]) -> str:
    state, chunk = xxhash.xxh3_128(), np.empty(_CHUNK_BYTES, np.uint8)
    for read, offset, length in pieces:
        for start in range(0, length, _CHUNK_BYTES):
            part = chunk[: length - start]
            read(offset + start, part)
            state.update(part.data)
    return state.hexdigest()


def _aligned_bytes(length: int) -> Array:
    block = np.empty(length + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + length]
