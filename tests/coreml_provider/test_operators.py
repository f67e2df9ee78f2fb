"""Core ML's traps, each with the right value, and its limits, each with its reason."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.errors import FallbackWarning, InvalidArgument
from ortcore.testing import assert_close, make_model, run_model
from ortcore_coreml.provider import CoreMLProvider
from tests.coreml_provider.support import one_node, random, reasons, run, session

pytestmark = pytest.mark.usefixtures("mac")

INT64 = np.iinfo(np.int64)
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


def test_a_mask_survives_float16():
    """The least float32, times 0, would be NaN if it became an infinity."""
    nodes = [make_node("Mul", ["hidden", "least"], ["m"]), make_node("Softmax", ["m"], ["y"])]
    feed = {"hidden": np.float32([0, 0, 1])}
    model = make_model(nodes, feed, None, {"least": np.finfo(np.float32).min})
    assert run(model, feed, precision="FP16").tolist() == [0.5, 0.5, 0]


def test_each_node_of_a_float16_model_rounds():
    nodes = [make_node("Add", ["x", "big"], ["s"]), make_node("Sub", ["s", "big"], ["y"])]
    feed = {"x": np.float16([0.25])}
    assert_close(
        run(make_model(nodes, feed, None, {"big": np.float16(2048)}), feed), np.float16([0])
    )


def test_float16_is_chosen_not_assumed():
    feed = {"x": np.float32([1 + 2**-12])}
    assert run(one_node("Relu", feed), feed) == feed["x"]
    assert run(one_node("Relu", feed), feed, precision="FP16") == 1


def test_what_overflows_float16_goes_to_the_next_provider():
    feed = {"x": np.float32([1e-6])}
    opened = session(one_node("Reciprocal", feed), strict=False, precision="FP16")
    with pytest.warns(FallbackWarning, match="float16"):
        assert_close(opened.run(None, feed)[0], np.float32([1e6]))
