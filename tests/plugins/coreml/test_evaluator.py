"""The evaluator agrees with coremltools where that computes, and refuses what it lets through."""

import numpy as np
import pytest

from ortcore.testing import assert_close
from ortcore_coreml import sdk
from tests.plugins.coreml.evaluator import Package, Violation
from tests.plugins.coreml.evaluator.rules import OPERATIONS
from tests.plugins.coreml.support import random

X = random(2, 3)


@pytest.fixture
def package(tmp_path):
    """Saves `build(mb, x)` with coremltools alone. `x` has 1 to 4 rows."""

    def save(build, dtype=np.float32):
        ct, mil = sdk.coremltools(), sdk.mil()
        element = mil.types.numpy_type_to_builtin_type(dtype)
        with sdk.exclusive():
            spec = mil.Builder.TensorSpec((mil.get_new_symbol(), 3), element)
            trace = mil.Builder.program([spec], opset_version=sdk.target())
            ct.convert(
                trace(lambda x: mil.Builder.identity(x=build(mil.Builder, x), name="y")),
                inputs=[ct.TensorType("x", (ct.RangeDim(1, 4), 3), dtype)],
                minimum_deployment_target=sdk.target(),
                pass_pipeline=ct.PassPipeline.EMPTY,
                package_dir=str(tmp_path / "p.mlpackage"),
                skip_model_load=True,
            )
        return Package(tmp_path / "p.mlpackage")

    return save


@pytest.mark.parametrize(
    "build",
    [
        lambda mb, x: mb.inverse(x=x),
        lambda mb, x: mb.linear(x=x, weight=random(5, 3), bias=random(5)),
        lambda mb, x: mb.layer_norm(x=x, axes=[1], gamma=X[0], beta=X[1]),
        lambda mb, x: mb.gelu(x=x, mode="TANH_APPROXIMATION"),
        lambda mb, x: mb.cumsum(x=x, axis=1, reverse=True),
    ],
)
def test_it_agrees_with_value_inference(build, package):
    mil = sdk.mil()
    with sdk.exclusive(), mil.Function({}, opset_version=sdk.target()):
        expected = np.float32(build(mil.Builder, X).val)
    assert_close(package(build).predict({"x": X})["y"], expected)


@pytest.mark.parametrize(
    ("feed", "rule"),
    [
        ({"x": random(5, 3)}, "range"),
        ({"x": random(0, 3)}, "empty"),
        ({"x": X.astype(np.float64)}, "float32 or int32"),
        ({"x": X, "z": X}, "the inputs are"),
    ],
)
def test_it_checks_a_call(feed, rule, package):
    with pytest.raises(Violation, match=rule):
        package(lambda mb, x: mb.relu(x=x)).predict(feed)


def test_a_negative_index_is_out_of_bounds(package):
    saved = package(lambda mb, x: mb.gather(x=random(4), indices=x), np.int32)
    with pytest.raises(Violation, match="negative"):
        saved.predict({"x": np.int32([[0, -1, 1]])})


def test_a_result_must_have_its_declared_shape(package):
    saved = package(lambda mb, x: mb.select(cond=mb.less(x=x, y=0.0), a=[1.0], b=[2.0]))
    with pytest.raises(Violation, match="declared"):
        saved.predict({"x": X})


@pytest.mark.parametrize(
    ("name", "arguments", "constants", "rule"),
    [
        ("add", {"x": X, "y": X.astype(np.float16)}, [], "one type"),
        ("sqrt", {"x": np.int32([4])}, [], "not of"),
        ("linear", {"x": X, "weight": X, "bias": X[:, 0]}, ["bias"], "weight must be constant"),
        ("linear", {"x": X[None, None], "weight": X, "bias": X[:, 0]}, ["weight", "bias"], "rank"),
    ],
)
def test_it_enforces_types_constants_and_ranks(name, arguments, constants, rule):
    with pytest.raises(Violation, match=rule):
        OPERATIONS[name](arguments, constants)


def test_a_weight_of_zero_does_not_hide_nan():
    settings = {"strides": [1], "pad_type": "valid", "dilations": [1], "groups": 1}
    arguments = {name: np.array(value) for name, value in settings.items()}
    arguments |= {"x": np.float32([[[np.nan, 1, 2]]]), "weight": np.float32([[[0]]])}
    np.testing.assert_array_equal(OPERATIONS["conv"](arguments, settings), [[[np.nan, 0, 0]]])
