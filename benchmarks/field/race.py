"""One workload on ortcore and ONNX Runtime: speed, start, memory, and a check of the answers."""

import contextlib
import os
import statistics
import tempfile
import time
from dataclasses import dataclass

import numpy as np

from benchmarks import turns
from benchmarks.field.tasks import Runtime
from benchmarks.turns import ONNXRUNTIME, OPENVINO, ORTCORE


@dataclass(frozen=True)
class Schedule:
    turns: int = 5
    # A turn lasts at least this long, and at least one run.
    turn_seconds: float = 0.3
    warm_up_seconds: float = 1.0
    with_openvino: bool = False


@dataclass(frozen=True)
class Figures:
    """One runtime's."""

    # The medians of the whole run, as "run", and of its phases.
    seconds: dict[str, float]
    # From launching a process to its first answer, with what an earlier process has cached.
    start_seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Result:
    ours: Figures
    peer: Figures
    # ortcore's start with an empty cache.
    cold_start_seconds: float
    error: float
    # "drifts" if ortcore's answer ever changed, and "wrong" if its error is beyond the tolerance.
    faults: list[str]
    # ONNX Runtime's time over plain OpenVINO's, if that was asked for and runs the workload.
    openvino_speed: float | None

    def ratios(self):
        """ONNX Runtime's figures over ortcore's."""
        return {
            "speed": self.peer.seconds["run"] / self.ours.seconds["run"],
            "first start": self.peer.start_seconds / self.cold_start_seconds,
            "next start": self.peer.start_seconds / self.ours.start_seconds,
            "memory": self.peer.peak_bytes / self.ours.peak_bytes,
        }


def race(workload, folder, providers, schedule):
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        runtimes = Runtime(ONNXRUNTIME), Runtime(ORTCORE, providers)
        # ONNX Runtime goes first, so that ortcore's cold start does not wait for the disk.
        for runtime in runtimes:
            with _launched(runtime, workload, folder, cache) as (_, cold_start, cold_answer):
                pass
        calls, starts, answers = {}, {}, {}
        for runtime in runtimes:
            name = runtime.name
            launch = _launched(runtime, workload, folder, cache)
            calls[name], starts[name], answers[name] = stack.enter_context(launch)

        for call in calls.values():
            call(_warm_up, schedule.warm_up_seconds)
        if schedule.with_openvino:
            # It lacks many operators and I/O binding, and crashes on some models.
            with contextlib.suppress(RuntimeError, EOFError, ConnectionError):
                launch = _launched(Runtime(OPENVINO), workload, folder, cache)
                call, _, answer = stack.enter_context(launch)
                call(_warm_up, schedule.warm_up_seconds)
                if calls[ONNXRUNTIME](_error, answer) <= workload.tolerance:
                    calls[OPENVINO] = call
        seconds = turns.take_turns(
            calls, _turn, schedule.turn_seconds, turns=schedule.turns, average=_medians
        )
        figures = {
            name: Figures(seconds[name], start, calls[name](_peak_bytes))
            for name, start in starts.items()
        }
        # If the answer changed, the worse of the two counts.
        changed = calls[ORTCORE](_changed_answer)
        judged = [answers[ORTCORE]] if changed is None else [answers[ORTCORE], changed]
        error = float(np.max([calls[ONNXRUNTIME](_error, answer) for answer in judged]))

    faults = []
    if changed is not None or not _same(cold_answer, answers[ORTCORE]):
        faults.append("drifts")
    if not error <= workload.tolerance:
        faults.append("wrong")
    plain = seconds[ONNXRUNTIME]["run"] / seconds[OPENVINO]["run"] if OPENVINO in calls else None
    return Result(figures[ORTCORE], figures[ONNXRUNTIME], cold_start, error, faults, plain)


@contextlib.contextmanager
def _launched(runtime, workload, folder, cache):
    """A new process's `call`, the seconds until its first answer, and that answer."""
    time.sleep(turns.PAUSE_SECONDS)
    begun = time.perf_counter()
    with turns.process() as call:
        answer = call(_start, runtime, workload, folder, cache)
        yield call, time.perf_counter() - begun, answer


def _same(answer, other):
    return answer.shape == other.shape and answer.tobytes() == other.tobytes()


def _medians(runs):
    return {phase: statistics.median(run[phase] for run in runs) for phase in runs[0]}


# The rest runs in a runtime's own process.


def _start(state, runtime, workload, folder, cache):
    os.environ.update(ORTCORE_CACHE_DIR=cache, ORT_DISABLE_TELEMETRY="1")
    task = workload.start(runtime, *workload.paths(folder))
    task.prepare()
    state.update(runtime=runtime, task=task, first=task.run(), changed=None)
    return state["first"]


def _warm_up(state, seconds):
    _turn(state, seconds)
    for session in state["runtime"].sessions:
        turns.settle(session)


def _turn(state, seconds):
    task, runs = state["task"], []
    deadline = time.perf_counter() + seconds
    while not runs or time.perf_counter() < deadline:
        task.prepare()
        with task.phase("run"):
            answer = task.run()
        runs.append(dict(task.seconds))
        if not _same(answer, state["first"]):
            state["changed"] = answer
    return runs


def _peak_bytes(state):
    return turns.peak_bytes()


def _changed_answer(state):
    """The latest answer that was unlike the first, if any was."""
    return state["changed"]


def _error(state, answer):
    return state["task"].error(answer, state["first"])
