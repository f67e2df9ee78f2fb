"""GridSample, RoiAlign and NonMaxSuppression, against the NumPy provider."""

import numpy as np
import pytest

from tests.plugins.native.single_nodes import assert_as_numpy, int64, single
from tests.plugins.native.support import random, run


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "aligns"), [("nearest", 0), ("linear", 1), ("cubic", 0)])
def test_grid_sample_at_any_coordinate(mode, aligns, padding):
    grid = 2 * random(2, 5, 6, 2)
    grid.flat[:27:3] = np.nan, np.inf, -np.inf, 1e30, -1, 1, 0, 1.5, -1.5
    feeds = [{"x": random(2, 11, *image), "grid": grid} for image in ((4, 7), (1, 2))]
    model = single("GridSample", feeds[0], mode=mode, padding_mode=padding, align_corners=aligns)
    assert_as_numpy(model, *feeds, tolerance=1e-6)


def regions():
    rois = np.float32([[0, 0, 15, 11], [-9, -4, 40, 9], [7, 8, 2, 3], [3, 3, 3.2, 3.1]])
    return {"x": random(2, 43, 6, 8), "rois": rois, "images": int64(1, 0, 0, 1)}


@pytest.mark.parametrize(
    ("mode", "transform", "ratio"), [("avg", "half_pixel", 0), ("max", "output_half_pixel", 2)]
)
def test_roi_align(mode, transform, ratio):
    given = {"coordinate_transformation_mode": transform, "output_height": 2, "output_width": 3}
    model = single(
        "RoiAlign", regions(), mode=mode, sampling_ratio=ratio, spatial_scale=0.5, **given
    )
    assert_as_numpy(model, regions(), tolerance=1e-6)


@pytest.mark.parametrize(
    ("name", "bad", "reason"),
    [("images", 2, "out of range"), ("rois", np.nan, "finite"), ("rois", 1e30, "far larger")],
)
def test_a_wild_region_is_declined(name, bad, reason):
    feed = regions()
    feed[name].flat[-1] = bad
    with pytest.raises(Exception, match=reason):
        run(single("RoiAlign", feed), feed)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_with_ties(centred):
    scores = random(2, 3, 200).round(1)
    scores.flat[::31] = np.nan
    feed = {"boxes": random(2, 200, 4), "scores": scores, "most": int64(2**62)}
    feed["overlap"] = np.float32([0.3])
    feeds = [feed, {**feed, "most": int64(5)}, {**feed, "most": int64(-1)}]
    assert_as_numpy(single("NonMaxSuppression", feed, center_point_box=centred), *feeds)
    barred = single("NonMaxSuppression", feed, {"bar": np.float32(0.5)}, center_point_box=centred)
    assert_as_numpy(barred, *feeds)
