"""What convolution and pooling share: a window's geometry, for cuDNN and for our own kernels."""

from collections.abc import Sequence
from typing import Any

from ortcore.plugin import Declined, View
from ortcore_cuda.kernels import Ints
from ortcore_cuda.planning.expressions import Tensor
from ortcore_numpy.sliding import Window

MAX_AXES = 3


def spatial_shape(x: Tensor) -> Ints:
    if x.ndim < 3:
        raise Declined(f"the input must have shape [N, C, D1, ...], not {list(x.shape)}")
    return x.shape[2:]


def at_least(count: int, values: Sequence[int], fill: int) -> Ints:
    """A value for each of `count` spatial axes, the leading ones being `fill`."""
    return (*[fill] * (count - len(values)), *values)


def as_image(shape: Ints) -> Ints:
    """cuDNN needs two spatial axes, so a sequence becomes an image of one row."""
    return (*shape[:2], *at_least(2, shape[2:], 1))


def window_arguments(x: View, window: Window) -> dict[str, Any]:
    """The fields that window.cuh reads."""
    return {
        "x": x,
        "x_strides": (*x.strides[:2], *at_least(MAX_AXES, x.strides[2:], 0)),
        "image": at_least(MAX_AXES, window.image, 1),
        "kernel": at_least(MAX_AXES, window.kernel, 1),
        "output": at_least(MAX_AXES, window.output, 1),
        "steps": at_least(MAX_AXES, window.strides, 1),
        "dilations": at_least(MAX_AXES, window.dilations, 1),
        "before": at_least(MAX_AXES, window.before, 0),
    }
