"""MiniLM on random lengths from 8 to 256, and from several threads. Above 1, ortcore is faster."""

import argparse
import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks import models, turns
from benchmarks.turns import ONNXRUNTIME, ORTCORE

# Turns are short, so that a slow spell of the machine falls on both runtimes.
_TURNS, _CALLS_A_TURN = 20, 12
_LENGTHS = np.arange(8, 257)


def _open(state, runtime, model, providers):
    state["session"] = turns.open_runtime(runtime, models.path(model), providers)
    state["random"] = np.random.default_rng(0)
    _run(state, [128], 1)


def _run(state, lengths, threads):
    """The mean time of a call."""
    feeds = [models.feed("minilm", 1, length) for length in lengths]
    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(lambda feed: len(state["session"].run(None, feed)), feeds))
        return (time.perf_counter() - start) / len(feeds)


def _turn(state, threads):
    """Each runtime draws the same lengths."""
    return [_run(state, state["random"].choice(_LENGTHS, _CALLS_A_TURN * threads), threads)]


def _megabytes(state):
    return psutil.Process().memory_info().rss / 1e6


def _compare(label, calls, threads):
    count = _TURNS // threads
    seconds = turns.take_turns(calls, _turn, threads, turns=count, average=statistics.mean)
    each = "".join(f"{1e3 * seconds[name]:15.1f}" for name in calls)
    sizes = "".join(f"{call(_megabytes):15.0f}" for call in calls.values())
    print(f"{label:24}{each}{seconds[ONNXRUNTIME] / seconds[ORTCORE]:7.2f}{sizes}", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.lengths", description=__doc__)
    parser.add_argument("model", nargs="?", default="minilm", choices=list(models.HUB_FILES))
    parser.add_argument("--providers", nargs="+", help="for ortcore")
    given = parser.parse_args()
    print(turns.machine())
    with contextlib.ExitStack() as stack:
        calls = {name: stack.enter_context(turns.process()) for name in (ORTCORE, ONNXRUNTIME)}
        times, sizes = ("".join(f"{f'{n} {unit}':>15}" for n in calls) for unit in ("ms", "MB"))
        print(f"{'':24}{times}{'ratio':>7}{sizes}")
        for name, call in calls.items():
            call(_open, name, given.model, given.providers)
        _compare(f"the first {_TURNS * _CALLS_A_TURN} calls", calls, 1)
        for call in calls.values():
            call(_run, _LENGTHS, 1)
        _compare("every length seen", calls, 1)
        _compare("from four threads", calls, 4)


if __name__ == "__main__":
    main()
