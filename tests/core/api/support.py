"""Models and a way to run scripts, shared by the API's tests and the fault tests."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from ortcore.testing import make_model

ROOT = Path(__file__).parents[3]
CPU, NUMPY, OPENVINO = (f"{name}ExecutionProvider" for name in ("CPU", "NumPy", "OpenVINO"))


def whole(*shape, seed=0):
    """Small whole numbers, whose sums and products are exact in float32."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


W = whole(4, 2, seed=7)
X = whole(3, 4)


def matmul(weight=W):
    """y = x @ w, for any number of rows."""
    rows, columns = weight.shape
    inputs, outputs = {"x": (np.float32, ["n", rows])}, {"y": (np.float32, ["n", columns])}
    return make_model([make_node("MatMul", ["x", "w"], ["y"])], inputs, outputs, {"w": weight})


def parse(graph, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {graph}')


def counting_loop():
    """total = steps, by adding one at a time."""
    return parse("""
        count (int64 steps) => (float total) <float zero = {0}, float one = {1}> {
            total = Loop(steps, "", zero) <
                body = step (int64 i, bool go, float sum) => (bool on, float more) {
                    on = Identity(go)
                    more = Add(sum, one)
                }>
        }""")


def python(*arguments, **environment):
    """Run Python to its end, and return what it printed on stdout and on stderr."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout, result.stderr


def script(folder, text, name="program.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path
