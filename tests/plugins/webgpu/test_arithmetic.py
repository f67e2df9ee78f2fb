"""What WGSL does not promise: NaN, infinities, denormal numbers, rounding, and 64-bit integers."""

import itertools

import numpy as np
import pytest
from onnx.helper import make_node, np_dtype_to_tensor_dtype
from scipy import special

from tests.plugins.cuda.support import BF16, F16, F32
from tests.plugins.webgpu.support import check, run

pytestmark = [
    pytest.mark.usefixtures("driver"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

_INFO = np.finfo(F32)
_SIZES = [0, 1e-45, 3e-39, _INFO.tiny, 1e-20, 0.5, 1, 1.5, 2, 3, 41, 2**24, _INFO.max, np.inf]
SPECIAL = np.float32([*_SIZES, *np.negative(_SIZES), np.nan])


def floats(seed):
    """Special values, any bits, and ordinary sizes."""
    rng = np.random.default_rng(seed)
    any_bits = rng.integers(0, 2**32, 20_000, np.uint32).view(F32)
    ordinary = rng.standard_normal(20_000) * rng.choice([1e-38, 0.1, 1, 5, 40], 20_000)
    return np.concatenate([SPECIAL, any_bits, ordinary.astype(F32)])


def pairs():
    x, y = np.array(list(itertools.product(SPECIAL, repeat=2))).T
    return np.concatenate([x, floats(1)]), np.concatenate([y, floats(2)])


def unary(op_type, x, level="baseline", **attributes):
    return run([make_node(op_type, "x", "y", **attributes)], {"x": x}, opset=29, level=level)[0]


def binary(op_type, a, b, **attributes):
    return run([make_node(op_type, "ab", "y", **attributes)], {"a": a, "b": b}, level="baseline")[0]


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual)[is_number], np.signbit(expected)[is_number])


def assert_within_ulp(actual, exact, ulp):
    rounded = exact.astype(F32)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    spacing = np.spacing(np.minimum(np.abs(rounded), np.float32(2**127)))
    errors = (np.abs(actual - exact) / spacing / ulp)[is_finite]
    assert errors.max() <= 1, f"at {exact[is_finite][errors.argmax()]}"


ROUNDED_ONCE = {"Add": np.add, "Sub": np.subtract, "Div": np.divide, "Equal": np.equal}
ROUNDED_ONCE |= {"Less": np.less, "GreaterOrEqual": np.greater_equal}


@pytest.mark.parametrize("op_type", ROUNDED_ONCE)
def test_arithmetic_has_the_bits_of_ieee_754(op_type):
    assert_same_bits(binary(op_type, *pairs()), ROUNDED_ONCE[op_type](*pairs()))


def test_products_are_exact_but_for_the_last_bit_of_a_denormal_one():
    actual, expected = binary("Mul", *pairs()), np.multiply(*pairs())
    is_denormal = (np.abs(expected) <= _INFO.tiny) & np.not_equal(pairs(), 0).all(0)
    assert_same_bits(actual[~is_denormal], expected[~is_denormal])
    assert np.abs(actual - expected)[is_denormal].max() <= _INFO.smallest_subnormal


def test_remainders_are_exact_and_extremes_keep_nan():
    assert_same_bits(binary("Mod", *pairs(), fmod=1), np.fmod(*pairs()))
    np.testing.assert_array_equal(binary("Max", *pairs()), np.maximum(*pairs()))
    np.testing.assert_array_equal(binary("Min", *pairs()), np.minimum(*pairs()))


EXACT = {"Sqrt": np.sqrt, "Floor": np.floor, "Ceil": np.ceil, "Round": np.rint}
EXACT |= {"Neg": np.negative, "Abs": np.abs, "IsNaN": np.isnan, "IsInf": np.isinf}


@pytest.mark.parametrize("op_type", EXACT)
def test_exact_functions(op_type):
    assert_same_bits(unary(op_type, floats(0)), EXACT[op_type](floats(0)))


FUNCTIONS = {
    **{
        name: getattr(np, name.lower())
        for name in ["Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tan"]
    },
    **{name: getattr(np, name.lower()) for name in ["Sinh", "Cosh", "Tanh"]},
    **{
        f"A{name}": getattr(np, f"arc{name}")
        for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    "Erf": special.erf,
    "Sigmoid": special.expit,
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_functions_are_within_a_few_ulp_everywhere(op_type):
    x = floats(0)
    assert_within_ulp(unary(op_type, x), FUNCTIONS[op_type](x.astype(np.float64)), 5)


def test_gelu_keeps_its_digits_in_the_negative_tail():
    x = np.linspace(-12, 12, 4001, dtype=F32)
    exact = x * special.ndtr(x.astype(np.float64))
    # The rounding of x / sqrt(2) alone is worth x^2 ulp.
    assert_within_ulp(unary("Gelu", x), exact, 6 + 3 * x**2)


def test_powers():
    x, y = pairs()
    exact = np.power(*np.float64([x, y]))
    # The error of the logarithm grows with the result's exponent.
    assert_within_ulp(binary("Pow", x, y), exact, 8 + 2 * np.abs(np.log2(np.abs(exact) + 1e-45)))
    bases, exponents = (
        np.float32([10, -3, 2, 7, -1, -1]),
        np.array([7, 15, -20, 0, 2**40 + 1, 2**40]),
    )
    assert binary("Pow", bases, exponents).tolist() == [1e7, -(3**15), 2**-20, 1, -1, 1]


def test_a_chain_is_not_regrouped_or_simplified():
    x = np.float32([1, np.inf, np.nan, 1 + 2**-12])
    nodes = [
        *(make_node("Add", "xb", "s"), make_node("Sub", "sb", "t"), make_node("Sub", "xx", "u")),
        *(make_node("Mul", "xz", "v"), make_node("Mul", "xx", "q"), make_node("Sub", "qo", "w")),
    ]
    b, z, o = np.float32([3e9, 0, 1])
    actual = run(nodes, {"x": x}, "tuvw", {"b": b, "z": z, "o": o})
    np.testing.assert_array_equal(actual, [x + b - b, x - x, x * z, x * x - o])


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_half_is_loaded_and_floats_round_to_the_nearest(level, dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same_bits(unary("Cast", halves, level, to=1), halves.astype(F32))
    ties = ((halves[:-1].astype(np.float64) + halves[1:].astype(np.float64)) / 2).astype(F32)
    x = np.concatenate([floats(0), ties, np.float32([65519, 65520])])
    to = np_dtype_to_tensor_dtype(dtype)
    assert_same_bits(unary("Cast", x, level, to=to), x.astype(dtype))


def integer_pairs(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    edges = np.array([0, 1, -1, 3, -7, 2**31, 2**32 - 1, 2**32]).astype(dtype)
    edges = np.concatenate([edges, np.array([info.min, info.max], dtype)])
    drawn = rng.integers(info.min, info.max, (2, 2000), dtype)
    drawn >>= rng.integers(0, info.bits, drawn.shape, dtype)
    return np.concatenate([np.array(list(itertools.product(edges, repeat=2))).T, drawn], 1)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32, np.int8], ids=np.dtype)
def test_integers_are_exact(level, dtype):
    a, b = integer_pairs(dtype)
    plain = ["Add", "Sub", "Mul", "Less", "Max", "BitwiseXor"]
    nodes = [make_node(op_type, "ab", [op_type]) for op_type in plain]
    nodes += [make_node("Div", "ad", "q"), make_node("Mod", "ad", "m")]
    nodes += [make_node("Mod", "ad", "f", fmod=1), make_node("Cast", "a", "c", to=1)]
    feed = {"a": a, "b": b, "d": np.where(b == 0, dtype(5), b)}
    check(nodes, feed, [*plain, *"qmf"], level=level)
    assert_same_bits(run(nodes, feed, "c", level=level)[0], a.astype(F32))


def test_shifts_and_casts_of_64_bits(level):
    a = integer_pairs(np.uint64)[0]
    nodes = [make_node("BitShift", "ab", [side], direction=side) for side in ("LEFT", "RIGHT")]
    check(
        nodes, {"a": a, "b": np.arange(a.size, dtype=a.dtype) % 70}, ["LEFT", "RIGHT"], level=level
    )
    x = floats(0)[np.abs(floats(0)) < 2**63]
    np.testing.assert_array_equal(unary("Cast", x, level, to=7), x.astype(np.int64))
