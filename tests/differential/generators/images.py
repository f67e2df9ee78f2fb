"""Resampling, regions of interest and signals."""

import numpy as np

from tests.differential.case import ORT, REFERENCE
from tests.differential.draw import is_float
from tests.differential.generators.products import finite
from tests.differential.registry import generates

_FACTORS = [0.5, 0.6, 0.7, 0.75, 1.0, 1.3, 1.5, 2.0, 3.0]
_TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
_ROUNDINGS = [None, "round_prefer_ceil", "floor", "ceil"]


def _image(draw, mode):
    dtype = draw.dtype(where=lambda dtype: mode == "nearest" or is_float(dtype))
    shape = (draw.integer(1, 2), draw.integer(1, 2), draw.integer(2, 10), draw.integer(2, 7))
    return finite(draw, shape, dtype)


def _keeps_shape(x, scales):
    return (np.floor(x.shape * scales) == x.shape).all()


@generates("Upsample")
def upsample(draw):
    mode = draw.choice(["nearest", "linear"])
    least = 0.5 if draw.op_type == "Resize" else 1
    factors = [draw.choice([f for f in _FACTORS if f >= least]) for _ in range(2)]
    x, scales = _image(draw, mode), np.float32([1, 1, *factors])
    case = draw.node(x, scales=scales, mode=mode, slack=4)
    return case.distrust(
        ORT, "ignores scales that leave the shape as it is", _keeps_shape(x, scales)
    )


@generates("Resize")
def resize(draw):
    if draw.version == 10:
        return upsample(draw)
    mode = draw.choice(["nearest", "linear", "cubic"])
    x = _image(draw, mode)
    newer = {11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}.get(draw.version, [])
    transform = draw.choice([*_TRANSFORMS, "tf_crop_and_resize", *newer])
    axes = draw.maybe(draw.choice([[2, 3], [3, 2], [-2, -1]])) if draw.version >= 18 else None
    whole = [] if axes else [1, 1]
    empty = np.float32([]) if draw.version == 11 else None
    roi, scales, sizes, policy = empty, empty, None, None
    if transform == "tf_crop_and_resize":
        starts, ends = draw.random.uniform(-0.2, 0.4, 2), draw.random.uniform(0.6, 1.2, 2)
        roi = np.float32([*[0] * len(whole), *starts, *whole, *ends])
    if draw.chance():
        scales = np.float32([*whole, draw.choice(_FACTORS), draw.choice(_FACTORS)])
    else:
        sizes = [*x.shape[: len(whole)], draw.integer(1, 12), draw.integer(1, 12)]
        policy = draw.choice([None, "not_larger", "not_smaller"]) if axes else None
    antialias = draw.flag() if mode != "nearest" and draw.version >= 18 else None
    case = draw.node(
        x,
        roi,
        scales,
        sizes=sizes,
        antialias=antialias,
        axes=axes,
        coordinate_transformation_mode=transform,
        cubic_coeff_a=draw.maybe(-0.5),
        exclude_outside=draw.flag() if mode == "cubic" else None,
        extrapolation_value=draw.maybe(7.0),
        keep_aspect_ratio_policy=policy,
        mode=mode,
        nearest_mode=draw.choice(_ROUNDINGS),
        slack=20 if x.dtype == np.float64 else 4,  # The oracles' filters are float32.
    )
    by_scales = sizes is None
    old = x.shape[2:][:: -1 if axes == [3, 2] else 1]
    unchanged = np.equal(np.floor(old * scales[-2:]) if by_scales else sizes[-2:], old).any()
    rounds_up = by_scales and (np.float32(old * scales[-2:]) // 1 > old * scales[-2:]).any()
    case.distrust(REFERENCE, "makes 10 * 0.7 a size of 6", rounds_up)
    case.distrust(
        ORT, "skips an axis whose size stays the same", unchanged or (policy and antialias)
    )
    case.distrust(
        ORT, "ignores negative axes when keeping the aspect ratio", policy and axes[0] < 0
    )
    return case.distrust(
        REFERENCE,
        "lets the rounding of a float32 scale decide ties",
        mode == "nearest" and by_scales and (scales * 4 % 1).any(),
    )


@generates("GridSample")
def grid_sample(draw):
    mode, rank = draw.choice(["nearest", "linear", "cubic"]), 2
    if draw.version >= 20:
        rank = draw.choice([1, 2, 2] if mode == "cubic" else [1, 2, 2, 3])
    dtype = draw.dtype(where=is_float)
    x = finite(draw, (draw.integer(1, 2), 2, *draw.shape(rank, rank, empty=False)), dtype)
    padding, invalid = draw.choice([None, "border", "reflection"]), draw.chance(0.05)
    shape = (len(x), *[draw.integer(1, 3) for _ in range(rank)], rank + invalid)
    case = draw.node(
        x,
        finite(draw, shape, dtype if dtype in draw.dtypes(1) else np.float32),
        align_corners=draw.flag(),
        mode=mode if mode == "nearest" or draw.version >= 20 else f"bi{mode}",
        padding_mode=padding,
        slack=10,
        invalid=invalid,
    )
    return case.distrust(
        REFERENCE,
        "clamps the point, not the taps, of a cubic at the border",
        (mode, padding) == ("cubic", "border"),
    )


@generates("AffineGrid")
def affine_grid(draw):
    rank, batch = draw.integer(2, 3), draw.integer(1, 3)
    size = [batch, 2, *[draw.integer(2, 4) for _ in range(rank)]]
    theta = finite(draw, (batch, rank, rank + 1), draw.dtype())
    return draw.node(theta, size=size, align_corners=draw.flag(), slack=4)


def _regions(draw, x):
    """Boxes, some partly outside the image, and the image that each is of."""
    count = draw.size()
    starts = draw.random.uniform(-2, 6, (count, 2))
    boxes = np.hstack([starts, starts + draw.random.uniform(0, 8, (count, 2))])
    return boxes.astype(x.dtype), draw.random.integers(0, len(x), count)


@generates("RoiAlign")
def roi_align(draw):
    x = _image(draw, "linear")
    boxes, images = _regions(draw, x)
    invalid = bool(len(images)) and draw.chance(0.1)
    case = draw.node(
        x,
        boxes,
        images + len(x) * invalid,
        coordinate_transformation_mode=draw.choice([None, "output_half_pixel"]),
        mode=draw.choice([None, "max"]),
        output_height=draw.maybe(draw.integer(1, 3)),
        output_width=draw.maybe(draw.integer(1, 3)),
        sampling_ratio=draw.maybe(draw.integer(0, 3)),
        spatial_scale=draw.maybe(0.5),
        slack=10,
        invalid=invalid,
    )
    return case.distrust(REFERENCE, "shifts by half a pixel at version 10 too", draw.version == 10)


@generates("MaxRoiPool")
def max_roi_pool(draw):
    x = _image(draw, "linear")
    boxes, images = _regions(draw, x)
    return draw.node(
        x,
        np.hstack([images[:, None].astype(x.dtype), boxes]),
        pooled_shape=[draw.integer(1, 3), draw.integer(1, 3)],
        spatial_scale=draw.maybe(0.5),
        slack=0,
    )


@generates("NonMaxSuppression")
def non_max_suppression(draw):
    batch, classes, count = draw.size(most=2), draw.size(most=3), draw.size(most=20)
    return draw.node(
        abs(finite(draw, (batch, count, 4), np.float32, 2.0)),
        finite(draw, (batch, classes, count), np.float32),
        draw.maybe(np.array([draw.choice([0, 2, 100, 2**63 - 1])]), 0.95),
        draw.maybe(np.float32([draw.choice([0, 0.3, 0.5, 1])]), 0.9),
        draw.maybe(np.float32([draw.choice([-1, 0, 0.5])])),
        center_point_box=draw.flag(),
    )


@generates("DFT")
def dft(draw):
    inverse, onesided = draw.flag(), draw.flag()
    parts = (2 if inverse else 1) if onesided else draw.integer(1, 2)
    shape = (*[draw.integer(2, 6) for _ in range(draw.integer(2, 3))], parts)
    length = draw.maybe(np.array(draw.integer(2, 8), draw.dtype(1)))
    axis = draw.maybe(draw.signed(draw.integer(1, len(shape) - 2), len(shape)))
    case = draw.node(
        finite(draw, shape, draw.dtype()),
        length,
        axis=None if axis is None else np.int64(axis),
        inverse=inverse,
        onesided=onesided,
        slack=10,
    )
    return case.distrust(
        ORT,
        "mishandles the length of a onesided inverse",
        inverse and onesided and length is not None,
    )


@generates("STFT")
def stft(draw):
    dtype, onesided, frame = draw.dtype(), draw.flag(), draw.integer(2, 8)
    shape = (draw.integer(1, 2), frame + draw.integer(0, 9), draw.integer(1, 1 + (onesided == 0)))
    window, integer = draw.maybe(finite(draw, frame, dtype)), draw.dtype(1)
    return draw.node(
        finite(draw, shape, dtype),
        np.array(draw.integer(1, 4), integer),
        window,
        draw.maybe(np.array(frame, integer), 0.9 if window is None else 0.5),
        onesided=onesided,
        slack=10,
    )


@generates("HannWindow", "HammingWindow", "BlackmanWindow")
def window_function(draw):
    return draw.node(
        np.array(draw.integer(2, 20), draw.dtype()),
        output_datatype=draw.maybe(draw.dtype(output=True, where=is_float)),
        periodic=draw.flag(),
        slack=10,
    )


@generates("MelWeightMatrix")
def mel_weight_matrix(draw):
    integer, rate = draw.dtype(), draw.choice([8000, 16000, 22050])
    return draw.node(
        *(np.array(n, integer) for n in (draw.integer(1, 12), draw.integer(8, 64), rate)),
        np.float32(draw.choice([0, 20, 125])),
        np.float32(draw.choice([3000, 3800, rate / 2])),
        output_datatype=draw.maybe(draw.dtype(output=True, where=is_float)),
    )
