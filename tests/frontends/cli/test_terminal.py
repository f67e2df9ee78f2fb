"""Nothing that a model names can steer a terminal or start a line on it."""

import logging
import pickle
import traceback

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import ortcore
from ortcore.plugin import CompileError, Declined
from ortcore.testing import make_model, open_session
from ortcore_cli import main
from tests.core.fakes import NUMPY, Fake, fake

HOSTILE = "\x1b[2J\x9b\r\u202e\nFORGED"


def assert_harmless(text):
    assert "FORGED" in text
    assert all(line.isprintable() and not line.startswith("FORGED") for line in text.split("\n"))


def model_with(fault=None):
    """Every name is hostile. A `fault` makes a message quote one."""
    x, w, t, y, node, dim = (f"{kind}{HOSTILE}" for kind in ("x", "w", "t", "y", "node", "dim"))
    last = {
        None: make_node("Tanh", [t], [y], node),
        "operator": make_node(f"Op{HOSTILE}", [t], [y], node),
        "domain": make_node("Tanh", [t], [y], node, domain=HOSTILE),
        "attribute": make_node("Tanh", [t], [y], node, **{HOSTILE: 1}),
        "choice": make_node("Gelu", [t], [y], node, approximate=HOSTILE),
        "equation": make_node("Einsum", [t], [y], node, equation="a\x1b"),
        "undefined": make_node(f"Op{HOSTILE}", [HOSTILE], [y], node),
        "run": make_node("Gather", [t, "far"], [y], node),
    }[fault]
    nodes = [make_node("MatMul", [x, w], [t], f"first{HOSTILE}"), last]
    constants = {w: np.ones((2, 2), np.float32), "far": np.int64(9)}
    model = make_model(nodes, {x: (np.float32, [dim, 2])}, None, constants)
    model.graph.name = HOSTILE
    return model


FAULTS = ["operator", "domain", "attribute", "choice", "equation", "undefined", "run"]


@pytest.mark.parametrize("fault", FAULTS)
def test_errors(fault):
    with pytest.raises(ortcore.OrtcoreError) as caught:
        open_session(model_with(fault)).run(None, {f"x{HOSTILE}": np.ones((1, 2), np.float32)})
    assert_harmless("".join(traceback.format_exception(caught.value)))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_error_about_an_input():
    with pytest.raises(ortcore.InvalidArgument) as caught:
        open_session(model_with(), [NUMPY]).run(None, {f"x{HOSTILE}": np.ones(1, np.float32)})
    assert_harmless(str(caught.value))


def test_a_message_keeps_its_own_lines():
    with pytest.raises(ortcore.InvalidGraph, match=f"plugin.\n  {NUMPY}: no kernel"):
        open_session(model_with("operator"), [NUMPY])


class Quoting(Fake):
    """Its library quotes the model's names as they are."""

    def compile(self, part, context):
        context.log.warning("compiling %s", part.graph[0].name)
        if part.graph[-1].op_type == "Tanh":
            raise CompileError(part.graph[-1].name, [part.graph[-1]]) from OSError(HOSTILE)
        return super().compile(part, context)

    def execute(self, inner, inputs, run):
        raise Declined(HOSTILE)


def test_a_librarys_error_behind_ours():
    with pytest.raises(ortcore.Fail) as caught:
        open_session(model_with(), [fake(Quoting)], strict=True)
    assert_harmless("".join(traceback.format_exception(caught.value)))


@pytest.mark.parametrize("logid", ["", "own"])
def test_warnings_and_logs(caplog, logid):
    with pytest.warns(ortcore.FallbackWarning) as caught, caplog.at_level(logging.INFO, "ortcore"):
        options = ortcore.SessionOptions(logid=logid)
        session = ortcore.InferenceSession(model_with(), options, [fake(Quoting), NUMPY])
        session.run(None, {f"x{HOSTILE}": np.ones((1, 2), np.float32)})
    assert len(caught) == 2 and len(caplog.messages) == 3
    for text in (*(str(warning.message) for warning in caught), *caplog.messages):
        assert_harmless(text)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("run", None),
        ("run --json", None),
        ('explain --providers [["CPUExecutionProvider",{"exclude_ops":"Tanh"}]]', None),
        ("bench --seconds 0 --profile", None),
        ("check", None),
        *((command, "operator") for command in ("run", "run --json", "explain", "bench", "check")),
        ("tune", "operator"),
        ("compile --output out", "operator"),
        ("run", "run"),
    ],
)
def test_commands(tmp_path, monkeypatch, capfd, line, fault):
    monkeypatch.chdir(tmp_path)
    model = model_with(fault)
    # ONNX Runtime, which `bench` starts, logs the name of an unused weight.
    model.graph.initializer.add(name=HOSTILE, data_type=1, float_data=[0])
    onnx.save(model, "model.onnx")
    command, *more = line.split()
    assert main([command, "model.onnx", *more]) == bool(fault)
    assert_harmless("\n".join(capfd.readouterr()))
