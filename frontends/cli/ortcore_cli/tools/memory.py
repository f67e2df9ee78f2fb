"""Where a run's memory goes: each tensor's size, lifetime and reuse, and the peak."""

import bisect
import time
import tracemalloc
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from ortcore.frontend import (
    HOST,
    Buffer,
    Buffers,
    ModelEngine,
    RunContext,
    Source,
    Span,
    Value,
    format_bytes,
    multiline,
    owner,
    tensors,
    weights_of,
)
from ortcore_cli.output import format_table
from ortcore_cli.tools.setup import Feed, Setup, run_feeds

_ROWS_SHOWN = 10


@dataclass(frozen=True)
class TensorUse:
    """Steps count the nodes, compiled partitions and copies that have run."""

    name: str
    node: str
    device: str
    dtype: str
    shape: list[int]
    # Zero for a view, which allocates nothing.
    bytes: int
    first_step: int
    last_step: int
    # Whose memory it uses: "view of ..." or "freed by ...". Empty if the memory is new.
    reuse: str


@dataclass(frozen=True)
class DeviceUse:
    device: str
    weight_bytes: int
    # The most that activations and scratch come to at once, and the node then running.
    peak_bytes: int
    peak_node: str
    scratch_bytes: int
    alive_at_peak: list[TensorUse]


@dataclass(frozen=True, repr=False)
class MemoryProfile:
    """Memory that a vendor's library holds within a compiled partition is not seen."""

    devices: list[DeviceUse]
    tensors: list[TensorUse]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        lines = []
        for use in self.devices:
            lines.append(
                f"{use.device}: {format_bytes(use.weight_bytes)} of weights; activations peak at "
                f"{format_bytes(use.peak_bytes)} in {use.peak_node!r}, of which "
                f"{format_bytes(use.scratch_bytes)} is its scratch. Alive then:"
            )
            rows = (
                (
                    t.name,
                    f"{t.dtype}{t.shape}",
                    format_bytes(t.bytes),
                    f"{t.first_step}-{t.last_step}",
                    t.reuse,
                )
                for t in use.alive_at_peak[:_ROWS_SHOWN]
            )
            lines.append(format_table(("tensor", "type", "size", "steps", "reuse"), rows))
        return multiline(*lines)


def memory_profile(
    model: Source,
    feed: Feed,
    providers: Sequence[Any] | None = None,
    *,
    custom_ops: Iterable[Any] = (),
) -> MemoryProfile:
    """Run the model on `feed` and report its memory on each device."""
    with Setup.parse(model, providers, custom_ops).open() as engine:
        run_feeds(engine, feed)
        return measure_memory(engine, feed)


def measure_memory(engine: ModelEngine, feed: Feed) -> MemoryProfile:
    foreign = [*weights_of(engine.model.graph).values(), *feed.values()]
    recorder = _Recorder(Buffers(engine.transfers, foreign))
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        engine.execute(None, feed, RunContext(recorder))
    finally:
        if not was_tracing:
            tracemalloc.stop()
    uses = recorder.tensor_uses()
    weights = engine.program.weight_bytes()
    devices = sorted({*weights, *(use.device for use in uses)})
    return MemoryProfile([recorder.device_use(d, weights[d], uses) for d in devices], uses)


class _Step(NamedTuple):
    name: str
    recorded: int
    # Host memory that the step allocated and freed again.
    scratch: int


class _Recorder:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._steps: list[_Step] = []
        self._seen: list[tuple[str, int, str, list[int], Buffer | None, str]] = []
        self._by_address: dict[int, Buffer] = {}
        self._since_partition: set[str] = set()

    def record(self, span: Span) -> None:
        current, peak = tracemalloc.get_traced_memory()
        # A partition's span repeats values that its nodes' spans may have shown.
        repeated = self._since_partition if span.category == "partition" else ()
        outputs = {name: value for name, value in span.outputs.items() if name not in repeated}
        for name, value in outputs.items():
            for tensor in tensors(value):
                self._note(name, tensor, span.start)
        if outputs:
            label = f"the partition from {span.name}" if span.category == "partition" else span.name
            self._steps.append(_Step(label, time.perf_counter_ns(), peak - current))
        if span.category == "partition":
            self._since_partition.clear()
        else:
            self._since_partition.update(outputs)
        tracemalloc.reset_peak()

    def _note(self, name: str, tensor: Value, when: int) -> None:
        known = len(self._buffers.all)
        buffer = self._buffers.note(name, tensor, when)
        reuse = ""
        if buffer is None or len(self._buffers.all) == known:
            buffer, reuse = None, f"view of {buffer.name if buffer else 'an input or a weight'}"
        elif isinstance(root := owner(tensor), np.ndarray) and root.nbytes:
            if (earlier := self._by_address.get(root.ctypes.data)) and earlier.died:
                reuse = f"freed by {earlier.name}"
            self._by_address[root.ctypes.data] = buffer
        self._seen.append(
            (name, len(self._steps), str(tensor.dtype), list(tensor.shape), buffer, reuse)
        )

    def tensor_uses(self) -> list[TensorUse]:
        times = [step.recorded for step in self._steps]
        uses = []
        for name, step, dtype, shape, buffer, reuse in self._seen:
            last = step if buffer is None else bisect.bisect(times, buffer.died or times[-1]) - 1
            device, size = (buffer.device, buffer.size) if buffer else (str(HOST), 0)
            node = self._steps[step].name
            uses.append(TensorUse(name, node, device, dtype, shape, size, step, last, reuse))
        return uses

    def device_use(self, device: str, weight_bytes: int, uses: Sequence[TensorUse]) -> DeviceUse:
        here = [use for use in uses if use.device == device and use.bytes]
        if not self._steps:
            return DeviceUse(device, weight_bytes, 0, "", 0, [])
        changes = np.zeros(len(self._steps) + 1, np.int64)
        for use in here:
            changes[use.first_step] += use.bytes
            changes[use.last_step + 1] -= use.bytes
        scratch = [step.scratch if device == str(HOST) else 0 for step in self._steps]
        levels = changes[:-1].cumsum() + scratch
        peak = int(levels.argmax())
        alive = [use for use in here if use.first_step <= peak <= use.last_step]
        alive.sort(key=lambda use: -use.bytes)
        node = self._steps[peak].name
        return DeviceUse(device, weight_bytes, int(levels[peak]), node, scratch[peak], alive)
