"""A model past protobuf's 2 GB, written to a temporary folder: load time, run time and memory.

python -m benchmarks.large_model [RUNTIME ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from benchmarks.isolated import in_new_process, opener, resident_mib
from ortcore.testing import make_model

LAYERS, WIDTH = 9, 8192
X = np.random.default_rng(0).standard_normal((1, WIDTH), np.float32)


def write(folder):
    """Returns the model's path, and its answer for X in float64."""
    nodes = [make_node("MatMul", [f"v{n}", f"w{n}"], [f"v{n + 1}"]) for n in range(LAYERS)]
    rows = (np.float32, ["n", WIDTH])
    model = make_model(nodes, {"v0": rows}, {f"v{LAYERS}": rows})
    rng, answer = np.random.default_rng(1), X.astype(np.float64)
    with (folder / "weights.bin").open("wb") as file:
        for n in range(LAYERS):
            weight = (rng.random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5
            answer = answer @ weight
            tensor = model.graph.initializer.add(name=f"w{n}", data_type=1, dims=weight.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "weights.bin", "offset": file.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weight)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx", answer


def measure(runtime, path):
    open_session = opener(runtime)
    before, start = resident_mib(), time.perf_counter()
    session = open_session(path)
    session.run(None, {"v0": X})
    ready = time.perf_counter()
    (output,) = session.run(None, {"v0": X})
    return ready - start, time.perf_counter() - ready, resident_mib() - before, output


def main(runtimes):
    with tempfile.TemporaryDirectory() as folder:
        path, answer = write(Path(folder))
        print(f"{LAYERS * WIDTH**2 * 4 / 2**20:.0f} MiB of weights.")
        print(f"{'':12}{'first answer s':>15}{'next run s':>12}{'MiB':>7}{'largest error':>15}")
        for runtime in runtimes:
            first, later, mib, output = in_new_process(measure, runtime, path)
            error = np.abs(output - answer).max()
            print(f"{runtime:12}{first:15.1f}{later:12.2f}{mib:7.0f}{error:15.1e}", flush=True)
            assert error < 1e-3


if __name__ == "__main__":
    main(sys.argv[1:] or ["ortcore", "numpy", "onnxruntime"])
