"""Core ML's traps, each with the right value, and its limits, each with its reason."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.errors import Fail, FallbackWarning, InvalidArgument
from ortcore.testing import assert_close, make_model, run_model
from ortcore_coreml.provider import CoreMLProvider
from tests.plugins.coreml.support import one_node, random, reasons, run, session

pytestmark = pytest.mark.usefixtures("mac")

INT64, NAN = np.iinfo(np.int64), np.nan
ONNX_RUNTIME_HAS = """
    Relu LeakyRelu PRelu Elu Gelu Sigmoid HardSigmoid Softplus Tanh Softmax Clip Add Sub Mul Div Pow
    Max Sqrt Reciprocal Erf Exp Sin Cos Ceil Round Conv ConvTranspose Gemm MatMul AveragePool
    GlobalAveragePool GlobalMaxPool LRN Resize GridSample BatchNormalization InstanceNormalization
    GroupNormalization LayerNormalization ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ArgMax
    Cast Concat DepthToSpace Flatten Gather GatherND Identity Pad Reshape Shape Slice Split Squeeze
    Unsqueeze Tile Transpose QuickGelu FusedConv Where And Or Not MaxPool
"""


def test_it_has_every_operator_of_onnx_runtimes_provider():
    assert set(ONNX_RUNTIME_HAS.split()) <= {op_type for _, op_type in CoreMLProvider.operators()}


@pytest.mark.parametrize(
    ("op_type", "x", "expected"),
    [
        ("Reciprocal", [1e-4, -1e-4, 1e-20], [1e4, -1e4, 1e20]),
        ("Log", [0, 1], [-np.inf, 0]),
        ("Round", [0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, np.inf], [0, 2, 2, 0, -2, 0, np.inf]),
    ],
)
def test_nothing_is_added_or_rounded_another_way(op_type, x, expected):
    feed = {"x": np.float32(x)}
    assert_close(run(one_node(op_type, feed), feed), np.float32(expected))


def test_the_root_of_a_square_is_positive():
    nodes = [make_node("Pow", ["x", "two"], ["s"]), make_node("Sqrt", ["s"], ["y"])]
    feed = {"x": np.float32([-3, 2])}
    assert run(make_model(nodes, feed, None, {"two": np.float32(2)}), feed).tolist() == [3, 2]


@pytest.mark.parametrize("size", [3, "n"])
def test_a_slice_may_end_at_either_end_of_int64(size):
    x = np.float32([1, 2, 3])
    for start, end, step in ((-1, INT64.min, -1), (1, INT64.max, 1), (INT64.min, -1, 1)):
        bounds = {"start": [start], "end": [end], "axes": [0], "step": [step]}
        model = one_node("Slice", {"x": (np.float32, [size])}, bounds)
        assert run(model, {"x": x}).tolist() == x[start:end:step].tolist()


def test_a_zero_in_a_target_counts_from_the_left():
    model = one_node("Reshape", {"x": (np.float32, ["a", "b", 6])}, {"to": [0, 0, 2, 3]})
    x = random(2, 5, 6)
    assert_close(run(model, {"x": x}), x.reshape(2, 5, 2, 3))


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean"])
def test_axes_may_be_an_attribute_a_constant_or_an_input(op_type):
    x, reduce = random(2, 3, 4), np.sum if op_type == "ReduceSum" else np.mean
    expected = reduce(x, 1, keepdims=True)
    assert_close(run(one_node(op_type, {"x": x}, opset=11, axes=[1]), {"x": x}), expected)
    assert_close(run(one_node(op_type, {"x": x}, {"axes": [-2]}), {"x": x}), expected)
    opened = session(one_node(op_type, {"x": x, "axes": np.array([0])}))
    for axis in (1, 2):
        (y,) = opened.run(None, {"x": x, "axes": np.array([axis])})
        assert_close(y, reduce(x, axis, keepdims=True))


@pytest.mark.parametrize("rows", [2, "rows"])
def test_where_takes_its_shape_from_the_condition_too(rows):
    model = one_node(
        "Where", {"c": (bool, [rows, 2])}, {"a": np.float32(1), "b": -np.float32("inf")}
    )
    y = run(model, {"c": np.eye(2, dtype=bool)})
    assert y.tolist() == [[1, -np.inf], [-np.inf, 1]]


@pytest.mark.parametrize(("last", "expected"), [(0, 1), (1, 3)])
def test_ties_go_to_the_index_that_onnx_names(last, expected):
    feed = {"x": np.float32([0, 7, 2, 7, 1])}
    assert run(one_node("ArgMax", feed, keepdims=0, select_last_index=last), feed) == expected


@pytest.mark.parametrize(
    ("op_type", "attributes", "expected"),
    [("Div", {}, [-2, -2, 2]), ("Mod", {}, [2, -2, -1]), ("Mod", {"fmod": 1}, [-1, 1, -1])],
)
def test_integers_divide_as_onnx_says(op_type, attributes, expected):
    feed = {"a": np.array([-7, 7, -7]), "b": np.array([3, -3, -3])}
    assert run(one_node(op_type, feed, **attributes), feed).tolist() == expected


def test_narrow_integers_wrap():
    feed = {"a": np.int8([100, -100]), "b": np.int8([100, -100])}
    assert_close(run(one_node("Add", feed), feed), np.int8([-56, 56]))


@pytest.mark.parametrize(
    ("op_type", "feed", "attributes", "expected"),
    [
        ("Abs", {"a": [-(2**40)]}, {}, 2**40),
        ("Mul", {"a": [2**20], "b": [2**20]}, {}, 2**40),
        ("ReduceSum", {"a": [2**30, 2**30, 2**30]}, {}, 3 * 2**30),
        ("Cast", {"a": np.float32([2**40])}, {"to": onnx.TensorProto.INT64}, 2**40),
    ],
)
def test_an_integer_past_32_bits_goes_to_the_next_provider(op_type, feed, attributes, expected):
    feed = {name: np.asarray(value) for name, value in feed.items()}
    opened = session(one_node(op_type, feed, **attributes), strict=False)
    with pytest.warns(FallbackWarning, match="32 bits"):
        assert opened.run(None, feed)[0].item() == expected


@pytest.mark.parametrize("length", [3, "n"])
def test_indices_may_be_negative_but_not_out_of_range(length):
    inputs = {"x": (np.float32, [length]), "i": (np.int64, [2])}
    opened, x = session(one_node("GatherElements", inputs)), np.float32([1, 2, 3])
    assert opened.run(None, {"x": x, "i": np.array([-1, -3])})[0].tolist() == [3, 1]
    for bad in (3, -4):
        with pytest.raises(InvalidArgument, match="subject"):
            opened.run(None, {"x": x, "i": np.array([0, bad])})


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (one_node("Relu", {"x": random(1, 1, 1, 1, 1, 2)}), "more than 5 axes"),
        (one_node("Relu", {"x": np.zeros(2)}), "no double"),
        (one_node("Relu", {"x": random(0, 2)}), "no empty tensors"),
        (one_node("Add", {"x": np.array([1])}, {"c": [2**40]}), "32-bit"),
        (
            one_node("MeanVarianceNormalization", {"x": (np.float16, [2, 2, 2, 2])}, opset=9),
            "its definition does not apply",
        ),
        (one_node("Det", {"x": (np.float32, None)}), "no builder for Det"),
        (one_node("MaxPool", {"x": random(1, 1, 5)}, kernel_shape=[2], dilations=[2]), "dilations"),
        (one_node("ConvTranspose", {"x": random(1, 1, 3), "w": random(1, 1, 2)}), "constant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_why(model, reason):
    assert reason in reasons(session(model, strict=False))


def test_a_fused_convolution():
    x, constants = random(1, 2, 3), {"w": random(4, 2, 1, seed=1), "b": random(4, seed=2)}
    fused = {"activation": "Clip", "activation_params": [0.0, 1.0], "domain": "com.microsoft"}
    exact = np.einsum("nil,oi->nol", x, constants["w"][..., 0]) + constants["b"][:, None]
    assert_close(
        run(one_node("FusedConv", {"x": x}, constants, **fused), {"x": x}), exact.clip(0, 1)
    )


def test_attention_is_one_flexible_package(conversions):
    port = (np.float32, ["batch", 2, "length", 4])
    model = one_node("Attention", dict.fromkeys("qkv", port), opset=23, is_causal=1)
    opened = session(model)
    for batch, length in ((1, 3), (2, 5)):
        feed = {name: random(batch, 2, length, 4, seed=seed) for seed, name in enumerate("qkv")}
        assert_close(opened.run(None, feed), run_model(model, feed, ["NumPyExecutionProvider"]))
    assert len(conversions) == 1


def test_each_node_of_a_float16_model_rounds():
    nodes = [make_node("Add", ["x", "big"], ["s"]), make_node("Sub", ["s", "big"], ["y"])]
    feed = {"x": np.float16([0.25])}
    assert_close(
        run(make_model(nodes, feed, None, {"big": np.float16(2048)}), feed), np.float16([0])
    )


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "expected"),
    [
        ("Relu", {}, {}, [0, NAN, 2]),
        ("Sign", {}, {}, [-1, NAN, 1]),
        ("HardSigmoid", {}, {"alpha": 0.25}, [0.25, NAN, 1]),
        ("Clip", {"low": np.float32(0), "high": np.float32(1)}, {}, [0, NAN, 1]),
        ("Clip", {"low": np.float32(0)}, {}, [0, NAN, 2]),
        ("Max", {"other": np.float32([NAN, 0, 0])}, {}, [NAN, NAN, 2]),
        ("Min", {"other": np.float32(0)}, {}, [-1, NAN, 0]),
        ("ReduceMin", {}, {}, [NAN]),
        ("GlobalMaxPool", {}, {}, [NAN]),
        ("MaxPool", {}, {"kernel_shape": [2], "pads": [1, 0]}, [-1, NAN, NAN]),
        ("ArgMax", {}, {"axis": 2}, [1]),
    ],
)
def test_nan_is_not_lost_to_an_extreme(op_type, constants, attributes, expected):
    feed = {"x": np.float32([[[-1, NAN, 2]]])}
    y = run(one_node(op_type, feed, constants, **attributes), feed)
    np.testing.assert_array_equal(y, [[expected]])


def test_nan_is_not_lost_to_a_scattered_extreme():
    feed, constants = {"x": np.float32([NAN, 1])}, {"at": [[0], [1]], "new": np.float32([2, 2])}
    opened = session(one_node("ScatterND", feed, constants, reduction="max"), strict=False)
    with pytest.warns(FallbackWarning, match="NaN"):
        np.testing.assert_array_equal(opened.run(None, feed)[0], [NAN, 2])


def test_softplus_keeps_its_digits():
    x = np.linspace(-80, 20, 401, dtype=np.float32)
    y = run(one_node("Softplus", {"x": x}), {"x": x})
    np.testing.assert_allclose(y, np.logaddexp(x.astype(np.float64), 0), rtol=2e-6)


def test_rounding_keeps_the_sign_of_zero():
    feed = {"x": np.float32([-0.25, -0.5, -0.0, 0.25])}
    assert np.signbit(run(one_node("Round", feed), feed)).tolist() == [True, True, True, False]


def test_an_infinity_may_be_cast_if_it_is_then_discarded():
    """As in T5's buckets of relative positions."""
    nodes = [
        make_node("Log", ["x"], ["log"]),
        make_node("Cast", ["log"], ["whole"], to=onnx.TensorProto.INT64),
        make_node("Min", ["whole", "three"], ["bucket"]),
        make_node("Where", ["near", "zero", "bucket"], ["y"]),
    ]
    feed = {"x": np.float32([0, 8, 1000]), "near": np.array([True, False, False])}
    opened = session(make_model(nodes, feed, None, {"three": 3, "zero": 0}), strict=False)
    assert opened.run(None, feed)[0].tolist() == [0, 2, 3]
    assert not reasons(opened)
    with pytest.warns(FallbackWarning, match="32 bits"):
        opened.run(None, {**feed, "near": np.zeros(3, bool)})


def test_an_index_that_wrapped_round_never_reaches_a_gather():
    nodes = [
        make_node("Abs", ["i"], ["size"]),
        make_node("Mul", ["size", "size"], ["square"]),
        make_node("Min", ["square", "last"], ["at"]),
        make_node("Gather", ["table", "at"], ["y"]),
    ]
    feed, constants = {"i": np.array([50_000])}, {"last": 2, "table": np.float32([4, 5, 6])}
    opened = session(make_model(nodes, feed, None, constants), strict=False)
    with pytest.warns(FallbackWarning, match="32 bits"):
        assert opened.run(None, feed)[0].tolist() == [6]


def widened(rows, columns):
    nodes = [
        make_node("Expand", ["x", "wide"], ["large"]),
        make_node("ReduceMax", ["large"], ["y"], keepdims=0),
    ]
    return make_model(nodes, {"x": (np.float32, [rows, 1])}, None, {"wide": [1, columns]})


def test_a_size_past_32_bits_is_refused():
    with pytest.raises(Fail, match="too large for Core ML"):
        session(widened(2**16, 2**15))


def test_a_call_that_makes_a_tensor_too_large_is_declined(monkeypatch):
    # At the true limit, the next provider would need 8 GB.
    monkeypatch.setattr("ortcore_coreml.fitting.MAX_ELEMENTS", 100)
    opened, x = session(widened("rows", 50), strict=False), random(3, 1)
    with pytest.warns(FallbackWarning, match="too large for Core ML"):
        assert opened.run(None, {"x": x})[0] == x.max()


@pytest.mark.parametrize(
    ("op_type", "second", "attributes", "bad_shape"),
    [
        ("Gemm", random(2, 2), {"opset": 11}, (2, 3)),
        ("GatherElements", np.zeros((2, 2), np.int64), {}, (2, 1)),
        ("GatherND", np.zeros((2, 1), np.int64), {"batch_dims": 1}, (3, 2)),
    ],
)
def test_sizes_that_disagree_never_reach_core_ml(op_type, second, attributes, bad_shape):
    model = one_node(op_type, {"x": (np.float32, ["a", "b"])}, {"c": second}, **attributes)
    opened = session(model, strict=False)
    opened.run(None, {"x": random(2, 2)})
    assert not reasons(opened)
    with pytest.raises(InvalidArgument, match="subject"):
        opened.run(None, {"x": random(*bad_shape)})


@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_a_flexible_axis_may_be_shorter_than_its_pad(mode):
    model = one_node(
        "Pad",
        {"x": (np.float32, [1, 1, "n"])},
        {"by": [3, 1], "v": np.float32(0), "on": [-1]},
        mode=mode,
    )
    opened, widths = session(model, strict=False), [(0, 0), (0, 0), (3, 1)]
    assert_close(opened.run(None, {"x": (x := random(1, 1, 4))})[0], np.pad(x, widths, mode))
    assert not reasons(opened)
    with pytest.warns(FallbackWarning, match="whole length"):
        assert_close(opened.run(None, {"x": (x := random(1, 1, 2))})[0], np.pad(x, widths, mode))


def test_a_flexible_axis_may_be_cropped_away_and_then_padded():
    model = one_node("Pad", {"x": (np.float32, ["n"])}, {"pads": [-4, 2]})
    assert session(model, strict=False).run(None, {"x": random(3)})[0].tolist() == [0]
