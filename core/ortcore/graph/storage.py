"""Bringing a model's weights into memory that the session owns.

They are never left mapped from the model's files, because programs overwrite and truncate those. A
cache's files are only ever replaced whole, so a copy there can be mapped: it loads sooner, and
costs memory only for the pages that are read. So can a temporary copy, which spares a large model
from being in memory twice, as it is and as a provider has packed it.
"""

import contextlib
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from ortcore.contract.cache import BlobCache, cache_key
from ortcore.contract.types import Array

LAYOUT_VERSION = 2
_ALIGNMENT = 64
_MIN_CACHED_BYTES = 8 * 2**20
_MIN_SPILLED_BYTES = 256 * 2**20
_CHUNK_BYTES = 2**20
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
    total = sum(piece.length for piece in pieces)
    if cache and cache.is_chosen and _MIN_CACHED_BYTES <= total < cache.max_bytes / 2:
        return _through_cache(pieces, cache)
    if cache and total >= _MIN_SPILLED_BYTES:
        with contextlib.suppress(OSError):  # The disk may be full or read-only.
            return _spilled(pieces, cache)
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


def _spilled(pieces: Sequence[Piece], cache: BlobCache) -> list[Array]:
    starts = []
    with cache.temporary_file() as file:
        for piece in pieces:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            starts.append(file.tell())
            file.writelines(_chunks(piece))
        file.flush()
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return [data[start : start + piece.length] for start, piece in zip(starts, pieces)]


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
    state = xxhash.xxh3_128()
    for piece in pieces:
        for chunk in _chunks(piece):
            state.update(chunk)
    return state.hexdigest()


def _chunks(piece: Piece) -> Iterator[memoryview]:
    """Each overwrites the last."""
    chunk = np.empty(min(piece.length, _CHUNK_BYTES), np.uint8)
    for start in range(0, piece.length, _CHUNK_BYTES):
        part = chunk[: piece.length - start]
        piece.read(piece.offset + start, part)
        yield part.data


def _aligned_bytes(length: int) -> Array:
    block = np.empty(length + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + length]
