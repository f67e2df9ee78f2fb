"""With `precision=FP16` an answer is right to float16's digits, or comes from the next provider."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.errors import FallbackWarning
from ortcore.testing import assert_close, make_model
from tests.plugins.coreml.support import one_node, random, reasons, run, session

pytestmark = pytest.mark.usefixtures("mac")

LOWEST = np.finfo(np.float32).min


def chain(x, *steps):
    """Each step is an operator, then its constants. It reads the step before, or `x`."""
    nodes, constants, names = [], {}, ["x", *(f"v{i}" for i in range(1, len(steps))), "y"]
    for (op_type, *given), source, result in zip(steps, names, names[1:]):
        own = {f"{result}_{i}": np.float32(value) for i, value in enumerate(given)}
        nodes.append(make_node(op_type, [source, *own], [result]))
        constants |= own
    return make_model(nodes, {"x": x}, None, constants)


def test_a_mask_survives_float16():
    """The least float32, times 0, would be NaN if it became an infinity."""
    nodes = [make_node("Mul", ["hidden", "least"], ["m"]), make_node("Softmax", ["m"], ["y"])]
    feed = {"hidden": np.float32([0, 0, 1])}
    model = make_model(nodes, feed, None, {"least": np.finfo(np.float32).min})
    assert run(model, feed, precision="FP16").tolist() == [0.5, 0.5, 0]


def test_float16_is_chosen_not_assumed():
    feed = {"x": np.float32([1 + 2**-12])}
    assert run(one_node("Relu", feed), feed) == feed["x"]
    assert run(one_node("Relu", feed), feed, precision="FP16") == 1


def test_what_overflows_float16_goes_to_the_next_provider():
    feed = {"x": np.float32([1e-6])}
    opened = session(one_node("Reciprocal", feed), strict=False, precision="FP16")
    with pytest.warns(FallbackWarning, match="float16"):
        assert_close(opened.run(None, feed)[0], np.float32([1e6]))


@pytest.mark.parametrize(
    ("x", "steps", "expected"),
    [
        (300, [("Pow", 2), ("Sqrt",), ("Reciprocal",)], 1 / 300),
        (100, [("Mul", 1000), ("Mul", 1e-5), ("Tanh",)], np.tanh(1)),
        (-100, [("Mul", 1000), ("Mul", 1e-5), ("Add", 3), ("Relu",)], 2),
        (-1, [("Sqrt",), ("Relu",)], np.nan),
        (np.nan, [("Relu",)], np.nan),
        (1, [("Mul", -1e10)], -1e10),
        (-1, [("Add", 1e10), ("Log",)], np.log(1e10)),
        (1, [("Add", 2e9), ("Sub", 1e9), ("Sign",)], 1),
        (1e-3, [("Mul", -1e9), ("Div", 1e3)], -1e3),
        (1, [("Mul", -1e9), ("Greater", -2e9)], True),
    ],
)
def test_a_lost_value_goes_to_the_next_provider(x, steps, expected):
    x = np.float32([x])
    opened = session(chain(x, *steps), strict=False, precision="FP16")
    with pytest.warns(FallbackWarning, match="float16"):
        np.testing.assert_allclose(opened.run(None, {"x": x})[0], [expected], rtol=1e-5)


def test_an_integer_beyond_float16_is_not_hidden():
    nodes = [
        make_node("Cast", ["n"], ["real"], to=onnx.TensorProto.FLOAT),
        make_node("Div", ["x", "real"], ["y"]),
    ]
    feed = {"n": np.array([100_000]), "x": np.float32([50_000])}
    opened = session(make_model(nodes, feed), strict=False, precision="FP16")
    with pytest.warns(FallbackWarning, match="float16"):
        assert opened.run(None, feed)[0].tolist() == [0.5]


@pytest.mark.parametrize("step", [("Mul", 1e10), ("Div", -1e10), ("Div", 1e-10), ("Mul", 1e-10)])
def test_a_scale_beyond_float16_is_refused(step):
    assert "float16" in reasons(session(chain(random(2), step), strict=False, precision="FP16"))


def test_a_limit_beyond_float16_is_harmless():
    x = np.float32([-2, 3])
    assert run(chain(x, ("Clip", 0, -LOWEST)), {"x": x}, precision="FP16").tolist() == [0, 3]


@pytest.mark.parametrize("mask", [LOWEST, -1e9, -np.inf])
def test_scores_may_push_a_mask_past_float16(mask):
    x = np.float32([1, 1, -100, 100])
    model = chain(x, ("Add", [0, 0, mask, mask]), ("Softmax",))
    assert run(model, {"x": x}, precision="FP16").tolist() == [0.5, 0.5, 0, 0]


def test_a_row_that_is_all_masked_loses_its_scores():
    x = np.float32([0, 100])
    opened = session(chain(x, ("Add", LOWEST), ("Softmax",)), strict=False, precision="FP16")
    with pytest.warns(FallbackWarning, match="more than a mask"):
        assert opened.run(None, {"x": x})[0].tolist() == [0.5, 0.5]
