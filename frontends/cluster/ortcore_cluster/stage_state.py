"""What a stage keeps between the calls of `stateful`, for each sequence."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ortcore.frontend import ModelEngine, RunContext, State, Transfers, Value
from ortcore_cluster.compact import Compact


class Turn(NamedTuple):
    """A stage's part in one call of a sequence."""

    sequence: int
    # How many of the sequence's calls have succeeded on every stage of this replica.
    completed: int
    # The outputs that this stage keeps, and their inputs. Sent only until a call has completed.
    carry: Mapping[str, str]
    # The model's outputs that the driver needs from this stage.
    wanted: Collection[str]
    # Kept outputs of which it needs only the shape.
    measured: Collection[str]


class _EngineState(State):
    def __init__(self, engine: ModelEngine, carry: Mapping[str, str]) -> None:
        super().__init__(engine.interface, carry)
        self._engine = engine
        # Of the latest call's outputs, on whatever device they are.
        self.outputs: Mapping[str, Value] = {}

    def _transfers(self) -> Transfers:
        return self._engine.transfers

    def _execute(
        self, names: Sequence[str], feed: Mapping[str, Any], run_options: None
    ) -> tuple[Sequence[Value], Sequence[Value], Transfers]:
        run = RunContext()
        run.carried = self.carry
        inputs, outputs = self._engine.execute(names, feed, run)
        self.outputs = {name: value for name, value in zip(names, outputs) if name in self.carry}
        return inputs, outputs, self._engine.transfers


class StageStates:
    """A later stage may fail, so a sequence's state from before a call is kept until the next.

    That costs no memory where the state grows in place.
    """

    def __init__(self, engine: ModelEngine) -> None:
        self._engine = engine
        # By sequence, and then by the number of calls that made them.
        self._states: dict[int, dict[int, _EngineState]] = {}

    def run(self, turn: Turn, feed: Mapping[str, Value], onward: Sequence[str]) -> dict[str, Value]:
        """The outputs that go `onward` to later stages, and those that the turn asks for."""
        if turn.completed:
            before = self._states[turn.sequence][turn.completed]
        else:
            before = _EngineState(self._engine, turn.carry)
        after = copy.copy(before)
        self._states[turn.sequence] = {turn.completed: before, turn.completed + 1: after}
        if names := list(dict.fromkeys([*onward, *turn.wanted])):
            outputs = dict(zip(names, after.run(names, feed)))
        else:
            outputs = {}
            after.advance(feed)
        for name in turn.measured:
            kept = after.outputs[name]
            outputs.setdefault(name, Compact.zeros(kept.shape, kept.dtype))
        return outputs

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)
