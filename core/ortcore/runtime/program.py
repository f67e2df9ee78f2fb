"""A plan's stages in order, with a copy wherever a value changes device."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ortcore.contract.executable import LinkedRun, RunContext, Span
from ortcore.contract.memory import HOST, Device, Transfers
from ortcore.contract.plan import ControlStep, PartitionStep, Plan
from ortcore.contract.types import Value
from ortcore.runtime.compiled import CompiledStage
from ortcore.runtime.control_flow import CONTROL_FLOW
from ortcore.runtime.schedule import Instruction, Schedule
from ortcore.runtime.stage import Call, Entry, Stage


class WiredStage(NamedTuple):
    """A stage, and the names of its inputs and outputs in the program."""

    stage: Stage
    inputs: Sequence[str | None]
    outputs: Sequence[str | None]


class Program(Stage):
    """Outputs are left on the device that computed them.

    Args:
        compile_step: makes each partition's stage. Only this function needs the graph.
    """

    def __init__(
        self, plan: Plan, compile_step: Callable[[PartitionStep], Stage], transfers: Transfers
    ) -> None:
        self.plan = plan
        self.stages: list[WiredStage] = []
        self._transfers = transfers
        try:
            for step in plan.steps:
                if isinstance(step, ControlStep):
                    self.stages.append(self._control_flow(step, compile_step))
                else:
                    stage = compile_step(step)
                    self.stages.append(WiredStage(stage, step.entry.inputs, step.entry.outputs))
        except BaseException:
            self.close()
            raise
        self._inputs = [port.name for port in plan.inputs]
        outputs = [port.name for port in plan.outputs]
        self._producer = {name: wired for wired in self.stages for name in wired.outputs}
        self._reads = Counter([*outputs, *(name for w in self.stages for name in w.inputs)])
        instructions = self._instructions()
        self._schedule = Schedule(self._inputs, plan.constants, instructions, outputs)
        # Most models are one partition, which then needs no schedule.
        self._unobserved: Call = self._schedule.__call__
        if len(instructions) == 1:
            (stage, read, written), *_ = self.stages
            if (list(read), list(written)) == (self._inputs, outputs):
                self._unobserved = stage.__call__
        elif len(self.stages) == 1:
            self._unobserved = self._after_moves(self.stages[0], outputs) or self._unobserved

    def _after_moves(self, wired: WiredStage, outputs: Sequence[str]) -> Call | None:
        """A lone stage on a device, without an instruction for each of a decoder's many inputs."""
        stage, read, written = wired
        places = {name: at for at, name in enumerate(self._inputs)}
        results = {name: at for at, name in enumerate(written)}
        is_whole = places.keys() >= set(read) and results.keys() >= set(outputs)
        if not stage.input_devices or not is_whole:
            return None
        sources = [(places[str(name)], device) for name, device in zip(read, stage.input_devices)]
        chosen, move = [results[name] for name in outputs], self._transfers.move

        def call(inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
            values = stage([move(inputs[at], device) for at, device in sources], run)
            return [values[at] for at in chosen]

        return call

    def _control_flow(
        self, step: ControlStep, compile_step: Callable[[PartitionStep], Stage]
    ) -> WiredStage:
        with contextlib.ExitStack() as on_failure:
            bodies = {}
            for name, body in step.bodies.items():
                bodies[name] = Program(body, compile_step, self._transfers)
                on_failure.callback(bodies[name].close)
            on_failure.pop_all()
        return WiredStage(
            CONTROL_FLOW[step.node.op_type](step, bodies, self._transfers),
            [*step.inputs, *step.captured],
            [port.name or None for port in step.outputs],
        )

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        if run.buffers and not self._may_write_buffers(inputs, run):
            run = LinkedRun.copy_of(run)
            run.buffers = {}
        if run.observer is None:
            return self._unobserved(inputs, run)
        return self._schedule(inputs, run)

    def _may_write_buffers(self, inputs: Sequence[Value], run: RunContext) -> bool:
        """Only if one stage computes every buffered output: it then writes to all or to none."""
        writer = self._producer.get(next(iter(run.buffers)))
        if writer is None or any(self._producer.get(name) is not writer for name in run.buffers):
            return False
        if isinstance(writer.stage, CompiledStage):
            device = writer.stage.device
            if any(self._transfers.locate(buffer) != device for buffer in run.buffers.values()):
                return False
        # No other stage may read an input that is overwritten: it could return a view of it.
        overwritten, read = set(map(id, run.buffers.values())), set(writer.inputs)
        return all(
            name in read and self._reads[name] == 1
            for name, value in zip(self._inputs, inputs)
            if id(value) in overwritten and self._reads[name]
        )

    def _instructions(self) -> list[Instruction]:
        names = {*self._inputs, *self.plan.constants, *self._producer}
        copies: dict[tuple[str, Device], str] = {}
        instructions = []

        def on_device(name: str | None, device: Device) -> str | None:
            # Only a run shows where a device's provider left a value: shapes stay on the host.
            if name is not None and (name, device) not in copies:
                copy = f"{name} on {device}"
                while copy in names:
                    copy += "'"
                names.add(copy)
                copies[name, device] = copy
                move = functools.partial(_move, self._transfers, name, copy, device)
                instructions.append(Instruction(move, [name], [copy], takes_run=True))
            return name and copies[name, device]

        for stage, read, written in self.stages:
            if self._transfers.memories and stage.input_devices is not None:
                read = [on_device(name, device) for name, device in zip(read, stage.input_devices)]
            labels = "", "", "", ""
            if isinstance(stage, CompiledStage):
                if stage.device == HOST:
                    copies.update({(name, HOST): name for name in written if name})
                labels = "partition", stage.entry.nodes[0].name, "", stage.entry.provider
            instructions.append(Instruction(stage.__call__, read, written, True, None, *labels))
        return instructions

    def children(self) -> list[Stage]:
        return [wired.stage for wired in self.stages]

    def entries(self) -> Iterator[Entry]:
        for wired in self.stages:
            yield from wired.stage.entries()
        yield from self.plan.declined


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
