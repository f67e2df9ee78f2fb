import pickle
import types

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore import errors
from ortcore.planning import discovery
from ortcore.plugin import custom_op, hookimpl
from ortcore.testing import assert_close, make_model

X = np.array([[1.0, -2.0, 3.0]], np.float32)


@custom_op("com.example", "Scale")
def scale(x, factor=2.0):
    return x * factor


def model(op_type="Scale", outputs=("s",), **attributes):
    nodes = [
        make_node("Neg", ["x"], ["n"]),
        make_node(op_type, ["n"], outputs, "mine", domain="com.example", **attributes),
        make_node("Abs", ["s"], ["y"]),
    ]
    return make_model(nodes, {"x": X}, ["y", *outputs[1:]])


def session_with(function, *arguments, **attributes):
    options = ortcore.SessionOptions()
    options.register_custom_op(function)
    return ortcore.InferenceSession(model(*arguments, **attributes), options)


def test_an_operator_serves_its_session_alone_and_survives_pickling():
    session = pickle.loads(pickle.dumps(session_with(scale, factor=3.0)))
    assert_close(session.run(None, {"x": X}), [3 * abs(X)])
    with pytest.raises(errors.InvalidGraph, match="unknown operator"):
        ortcore.InferenceSession(model())


def test_a_plugins_operator_serves_every_session():
    plugin = types.ModuleType("mine")
    plugin.ortcore_operators = hookimpl(lambda: [scale])
    discovery.register_plugin("mine", plugin)
    try:
        assert_close(ortcore.InferenceSession(model()).run(None, {"x": X}), [2 * abs(X)])
    finally:
        discovery.unregister_plugin("mine")


def test_several_outputs_of_stated_types():
    @custom_op("com.example", outputs=[np.int64, str])
    def Rank(x):
        return x.argsort(), np.array(["low", "high"])

    outputs = session_with(Rank, "Rank", ("s", "words")).run(None, {"x": X})
    assert_close(outputs, [np.array([[2, 0, 1]]), np.array(["low", "high"], object)])


def write_in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.astype(np.float64), "returned float64 for an output of float32"),
        (lambda x: None, "returned None"),
        (lambda x: {}["key"], "KeyError"),
        (write_in_place, "read-only"),
    ],
)
def test_a_faulty_function_is_named_by_its_node(function, cause):
    session = session_with(custom_op("com.example", "Scale")(function))
    with pytest.raises(errors.OrtcoreError, match=f"'mine'.*{cause}"):
        session.run(None, {"x": X})


def test_an_attribute_that_the_function_lacks_is_refused_at_load():
    with pytest.raises(errors.NotImplemented, match="colour"):
        session_with(scale, colour=1)


def test_standard_operators_cannot_be_replaced():
    with pytest.raises(errors.InvalidArgument, match="standard operator"):
        custom_op("", "Relu")(lambda x: x)
