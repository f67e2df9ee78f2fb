"""Gradient, against calculus and against central differences of the model's own y."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.errors import InvalidGraph, OrtcoreError
from ortcore.testing import assert_close, make_model, open_session, run_model
from ortcore_training.gradients.table import RULES
from tests.frontends.training.gradients.checking import NUMPY, slope_along

TRAINING = "ai.onnx.preview.training"
LABELS = np.array([2, 0, 1, 1])


def gradient(inputs, outputs, **attributes):
    return make_node("Gradient", inputs, outputs, "slope", domain=TRAINING, **attributes)


def ints(*values):
    return np.array(values, np.int64)


# For each operator its inputs, where a shape stands for one to differentiate by, and attributes.
CALLS = {
    **{
        name: ([(2, 3)], {})
        for name in [
            "Abs",
            "Cos",
            "Erf",
            "Exp",
            "Identity",
            "Neg",
            "Relu",
            "Sigmoid",
            "Sin",
            "Softplus",
            "Tanh",
            "LeakyRelu",
        ]
    },
    **{name: ([(2, 3)], {}) for name in ("Log", "Sqrt", "Reciprocal", "Flatten", "Trilu")},
    **{
        name: ([(2, 1, 3), (4, 1)], {})
        for name in ["Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min"]
    },
    "AveragePool": ([(1, 2, 5, 4)], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}),
    "Cast": ([(3,)], {"to": 11}),
    "Clip": ([(9,), np.array(-0.9), ()], {}),
    "Concat": ([(2, 3), (2, 1)], {"axis": 1}),
    "Conv": ([(2, 4, 5), (6, 2, 2), (6,)], {"group": 2, "pads": [1, 0], "strides": [2]}),
    "Expand": ([(3, 1), ints(2, 3, 2)], {}),
    "Gather": ([(3, 2), ints(2, 2, 0)], {}),
    "GatherElements": ([(3,), ints(2, 2)], {}),
    "GatherND": ([(3, 2), ints(2)], {}),
    "Gemm": ([(3, 2), (4, 3), (4,)], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
    "GlobalAveragePool": ([(2, 2, 3)], {}),
    "LayerNormalization": ([(2, 4), (4,), (4,)], {}),
    "LogSoftmax": ([(2, 3, 2)], {"axis": 1}),
    "MatMul": ([(2, 3, 4), (4,)], {}),
    "MaxPool": ([(2, 2, 5)], {"kernel_shape": [3], "pads": [1, 1]}),
    "NegativeLogLikelihoodLoss": ([(4, 3), LABELS, (3,)], {"ignore_index": 0}),
    "ReduceMean": ([(2, 3), ints(-1)], {"keepdims": 0}),
    "ReduceSum": ([(2, 3)], {}),
    "Reshape": ([(2, 3), ints(3, 2)], {}),
    "Slice": ([(5,), ints(1), ints(3)], {}),
    "Softmax": ([(2, 3)], {}),
    "SoftmaxCrossEntropyLoss": ([(4, 3), LABELS], {}),
    "Split": ([(4,), ints(4)], {}),
    "Squeeze": ([(1, 3)], {}),
    "Tile": ([(2,), ints(3)], {}),
    "Transpose": ([(2, 3, 2)], {"perm": [1, 2, 0]}),
    "Unsqueeze": ([(3,), ints(0)], {}),
    "Where": ([np.array([True, False]), (3, 2), (2,)], {}),
}


@pytest.mark.parametrize("op_type", sorted(CALLS))
@pytest.mark.parametrize("is_ranked", [True, False])
def test_first_and_second_derivatives_match_differences(op_type, is_ranked):
    operands, attributes = CALLS[op_type]
    random = np.random.default_rng(0)
    low = 0.5 if op_type in ("Log", "Sqrt", "Reciprocal", "Pow", "Div") else -2
    named = {f"x{n}": operand for n, operand in enumerate(operands)}
    feed = {k: random.uniform(low, 2, v) for k, v in named.items() if isinstance(v, tuple)}
    xs = list(feed)
    nodes = [
        make_node(op_type, list(named), ["z"], **attributes),
        make_node("Sin", ["z"], ["y"]),  # so that each element has a slope of its own
        gradient(xs, [f"d{x}" for x in xs], xs=xs, y="y"),
        gradient(xs, [f"dd{x}" for x in xs], xs=xs, y="dx" + xs[0][1:]),
    ]
    outputs = ["y", *nodes[2].output, *nodes[3].output]
    constants = {k: v for k, v in named.items() if k not in feed}
    inputs = feed if is_ranked else dict.fromkeys(feed, (np.float64, None))
    session = open_session(make_model(nodes, inputs, outputs, constants), NUMPY)
    found = dict(zip(outputs, session.run(None, feed)))
    for x in xs:
        direction = random.standard_normal(feed[x].shape)
        for name, of in ((f"d{x}", "y"), (f"dd{x}", f"d{xs[0]}")):
            assert found[name].shape == feed[x].shape
            expected = slope_along(session, feed, x, direction, of, step=1e-6)
            assert (found[name] * direction).sum() == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("providers", [NUMPY, ["CPUExecutionProvider"]])
def test_evaluates_at_its_inputs_not_at_the_named_values(providers):
    nodes = [
        make_node("Exp", ["a"], ["h"]),
        make_node("Mul", ["h", "h"], ["square"]),
        make_node("Mul", ["square", "b"], ["y"]),
        gradient(["point", "a", "b"], ["dh", "dunused"], xs=["h", "unused"], zs=["b"], y="y"),
    ]
    feed = {k: np.float32([v]) for k, v in {"a": 1, "b": 5, "point": 3}.items()}
    found = run_model(make_model(nodes, feed), feed, providers)
    assert_close(found, [np.float32([2 * 3 * 5]), np.float32([0])])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("Add", ["a", "b"], ["y"]), "'b', which is in neither xs nor zs"),
        (make_node("Det", ["a"], ["y"], "volume"), "No derivative is known for Det node 'volume'"),
    ],
)
def test_refuses_with_the_reason(node, message):
    inputs = dict.fromkeys("ab", np.eye(2))
    with pytest.raises(OrtcoreError, match=message):
        open_session(make_model([node, gradient(["a"], ["d"], xs=["a"], y="y")], inputs), NUMPY)


def test_y_cannot_depend_on_the_gradient():
    nodes = [gradient(["a"], ["d"], xs=["a"], y="y"), make_node("Neg", ["d"], ["y"])]
    with pytest.raises(InvalidGraph, match="'slope' depends on that node"):
        open_session(make_model(nodes, {"a": np.eye(2)}), NUMPY)


def small_model():
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"]),
        make_node("Tanh", ["h"], ["y"]),
        gradient(["w", "x"], ["dw"], xs=["w"], zs=["x"], y="y"),
    ]
    w = np.float32([[0.5], [-1]])
    model = make_model(nodes, {"x": (np.float32, ["n", 2]), "w": w}, ["dw"], {"w": w}, opset=12)
    return model, w, np.float32([[1, 2], [0.5, 0], [0, -1]])


def test_runs_wholly_on_the_native_provider_and_follows_an_overridden_initializer():
    model, w, x = small_model()
    session = open_session(model, ["NativeExecutionProvider"], strict=True)
    for feed, weights in (({}, w), ({"w": 2 * w}, 2 * w)):
        expected = x.T @ (1 - np.tanh(x @ weights) ** 2)
        assert_close(session.run(None, {"x": x, **feed}), [expected])


def test_a_cached_session_does_not_outlive_a_change_of_rule(tmp_path, monkeypatch):
    model, _, x = small_model()
    onnx.save(model, tmp_path / "model.onnx")
    providers = [("NativeExecutionProvider", {"cache_dir": str(tmp_path / "cache")})]
    run_model(tmp_path / "model.onnx", {"x": x}, providers)
    monkeypatch.setitem(RULES, ("", "Tanh"), RULES["", "Cast"])
    found = run_model(tmp_path / "model.onnx", {"x": x}, providers)
    assert_close(found, [x.sum(0)[:, None]])


def test_other_sessions_do_not_import_the_pass():
    script = """
import sys, numpy as np, onnx
from ortcore.testing import make_model, run_model
feed = {"x": np.ones(2)}
run_model(make_model([onnx.helper.make_node("Neg", ["x"], ["y"])], feed), feed, sys.argv[1:])
assert not [name for name in sys.modules if "training" in name and name.startswith("ortcore")]
"""
    subprocess.run([sys.executable, "-c", script, *NUMPY], check=True)
