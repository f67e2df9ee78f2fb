"""Descriptions of tensors in device memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ortcore_cuda.kernels import DType

Ints: TypeAlias = tuple[int, ...]

ALIGNMENT = 256


@dataclass(eq=False)
class Buffer:
    """Aligned memory that gets its address later, unless it is that of `array`, a constant."""

    size: int
    array: Any = None


class NeedsCopy(Exception):
    """No strides give these elements that shape."""


def alignment_of(address: int) -> int:
    """The largest power of two that divides `address`, up to ALIGNMENT."""
    address |= ALIGNMENT
    return address & -address


def packed_strides(shape: Sequence[int]) -> Ints:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def channels_last_order(rank: int) -> Ints:
    return 0, *range(2, rank), 1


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
    dtype: DType
    shape: Ints
    strides: Ints
    offset: int = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def alignment(self) -> int:
        return alignment_of(self.offset * self.dtype.itemsize)

    @property
    def is_packed(self) -> bool:
        pairs = zip(self.shape, self.strides, packed_strides(self.shape))
        return 0 in self.shape or all(size == 1 or have == want for size, have, want in pairs)

    @property
    def is_channels_last(self) -> bool:
        return self.ndim > 2 and self.transpose(channels_last_order(self.ndim)).is_packed

    @property
    def T(self) -> "View":
        return self.transpose(range(self.ndim)[::-1])

    def transpose(self, order: Sequence[int]) -> "View":
        shape, strides = (
            tuple([sizes[axis] for axis in order]) for sizes in (self.shape, self.strides)
        )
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
        added = len(shape) - self.ndim
        if added < 0 or any(have not in (1, want) for have, want in zip(self.shape, shape[added:])):
            raise ValueError(f"shape {self.shape} does not broadcast to {shape}")
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return replace(self, shape=shape, strides=(*[0] * added, *strides))

    def reshape(self, *sizes: Any) -> "View":
        shape = _resolved(sizes if len(sizes) != 1 or isinstance(sizes[0], int) else sizes[0], self)
        if self.is_packed:
            return View(self.buffer, self.dtype, shape, packed_strides(shape), self.offset)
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
            chosen = range(shape[axis])[part]
            offset += chosen.start * strides[axis] if chosen else 0
            shape[axis] = len(chosen)
            strides[axis] *= chosen.step if len(chosen) > 1 else 1
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)


def _resolved(sizes: Sequence[int], view: View) -> Ints:
    shape = list(sizes)
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = view.size // -math.prod(shape)
    if min(shape, default=0) < 0 or math.prod(shape) != view.size:
        raise ValueError(f"cannot reshape a tensor of shape {view.shape} to {list(sizes)}")
    return tuple(shape)
