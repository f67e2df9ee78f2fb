"""A bug is raised to the caller: as a refusal or a fallback, it would pass for a limit."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from ortcore_coreml import sdk
from ortcore_coreml.builders import unary
from tests.plugins.coreml.support import layer, one_node, random, session

pytestmark = pytest.mark.usefixtures("mac")


def assert_raised_from(owner, name, kind, monkeypatch):
    def fail(*_, **__):
        raise kind("a planted bug")

    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(kind, match="a planted bug"):
        session(layer(), strict=False)


@pytest.mark.parametrize("kind", [TypeError, IndexError, ValueError, KeyError])
def test_in_a_builder(kind, monkeypatch):
    assert_raised_from(unary, "op", kind, monkeypatch)


@pytest.mark.parametrize("kind", [TypeError, IndexError, AssertionError])
def test_in_adding_an_operation(kind, monkeypatch):
    assert_raised_from(sdk.mil().Builder, "tanh", kind, monkeypatch)


def test_in_converting(monkeypatch):
    assert_raised_from(sdk.coremltools(), "convert", TypeError, monkeypatch)


@pytest.mark.parametrize("step", ["compileModel", "__init__"])
def test_in_calling_core_ml(step, stand_in, monkeypatch):
    assert_raised_from(stand_in, step, TypeError, monkeypatch)


@pytest.mark.parametrize(
    ("op_type", "operands"),
    [
        ("Unsqueeze", {"axes": [4]}),
        ("Unsqueeze", {"axes": [0, -5]}),
        ("Pad", {"pads": [1, 1]}),
        ("Resize", {"roi": np.float32([0] * 6), "scales": np.float32([2, 2])}),
        ("Slice", {"starts": [0], "ends": [1, 1]}),
    ],
)
def test_a_bad_operand_is_not_taken_for_a_bug(op_type, operands):
    """Fed, so that ONNX's inference cannot find the fault first."""
    feed = {"x": random(1, 2, 3), **{name: np.asarray(v) for name, v in operands.items()}}
    with pytest.raises(InvalidArgument, match="subject"):
        session(one_node(op_type, feed), strict=False).run(None, feed)
