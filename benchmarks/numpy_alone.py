"""The NumPy provider alone beside ONNX Runtime's CPU provider, each with its default threads.

python -m benchmarks.numpy_alone [--all] [--rounds N]
"""

import argparse
import statistics
import sys
import time

import numpy as np
import onnxruntime

import ortcore
from benchmarks import models

# The most times as long as ONNX Runtime that NumPy may take.
TARGETS = {"MiniLM 1x128": 4, "ResNet-50, 1": 6}
# Both runtimes' idle threads spin for a while, which would slow whichever runs next.
PAUSE = 0.25
RUNS = 5


def burst(session, feed):
    time.sleep(PAUSE)
    session.run(None, feed)
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(workload, rounds):
    """Our seconds, ONNX Runtime's, and the largest difference relative to the largest output."""
    path, feed = str(models.path(workload.model)), workload.feed()
    sessions = (
        ortcore.InferenceSession(path, providers=["NumPyExecutionProvider"]),
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]),
    )
    ours, theirs = (session.run(None, feed)[0] for session in sessions)
    times = [[burst(session, feed) for session in sessions] for _ in range(rounds)]
    return *np.median(times, axis=0), abs(ours - theirs).max() / abs(theirs).max()


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.numpy_alone", description=__doc__)
    parser.add_argument("--all", action="store_true", help="also the workloads with no target")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    print("| Workload | NumPy, ms | ONNX Runtime, ms | Ratio | Target | Difference |")
    print("|---|---|---|---|---|---|")
    missed = False
    for workload in models.WORKLOADS:
        target = TARGETS.get(workload.label)
        if target or given.all:
            ours, theirs, difference = measure(workload, given.rounds)
            missed |= bool(target and ours > target * theirs)
            print(
                f"| {workload.label} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {ours / theirs:.1f} "
                f"| {target or ''} | {difference:.0e} |",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
