import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

from ortcore import InvalidArgument
from ortcore.testing import make_model
from tests.core.api.support import parse
from tests.plugins.native.single_nodes import assert_as_numpy, int64, single
from tests.plugins.native.support import assert_same_bits, random, run, run_every_way, session


def indices(length, *shape):
    return np.random.default_rng(0).integers(-length, length, shape)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_along_any_axis(axis, dtype):
    shapes = [(5, 5, 1), (5, 5, 7), (5, 5, 37), (70, 60, 5)]
    feeds = [{"x": abs(random(*s) * 50).astype(dtype), "i": indices(s[axis], 3, 4)} for s in shapes]
    nothing = feeds[0] | {"i": indices(1, 0, 4)}
    assert_as_numpy(single("Gather", feeds[0], axis=axis), *feeds, nothing)


def test_threads_share_a_gather():
    feed = {"x": random(3001, 30), "i": indices(30, 7)}
    (y,) = run_every_way(single("Gather", feed, axis=1), feed)
    assert np.array_equal(y, feed["x"][:, feed["i"]])


@pytest.mark.parametrize("held_as", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_table_is_held_in_16_bits_only_if_they_are_exact(held_as, axis):
    table, ids = random(1030, 1027), np.int64([[3, -1], [0, 700]])
    table[3, :4] = np.inf, -0.0, 1e-7, -np.inf
    table = table.astype(held_as).astype(np.float32)
    nodes = [make_node("Gather", ["table", "ids"], ["y"], axis=axis)]
    opened = session(make_model(nodes, {"ids": (np.int64, ["n", 2])}, None, {"table": table}))
    assert_same_bits(opened.run(None, {"ids": ids}), [table.take(ids, axis)])
    assert ("16 bits" in str(opened.explain())) == (held_as is not np.float32)


def test_a_constant_index_is_checked_against_each_call():
    model = single("Gather", {"x": random(4, 3)}, {"i": np.array(-3)}, axis=1)
    assert_as_numpy(model, {"x": random(4, 3)}, {"x": random(4, 9)})
    with pytest.raises(InvalidArgument, match="tested"):
        run(model, {"x": random(4, 2)})


def test_gathers_read_a_transposed_view():
    model = parse("""g (float[a, b] x, int64[c, 2] i) => (float[d, e, f] u, float[g] v,
        float[h, k] w) { t = Transpose(x) u = Gather(t, i) v = GatherND(t, i)
        w = GatherElements(t, i) }""")
    assert_as_numpy(model, {"x": random(5, 9), "i": indices(5, 4, 2)})


@pytest.mark.parametrize(
    ("op_type", "updates"),
    [
        ("Gather", None),
        ("GatherElements", None),
        ("GatherND", None),
        ("ScatterElements", (2, 1)),
        ("ScatterND", (2, 3)),
    ],
)
def test_an_index_out_of_range_names_the_node(op_type, updates):
    feed = {"x": random(4, 3), "i": int64([0], [-4])} | ({"u": random(*updates)} if updates else {})
    model = single(op_type, feed, fixed=1)
    for index in (4, -5, 2**63 - 1, -(2**63), 2**32):
        with pytest.raises(InvalidArgument, match="tested"):
            session(model).run(None, feed | {"i": int64([0], [index])})
    assert_as_numpy(model, feed)


@pytest.mark.parametrize("op_type", ["GatherElements", "ScatterElements"])
def test_indices_wider_than_the_data_are_refused(op_type):
    feed = {"x": random(4, 3), "i": indices(4, 2, 4)}
    feed |= {"u": random(2, 4)} if op_type == "ScatterElements" else {}
    with pytest.raises(InvalidArgument, match="tested"):
        run(single(op_type, feed), feed)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_updates_of_one_place_apply_in_order(reduction):
    rows = {"x": random(4, 19), "i": indices(4, 30, 1), "u": random(30, 19)}
    assert_as_numpy(single("ScatterND", rows, fixed=1, reduction=reduction), rows)
    elements = rows | {"i": indices(4, 30, 19)}
    assert_as_numpy(single("ScatterElements", elements, reduction=reduction), elements)


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_is_written_only_within_its_bounds(mode):
    feed = {"cache": random(2, 3, 5, 4), "update": random(2, 3, 2, 4), "at": int64(3, 0)}
    model, outside = single("TensorScatter", feed, mode=mode), [int64(4, 0), int64(0, -1)]
    assert_as_numpy(model, feed)
    for starts in outside:
        if mode == "circular":
            assert_as_numpy(model, feed | {"at": starts})
        else:
            with pytest.raises(InvalidArgument, match="tested"):
                run(model, feed | {"at": starts})


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_fed_pads_crop_and_extend(mode):
    widths = itertools.product([-2, 0, 1, 12], repeat=4)
    feeds = [{"x": random(5, 6), "pads": int64(*pads)} for pads in widths]
    model = single("Pad", feeds[0], fixed=1, mode=mode)
    assert_as_numpy(model, *feeds)
    for pads in (int64(-3, 0, -3, 0), int64(2**62, 0, 2**62, 0)):
        with pytest.raises(InvalidArgument, match="tested"):
            run(model, {"x": random(5, 6), "pads": pads})


def test_a_crop_may_reach_past_the_input_into_the_padding():
    feeds = [{"x": random(3), "pads": int64(*pads)} for pads in [(-5, 4), (4, -5), (-3, 0)]]
    assert_as_numpy(single("Pad", feeds[0], fixed=1), *feeds)


def test_a_size_may_depend_on_the_data():
    model = parse("""g (float[a, b] x, bool[c] keep) => (int64[2, n] at, float[m, d] y) {
        at = NonZero(x) rows = Compress<axis = 0>(x, keep) y = Add(rows, rows) }""")
    x = np.rint(random(6, 19))
    x[0, 0] = np.nan
    feeds = [{"x": x, "keep": x[:5, 1] > 0}, {"x": np.zeros_like(x), "keep": np.zeros(6, bool)}]
    assert_as_numpy(model, *feeds, {"x": x[:0], "keep": np.zeros(0, bool)})
    with pytest.raises(InvalidArgument, match="Compress"):
        run(model, {"x": x, "keep": np.ones(7, bool)})


def test_fed_axes_squeeze_and_unsqueeze():
    model = parse("""g (float[a, b] x, int64[2] axes) => (float[c, d, e, f] u, float[g, h] y) {
        u = Unsqueeze(x, axes) y = Squeeze(u, axes) }""")
    pairs = itertools.permutations(range(4), 2)
    assert_as_numpy(model, *({"x": random(2, 3), "axes": int64(a, b - 4)} for a, b in pairs))
    for axes in (int64(1, -3), int64(0, 4)):
        with pytest.raises(InvalidArgument, match="Unsqueeze"):
            run(model, {"x": random(2, 3), "axes": axes})


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 1, 6, 5)]),
        ("...ij,...jk", [(2, 3, 4, 5), (1, 3, 5, 6)]),
        ("iij,jk,kl->li", [(3, 3, 4), (4, 5), (5, 2)]),
        ("ab,cd->ca", [(2, 3), (4, 5)]),
    ],
)
def test_einsum(equation, shapes):
    feed = {f"x{n}": random(*shape) for n, shape in enumerate(shapes)}
    assert_as_numpy(single("Einsum", feed, equation=equation), feed, tolerance=1e-5)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_loss_ignores_one_label_and_checks_the_others(reduction):
    feed = {"x": random(3, 5), "labels": int64(4, -100, 0), "weights": abs(random(5))}
    model = single("SoftmaxCrossEntropyLoss", feed, ignore_index=-100, reduction=reduction)
    assert_as_numpy(model, feed, tolerance=1e-6)
    for label in (-1, 5):
        with pytest.raises(InvalidArgument, match="tested"):
            run(model, feed | {"labels": int64(0, label, 0)})
