"""What plain OpenVINO gets wrong or dies of: each is computed rightly, or left to NumPy."""

import warnings

import numpy as np
import pytest

from ortcore.errors import Fail, FallbackWarning, InvalidArgument
from ortcore.plugin import CompileError
from ortcore.testing import assert_close
from ortcore_openvino.lowerings import activations
from tests.plugins.openvino.support import Nodes, check, dynamic, floats, notes, session_for

SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -1, 88.5, -100, 3e38])


def declined(session):
    return " | ".join(entry.reason for entry in session.explain().declined)


@pytest.mark.parametrize(
    ("op_type", "a", "b", "expected"),
    [
        ("Add", 2**40, 1, 2**40 + 1),
        ("Add", 2**31 - 1, 1, 2**31),
        ("Mul", 2**16, 2**16, 2**32),
        ("Div", 2**24 + 1, 1, 2**24 + 1),
        ("Mod", 2**30 + 1, 7, (2**30 + 1) % 7),
    ],
)
def test_large_integers_go_to_numpy_and_small_ones_stay(op_type, a, b, expected):
    getattr(g := Nodes(), op_type)("a", "b")
    small = {"a": np.array([-7, 9]), "b": np.array([2, -4])}
    session = session_for(model := g.model(dynamic(small)), strict=False)
    check(session, model, small)
    assert not declined(session)
    with pytest.warns(FallbackWarning, match="integer"):
        assert session.run(None, {"a": np.array([a]), "b": np.array([b])})[0].tolist() == [expected]


@pytest.mark.parametrize("factor", [44100, 2**23])
def test_arithmetic_on_sizes_has_64_bits(factor):
    g = Nodes()
    g.Div(g.Mul(g.Shape("x"), factor), 7)
    session = session_for(g.model({"x": (np.float32, [None])}), strict=False)
    assert session.run(None, {"x": floats(1)})[0].tolist() == [factor // 7]
    with pytest.warns(FallbackWarning, match="integer"):
        assert session.run(None, {"x": floats(10**5)})[0].tolist() == [10**5 * factor // 7]


def test_an_empty_input_keeps_a_size_past_32_bits():
    (g := Nodes()).Shape(g.Relu("x"))
    session = session_for(g.model({"x": (np.float32, [None, None])}), strict=False)
    with pytest.warns(FallbackWarning, match="32 bits"):
        assert session.run(None, {"x": floats(0, 2**32 + 5)})[0].tolist() == [0, 2**32 + 5]


BEFORE_THE_CHOICE = {
    "nothing": lambda g, y: y,
    "a limit of its shape": lambda g, y: g.Min(y, g.Expand(9, g.Shape(y))),
    "movement": lambda g, y: g.Reshape(g.Transpose(g.Unsqueeze(g.Div(y, 1), [0])), [-1]),
}


@pytest.mark.parametrize("between", BEFORE_THE_CHOICE)
def test_an_infinity_that_is_cast_matters_only_if_it_is_kept(between):
    g, x = Nodes(), np.float32([0, 3, 25, 1000])
    g.Where("discard", -1, BEFORE_THE_CHOICE[between](g, g.Add(g.Cast(g.Log("x"), to=7), 2)))
    session = session_for(g.model(dynamic({"x": x, "discard": x < 1})), strict=False)
    with warnings.catch_warnings(action="error"):
        assert session.run(None, {"x": x, "discard": x < 1})[0].tolist() == [-1, 3, 5, 8]
    with pytest.warns(FallbackWarning, match="does not fit"):
        session.run(None, {"x": x, "discard": x > 1})


def test_a_sum_that_overflows_by_itself_is_noticed():
    g, feed = Nodes(), {"x": np.float32([[1e18, 1e18], [1, 2]])}
    y = g.MatMul(g.MatMul("x", np.float32([[1e18, 0], [0, 1e18]])), np.float32([[1e3], [1e3]]))
    g.Relu(g.Sub(y, g.Abs(y)))
    assert_close(session_for(g.model(feed)).run(None, feed)[0], np.float32([[np.nan], [0]]), 0, 0)


@pytest.mark.parametrize("op_type", ["AveragePool", "MaxPool"])
def test_a_window_far_larger_than_its_image_stays_on_openvino(op_type):
    g, x = Nodes(), floats(1, 64, 7, 7)
    getattr(g, op_type)("x", kernel_shape=[2000] * 2, strides=[2000] * 2, ceil_mode=1)
    expected = (np.mean if op_type == "AveragePool" else np.max)(x, (2, 3), keepdims=True)
    assert_close(session_for(g.model({"x": x})).run(None, {"x": x})[0], expected, 1e-5, 1e-6)


@pytest.mark.parametrize("rotated", [16, 32])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_grouped_query_attention_rotates_part_of_a_head_or_all(rotated, interleaved):
    g, angles = Nodes(), floats(8, rotated // 2)
    feed = {"q": floats(1, 3, 128), "k": floats(1, 3, 64, seed=1), "v": floats(1, 3, 64, seed=2)}
    feed |= {"past_k": floats(1, 2, 0, 32), "past_v": floats(1, 2, 0, 32)}
    feed |= {"last": np.int32([2]), "total": np.array(3, np.int32)}
    given = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "rotary_interleaved": interleaved}
    outputs = g.GroupQueryAttention(
        *feed, np.cos(angles), np.sin(angles), outputs=3, domain="com.microsoft", **given
    )
    pasts = dict.fromkeys(["past_k", "past_v"], (np.float32, [1, 2, None, 32]))
    model = g.model(feed | pasts, outputs)
    check(session_for(model), model, feed)


def test_a_bug_in_a_lowering_is_not_a_refusal(monkeypatch):
    monkeypatch.setattr(activations, "keeping_nan", lambda *_: [][0])
    (g := Nodes()).Sigmoid("x")
    with pytest.raises(Exception, match="list index") as caught:
        session_for(g.model({"x": floats(3)}))
    assert not isinstance(caught.value, CompileError)


def test_a_sum_of_integers_past_24_bits_is_exact():
    (g := Nodes()).ReduceSum("x", keepdims=0)
    feed = {"x": np.full(3, 2**23 + 1)}
    with pytest.warns(FallbackWarning):
        assert session_for(g.model(feed), strict=False).run(None, feed)[0] == 3 * 2**23 + 3


def test_a_large_constant_is_refused_unless_it_only_bounds_a_slice():
    g, feed = Nodes(), {"x": floats(4, 6), "n": np.array([2])}
    part = g.Slice("x", [1, 0], g.Concat([2**63 - 1], "n", axis=0))
    check(session_for(model := g.model(feed)), model, feed)
    model = g.model(feed, [part, g.Add("n", 2**40)])
    check(session := session_for(model, strict=False), model, feed)
    assert str(2**40) in declined(session)


def test_slice_bounds_of_any_size_may_be_fed():
    (g := Nodes()).Slice("x", "starts", "ends")
    feed = {
        "x": floats(4, 6),
        "starts": np.array([-(2**63), 2**40]),
        "ends": np.array([2**63 - 1] * 2),
    }
    check(session_for(model := g.model(feed)), model, feed)


def test_dividing_by_a_constant_is_exact_before_floor():
    g, feed = Nodes(), {"x": np.arange(1, 2000, dtype=np.float32).reshape(-1, 1, 1) * 41}
    g.Floor(g.Div(g.ReduceMax("x", [2]), 41.0))
    assert_close(session_for(g.model(feed)).run(None, feed)[0], feed["x"] / 41, 0, 0)


def test_a_cast_to_float16_and_back_rounds():
    g = Nodes()
    g.Cast(g.Cast("x", to=10), to=1)
    x = np.concatenate([floats(500) * 10.0 ** np.linspace(-9, 5, 500, dtype=np.float32), SPECIAL])
    with np.errstate(over="ignore"):
        expected = x.astype(np.float16).astype(np.float32)
    assert_close(session_for(g.model({"x": x})).run(None, {"x": x})[0], expected, 0, 0)


@pytest.mark.parametrize("op_type", ["Relu", "Exp", "Gelu", "Softmax", "ReduceMax", "HardSigmoid"])
def test_nan_and_infinities_survive_a_product(op_type):
    g = Nodes()
    getattr(g, op_type)(g.MatMul("x", np.ones((1, 3), np.float32)))
    session = session_for(model := g.model({"x": (np.float32, [None, 1])}))
    check(session, model, {"x": floats(4, 1)})
    assert "NaN" not in notes(session)
    check(session, model, {"x": SPECIAL[:, None]})
    assert "NaN" in notes(session)


def test_nan_made_inside_the_graph_survives():
    g = Nodes()
    g.Relu(g.MatMul(g.Sqrt("x"), floats(4, 4)))
    session = session_for(model := g.model({"x": (np.float32, [3, 4])}))
    check(session, model, {"x": abs(floats(3, 4))})
    assert np.isnan(check(session, model, {"x": floats(3, 4)})[0]).any()


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND", "ScatterND"])
@pytest.mark.parametrize("index", [3, -4, 10**9])
def test_a_computed_index_out_of_range_names_the_node(op_type, index):
    g = Nodes()
    updates = [floats(1, 1)] if op_type == "ScatterND" else []
    getattr(g, op_type)("x", g.Sub("i", 1), *updates, name="culprit")
    feed = {"x": floats(3, 1), "i": np.array([[index + 1]])}
    session = session_for(model := g.model({"x": (np.float32, [None, 1]), "i": feed["i"]}))
    with pytest.raises(InvalidArgument, match="culprit"):
        session.run(None, feed)
    check(session, model, feed | {"i": np.array([[-2]])})


def test_integer_division_by_a_computed_zero_names_the_node():
    g = Nodes()
    g.Div("a", g.Sub("a", 2), name="culprit")
    with pytest.raises(Fail, match="culprit"):
        session_for(g.model({"a": (np.int64, [2])})).run(None, {"a": np.array([5, 2])})


@pytest.mark.parametrize(
    ("op_type", "attributes"), [("Concat", {"axis": 0}), ("MatMul", {}), ("Add", {})]
)
def test_shapes_that_do_not_fit_fail_every_time_and_spoil_nothing(op_type, attributes):
    g = Nodes()
    getattr(g, op_type)(g.Relu("a"), g.Relu("b"), name="culprit", **attributes)
    session = session_for(model := g.model({name: (np.float32, [2, None]) for name in "ab"}))
    for _ in range(2):
        check(session, model, {"a": floats(2, 2), "b": floats(2, 2)})
        for _ in range(3):
            with pytest.raises(InvalidArgument, match="culprit"):
                session.run(None, {"a": floats(2, 3), "b": floats(2, 4000)})


def test_attention_that_meets_another_operand_compiles():
    g, feed = Nodes(), {name: floats(1, 8, 3, 8, seed=n) for n, name in enumerate("qkvr")}
    q, k, v, residual = map(g.Abs, feed)
    weights = g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.1))
    g.Add(g.MatMul(weights, v), residual)
    check(session_for(model := g.model(feed)), model, feed)


def test_one_channel_of_free_size_is_tiled_twice():
    g, x = Nodes(), floats(2, 1, 3, 8)
    g.Tile(g.Tile("x", [1, 1, 1, 2]), [1, 1, 1, 2])
    (y,) = session_for(g.model({"x": (np.float32, [2, 1, None, 8])})).run(None, {"x": x})
    assert_close(y, np.tile(x, 4), 0, 0)


@pytest.mark.parametrize(
    ("shape", "filters", "window"),
    [
        ((3, 5, 1), (32, 5, 1), {"pads": [1, 2], "strides": [2], "dilations": [2]}),
        ((2, 3, 7, 1), (48, 3, 5, 2), {"pads": [0, 4, 2, 4], "strides": [1, 3]}),
        ((2, 1, 7, 1, 20), (1, 1, 5, 2, 1), {"pads": [2, 4, 0, 0, 0, 2], "dilations": [1, 2, 1]}),
        ((2, 1, 2, 1), (1, 1, 1, 3), {"pads": [1, 1, 0, 4]}),
        ((2, 1, 7, 2, 20), (1, 1, 5, 3, 3), {"pads": [0, 0, 2, 2, 2, 2], "dilations": [2, 1, 1]}),
    ],
)
def test_convolutions_of_more_padding_than_data(shape, filters, window):
    (g := Nodes()).Conv("x", floats(*filters), floats(filters[0]), **window)
    check(session_for(model := g.model(feed := {"x": floats(*shape)})), model, feed)


@pytest.mark.parametrize(("side", "expected"), [("UPPER", [0, 1, 0, 2]), ("LOWER", [1, 0, 2, 0])])
def test_a_transposed_window_shorter_than_its_stride_is_placed_by_the_formula(side, expected):
    g, feed = Nodes(), {"x": np.float32([[[1, 2]]])}
    g.ConvTranspose("x", np.ones((1, 1, 1), np.float32), strides=[2], auto_pad=f"SAME_{side}")
    assert session_for(g.model(feed)).run(None, feed)[0].ravel().tolist() == expected


def test_a_lone_channel_keeps_its_layout_around_a_transposed_convolution():
    g = Nodes()
    y = g.ConvTranspose("x", floats(1, 1, 1, 1), floats(1), strides=[3, 3])
    outputs = [g.Pad(y, [0, 0, 1, 2, 0, 0, 1, 0]), g.Concat("x", y, y, axis=3)]
    model = g.model({"x": (np.float32, [None, 1, None, None])}, outputs)
    check(session_for(model), model, {"x": floats(2, 1, 1, 1)})


def test_the_spare_channels_of_a_block_do_not_reach_a_transposed_convolution():
    g, feed = Nodes(), {"x": 1 + abs(floats(2, 4, 16))}
    g.ConvTranspose(g.Reciprocal(g.AveragePool("x", kernel_shape=[2])), floats(4, 4, 3))
    check(session_for(model := g.model(feed)), model, feed)


def test_negative_padding_crops():
    (g := Nodes()).Pad("x", "pads", 7.0)
    feed = {"x": floats(3, 4), "pads": np.array([-1, 2, 1, -3])}
    check(session_for(model := g.model(feed)), model, feed)


def test_an_empty_past_stays_on_openvino():
    g = Nodes()
    keys = g.Concat("past", "new", axis=2)
    weights = g.Softmax(g.MatMul("new", g.Transpose(keys, perm=[0, 1, 3, 2])))
    inputs = {name: (np.float32, [1, 2, None, 4]) for name in ("past", "new")}
    session = session_for(model := g.model(inputs, [keys, g.MatMul(weights, keys)]))
    past = floats(1, 2, 0, 4)
    for length in (3, 1, 1):
        past, _ = check(session, model, {"past": past, "new": floats(1, 2, length, 4, seed=length)})


def test_the_maximum_of_nothing_is_minus_infinity():
    (g := Nodes()).ReduceMax("x", [1], keepdims=0)
    feed = {"x": floats(2, 0)}
    assert session_for(g.model(feed)).run(None, feed)[0].tolist() == [-np.inf] * 2


def test_float64_is_refused():
    (g := Nodes()).Add("x", "x")
    assert "double" in declined(session_for(g.model({"x": np.ones(2)}), strict=False))


@pytest.mark.parametrize("dequantized", [False, True])
def test_a_huge_constant_is_not_made_at_load(dequantized):
    g = Nodes()
    seed = g.DequantizeLinear(np.int8([1]), 0.5) if dequantized else np.float32([1])
    g.Add("x", g.ReduceSum(g.Expand(seed, [2**20, 2**20])))
    assert "at load" in declined(session_for(g.model({"x": floats(1)}), strict=False))
