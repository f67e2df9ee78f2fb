"""Helpers that let a kernel run on NumPy's arrays or on a library that mirrors them."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import ml_dtypes
import numpy as np

from ortcore.plugin import Array, as_scalar, check_indices

Rest = ParamSpec("Rest")

NARROW_FLOATS = frozenset(
    np.dtype(scalar)
    for scalar in (
        np.float16,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e4m3fnuz,
        ml_dtypes.float8_e5m2,
        ml_dtypes.float8_e5m2fnuz,
        ml_dtypes.float8_e8m0fnu,
        ml_dtypes.float6_e2m3fn,
        ml_dtypes.float6_e3m2fn,
        ml_dtypes.float4_e2m1fn,
    )
)
NARROW_INTEGERS = frozenset(
    np.dtype(scalar)
    for scalar in (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2)
)
_NUMPY_TYPES = (np.ndarray, np.generic)


def namespace(array: Array) -> Any:
    """The module whose functions work on `array`: numpy, or the likes of cupy."""
    if isinstance(array, _NUMPY_TYPES):
        return np
    return sys.modules[type(array).__module__.partition(".")[0]]


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" or dtype in NARROW_INTEGERS


def widened(array: Array) -> Array:
    """Floats narrower than 32 bits as float32, for arithmetic; anything else unchanged."""
    return array.astype(np.float32) if array.dtype in NARROW_FLOATS else array


def as_float(array: Array) -> Array:
    """As `widened`, and integers as float64."""
    return array.astype(np.float64) if array.dtype.kind in "iu" else widened(array)


def real_valued(
    function: Callable[Concatenate[Array, Rest], Array],
) -> Callable[Concatenate[Array, Rest], Array]:
    """Give a kernel its first input as float32 or float64, and round its result back once."""

    @functools.wraps(function)
    def kernel(x: Array, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Array:
        return function(as_float(x), *args, **kwargs).astype(x.dtype, copy=False)

    return kernel


def scalar(array: Array, name: str) -> Any:
    """The one element of an operand, as a Python number."""
    return as_scalar(array, name).item()


def check_same_type(first: Array, *others: Array) -> None:
    for other in others:
        if other.dtype != first.dtype:
            raise ValueError(f"the inputs must have one type, not {first.dtype} and {other.dtype}")


def from_front(indices: Array, size: int) -> Array:
    """Checked indices as int64, with the negative ones counted from the front."""
    check_indices(indices, size)
    indices = indices.astype(np.int64, copy=False)
    return indices + size * (indices < 0)
