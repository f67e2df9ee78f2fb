"""Resizing and sampling images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, Unsupported
from ortcore_coreml.builders.table import FLOATS, builder, refuse_if
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.tensor import Tensor, build_state, ints, op

_RESIZE_VERSION = 19
# The weights of an axis are found as a dense matrix.
_LONGEST_RESIZED_AXIS = 8192
# What Resize meant before it had attributes for this.
_LEGACY: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@builder("Upsample", since=7)
@builder("Resize", until=10)
def legacy_resize(
    x: Tensor, given: Tensor | None = None, *, mode: str, scales: Sequence[float] = ()
) -> Tensor:
    factors = given or Tensor(np.array(scales, np.float32))
    shrinks = min(factors.settings("its scales"), default=1) < 1
    refuse_if(shrinks and mode == "nearest", "this version does not say how to round in shrinking")
    return resize(x, None, factors, mode=mode, **_LEGACY)


@builder("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **method: Any,
) -> Tensor:
    """One axis at a time, as weighted gathers: MIL's own resizes have few of ONNX's modes."""
    transformation = method["coordinate_transformation_mode"]
    refuse_if(transformation.startswith("tf_"), f"Core ML is not used for {transformation}")
    refuse_if(not x.is_float and method["mode"] != "nearest", "it interpolates integers")
    by_size = sizes is not None and 0 not in sizes.shape
    refuse_if(by_size and keep_aspect_ratio_policy != "stretch", "it keeps the aspect ratio")
    if (operand := sizes if by_size else scales) is None:
        raise Unsupported("it has neither scales nor sizes")
    targets = operand.settings("its sizes or scales")
    refuse_if(
        len(targets) != len(axes or x.shape), "it does not have a size or scale for each axis"
    )
    chosen = zip(map(x.axis, axes or range(x.rank)), targets)
    changes = {axis: to for axis, to in chosen if to != (x.shape[axis] if by_size else 1)}
    if not by_size and _repeats_pixels(x, changes, method):
        height, width = (int(changes.get(axis, 1)) for axis in (2, 3))
        return op(
            "upsample_nearest_neighbor", x=x, scale_factor_height=height, scale_factor_width=width
        )
    for axis, target in changes.items():
        x = _interpolate(x, axis, _weights(x.fixed(axis), target, by_size, method))
    return x


def _repeats_pixels(x: Tensor, scales: dict[int, float], method: dict[str, Any]) -> bool:
    rounding = method["coordinate_transformation_mode"], method["nearest_mode"].partition("_")[0]
    return (
        x.is_float
        and x.rank == 4
        and method["mode"] == "nearest"
        and rounding in (("asymmetric", "floor"), ("half_pixel", "round"))
        and all(axis >= 2 and scale >= 1 and scale % 1 == 0 for axis, scale in scales.items())
    )


def _weights(length: int, target: float, by_size: bool, method: dict[str, Any]) -> Array:
    """Resizing the identity matrix gives each result's weights, whatever the method."""
    refuse_if(length > _LONGEST_RESIZED_AXIS, "Core ML is not used to resize so long an axis")
    operands: list[Array | None] = [np.eye(length, dtype=np.float32), None, None, None]
    if by_size:
        operands[3] = np.array([target, length], np.int64)
    else:
        operands[2] = np.array([target, 1], np.float32)
    inputs = [
        None if array is None else ir.Value(type=ir.TensorType(ir.DataType.from_numpy(array.dtype)))
        for array in operands
    ]
    attributes = ir.convenience.convert_attributes(method)
    node = ir.Node("", "Resize", inputs, attributes, version=_RESIZE_VERSION)
    results = build_state().context.simplify.evaluate(node, operands)
    if not results or not results[0].size:
        raise Unsupported("its attributes or sizes give no result")
    return results[0]


def _interpolate(x: Tensor, axis: int, weights: Array) -> Tensor:
    taps = int(np.count_nonzero(weights, axis=1).max())
    indices = np.argsort(-np.abs(weights), axis=1, kind="stable")[:, :taps]
    factors = np.take_along_axis(weights, indices, axis=1)
    if taps == 1 and (factors == 1).all():
        return shapes.gather(x, ints(indices[:, 0]), axis)
    # A tap without weight reads a neighbour, so that a far infinity does not become NaN here.
    indices = np.where(factors == 0, indices[:, :1], indices)
    terms = [
        shapes.gather(x, ints(index), axis) * shapes.along(x.like(factor), axis, x.rank)
        for index, factor in zip(indices.T, factors.T)
    ]
    return sum(terms[1:], terms[0])


@builder("GridSample", types=FLOATS)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str
) -> Tensor:
    refuse_if(x.rank != 4, "Core ML samples only images")
    refuse_if(mode not in ("linear", "bilinear"), f"Core ML does not sample as {mode!r} does")
    mirror = "reflection" if align_corners else "symmetric"
    paddings = {"zeros": "constant", "border": "border", "reflection": mirror}
    refuse_if(padding_mode not in paddings, f"the padding_mode {padding_mode!r} is unknown")
    return op(
        "resample",
        x=x,
        coordinates=grid,
        sampling_mode="bilinear",
        padding_mode=paddings[padding_mode],
        padding_value=0.0,
        coordinates_mode="normalized_minus_one_to_one",
        align_corners=bool(align_corners),
    )
