"""What the network given to the library looks like: layout, fusions and quantization."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.testing import assert_close, make_model
from ortcore_qnn.binding.graph import Graph
from tests.plugins.qnn.oracle import cpu_outputs, quantized
from tests.plugins.qnn.support import IMAGE, on_qnn, open_qnn, parse, quietly, random, small_cnn


@pytest.fixture
def built(monkeypatch):
    """The operators of every network that the library compiles."""
    ops, build = [], Graph.build
    monkeypatch.setattr(Graph, "build", lambda *given: ops.extend(given[2].ops) or build(*given))
    return ops


def kinds(ops):
    return [op.type for op in ops if op.type != "Reshape"]


def check(model, feed, tolerance=1e-2, **options):
    session, expected = quietly(open_qnn, model, **options), cpu_outputs(model, feed)
    scale = max(np.abs(expected[0], dtype=float).max(), 1)
    assert_close(quietly(session.run, None, feed), expected, 0, tolerance * scale)
    return session


def test_layout_changes_only_at_the_edge(built):
    check(small_cnn(), IMAGE, strict=True)
    assert kinds(built).count("Transpose") == 1
    assert kinds(built)[0] == "Transpose"


def test_a_channels_last_model_needs_no_transpose(built):
    nodes = [
        make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        make_node("Conv", ["first", "w"], ["conv"]),
        make_node("Transpose", ["conv"], ["y"], perm=[0, 2, 3, 1]),
    ]
    feed = {"x": random(1, 6, 7, 3)}
    check(make_model(nodes, feed, None, {"w": random(4, 3, 2, 2)}), feed, strict=True)
    assert kinds(built) == ["Conv2d"]


def test_a_shuffle_of_six_axes_is_done_in_five(built):
    nodes = [
        make_node("Reshape", ["x", "split"], ["blocks"]),
        make_node("Transpose", ["blocks"], ["moved"], perm=[0, 1, 3, 2, 4, 5]),
        make_node("Reshape", ["moved", "joined"], ["y"]),
    ]
    feed, shapes = {"x": random(2, 4, 6, 5)}, {"split": [2, 2, 2, 2, 3, 5], "joined": [8, 6, 5]}
    check(make_model(nodes, feed, None, shapes), feed, strict=True)
    assert kinds(built) == ["Transpose"]


NUMBERS = {"root": 2**0.5, "inverse": 0.5**0.5, "one": 1, "half": 0.5, "two": 2, "tiny": 1e-5}
NUMBERS |= {"three": 3, "cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()} | {
    "last": [-1],
    "gain": random(16, seed=1),
    "bias": random(16, seed=2),
}
ERF = "s = Div x root; e = Erf s; p = Add e one"
TANH = "c = Pow x three; k = Mul c cubic; t = Add x k; s = Mul t slope; e = Tanh s; p = Add e one"
CUBED_TANH = TANH.replace("c = Pow x three", "q = Mul x x; c = Mul q x")
NORMAL = (
    "m = ReduceMean x last; d = Sub x m; q = Pow d two; v = ReduceMean q last; t = Add v tiny;"
    "r = Sqrt t; n = Div d r"
)


@pytest.mark.parametrize(
    ("text", "fused"),
    [
        (f"{ERF}; g = Mul x p; y = Mul g half", "Gelu"),
        (f"{ERF}; h = Mul half x; y = Mul h p", "Gelu"),
        ("s = Mul inverse x; e = Erf s; p = Add one e; h = Mul p half; y = Mul x h", "Gelu"),
        (f"{TANH}; h = Mul x half; y = Mul h p", "Gelu"),
        (f"{CUBED_TANH}; h = Mul x p; y = Mul h half", "Gelu"),
        (NORMAL, "LayerNorm"),
        (NORMAL.replace("n = Div d r", "i = Reciprocal r; n = Mul d i"), "LayerNorm"),
        (f"{NORMAL}; g = Mul gain n; y = Add g bias", "LayerNorm"),
    ],
)
def test_patterns_are_fused(built, text, fused):
    # The squares of these values overflow float16.
    feed = {"x": random(2, 3, 16, scale=400 if fused == "LayerNorm" else 2)}
    check(make_model(parse(text), feed, None, CONSTANTS), feed, strict=True)
    assert kinds(built) == [fused]


@pytest.mark.parametrize(
    ("text", "outputs"),
    [
        (f"{ERF}; g = Mul x p; y = Mul g two", ["y"]),
        (f"{ERF}; g = Mul x p; y = Mul g half", ["y", "e"]),
        (NORMAL, ["n", "d"]),
        (NORMAL.replace("Div d r", "Div x r"), ["n"]),
    ],
)
def test_near_misses_are_not_fused(built, text, outputs):
    feed = {"x": random(2, 3, 16)}
    check(make_model(parse(text), feed, outputs, CONSTANTS), feed)
    assert not {"Gelu", "LayerNorm"} & set(kinds(built))


@pytest.fixture
def cnn(tmp_path):
    onnx.save(small_cnn(), tmp_path / "cnn.onnx")
    return tmp_path / "cnn.onnx"


@pytest.mark.parametrize(
    ("activations", "weights", "per_channel"),
    [
        ("QUInt8", "QUInt8", False),
        ("QUInt8", "QInt8", True),
        ("QUInt16", "QUInt8", False),
        ("QUInt16", "QInt8", True),
        ("QInt8", "QInt8", True),
    ],
)
def test_qdq_groups_become_integer_operators(built, cnn, activations, weights, per_channel):
    model = quantized(cnn, [IMAGE], activations, weights, per_channel=per_channel)
    check(model, IMAGE, 2e-2, strict=True)
    assert all(tensor.quant for op in built for tensor in (*op.inputs, *op.outputs))
    for op in built:
        if op.type in ("Conv2d", "FullyConnected"):
            assert op.inputs[0].dtype.name == activations[1:].lower()
            assert (op.inputs[1].quant.axis is not None) == per_channel


def test_the_npu_quantizes_inputs_when_asked_to(built, cnn):
    check(quantized(cnn, [IMAGE]), IMAGE, 2e-2, offload_graph_io_quantization=0)
    assert [kinds(built).count(kind) for kind in ("Quantize", "Dequantize")] == [1, 1]


def test_operator_oriented_models_run_too(built, cnn):
    from onnxruntime.quantization import QuantFormat

    options = {"quant_format": QuantFormat.QOperator, "op_types_to_quantize": ["Conv"]}
    session = check(quantized(cnn, [IMAGE], **options), IMAGE, 2e-2, strict=True)
    assert on_qnn(session)[0].count("QLinearConv") == 2
    assert all(op.inputs[1].quant for op in built if op.type == "Conv2d")


def test_a_group_that_qnn_does_not_take_stays_whole_for_the_next_provider(cnn):
    session = check(quantized(cnn, [IMAGE]), IMAGE, 2e-2, exclude_ops="Gemm")
    others = [part for part in session.explain().partitions if part.device == "CPU"]
    kept = [node.op_type for part in others for node in part.nodes]
    assert kept[:5] == [*["DequantizeLinear"] * 3, "Gemm", "QuantizeLinear"]


def test_integers_may_cross_the_edge_and_change_width(built):
    nodes = parse(
        "a = DequantizeLinear x s8 z8; b = QuantizeLinear a s16 z16; "
        "c = DequantizeLinear b s16 z16; d = Sigmoid c; y = QuantizeLinear d s8 z8"
    )
    scales = {"s8": np.float32(0.02), "s16": np.float32(1e-4)}
    points = {"z8": np.uint8(100), "z16": np.uint16(30000)}
    feed = {"x": np.arange(256, dtype=np.uint8).reshape(2, 128)}
    model = make_model(nodes, feed, None, scales | points)
    (actual,), (expected,) = open_qnn(model, strict=True).run(None, feed), cpu_outputs(model, feed)
    assert actual.dtype == np.uint8
    assert np.abs(actual.astype(int) - expected).max() <= 1
    assert kinds(built)[0] == "Convert"
