import json

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from ortcore_cli import main


@pytest.fixture
def perceptron():
    """Four layers from "x" to "y", both of shape [rows, 16]."""
    rng, nodes, weights = np.random.default_rng(0), [], {}
    for layer, (source, target) in enumerate(zip(["x", "a", "b", "c"], ["a", "b", "c", "y"])):
        weights[f"w{layer}"] = rng.standard_normal((16, 16), np.float32) / 4
        nodes.append(make_node("MatMul", [source, f"w{layer}"], [f"p{layer}"], f"product{layer}"))
        nodes.append(make_node("Tanh", [f"p{layer}"], [target], f"tanh{layer}"))
    return make_model(nodes, {"x": (np.float32, ["rows", 16])}, None, weights)


@pytest.fixture
def feed():
    return {"x": np.random.default_rng(1).standard_normal((5, 16), np.float32)}


@pytest.fixture
def files(tmp_path, monkeypatch, perceptron, feed):
    """Works in a folder that has model.onnx and x.npy."""
    monkeypatch.chdir(tmp_path)
    onnx.save(perceptron, "model.onnx")
    np.save("x.npy", feed["x"])


@pytest.fixture
def command(capsys):
    """Runs `ortcore` and gives what it printed: parsed with --json, the error if it failed."""

    def run(line, *more, status=0):
        arguments = [*line.split(), *map(str, more)]
        actual, printed = main(arguments), capsys.readouterr()
        assert actual == status, printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run
