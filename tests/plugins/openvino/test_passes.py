"""Graphs that OpenVINO's optimization passes would change the meaning of."""

import numpy as np
import pytest

from ortcore.testing import assert_close, run_model
from ortcore_openvino.building.choices import KernelChoices
from ortcore_openvino.building.tensor import BuildState, Tensor
from tests.plugins.openvino.support import NUMPY, Nodes, floats, session_for

LOWEST = float(np.finfo(np.float32).min)


@pytest.fixture(params=["fixed", "free"])
def run(request):
    """Runs a graph of one input, `x`, whose first axis is declared fixed or free."""

    def call(g, x):
        sizes = x.shape if request.param == "fixed" else [None, *x.shape[1:]]
        return session_for(g.model({"x": (x.dtype, sizes)})).run(None, {"x": x})[0]

    return call


@pytest.mark.parametrize(
    ("steps", "x"),
    [
        ([("Mul", LOWEST), ("Add", 0.375)], [0, 1]),
        ([("Add", -1.0), ("Mul", -LOWEST), ("Add", 0.375)], [1, 0]),
        ([("Add", -1.0), ("Add", 1e-9)], [1, 2]),
        ([("Sub", 3e9), ("Mul", 0.7)], [3e9 + 256, 3e9]),
        ([("Mul", 1e-30), ("Mul", 1e-30)], [1e38, -1e35]),
        ([("Add", 2.0**24), ("Sub", 2.0**24)], [0.75, 7]),
        ([("Div", 49.0), ("Mul", 1.0)], 49 * np.arange(200)),
        ([("Mul", 1e-40)], [1e30, -3e25]),
    ],
)
def test_each_step_of_a_chain_of_constants_is_rounded(steps, x, run):
    g, value, x = Nodes(), "x", np.float32(x)
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
    expected = x
    for op_type, number in steps:
        value = getattr(g, op_type)(value, number)
        expected = functions[op_type](expected, np.float32(number))
    assert_close(run(g, x), expected, 0, 0)


@pytest.mark.parametrize(
    ("value", "is_hidden"),
    [(0, True), (1, True), ([0.1, 0.2], True), (0.1, False), (LOWEST, False), ([0, LOWEST], False)],
)
def test_bfloat16_spoils_no_mask_or_factor_by_way_of_hiding_it(value, is_hidden):
    constant = Tensor(
        BuildState(KernelChoices(all_bfloat16=True)), data=np.asarray(value, np.float32)
    )
    assert (constant.hidden is not constant) == is_hidden


def test_a_far_mean_is_taken_off_before_scaling_even_after_a_convolution(run):
    g, one = Nodes(), np.ones(1, np.float32)
    y = g.Conv("x", one.reshape(1, 1, 1))
    g.BatchNormalization(y, one / 100, 0 * one, 3e9 * one, one, epsilon=0.0)
    assert_close(run(g, np.float32([[[3e9 + 256, 3e9]]])), np.float32([[[2.56, 0]]]), 1e-6, 0)


def test_the_absolute_value_of_a_joined_vector_leaves_it_as_it_is(run):
    g, x = Nodes(), np.float32([-2, 3])
    joined = g.Concat("x", "x", axis=0)
    g.Sub(g.Abs(joined), joined)
    assert run(g, x).tolist() == [4, 0, 4, 0]


def test_a_product_is_rounded_before_it_is_subtracted(run):
    g = Nodes()
    g.Sub(g.Mul("x", g.Neg("x")), g.Mul(g.Abs("x"), g.Neg(g.Abs("x"))))
    assert not run(g, floats(4, 64)).any()


@pytest.mark.parametrize("op_type", ["Add", "Mul"])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
@pytest.mark.parametrize("before", ["ReduceSum", "ReduceMax", "MatMul", "LayerNormalization"])
def test_a_constant_is_read_along_its_own_axis(before, shape, op_type, run):
    g, x, constant = Nodes(), floats(3, 3, 3), 10 * floats(*shape, seed=1)
    operands = {"MatMul": [floats(3, 3, seed=2)], "LayerNormalization": [floats(3, seed=2)]}
    attributes = {} if before in operands else {"keepdims": 0}
    y = getattr(g, before)("x", *operands.get(before, [[2]]), **attributes)
    (first,) = run_model(g.model({"x": x}), {"x": x}, [NUMPY])
    getattr(g, op_type)(y, constant)
    assert_close(run(g, x), first + constant if op_type == "Add" else first * constant, 1e-5, 1e-4)


W = floats(4, 4, 3, seed=1)
AFTER_PADDING = {
    "Conv": lambda g, y: g.Conv(y, W, pads=[1, 0]),
    "Conv with auto_pad": lambda g, y: g.Conv(y, W, auto_pad="SAME_UPPER", strides=[2]),
    "ConvTranspose": lambda g, y: g.ConvTranspose(y, W, strides=[3], pads=[2, 2]),
    "AveragePool": lambda g, y: g.AveragePool(y, kernel_shape=[3], pads=[1, 1]),
    "MaxPool": lambda g, y: g.MaxPool(y, kernel_shape=[3]),
    "a strided 1x1 Conv": lambda g, y: g.Conv(g.Conv(y, W, pads=[0, 1]), W[..., :1], strides=[2]),
}


@pytest.mark.parametrize("reader", AFTER_PADDING)
def test_padding_keeps_its_meaning(reader, run):
    g, x = Nodes(), -abs(floats(2, 4, 9))
    AFTER_PADDING[reader](g, g.Pad("x", [0, 0, 2, 0, 0, 1]))
    assert_close(run(g, x), run_model(g.model({"x": x}), {"x": x}, [NUMPY])[0], 1e-5, 1e-5)


def _dropped_axes(g, x):
    centred = g.Sub("x", g.ReduceMean("x", [1], keepdims=0))
    variance = g.ReduceMean(g.Pow(centred, 2.0), [1], keepdims=0)
    g.Div(centred, g.Sqrt(g.Add(variance, 0.5)))
    return (x - x.mean(1)) / np.sqrt(((x - x.mean(1)) ** 2).mean(1) + 0.5)


def _nearly_hard_swish(g, x):
    g.Mul(g.Mul("x", g.Clip(g.Add("x", 3.0), 0.0, 6.0)), 0.1666)
    return x * np.clip(x + 3, 0, 6) * 0.1666


def _steep_rectifier(g, x):
    g.Max("x", g.Mul("x", 3.0))
    return np.maximum(x, 3 * x)


def _crossed_limits(g, x):
    g.Min(g.Max("x", 1.0), -1.0)
    return np.full_like(x, -1)


def _swish_with_a_vector(g, x):
    g.Mul("x", g.Sigmoid(g.Mul("x", np.float32([1.5]))))
    return x / (1 + np.exp(-1.5 * x))


@pytest.mark.parametrize(
    "write",
    [_dropped_axes, _nearly_hard_swish, _steep_rectifier, _crossed_limits, _swish_with_a_vector],
)
def test_what_only_resembles_an_operator_is_computed_as_written(write, run):
    g, x = Nodes(), 2 * floats(5, 5)
    expected = write(g, x.astype(np.float64))
    assert_close(run(g, x), expected.astype(np.float32), 1e-5, 1e-6)
