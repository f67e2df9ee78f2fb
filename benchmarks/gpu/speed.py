"""Times one model beside a peer. `python -m benchmarks.gpu.speed MODEL` prints a JSON row each.

Every call takes NumPy arrays and returns them, so it includes both copies.
"""

import functools
import json
import statistics
import sys
import time
import warnings

import numpy as np

from benchmarks import models
from benchmarks.gpu.architectures import ARCHITECTURES
from benchmarks.gpu.as_onnx import to_onnx
from ortcore.errors import FallbackWarning
from ortcore.testing import open_session

CUDA = "CUDAExecutionProvider"
# The largest relative L2 error, against a float32 run on the CPU, that counts as right.
TOLERANCES = {"FP32": 1e-4, "TF32": 1e-2, "FP16": 3e-2}
_WARM_UP_CALLS, _ROUNDS = 5, 3


def pretrained(name):
    """The pretrained model's file, or None. Exporting one would not fit the time allowed."""
    if name not in models.HUB_FILES:
        return str(models.exported_path(name)) if models.exported_path(name).exists() else None
    try:
        return str(models.path(name))
    except Exception:
        return None


def _caller(session):
    return functools.partial(session.run, None)


def _onnx_runtime(model, network, dtype, tf32):
    import onnxruntime

    if CUDA not in onnxruntime.get_available_providers():
        raise RuntimeError("onnxruntime is not the GPU build")
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(model, providers=[(CUDA, {"use_tf32": int(tf32)})])
    if session.get_providers()[0] != CUDA:
        raise RuntimeError("ONNX Runtime's CUDA provider did not start")
    session.disable_fallback()
    return f"ONNX Runtime {onnxruntime.__version__}", _caller(session)


def _pytorch(model, network, dtype, tf32):
    import torch

    from benchmarks.gpu.as_torch import to_torch

    return f"PyTorch {torch.__version__} eager", to_torch(network(), dtype, tf32)


def open_peer(feed, *model):
    """The name of the first peer that runs `feed`, and its function; or why there is none."""
    reasons = []
    for peer in (_onnx_runtime, _pytorch):
        try:
            name, run = peer(*model)
            run(feed)
            return name, run
        except Exception as error:
            reasons.append(f"{error!s:.80}")
    return f"none ({'; '.join(reasons)})", None


def _feed(workload, dtype):
    return {k: v.astype(dtype) if v.dtype.kind == "f" else v for k, v in workload.feed().items()}


def median_milliseconds(runs, feed, seconds):
    """Each function's median. They take turns, so that a drifting clock speed hits all alike."""
    times = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            end = time.perf_counter() + seconds / _ROUNDS
            while (start := time.perf_counter()) < end or not times[name]:
                run(feed)
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(samples) for name, samples in times.items()}


def relative_error(actual, expected):
    difference = actual.astype(np.float64) - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def measure(name, workloads, precisions=tuple(TOLERANCES), seconds=0.6):
    network = functools.cache(ARCHITECTURES[name])
    seeded = functools.cache(lambda dtype: to_onnx(network(), dtype).SerializeToString())
    path = pretrained(name)

    @functools.cache
    def expected(is_seeded):
        session = open_session(
            seeded(np.float32) if is_seeded else path, ["NumPyExecutionProvider"]
        )
        return [session.run(None, workload.feed())[0] for workload in workloads]

    for precision in precisions:
        dtype, tf32 = np.float16 if precision == "FP16" else np.float32, precision == "TF32"
        is_seeded = path is None or dtype == np.float16
        model = seeded(dtype) if is_seeded else path
        runs = {
            mode: _caller(open_session(model, [(CUDA, {"use_tf32": tf32, **options})], strict=True))
            for mode, options in (("eager", {}), ("graph", {"enable_cuda_graph": True}))
        }
        peer, run_peer = open_peer(_feed(workloads[0], dtype), model, network, dtype, tf32)
        for workload, reference in zip(workloads, expected(is_seeded)):
            feed = _feed(workload, dtype)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", FallbackWarning)
                outputs = [run(feed)[0] for run in runs.values() for _ in range(_WARM_UP_CALLS)]
            for _ in range(_WARM_UP_CALLS if run_peer else 0):
                run_peer(feed)
            error = float(np.max([relative_error(output, reference) for output in outputs]))
            yield {
                "workload": workload.label,
                "batch": workload.batch,
                "precision": precision,
                "weights": "seeded" if is_seeded else "pretrained",
                "error": error,
                "is_right": error <= TOLERANCES[precision],
                "warnings": sorted(
                    {str(w.message) for w in caught if w.category is FallbackWarning}
                ),
                "peer_name": peer,
                **median_milliseconds(
                    {**runs, "peer": run_peer} if run_peer else runs, feed, seconds
                ),
            }


if __name__ == "__main__":
    for row in measure(sys.argv[1], [w for w in models.WORKLOADS if w.model == sys.argv[1]]):
        print(json.dumps(row), flush=True)
