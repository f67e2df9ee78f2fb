"""Timing calls. This file also runs by path in the peer's process, so it imports no ortcore."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# The least seconds and calls of a warm-up.
WARM_UP = 0.3, 4
# A shared machine's speed drifts, so two things that are compared take this many turns each.
TURNS = 5


def time_calls(call: Callable[[], object], seconds: float, fewest: int = 1) -> list[float]:
    """The duration of each call, for at least `seconds` and `fewest` calls."""
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < fewest or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations


def _serve_as_peer(module: str, model: str, feed_file: str, output_file: str, threads: str) -> None:
    """Open the model in another runtime, then answer each line of input with a turn's times."""

    def reply(**message: Any) -> None:
        print("\n" + json.dumps({"peer": message}), flush=True)

    try:
        runtime = importlib.import_module(module)
        if runtime.InferenceSession.__module__.startswith("ortcore"):
            raise ImportError(f"{module} is an alias of ortcore here")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        runtime.disable_telemetry_events()
        feed = dict(np.load(feed_file))
        start = time.perf_counter()
        session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        opened = time.perf_counter()
        outputs = session.run(None, feed)
        first = time.perf_counter()
        numbers = {str(n): v for n, v in enumerate(outputs) if getattr(v, "dtype", "O") != "O"}
        np.savez(output_file, **numbers)
    except Exception as error:
        return reply(error=str(error))
    reply(version=runtime.__version__, load=opened - start, first=first - opened)
    for line in sys.stdin:
        reply(times=time_calls(lambda: session.run(None, feed), *json.loads(line)))


if __name__ == "__main__":
    _serve_as_peer(*sys.argv[1:])
