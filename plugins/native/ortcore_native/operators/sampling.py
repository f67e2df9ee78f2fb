"""GridSample and RoiAlign."""

import math

from ortcore.plugin import Unsupported
from ortcore_native.kernels import sampling as kernels
from ortcore_native.kernels.resizing import TAPS
from ortcore_native.language import F64, computed_in
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sources import per_task
from ortcore_native.lowering.table import ANY, FLOATS, lowers
from ortcore_native.lowering.tensors import Tensor
from ortcore_native.operators.pooling import channel_lanes
from ortcore_native.operators.sliding import channels_last

# Version 16's names.
_MODES = {"bilinear": "linear", "bicubic": "cubic"}
# The kernel spells out each pixel that a point reads.
_MAX_CORNERS = 16
# About what finding one point's pixels costs, in elements moved.
_POINT_COST = 32


@lowers("GridSample", since=16, types=ANY)
def grid_sample(
    p: Program,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = _MODES.get(mode, mode)
    if mode not in TAPS or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"its modes are {mode!r} and {padding_mode!r}")
    if x.rank < 3 or grid.rank != x.rank:
        raise ValueError(f"its input has rank {x.rank} and its grid rank {grid.rank}")
    if x.dtype.kind in "iub" and mode != "nearest":
        raise Unsupported("it interpolates integers", "type")
    _, channels, *image = x.shape
    if (corners := len(TAPS[mode]) ** len(image)) > _MAX_CORNERS:
        raise Unsupported(f"each point reads more than {_MAX_CORNERS} pixels", "shape")
    batch = p.same(x.shape[0], grid.shape[0], "there must be a grid for each image")
    p.same(grid.shape[-1], len(image), "a point must have a coordinate for each axis")
    source, points = channels_last(p, x), p.packed(grid)
    y = p.new((batch, *grid.shape[1:-1], channels), x.dtype)
    has_pixels = sizes.less(0, y.size)
    p.require(sizes.either(sizes.less(0, x.size), 1 - has_pixels), "its input is empty")
    count, cost = math.prod(grid.shape[1:-1]), corners * channels + _POINT_COST
    p.launch(
        kernels.grid_sample,
        source,
        points,
        y,
        image,
        [batch, count, channels],
        per_task(cost),
        tasks=sizes.ceil_div(batch * count, per_task(cost)) * has_pixels,
        work=4 * batch * count * cost,
        mode=mode,
        padding=padding_mode,
        aligns=bool(align_corners),
        point_type=F64 if x.dtype == F64 and mode != "nearest" else computed_in(grid.dtype),
        lanes=channel_lanes(p, source),
    )
    return y.channels_from_end()


@lowers("RoiAlign", since=10, types=FLOATS)
def roi_align(
    p: Program,
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    # Version 10 has no such attribute, and behaves so. Later ones pass their own default.
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    transform, bins = coordinate_transformation_mode, [output_height, output_width]
    if mode not in ("avg", "max") or transform not in ("half_pixel", "output_half_pixel"):
        raise ValueError(f"its modes are {mode!r} and {transform!r}")
    if min(bins) < 1 or not 0 <= sampling_ratio <= kernels.SPARE_SAMPLES:
        raise ValueError("its output size or its sampling ratio is out of range")
    if (x.rank, rois.rank, images.rank) != (4, 2, 1) or rois.dtype != x.dtype:
        raise ValueError("its inputs' ranks or types are wrong")
    regions = p.same(rois.shape[0], images.shape[0], "each region must name an image")
    p.same(rois.shape[1], 4, "a region must have four coordinates")
    p.require(sizes.less(0, x.shape[2] * x.shape[3]), "its images are empty")
    source, operands = channels_last(p, x), [p.packed(rois), p.packed(images)]
    y = p.new((regions, *bins, x.shape[1]), x.dtype)
    p.launch(
        kernels.roi_align,
        source,
        *operands,
        y,
        source.shape,
        bins,
        sampling_ratio,
        float(spatial_scale),
        tasks=regions * output_height,
        work=32 * y.size,
        fault="a region is not finite, is far larger than its image, or names no image",
        is_max=mode == "max",
        is_centred=transform == "half_pixel",
        lanes=channel_lanes(p, source),
    )
    return y.channels_from_end()
