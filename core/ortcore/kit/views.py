"""Strided views of buffers that have no address yet. Most data movement only changes a view."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ortcore.kit.shapes import broadcasts_to
from ortcore.kit.sizes import Size, common_factor

Ints: TypeAlias = tuple[int, ...]


@dataclass(eq=False)
class Buffer:
    """`size` bytes that get their address later, unless `array` holds them, as for a constant."""

    # Every buffer starts at a multiple of this many bytes.
    ALIGNMENT: ClassVar[int] = 256

    size: int
    array: Any = None


class NeedsCopy(Exception):
    """A view cannot be reshaped by strides alone."""


def _packed_strides(shape: Sequence[int]) -> Ints:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def merged_axes(shape: Sequence[int], *strides: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes, at least one, that walk each tensor in the same order; innermost first."""
    sizes: list[int] = []
    steps: list[list[int]] = [[] for _ in strides]
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            continue
        if sizes and all(s[axis] == inner[-1] * sizes[-1] for s, inner in zip(strides, steps)):
            sizes[-1] *= shape[axis]
            continue
        sizes.append(shape[axis])
        for given, found in zip(strides, steps):
            found.append(given[axis])
    return (sizes, steps) if sizes else ([1], [[0] for _ in strides])


@dataclass(frozen=True)
class View:
    """Strides and offset count elements. The methods that NumPy's arrays have mean the same."""

    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Ints
    strides: Ints
    offset: int = 0

    @classmethod
    def packed(cls, shape: Sequence[int], dtype: np.dtype[Any], array: Any = None) -> "View":
        """All of a new buffer, in row-major order."""
        if min(shape, default=0) < 0:
            raise ValueError(f"shape {list(shape)} has a negative size")
        buffer = Buffer(math.prod(shape) * dtype.itemsize, array)
        return cls(buffer, dtype, tuple(shape), _packed_strides(shape))

    @classmethod
    def channels_last(cls, shape: Sequence[int], dtype: np.dtype[Any]) -> "View":
        """All of a new buffer, with the second axis innermost."""
        stored = cls.packed((shape[0], *shape[2:], shape[1]), dtype)
        return stored.transpose((0, len(shape) - 1, *range(1, len(shape) - 1)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def alignment(self) -> int:
        """The largest power of two, up to the buffer's, that divides the first byte's address."""
        return common_factor(self.offset * self.dtype.itemsize, Buffer.ALIGNMENT)

    @property
    def is_packed(self) -> bool:
        pairs = zip(self.shape, self.strides, _packed_strides(self.shape))
        return 0 in self.shape or all(size == 1 or have == want for size, have, want in pairs)

    @property
    def is_channels_last(self) -> bool:
        return self.ndim > 2 and self.transpose((0, *range(2, self.ndim), 1)).is_packed

    @property
    def T(self) -> "View":
        return self.transpose(range(self.ndim)[::-1])

    def transpose(self, order: Sequence[int]) -> "View":
        shape = tuple([self.shape[axis] for axis in order])
        strides = tuple([self.strides[axis] for axis in order])
        return View(self.buffer, self.dtype, shape, strides, self.offset)

    def swap_last_axes(self) -> "View":
        return self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def squeeze(self, axes: Sequence[int] | None = None) -> "View":
        if axes is not None and any(self.shape[axis] != 1 for axis in axes):
            raise ValueError(f"axes {list(axes)} of shape {self.shape} do not all have size 1")
        kept = (
            n for axis, n in enumerate(self.shape) if (n != 1 if axes is None else axis not in axes)
        )
        return self.reshape(tuple(kept))

    def broadcast_to(self, shape: Ints) -> "View":
        if shape == self.shape:
            return self
        if not broadcasts_to(self.shape, shape):
            raise ValueError(f"shape {self.shape} does not broadcast to {shape}")
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - self.ndim), *strides))

    def reshape(self, *sizes: Any) -> "View":
        """Raises `NeedsCopy` where NumPy would copy."""
        is_sequence = len(sizes) == 1 and not isinstance(sizes[0], int | Size)
        shape = _resolved(sizes[0] if is_sequence else sizes, self)
        if self.is_packed:
            return View(self.buffer, self.dtype, shape, _packed_strides(shape), self.offset)
        runs, (steps,) = merged_axes(self.shape, self.strides)
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, step = runs.pop(0), steps.pop(0)
            if left % size:
                raise NeedsCopy
            strides.append(step)
            left, step = left // size, step * size
        return View(self.buffer, self.dtype, shape, tuple(reversed(strides)), self.offset)

    def __getitem__(self, index: tuple[Any, ...]) -> "View":
        """Slices of the leading axes, perhaps followed by an ellipsis."""
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, part in enumerate(part for part in index if part is not ...):
            start, shape[axis], step = _chosen(shape[axis], part)
            offset += start * strides[axis] if shape[axis] else 0
            strides[axis] *= step if step != 1 and shape[axis] > 1 else 1
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)


def _chosen(length: int, part: slice) -> tuple[int, int, int]:
    """A slice's start, count and step, without `range`, which would fix a `Size`."""
    step = 1 if part.step is None else part.step
    low, high = (0, length) if step > 0 else (-1, length - 1)
    start, stop = (
        default if at is None else max(at + length, low) if at < 0 else min(at, high)
        for at, default in zip((part.start, part.stop), (low, high) if step > 0 else (high, low))
    )
    return start, max(-((start - stop) // step), 0), step


def _resolved(sizes: Sequence[int], view: View) -> Ints:
    """A target shape with its -1 worked out."""
    shape = list(sizes)
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = view.size // -math.prod(shape)
    if min(shape, default=0) < 0 or math.prod(shape) != view.size:
        raise ValueError(f"cannot reshape a tensor of shape {view.shape} to {list(sizes)}")
    return tuple(shape)
