"""Bringing the weights that lie within a model's own file into memory.

They are never left mapped from that file, because programs overwrite their models. A cache's
files are only ever replaced whole, so a copy there can be mapped: it loads sooner, and costs
memory only for the pages that are read.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import xxhash

from ortcore.cache import BlobCache, cache_key
from ortcore.graph.nodes import Array
from ortcore.graph.wire import Extent

# Fills the array with that extent of the model.
Read: TypeAlias = Callable[[Extent, Array], None]

LAYOUT_VERSION = 1
_ALIGNMENT = 64
_MIN_CACHED_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**18


def read_weights(
    extents: Mapping[int, Extent], read: Read, cache: BlobCache | None
) -> dict[int, Array]:
    """Each extent's bytes, aligned."""
    if cache and _MIN_CACHED_BYTES <= sum(e.length for e in extents.values()) < cache.max_bytes / 2:
        return _through_cache(extents, read, cache)
    weights = {position: _aligned_bytes(extent.length) for position, extent in extents.items()}
    for position, extent in extents.items():
        read(extent, weights[position])
    return weights


def _through_cache(extents: Mapping[int, Extent], read: Read, cache: BlobCache) -> dict[int, Array]:
    places, size = {}, 0
    for position, extent in extents.items():
        places[position] = slice(size, size + extent.length)
        size += extent.length + -extent.length % _ALIGNMENT
    lengths = [extent.length for extent in extents.values()]
    key = cache_key("weights", LAYOUT_VERSION, lengths, _checksum(extents, read))
    if (blob := cache.get(key)) is None:
        block = _aligned_bytes(size)
        block[:] = 0
        for position, extent in extents.items():
            read(extent, block[places[position]])
        cache.put(key, block.data)
        blob = cache.get(key) or block.data
    data = np.frombuffer(blob, np.uint8)
    return {position: data[place] for position, place in places.items()}


def _checksum(extents: Mapping[int, Extent], read: Read) -> str:
    state, chunk = xxhash.xxh3_128(), np.empty(_CHUNK_BYTES, np.uint8)
    for offset, length in extents.values():
        for start in range(0, length, _CHUNK_BYTES):
            part = chunk[: length - start]
            read(Extent(offset + start, len(part)), part)
            state.update(part.data)
    return state.hexdigest()


def _aligned_bytes(length: int) -> Array:
    block = np.empty(length + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + length]
