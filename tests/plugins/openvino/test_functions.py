"""Functions keep their digits and their sign, far out and near zero."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.plugins.openvino.support import Nodes, session_for

HALF = Fraction(1, 2)
SIZES = np.geomspace(1e-30, 80, 600)
X = np.float32([*SIZES, *-SIZES])


def softplus(x):
    return np.logaddexp(x, 0)


FUNCTIONS = {
    "Softplus": softplus,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Erf": np.vectorize(math.erf),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Tanh": np.tanh,
    "Sinh": np.sinh,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Exp": np.exp,
}


def run(g, x):
    return session_for(g.model({"x": x})).run(None, {"x": x})[0]


@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_the_relative_error_is_small_everywhere(op_type):
    getattr(g := Nodes(), op_type)("x")
    np.testing.assert_allclose(run(g, X), FUNCTIONS[op_type](X.astype(np.float64)), rtol=2e-5)


@pytest.mark.parametrize("op_type", ["Exp", "Softplus", "Sigmoid"])
def test_a_subnormal_result_is_not_zero(op_type):
    g, x = Nodes(), np.float32([-79.5, -80.5, -88, -92])
    g.Log(getattr(g, op_type)("x"))
    np.testing.assert_allclose(run(g, x), x, rtol=1e-6)


def test_the_sum_of_a_long_vector_keeps_growing():
    (g := Nodes()).ReduceSum("x", keepdims=0)
    assert run(g, np.ones(2**25, np.float32)) == 2**25


@pytest.mark.parametrize("after_product", [False, True])
def test_negation_flips_the_sign_of_zero(after_product):
    g, x = Nodes(), np.float32([[0], [-0.0], [3]])
    g.Neg(g.Abs(g.MatMul("x", np.ones((1, 1), np.float32))) if after_product else "x")
    assert np.signbit(run(g, x)).ravel().tolist() == [True, after_product, True]


@pytest.mark.parametrize("upwards", [False, True])
@pytest.mark.parametrize(("old", "new"), [(20, 6), (28, 6), (14, 21), (100, 30), (44, 10)])
def test_nearest_resize_rounds_ties_as_asked(old, new, upwards):
    g, mode = Nodes(), "round_prefer_ceil" if upwards else "round_prefer_floor"
    g.Resize("x", "", "", [1, 1, 1, new], mode="nearest", nearest_mode=mode)
    places = [Fraction(2 * n + 1, 2) * old / new - HALF for n in range(new)]
    expected = [math.floor(p + HALF) if upwards else math.ceil(p - HALF) for p in places]
    assert any(place.denominator == 2 for place in places)
    assert (
        run(g, np.arange(old, dtype=np.float32).reshape(1, 1, 1, -1)).ravel().tolist() == expected
    )


@pytest.mark.parametrize(("op_type", "axes"), [("FusedConv", (1, 1)), ("FusedGemm", ())])
def test_sigmoid_as_the_activation_of_a_fused_operator(op_type, axes):
    g, x = Nodes(), np.float32([[-85], [-1], [0], [3]]).reshape(4, 1, *axes)
    weight = np.ones((1, 1, *axes), np.float32)
    getattr(g, op_type)("x", weight, domain="com.microsoft", activation="Sigmoid")
    (y,) = session_for(g.model({"x": x})).run(None, {"x": x})
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-x.astype(np.float64))), rtol=1e-5)
