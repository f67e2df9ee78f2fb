"""GridSample and AffineGrid."""

import math

import numpy as np

from ortcore.plugin import Array, check_choice, check_shape, integers, spatial_shape
from ortcore_numpy.arrays import as_float, namespace, widened
from ortcore_numpy.sampling import Tap, sample, saturated, taps_at
from ortcore_numpy.table import register

# Version 16's names.
_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@register("GridSample", since=16)
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    mode, image = _MODES.get(mode, mode), spatial_shape(x)
    check_choice("mode", mode, "linear", "nearest", "cubic")
    check_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    check_shape("grid", grid, len(x), *["size"] * len(image), len(image))
    if mode != "nearest" and x.dtype == object:
        raise ValueError(f"mode {mode!r} needs numbers to interpolate")
    values = x if mode == "nearest" else as_float(x.astype(np.uint8) if x.dtype == bool else x)
    points = widened(grid).reshape(len(x), math.prod(grid.shape[1:-1]), len(image))
    if mode != "nearest" and values.dtype == np.float64:
        points = points.astype(np.float64)
    # A point lists its coordinates from the last axis to the first.
    taps = [
        _padded_taps(points[..., -1 - axis], size, mode, padding_mode, align_corners)
        for axis, size in enumerate(image)
    ]
    y = sample(values, taps).swapaxes(1, 2).reshape(*x.shape[:2], *grid.shape[1:-1])
    return y if mode == "nearest" else saturated(y, x)


def _padded_taps(unit: Array, size: int, mode: str, padding: str, align_corners: int) -> list[Tap]:
    """The taps for coordinates that run from -1 to 1 across an axis."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    position = (unit + 1) / 2 * span if align_corners else ((unit + 1) * span - 1) / 2
    if padding == "zeros":
        return taps_at(position, size, mode)
    if padding == "border":
        return [Tap(pixel.clip(0, size - 1), w) for pixel, w in taps_at(position, size, mode)]
    if mode == "nearest":  # A tie is settled before the mirror, as in ONNX's reference.
        position = namespace(position).rint(position)
    taps = taps_at(_reflected(position, low, span), size, mode)
    return [Tap(_reflected(p, low, span).astype(np.intp).clip(0, size - 1), w) for p, w in taps]


def _reflected(x: Array, low: float, span: int) -> Array:
    """`x` mirrored at both ends of [low, low + span] until it lies between them."""
    xp = namespace(x)
    if not span:
        return xp.zeros_like(x)
    phase = abs(x - low) % (2 * span)
    return xp.where((x >= low) & (x <= low + span), x, low + xp.minimum(phase, 2 * span - phase))


@register("AffineGrid", since=20)
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    xp = namespace(theta)
    shape = integers(size)
    if len(shape) not in (4, 5) or min(shape) < 0:
        raise ValueError(f"size must be [N, C, H, W] or [N, C, D, H, W], not {shape}")
    batch, _, *image = shape
    check_shape("theta", theta, batch, len(image), len(image) + 1)
    axes = [
        xp.linspace(-1, 1, n) if align_corners else (2 * xp.arange(n) + 1) / n - 1 for n in image
    ]
    coordinates = xp.meshgrid(*axes, indexing="ij")[::-1]
    points = xp.stack([*coordinates, xp.ones(image)], -1).reshape(-1, len(image) + 1)
    grid = points @ theta.astype(np.float64).swapaxes(1, 2)
    return grid.reshape(batch, *image, len(image)).astype(theta.dtype)
