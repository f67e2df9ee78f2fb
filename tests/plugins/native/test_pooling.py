"""Pools, against the NumPy provider."""

import numpy as np
import pytest

from tests.plugins.native.single_nodes import assert_as_numpy, single
from tests.plugins.native.support import random, run, run_every_way

GEOMETRIES = [
    {"kernel_shape": [3], "strides": [2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "dilations": [3, 2], "pads": [1, 2, 0, 1], "strides": [2, 1]},
    {"kernel_shape": [2, 2, 3], "strides": [1, 2, 2], "auto_pad": "SAME_UPPER"},
]


def images(rank):
    shapes = (2, 43, 7, 8, 5), (1, 3, 10, 5, 6), (0, 2, 6, 6, 6)
    return [{"x": random(*shape[: 2 + rank])} for shape in shapes]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(
    ("op_type", "more"),
    [("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {"p": 3})],
)
def test_sums(op_type, more, geometry):
    feeds = images(len(geometry["kernel_shape"]))
    assert_as_numpy(single(op_type, feeds[0], **geometry, **more), *feeds, tolerance=1e-6)


@pytest.mark.parametrize(("geometry", "order"), list(zip(GEOMETRIES, [0, 1, 0, 1])))
def test_maxima_and_their_positions_with_ties_and_nan(geometry, order):
    feeds = [{"x": feed["x"].round()} for feed in images(len(geometry["kernel_shape"]))]
    feeds[0]["x"].flat[::17], feeds[1]["x"][0, 0] = np.nan, -np.inf
    assert_as_numpy(single("MaxPool", feeds[0], outputs=2, storage_order=order, **geometry), *feeds)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float16, np.float64])
def test_maxima_of_other_types(dtype):
    feed = {"x": (20 * random(1, 37, 6, 7)).astype(np.int8).astype(dtype)}
    assert_as_numpy(single("MaxPool", feed, **GEOMETRIES[1]), feed)


def test_a_huge_window_costs_what_its_pixels_do():
    feed, side = {"x": random(2, 9, 7, 7)}, 10**9
    model = single("AveragePool", feed, kernel_shape=[side] * 2, strides=[side] * 2, ceil_mode=1)
    expected = feed["x"].astype(np.float64).mean((2, 3), keepdims=True)
    np.testing.assert_allclose(run(model, feed)[0], expected, rtol=1e-7)


def test_global_lp_pool():
    feed = {"x": random(2, 5, 6, 7)}
    assert_as_numpy(single("GlobalLpPool", feed), feed, tolerance=1e-6)


def test_an_average_has_the_same_bits_every_way():
    feed = {"x": random(2, 70, 30, 31)}
    model = single("AveragePool", feed, **GEOMETRIES[1])
    run_every_way(model, feed)
    assert_as_numpy(model, feed, tolerance=1e-6)


@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.6), (10**12, 0.75)])
def test_local_response_normalization(size, beta):
    feeds = images(2)
    model = single("LRN", feeds[0], size=size, alpha=0.5 * size, beta=beta, bias=2.0)
    assert_as_numpy(model, *feeds, tolerance=1e-6)
