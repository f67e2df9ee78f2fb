"""Reading a kernel's operands, and checking them where broadcasting would hide a misfit."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ortcore.contract.types import Array
from ortcore.kit.shapes import broadcasts_to

# Integers that were an attribute in older versions of an operator and are an input in newer ones.
Integers: TypeAlias = Array | Sequence[int]


def check_shape(name: str, array: Any, *sizes: int | str) -> None:
    """A size given as text may be anything; the text names it in the message."""
    if array.ndim != len(sizes) or any(
        size != found for size, found in zip(sizes, array.shape) if not isinstance(size, str)
    ):
        wanted = ", ".join(map(str, sizes))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(array.shape)}")


def check_broadcasts(name: str, array: Any, shape: Sequence[int]) -> None:
    """`array` must broadcast to `shape` without enlarging it."""
    if not broadcasts_to(array.shape, shape):
        raise ValueError(f"{name} has shape {list(array.shape)}, which does not fit {list(shape)}")


def check_in_range(name: str, indices: Array, count: int) -> None:
    """Indices that may not count from the end."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= index < count:
            raise IndexError(f"{name} holds {index}, which is out of range [0, {count - 1}]")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")


def check_choice(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def check_indices(indices: Array, size: int) -> None:
    """Array libraries wrap a bad index round, or overlook it when the result is empty."""
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for a dimension of size {size}")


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


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """A subscript that applies `index` to one axis, counted from the front."""
    return (*[slice(None)] * axis, index, ...)


def extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The lowest and highest finite values of a numeric type."""
    # ml_dtypes gives its 4-bit and 2-bit integers no integer kind.
    is_integer = "int" in dtype.name
    info = ml_dtypes.iinfo(dtype) if is_integer else ml_dtypes.finfo(dtype)
    plain = int if is_integer else float
    return plain(info.min), plain(info.max)
