"""How much sooner a model is ready on QNN from its EPContext form than from the original.

    python -m benchmarks.qnn_context [--model resnet50] [--repeats 3]

Each time is that of creating a session in a new process, after its imports. ONNX Runtime's own
QNN provider is timed the same way. Nothing is executed: on x86 that would time a simulator.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import models

QNN = "QNNExecutionProvider"
DIMENSIONS = {"batch": 1, "batch_size": 1, "length": 128, "sequence_length": 128}


def prepare(runtime):
    """Import a runtime, and return its options and a function that opens a model with them."""
    if runtime == "ortcore":
        import ortcore

        options, session = ortcore.SessionOptions(), ortcore.InferenceSession
        return options, lambda path: session(path, options, [QNN])
    import onnxruntime
    import onnxruntime_qnn

    onnxruntime.register_execution_provider_library(QNN, onnxruntime_qnn.get_library_path())
    options = onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == QNN]
    options.add_provider_for_devices(devices, {"backend_type": "htp", "soc_model": "60"})
    return options, lambda path: onnxruntime.InferenceSession(path, options)


def time_opening(runtime, path, target=""):
    options, open_model = prepare(runtime)
    for name, size in DIMENSIONS.items():
        options.add_free_dimension_override_by_name(name, size)
    if target:
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", target)
    start = time.perf_counter()
    session = open_model(path)
    elapsed = time.perf_counter() - start
    assert QNN in session.get_providers()
    print(f"\nseconds {elapsed}", flush=True)


def in_new_process(*arguments):
    code = "import sys, benchmarks.qnn_context as b; b.time_opening(*sys.argv[1:])"
    output = subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)], text=True)
    return float(output.rpartition("seconds ")[2].split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="resnet50", choices=["minilm", *models.EXPORTED])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    original = models.path(given.model)
    for runtime in ("ortcore", "onnxruntime"):
        with tempfile.TemporaryDirectory() as folder:
            compiled = Path(folder, "compiled.onnx")
            in_new_process(runtime, original, compiled)
            cold, warm = (
                min(in_new_process(runtime, path) for _ in range(given.repeats))
                for path in (original, compiled)
            )
        print(f"{runtime:12} original {cold:.2f} s, EPContext {warm:.3f} s: {cold / warm:.1f}x")


if __name__ == "__main__":
    main()
