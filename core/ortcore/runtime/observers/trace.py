"""A Chrome trace in ONNX Runtime's form."""

import contextlib
import datetime
import itertools
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from ortcore.contract.errors import Fail, warn
from ortcore.contract.executable import Span
from ortcore.contract.memory import Transfers
from ortcore.contract.types import Value, element_name
from ortcore.runtime.observers.buffers import Buffers, size_in_bytes, tensors

Event: TypeAlias = dict[str, Any]

MAX_EVENTS = 1_000_000


class Profiler:
    """Collects one session's events. Several threads may run at once.

    Timestamps count microseconds from `origin`, in `time.time_ns()`: profilers in different
    processes that are given one origin share a timeline.
    """

    def __init__(self, origin: int | None = None) -> None:
        now = time.time_ns()
        self.origin = now if origin is None else origin
        self.active = True
        self._shift = now - time.perf_counter_ns() - self.origin
        self._events: list[Event] = []

    def record(self, span: Span) -> None:
        """Take a span from outside any run: a compilation."""
        arguments = {"provider": span.provider}
        self.add([self.event("Compile", f"{span.name}_compile", span.start, span.end, arguments)])

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Record the block as an event of category Session."""
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self.add([self.event("Session", name, start, time.perf_counter_ns(), {})])

    @contextlib.contextmanager
    def run(
        self,
        transfers: Transfers,
        weights: Sequence[Value],
        sizes: Mapping[str, int],
        inputs: Sequence[Value],
    ) -> Iterator["_RunTrace | None"]:
        """Observe one run. `sizes` has the bytes of `weights` on each device."""
        if not self.active or len(self._events) >= MAX_EVENTS:
            yield None
            return
        trace = _RunTrace(Buffers(transfers, [*weights, *inputs]))
        start = time.perf_counter_ns()
        try:
            yield trace
        finally:
            end = time.perf_counter_ns()
            self.add([*trace.events(self), self.event("Session", "model_run", start, end, {})])
            self.add(
                self._counter(when, device, {"activations": alive, "weights": sizes.get(device, 0)})
                for when, device, alive in trace.buffers.levels(end)
            )

    def event(self, category: str, name: str, start: int, end: int, arguments: Event) -> Event:
        first, last = self._microseconds(start), self._microseconds(end)
        return {
            "cat": category,
            "pid": os.getpid(),
            "tid": threading.get_native_id(),
            "dur": last - first,
            "ts": first,
            "ph": "X",
            "name": name,
            "args": arguments,
        }

    def _counter(self, when: int, device: str, values: Event) -> Event:
        return self.event("Memory", f"memory {device}", when, when, values) | {"ph": "C"}

    def _microseconds(self, counter: int) -> int:
        return (counter + self._shift) // 1000

    def add(self, events: Iterable[Event]) -> None:
        if self.active:
            made = list(events)  # Another thread may take the list meanwhile.
            self._events.extend(made)

    def take(self) -> list[Event]:
        """Remove and return the events so far."""
        events, self._events = self._events, []
        return events

    def finish(self, prefix: str) -> str:
        """Stop, write the trace to a new file whose name starts with `prefix`, and name it."""
        if len(self._events) >= MAX_EVENTS:
            warn(f"The profile reached {MAX_EVENTS} events; later runs are not in it.")
        moment = datetime.datetime.fromtimestamp(self.origin / 1e9)
        stem = f"{prefix}_{moment:%Y-%m-%d_%H-%M-%S}_{moment.microsecond // 1000:03}"
        names = (f"{stem}{f'_{number}' if number else ''}.json" for number in itertools.count())
        path = next(name for name in names if _created(Path(name)))
        write_trace(self._events, Path(path))
        self.active, self._events = False, []
        return path


def _created(path: Path) -> bool:
    """Take the name, unless another session or process has. Writing reports other faults."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
    return True


def write_trace(events: Sequence[Event], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n", encoding="utf-8")
    except OSError as error:
        raise Fail(f"The profile cannot be written to {str(path)!r}: {error.strerror}.") from None


class _RunTrace:
    """Notes as little as it can during the run, and keeps no tensor alive."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self._spans: list[tuple[Any, ...]] = []

    def record(self, span: Span) -> None:
        inputs = [(t.dtype, t.shape) for value in span.inputs.values() for t in tensors(value)]
        outputs, size = [], 0
        for name, value in span.outputs.items():
            for tensor in tensors(value):
                self.buffers.note(name, tensor, span.start)
                outputs.append((tensor.dtype, tensor.shape))
                size += size_in_bytes(tensor)
        labels = span.category, span.name, span.op_type, span.provider
        self._spans.append((*labels, span.start, span.end, inputs, outputs, size))

    def events(self, profiler: Profiler) -> Iterator[Event]:
        last_leaf_end = 0
        for category, name, op_type, provider, start, end, inputs, outputs, size in self._spans:
            arguments = {
                "op_name": op_type or {"copy": "Memcpy"}.get(category, "Partition"),
                "provider": provider,
                "input_type_shape": _described(inputs),
                "output_type_shape": _described(outputs),
                "output_size": str(size),
            }
            if category == "partition":
                yield profiler.event("Partition", f"{name}_partition", start, end, arguments)
                if last_leaf_end > start:
                    continue
            # A partition whose provider reports no nodes is itself the leaf.
            start = max(start, last_leaf_end)
            last_leaf_end = max(end, start)
            yield profiler.event("Node", f"{name}_kernel_time", start, last_leaf_end, arguments)


def _described(values: Iterable[tuple[Any, Sequence[int]]]) -> list[dict[str, list[int]]]:
    return [{element_name(dtype): list(shape)} for dtype, shape in values]
