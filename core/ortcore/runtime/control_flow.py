"""If, Loop and Scan, run by the core over bodies that may be on any provider.

Each takes the node's inputs followed by the values that its bodies capture.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ortcore.contract.errors import InvalidArgument
from ortcore.contract.executable import RunContext
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.plan import ControlStep, PartitionEntry, Port
from ortcore.contract.types import Array, Value
from ortcore.runtime.stage import Entry, Stage


class ControlFlow(Stage):
    """`programs` has each body, taking its own inputs and then all of the node's captures."""

    def __init__(
        self, step: ControlStep, programs: Mapping[str, Stage], transfers: Transfers
    ) -> None:
        self.programs = programs
        self._step = step
        self._operands = len(step.inputs)
        self._transfers = transfers

    def children(self) -> list[Stage]:
        return list(self.programs.values())

    def entries(self) -> Iterator[Entry]:
        yield self._step.node
        for name, program in self.programs.items():
            for entry in program.entries():
                if isinstance(entry, PartitionEntry) and not entry.scope:
                    entry = replace(entry, scope=f"{self._step.node.name}/{name}")
                yield entry

    def _scalar(self, value: Value, role: str) -> bool | int:
        array = value if type(value) is np.ndarray else self._transfers.move(value, HOST)
        if array.size != 1:
            raise self._error(f"its {role} has shape {array.shape}, and must be one element")
        return array.item()

    def _error(self, reason: str) -> Exception:
        node = self._step.node
        return InvalidArgument(f"{node.op_type} node {node.name!r} failed: {reason}.")

    def _stack(self, rows: Sequence[Value], produced_by: Port, axis: int = 0) -> Array:
        if not rows:
            shape = (0, *(size or 0 for size in produced_by.sizes or ()))
            dtype = np.float32 if produced_by.dtype is None else produced_by.dtype
            return np.moveaxis(np.empty(shape, dtype), 0, axis)
        try:
            return np.stack([self._transfers.move(row, HOST) for row in rows], axis)
        except (ValueError, IndexError) as error:
            raise self._error(f"output {produced_by.name!r} cannot be stacked: {error}") from None


class If(ControlFlow):
    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        branch = "then_branch" if self._scalar(inputs[0], "condition") else "else_branch"
        return self.programs[branch](inputs[1:], run)


class Loop(ControlFlow):
    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        body, program = self._step.bodies["body"], self.programs["body"]
        operands: list[Value] = [*inputs[: self._operands], *[None] * (2 - self._operands)]
        limit, condition, *carried = operands
        captured = inputs[self._operands :]
        counter_rank, condition_rank = (len(port.shape or ()) for port in body.inputs[:2])
        true = np.array(True, ndmin=condition_rank)
        stacked = body.outputs[1 + len(carried) :]
        rows: list[list[Value]] = [[] for _ in stacked]

        steps = itertools.count() if limit is None else range(self._scalar(limit, "trip count"))
        for step in steps:
            if condition is not None and not self._scalar(condition, "condition"):
                break
            run.stop_if_terminated()
            counter = np.array(step, np.int64, ndmin=counter_rank)
            condition, *results = program([counter, true, *carried, *captured], run)
            carried = results[: len(carried)]
            for collected, row in zip(rows, results[len(carried) :]):
                collected.append(row)
        return [*carried, *map(self._stack, rows, stacked)]


class Scan(ControlFlow):
    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        operands, captured = inputs[: self._operands], inputs[self._operands :]
        given = self._step.attributes
        count = given["num_scan_inputs"]
        scanned = [self._transfers.move(value, HOST) for value in operands[-count:]]
        try:
            if self._step.version < 9:
                states = [self._transfers.move(value, HOST) for value in operands[1:-count]]
                return self._scan_batches(operands[0], states, scanned, captured, run)
            axes = given.get("scan_input_axes") or [0] * count
            scanned = [np.moveaxis(value, axis, 0) for value, axis in zip(scanned, axes)]
            return self._scan(operands[:-count], scanned, captured, run)
        except (ValueError, IndexError) as error:
            raise self._error(str(error)) from None

    def _scan(
        self,
        states: Sequence[Value],
        scanned: Sequence[Array],
        captured: Sequence[Value],
        run: RunContext,
    ) -> list[Value]:
        given = self._step.attributes
        stacked = self._step.bodies["body"].outputs[len(states) :]
        if len({len(value) for value in scanned}) != 1:
            raise self._error(f"its inputs have lengths {[len(value) for value in scanned]}")
        backwards = given.get("scan_input_directions") or given.get("directions") or ()
        scanned = [v[::-1] if back else v for v, back in itertools.zip_longest(scanned, backwards)]
        rows: list[list[Value]] = [[] for _ in stacked]
        for step in range(len(scanned[0])):
            run.stop_if_terminated()
            slices = [value[step, ...] for value in scanned]
            results = self.programs["body"]([*states, *slices, *captured], run)
            states = results[: len(states)]
            for collected, row in zip(rows, results[len(states) :]):
                collected.append(row)
        for collected, prepend in zip(rows, given.get("scan_output_directions") or ()):
            if prepend:
                collected.reverse()
        axes = given.get("scan_output_axes") or [0] * len(rows)
        return [*states, *map(self._stack, rows, stacked, axes)]

    def _scan_batches(
        self,
        lengths: Value,
        states: Sequence[Array],
        scanned: Sequence[Array],
        captured: Sequence[Value],
        run: RunContext,
    ) -> list[Value]:
        """Version 8: a leading batch axis, and outputs padded with zeros past each length."""
        batch, longest = scanned[0].shape[:2]
        lengths = [longest] * batch if lengths is None else self._transfers.move(lengths, HOST)
        if len(lengths) != batch or not all(0 < length <= longest for length in lengths):
            raise self._error(f"sequence_lens must be {batch} numbers from 1 to {longest}")
        results = []
        for item, length in enumerate(lengths):
            sequences = [value[item, :length] for value in scanned]
            outputs = self._scan([state[item, ...] for state in states], sequences, captured, run)
            for position in range(len(states), len(outputs)):
                rest = [(0, 0)] * (outputs[position].ndim - 1)
                outputs[position] = np.pad(outputs[position], [(0, longest - length), *rest])
            results.append(outputs)
        return [self._stack([r[n] for r in results], v) for n, v in enumerate(self._step.outputs)]


CONTROL_FLOW: Mapping[str, type[ControlFlow]] = {"If": If, "Loop": Loop, "Scan": Scan}
