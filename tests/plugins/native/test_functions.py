"""Elementary functions against wider arithmetic, over their whole range."""

import ctypes
import functools
import math

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from ortcore_native import functions, target
from ortcore_native.compiler import Kernel, address_of
from tests.plugins.native.support import assert_same_bits, run, tiled_as

WIDER = {np.float32: np.float64, np.float64: np.longdouble}
CPUS = ["", "x86-64"] if target.host().architecture == "x86_64" else [""]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def erf(x):
    """By the series of erf(x) exp(x**2), whose terms have one sign."""
    x = x.clip(-6.5, 6.5)
    term = total = x
    for n in range(3, 280, 2):
        term = term * (2 * x * x / n)
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


EXACT = {
    **{name: getattr(np, name.lower()) for name in ("Exp", "Expm1", "Log", "Log1p")},
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "Erf": erf,
    "Sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
}


def any_bits(generator, dtype, count):
    x = np.frombuffer(generator.bytes(count * np.dtype(dtype).itemsize), dtype)
    return x[~np.isnan(x)]


def specials(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2, 3, 2.5, limits.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


@functools.cache
def arguments(dtype):
    generator, limits = np.random.default_rng(0), np.finfo(dtype)
    ends = np.log([float(limits.max), float(limits.tiny), float(limits.smallest_subnormal)])
    marks = [0.5, 1, *abs(ends), ends[0] + math.log(2), 2**17, 2**20]
    turns = np.concatenate([np.arange(1, 300), generator.integers(1, 2**21, 2000)]) * np.pi / 2
    near = np.array([*marks, *turns], dtype)[:, None] * (1 + limits.eps * np.arange(-1, 2))
    # The floats that lie nearest to a multiple of pi / 2.
    hardest = 16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797
    spread = [generator.uniform(0, size, 4000) for size in (1, 2, 7, ends[0], -ends[2] + 2)]
    tiny = float(limits.tiny) * generator.random(500)
    sizes = np.concatenate([near.ravel(), [hardest], tiny, *spread]).astype(dtype)
    return np.concatenate([sizes, -sizes, any_bits(generator, dtype, 20000), specials(dtype)])


def wider(x):
    dtype = WIDER[x.dtype.type]
    if np.finfo(dtype).nmant <= np.finfo(x.dtype).nmant:
        pytest.skip("this platform has no type wider than float64")
    return x.astype(dtype)


def assert_within(ulps, actual, exact, *operands):
    rounded = exact.astype(actual.dtype)
    unit = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max * 0.75))
    is_near = (actual == rounded) | (abs(actual - exact) <= ulps * unit.astype(exact.dtype))
    is_right = is_near & (np.signbit(actual) == np.signbit(rounded))
    wrong = ~np.where(np.isnan(rounded), np.isnan(actual), is_right)
    assert not wrong.any(), [array[wrong][:5] for array in (*operands, actual, rounded)]


def applied(op_type, *operands, cpu="", **attributes):
    feed = {f"x{n}": operand for n, operand in enumerate(operands)}
    model = make_model([make_node(op_type, list(feed), ["y"], **attributes)], feed, opset=29)
    return run(model, feed, cpu=cpu)[0]


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize("op_type", EXACT)
def test_a_function_is_within_four_ulp(op_type, dtype):
    x = arguments(dtype)
    exact = EXACT[op_type](wider(x))
    for cpu in CPUS:
        assert_within(4, applied(op_type, x, cpu=cpu), exact, x)


@pytest.mark.parametrize("op_type", ["Exp", "Log", "Sin", "Erf"])
def test_bits_depend_neither_on_the_width_nor_on_the_neighbours(op_type):
    x = arguments(np.float32)
    order = np.random.default_rng(0).permutation(x.size)
    y = applied(op_type, x)
    with tiled_as(64, 32):
        assert_same_bits([applied(op_type, x[order])], [y[order]])


def short_exp(k, x, count):
    for span in k.spans(count, 8):
        x[span] = functions.exp_of_nonpositive(x[span])


@pytest.mark.parametrize("dtype", WIDER)
def test_the_exp_of_nonpositive_numbers_has_the_bits_of_exp(dtype):
    x = -abs(arguments(dtype))
    expected = applied("Exp", x)
    address = address_of(Kernel(short_exp, (x.dtype, int)), target.host())
    words = np.array([x.ctypes.data, x.size])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(words.ctypes.data)
    np.testing.assert_array_equal(x, expected)


def pairs(dtype):
    """Every pair of special values, then any floats."""
    generator = np.random.default_rng(1)
    first, second = (side.ravel() for side in np.meshgrid(specials(dtype), specials(dtype)))
    return [np.append(side, any_bits(generator, dtype, 3000)[:2900]) for side in (first, second)]


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", WIDER)
def test_pow_is_within_four_ulp_up_to_overflow(dtype, cpu):
    generator = np.random.default_rng(2)
    bases = np.append(arguments(dtype), generator.uniform(0.6, 1.5, 20000).astype(dtype))
    reach = -np.log(np.finfo(dtype).smallest_subnormal)
    exponents = (generator.uniform(-reach, reach, bases.size) / np.log(abs(bases))).astype(dtype)
    exponents = np.where(bases < 0, np.rint(exponents), exponents)
    x, y = map(np.append, pairs(dtype), (bases, exponents))
    assert_within(4, applied("Pow", x, y, cpu=cpu), np.power(wider(x), wider(y)), x, y)


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4])
def test_pow_with_a_common_exponent(exponent):
    x = arguments(np.float32)
    nodes = [make_node("Pow", ["x", "n"], ["y"])]
    (y,) = run(make_model(nodes, {"x": x}, None, {"n": np.float32(exponent)}), {"x": x})
    # With a scalar exponent, NumPy takes shortcuts of its own.
    assert_within(4, y, np.power(wider(x), np.full(x.shape, exponent, float)), x)


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize(("fmod", "exact"), [(1, np.fmod), (0, np.remainder)])
def test_remainders_are_exact(fmod, exact, dtype):
    x, y = pairs(dtype)
    assert_within(0, applied("Mod", x, y, fmod=fmod), exact(x, y), x, y)


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize(
    ("op_type", "exact"), [("Floor", np.floor), ("Ceil", np.ceil), ("Round", np.rint)]
)
def test_rounding_is_exact_without_an_instruction_for_it(op_type, exact, dtype):
    x = arguments(dtype)
    assert_within(0, applied(op_type, x, cpu=CPUS[-1]), exact(x), x)
