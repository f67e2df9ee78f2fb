"""What convolutions and pools share: windows over sizes that a call gives, and the image layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ortcore.plugin import Unsupported, Window
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.tensors import Tensor, View

# Below this, a kernel's products of attributes cannot overflow.
_LARGEST_ATTRIBUTE = 2**30


class Slide(NamedTuple):
    """The windows along one spatial axis."""

    size: Dim
    output: Dim
    kernel: int
    stride: int
    dilation: int
    before: Dim
    after: Dim


def slides(
    p: Program, image: Sequence[Dim], kernel: Sequence[int], ceil_mode: int = 0, **geometry: Any
) -> list[Slide]:
    """Requires the windows to fit. `geometry` has auto_pad, pads, strides and dilations."""
    window = Window.of([n if isinstance(n, int) else None for n in image], kernel, **geometry)
    check_magnitudes(window)
    return [_slide(p, window, axis, size, ceil_mode) for axis, size in enumerate(image)]


def check_magnitudes(window: Window) -> None:
    numbers = *window.spans, *window.strides, *window.dilations, *window.before, *window.after
    if max(map(abs, numbers)) > _LARGEST_ATTRIBUTE:
        raise Unsupported("its window, strides or pads are too large", "shape")


def _pads(window: Window, axis: int, size: Dim) -> tuple[Dim, Dim]:
    if window.mode == "explicit":
        return window.pads[axis]
    stride = window.strides[axis]
    total = sizes.maximum(window.spans[axis] - 1 - (size + stride - 1) % stride, 0)
    less, more = total // 2, sizes.ceil_div(total, 2)
    return (less, more) if window.mode == "same_upper" else (more, less)


def _slide(p: Program, window: Window, axis: int, size: Dim, ceil_mode: int) -> Slide:
    stride, (before, after) = window.strides[axis], _pads(window, axis, size)
    room = size + before + after - window.spans[axis]
    count = (room + stride - 1 if ceil_mode else room) // stride + 1
    if ceil_mode:
        # No window starts in the padding after the image.
        count -= sizes.less(size + before - 1, (count - 1) * stride)
    reason = "its window does not fit the padded image"
    count = p.natural(count, reason)
    p.require(sizes.either(sizes.less(0, count), sizes.equal(size, 0)), reason)
    return Slide(size, count, window.kernel[axis], stride, window.dilations[axis], before, after)


def channels_last(p: Program, x: Tensor) -> View:
    """[N, C, ...] as a packed [N, ..., C]. It is copied unless it lies so already."""
    return p.packed(p.view(x).channels_to_end())


def memory_order(x: Tensor) -> list[int]:
    """Its axes from the outermost in: with the channels last if it lies so, or else as they are."""
    return [0, *range(2, x.rank), 1] if x.is_channels_last else list(range(x.rank))
