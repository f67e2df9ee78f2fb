"""Results are as good as float16 allows, by float64's judgement, or come from the next provider."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ortcore.plugin import FallbackWarning
from ortcore.testing import make_model
from tests.plugins.qnn.support import answer, open_qnn, parse, quietly, random, reasons

f = np.float32
LOWEST = np.finfo(f).min
# Every seventh float16 of either sign, up to 60,000.
_MAGNITUDES = np.arange(0, 0x7B53, 7, dtype=np.uint16).view(np.float16).astype(float)
HALVES = np.concatenate([-_MAGNITUDES, _MAGNITUDES])


def softplus(x):
    return np.logaddexp(x, 0)


def sigmoid(x):
    return np.exp(-softplus(-x))


@pytest.mark.parametrize(
    ("text", "exact", "largest"),
    [
        ("Tanh p", np.tanh, np.inf),
        ("Sigmoid p", sigmoid, np.inf),
        ("Softplus p", softplus, np.inf),
        ("Mish p", lambda x: x * np.tanh(softplus(x)), np.inf),
        ("Elu p", lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)), np.inf),
        ("Atan p", np.arctan, np.inf),
        ("Sin p", np.sin, 1.5),
        ("Pow p four", lambda x: x**4, 15),
        ("Pow p seven", lambda x: x**7, 4),
    ],
)
def test_a_curve_keeps_its_digits_and_its_sign(text, exact, largest):
    """After a sum, with which the library may merge it."""
    x = HALVES[np.abs(HALVES) <= largest]
    feed = {"x": f(x), "zeros": f(x * 0)}
    actual = answer(f"p = Add x zeros; y = {text}", feed, {"four": f(4), "seven": f(7)})
    assert_allclose(actual, exact(x), rtol=1e-2, atol=1e-5)
    assert (actual * exact(x) >= 0).all()


def test_a_power_of_negative_zero_is_zero():
    for exponent in (0.1, 4, 6):
        assert answer("y = Pow x e", {"x": f([-0.0, 0])}, {"e": f(exponent)}).tolist() == [0, 0]


def test_a_power_that_underflows_by_far_is_zero():
    assert answer("y = Pow x e", {"x": f([6e4, 1])}, {"e": f(-12)}).tolist() == [0, 1]


def test_a_gate_after_a_product_is_as_fine_as_alone():
    x = np.linspace(-8, 8, 257)[1:].reshape(16, 16)
    text = "p = MatMul x w; g = Sigmoid p; y = Mul g ones"
    actual = answer(text, {"x": f(x), "ones": np.ones_like(x, f)}, {"w": np.eye(16, dtype=f)})
    assert_allclose(actual, sigmoid(x), atol=1e-3)


def test_rounding_is_exact_and_whole():
    assert_array_equal(answer("y = Round x", {"x": f(HALVES)}), np.rint(HALVES))


def test_a_running_sum_does_not_stall():
    x = f([4096, *[1] * 999])
    assert_allclose(answer("y = CumSum x axis", {"x": x}, {"axis": 0}), x.cumsum(), rtol=1e-3)


@pytest.mark.parametrize("scale", [1e-4, 300])
@pytest.mark.parametrize("text", ["y = ReduceL2 x axes", "y = LpPool x kernel_shape=[4,4]"])
def test_a_norm_survives_squares_that_float16_lacks(text, scale):
    x = random(2, 3, 4, 4, scale=scale)
    exact = np.linalg.norm(x.astype(float), axis=(2, 3), keepdims=True)
    assert_allclose(answer(text, {"x": x}, {"axes": [2, 3]}), exact, rtol=1e-2)


def test_a_factor_too_small_for_float16_keeps_its_digits():
    actual = answer("y = Mul x c", {"x": f([1e4, -3e4])}, {"c": f(2e-8)})
    assert_allclose(actual, [2e-4, -6e-4], rtol=2e-3)


def test_a_factor_far_below_float16_is_left_to_the_next_provider():
    feed, constants = {"x": f([3, -2])}, {"c": f(1e-20), "d": f(5e-21)}
    session = quietly(
        open_qnn, make_model(parse("p = Mul x c; y = Div p d"), feed, None, constants)
    )
    assert_allclose(session.run(None, feed)[0], [6, -4], rtol=1e-6)


@pytest.mark.parametrize("shape", [(1,), (8, 1), (2, 3, 4, 1)])
def test_a_product_after_repeating_the_last_axis(shape):
    x, sizes = random(*shape), [*shape[:-1], 5]
    actual = answer("t = Expand x sizes; y = Mul t t", {"x": x}, {"sizes": sizes})
    assert_allclose(actual, np.broadcast_to(x, sizes) ** 2, rtol=3e-3)


def test_a_slice_added_to_itself():
    x, cut = random(1, 8, 5, 32), {"start": [1], "end": [4], "axis": [2]}
    actual = answer("s = Slice x start end axis; y = Add s s", {"x": x}, cut)
    assert_allclose(actual, 2 * x[:, :, 1:4], rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("zero", [np.uint8(7), np.int8(-3)])
def test_a_computed_value_is_quantized_to_the_nearest_code(zero):
    x = f([*np.arange(-20, 20) + 0.3, *np.arange(-20, 20) + 0.7, -999, 999]) / 4
    actual = answer("n = Neg x; y = QuantizeLinear n s z", {"x": x}, {"s": f(0.25), "z": zero})
    codes = np.iinfo(zero.dtype)
    assert_array_equal(actual, np.clip(np.rint(-4 * x) + zero, codes.min, codes.max))


def test_quantizing_and_dequantizing_rounds_and_saturates():
    x = f([-9, -0.3, 0.1, 0.2, 0.4, 63.7, 100])
    text = "n = Neg x; q = QuantizeLinear n s z; d = DequantizeLinear q s z; y = Neg d"
    actual = answer(text, {"x": -x}, {"s": f(0.25), "z": np.uint8(0)})
    assert_allclose(-actual, [0, 0, 0, 0.25, 0.5, 63.75, 63.75], rtol=1e-3)


def test_a_lone_window_of_the_images_size_keeps_its_padding():
    x, w = random(2, 3, 3, 3), random(8, 3, 3, 3, seed=1)
    actual = answer("y = Conv x w strides=[3,3] pads=[1,1,1,1]", {"x": x}, {"w": w})
    exact = np.einsum("nchw,ochw->no", x[..., :2, :2].astype(float), w[..., 1:, 1:])
    assert_allclose(actual[..., 0, 0], exact, atol=2e-2)


def test_a_dilated_convolution_of_one_row():
    x, w = random(1, 6, 16), random(4, 6, 5, seed=1)
    padded = np.pad(x[0].astype(float), [(0, 0), (4, 4)])
    exact = sum(w[..., tap] @ padded[:, 2 * tap : 2 * tap + 16] for tap in range(5))
    actual = answer("y = Conv x w dilations=[2] pads=[4,4]", {"x": x}, {"w": w})
    assert_allclose(actual[0], exact, atol=2e-2)


def test_a_running_sum_of_one_element():
    x, ones = random(8, 6, 6, 1), np.ones(6, f)
    text = "n = BatchNormalization x g g g g; y = CumSum n axis"
    assert_allclose(answer(text, {"x": x}, {"g": ones, "axis": 3}), x, atol=5e-3)


@pytest.mark.parametrize("divisor", [2, 64, -4, 7])
def test_an_integer_quotient_by_a_constant_is_truncated(divisor):
    x, constants = np.arange(-130, 130), {"c": divisor}
    assert_array_equal(answer("y = Div x c", {"x": x}, constants), np.trunc(x / divisor))
    assert_array_equal(answer("y = Mod x c fmod=1", {"x": x}, constants), np.fmod(x, divisor))


def test_integers_of_five_axes_are_reduced():
    x = np.arange(2 * 3 * 2 * 3 * 4).reshape(2, 3, 2, 3, 4) % 17
    for axes in ([0], [1, 2], [4]):
        actual = answer("y = ReduceSum x axes", {"x": x}, {"axes": axes})
        assert_array_equal(actual, x.sum(tuple(axes), keepdims=True))


def test_a_constant_after_a_sum_goes_with_the_columns():
    x, constants = random(5, 3, 4), {"axes": [2], "bias": f([10, 20, 30])}
    actual = answer("s = ReduceSum x axes keepdims=0; y = Add s bias", {"x": x}, constants)
    assert_allclose(actual, x.astype(float).sum(2) + constants["bias"], rtol=2e-3)


def test_a_bias_survives_adding_a_mask():
    text = "d = Sub one keep; p = Mul d lowest; m = Add bias p; s = Add x m; y = Softmax s"
    x, bias, keep = random(6, 6), random(6, 6, seed=1), f([1, 1, 1, 1, 0, 0])
    actual = answer(text, {"x": x, "keep": keep}, {"one": f(1), "lowest": LOWEST, "bias": bias})
    weights = np.exp(x.astype(float) + bias) * keep
    assert_allclose(actual, weights / weights.sum(1, keepdims=True), atol=3e-3)


def test_epsilon_after_one_minus_p_is_kept():
    text, p = "q = Sub one p; s = Add q eps; y = Log s", f([0.25, 0.5, 1])
    actual = answer(text, {"p": p}, {"one": f(1), "eps": f(1e-4)})
    assert_allclose(actual, np.log(1 - p.astype(float) + 1e-4), rtol=3e-3)


@pytest.mark.parametrize(
    "text", ["d = Sub x mean; y = Mul d scale", "y = BatchNormalization x scale zero mean one"]
)
def test_centering_comes_before_scaling(text):
    constants = {"mean": f([2000]), "scale": f([0.37]), "zero": f([0]), "one": f([1])}
    actual = answer(text, {"x": f([[2001], [2000], [1998]])}, constants)
    assert_allclose(actual.ravel(), [0.37, 0, -0.74], rtol=2e-3)


def test_a_quotient_that_is_truncated_is_left_to_the_next_provider():
    feed = {"x": np.arange(0, 41 * 48, 41, dtype=f).reshape(6, 8)}
    nodes = parse("q = Div x c; t = Transpose q; y = Floor t")
    session = quietly(open_qnn, make_model(nodes, feed, None, {"c": f(41)}))
    assert_array_equal(session.run(None, feed)[0], np.arange(48).reshape(6, 8).T)
    assert "truncated" in reasons(session)


def test_padding_before_a_strided_transposed_convolution_keeps_its_length():
    x, w, full = random(1, 2, 10), random(2, 3, 4, seed=1), np.zeros((1, 3, 24))
    for place, column in enumerate(x[0].T.astype(float), 1):
        full[0, :, 2 * place : 2 * place + 4] += np.tensordot(column, w, 1)
    text = "p = Pad x pads; y = ConvTranspose p w strides=[2] pads=[1,1]"
    actual = answer(text, {"x": x}, {"pads": [0, 0, 1, 0, 0, 0], "w": w})
    assert_allclose(actual, full[..., 1:-1], atol=1e-2)


def test_means_without_keepdims_are_no_layer_normalization():
    text = (
        "m = ReduceMean x axes keepdims=0; d = Sub x m; s = Pow d two;"
        "v = ReduceMean s axes keepdims=0; e = Add v eps; r = Sqrt e; y = Div d r"
    )
    x = random(6, 6)
    d = x - x.astype(float).mean(1)
    actual = answer(text, {"x": x}, {"axes": [1], "two": f(2), "eps": f(1e-5)})
    assert_allclose(actual, d / np.sqrt((d * d).mean(1) + 1e-5), atol=1e-2)


def test_nearest_resize_rounds_a_tie_as_asked():
    """The fifth sample lies at exactly 14.5."""
    text = "y = Resize x _ _ sizes nearest_mode='round_prefer_ceil'"
    actual = answer(text, {"x": np.arange(20, dtype=f)}, {"sizes": [6]})
    assert actual.tolist() == [1, 5, 8, 11, 15, 18]


def test_an_outlier_stays_inside_its_window():
    x, w = random(1, 32, 12, 12), random(32, 32, 3, 3, seed=1) / 16
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(float), (3, 3), (1, 2))
    exact = np.einsum("chwij,ocij->ohw", windows, w)
    x[0, 0, 0, 0] = 6e4
    actual = answer("y = Conv x w", {"x": x}, {"w": w})[0]
    assert_allclose(actual.reshape(32, -1)[:, 1:], exact.reshape(32, -1)[:, 1:], atol=1e-2)


@pytest.mark.parametrize(("op_type", "exact"), [("AveragePool", np.mean), ("MaxPool", np.max)])
def test_a_window_far_larger_than_its_input_covers_just_that(op_type, exact):
    x = random(1, 4, 7, 7)
    text = f"y = {op_type} x kernel_shape=[2560,2560] strides=[2560,2560] ceil_mode=1"
    assert_allclose(answer(text, {"x": x}), exact(x, (2, 3), keepdims=True), atol=3e-3)


@pytest.mark.parametrize(
    ("text", "x", "exact"),
    [
        ("s = Softplus x; y = Log s", f([-10, -17, -29]), np.log(softplus(f([-10, -17, -29])))),
        ("q = Sub one x; s = Add q eps; y = Log s", f([0.5, 1]), np.log([0.5, 1e-8])),
        ("n = Neg x; y = Reciprocal n", f([0, 2]), [-np.inf, -0.5]),
        ("e = Mul x many; n = Neg e; p = Pow x n; y = Tanh p", f([1, 8]), np.tanh([1, 0])),
        ("y = Cast x to=7", f([2048.9, 2049]), [2048, 2049]),
        ("p = Mul x rate; y = Div p rate", np.int64([441000]), [441000]),
        (
            "a = Where x lowest zero; m = Add a a; w = Softmax m; n = IsNaN w; y = Where n zero w",
            np.array([[True, True], [True, False]]),
            [[0, 0], [0, 1]],
        ),
    ],
)
def test_what_float16_or_32_bits_cannot_hold_is_declined(text, x, exact):
    constants = {"one": f(1), "eps": f(1e-8), "rate": 16000, "lowest": LOWEST, "zero": f(0)}
    constants["many"] = f(8)
    session = open_qnn(make_model(parse(text), {"x": x}, None, constants))
    with pytest.warns(FallbackWarning):
        assert_allclose(session.run(None, {"x": x})[0], exact, rtol=1e-5)
