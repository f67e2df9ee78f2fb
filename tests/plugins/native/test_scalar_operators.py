"""Elementwise operators, casts and generators at the edges of their types."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node, np_dtype_to_tensor_dtype

from ortcore.testing import assert_close, make_model, run_model
from tests.plugins.native.support import NUMPY, assert_same_bits, random, run, session

INTEGERS = [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
HALVES = [np.float16, ml_dtypes.bfloat16]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def one_node(op_type, *operands, **attributes):
    feed = {f"x{n}": np.asarray(operand) for n, operand in enumerate(operands)}
    return make_model([make_node(op_type, list(feed), ["y"], **attributes)], feed, opset=29), feed


def edges(dtype):
    limits = np.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, limits.bits - 1, limits.bits]
    numbers += [limits.max // 3, limits.max - 1, limits.max]
    return [number for number in numbers if number >= limits.min]


def assert_exact(op_type, exact, dtype, pairs, **attributes):
    """`exact` computes with Python's integers, whose result wraps around."""
    (y,) = run(*one_node(op_type, *np.array(pairs, dtype).T, **attributes))
    expected = np.array([exact(a, b) % 2**64 for a, b in pairs], np.uint64).astype(dtype)
    assert_same_bits([y], [expected])


def truncated(a, b):
    return math.trunc(Fraction(a, b))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division(dtype):
    pairs = [(a, b) for a in edges(dtype) for b in edges(dtype) if b]
    assert_exact("Div", truncated, dtype, pairs)
    assert_exact("Mod", lambda a, b: a % b, dtype, pairs)
    assert_exact("Mod", lambda a, b: a - b * truncated(a, b), dtype, pairs, fmod=1)


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_a_divisor_of_zero_is_an_error(op_type):
    model, feed = one_node(op_type, np.arange(11), np.arange(11)[::-1])
    with pytest.raises(Exception, match=f"{op_type}.*by zero"):
        run(model, feed)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.uint64])
def test_shifts_past_the_width(dtype):
    pairs = [(a, b) for a in edges(dtype) for b in edges(dtype)]
    amount = {b: b if 0 <= b < 64 else 64 for b in edges(dtype)}
    assert_exact("BitShift", lambda a, b: a << amount[b], dtype, pairs, direction="LEFT")
    assert_exact("BitShift", lambda a, b: a >> amount[b], dtype, pairs, direction="RIGHT")


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_powers(dtype):
    def exact(a, b):
        return pow(a, b, 2**64) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0

    pairs = [(a, b) for a in edges(dtype) for b in edges(dtype) if a or b >= 0]
    assert_exact("Pow", exact, dtype, pairs)
    with pytest.raises(Exception, match=r"Pow.*negative power"):
        run(*one_node("Pow", np.zeros(70, dtype), np.full(70, -1, dtype)))


def cast(x, dtype):
    return run(*one_node("Cast", x, to=np_dtype_to_tensor_dtype(np.dtype(dtype))))[0]


@pytest.mark.parametrize(
    ("source", "dtype", "scale"),
    [
        (np.float64, np.float16, 1),
        (np.float64, ml_dtypes.bfloat16, 1),
        (np.int32, ml_dtypes.bfloat16, 2**30),
        (np.int64, ml_dtypes.bfloat16, 2**62),
        (np.int64, np.float32, 2**62),
    ],
)
def test_a_cast_rounds_once(source, dtype, scale):
    step = scale * Fraction(float(ml_dtypes.finfo(dtype).eps))
    least = Fraction(1, 2**50) if source is np.float64 else 1
    # Just above a tie that would round down, and just below one that would round up.
    numbers = [scale + step / 2 + least, scale + 3 * step / 2 - least]
    x = np.array([(float if source is np.float64 else int)(n) for n in numbers], source)
    expected = float(scale + step)
    assert cast(np.append(x, -x), dtype).tolist() == [expected] * 2 + [-expected] * 2


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_float_out_of_range_casts_to_one_integer_on_any_cpu(dtype):
    x = np.array([-0.9, 100.9, np.nan, np.inf, -np.inf, 1e30], np.float32)
    lowest = np.array(-(2**31) if np.dtype(dtype).itemsize < 8 else -(2**63))
    y = cast(x, dtype)
    assert y[:2].tolist() == [0, 100]
    assert {*y[2:].tolist()} <= {0, lowest.astype(dtype).item()}


@pytest.mark.parametrize("op_type", ["Max", "Min"])
def test_an_extreme_keeps_nan_from_either_side(op_type):
    a, b = np.array([[np.nan, 1, 2], [1, np.nan, 2]], np.float32)
    np.testing.assert_array_equal(run(*one_node(op_type, a, b))[0], [np.nan, np.nan, 2])


@pytest.mark.parametrize("dtype", HALVES)
def test_a_sum_of_halves_rounds_once(dtype):
    terms = [random(100, dtype=dtype, seed=seed) for seed in range(3)]
    expected = sum(term.astype(np.float32) for term in terms).astype(dtype)
    assert_same_bits(run(*one_node("Sum", *terms)), [expected])


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        *((name, {}) for name in ("Relu", "Softplus", "Softsign", "Mish", "HardSwish", "Gelu")),
        *((name, {"alpha": 0.7}) for name in ("Elu", "Selu", "Swish", "HardSigmoid", "LeakyRelu")),
        ("Celu", {"alpha": -2.0}),
        ("Gelu", {"approximate": "tanh"}),
        ("Shrink", {"bias": 0.25}),
        ("Sign", {}),
        ("Clip", {}),
        ("Gelu", {"domain": "com.microsoft"}),
        ("FastGelu", {"domain": "com.microsoft"}),
        ("QuickGelu", {"domain": "com.microsoft"}),
    ],
)
def test_an_activation_matches_numpy(op_type, attributes):
    x = np.append(4 * random(200), np.array([0, 100, -100, np.inf, -np.inf, np.nan], np.float32))
    model, feed = one_node(op_type, x, **attributes)
    assert_close(run(model, feed)[0], run_model(model, feed, [NUMPY])[0], 2e-6, 1e-6)


@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.float32])
def test_one_program_makes_any_range(dtype):
    model, feed = one_node("Range", *np.ones(3, dtype))
    opened = session(model)
    for terms in [(0, 9001, 1), (5, 5, 1), (5, 0, 1), (10, -7, -3), (-4, 4, 100)]:
        given = dict(zip(feed, (np.array(term, dtype) for term in terms)))
        assert_same_bits(opened.run(None, given), [np.arange(*terms).astype(dtype)])
    with pytest.raises(Exception, match=r"Range.*delta"):
        opened.run(None, dict.fromkeys(feed, np.array(0, dtype)))


@pytest.mark.parametrize("limit", [np.inf, np.nan])
def test_a_range_of_floats_must_end(limit):
    with pytest.raises(Exception, match="Range node"):
        run(*one_node("Range", *np.array([0, limit, 1])))


@pytest.mark.parametrize("k", [0, 2, -1, 2**63 - 1, -(2**63)])
def test_eye_like(k):
    expected = [[float(column - row == k) for column in range(5)] for row in range(3)]
    assert run(*one_node("EyeLike", random(3, 5), k=k))[0].tolist() == expected


@pytest.mark.parametrize(
    ("op_type", "exact"), [("HannWindow", np.hanning), ("BlackmanWindow", np.blackman)]
)
def test_a_window(op_type, exact):
    assert_close(run(*one_node(op_type, 37, periodic=0))[0], exact(37).astype("f4"), 1e-6, 1e-12)
