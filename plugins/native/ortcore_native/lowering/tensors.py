"""What a value is while its graph is lowered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortcore.plugin import Array
from ortcore_native.language import DType
from ortcore_native.lowering import sizes
from ortcore_native.lowering.sizes import Dim, Size

Shape: TypeAlias = tuple[Dim, ...]


class Growth(NamedTuple):
    """An output that continues an input along an axis, as a key-value cache does."""

    input: int
    axis: int
    length: Dim
    # Whether this call writes only past the input's end.
    appends: Dim
    # Whether the output may be the very buffer of the input.
    may_overwrite: bool


@dataclass(eq=False)
class Buffer:
    """Memory for tensors: a slot of the workspace, unless it is an input, an output or weights."""

    size: Dim
    address: Size
    input: int | None = None
    is_output: bool = False
    # Gives the array of a constant. It is called only for a program that will run.
    contents: Callable[[], Array] | None = None
    # For a result of an If, or what a Loop carries: the buffers, one of which it stands for.
    either: Sequence["Buffer"] = ()
    # For a cache: the axis along which there may be room to spare, and the size with that room.
    axis: int | None = None
    capacity: Size | None = None
    growth: Growth | None = None
    # For an output: the inputs whose memory it may be.
    overwrites: tuple[int, ...] = ()

    @property
    def is_slot(self) -> bool:
        return self.input is None and not (self.is_output or self.contents or self.either)


@dataclass(eq=False)
class Tensor:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def constant(self) -> Array | None:
        return None

    @property
    def is_channels_last(self) -> bool:
        """Whether it is an image, [N, C, spatial...], that lies or will lie dense along C."""
        return False

    def axis(self, axis: int) -> int:
        """An ONNX axis, counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"axis {axis} is out of range for rank {self.rank}")
        return axis % self.rank


@dataclass(eq=False)
class Constant(Tensor):
    array: Array

    @classmethod
    def of(cls, array: Any, dtype: DType | None = None) -> "Constant":
        array = np.asarray(array, dtype)
        return cls(array.dtype, array.shape, array)

    @property
    def constant(self) -> Array:
        return self.array


@dataclass(eq=False)
class Known(Tensor):
    """A few integers or booleans that the driver computes, such as a shape: an array of sizes."""

    items: Array

    @classmethod
    def of(cls, items: Any, dtype: DType) -> Tensor:
        array = np.array(items, object)
        if any(isinstance(item, Size) for item in array.flat):
            return cls(dtype, array.shape, array)
        return Constant.of(array, dtype)


def packed_strides(shape: Sequence[Dim]) -> Shape:
    strides: list[Dim] = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))[: len(shape)]


def merged_axes(shape: Shape, *strides: Shape) -> tuple[list[Dim], list[list[Dim]]]:
    """The fewest axes that provably walk each tensor in the same order, and the strides on them."""
    merged: list[Dim] = []
    steps: list[list[Dim]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if merged and all(found[-1] == s[axis] * size for s, found in zip(strides, steps)):
            size = merged.pop() * size
            for found in steps:
                found.pop()
        merged.append(size)
        for given, found in zip(strides, steps):
            found.append(given[axis])
    return merged, steps


@dataclass(eq=False)
class View(Tensor):
    """Strides and offset count elements. Every element that it shows lies within its buffer."""

    buffer: Buffer
    strides: Shape
    offset: Dim = 0
    # It shows each of the buffer's elements, in order.
    is_whole: bool = False

    @property
    def address(self) -> Dim:
        return self.buffer.address + self.offset * self.dtype.itemsize

    @property
    def is_packed(self) -> bool:
        wanted = zip(self.shape, self.strides, packed_strides(self.shape))
        return all(size == 1 or have == want for size, have, want in wanted)

    @property
    def is_channels_last(self) -> bool:
        if self.rank < 3 or self.shape[1] == 1 or self.strides[1] != 1:
            return False
        steps = [step for size, step in zip(self.shape[2:], self.strides[2:]) if size != 1]
        return bool(steps) and not any(step in (0, 1) for step in steps)

    def channels_to_end(self) -> "View":
        """[N, C, spatial...] as [N, spatial..., C]."""
        return self.transposed([0, *range(2, self.rank), 1])

    def channels_from_end(self) -> "View":
        return self.transposed([0, self.rank - 1, *range(1, self.rank - 1)])

    def restrided(self, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim = 0) -> "View":
        """Other elements of the buffer, from `offset` past the first. Keep them in bounds."""
        return View(self.dtype, tuple(shape), self.buffer, tuple(strides), self.offset + offset)

    def transposed(self, order: Sequence[int]) -> "View":
        return self.restrided([self.shape[a] for a in order], [self.strides[a] for a in order])

    def sliced(self, axis: int, start: Dim, count: Dim, step: Dim = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restrided(shape, strides, start * self.strides[axis])

    def broadcast_to(self, shape: Shape) -> "View":
        """`shape` must come from `Program.broadcast`, which checks the sizes."""
        if shape == self.shape:
            return self
        added = len(shape) - self.rank
        strides = [
            stride if have == want != 1 else stride * sizes.sealed(1 - sizes.equal(have, 1))
            for have, want, stride in zip(self.shape, shape[added:], self.strides)
        ]
        return self.restrided(shape, [0] * added + strides)

    def reshaped(self, shape: Shape) -> "View | None":
        """As many elements in another shape, if strides can express that."""
        if self.is_packed:
            is_whole = self.is_whole and self.buffer.axis is None
            return replace(self, shape=shape, strides=packed_strides(shape), is_whole=is_whole)
        runs, (steps,) = merged_axes(self.shape, self.strides)
        left: Dim | None = runs.pop()
        strides, step = [], steps.pop()
        for size in reversed(shape):
            if left == 1 and size != 1 and runs:
                left, step = runs.pop(), steps.pop()
            # The outermost run takes whatever remains, since the counts are known to agree.
            if runs and (left is None or (left := sizes.quotient(left, size)) is None):
                return None
            strides.append(step)
            step *= size
        return None if runs else self.restrided(shape, strides[::-1])


@dataclass(eq=False)
class Lazy(Tensor):
    """Not computed until something needs it in memory, so that its reader may absorb it."""

    # The node that it is reported under.
    node: Any
    stored: View | None = field(default=None, init=False)
    # It is cheapest to compute into channels-last memory.
    is_image: bool = field(default=False, kw_only=True)

    @property
    def is_channels_last(self) -> bool:
        return self.is_image if self.stored is None else self.stored.is_channels_last

    def write(self, p: Any, target: View) -> None:
        """Add the steps that compute it to the program `p`."""
        raise NotImplementedError
