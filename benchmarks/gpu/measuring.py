"""One row of the report: a workload's error, any fallbacks, and its times."""

import contextlib
import statistics
import time
import warnings

import numpy as np

from ortcore.errors import FallbackWarning

# The largest relative L2 error, against a float32 run on the CPU, that counts as right.
TOLERANCES = {"FP32": 1e-4, "TF32": 1e-2, "FP16": 3e-2}
_ROUNDS = 3


def median_milliseconds(runs, seconds):
    """Each function's median. They take turns, so that a drifting clock speed hits all alike."""
    times = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            end = time.perf_counter() + seconds / _ROUNDS
            while (start := time.perf_counter()) < end or not times[name]:
                run()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(samples) for name, samples in times.items()}


def verdict(outputs, expected, precision):
    differences = (output.astype(np.float64) - expected for output in outputs)
    error = float(np.max([*map(np.linalg.norm, differences)]) / np.linalg.norm(expected))
    return {"precision": precision, "error": error, "is_right": error <= TOLERANCES[precision]}


@contextlib.contextmanager
def fallbacks():
    """Gives a list, which afterwards has the messages. These workloads expect none."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        yield messages
    messages += sorted({str(w.message) for w in caught if issubclass(w.category, FallbackWarning)})
