"""Views and shape arithmetic, at sizes that only a call shows."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

from ortcore import InvalidArgument
from ortcore.testing import make_model, open_session
from ortcore_native import compiler
from tests.core.api.support import parse
from tests.plugins.native.support import NUMPY, random, run, session

BOUNDS = [-(2**63), -9, -5, -1, 0, 2, 5, 9, 2**63 - 1]


def test_a_slice_with_fed_bounds_agrees_with_the_reference():
    model = parse("""g (float[a, b] x, int64[1] s, int64[1] e, int64[1] t, int64[1] axes) =>
        (float[c, d] y) { y = Slice(x, s, e, axes, t) }""")
    native, reference, x = session(model), open_session(model, [NUMPY]), random(5, 5)
    steps = [-(2**63), -2, -1, 1, 3, 2**63 - 1]
    for start, end, step, axis in itertools.product(BOUNDS, BOUNDS, steps, [0, -1]):
        feed = {"x": x, "s": [start], "e": [end], "t": [step], "axes": [axis]}
        assert_array_equal(native.run(None, feed)[0], reference.run(None, feed)[0], strict=True)


@pytest.mark.parametrize("shape", [[4, 6], [0, -1], [-1, 0], [-1, 8], [24, 1]])
def test_a_fed_shape_may_copy_and_infer(shape):
    model = parse(
        "g (float[a, b] x, int64[2] s) => (float[c, d] y) { t = Transpose(x) y = Reshape(t, s) }"
    )
    x = random(12, 2)
    sizes = [size or x.T.shape[axis] for axis, size in enumerate(shape)]
    assert_array_equal(session(model).run(None, {"x": x, "s": shape})[0], x.T.reshape(sizes))


@pytest.mark.parametrize(
    "shape", [[5, 5], [-1, -1], [-2, -12], [7, -1], [2**62, 2**62], [2**61, 8]]
)
def test_a_shape_that_does_not_fit_names_the_node(shape):
    model = parse("g (float[a] x, int64[2] s) => (float[c, d] y) { [fold] y = Reshape(x, s) }")
    with pytest.raises(InvalidArgument, match="fold"):
        session(model).run(None, {"x": random(24), "s": shape})


def test_sizes_that_may_or_may_not_broadcast_need_no_second_compilation(monkeypatch):
    opened = session(
        parse("g (float[a, b, c] x, float[d, e] z) => (float[a, f, g] y) { y = Sub(x, z) }")
    )
    monkeypatch.setattr(compiler, "object_file", None)
    for rows, columns in itertools.product(
        [(3, 3), (1, 3), (3, 1), (0, 1)], [(19, 19), (1, 9), (9, 1)]
    ):
        x, z = random(2, rows[0], columns[0]), random(rows[1], columns[1])
        assert_array_equal(opened.run(None, {"x": x, "z": z})[0], x - z, strict=True)
    with pytest.raises(InvalidArgument, match="Sub"):
        opened.run(None, {"x": random(2, 3, 4), "z": random(2, 4)})


BRANCHES = """g (bool flag, float[n, 4] x, float[m, 4] past) =>
    (float[k, 4] present, float[k, 4] y) {
    doubled = Add(x, x)
    present, picked = If(flag) <
        then_branch = a () => (float[k, 4] joined, float[k, 4] squared) {
            joined = Concat <axis = 0> (past, doubled)
            squared = Mul(joined, joined)
        },
        else_branch = b () => (float[k, 4] same, float[k, 4] outer) {
            same = Identity(past)
            outer = Identity(doubled)
        }>
    other = Mul(x, x)
    y = Concat <axis = 0> (picked, other)
}"""


def test_if_stays_inside_the_partition():
    opened = session(parse(BRANCHES))
    report = opened.explain()
    assert (len(report.partitions), report.control_flow) == (1, [])
    for flag, rows in itertools.product([True, False, True], [2, 0, 50]):
        x, past = random(rows, 4), random(3, 4)
        joined = np.r_[past, x + x]
        present, y = opened.run(None, {"flag": flag, "x": x, "past": past})
        assert_array_equal(present, joined if flag else past)
        assert_array_equal(y, np.r_[joined * joined if flag else x + x, x * x])


@pytest.mark.parametrize(("dtype", "channels"), [(np.float32, 3), (np.uint8, 3), (np.int16, 2)])
def test_pixels_of_few_channels_are_split_and_joined(dtype, channels):
    image = (40 * abs(random(2, 41, 43, channels))).astype(dtype)
    feed = {"pixels": image, "planes": image.transpose(0, 3, 1, 2).copy()}
    nodes = [
        make_node("Transpose", ["pixels"], ["split"], perm=[0, 3, 1, 2]),
        make_node("Transpose", ["planes"], ["joined"], perm=[0, 2, 3, 1]),
        make_node("Transpose", ["planes"], ["turned"], perm=[0, 2, 3, 1]),
        make_node("Add", ["turned", "pixels"], ["twice"]),
    ]
    found = run(make_model(nodes, feed, ["split", "joined", "twice"]), feed)
    for actual, expected in zip(found, [feed["planes"], image, image + image]):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_a_channels_last_image_is_extended(mode):
    feed, pads = {"x": random(2, 4, 5, 11)}, np.array([0, 1, 9, 2, 1, 0, 1, 3])
    nodes = [
        make_node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2]),
        make_node("Pad", ["image", "pads"], ["y"], mode=mode),
    ]
    (found,) = run(make_model(nodes, feed, None, {"pads": pads}), feed)
    expected = np.pad(feed["x"].transpose(0, 3, 1, 2), pads.reshape(2, 4).T, mode)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_shuffled_channels_merge_into_a_count_that_only_a_call_shows():
    nodes = [
        make_node("Transpose", ["x"], ["turned"], perm=[0, 4, 3, 1, 2]),
        make_node("Shape", ["x"], ["image"], start=1, end=3),
        make_node("Shape", ["x"], ["batch"], end=1),
        make_node("Shape", ["like"], ["channels"]),
        make_node("Concat", ["batch", "channels", "image"], ["shape"], axis=0),
        make_node("Reshape", ["turned", "shape"], ["merged"]),
        make_node("Slice", ["merged", "one", "three", "one"], ["y"]),
    ]
    inputs = {"x": (np.float32, [2, 3, 2, None, None]), "like": (np.float32, [None])}
    feed = {"x": random(2, 3, 2, 4, 5), "like": random(20)}
    (found,) = run(make_model(nodes, inputs, None, {"one": [1], "three": [3]}), feed)
    assert_array_equal(found, feed["x"].transpose(0, 4, 3, 1, 2).reshape(2, 20, 3, 2)[:, 1:3])
