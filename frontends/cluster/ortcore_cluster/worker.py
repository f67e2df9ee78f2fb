"""The actor that holds one host's stages, and the messages that it takes and gives."""

import os
import pickle
import time
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import threadpoolctl

from ortcore import errors
from ortcore.frontend import (
    Array,
    Event,
    Explanation,
    FlatGraph,
    Model,
    ModelEngine,
    Profiler,
    RunContext,
    Value,
    unflatten,
)
from ortcore_cluster.compact import bytes_sent, compacted, expanded
from ortcore_cluster.stage_state import StageStates, Turn

# Values by name. None stands for those of a stage that failed, or that never ran.
Bundle: TypeAlias = Mapping[str, Value] | None
# Slices of flattened weights: a name, a start and a stop. `Pieces` has their contents.
Parcel: TypeAlias = tuple[tuple[str, int, int], ...]
Pieces: TypeAlias = Sequence[tuple[str, int, Array]]

# How Ray confines an actor to a GPU of NVIDIA's, AMD's or Intel's.
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR")


class StageSpec(NamedTuple):
    graph: FlatGraph
    # Its outputs, in groups that the same later stages read.
    bundles: Sequence[Sequence[str]]
    # Those that are the model's outputs.
    results: Sequence[str]


@dataclass(frozen=True)
class Assignment:
    """A worker's share of a replica, apart from the weights' contents."""

    stages: Mapping[int, StageSpec]
    # The rest of the model, without its graph.
    model: Model
    # The session's provider requests and settings.
    pickled_choices: bytes
    # The listed providers that start on this node.
    started: Collection[str]
    threads: int
    # The variables that confine the actor to one GPU.
    gpu: Mapping[str, str]
    # The start of the session's profile, on this node's clock.
    profile_origin: int | None


class Reply(NamedTuple):
    """What a call returns to the driver."""

    results: Mapping[str, Value]
    error: Exception | None
    seconds: float
    # The sizes of the values that were left for later stages.
    sent: Mapping[str, int]
    warnings: Sequence[Warning]
    events: Sequence[Event]


class OrtcoreWorker:
    def __init__(self) -> None:
        self._weights: dict[str, Array] = {}
        self._stages: dict[int, tuple[ModelEngine, StageSpec]] = {}
        self._states: dict[int, StageStates] = {}
        self._profiler: Profiler | None = None
        self._warnings: list[Warning] = []
        warnings.simplefilter("always", errors.OrtcoreWarning)
        warnings.showwarning = self._keep_warning

    def _keep_warning(self, message: Warning | str, *_: Any, **__: Any) -> None:
        if isinstance(message, errors.OrtcoreWarning):
            self._warnings.append(_portable(message))

    def clock(self) -> int:
        return time.time_ns()

    def gpu(self) -> dict[str, str]:
        return {name: os.environ[name] for name in _GPU_VARIABLES if os.environ.get(name)}

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment
        os.environ.update(assignment.gpu)
        for stage in assignment.stages.values():
            for name, layout in stage.graph.weight_layouts().items():
                self._weights[name] = np.empty(*layout)

    def receive(self, pieces: Pieces) -> None:
        """Copy each piece to its offset, so that no weight stays in the object store."""
        for name, offset, piece in pieces:
            self._weights[name].reshape(-1)[offset : offset + piece.size] = piece

    def receive_and_pass_on(self, pieces: Pieces) -> tuple[None, Pieces]:
        """A receipt, and a copy in this node's object store for other nodes to fetch."""
        self.receive(pieces)
        return None, pieces

    def lend(self, parcel: Parcel) -> Pieces:
        return pieces_of(self._weights, parcel)

    def compile(self) -> Reply:
        assignment, start = self._assignment, time.perf_counter()
        requests, settings = pickle.loads(assignment.pickled_choices)
        requests = [request for request in requests if request.name in assignment.started]
        if assignment.profile_origin is not None:
            self._profiler = Profiler(assignment.profile_origin)
        threads = min(settings.threads or assignment.threads, assignment.threads)
        threadpoolctl.threadpool_limits(threads)
        settings = replace(settings, threads=threads, profiler=self._profiler)
        try:
            for number, stage in assignment.stages.items():
                model = assignment.model.with_graph(unflatten(stage.graph, self._weights))
                engine = ModelEngine(model, requests, settings)
                self._stages[number], self._states[number] = (engine, stage), StageStates(engine)
        except Exception as error:
            return self._reply(start, error)
        return self._reply(start)

    def run(self, number: int, turn: Turn | None, *bundles: Bundle) -> Any:
        """A reply, then the stage's bundles. Only the stage that fails reports the error."""
        _, stage = self._stages[number]
        start = time.perf_counter()
        outputs: dict[str, Value] = {}
        failure = None
        if all(bundle is not None for bundle in bundles):
            given = {name: value for bundle in bundles for name, value in (bundle or {}).items()}
            try:
                if turn:
                    outputs = self._take_turn(number, turn, given)
                else:
                    outputs = self._run_stage(number, given)
            except Exception as error:
                failure = error
        encode = compacted if turn else lambda value: value
        onward = [{n: encode(outputs[n]) for n in ns} if outputs else None for ns in stage.bundles]
        sent = {n: bytes_sent(value) for bundle in onward for n, value in (bundle or {}).items()}
        wanted = (*turn.wanted, *turn.measured) if turn else stage.results
        results = {name: outputs[name] for name in wanted if outputs}
        reply = self._reply(start, failure)._replace(results=results, sent=sent)
        return (reply, *onward) if onward else reply

    def run_keeping(self, number: int, names: Collection[str], *bundles: Bundle) -> Any:
        """As `run`, but the named outputs follow the reply, so that they stay on this node."""
        answer = self.run(number, None, *bundles)
        reply, *onward = [answer] if isinstance(answer, Reply) else answer
        results = dict(reply.results)
        kept = {name: results.pop(name) for name in names if name in results}
        return reply._replace(results=results), kept, *onward

    def add(self, weights: Sequence[float], *terms: Mapping[str, Array]) -> dict[str, Array]:
        """The weighted sum for each name."""
        totals: dict[str, Array] = {}
        for weight, term in zip(weights, terms):
            for name, array in term.items():
                if name in totals:
                    totals[name] += array if weight == 1 else array * weight
                else:
                    totals[name] = np.array(array) if weight == 1 else np.asarray(array * weight)
        return totals

    def _take_turn(self, number: int, turn: Turn, given: Mapping[str, Value]) -> dict[str, Value]:
        _, stage = self._stages[number]
        feed = {name: expanded(value) for name, value in given.items()}
        return self._states[number].run(turn, feed, [n for names in stage.bundles for n in names])

    def forget(self, sequence: int, *_awaited: Reply) -> None:
        """Free a sequence's state. Ray starts this only when the `_awaited` calls have ended."""
        for states in self._states.values():
            states.forget(sequence)

    def _run_stage(self, number: int, given: Mapping[str, Value]) -> dict[str, Value]:
        engine, stage = self._stages[number]
        feed = {value.name: given[value.name] for value in stage.graph.inputs}
        return dict(zip(stage.graph.outputs, engine.run(None, feed, RunContext())))

    def _reply(self, start: float, error: Exception | None = None) -> Reply:
        raised, self._warnings = self._warnings, []
        events = self._profiler.take() if self._profiler else ()
        seconds = time.perf_counter() - start
        return Reply({}, error and _portable(error), seconds, {}, raised, events)

    def explain(self) -> dict[int, Explanation]:
        return {number: engine.explain() for number, (engine, _) in self._stages.items()}

    def stop_profiling(self) -> None:
        if self._profiler:
            self._profiler.active = False


def pieces_of(weights: Mapping[str, Array], parcel: Parcel) -> Pieces:
    return [(name, start, weights[name].reshape(-1)[start:stop]) for name, start, stop in parcel]


def _portable(error: Exception) -> Any:
    """The error as one of the core's classes, since the driver may lack a plugin's."""
    # Its causes do not travel, and a job must tell a lack of memory from a bad row.
    note = " (out of memory)" if is_lack_of_memory(error) else ""
    for kind in type(error).__mro__:
        if kind.__module__ == errors.Fail.__module__:
            return kind(f"{error}{note}")
    return errors.RuntimeException(f"{type(error).__name__}: {error}{note}")


def is_lack_of_memory(error: BaseException | None) -> bool:
    """Also where a MemoryError was wrapped, or a device's memory ran out."""
    while error is not None:
        if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
            return True
        error = error.__cause__ or error.__context__
    return False
