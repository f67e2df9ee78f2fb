"""The kernels that products with weights get: for long rows, and in int8 or bfloat16 if asked."""

import ml_dtypes
import numpy as np
import pytest

from ortcore.testing import run_model
from ortcore_openvino import rewrites, sdk
from ortcore_openvino.building import choices
from ortcore_openvino.lowerings import compressed
from ortcore_openvino.provider import OpenVINOProvider
from tests.plugins.openvino.support import (
    NUMPY,
    Nodes,
    check,
    dynamic,
    floats,
    notes,
    relative_error,
    session_for,
)

LONG, W = floats(1024, 48, seed=1) / 32, floats(256, 160, seed=1) / 16
BIAS = floats(160, seed=2)
# Rounding normal numbers to 8 bits errs by about this much, for both operands together.
# With 7 bits the input's step is twice as large, and the two errors add in squares.
INT8_ERROR = {8: 1.5e-2, 7: 1.5e-2 * ((1 + 2**2) / 2) ** 0.5}

FOLLOWERS = {
    "nothing": lambda g, y: y,
    "bias and GELU": lambda g, y: g.Gelu(g.Add(y, floats(48)), domain="com.microsoft"),
    "scale": lambda g, y: g.Mul(y, -0.5),
    "a slope of its own": lambda g, y: g.PRelu(y, floats(48)),
    "two readers": lambda g, y: g.Sub(g.Relu(y), y),
    "softmax": lambda g, y: g.Softmax(y),
}


@pytest.fixture(params=[8, 7], ids="{} bits".format)
def bits(request, monkeypatch):
    """Of an input's codes. Any CPU can compute as one without VNNI does."""
    if request.param == 8 and not choices.sums_bytes_exactly():
        pytest.skip("this CPU lacks VNNI")
    for module in (choices, rewrites):
        monkeypatch.setattr(module, "sums_bytes_exactly", lambda: request.param == 8)
    return request.param


@pytest.mark.parametrize("follower", FOLLOWERS)
@pytest.mark.parametrize("rows", [(20,), (2, 3, 7)])
def test_long_rows(follower, rows):
    g, feed = Nodes(), {"x": floats(*rows, 1024)}
    FOLLOWERS[follower](g, g.MatMul("x", LONG))
    session = session_for(model := g.model(feed))
    check(session, model, feed)
    feed["x"][..., 0, 5] = np.nan
    check(session, model, feed)


@pytest.mark.parametrize(
    ("shape", "write", "count"),
    [
        ((2, 9, 256), lambda g: g.MatMul("x", W), 1),
        ((9, 256), lambda g: g.MatMul("x", W + 1), 1),
        ((9, 256), lambda g: g.MatMul("x", W * (np.arange(160) % 2).astype(np.float32)), 1),
        ((9, 256), lambda g: g.Gemm("x", W.T, BIAS, transB=1, alpha=-2.0, beta=0.5), 1),
        ((9, 256), lambda g: g.Gemm("x", W, BIAS[None]), 1),
        ((9, 256), lambda g: g.Gemm("x", W, BIAS * np.nan, beta=0.0), 1),
        ((9, 256), lambda g: g.Gemm("x", W, floats(9, 1)), 0),
        ((256, 9), lambda g: g.Gemm("x", W, transA=1), 0),
        ((256,), lambda g: g.MatMul("x", W), 0),
        ((9, 256), lambda g: g.MatMul("x", W[:, :8]), 0),
        ((9, 256), lambda g: g.MatMul("x", W[None]), 0),
        ((256, 256), lambda g: g.MatMul("x", "x"), 0),
    ],
)
@pytest.mark.parametrize("declared", [dynamic, dict])
def test_products_in_int8(shape, write, count, declared, bits):
    write(g := Nodes())
    feed = {"x": floats(*shape)}
    session = session_for(model := g.model(declared(feed)), int8_ops="MatMul,Gemm")
    error = relative_error(session.run(None, feed)[0], run_model(model, feed, [NUMPY])[0])
    assert 1e-4 < error < INT8_ERROR[bits] if count else error < 1e-6
    assert f"in int8: {count}" in notes(session)


@pytest.mark.usefixtures("bits")
@pytest.mark.parametrize(
    ("options", "inexact"),
    [
        ({"int8_nodes": ["second"]}, [False, True]),
        ({"int8_ops": "Gemm"}, [False, False]),
        ({"int8_ops": "MatMul", "fp32_nodes": "second"}, [True, False]),
        ({"int8_nodes": "first", "fp32_ops": "MatMul"}, [False, False]),
    ],
)
def test_only_the_products_that_are_named_are_quantized(options, inexact):
    g, x = Nodes(), floats(9, 256)
    outputs = [g.MatMul("x", W, name="first"), g.MatMul("x", -W, name="second")]
    model = g.model({"x": x}, dict.fromkeys(outputs, (np.float32, [9, 160])))
    first, second = session_for(model, **options).run(None, {"x": x})
    exact = x.astype(np.float64) @ W
    assert [relative_error(y, exact) > 1e-6 for y in (first, -second)] == inexact
    assert ["MatMul", "Gemm"] in [each.get("int8_ops") for each in OpenVINOProvider.tunings()]


@pytest.mark.usefixtures("bits")
@pytest.mark.parametrize("spoilt", ["x", "w"])
def test_int8_hides_no_nan(spoilt):
    g, arrays = Nodes(), {"x": floats(9, 256), "w": W.copy()}
    arrays[spoilt][3, 4] = np.nan
    g.MatMul("x", arrays.pop("w"))
    check(session_for(model := g.model(arrays), int8_ops="MatMul"), model, arrays)


@pytest.mark.usefixtures("bits")
@pytest.mark.parametrize("declared", [dynamic, dict])
def test_the_largest_codes_do_not_saturate(declared):
    g, x = Nodes(), np.ones((9, 256), np.float32)
    x[:, 128:] = 0
    w = np.tile(2 * x[:1].T - 1, 160)
    g.MatMul("x", w)
    (y,) = session_for(g.model(declared({"x": x})), int8_ops="MatMul").run(None, {"x": x})
    np.testing.assert_allclose(y, 128, rtol=1e-5)


@pytest.mark.usefixtures("bits")
def test_int8_products_of_no_rows():
    g = Nodes()
    g.MatMul("x", W)
    session = session_for(g.model({"x": (np.float32, [None, None, 256])}), int8_ops="MatMul")
    for rows in [(2, 3), (0, 3), (2, 0), (1, 1)]:
        assert session.run(None, {"x": floats(*rows, 256)})[0].shape == (*rows, 160)


@pytest.mark.parametrize("zero_points", [(0, 0), (131, 0), (7, 3), (255, "each column")])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("declared", [dynamic, dict])
def test_products_of_bytes_on_integer_kernels_are_exact(zero_points, dtype, declared, monkeypatch):
    # Codes of 7 bits saturate on no CPU, so any can run the kernels that need VNNI.
    top = 128 if choices.sums_bytes_exactly() else 64
    monkeypatch.setattr(choices, "sums_bytes_exactly", lambda: True)
    random, middle, (x_zero, w_zero) = (
        np.random.default_rng(0),
        128 * (dtype is np.uint8),
        zero_points,
    )
    x, w = random.integers(0, 256, (2, 9, 256)), random.integers(-top, top, (256, 160)) + middle
    w_zero = middle + (random.integers(-9, 9, 160) if w_zero == "each column" else w_zero)
    g, feed, products = Nodes(), {"x": x.astype(np.uint8)}, []
    g.MatMulInteger("x", w.astype(dtype), np.uint8(x_zero), dtype(w_zero))
    build = compressed._integer_matmul
    monkeypatch.setattr(compressed, "_integer_matmul", lambda *a: products.append(a) or build(*a))
    (y,) = session_for(g.model(declared(feed))).run(None, feed)
    np.testing.assert_array_equal(y, (x - x_zero) @ (w - w_zero))
    assert products


def test_a_mask_and_a_quantized_vector_compile_beside_integer_kernels(monkeypatch):
    monkeypatch.setattr(choices, "sums_bytes_exactly", lambda: True)
    g, step = Nodes(), np.float32(0.25)
    feed = {"x": floats(9, 256), "keep": floats(9, 1) > 0, "shift": floats(160)}
    x, shift = (g.DequantizeLinear(g.QuantizeLinear(v, step), step) for v in ("x", "shift"))
    w = g.DequantizeLinear(np.int8(np.clip(W * 256, -63, 63)), 2.0**-8)
    g.Add(g.Add(g.MatMul(x, w), shift), g.Mul(g.Sub(1.0, g.Cast("keep", to=1)), -1e4))
    check(session_for(model := g.model(dynamic(feed))), model, feed)


def test_a_statically_quantized_model_needs_vnni_for_int8(bits):
    g, feed, step = Nodes(), {"x": floats(9, 256)}, np.float32(0.05)
    g.MatMul(g.Abs(g.DequantizeLinear(g.QuantizeLinear("x", step), step)), W)
    session = session_for(model := g.model(feed), int8_ops="MatMul")
    error = relative_error(session.run(None, feed)[0], run_model(model, feed, [NUMPY])[0])
    assert 1e-4 < error < INT8_ERROR[8] if bits == 8 else error < 1e-6
    assert ("VNNI" in notes(session)) == (bits == 7)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("extreme", [0, 20, -20, 1e18, -1e18, 3e38, -3e38, np.inf, np.nan])
def test_gelu_as_it_is_computed_without_avx512(approximate, extreme, monkeypatch):
    monkeypatch.setattr(choices, "has_avx512", lambda: False)
    monkeypatch.setattr(choices, "is_x86", lambda: True)
    g, feed = Nodes(), {"x": 3 * floats(9, 256), "skip": np.zeros((9, 160), np.float32)}
    feed["skip"][2, 3] = extreme
    g.Gelu(g.Add(g.MatMul("x", W), "skip"), approximate=approximate)
    check(session_for(model := g.model(feed, opset=20)), model, feed)


def test_weights_are_rounded_to_the_nearest_bfloat16():
    if "BF16" not in sdk.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("this CPU lacks bfloat16")
    g, feed = Nodes(), {"x": np.eye(256, dtype=np.float32)}
    g.MatMul("x", W)
    (y,) = session_for(g.model(feed), precision="BF16", fp32_ops="Softmax").run(None, feed)
    np.testing.assert_array_equal(y, W.astype(ml_dtypes.bfloat16).astype(np.float32))
