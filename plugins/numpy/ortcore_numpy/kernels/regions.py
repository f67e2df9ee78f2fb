"""Detection: pooling over regions of interest, and non-maximum suppression."""

import math

import numpy as np

from ortcore.plugin import Array, check_choice, check_in_range, check_positive, check_shape
from ortcore_numpy.arrays import namespace, scalar, widened
from ortcore_numpy.sliding import Ints
from ortcore_numpy.table import register

_BOXES_AT_A_TIME = 64


def _on_host(rois: Array) -> Array:
    """Regions decide how much work there is, so they are read once, wherever they lie."""
    host = np.array(rois.tolist(), widened(rois).dtype).reshape(rois.shape)
    if not np.isfinite(host).all():
        raise ValueError("rois must be finite")
    return host


@register("RoiAlign", since=10)
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    # Version 10 has no such attribute, and behaves so. Later ones pass their own default.
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    xp, transform = namespace(x), coordinate_transformation_mode
    check_choice("coordinate_transformation_mode", transform, "half_pixel", "output_half_pixel")
    check_choice("mode", mode, "avg", "max")
    check_positive(output_height=output_height, output_width=output_width)
    if sampling_ratio < 0:
        raise ValueError(f"sampling_ratio must be at least 0, not {sampling_ratio}")
    check_shape("X", x, "N", "C", "H", "W")
    check_shape("rois", rois, "regions", 4)
    check_shape("batch_indices", batch_indices, len(rois))
    check_in_range("batch_indices", batch_indices, len(x))
    corners = _on_host(rois) * spatial_scale - (0.5 if transform == "half_pixel" else 0)
    extents = corners[:, 2:] - corners[:, :2]
    if transform != "half_pixel":
        extents = np.maximum(extents, 1)
    # With the channels last, a sample is one row to copy.
    images = xp.ascontiguousarray(xp.moveaxis(widened(x), 1, -1))
    y = xp.zeros((len(rois), output_height, output_width, x.shape[1]), images.dtype)
    for region, image in enumerate(batch_indices.tolist() if x.size else ()):
        (left, top), (width, height) = corners[region, :2], extents[region]
        rows, down, tall = _bin_taps(top, height, output_height, sampling_ratio, x.shape[2])
        columns, across, wide = _bin_taps(left, width, output_width, sampling_ratio, x.shape[3])
        if not rows.size or not columns.size:
            continue
        terms = images[image][xp.asarray(rows[:, None, :, None]), xp.asarray(columns[:, None])]
        terms = terms.reshape(output_height, output_width, -1, x.shape[1])
        weights = xp.asarray(down[:, None, :, None] * across[:, None], images.dtype)
        weights = weights.reshape(output_height, output_width, 1, -1)
        if mode == "avg":
            y[region] = (weights @ terms)[:, :, 0] / (float(tall) * wide)
        else:  # The standard's cases take the largest term of an interpolation, not its sum.
            y[region] = (terms * weights.swapaxes(2, 3)).max(2)
    return xp.moveaxis(y, -1, 1).astype(x.dtype, order="C")


def _bin_taps(
    start: float, extent: float, bins: int, ratio: int, size: int
) -> tuple[Array, Array, int]:
    """Along one axis, the two pixels of each sample in each bin, their weights, and the samples."""
    step = extent / bins
    count = ratio or max(math.ceil(step), 0)
    dtype = np.result_type(start)
    at = start + np.arange(bins, dtype=dtype)[:, None] * step
    at = at + (_samples_near_image(at, step, count, size).astype(dtype) + 0.5) * step / count
    inside = (at >= -1) & (at <= size)
    fraction, low = np.modf(at.clip(0, size - 1))
    pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.intp)
    return pixels, np.hstack([(1 - fraction) * inside, fraction * inside]), count


def _samples_near_image(starts: Array, step: float, count: int, size: int) -> Array:
    """Each bin's samples, less most of those outside the image, which all count as zero."""
    spacing = float(step) / max(count, 1)
    if spacing <= 0 or (kept := math.ceil((size + 1) / spacing) + 4) >= count:
        return np.arange(count)
    first = np.floor((-1 - starts.astype(np.float64)) / spacing) - 2
    return first.clip(0, float(count - kept)) + np.arange(kept)


@register("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Array:
    xp = namespace(x)
    check_shape("X", x, "N", "C", "H", "W")
    check_shape("rois", rois, "regions", 5)
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ValueError(f"pooled_shape must be two positive sizes, not {list(pooled_shape)}")
    regions, values = _on_host(rois), widened(x)
    check_in_range("rois", regions[:, 0], len(x))
    corners = regions[:, 1:] * spatial_scale
    corners = np.trunc(corners + np.copysign(0.5, corners))
    y = xp.zeros((len(rois), x.shape[1], *pooled_shape), values.dtype)
    for region, (left, top, right, bottom) in enumerate(corners.tolist()):
        image = values[int(regions[region, 0])]
        columns = _bins(int(left), int(right), pooled_shape[1], x.shape[3])
        for i, rows in _bins(int(top), int(bottom), pooled_shape[0], x.shape[2]).items():
            strip = image[:, rows].max(1)
            for j, span in columns.items():
                y[region, :, i, j] = strip[:, span].max(1)
    return y.astype(x.dtype, copy=False)


def _bins(first: int, last: int, count: int, size: int) -> dict[int, slice]:
    """The pixels of each bin that has any, along one axis."""
    # In float32, as in Caffe's layer, from which this operator and its trained models come.
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
    starts, stops = (
        (bound + first).clip(0, size).astype(int).tolist()
        for bound in (np.floor(edges[:-1]), np.ceil(edges[1:]))
    )
    return {i: slice(*span) for i, span in enumerate(zip(starts, stops)) if span[0] < span[1]}


@register("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    xp = namespace(boxes)
    check_choice("center_point_box", center_point_box, 0, 1)
    check_shape("boxes", boxes, "batch", "boxes", 4)
    check_shape("scores", scores, len(boxes), "classes", boxes.shape[1])
    limit = 0 if max_per_class is None else scalar(max_per_class, "max_output_boxes_per_class")
    overlap = 0 if iou_threshold is None else scalar(iou_threshold, "iou_threshold")
    if not 0 <= overlap <= 1:
        raise ValueError(f"iou_threshold must be in [0, 1], not {overlap}")
    eligible = xp.ones(scores.shape, bool)
    if score_threshold is not None:
        eligible = scores > scalar(score_threshold, "score_threshold")
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (xp.minimum(a, b), xp.maximum(a, b))
    corners = xp.ascontiguousarray(xp.concatenate([low, high], 2).swapaxes(1, 2))
    selected = []
    for image, label in xp.argwhere(eligible.any(2)).tolist():
        (order,) = xp.nonzero(eligible[image, label])
        order = order[xp.argsort(-scores[image, label, order], kind="stable")]
        kept = order[_survivors(corners[image].take(order, 1), overlap, limit)]
        selected += [(image, label, box) for box in kept.tolist()]
    return xp.array(selected, np.int64).reshape(-1, 3)


def _survivors(corners: Array, overlap: float, limit: int) -> list[int]:
    """Greedy suppression among boxes sorted best first, a block of them at a time."""
    xp = namespace(corners)
    waiting = xp.arange(corners.shape[1])
    kept: list[int] = []
    while waiting.size and len(kept) < limit:
        block, waiting = waiting[:_BOXES_AT_A_TIME], waiting[_BOXES_AT_A_TIME:]
        clear = ~(_iou(corners[:, block], corners[:, block]) > overlap)
        alive = xp.ones(len(block), bool)
        for best in range(len(block) - 1):
            if alive[best]:
                alive[best + 1 :] &= clear[best, best + 1 :]
        kept += block[alive].tolist()
        if waiting.size and len(kept) < limit:
            clashes = _iou(corners[:, block[alive]], corners.take(waiting, 1)) > overlap
            waiting = waiting[~clashes.any(0)]
    return kept[: max(limit, 0)]


def _iou(a: Array, b: Array) -> Array:
    """Intersection over union of each pair. The rows are the low corners, then the high ones."""
    xp, a = namespace(a), a[..., None]
    height, width = (
        (xp.minimum(a[2 + i], b[2 + i]) - xp.maximum(a[i], b[i])).clip(0, np.inf) for i in (0, 1)
    )
    shared = height * width
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)
