"""Resident memory over 10,000 runs with varying shapes, and over 200 sessions opened and dropped.

python -m benchmarks.steady_memory [RUNTIME ...]
"""

import sys

import numpy as np
from onnx.helper import make_node

from benchmarks.isolated import in_new_process, opener, resident_mib
from ortcore.testing import make_model

RUNS, SESSIONS, READINGS = 10_000, 200, 5
SIDE = 64


def classifier():
    """Takes images of any size, and has 4 MiB of weights."""
    rng = np.random.default_rng(0)
    shapes = {"kernel": (16, 3, 3, 3), "hidden": (16, 1024), "last": (1024, 1024)}
    weights = {name: rng.standard_normal(shape, np.float32) / 32 for name, shape in shapes.items()}
    nodes = [
        make_node("Conv", ["x", "kernel"], ["c"], pads=[1] * 4),
        make_node("Relu", ["c"], ["r"]),
        make_node("GlobalAveragePool", ["r"], ["p"]),
        make_node("Flatten", ["p"], ["f"]),
        make_node("MatMul", ["f", "hidden"], ["h"]),
        make_node("MatMul", ["h", "last"], ["s"]),
        make_node("Softmax", ["s"], ["y"]),
    ]
    inputs, outputs = {"x": (np.float32, [1, 3, "h", "w"])}, {"y": (np.float32, [1, 1024])}
    return make_model(nodes, inputs, outputs, weights).SerializeToString()


def image(height, width):
    return {"x": np.ones((1, 3, height, width), np.float32)}


def readings(step, count):
    found = []
    for _ in range(READINGS):
        for _ in range(count // READINGS):
            step()
        found.append(resident_mib())
    return found


def over_runs(runtime):
    session, rng = opener(runtime)(classifier()), np.random.default_rng(1)
    return readings(lambda: session.run(None, image(*rng.integers(8, SIDE + 1, 2))), RUNS)


def over_sessions(runtime):
    open_session, model = opener(runtime), classifier()
    return readings(lambda: open_session(model).run(None, image(SIDE, SIDE)), SESSIONS)


def main(runtimes):
    for label, measure in ((f"{RUNS} runs", over_runs), (f"{SESSIONS} sessions", over_sessions)):
        print(f"MiB after each fifth of {label}, and the growth since the first.")
        for runtime in runtimes:
            mib = in_new_process(measure, runtime)
            row = "".join(f"{reading:6.0f}" for reading in mib)
            print(f"{runtime:12}{row}{mib[-1] - mib[0]:+8.1f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["ortcore", "numpy", "onnxruntime"])
