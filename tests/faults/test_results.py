"""No provider and no rewrite may change a result. Expected values are NumPy's or the standard's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.core.api.support import W, X, matmul, parse

pytestmark = pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")

BIG = np.array([2**62 + 3, -(2**40) - 1, 2**24 + 1, -7])
SMALL = np.array([3, 2, 1, 2])
FINE = 1 + np.array([2.0**-40, 2.0**-50])
ODD = np.float32([np.nan, np.inf, -np.inf, -0.0])
NOTHING = np.empty((2, 0), np.float32)

EXACT = {
    "int64 Div": ("Div", [BIG, SMALL], {}, np.sign(BIG) * (abs(BIG) // SMALL)),
    "int32 Div": (
        "Div",
        [np.int32([2**24 + 1, -7]), np.int32([1, 2])],
        {},
        np.int32([2**24 + 1, -3]),
    ),
    "int64 Mul": ("Mul", [np.array([2**20]), np.array([2**20 + 1])], {}, np.array([2**40 + 2**20])),
    "int64 Mod": ("Mod", [BIG, SMALL], {}, BIG % SMALL),
    "int64 Equal": ("Equal", [BIG, BIG + 2**32], {}, np.zeros(4, bool)),
    "int64 ReduceSum": ("ReduceSum", [np.array([2**24, 1, 2])], {}, np.array([2**24 + 3])),
    "int32 MatMul": ("MatMul", [np.int32([[4097]])] * 2, {}, np.int32([[4097**2]])),
    "uint8 wraps": ("Add", [np.uint8([200])] * 2, {}, np.uint8([144])),
    "uint64 Max": ("Max", [np.uint64([2**63 + 1]), np.uint64([5])], {}, np.uint64([2**63 + 1])),
    "float64 Sub": ("Sub", [FINE, np.ones(2)], {}, FINE - 1),
    "Cast truncates": (
        "Cast",
        [np.float32([-1.9, 1.9, 2**40])],
        {"to": 7},
        np.array([-1, 1, 2**40]),
    ),
    "Cast to bool": (
        "Cast",
        [np.float32([0.25, 256, 0])],
        {"to": 9},
        np.array([True, True, False]),
    ),
    "Round to even": ("Round", [np.float32([0.5, 1.5, 2.5])], {}, np.float32([0, 2, 2])),
    "special Relu": ("Relu", [ODD], {}, np.float32([np.nan, np.inf, 0, 0])),
    "special Mul": ("Mul", [ODD, np.zeros(4, "f")], {}, np.float32([np.nan] * 3 + [0])),
    "empty ReduceMax": ("ReduceMax", [NOTHING], {}, np.float32([[-np.inf]])),
    "empty ReduceSum": ("ReduceSum", [NOTHING], {}, np.float32([[0]])),
    "empty ReduceProd": ("ReduceProd", [NOTHING], {}, np.float32([[1]])),
    "empty MatMul": ("MatMul", [NOTHING, NOTHING.T], {}, np.zeros((2, 2), np.float32)),
    "empty Concat": ("Concat", [NOTHING, X[:2]], {"axis": 1}, X[:2]),
    "empty Gather": ("Gather", [X, np.array([], np.int64)], {}, X[:0]),
    "empty NonZero": ("NonZero", [0 * X], {}, np.empty((2, 0), np.int64)),
}


@pytest.mark.parametrize("case", EXACT)
def test_exact_with_fixed_free_or_constant_operands(open_on, case):
    op_type, operands, attributes, expected = EXACT[case]
    given = dict(zip("ab", operands))
    nodes = [make_node(op_type, list(given), ["y"], **attributes)]
    free = {name: (array.dtype, [None] * array.ndim) for name, array in given.items()}
    for inputs in (given, free, {"a": free["a"]}, {}):
        constants = {name: array for name, array in given.items() if name not in inputs}
        session = open_on(make_model(nodes, inputs, None, constants))
        (y,) = session.run(None, {name: given[name] for name in inputs})
        assert_array_equal(y, expected, f"with inputs {inputs}", strict=True)


def test_float32_keeps_its_precision(open_on):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((32, 256), np.float32), rng.standard_normal((256, 64), np.float32)
    (y,) = open_on(matmul(w)).run(None, {"x": x})
    assert_allclose(y, x.astype(np.float64) @ w, rtol=0, atol=2e-4)


def test_an_empty_batch_between_full_ones(open_on):
    session = open_on(matmul())
    for rows in (0, 3, 0, 1):
        assert_array_equal(session.run(None, {"x": X[:rows]})[0], X[:rows] @ W, strict=True)


REWRITES = {
    "casts do not cancel": ("a = Cast <to = 6> (x) y = Cast <to = 1> (a)", [1, -2]),
    "half precision rounds": (
        "k = Constant <value_float = 2048.0> () a = Add(x, k) h = Cast <to = 10> (a) "
        "y = Cast <to = 1> (h)",
        [2050, 2045],
    ),
    "zeros keep their signs": (
        "p = Constant <value_float = 0.0> () n = Constant <value_float = -0.0> () "
        "a = Div(x, p) b = Div(x, n) y = Sub(a, b)",
        [np.inf, -np.inf],
    ),
    "a product with zero is computed": (
        "z = Constant <value_float = 0.0> () a = Log(x) y = Mul(a, z)",
        [0, np.nan],
    ),
    "a square's root is absolute": ("a = Mul(x, x) y = Sqrt(a)", [1.5, 2.75]),
    "clips compose": (
        'm = Constant <value_float = -1.0> () a = Relu(x) y = Clip(a, "", m)',
        [-1, -1],
    ),
    "nodes come in any order": ("y = Sub(b, a) b = Mul(a, a) a = Neg(x)", [3.75, 4.8125]),
}


@pytest.mark.parametrize("case", REWRITES)
def test_tempting_rewrites_are_not_made(open_on, case):
    body, expected = REWRITES[case]
    model = parse(f"g (float[2] x) => (float[2] y) {{ {body} }}")
    assert_array_equal(open_on(model).run(None, {"x": [1.5, -2.75]})[0], np.float32(expected))


def test_one_nan_does_not_spoil_a_dynamically_quantized_tensor(open_on):
    model = parse("g (float[n] x) => (uint8[n] y, float s) { y, s, z = DynamicQuantizeLinear(x) }")
    y, scale = open_on(model).run(None, {"x": [510, np.nan, 20]})
    assert (y.tolist(), scale) == ([255, 0, 10], 2)


def test_adding_zeros_still_broadcasts(open_on):
    model = parse("g (float[1] x) => (float[3] y) <float[3] z = {0, 0, 0}> { y = Add(x, z) }")
    assert open_on(model).run(None, {"x": [2]})[0].tolist() == [2, 2, 2]


def test_random_nodes_are_neither_merged_nor_folded(open_on):
    model = parse("""g () => (float[64] a, float[64] b) {
        a = RandomUniform <shape = [64]> () b = RandomUniform <shape = [64]> () }""")
    session = open_on(model)
    draws = [*session.run(None, {}), *session.run(None, {})]
    assert len({draw.tobytes() for draw in draws}) == 4


def test_two_dimensions_of_one_name_may_differ(open_on):
    model = parse("g (float[n] a, float[n] b) => (float[n] y) { y = Concat <axis = 0> (a, b) }")
    assert open_on(model).run(None, {"a": [1], "b": [2, 3]})[0].tolist() == [1, 2, 3]


def test_an_overridden_initializer_holds_for_one_call(open_on):
    model = parse("""g (float[1] x, float[1] k) => (float[1] y) <float[1] k = {2}> {
        square = Mul(k, k) y = Mul(x, square) }""")
    session = open_on(model)
    feeds = [{"x": [1]}, {"x": [1], "k": [3]}, {"x": [1]}]
    assert [session.run(None, feed)[0].item() for feed in feeds] == [4, 9, 4]
