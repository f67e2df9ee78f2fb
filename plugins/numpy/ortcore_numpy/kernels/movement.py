"""Operators that cut, join, pad and rearrange tensors."""

from collections.abc import Sequence

import numpy as np

from ortcore.plugin import (
    Array,
    Integers,
    centring_widths,
    check_choice,
    checked_axis,
    integers,
    optional_integers,
    pad_widths,
)
from ortcore_numpy.arrays import namespace, scalar
from ortcore_numpy.table import register


@register("Concat", since=4)
def concat(*inputs: Array, axis: int) -> Array:
    # Exported models pass empty placeholders of any shape, which ONNX Runtime skips.
    parts = [x for x in inputs if x.size] or inputs
    return namespace(parts[0]).concatenate(parts, checked_axis(axis, parts[0].ndim))


@register("Tile", since=6)
def tile(x: Array, repeats: Array) -> Array:
    counts = integers(repeats)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeats {counts} must give a count for each of {x.ndim} axes")
    return namespace(x).tile(x, counts)


def zero_of(x: Array) -> Array:
    """The value that operators fill with by default: 0, False or the empty string."""
    return np.array("", object) if x.dtype == object else namespace(x).zeros((), x.dtype)


def _pad(x: Array, widths: Sequence[tuple[int, int]], mode: str, fill: Array) -> Array:
    """Crop where a width is negative, then pad what is left."""
    check_choice("mode", mode, "constant", "reflect", "edge", "wrap")
    xp = namespace(x)
    shape = [before + size + after for size, (before, after) in zip(x.shape, widths)]
    if min(shape, default=0) < 0:
        raise ValueError(f"pads {list(widths)} remove more than shape {x.shape} holds")
    kept = [slice(max(-b, 0), max(n + min(a, 0), 0)) for n, (b, a) in zip(x.shape, widths)]
    x = x[tuple(kept)] if kept else x
    if mode == "constant" or 0 in shape:
        y = xp.empty(shape, x.dtype)
        y[...] = fill
        y[(*[slice(max(b, 0), max(b, 0) + n) for n, (b, _) in zip(x.shape, widths)], ...)] = x
        return y
    if x.size == 0:
        raise ValueError(f"mode {mode!r} cannot pad an empty dimension")
    return xp.pad(x, [(max(b, 0), max(a, 0)) for b, a in widths], mode) if x.ndim else x


@register("Pad", since=11)
def pad(
    x: Array,
    pads: Integers,
    value: Array | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Array:
    widths = pad_widths(integers(pads), optional_integers(axes), x.ndim)
    fill = zero_of(x) if value is None or value.size == 0 else value.reshape(())
    return _pad(x, widths, mode, fill)


@register("Pad", since=2, until=10)
def pad_2(x: Array, *, pads: Integers, mode: str = "constant", value: float = 0.0) -> Array:
    return pad(x, pads, namespace(x).asarray(value).astype(x.dtype), mode=mode)


@register("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    widths = centring_widths(x.shape, integers(shape), axes)
    return _pad(x, widths, "constant", zero_of(x))


@register("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    if x.ndim < 2:
        raise ValueError(f"the input must have rank 2 or more, not {x.ndim}")
    xp = namespace(x)
    diagonal = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    offset = 0 if k is None else scalar(k, "k")
    return xp.where(diagonal >= offset if upper else diagonal <= offset, x, zero_of(x))


def _check_blocks(x: Array, blocksize: int, mode: str) -> None:
    check_choice("mode", mode, "DCR", "CRD")
    if x.ndim != 4:
        raise ValueError(f"the input must have rank 4, not {x.ndim}")
    if blocksize < 1:
        raise ValueError(f"blocksize must be positive, not {blocksize}")


@register("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    (n, depth, h, w), b = x.shape, blocksize
    c, left_over = divmod(depth, b * b)
    if left_over:
        raise ValueError(f"{depth} channels do not divide into blocks of {b}x{b}")
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c, h * b, w * b)


@register("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    (n, c, h, w), b = x.shape, blocksize
    if h % b or w % b:
        raise ValueError(f"an image of {h}x{w} does not divide into blocks of {b}x{b}")
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(order)
    return blocks.reshape(n, c * b * b, h // b, w // b)


@register("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise ValueError("batch_axis and time_axis must be axes 0 and 1 of the input")
    xp = namespace(x)
    x = x.swapaxes(0, time_axis)
    steps, batch = x.shape[:2]
    if lengths.shape != (batch,):
        raise ValueError(f"sequence_lens has shape {lengths.shape} for a batch of {batch}")
    if ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens must lie between 0 and {steps}")
    time = xp.arange(steps)[:, None]
    source = xp.where(time < lengths, lengths - 1 - time, time)
    return x[source, xp.arange(batch)].swapaxes(0, time_axis)
