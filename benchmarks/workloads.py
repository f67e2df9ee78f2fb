"""The eight workloads on ortcore, ONNX Runtime and plain OpenVINO. Above 1, ortcore is faster."""

import argparse
import contextlib
import json
import re
import statistics
from pathlib import Path

import numpy as np

from benchmarks import models, turns
from benchmarks.turns import ONNXRUNTIME, OPENVINO, ORTCORE

TUNED = "tuned"
_WARM_UP_CALLS = 5


def _prepare(state, runtime, workload, providers):
    # A session for each workload, so that none's figure depends on those before it.
    state.clear()
    state["session"] = turns.open_runtime(runtime, models.path(workload.model), providers)
    state["feed"] = workload.feed()
    for _ in range(_WARM_UP_CALLS if runtime == ORTCORE else 1):
        state["session"].run(None, state["feed"])
    turns.settle(state["session"])
    return state["session"].run(None, state["feed"])[0]


def _tune(state, workload, tolerance):
    """On other inputs than those that are then timed and checked."""
    import ortcore

    state.clear()
    return ortcore.tune(models.path(workload.model), [workload.feed(seed=1)], tolerance)


def _turn(state, seconds):
    return turns.time_calls(lambda: state["session"].run(None, state["feed"]), seconds)


def _float_original(state, workload):
    return turns.open_runtime(ONNXRUNTIME, models.path("minilm")).run(None, workload.feed())[0]


def _measure(calls, workload, given):
    tuned = calls[TUNED](_tune, workload, given.tolerance) if TUNED in calls else None
    setups = {name: (name, workload, given.providers) for name in calls}
    setups[TUNED] = ORTCORE, workload, tuned
    outputs = {name: call(_prepare, *setups[name]) for name, call in calls.items()}
    is_int8 = workload.model == "minilm-int8"
    truth = calls[ONNXRUNTIME](_float_original, workload) if is_int8 else outputs[ONNXRUNTIME]
    seconds = turns.take_turns(calls, _turn, given.seconds / given.turns, turns=given.turns)
    return {
        "workload": workload.label,
        "tuned_providers": tuned,
        "ms": {name: 1e3 * median for name, median in seconds.items()},
        "speedup": {name: seconds[name] / seconds[ORTCORE] for name in calls if name != ORTCORE},
        # Against ONNX Runtime's answer; for the int8 model, its answer on the float original.
        "error": {
            name: float(np.linalg.norm(output - truth) / np.linalg.norm(truth))
            for name, output in outputs.items()
        },
    }


def product_rate(size=2048):
    """The best rate of a large float32 matrix product, in GFLOP/s."""
    a = np.random.default_rng(0).standard_normal((size, size), np.float32)
    b, product = a.copy(), np.empty_like(a)
    return 2 * size**3 / min(turns.time_calls(lambda: np.matmul(a, b, product), 2)) / 1e9


def _arguments():
    from ortcore.planning.selection import parse_providers

    parser = argparse.ArgumentParser("python -m benchmarks.workloads", description=__doc__)
    add = parser.add_argument
    add("--providers", type=parse_providers, help="for ortcore: names, or a JSON list")
    add("--match", default="", help="a regular expression for the workloads' labels")
    add("--seconds", type=float, default=2.0, help="for each runtime on each workload")
    add("--turns", type=int, default=8)
    add("--no-openvino", action="store_true", help="leave plain OpenVINO out")
    add("--tolerance", type=float, help="also time ortcore as tuned within this error")
    add("--json", type=Path, help="also write the results to this file")
    return parser.parse_args()


def main():
    given = _arguments()
    peers = [ONNXRUNTIME] if given.no_openvino else [ONNXRUNTIME, OPENVINO]
    peers += [] if given.tolerance is None else [TUNED]
    print(turns.machine())
    print(
        f"{'':20}{'ortcore ms':>11}{'error':>9}", *(f"{peer + ' ms':>15} ratio" for peer in peers)
    )
    rows = []
    with contextlib.ExitStack() as stack:
        calls = {name: stack.enter_context(turns.process()) for name in (ORTCORE, *peers)}
        for workload in (w for w in models.WORKLOADS if re.search(given.match, w.label)):
            rows.append(row := _measure(calls, workload, given))
            own = f"{workload.label:20}{row['ms'][ORTCORE]:11.2f}{row['error'][ORTCORE]:9.1e}"
            beside = (f"{row['ms'][peer]:15.2f} {row['speedup'][peer]:5.2f}" for peer in peers)
            print(own, *beside, flush=True)
    means = {peer: statistics.geometric_mean(r["speedup"][peer] for r in rows) for peer in peers}
    print(f"{'Geometric mean':40}", *(f"{mean:21.2f}" for mean in means.values()))
    if given.json:
        report = {"machine": turns.machine(), "providers": given.providers, "workloads": rows}
        report["gflops"] = product_rate()
        given.json.write_text(json.dumps(report | {"geometric_mean": means}, indent=2))


if __name__ == "__main__":
    main()
