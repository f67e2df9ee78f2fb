"""Values for which the NPU would give a wrong answer are declined, and get the right one."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from ortcore.plugin import FallbackWarning
from ortcore.testing import assert_close, make_model
from tests.plugins.qnn.oracle import cpu_outputs
from tests.plugins.qnn.support import on_qnn, open_qnn, quietly, random, reasons

f, i = np.float32, np.int64
LOWEST = np.finfo(f).min


def chain(steps, x, **constants):
    """Each step is an operator, or one with the name of its second operand."""
    nodes = []
    for at, step in enumerate(steps.split()):
        op_type, *operand = step.split(":")
        given = {"to": TensorProto.DataType.Value(operand.pop())} if op_type == "Cast" else {}
        nodes.append(make_node(op_type, [f"v{at}", *operand], [f"v{at + 1}"], **given))
    return make_model(nodes, {"v0": x}, None, constants)


@pytest.mark.parametrize(
    ("steps", "good", "bad", "reason"),
    [
        ("Relu", f([1, -65504]), f([1, 1e5]), "does not fit float16"),
        ("Relu", f([1, 2]), f([np.nan, 2]), "not finite"),
        ("Relu", f([1, 2]), f([-np.inf, 2]), "not finite"),
        ("Mul:v0", f([3, 200]), f([3, 300]), "overflows float16"),
        ("Mul:v0 Sqrt", f([3, 200]), f([3, 300]), "overflowed"),
        ("Neg Sqrt Tanh", f([-4, 0]), f([-4, 1]), "negative"),
        ("Neg Log Tanh", f([-4, -1]), f([-4, 0]), "logarithm"),
        ("Exp Tanh", f([1, -300]), f([1, 300]), "overflows"),
        ("Abs Reciprocal Tanh", f([1, 4]), f([1, 0]), "divides"),
        ("Softmax", f([1, 2]), f([10000, 10001]), "cannot tell them apart"),
        ("Sin", f([1, 2]), f([1, 1000.4]), "angle"),
        ("Cast:INT64", f([1.5, -2.5]), f([1, 4099]), "whole part"),
        ("Add:v0", i([-(2**29), 3]), i([2**30, 3]), "32-bit"),
        ("Mul:v0", i([-46340, 3]), i([46341, 3]), "32-bit"),
        ("Abs", i([-5, 2**31 - 1]), i([-5, 2**32 + 1]), "32-bit"),
        ("Cast:FLOAT Relu", i([-5, 2000]), i([-5, 10**6]), "does not fit float16"),
        ("Neg Sqrt Tanh", -np.ones((3, 2000), f), np.eye(3, 2000, dtype=f), "negative"),
    ],
)
def test_a_call_out_of_range_falls_back(steps, good, bad, reason):
    model = chain(steps, good)
    session = open_qnn(model)
    assert_close(
        quietly(session.run, None, {"v0": good}), cpu_outputs(model, {"v0": good}), 1e-2, 1e-2
    )
    assert on_qnn(session) == [[node.op_type for node in model.graph.node]]
    with pytest.warns(FallbackWarning, match=reason):
        assert_close(session.run(None, {"v0": bad}), cpu_outputs(model, {"v0": bad}))


@pytest.mark.parametrize(("x", "c"), [(f([1e-3]), f(1e7)), (f([1]), f(np.nan)), (i([1]), i(2**40))])
def test_a_constant_out_of_range_is_refused(x, c):
    session = quietly(open_qnn, chain("Mul:c", x, c=c))
    assert_close(session.run(None, {"v0": x}), [x * c])
    assert "constant" in reasons(session)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_narrow_integers_wrap_around(dtype):
    x = np.array([127, 100, 3], dtype)
    session = open_qnn(chain("Mul:v0 Mul:v0", x), strict=True)
    assert_close(session.run(None, {"v0": x}), [x * x * x])


def masked_softmax(masking, lowest):
    nodes = [*masking, make_node("Add", ["x", "mask"], ["s"]), make_node("Softmax", ["s"], ["y"])]
    inputs = {"x": (f, [2, 4]), "flags": (i, [2, 4])}
    return make_model(nodes, inputs, None, {"lowest": f(lowest), "zero": f(0)})


BY_PRODUCT = [
    make_node("Cast", ["flags"], ["hidden"], to=TensorProto.FLOAT),
    make_node("Mul", ["hidden", "lowest"], ["mask"]),
]
BY_CHOICE = [
    make_node("Cast", ["flags"], ["hidden"], to=TensorProto.BOOL),
    make_node("Where", ["hidden", "lowest", "zero"], ["mask"]),
]


@pytest.mark.parametrize(
    ("masking", "lowest"), [(BY_PRODUCT, LOWEST), (BY_CHOICE, LOWEST), (BY_CHOICE, -np.inf)]
)
def test_attention_masks_run_unless_a_row_is_wholly_masked(masking, lowest):
    model = masked_softmax(masking, lowest)
    session, feed = open_qnn(model), {"x": random(2, 4), "flags": i([[0, 0, 1, 1], [0, 1, 1, 1]])}
    assert_close(quietly(session.run, None, feed), cpu_outputs(model, feed), 1e-2, 1e-2)
    assert len(on_qnn(session)[0]) == 4
    feed["flags"][1] = 1
    with pytest.warns(FallbackWarning, match="scores"):
        assert_close(session.run(None, feed), cpu_outputs(model, feed))


@pytest.mark.parametrize("x", [f([0, 1]), f([0, 1e-5])])
@pytest.mark.parametrize("steps", ["Mul:c", "Mul:c Div:d"])
def test_a_masks_stand_in_never_reaches_a_result(steps, x):
    model = chain(steps, x, c=f(-1e9), d=f(1000))
    with pytest.warns(FallbackWarning, match="does not fit float16"):
        assert_close(open_qnn(model).run(None, {"v0": x}), cpu_outputs(model, {"v0": x}))
