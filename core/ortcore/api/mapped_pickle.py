"""Pickles whose large arrays lie beside them, so that loading maps those and copies nothing.

A blob is its arrays, each aligned, then the pickle, then the pickle's length. Pickles run code when
they load, so they must come from a folder that only the user can write to.
"""

import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore.contract.types import Array

Pieces: TypeAlias = list[bytes | memoryview]

_ALIGNMENT, _LARGE_BYTES = 64, 1024


def dump_blobs(*contents: object) -> list[Pieces]:
    """A blob for each of the contents. An array that an earlier one holds is not stored again."""
    places: dict[tuple[int, int], tuple[int, int, Array]] = {}
    return [_Pickler(number, places).blob(item) for number, item in enumerate(contents)]


def load_blob(*blobs: memoryview) -> Any:
    """The contents of the last of a series. Large arrays are read-only views of the blobs."""
    return _Unpickler(blobs).load()


class _Place:
    """Stands in a pickle for the function that finds an array in the blobs."""


class _Pickler(pickle.Pickler):
    def __init__(self, number: int, places: dict[tuple[int, int], tuple[int, int, Array]]) -> None:
        self._text = io.BytesIO()
        super().__init__(self._text, pickle.HIGHEST_PROTOCOL)
        self._number, self._places = number, places
        self._pieces: Pieces = []
        self._size = 0

    def blob(self, contents: object) -> Pieces:
        self.dump(contents)
        return [*self._pieces, self._text.getvalue(), self._text.tell().to_bytes(8)]

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, np.dtype) and item == np.dtype(item.type):
            return np.dtype, (item.type,)  # NumPy would load a copy, and identity is compared.
        if type(item) is not np.ndarray or item.nbytes < _LARGE_BYTES or item.dtype.hasobject:
            return NotImplemented
        data = item.ravel().view(np.uint8)
        if (key := (data.ctypes.data, data.size)) not in self._places:
            self._places[key] = self._number, self._size, data
            self._pieces += [data.data, bytes(-data.size % _ALIGNMENT)]
            self._size += data.size + len(self._pieces[-1])
        return _Place, (*self._places[key][:2], item.dtype, item.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, blobs: Sequence[memoryview]) -> None:
        last = blobs[-1]
        super().__init__(io.BytesIO(last[-8 - int.from_bytes(last[-8:]) : -8]))
        self._blobs = blobs

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_mapped, self._blobs) if found is _Place else found


def _mapped(
    blobs: Sequence[memoryview], number: int, offset: int, dtype: Any, shape: tuple[int, ...]
) -> Array:
    return np.ndarray(shape, dtype, blobs[number], offset)
