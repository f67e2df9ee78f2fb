"""Helpers that let a kernel run on NumPy's arrays or on a library that mirrors them."""

import sys
from typing import Any

import numpy as np

from ortcore.plugin import Array


def namespace(array: Array) -> Any:
    """The module whose functions work on `array`: numpy, or the likes of cupy."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    return sys.modules[type(array).__module__.partition(".")[0]]


def widened(array: Array) -> Array:
    """Floats narrower than 32 bits as float32, for arithmetic; anything else unchanged."""
    if array.dtype.itemsize < 4 and "float" in array.dtype.name:
        return array.astype(np.float32)
    return array


def checked_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
