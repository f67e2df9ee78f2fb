"""Opening a model and running it once, in a fresh process: time, peak memory and the import."""

import argparse
import importlib
import statistics
import tempfile
import time

import psutil

from benchmarks import models, turns
from benchmarks.turns import ONNXRUNTIME, ORTCORE

# All that a first session would import.
_MODULES = {
    ONNXRUNTIME: ["onnxruntime"],
    ORTCORE: ["ortcore.api.session", "ortcore_numpy", "ortcore_openvino.running.executables"],
}


def _start(state, runtime, model, cache):
    path, feed = models.path(model), models.feed(model)
    begun, empty = time.perf_counter(), psutil.Process().memory_info().rss
    for module in _MODULES[runtime]:
        importlib.import_module(module)
    if runtime == ORTCORE:
        importlib.import_module("ortcore").get_all_providers()  # Imports the other plugins.
        importlib.import_module("ortcore_openvino.sdk").openvino()
    imported, before = time.perf_counter(), psutil.Process().memory_info().rss
    providers = [("CPUExecutionProvider", {"cache_dir": cache})] if cache else None
    # Kept, so that closing it is not timed.
    state["session"] = turns.open_runtime(runtime, path, providers)
    state["session"].run(None, feed)
    done = time.perf_counter()
    growth = turns.peak_bytes() - before
    return imported - begun, (before - empty) / 1e6, done - imported, growth / 1e6


def _fresh(*arguments):
    with turns.process() as call:
        return call(_start, *arguments)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "resnet50"])
    parser.add_argument("--turns", type=int, default=9)
    given = parser.parse_args()
    print(turns.machine())
    print(f"{'':30}{'import s':>9}{'MB':>6}{'open and run s':>16}{'ratio':>6}{'MB':>6}{'ratio':>6}")
    for model in given.models:
        with tempfile.TemporaryDirectory() as cache:
            rows = {
                "ortcore, cold": [_fresh(ORTCORE, model, cache)],
                "ortcore, warm": [],
                "peer": [],
            }
            for _ in range(given.turns):
                rows["ortcore, warm"].append(_fresh(ORTCORE, model, cache))
                rows["peer"].append(_fresh(ONNXRUNTIME, model, None))
        medians = {name: [*map(statistics.median, zip(*runs))] for name, runs in rows.items()}
        peer = medians[ONNXRUNTIME] = medians.pop("peer")
        for name, (importing, library, seconds, size) in medians.items():
            print(
                f"{model:10}{name:20}{importing:9.2f}{library:6.0f}{seconds:16.3f}"
                f"{seconds / peer[2]:6.2f}{size:6.0f}{size / peer[3]:6.2f}"
            )


if __name__ == "__main__":
    main()
