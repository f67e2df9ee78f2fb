"""Cutting a partition's steps into segments."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from ortcore.contract.errors import Declined, InvalidArgument
from ortcore.contract.executable import Executable, RunContext
from ortcore.contract.memory import HOST, Device
from ortcore.contract.types import Value
from ortcore.graph.nodes import constant
from ortcore.kit.tracing.segments import Segment, Stretch
from ortcore.kit.tracing.steps import Step
from ortcore.runtime.schedule import Instruction, Schedule


class TracedExecutable(Executable):
    """A partition's steps as segments. A device's subclass holds its lock while it calls this one.

    Args:
        on_host: the inputs and results of shape arithmetic.
        segment, eager: give the device's segment for a stretch, and its function for an eager step.
    """

    def __init__(
        self,
        graph: ir.Graph,
        steps: Sequence[Step],
        on_host: Collection[str],
        device: Device,
        segment: Callable[[Stretch], Segment[Any]],
        eager: Callable[[Step], Callable[..., Any]] = lambda step: step.function,
    ) -> None:
        self.input_devices = [HOST if value.name in on_host else device for value in graph.inputs]
        self._segments: list[Segment[Any]] = []

        def kept(stretch: Stretch) -> Segment[Any]:
            self._segments.append(segment(stretch))
            return self._segments[-1]

        self._schedule = _schedule(graph, steps, on_host, kept, eager)

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        for segment in self._segments:
            segment.has_overwritten = False
        try:
            return self.run_steps(inputs, run)
        except Declined as error:
            if any(segment.has_overwritten for segment in self._segments):
                # No other provider can repeat a call whose inputs may have changed.
                raise InvalidArgument(f"{error}. The bound caches may have changed.") from None
            raise

    def run_steps(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        """A device that finds bad data only after all segments declines the call here."""
        return self._schedule(inputs, run)

    def close(self) -> None:
        for segment in self._segments:
            segment.close()


def _schedule(
    graph: ir.Graph,
    steps: Sequence[Step],
    on_host: Collection[str],
    segment: Callable[[Stretch], Segment[Any]],
    eager: Callable[[Step], Callable[..., Any]],
) -> Schedule:
    inputs = [str(value.name) for value in graph.inputs]
    outputs = [str(value.name) for value in graph.outputs]
    constants: dict[str, Any] = {n: constant(value) for n, value in graph.initializers.items()}
    instructions, wanted = [], set(outputs)
    for run in reversed(list(_groups(steps, on_host))):
        if run[0].is_eager:
            instructions.append(Instruction(eager(run[0]), run[0].inputs, run[0].outputs))
        else:
            made = dict.fromkeys(name for step in run for name in step.outputs if name)
            read = dict.fromkeys(name for step in run for name in step.reads)
            taken = [name for name in read if name not in made and name not in constants]
            given = [name for name in made if name in wanted]
            planned = segment(Stretch(run, taken, given, constants, on_host))
            instructions.append(Instruction(planned, taken, given, takes_run=True))
        wanted.update(filter(None, instructions[-1].inputs))
    return Schedule(inputs, constants, instructions[::-1], outputs)


def _groups(steps: Sequence[Step], on_host: Collection[str]) -> Iterator[list[Step]]:
    """Split the steps around each eager one, and where a shape depends on the device's data."""
    run: list[Step] = []
    computed: set[str | None] = set()
    for step in steps:
        if run and (step.is_eager or run[0].is_eager or computed & {*step.host_inputs}):
            yield run
            run, computed = [], set()
        run.append(step)
        computed.update(name for name in step.outputs if name not in on_host)
    if run:
        yield run
