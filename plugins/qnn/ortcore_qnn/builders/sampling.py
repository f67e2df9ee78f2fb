"""Resizing images, and sampling them at given points."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import ResizedAxis, Unsupported
from ortcore_qnn.builders.table import builder, integers, result_shape
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import Operand, channels_last

_INTERPOLATIONS = {"nearest": 0, "linear": 1, "cubic": 2}
_TRANSFORMATIONS = {"half_pixel": 0, "pytorch_half_pixel": 1, "align_corners": 2, "asymmetric": 3}
_FLOOR = 2
_GRID_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


@builder("Resize", since=11)
def resize(
    net: Net,
    x: Operand,
    roi: Operand | None = None,
    scales: Operand | None = None,
    sizes: Operand | None = None,
    *,
    node: ir.Node,
    mode: str,
    coordinate_transformation_mode: str,
    **given: Any,
) -> Operand:
    shape, transformation = result_shape(node), coordinate_transformation_mode
    if transformation not in _TRANSFORMATIONS or mode not in _INTERPOLATIONS:
        raise Unsupported(f"QNN does not resize in {mode} mode by {transformation}")
    if given.get("keep_aspect_ratio_policy", "stretch") != "stretch" or given.get("antialias"):
        raise Unsupported("QNN resizes without antialiasing or an aspect ratio policy")
    factors = [Fraction(new, old) for new, old in zip(shape, x.shape)]
    for axis, scale in zip(given.get("axes") or range(x.rank), integers(scales, "scales", [])):
        factors[axis] = Fraction(scale)
    if mode == "nearest":
        return _nearest(net, x, shape, factors, transformation, given["nearest_mode"])
    if not np.allclose(np.array(factors, float) * x.shape, shape, rtol=1e-6):
        raise Unsupported("QNN takes its scales from the shapes, and these scales differ from them")
    if transformation != "half_pixel" and any(new == 1 < old for new, old in zip(shape, x.shape)):
        raise Unsupported("QNN shrinks an axis to one pixel only by half_pixel")
    if mode == "cubic" and (given["exclude_outside"] or x.quant):
        raise Unsupported("QNN's cubic mode is wrong with exclude_outside or quantized values")
    params: dict[str, Any] = {"transformation_mode": _TRANSFORMATIONS[transformation]}
    if mode == "cubic":
        params["cubic_coeff"] = float(given["cubic_coeff_a"])
    return _resize_image(net, x, shape, mode, **params)


def _resize_image(net: Net, x: Operand, shape: Sequence[int], mode: str, **params: Any) -> Operand:
    if (order := _image_order(x, shape)) is None:
        raise Unsupported("QNN interpolates only the two spatial axes of an image", "shape")
    return net.op("Resize", [x], shape, order, interpolation_mode=_INTERPOLATIONS[mode], **params)


def _image_order(x: Operand, shape: Sequence[int]) -> tuple[int, ...] | None:
    """The order that has only unchanged axes first and last."""
    orders = (channels_last(4), (0, 1, 2, 3)) if x.rank == 4 else ()
    return next((o for o in orders if all(shape[i] == x.shape[i] for i in (0, o[-1]))), None)


def _nearest(
    net: Net,
    x: Operand,
    shape: Sequence[int],
    factors: Sequence[Fraction],
    transformation: str,
    rounding: str,
) -> Operand:
    """The library's own is trusted only to repeat floats. Anything else is gathered by index."""
    ResizedAxis.check_modes(transformation, rounding)
    axes = map(ResizedAxis, x.shape, shape, factors)
    picks = [axis.nearest(transformation, rounding).tolist() for axis in axes]
    repeats = [np.repeat(range(old), new // old).tolist() for old, new in zip(x.shape, shape)]
    if picks == repeats and _image_order(x, shape) and not x.quant:
        params = {"transformation_mode": _TRANSFORMATIONS["asymmetric"], "nearest_mode": _FLOOR}
        return _resize_image(net, x, shape, "nearest", **params)
    for axis, indices in enumerate(picks):
        if indices != list(range(x.shape[axis])):
            x = a.take(net, x, indices, axis)
    return x


@builder("Upsample", since=7)
@builder("Resize", until=10)
def upsample(
    net: Net,
    x: Operand,
    given: Operand | None = None,
    *,
    node: ir.Node,
    mode: str,
    scales: Any = (),
) -> Operand:
    shape, factors = result_shape(node), integers(given, "scales", scales)
    if not all(factor >= 1 and factor.is_integer() for factor in factors):
        raise Unsupported("before opset 11, only whole scales have a definite meaning")
    if mode == "nearest":
        return _nearest(net, x, shape, list(map(Fraction, factors)), "asymmetric", "floor")
    return _resize_image(
        net, x, shape, "linear", transformation_mode=_TRANSFORMATIONS["asymmetric"]
    )


@builder("GridSample")
def grid_sample(
    net: Net,
    x: Operand,
    grid: Operand,
    *,
    node: ir.Node,
    align_corners: int,
    mode: str,
    padding_mode: str,
) -> Operand:
    if mode not in ("linear", "bilinear") or padding_mode not in _GRID_PADDINGS:
        raise Unsupported("float16 coordinates suit only linear sampling, which is continuous")
    params: dict[str, Any] = {
        "align_corners": bool(align_corners),
        "padding_mode": _GRID_PADDINGS[padding_mode],
    }
    inputs = (x, net.tensor(grid))
    return net.op("GridSample", inputs, result_shape(node), channels_last(x.rank), mode=0, **params)


@builder("RoiAlign")
def roi_align(
    net: Net, x: Operand, boxes: Operand, images: Operand, *, node: ir.Node, **given: Any
) -> Operand:
    if given["mode"] != "avg":
        raise Unsupported("QNN aligns regions only by their average")
    if not given["spatial_scale"] > 0:
        raise Unsupported("its spatial_scale is not positive")
    net.require(images, 0, x.shape[0] - 1, "has an index out of range")
    images = a.elementwise(net, "Mod", images, x.shape[0])
    samples = np.int32(given["sampling_ratio"] or -1)
    return net.op(
        "RoiAlign",
        [x, boxes, images],
        result_shape(node),
        channels_last(4),
        img_size_ratio=np.full(2, 1 / given["spatial_scale"], np.float32),
        num_samples_y=samples,
        num_samples_x=samples,
        aligned=given.get("coordinate_transformation_mode") == "half_pixel",
    )
