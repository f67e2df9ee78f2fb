"""The kernels that products with weights get: for long rows, and in int8 or bfloat16 if asked."""

import ml_dtypes
import numpy as np
import pytest

from ortcore.testing import run_model
from ortcore_openvino import sdk
from ortcore_openvino.network.choices import has_avx512, sums_bytes_exactly
from ortcore_openvino.provider import OpenVINOProvider
from ortcore_openvino.running import specializer
from tests.openvino_provider.support import (
    NUMPY,
    Nodes,
    check,
    dynamic,
    floats,
    notes,
    relative_error,
    session_for,
    settle,
)

LONG, W = floats(1024, 48, seed=1) / 32, floats(256, 160, seed=1) / 16
BIAS = floats(160, seed=2)
# Rounding normal numbers to 8 bits errs by about this much, for both operands together.
INT8_ERROR = 1.5e-2

FOLLOWERS = {
    "nothing": lambda g, y: y,
    "bias and GELU": lambda g, y: g.Gelu(g.Add(y, floats(48)), domain="com.microsoft"),
    "scale": lambda g, y: g.Mul(y, -0.5),
    "a slope of its own": lambda g, y: g.PRelu(y, floats(48)),
    "two readers": lambda g, y: g.Sub(g.Relu(y), y),
    "softmax": lambda g, y: g.Softmax(y),
}


@pytest.fixture
def int8():
    if not sums_bytes_exactly():
        pytest.skip("this CPU lacks VNNI")


@pytest.mark.parametrize("follower", FOLLOWERS)
@pytest.mark.parametrize("rows", [(20,), (2, 3, 7)])
def test_long_rows(follower, rows):
    g, feed = Nodes(), {"x": floats(*rows, 1024)}
    FOLLOWERS[follower](g, g.MatMul("x", LONG))
    session = session_for(model := g.model(feed))
    check(session, model, feed)
    feed["x"][..., 0, 5] = np.nan
    check(session, model, feed)


@pytest.mark.parametrize(("length", "specialized"), [(1024, True), (1008, False)])
def test_long_rows_are_worth_fixed_shapes_however_slow_the_call(length, specialized, monkeypatch):
    if not has_avx512():
        pytest.skip("this CPU lacks AVX-512")
    monkeypatch.setattr(specializer, "_SLOWEST_SECONDS_A_NODE", 0)
    g, feed = Nodes(), {"x": floats(20, length)}
    g.Gemm("x", LONG[:length].T, floats(48), transB=1)
    session = session_for(model := g.model(dynamic(feed)), specialize_after=1)
    for _ in range(2):
        check(session, model, feed)
        settle(session)
    assert ("specialized" in notes(session)) == specialized


@pytest.mark.usefixtures("int8")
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
def test_products_in_int8(shape, write, count):
    write(g := Nodes())
    feed = {"x": floats(*shape)}
    session = session_for(model := g.model(dynamic(feed)), int8_ops="MatMul,Gemm")
    error = relative_error(session.run(None, feed)[0], run_model(model, feed, [NUMPY])[0])
    assert 1e-4 < error < INT8_ERROR if count else error < 1e-6
    assert f"in int8: {count}" in notes(session)


@pytest.mark.usefixtures("int8")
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
    assert {"int8_ops": ["MatMul", "Gemm"]} in OpenVINOProvider.tunings()


@pytest.mark.usefixtures("int8")
@pytest.mark.parametrize("spoilt", ["x", "w"])
def test_int8_hides_no_nan(spoilt):
    g, arrays = Nodes(), {"x": floats(9, 256), "w": W.copy()}
    arrays[spoilt][3, 4] = np.nan
    g.MatMul("x", arrays.pop("w"))
    check(session_for(model := g.model(arrays), int8_ops="MatMul"), model, arrays)


def test_without_exact_integer_kernels_products_stay_in_float(monkeypatch):
    monkeypatch.setattr("ortcore_openvino.rewrites.sums_bytes_exactly", lambda: False)
    g, feed = Nodes(), {"x": floats(9, 256)}
    g.MatMul("x", W)
    check(session := session_for(model := g.model(feed), int8_ops="MatMul"), model, feed)
    assert "VNNI" in notes(session)


def test_weights_are_rounded_to_the_nearest_bfloat16():
    if "BF16" not in sdk.core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("this CPU lacks bfloat16")
    g, feed = Nodes(), {"x": np.eye(256, dtype=np.float32)}
    g.MatMul("x", W)
    (y,) = session_for(g.model(feed), precision="BF16", fp32_ops="Softmax").run(None, feed)
    np.testing.assert_array_equal(y, W.astype(ml_dtypes.bfloat16).astype(np.float32))
