"""Resize and Upsample, against the NumPy provider."""

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.plugins.native.single_nodes import assert_as_numpy, int64, single
from tests.plugins.native.support import random, run, run_every_way

TRANSFORMS = [
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def floats(*numbers):
    return np.array(numbers, np.float32)


def resize(feed, constants=None, **attributes):
    """Its operands are named as in the standard."""
    constants = constants or {}
    names = [name if name in feed | constants else "" for name in ("x", "roi", "scales", "sizes")]
    inputs = {**feed, "x": (feed["x"].dtype, [None] * feed["x"].ndim)}
    return make_model([make_node("Resize", names, ["y"], **attributes)], inputs, None, constants)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_pixels_and_their_ties(transform, rounding):
    modes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    rows = [np.arange(n, dtype=np.float32) for n in (1, 2, 3, 6, 10, 14, 20)]
    feeds = [{"x": x, "sizes": int64(n)} for x in rows for n in range(22)]
    assert_as_numpy(resize(feeds[0], **modes), *feeds)
    scales = 0.1, 1 / 3, 0.4, 0.6, 0.7, 1, 1.05, 1.2, 4 / 3, 2, 3
    feeds = [{"x": x, "scales": floats(scale)} for x in rows for scale in scales]
    assert_as_numpy(resize(feeds[0], **modes), *feeds)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("mode", "excludes"), [("linear", 0), ("cubic", 1)])
def test_interpolation(transform, mode, excludes):
    feeds = [{"x": random(2, 3, 10, 7)}, {"x": random(1, 2, 2, 21)}, {"x": random(0, 2, 4, 4)}]
    modes = {"coordinate_transformation_mode": transform, "exclude_outside": excludes}
    model = resize(feeds[0], {"scales": floats(1, 1, 0.7, 2.5)}, mode=mode, **modes)
    assert_as_numpy(model, *feeds, tolerance=1e-6)


def test_an_unchanged_axis_keeps_infinities():
    feed = {"x": floats([1, np.inf, 3], [4, 5, 6]), "sizes": int64(2, 3)}
    np.testing.assert_array_equal(run(resize(feed, mode="cubic"), feed)[0], feed["x"])


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy):
    feeds = [{"x": random(2, 5, 9), "sizes": int64(*n)} for n in ((7, 7), (20, 3), (5, 9))]
    model = resize(feeds[0], mode="linear", axes=[2, 1], keep_aspect_ratio_policy=policy)
    assert_as_numpy(model, *feeds, tolerance=1e-6)


def test_cropping():
    feed = {"x": random(2, 6, 9).astype(np.float16), "roi": floats(0, -0.2, 0.3, 1, 0.9, 1e30)}
    modes = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    model = resize(feed, {"sizes": int64(2, 8, 5)}, **modes)
    assert_as_numpy(model, feed, {**feed, "roi": floats(1, 0, 0, 0, 1.5, 1)})


@pytest.mark.parametrize(("op_type", "opset", "scale"), [("Resize", 10, 0.6), ("Upsample", 9, 1.5)])
def test_old_versions(op_type, opset, scale):
    feed = {"x": np.arange(70, dtype=np.uint8).reshape(1, 1, 7, 10)}
    assert_as_numpy(single(op_type, feed, {"scales": floats(1, 1, 3, scale)}, opset=opset), feed)


def test_channels_last_every_way():
    nodes = [
        make_node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2]),
        make_node("Resize", ["image", "", "scales"], ["y"], mode="linear"),
    ]
    feed = {"x": random(2, 19, 23, 21)}
    model = make_model(nodes, feed, None, {"scales": floats(1, 1, 2, 2)})
    run_every_way(model, feed)
    assert_as_numpy(model, feed, tolerance=1e-6)


@pytest.mark.parametrize(
    ("perm", "dtype"),
    [([0, 3, 1, 2], np.float32), ([0, 3, 1, 2], bool), ([0, 1, 2, 3], np.float16)],
)
def test_nearest_on_two_axes(perm, dtype):
    nodes = [
        make_node("Transpose", ["x"], ["image"], perm=perm),
        make_node("Resize", ["image", "", "scales"], ["y"]),
    ]
    shapes = (2, 30, 23, 43), (3, 1, 2, 3), (0, 2, 2, 2)
    feeds = [{"x": random(*shape).clip(0).astype(dtype)} for shape in shapes]
    inputs = {"x": (np.dtype(dtype), [None] * 4)}
    assert_as_numpy(make_model(nodes, inputs, None, {"scales": floats(1, 1, 2.5, 0.75)}), *feeds)
