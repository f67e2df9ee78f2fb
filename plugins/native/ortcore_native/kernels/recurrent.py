"""The steps of RNN, GRU and LSTM, once every step's input has been projected.

A task takes a few sequences through time in one direction. Their states meet the recurrent weights
as in `matmul`, so a sequence has the same bits in any batch. A lone task shares out the columns of
each step.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ortcore_native.kernels.matmul import DEPTH, TASK_COLUMNS, Tile, one_row, task_results
from ortcore_native.kernels.pool import Team
from ortcore_native.language import (
    I64,
    Builder,
    DType,
    Pointer,
    Routine,
    Span,
    Value,
    maximum,
    minimum,
    where,
)

TASK_SEQUENCES = 24
# Each gate's columns are padded to a multiple of this, so that no vector straddles two panels.
GATE_ALIGNMENT = 16
# A sequence's vectors in scratch memory: the hidden state and two that the cell uses as it likes.
STATE_VECTORS = 3


class Activation(NamedTuple):
    function: Callable[..., Value]
    parameters: tuple[tuple[str, float], ...]

    def __call__(self, x: Value) -> Value:
        return self.function(x, **dict(self.parameters))


def padded(count: Value, multiple: int) -> Value:
    return (count + multiple - 1) // multiple * multiple


def pack_weights(k: Builder, r: Pointer, packed: Pointer, gates: Value, hidden: Value) -> None:
    """The layout of `packing.panels`, for weights that are fed. A task packs `TASK_COLUMNS`."""
    panel = Tile.of(k.target, packed.dtype).columns
    width = padded(hidden, GATE_ALIGNMENT)
    groups = padded(gates * width, TASK_COLUMNS) // TASK_COLUMNS
    for task in k.tasks():
        for own in k.range(TASK_COLUMNS):
            column = task % groups * TASK_COLUMNS + own
            gate, unit = column // width, column % width
            exists = (gate < gates) & (unit < hidden)
            source = r + where(exists, (task // groups * gates + gate) * hidden + unit, 0) * hidden
            for start in k.range(0, hidden, DEPTH):
                depth = minimum(hidden - start, DEPTH)
                block = packed + (task * hidden + start) * TASK_COLUMNS
                target = block + (own // panel * panel * depth + own % panel)
                for at in k.range(depth):
                    target[at * panel] = where(exists, source[start + at], 0)


class Recall(NamedTuple):
    """Three addresses, two sizes, the direction, and the order of the groups of columns."""

    states: Value
    weights: Value
    sums: Value
    rows: Value
    hidden: Value
    direction: Value
    first: Value
    step: Value

    @classmethod
    def given(cls, k: Builder) -> "Recall":
        return cls(*(k.scratch(I64)[position] for position in range(len(cls._fields))))


def recall_columns(k: Builder, multiply: Routine, *, dtype: DType, stored: DType) -> None:
    """A task multiplies the states by `TASK_COLUMNS` of the recurrent weights."""
    job = Recall.given(k)
    states = Pointer.at(job.states, dtype)
    for task in k.tasks():
        column = (job.first + task * job.step) * TASK_COLUMNS
        weights = Pointer.at(job.weights, stored) + column * job.hidden
        sums = Pointer.at(job.sums, dtype) + column * job.rows

        def panel(start: Value, depth: Value, offset: Value, weights: Pointer = weights) -> Pointer:
            return weights + (start * TASK_COLUMNS + offset * depth)

        for is_one_row in k.either(job.rows == 1):
            if is_one_row:
                one_row(k, states, weights, job.hidden, sums)
            else:
                shape = job.rows, job.hidden, k.constant(TASK_COLUMNS)
                task_results(k, multiply, states, shape, panel, sums)


@dataclass
class Step:
    """One time step of a task's sequences, as a cell sees it."""

    k: Builder
    time: Value
    direction: Value
    rows: Value
    hidden: Value
    gates: int
    lengths: Pointer
    # This step's projected inputs, and the distance between two sequences'.
    inputs: Pointer
    input_stride: Value
    weights: Pointer
    # Called with the states and their count before each multiplication.
    encode: Routine | None
    multiply: Routine
    team: Team
    bias: Pointer | None
    peepholes: Pointer | None
    clip: Value | None
    states: Pointer
    sums: Pointer

    @property
    def width(self) -> Value:
        return padded(self.hidden, GATE_ALIGNMENT)

    def state(self, row: Value | int, vector: int) -> Pointer:
        return self.states + (row * STATE_VECTORS + vector) * self.width

    def recall(self, vector: int, gates: range) -> None:
        """Multiply a state vector by these gates' weights. Neighbouring gates' sums are lost."""
        first = gates.start * self.width // TASK_COLUMNS
        count = padded(gates.stop * self.width, TASK_COLUMNS) // TASK_COLUMNS - first
        # Every other step goes backward, to begin with the weights that are still cached. A team
        # does not, so that each of its threads keeps its own weights.
        is_backward = (self.time % 2 != 0) & (self.team.threads == 1)
        job = Recall(
            states=self.state(0, vector).address,
            weights=self.weights.address,
            sums=self.sums.address,
            rows=self.rows,
            hidden=self.hidden,
            direction=self.direction,
            first=where(is_backward, first + count - 1, first),
            step=where(is_backward, -1, 1),
        )
        shared = self.k.array(I64, len(job))
        for position, field in enumerate(job):
            shared[position] = field
        if self.encode is not None:
            self.encode(self.states, self.rows)
        self.team.run(self.k, self.multiply, count, shared)

    def units(self) -> Iterator[tuple[Value, Span]]:
        """The hidden units of each sequence that is long enough to have this step."""
        k = self.k
        lanes = min(GATE_ALIGNMENT, 2 * Tile.of(k.target, self.sums.dtype).lanes)
        for row in k.range(self.rows):
            with k.when(self.time < self.lengths[row]):
                for span in k.spans(self.hidden, lanes):
                    yield row, span

    def given(self, row: Value, span: Span, gate: int) -> Value:
        """The input's part of a gate's sum."""
        value = (self.inputs + (row * self.input_stride + gate * self.hidden))[span]
        return self._biased(value, span, gate)

    def recalled(self, row: Value, span: Span, gate: int) -> Value:
        """The state's part."""
        column = gate * self.width + span.start
        place = ((column & -TASK_COLUMNS) * self.rows) + (column & (TASK_COLUMNS - 1))
        value = (self.sums + (place + row * TASK_COLUMNS)).load(span.lanes)
        return self._biased(value, span, self.gates + gate)

    def total(self, row: Value, span: Span, gate: int) -> Value:
        return self.given(row, span, gate) + self.recalled(row, span, gate)

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else minimum(self.clip, maximum(-self.clip, x))

    def _biased(self, x: Value, span: Span, part: int) -> Value:
        return x if self.bias is None else x + (self.bias + part * self.hidden)[span]


def rnn(step: Step, f: Activation) -> None:
    step.recall(0, range(1))
    for row, span in step.units():
        step.state(row, 0)[span] = f(step.clipped(step.total(row, span, 0)))


def gru(step: Step, f: Activation, g: Activation) -> None:
    """The reset gate scales the state before the candidate's weights do."""
    step.recall(0, range(2))
    for row, span in step.units():
        update, reset = (f(step.clipped(step.total(row, span, gate))) for gate in range(2))
        step.state(row, 1)[span] = update
        step.state(row, 2)[span] = reset * step.state(row, 0)[span]
    step.recall(2, range(2, 3))
    for row, span in step.units():
        h, update = step.state(row, 0), step.state(row, 1)[span]
        h[span] = (1 - update) * g(step.clipped(step.total(row, span, 2))) + update * h[span]


def gru_linear_before_reset(step: Step, f: Activation, g: Activation) -> None:
    step.recall(0, range(3))
    for row, span in step.units():
        h = step.state(row, 0)
        update, reset = (f(step.clipped(step.total(row, span, gate))) for gate in range(2))
        total = step.given(row, span, 2) + reset * step.recalled(row, span, 2)
        h[span] = (1 - update) * g(step.clipped(total)) + update * h[span]


def lstm(
    step: Step, f: Activation, g: Activation, squash: Activation, *, is_coupled: bool = False
) -> None:
    """The gates are stored in the order input, output, forget, cell."""

    def gate(row: Value, span: Span, number: int, memory: Value) -> Value:
        total = step.total(row, span, number)
        if step.peepholes is not None:
            total = total + (step.peepholes + number * step.hidden)[span] * memory
        return f(step.clipped(total))

    step.recall(0, range(4))
    for row, span in step.units():
        memory = step.state(row, 1)[span]
        admit = gate(row, span, 0, memory)
        keep = 1 - admit if is_coupled else gate(row, span, 2, memory)
        memory = keep * memory + admit * g(step.clipped(step.total(row, span, 3)))
        step.state(row, 1)[span] = memory
        step.state(row, 0)[span] = gate(row, span, 1, memory) * squash(memory)


def coupled_lstm(step: Step, f: Activation, g: Activation, squash: Activation) -> None:
    lstm(step, f, g, squash, is_coupled=True)


def _copy(k: Builder, source: Pointer | None, target: Pointer, count: Value) -> None:
    """With no source, it writes zeros."""
    for span in k.spans(count, k.target.lanes):
        target[span] = 0 if source is None else source[span]


def _copy_or_clear(
    k: Builder, copies: Value, source: Pointer, target: Pointer, count: Value
) -> None:
    for is_copied in k.either(copies):
        _copy(k, source if is_copied else None, target, count)


def _checked_lengths(
    k: Builder, given: Pointer | None, first: Value, rows: Value, steps: Value, lengths: Pointer
) -> Pointer:
    for row in k.range(rows):
        length = steps if given is None else given[first + row].to(I64)
        k.fail_if((length < 0) | (length > steps))
        lengths[row] = length
    return lengths


def recur(
    k: Builder,
    shape: list[Value],
    is_reversed: Value,
    projected: tuple[Pointer, Value, Value],
    weights: Pointer,
    encode: Routine | None,
    multiply: Routine,
    team: list[Value],
    optional: tuple[Pointer | None, Pointer | None, Pointer | None, Value | None],
    initial: list[Pointer | None],
    last: list[Pointer],
    state_strides: list[Value],
    output: tuple[Pointer, Value, Value, Value],
    *,
    cell: Callable[..., None],
    gates: int,
    activations: tuple[tuple[Activation, ...], ...],
) -> None:
    """`activations` has each direction's, or one set for both.

    The batch is cut into `blocks`, the last of `shape`. For each sequence of a block, scratch has
    its sums, its state vectors and an int64.

    `projected` comes with its strides by time and sequence, and `output` with those by time,
    direction and sequence. `initial` and `last` have `state_strides`, by direction and sequence.
    """
    steps, batch, hidden, blocks = shape
    bias, peepholes, given_lengths, clip = optional
    (x, x_step, x_row), (y, y_step, y_direction, y_row) = projected, output
    width = padded(hidden, GATE_ALIGNMENT)
    columns = padded(gates * width, TASK_COLUMNS)
    for task in k.tasks():
        direction, block = task // blocks, task % blocks
        low, higher = batch // blocks, batch % blocks
        first, rows = block * low + minimum(block, higher), low + (block < higher).to(I64)
        states = k.scratch(x.dtype) + columns * rows
        lengths = (states + rows * STATE_VECTORS * width).cast(I64)
        step = Step(
            k,
            time=k.constant(0),
            direction=direction,
            rows=rows,
            hidden=hidden,
            gates=gates,
            lengths=_checked_lengths(k, given_lengths, first, rows, steps, lengths),
            inputs=x,
            input_stride=x_row,
            weights=weights + direction * columns * hidden,
            encode=encode,
            multiply=multiply,
            team=Team(*team),
            bias=bias and bias + direction * 2 * gates * hidden,
            peepholes=peepholes and peepholes + direction * 3 * hidden,
            clip=None if clip is None else clip.to(x.dtype),
            states=states,
            sums=k.scratch(x.dtype),
        )
        start = direction * state_strides[0] + first * state_strides[1]
        _copy(k, None, step.states, rows * STATE_VECTORS * width)
        for row in k.range(rows):
            for vector, given in enumerate(initial):
                if given is not None:
                    source = given + (start + row * state_strides[1])
                    _copy(k, source, step.state(row, vector), hidden)
        for count in k.range(steps):
            step.time = where(direction + is_reversed != 0, steps - 1 - count, count)
            step.inputs = x + (step.time * x_step + first * x_row + direction * gates * hidden)
            for choice in k.switch(direction % len(activations), range(len(activations))):
                cell(step, *activations[choice])
            for row in k.range(rows):
                target = y + (step.time * y_step + direction * y_direction + (first + row) * y_row)
                _copy_or_clear(k, step.time < step.lengths[row], step.state(row, 0), target, hidden)
        for row in k.range(rows):
            # The standard is silent on the last state of an empty sequence; this is ONNX Runtime's.
            is_kept = step.lengths[row] >= int(given_lengths is not None)
            for vector, state in enumerate(last):
                target = state + (start + row * state_strides[1])
                _copy_or_clear(k, is_kept, step.state(row, vector), target, hidden)
