"""Reading and summing the windows of an [N, C, ...] array."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from ortcore.plugin import Array, Window
from ortcore_numpy.arrays import namespace

Ints: TypeAlias = tuple[int, ...]


class ArrayWindow(Window):
    """A window whose `image` and `output` are known."""

    @functools.cached_property
    def canvas(self) -> Ints:
        """The size of the image with the padding that the windows reach into."""
        axes = zip(self.reach(self.output), self.before, self.image)
        return tuple(max(reach, before + size, 0) for reach, before, size in axes)

    def padded(self, x: Array, fill: Any = 0) -> Array:
        if self.canvas == self.image:
            return x
        result = namespace(x).full(x.shape[: -len(self.image)] + self.canvas, fill, x.dtype)
        result[self.interior] = x
        return result

    @functools.cached_property
    def interior(self) -> tuple[Any, ...]:
        """Where the image lies in the padded one."""
        return (..., *(slice(b, b + n) for b, n in zip(self.before, self.image)))

    def tap(self, axis: int, position: int) -> slice:
        """What one position of the kernel reads, along one axis of the padded image."""
        start, stride = position * self.dilations[axis], self.strides[axis]
        return slice(start, start + self.output[axis] * stride, stride)

    def taps(self) -> Iterator[tuple[Any, ...]]:
        """The same over all axes, for each position of the kernel in row-major order."""
        axes = ([self.tap(axis, i) for i in range(k)] for axis, k in enumerate(self.kernel))
        return ((..., *slices) for slices in itertools.product(*axes))

    def patches(self, padded: Array) -> Array:
        """A view of shape [..., *kernel, *output]."""
        rank, shape = len(self.kernel), self.kernel + self.output
        # A stride or dilation that is never taken may be too large for an array's.
        axes = zip(padded.strides[-rank:] * 2, self.dilations + self.strides, shape)
        steps = tuple(step * gap if count > 1 else 0 for step, gap, count in axes)
        return namespace(padded).lib.stride_tricks.as_strided(
            padded, padded.shape[:-rank] + shape, padded.strides[:-rank] + steps
        )

    def folded(self, columns: Array) -> Array:
        """The transpose of `patches`: [N, C, taps, *output] summed into [N, C, *image]."""
        # Negative padding puts the first window some way into the image.
        gaps = [max(-before, 0) for before in self.before]
        sizes = [gap + size for gap, size in zip(gaps, self.canvas)]
        canvas = namespace(columns).zeros((*columns.shape[:2], *sizes), columns.dtype)
        covered = canvas[..., *(slice(gap, None) for gap in gaps)]
        for position, tap in enumerate(self.taps()):
            covered[tap] += columns[:, :, position]
        starts = (max(before, 0) for before in self.before)
        return canvas[..., *(slice(start, start + n) for start, n in zip(starts, self.image))]


def channel_count(x: Array) -> int:
    if x.ndim < 2:
        raise ValueError(f"the input must have shape [N, C, ...], not {list(x.shape)}")
    return x.shape[1]


def per_channel(values: Array, x: Array, name: str) -> Array:
    """A vector with an entry for each channel of `x`, shaped to broadcast against it."""
    if values.shape != x.shape[1:2]:
        raise ValueError(f"{name} must have shape [{x.shape[1]}], not {list(values.shape)}")
    return values.reshape(len(values), *[1] * (x.ndim - 2))


@functools.lru_cache(maxsize=1024)
def slide(image: Ints, kernel_shape: Ints, ceil_mode: int = 0, **geometry: Any) -> ArrayWindow:
    """The window of a convolution or a pool. `geometry` has the attributes of `Window.of`."""
    return ArrayWindow.of(image, kernel_shape, **geometry).over(image, ceil_mode)
