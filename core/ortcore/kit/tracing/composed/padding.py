"""Pad and CenterCropPad."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore.contract.errors import Declined
from ortcore.contract.types import Array
from ortcore.kit.operands import Integers, check_choice, integers, optional_integers
from ortcore.kit.operator_rules import centring_widths
from ortcore.kit.shapes import pad_widths
from ortcore.kit.tracing.composed.table import register
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.elementwise import check_same_type
from ortcore.kit.tracing.operators.indexing import gather
from ortcore.kit.tracing.trace import Trace


def take(trace: Trace, x: Tensor, indices: Array, axis: int) -> Tensor:
    return gather(trace, x, indices.astype(np.int32), axis=axis)


def _pad(
    trace: Trace, x: Tensor, widths: Sequence[tuple[int, int]], mode: Any, fill: Tensor
) -> Tensor:
    """Crop where a width is negative, then pad what is left."""
    check_choice("mode", mode, "constant", "reflect", "edge", "wrap")
    out = trace.empty([b + size + a for size, (b, a) in zip(x.shape, widths)], x.dtype)
    kept = [slice(max(-b, 0), max(n + min(a, 0), 0)) for n, (b, a) in zip(x.shape, widths)]
    y: Tensor = trace.view(x)[tuple(kept)]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode == "constant" or not out.size:
        trace.write(out, fill)
        trace.write(out[tuple(slice(b, b + n) for n, (b, _) in zip(y.shape, added))], y)
        return out
    if not y.size:
        raise Declined(f"mode {mode!r} cannot pad an empty dimension")
    for axis, pair in enumerate(added):
        if any(pair):
            pixels = np.pad(np.arange(int(y.shape[axis])), tuple(map(int, pair)), mode)
            y = take(trace, y, pixels, axis)
    return y


@register("Pad", since=11)
def pad(
    trace: Trace,
    x: Tensor,
    pads: Integers,
    value: Tensor | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    check_same_type(x, value)
    widths = pad_widths(integers(pads), optional_integers(axes), x.ndim)
    fill = np.zeros((), x.dtype) if value is None or not value.size else trace.scalar(value)
    return _pad(trace, x, widths, mode, fill)


@register("Pad", since=2, until=10)
def pad_2(
    trace: Trace, x: Tensor, *, pads: Integers, mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad(trace, x, pads, np.array(value).astype(x.dtype), mode=mode)


@register("CenterCropPad")
def center_crop_pad(
    trace: Trace, x: Tensor, shape: Array, *, axes: Sequence[int] | None = None
) -> Tensor:
    widths = centring_widths(x.shape, integers(shape), axes)
    return _pad(trace, x, widths, "constant", np.zeros((), x.dtype))
