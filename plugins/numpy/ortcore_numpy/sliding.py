"""The geometry of a window that slides over the spatial axes of an [N, C, ...] tensor."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from ortcore.plugin import Array
from ortcore_numpy.arrays import check_choice, namespace

Ints: TypeAlias = tuple[int, ...]

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis."""

    image: Ints
    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints
    output: Ints

    @functools.cached_property
    def reach(self) -> Ints:
        """How much of the padded image the windows cover. With ceil_mode, more than there is."""
        return tuple(
            max((n - 1) * stride + (k - 1) * dilation + 1, 0)
            for n, stride, k, dilation in zip(
                self.output, self.strides, self.kernel, self.dilations
            )
        )

    @functools.cached_property
    def canvas(self) -> Ints:
        """The size of the image with the padding that the windows reach into."""
        return tuple(max(r, b + n) for r, b, n in zip(self.reach, self.before, self.image))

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


def per_axis(name: str, values: Ints | None, count: int, least: int) -> Ints:
    """A checked attribute with `count` entries, which default to the `least` allowed."""
    if not values:
        return (least,) * count
    if len(values) != count:
        raise ValueError(f"{name} needs {count} values, not {list(values)}")
    if min(values) < least:
        raise ValueError(f"{name} must be at least {least}, not {list(values)}")
    return tuple(values)


def spatial_shape(x: Array) -> Ints:
    if x.ndim < 3:
        raise ValueError(f"the input must have shape [N, C, D1, ...], not {list(x.shape)}")
    return x.shape[2:]


def per_channel(values: Array, x: Array, name: str) -> Array:
    """A vector with an entry for each channel of `x`, shaped to broadcast against it."""
    if values.shape != x.shape[1:2]:
        raise ValueError(f"{name} must have shape [{x.shape[1]}], not {list(values.shape)}")
    return values.reshape(len(values), *[1] * (x.ndim - 2))


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding before and after: SAME_UPPER puts the odd element at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


@functools.lru_cache(maxsize=1024)
def slide(
    image: Ints,
    kernel: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """The window that a convolution's or a pool's attributes describe."""
    rank = len(image)
    auto_pad = auto_pad or "NOTSET"
    check_choice("auto_pad", auto_pad, *AUTO_PADS)
    if len(kernel) != rank:
        raise ValueError(f"the kernel has shape {list(kernel)}, but the image has {rank} axes")
    kernel = per_axis("kernel_shape", kernel, rank, 1)
    strides = per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    axes = []
    for axis, (size, stride) in enumerate(zip(image, strides)):
        extent = (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            count = -(-size // stride)
            before, after = split_padding(max((count - 1) * stride + extent - size, 0), auto_pad)
        else:
            room = size + before + after - extent
            count = (-(-room // stride) if ceil_mode else room // stride) + 1
            if ceil_mode and (count - 1) * stride >= size + before:
                count -= 1  # that window would start in the padding
            if count < 0 or (size and not count):
                raise ValueError(
                    f"a window of size {extent} does not fit spatial axis {axis}, "
                    f"which has size {size + before + after} with its padding"
                )
        axes.append((before, after, count))
    befores, afters, output = zip(*axes)
    return Window(image, kernel, strides, dilations, befores, afters, output)
