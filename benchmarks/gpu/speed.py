"""Times a float model beside a peer. A call takes and returns NumPy arrays, so it copies both."""

import functools

import numpy as np

from benchmarks import models
from benchmarks.gpu import peers
from benchmarks.gpu.architectures import ARCHITECTURES
from benchmarks.gpu.as_onnx import to_onnx
from benchmarks.gpu.backends import DTYPES
from benchmarks.gpu.measuring import fallbacks, median_milliseconds, verdict
from ortcore.testing import open_session

_WARM_UP_CALLS = 4


def pretrained(name):
    """The pretrained model's file, if it is at hand."""
    if name not in models.HUB_FILES:
        return str(models.exported_path(name)) if models.exported_path(name).exists() else None
    try:
        return str(models.path(name))
    except Exception:
        return None


def open_peer(backend, model, network, precision, feed, rehearses):
    """The name of the first peer that runs `feed`, and its function; or why there is none."""

    def onnx_runtime():
        name, session = peers.onnx_runtime(backend, model, precision, rehearses)
        session.run(None, feed)
        return name, functools.partial(session.run, None)

    def pytorch():
        import torch

        from benchmarks.gpu.as_torch import to_torch

        run = to_torch(network(), DTYPES[precision], precision == "TF32")
        run(feed)
        return f"PyTorch {torch.__version__} eager", run

    return peers.first_that_runs([onnx_runtime, pytorch][: 2 if backend.key == "cuda" else 1])


def _feed(workload, dtype):
    return {k: v.astype(dtype) if v.dtype.kind == "f" else v for k, v in workload.feed().items()}


def measure(name, workloads, backends, seconds, rehearses=False):
    """A row for each workload, backend and precision."""
    network = functools.cache(ARCHITECTURES[name])
    seeded = functools.cache(lambda dtype: to_onnx(network(), dtype).SerializeToString())
    path = pretrained(name)

    @functools.cache
    def expected(is_seeded):
        model = seeded(np.float32) if is_seeded else path
        session = open_session(model, ["NumPyExecutionProvider"])
        return [session.run(None, workload.feed())[0] for workload in workloads]

    for backend, precision in ((b, precision) for b in backends for precision in b.precisions):
        dtype = DTYPES[precision]
        is_seeded = path is None or dtype == np.float16
        model = seeded(dtype) if is_seeded else path
        with fallbacks() as at_opening:
            sessions = backend.sessions(model, precision, rehearses)
        first = _feed(workloads[0], dtype)
        peer, run_peer = open_peer(backend, model, network, precision, first, rehearses)
        for workload, reference in zip(workloads, expected(is_seeded)):
            feed = _feed(workload, dtype)
            runs = {mode: functools.partial(s.run, None, feed) for mode, s in sessions.items()}
            with fallbacks() as in_calls:
                outputs = [run()[0] for run in runs.values() for _ in range(_WARM_UP_CALLS)]
                if run_peer:
                    runs["peer"] = functools.partial(run_peer, feed)
                    for _ in range(_WARM_UP_CALLS):
                        run_peer(feed)
                times = median_milliseconds(runs, seconds)
            yield {
                "workload": workload.label,
                "backend": backend.title,
                "weights": "seeded" if is_seeded else "pretrained",
                "warnings": at_opening + in_calls,
                "peer_name": peer,
                "targets": backend.targets(workload.batch),
                **verdict(outputs, reference, precision),
                **times,
            }
