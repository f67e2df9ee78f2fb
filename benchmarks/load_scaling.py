"""Load time and memory from 5,000 to 50,000 nodes. Growth is linear if the last columns hold.

python -m benchmarks.load_scaling [RUNTIME ...]
"""

import sys
import time

import numpy as np
from onnx.helper import make_node

from benchmarks.isolated import in_new_process, opener, resident_mib
from ortcore.testing import make_model

SIZES = (5_000, 15_000, 50_000)
WIDTH = 16


def residual_network(size):
    """Blocks of five nodes, each with weights of its own and a connection that skips it."""
    rng, nodes, weights, last = np.random.default_rng(0), [], {}, "x"
    for n in range(size // 5):
        weights[f"w{n}"] = rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH
        weights[f"b{n}"] = rng.standard_normal(WIDTH, np.float32)
        nodes += [
            make_node("MatMul", [last, f"w{n}"], [f"m{n}"]),
            make_node("Add", [f"m{n}", f"b{n}"], [f"a{n}"]),
            make_node("Relu", [f"a{n}"], [f"r{n}"]),
            make_node("Add", [f"r{n}", last], [f"s{n}"]),
            make_node("Tanh", [f"s{n}"], [f"t{n}"]),
        ]
        last = f"t{n}"
    rows = (np.float32, ["n", WIDTH])
    return make_model(nodes, {"x": rows}, {last: rows}, weights).SerializeToString()


def measure(runtime, small, model):
    open_session, feed = opener(runtime), {"x": np.ones((2, WIDTH), np.float32)}
    open_session(small).run(None, feed)  # Loads the libraries.
    before, wall, cpu = resident_mib(), time.perf_counter(), time.process_time()
    session = open_session(model)
    (output,) = session.run(None, feed)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return wall, cpu, resident_mib() - before, output


def main(runtimes):
    small, models = residual_network(200), {size: residual_network(size) for size in SIZES}
    answers = {}
    print("To the end of the first run.")
    print(f"{'':12}{'nodes':>7}{'wall s':>8}{'CPU s':>8}{'MiB':>6}{'us/node':>9}{'KiB/node':>10}")
    for runtime in runtimes:
        for size, model in models.items():
            wall, cpu, mib, output = in_new_process(measure, runtime, small, model)
            np.testing.assert_allclose(output, answers.setdefault(size, output), atol=1e-4)
            each = f"{cpu / size * 1e6:9.0f}{mib / size * 1024:10.1f}"
            print(f"{runtime:12}{size:7}{wall:8.1f}{cpu:8.1f}{mib:6.0f}{each}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["ortcore", "numpy", "onnxruntime"])
