"""At default settings nothing is lost: NaN, denormal numbers, digits, or the one answer."""

import importlib

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore.errors import Fail
from ortcore.testing import make_model, run_model
from tests.plugins.cuda.support import (
    BF16,
    CUDA,
    F16,
    F32,
    F64,
    NUMPY,
    assert_near,
    gelu,
    random,
    run,
    session_for,
    softmax,
    wide,
)

pytestmark = pytest.mark.usefixtures("gpu")
TINY = np.float32(2.0**-140)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("op_type", ["MatMul", "Gemm", "Conv"])
def test_relu_after_a_library_call_keeps_nan(op_type, dtype):
    tail = (1, 1) * (op_type == "Conv")
    x, w = np.ones((2, 8, *tail), dtype), np.ones((8, 8, *tail), dtype)
    x[0, 3] = np.nan
    nodes = [make_node(op_type, ["x", "w", "b"], ["sum"])]
    if op_type == "MatMul":
        nodes = [make_node(op_type, ["x", "w"], ["p"]), make_node("Add", ["p", "b"], ["sum"])]
    nodes.append(make_node("Relu", ["sum"], ["y"]))
    (y,) = run(nodes, {"x": x}, None, {"w": w, "b": np.ones(8, dtype)})
    np.testing.assert_array_equal(y.reshape(2, 8), [[np.nan] * 8, [9] * 8])


def test_a_product_times_zero_keeps_nan():
    feed = {"a": np.array([[np.nan], [1]], F32), "b": np.ones((1, 1), F32)}
    (y,) = run([make_node("Gemm", ["a", "b"], ["y"], alpha=0.0)], feed)
    np.testing.assert_array_equal(y, [[np.nan], [0]])


def test_a_weight_of_zero_keeps_nan():
    feed = {"x": np.array([[[np.nan, 1]]], F32), "w": np.zeros((1, 1, 1), F32)}
    np.testing.assert_array_equal(run([make_node("Conv", "xw", "y")], feed)[0], [[[np.nan, 0]]])


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_statistics_of_a_sum_of_halves_keep_their_digits(op_type):
    feed = {name: random(4, 8, dtype=F16, seed=seed) for seed, name in enumerate("xs")}
    node = make_node(op_type, "xsg", ["y", "", "inverse"], domain="com.microsoft", epsilon=0.5)
    model = make_model([node], feed, None, {"g": np.ones(8, F16)})
    total = sum(wide(*feed.values()))
    spread = (total**2).mean(1) if "Simplified" in op_type else total.var(1)
    assert_near(run_model(model, feed, [CUDA, NUMPY])[1], (spread[:, None] + 0.5) ** -0.5)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_gelu_after_a_product_keeps_its_digits_below_zero(dtype):
    x = np.array([[-3.0, -3.5, -3.75]], dtype)
    nodes = [make_node("MatMul", "xw", "p"), make_node("Gelu", "p", "y", approximate="tanh")]
    (y,) = run(nodes, {"x": x}, None, {"w": np.eye(3, dtype=dtype)})
    np.testing.assert_allclose(*wide(y), gelu(*wide(x), "tanh"), rtol=1e-2)


def test_an_outlier_stays_inside_the_windows_that_hold_it():
    x, w = random(1, 32, 12, 12), random(32, 32, 3, 3) / 16
    session = session_for([make_node("Conv", "xw", "y", pads=[1] * 4)], {"x": x}, None, {"w": w})
    (before,), far = session.run(None, {"x": x}), np.ones((12, 12), bool)
    x[0, 0, 4, 4], far[3:6, 3:6] = 1e7, False
    np.testing.assert_array_equal(session.run(None, {"x": x})[0][..., far], before[..., far])


def test_max_pooling_keeps_minus_infinity_and_nan():
    x = np.array([[[-np.inf, -np.inf, 1, np.nan]]], F32)
    (y,) = run([make_node("MaxPool", "x", "y", kernel_shape=[2], strides=[2])], {"x": x})
    np.testing.assert_array_equal(y, [[[-np.inf, np.nan]]])


def _attention(scalings=(), guard=False):
    """Nodes that read q, k and v, with q and k multiplied by constants if `scalings` names them."""
    nodes = [make_node("Mul", [name, f"{name}_scale"], [name * 2]) for name in scalings]
    nodes += [
        make_node("MatMul", [name * (1 + (name in scalings)) for name in "qk"], ["scores"]),
        make_node("Softmax", ["scores"], ["w"]),
    ]
    if guard:
        nodes += [make_node("IsNaN", "w", "n"), make_node("Where", ["n", "zero", "w"], "g")]
    return [*nodes, make_node("MatMul", ["g" if guard else "w", "v"], ["y"])]


@pytest.mark.parametrize("size", [2.0**-80, 2.0**80])
def test_attention_scales_its_operands_before_their_product(gpu, size):
    q, k, v = random(1, 3, 4), random(1, 4, 5), random(1, 5, 4)
    scales = dict.fromkeys(("q_scale", "k_scale"), np.float32(1 / size))
    (y,) = run(_attention("qk"), {"q": q * size, "k": k * size, "v": v}, None, scales)
    assert_near(y, softmax(np.matmul(*wide(q, k))) @ v)
    assert gpu is None or gpu.counts()["attention"] == 1


@pytest.mark.parametrize("size", [4, 260], ids=["one kernel", "too wide for it"])
def test_the_attention_operator_scales_before_its_product(size):
    q, k, v = (random(1, 1, 3, size, seed=seed) for seed in range(3))
    feed = {"q": q * 2.0**64, "k": k * 2.0**64, "v": v}
    (y,) = run([make_node("Attention", [*feed], "y", scale=2.0**-128)], feed)
    assert_near(y, softmax(np.matmul(*wide(q, k.swapaxes(2, 3)))) @ v, tolerance=2e-5)


def test_a_zero_keeps_its_sign():
    nodes = [make_node("Clip", "xzz", "c"), make_node("Celu", "x", "e"), make_node("Neg", "x", "n")]
    outputs = run(nodes, {"x": np.array([0, -0.0], F32)}, [*"cen"], {"z": np.float32(0)})
    assert np.signbit(outputs).tolist() == [[False, True], [False, True], [True, False]]


def test_attention_averages_values_whose_sum_would_overflow():
    feed = {
        "q": np.zeros((1, 2, 4), F32),
        "k": random(1, 4, 70),
        "v": np.full((1, 70, 4), 1e38, F32),
    }
    assert_near(run(_attention(), feed)[0], np.full((1, 2, 4), 1e38))


def test_the_guard_of_attention_zeroes_weights_and_hides_no_nan_in_the_values():
    feed = {"q": np.full((1, 1, 4), np.nan, F32), "k": random(1, 4, 5), "v": random(1, 5, 2)}
    feed["v"][0, 3, 1] = np.nan
    (y,) = run(_attention(guard=True), feed, None, {"zero": np.float32(0)})
    np.testing.assert_array_equal(y, [[[0, np.nan]]])


X = np.array([[[[1, -3, 4, 2], [0, 8, -5, 7]]]], F32) * TINY
ONES = np.ones((1, 1, 2, 2), F32)
DENORMAL_CASES = {
    "ArgMax": ([X], {"axis": 3}),
    "Hardmax": ([X], {}),
    "TopK": ([X, np.array([2])], {}),
    "NonZero": ([X], {}),
    "CumSum": ([X, np.array(3)], {}),
    "CumProd": ([np.full(2, 2.0**-70, F32), np.array(0)], {}),
    "Einsum": ([X, ONES], {"equation": "abcd,abce->de"}),
    "ConvTranspose": ([X, ONES], {}),
    "LpNormalization": ([X], {"p": 1}),
    "Resize": ([X, None, np.array([1, 1, 1, 2], F32)], {"mode": "linear"}),
    "Shrink": ([X], {"lambd": 0.0}),
    "Pad": ([X, np.array([0, 0, 1, 1] * 2)], {"mode": "reflect"}),
    "Trilu": ([X], {}),
    "RNN": ([X[0], np.ones((1, 1, 4), F32), ONES[0, :, :1, :1]], {"hidden_size": 1}),
    "Attention": ([0 * X, 0 * X, X], {"softmax_precision": 1}),
}


@pytest.mark.parametrize("op_type", DENORMAL_CASES)
def test_borrowed_kernels_keep_denormal_numbers(op_type):
    inputs, attributes = DENORMAL_CASES[op_type]
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    feed = {name: x for name, x in zip(names, inputs) if name}
    nodes = [make_node(op_type, names, ["y", "z"][: 1 + (op_type == "TopK")], **attributes)]
    # Resize's scales are float32 whatever the data is.
    exact = {k: x.astype(F64) if x.dtype == F32 else x for k, x in feed.items()}
    exact |= {"x2": feed["x2"]} if op_type == "Resize" else {}
    expected = run_model(make_model(nodes, exact, opset=26), exact, [NUMPY])
    for y, want in zip(run(nodes, feed, opset=26), expected, strict=True):
        assert want.any()
        np.testing.assert_array_equal(
            y, want.astype(F32) if want.dtype == F64 else want, strict=True
        )


def test_the_user_may_let_denormal_numbers_become_zero(machine):
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    model = make_model([make_node("CumSum", "xa", "y")], {"x": X}, None, {"a": 3})
    (y,) = ortcore.InferenceSession(model, options, [CUDA]).run(None, {"x": X})
    assert not y.any() and "elementwise" not in machine.counts()


def test_quantization_keeps_denormal_numbers():
    x = np.array([0, 51, 102, 255], F32) * TINY
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    q, scale, y = run(nodes, {"x": x}, ["q", "scale", "y"])
    assert (q.tolist(), scale, y.tolist()) == ([0, 51, 102, 255], TINY, x.tolist())


def test_a_quantized_product_with_denormal_scales_is_declined():
    feed = {"a": np.ones((1, 1), np.uint8), "s": np.array(TINY), "z": np.zeros((), np.uint8)}
    node = make_node("QLinearMatMul", [*"asz", "a", "one", "z", *"sz"], ["y"])
    with pytest.raises(Fail, match=r"declined.*scale is so small"):
        run([node], feed, None, {"one": np.float32(1)})


@pytest.mark.parametrize("op_type", ["ScatterElements", "ScatterND"])
def test_the_last_of_several_updates_to_an_element_wins(op_type):
    indices = np.array([2, 0, -1, 0, 0] * 100).reshape(-1, *[1] * (op_type == "ScatterND"))
    feed = {"x": np.zeros(3, F32), "i": indices, "u": np.arange(500, dtype=F32)}
    assert run([make_node(op_type, [*feed], "y")], feed)[0].tolist() == [499, 0, 497]


def test_an_inputs_strides_and_address_do_not_change_the_bits():
    cupy, x = importlib.import_module("cupy"), random(40, 256)
    nodes = [make_node("LayerNormalization", "xg", "n"), make_node("ReduceSum", "x", "s")]
    session = session_for(nodes, {"x": x}, ["n", "s"], {"g": random(256)})
    shifted = cupy.asarray(np.append(np.float32(0), x))[1:].reshape(x.shape)
    expected = [y.tobytes() for y in session.run(None, {"x": x})]
    for given in (shifted, cupy.asarray(x.T.copy()).T):
        assert [y.tobytes() for y in session.run(None, {"x": given})] == expected


@pytest.mark.parametrize("search", ["DEFAULT", "EXHAUSTIVE"])
def test_a_shape_that_was_forgotten_gets_the_same_bits(monkeypatch, search):
    monkeypatch.setattr("ortcore.kit.tracing.plan_cache._MAX_PLANS", 1)
    monkeypatch.setattr("ortcore_cuda.native.cudnn._MAX_PROBLEMS", 0)
    x, w = random(3, 4, 8, 8), random(4, 4, 3, 3)
    nodes = [make_node("Conv", "xw", "y")]
    session = session_for(nodes, {"x": x}, None, {"w": w}, cudnn_conv_algo_search=search)
    first, *_, again = (session.run(None, {"x": x[:batch]})[0] for batch in (3, 2, 1, 3))
    assert first.tobytes() == again.tobytes()
