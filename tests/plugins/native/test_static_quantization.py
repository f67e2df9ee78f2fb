import numpy as np
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from ortcore.testing import make_model
from tests.plugins.native.quantized import MICROSOFT, Network, integers, quantized_network
from tests.plugins.native.support import (
    assert_same_bits,
    random,
    run,
    run_every_way,
    runnable_cpus,
    session,
)
from tests.plugins.native.test_quantization import notes, numpy_answer

U8, I8, F32 = np.uint8, np.int8, np.float32

# The shapes of the input and the filters, and the attributes.
LAYERS = {
    "first": ((2, 3, 13, 11), (70, 3, 3, 3), {"strides": [2, 1], "pads": [1, 0, 2, 1]}),
    "pointwise": ((1, 24, 15, 9), (5, 24, 1, 1), {}),
    "strided": ((1, 40, 5, 7), (33, 40, 1, 1), {"strides": [2, 2]}),
    "dilated": ((2, 35, 60), (9, 35, 3), {"dilations": [4], "pads": [4, 4]}),
    "grouped": ((1, 10, 4, 5, 6), (40, 5, 2, 2, 3), {"group": 2, "auto_pad": "SAME_LOWER"}),
    "narrow groups": ((1, 12, 6, 6), (24, 1, 3, 3), {"group": 12, "pads": [1] * 4}),
    "depthwise": ((2, 70, 11, 9), (70, 1, 3, 3), {"group": 70, "pads": [1] * 4}),
    "narrow depthwise": ((1, 9, 7, 7), (9, 1, 2, 3), {"group": 9, "dilations": [2, 1]}),
}


def integer_convolution(name, left, right, is_constant=True):
    x, w, attributes = LAYERS[name]
    feed = {"x": integers(left, *x), "xz": integers(left, seed=1)}
    weights = {"w": integers(right, *w), "wz": integers(right, w[0], seed=2)}
    feed, constants = (feed, weights) if is_constant else (feed | weights, {})
    node = make_node("ConvInteger", ["x", "w", "xz", "wz"], ["y"], **attributes)
    free = {"x": (left, [None, x[1], *[None] * len(w[2:])])}
    return make_model([node], feed | free, None, constants), feed, weights


def exact_sums(name, feed, weights):
    x = feed["x"].astype(float) - feed["xz"]
    w = (weights["w"].T.astype(float) - weights["wz"]).T
    node = make_node("Conv", ["x", "w"], ["y"], **LAYERS[name][2])
    (y,) = ReferenceEvaluator(node).run(None, {"x": x, "w": w})
    return [y.astype(np.int32)]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("left", "right", "is_constant"), [(U8, U8, True), (I8, I8, False)])
def test_integer_convolutions_are_exact(name, left, right, is_constant):
    model, feed, weights = integer_convolution(name, left, right, is_constant)
    assert_same_bits(run(model, feed), exact_sums(name, feed, weights))


def test_a_quantized_network_has_the_same_bits_everywhere():
    model, feed = quantized_network()
    found = run_every_way(model, feed)
    assert_same_bits(found, numpy_answer(model, feed))
    assert_same_bits(run(model, feed, cpu=runnable_cpus()[-1]), found)
    said = notes(session(model))
    assert "4 convolutions and matrix multiplications in integers" in said
    assert "2 moves of codes" in said


@pytest.mark.parametrize("dtype", [U8, I8])
def test_quantizing_keeps_nan_and_huge_values_in_range(dtype):
    net = Network(dtype)
    y = net.rounded(net.product("Conv", net.rounded("x"), (4, 2, 1, 1)), scale=2.0**-30)
    x = F32([np.nan, np.inf, -np.inf, 3e38, -3e38, 0.125, 0.375, -0.125]).reshape(1, 2, 2, 2)
    model = net.model({"x": x}, [y])
    assert_same_bits(run(model, {"x": x}), numpy_answer(model, {"x": x}))


def test_an_activation_and_a_float_bias_come_before_the_rounding():
    net, feed = Network(I8), {"x": random(1, 8, 5, 5)}
    bias = net.constant(np.arange(6, dtype=F32) / 8)
    total = net.product("Conv", net.rounded("x"), (6, 8, 3, 3), bias=bias)
    model = net.model(feed, [net.rounded(net.add("LeakyRelu", [total], alpha=0.25)), total])
    assert "in integers" in notes(session(model))
    assert_same_bits(run(model, feed), numpy_answer(model, feed))


def test_a_bias_that_would_overflow_the_sums_is_added_as_a_float():
    net, feed = Network(U8), {"x": np.full((1, 8), 9, F32)}
    bias = net.restored(np.full(3, 2**31 - 1, np.int32), F32(2.0**-10))
    weights = net.restored(np.full((8, 3), 127, I8), F32(2.0**-8))
    model = net.model(feed, [net.add("Gemm", [net.rounded("x"), weights, bias])])
    np.testing.assert_allclose(run(model, feed)[0], 2**21 + 8 * 9 * 127 / 256, rtol=1e-6)


def test_sums_that_could_overflow_stay_in_floats():
    net, feed = Network(U8), {"x": np.full((1, 70_000), 255, F32)}
    weights = net.restored(np.full((70_000, 1), 127, I8), F32(1))
    model = net.model(feed, [net.add("MatMul", [net.rounded("x", 1, 0), weights])])
    np.testing.assert_allclose(run(model, feed)[0], 70_000 * 255 * 127, rtol=1e-5)


def test_codes_with_another_scale_are_rounded_again():
    net, feed = Network(U8), {"x": random(3, 40)}
    turned = net.add("Transpose", [net.rounded("x")])
    model = net.model(feed, [net.rounded(turned, 0.5), net.rounded(turned, zero=254)])
    assert_same_bits(run(model, feed), numpy_answer(model, feed))


@pytest.mark.parametrize(("dtype", "cpu"), [(U8, ""), (I8, ""), (I8, runnable_cpus()[1])])
def test_a_long_formula_of_codes_is_looked_up(dtype, cpu):
    net, feed = Network(dtype), {"x": np.linspace(-60, 60, 9001, dtype=F32).reshape(1, 1, -1)}
    x = net.rounded("x")
    shares = net.rounded(net.add("Sigmoid", [x]), 1 / 256, np.iinfo(dtype).min)
    swish = net.rounded(net.add("Mul", [x, shares]), 0.2, 3)
    padded = net.rounded(net.add("Pad", [swish, net.constant([0, 0, 1, 0, 0, 2])]), 0.2, 3)
    model = net.model(feed, [padded])
    opened = session(model, cpu=cpu)
    assert "looked up in a table" in notes(opened)
    assert_same_bits(opened.run(None, feed), numpy_answer(model, feed))


def test_a_spelled_instance_normalization_follows_a_convolution():
    net, feed = Network(U8), {"x": random(2, 8, 50)}
    y = net.product("Conv", net.rounded("x"), (20, 8, 3))
    last = net.constant([2])
    centred = net.add("Sub", [y, net.add("ReduceMean", [y, last])])
    variance = net.add("ReduceMean", [net.add("Mul", [centred, centred]), last])
    deviation = net.add("Sqrt", [net.add("Add", [variance, net.constant(F32(1e-5))])])
    model = net.model(feed, [net.add("Div", [centred, deviation])])
    assert "1 layer normalizations" in notes(session(model))
    np.testing.assert_allclose(*run(model, feed), *numpy_answer(model, feed), atol=2e-6)


@pytest.mark.parametrize(("dtype", "batch", "spread"), [(I8, 1, 4), (U8, 30, 1)])
def test_a_quantized_lstm_shares_each_scale_across_its_batch(dtype, batch, spread):
    net, feed = Network(dtype), {"x": random(4, batch, 10)}
    w, r = (net.constant(integers(dtype, 2, size, 4 * 19) // spread) for size in (10, 19))
    scales = net.constant(abs(random(2, 4 * 19)) / 300)
    zeros = net.constant(np.full((2, 4 * 19), 121 if dtype == U8 else 0, dtype))
    lengths = net.constant(np.int32(4 - np.arange(batch) % 3))
    inputs = ["x", w, r, net.constant(random(2, 8 * 19)), lengths, "", "", "", *[scales, zeros] * 2]
    form = {"direction": "bidirectional", "hidden_size": 19}
    model = net.model(feed, [net.add("DynamicQuantizeLSTM", inputs, domain=MICROSOFT, **form)])
    np.testing.assert_allclose(*run(model, feed), *numpy_answer(model, feed), atol=1e-5)


def test_operators_on_codes_follow_their_definitions():
    net, feed = Network(I8), {"x": integers(I8, 2, 9, 4, 4)}
    # No mean of four codes is a tie in the other scale, where the order of a sum would show.
    fine, coarse = (
        [net.constant(F32(s)), net.constant(I8(z))] for s, z in ((0.031, 5), (0.07, -9))
    )
    filters = [net.constant(x) for x in (integers(I8, 9, 9, 1, 1), abs(random(9)) / 99, I8(3))]
    bias = net.constant(integers(np.int16, 9).astype(np.int32))
    conv = net.add("QLinearConv", ["x", *fine, *filters, *coarse, bias])

    def add(op_type, *inputs, **attributes):
        return net.add(op_type, inputs, domain=MICROSOFT, **attributes)

    total = add("QLinearAdd", conv, *coarse, "x", *fine, *coarse)
    means = add("QLinearGlobalAveragePool", total, *coarse, *fine)
    shares = add("QLinearSigmoid", means, *fine, *fine)
    gated = add("QLinearMul", total, *coarse, shares, *fine, *coarse)
    joined = add("QLinearConcat", *coarse, gated, *coarse, "x", *fine, axis=1)
    flat = net.add("Flatten", [means])
    matrix = net.constant(integers(I8, 9, 9))
    scores = add("QGemm", flat, *fine, matrix, *filters[1:], bias, alpha=0.5, transB=1)
    leaky = add("QLinearLeakyRelu", "x", *fine, *coarse, alpha=0.3)
    pooled = add("QLinearAveragePool", leaky, *coarse, *fine, kernel_shape=[2, 2], channels_last=1)
    odds = add("QLinearSoftmax", pooled, *coarse, *fine, opset=13)
    is_first = net.constant(random(4) > 0)
    chosen = add("QLinearWhere", is_first, odds, *fine, pooled, *fine, *coarse)
    model = net.model(feed, [joined, scores, chosen])
    assert_same_bits(run(model, feed), numpy_answer(model, feed))
