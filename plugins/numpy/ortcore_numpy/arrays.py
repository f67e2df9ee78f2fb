"""Helpers that let a kernel run on NumPy's arrays or on a library that mirrors them."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias

import ml_dtypes
import numpy as np

from ortcore.plugin import Array

Rest = ParamSpec("Rest")
# Integers that were an attribute in older versions of an operator and are an input in newer ones.
Integers: TypeAlias = Array | Sequence[int]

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


def integers(values: Integers) -> list[int]:
    """A shape-like operand or attribute as Python integers, which cannot overflow."""
    return values.ravel().tolist() if hasattr(values, "ravel") else list(values)


def optional_integers(values: Integers | None) -> list[int] | None:
    return None if values is None else integers(values)


def as_scalar(array: Array, name: str) -> Array:
    """An operand that must have one element, with no axes."""
    if array.size != 1:
        raise ValueError(f"{name} must have one element, but has shape {array.shape}")
    return array.reshape(())


def scalar(array: Array, name: str) -> Any:
    """The one element of an operand, as a Python number."""
    return as_scalar(array, name).item()


def check_choice(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """A subscript that applies `index` to one axis, counted from the front."""
    return (*[slice(None)] * axis, index, ...)


def check_same_type(first: Array, *others: Array) -> None:
    for other in others:
        if other.dtype != first.dtype:
            raise ValueError(f"the inputs must have one type, not {first.dtype} and {other.dtype}")


def check_indices(indices: Array, size: int) -> None:
    """Array libraries wrap a bad index round, or overlook it when the result is empty."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for a dimension of size {size}")


def from_front(indices: Array, size: int) -> Array:
    """Checked indices as int64, with the negative ones counted from the front."""
    check_indices(indices, size)
    indices = indices.astype(np.int64, copy=False)
    return indices + size * (indices < 0)


def extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The lowest and highest finite values of a numeric type."""
    info = ml_dtypes.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)
    plain = int if is_integer(dtype) else float
    return plain(info.min), plain(info.max)
