"""Cast and quantization where the oracles are silent or disagree. Values are the standard's."""

import ml_dtypes as ml
import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from ortcore.testing import assert_close
from tests.plugins.numpy.one_node import number_of, run

INF, NAN = np.inf, np.nan


def cast(x, dtype, **attributes):
    y = run("Cast", x, to=number_of(dtype), **attributes)
    assert y.dtype == dtype
    return y


def assert_values(actual, expected):
    assert_close(actual.astype(np.float64), np.array(expected, np.float64), 0, 0)


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (ml.float8_e4m3fn, {}, [448, -448, 448, NAN]),
        (ml.float8_e4m3fn, {"saturate": 0}, [NAN] * 4),
        (ml.float8_e5m2, {}, [57344, -57344, 57344, NAN]),
        (ml.float8_e5m2, {"saturate": 0}, [INF, -INF, INF, NAN]),
        (ml.float8_e4m3fnuz, {}, [240, -240, 240, NAN]),
        (ml.float8_e4m3fnuz, {"opset": 23}, [NAN, NAN, 240, NAN]),
        (np.float16, {}, [INF, -INF, INF, NAN]),
    ],
)
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_saturation(source, dtype, options, expected):
    assert_values(cast(np.array([INF, -INF, 1e30, NAN], source), dtype, **options), expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"round_mode": "up"}, [1, 2, 2, 2, 2.0**127, 2.0**-127, NAN]),
        ({"round_mode": "down"}, [1, 1, 1, 1, 2.0**127, 2.0**-127, NAN]),
        ({"round_mode": "nearest", "saturate": 0}, [1, 1, 2, 2, NAN, NAN, NAN]),
    ],
)
def test_rounding_to_a_power_of_two(options, expected):
    x = np.float32([1, 1.25, 1.5, 1.75, INF, 0, NAN])
    assert_values(cast(x, ml.float8_e8m0fnu, **options), expected)


@pytest.mark.parametrize(("dtype", "step"), [(ml.bfloat16, 2**-7), (ml.float8_e4m3fn, 2**-3)])
def test_float64_is_rounded_once(dtype, step):
    near_ties = 1 + np.array([step / 2 + 2**-40, step / 2, 1.5 * step - 2**-40, 1.5 * step])
    assert_values(cast(near_ties, dtype), 1 + step * np.array([1, 0, 1, 2]))


def test_narrow_integers_round_floats_and_wrap_integers():
    assert_values(cast(np.float32([0.5, 1.5, 2.7, -2.7]), ml.int4), [0, 2, 3, -3])
    assert_values(cast(np.int64([7, 8, -9, 2**40 + 1]), ml.int4), [7, -8, 7, 1])
    assert_values(cast(np.array([-1, 5], ml.int4), ml.uint2), [3, 1])


def test_text_keeps_every_digit_of_an_integer():
    numbers = np.array([2**63 - 1, -(2**63), 2**53 + 1])
    texts = cast(numbers, object)
    assert texts.tolist() == ["9223372036854775807", "-9223372036854775808", "9007199254740993"]
    assert cast(texts, np.int64).tolist() == numbers.tolist()


def test_special_floats_as_text():
    texts = cast(np.array([314.15926, INF, -INF, NAN]), object)
    assert texts.tolist() == ["314.15926", "INF", "-INF", "NaN"]
    assert_values(cast(np.array(["+iNf", "nan", "1E2"], object), np.float32), [INF, NAN, 100])


@pytest.mark.parametrize(("text", "dtype"), [("Hello", np.float32), ("inf", np.int32)])
def test_text_that_is_no_number_is_an_error(text, dtype):
    with pytest.raises(InvalidArgument, match=f"subject.*{text}"):
        cast(np.array([text], object), dtype)


def test_bit_cast_of_half_bytes():
    assert_values(
        run("BitCast", np.array([-1, -8, 7], ml.int4), to=number_of(ml.uint4)), [15, 8, 7]
    )


def test_quantizing_saturates_infinities_and_rounds_before_the_zero_point():
    y = run("QuantizeLinear", np.float32([INF, -INF, 1e30, 0.5, 1.5]), np.float32(1), np.int8(1))
    assert y.tolist() == [127, -128, 127, 1, 3]


def test_quantizing_divides_in_the_chosen_precision():
    operands = np.float32([2049]), np.float32(1), np.int16(0)
    assert run("QuantizeLinear", *operands).tolist() == [2049]
    assert run("QuantizeLinear", *operands, precision=number_of(np.float16)).tolist() == [2048]


def test_dynamic_quantization_of_nothing():
    y, scale, zero_point = run("DynamicQuantizeLinear", np.zeros((0, 3), np.float32), outputs=3)
    assert (y.shape, scale, zero_point) == ((0, 3), 1, 0)
