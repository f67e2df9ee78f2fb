"""Runtimes in processes of their own, taking turns, so that none's idle threads slow another."""

import contextlib
import multiprocessing
import os
import platform
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

ORTCORE, ONNXRUNTIME, OPENVINO = "ortcore", "onnxruntime", "openvino"
# Idle thread pools spin for a while, which would be charged to the next runtime.
PAUSE_SECONDS = 0.1
_EXIT_SECONDS = 30


class PlainOpenVINO:
    """OpenVINO as its own documentation uses it, at float32, behind `run`."""

    def __init__(self, path):
        os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
        import openvino

        exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        core = openvino.Core()
        model = core.compile_model(core.read_model(Path(path).resolve()), "CPU", exact)
        self._inputs, self._request = model.inputs, model.create_infer_request()

    def get_inputs(self):
        return [SimpleNamespace(name=port.any_name) for port in self._inputs]

    def run(self, names, feed):
        results = self._request.infer(feed, share_inputs=True)
        return [results[name] for name in names] if names else list(results.values())


def open_runtime(runtime, path, providers=None, threads=0):
    if runtime == OPENVINO:
        return PlainOpenVINO(path)
    module = __import__(runtime)
    module.disable_telemetry_events()
    options = module.SessionOptions()
    options.intra_op_num_threads = threads
    chosen = providers if providers and runtime == ORTCORE else ["CPUExecutionProvider"]
    return module.InferenceSession(str(path), options, providers=chosen)


def settle(session):
    """Wait until ortcore has specialized the shapes that it has seen."""
    if engine := getattr(session, "_engine", None):
        engine.program.settle()


def _serve(connection):
    state = {}
    while request := connection.recv():
        function, arguments = request
        try:
            connection.send(function(state, *arguments))
        except Exception as error:
            connection.send(RuntimeError(f"{type(error).__name__}: {error}"))


@contextlib.contextmanager
def process():
    """Yields `call(function, *arguments)`, which runs `function(state, *arguments)` over there."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_serve, args=(theirs,))
    worker.start()
    theirs.close()

    def call(function, *arguments):
        ours.send((function, arguments))
        if isinstance(result := ours.recv(), Exception):
            raise result
        return result

    try:
        yield call
        # An orderly exit lets a runtime finish writing its caches.
        with contextlib.suppress(OSError):
            ours.send(None)
        worker.join(_EXIT_SECONDS)
    finally:
        worker.kill()
        worker.join()


def take_turns(calls, function, *arguments, turns=5, average=statistics.median):
    """Each runtime's average, where `function` returns a turn's times."""
    times = {runtime: [] for runtime in calls}
    for _ in range(turns):
        for runtime, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            times[runtime] += call(function, *arguments)
    return {runtime: average(found) for runtime, found in times.items()}


def time_calls(call, seconds, fewest=1):
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def peak_bytes():
    """The most memory that this process has had resident."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":
        # Linux's getrusage starts a new process at its parent's peak.
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def machine():
    name, flags = platform.processor(), set()
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        facts = {key.strip(): text for key, _, text in (line.partition(":") for line in lines)}
        name, flags = facts.get("model name", name).strip(), set(facts.get("flags", "").split())
    notable = [
        f for f in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile") if f in flags
    ]
    return f"{name}, {os.cpu_count()} cores ({', '.join(notable)})"
