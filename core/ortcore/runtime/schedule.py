"""The run loop: a straight list of instructions over numbered slots."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ortcore.contract.executable import Executable, RunContext, Span
from ortcore.contract.types import Value

# Reserved slots: one that always reads as None, and one that unwanted outputs are written to.
_ABSENT, _DISCARD = range(2)


@dataclass(frozen=True)
class Instruction:
    """`function(*inputs)` gives one value, or a tuple with a value for each output.

    Values are named; None stands for an input left out or an output that nobody wants.
    """

    function: Callable[..., Any]
    inputs: Sequence[str | None]
    outputs: Sequence[str | None]
    # The function is `function(inputs, run)` and returns a sequence, as an Executable does.
    takes_run: bool = False
    # Turns the function's exception into the one that the user sees.
    explain_error: Callable[[Exception], Exception] | None = None
    # What an observer is told; an instruction with no category is not reported.
    category: str = ""
    name: str = ""
    op_type: str = ""
    provider: str = ""

    def span(
        self, start: int, end: int, inputs: Mapping[str, Value], outputs: Mapping[str, Value]
    ) -> Span:
        return Span(
            self.category, self.name, self.provider, start, end, self.op_type, inputs, outputs
        )


class Schedule(Executable):
    """Runs instructions in order, and drops each value after its last use."""

    def __init__(
        self,
        inputs: Sequence[str],
        constants: Mapping[str, Value],
        instructions: Sequence[Instruction],
        outputs: Sequence[str],
    ) -> None:
        produced = [name for i in instructions for name in i.outputs if name is not None]
        self._names = ["", "", *inputs, *constants, *produced]
        slots = {name: slot for slot, name in enumerate(self._names) if slot > _DISCARD}
        self._tail = [*constants.values(), *[None] * len(produced)]
        self._outputs = [slots[name] for name in outputs]

        kept = {_ABSENT, *self._outputs, *(slots[name] for name in constants)}
        self._steps: list[tuple[Any, bool, list[int], list[int], list[int], Instruction]] = []
        for i in reversed(instructions):
            reads = [_ABSENT if name is None else slots[name] for name in i.inputs]
            writes = [_DISCARD if name is None else slots[name] for name in i.outputs]
            frees = [slot for slot in dict.fromkeys(reads + writes) if slot not in kept]
            kept.update(slot for slot in frees if slot != _DISCARD)
            self._steps.append((i.function, i.takes_run, reads, writes, frees, i))
        self._steps.reverse()

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> list[Value]:
        slots = [None, None, *inputs, *self._tail]
        observer = run.observer
        # Each span starts where the last ended, so that together they account for the whole call.
        start = time.perf_counter_ns() if observer else 0
        for function, takes_run, reads, writes, frees, instruction in self._steps:
            if run.terminate:
                run.stop_if_terminated()
            try:
                if takes_run:
                    result = tuple(function([slots[i] for i in reads], run))
                else:
                    result = function(*[slots[i] for i in reads])
            except Exception as error:
                if instruction.explain_error is None:
                    raise
                raise instruction.explain_error(error) from error
            if type(result) is tuple:
                for position, slot in enumerate(writes):
                    slots[slot] = result[position]
            else:
                slots[writes[0]] = result
            del result
            if observer:
                end = time.perf_counter_ns()
                if instruction.category:
                    read, written = self._named(reads, slots), self._named(writes, slots)
                    observer.record(instruction.span(start, end, read, written))
                    del read, written
                start = end
            for slot in frees:
                slots[slot] = None
        return [slots[i] for i in self._outputs]

    def _named(self, chosen: list[int], slots: list[Value]) -> dict[str, Value]:
        return {self._names[slot]: slots[slot] for slot in chosen if slot > _DISCARD}
