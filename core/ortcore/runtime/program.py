"""A graph's stages in order, with a copy wherever a value changes device."""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ortcore.contract.memory import HOST, Device, Transfers, Value
from ortcore.contract.provider import RunContext, Span
from ortcore.graph.names import Names
from ortcore.runtime.compiled import CompiledStage
from ortcore.runtime.report import DeclinedEntry
from ortcore.runtime.schedule import Instruction, Schedule
from ortcore.runtime.stage import Entry, Stage


class Call(NamedTuple):
    """A stage, and the names of its inputs and outputs in the program."""

    stage: Stage
    inputs: Sequence[str | None]
    outputs: Sequence[str | None]


class Program(Stage):
    """Outputs are left on the device that computed them."""

    def __init__(
        self,
        inputs: Sequence[str],
        constants: Mapping[str, Value],
        calls: Sequence[Call],
        outputs: Sequence[str],
        transfers: Transfers,
        declined: Sequence[DeclinedEntry],
    ) -> None:
        self.calls = calls
        self._declined = declined
        instructions = _instructions(inputs, constants, calls, transfers)
        self._schedule = Schedule(inputs, constants, instructions, outputs)
        # Most models are one partition, which then needs no schedule.
        self._unobserved = self._schedule.__call__
        if len(instructions) == 1:
            (stage, read, written), *_ = calls
            if (list(read), list(written)) == (list(inputs), list(outputs)):
                self._unobserved = stage.__call__  # type: ignore[assignment]

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        if run.observer is None:
            return self._unobserved(inputs, run)
        return self._schedule(inputs, run)

    def children(self) -> list[Stage]:
        return [call.stage for call in self.calls]

    def entries(self) -> Iterator[Entry]:
        for call in self.calls:
            yield from call.stage.entries()
        yield from self._declined


def _instructions(
    inputs: Sequence[str],
    constants: Mapping[str, Value],
    calls: Sequence[Call],
    transfers: Transfers,
) -> list[Instruction]:
    names = Names([*inputs, *constants, *(n for call in calls for n in call.outputs if n)])
    copies: dict[tuple[str, Device], str] = {}
    instructions = []

    def on_device(name: str | None, device: Device) -> str | None:
        # Only a run shows where a device's provider left a value: shapes stay on the host.
        if name is not None and (name, device) not in copies:
            copy = copies[name, device] = names.fresh(f"{name} on {device}")
            move = functools.partial(_move, transfers, name, copy, device)
            instructions.append(Instruction(move, [name], [copy], takes_run=True))
        return name and copies[name, device]

    for stage, read, written in calls:
        if transfers.memories and stage.input_devices is not None:
            read = [on_device(name, device) for name, device in zip(read, stage.input_devices)]
        if isinstance(stage, CompiledStage):
            if stage.provider.memory is None:
                copies.update({(name, HOST): name for name in written if name})
            labels = "partition", stage.entry.nodes[0].name, "", stage.provider.name
        else:
            labels = "", "", "", ""
        instructions.append(Instruction(stage.__call__, read, written, True, None, *labels))
    return instructions


def _move(
    transfers: Transfers,
    name: str,
    copy: str,
    device: Device,
    inputs: Sequence[Value],
    run: RunContext,
) -> Sequence[Value]:
    start = time.perf_counter_ns() if run.observer else 0
    moved = transfers.move(inputs[0], device)
    if run.observer and moved is not inputs[0]:
        end = time.perf_counter_ns()
        run.observer.record(Span("copy", name, str(device), start, end, outputs={copy: moved}))
    return (moved,)
