"""MiniLM on random lengths from 8 to 256, and from several threads. Above 1, ortcore is faster."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks import models, turns
from benchmarks.turns import ONNXRUNTIME, ORTCORE

_CALLS_A_TURN = 40


def _open(state, runtime):
    state["session"] = turns.open_runtime(runtime, models.path("minilm"))
    state["random"] = np.random.default_rng(0)
    _turn(state, 1)


def _turn(state, threads):
    """The mean time of a call. Each runtime draws the same lengths."""
    lengths = state["random"].integers(8, 257, _CALLS_A_TURN)
    feeds = [models.feed("minilm", 1, length) for length in lengths]
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(lambda feed: state["session"].run(None, feed), feeds))
        return [(time.perf_counter() - start) / len(feeds)]


def _megabytes(state):
    return psutil.Process().memory_info().rss / 1e6


def main():
    print(turns.machine())
    with contextlib.ExitStack() as stack:
        calls = {name: stack.enter_context(turns.process()) for name in (ORTCORE, ONNXRUNTIME)}
        for name, call in calls.items():
            call(_open, name)
        for threads in (1, 4):
            seconds = turns.take_turns(calls, _turn, threads)
            each = ", ".join(f"{name} {1e3 * seconds[name]:.1f} ms" for name in calls)
            ratio = seconds[ONNXRUNTIME] / seconds[ORTCORE]
            print(f"{threads} calling threads: {each}, ratio {ratio:.2f}")
        print(
            "memory:",
            ", ".join(f"{name} {call(_megabytes):.0f} MB" for name, call in calls.items()),
        )


if __name__ == "__main__":
    main()
