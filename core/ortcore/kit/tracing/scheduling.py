"""Cutting a partition's steps into segments."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from ortcore.graph.nodes import constant
from ortcore.kit.tracing.segments import Segment, Stretch
from ortcore.kit.tracing.steps import Step
from ortcore.runtime.schedule import Instruction, Schedule


def schedule_steps(
    graph: ir.Graph,
    steps: Sequence[Step],
    on_host: Collection[str],
    segment: Callable[[Stretch], Segment[Any]],
    eager: Callable[[Step], Callable[..., Any]] = lambda step: step.function,
) -> Schedule:
    """A partition's steps as segments, with the function that `eager` gives for each other step."""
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
