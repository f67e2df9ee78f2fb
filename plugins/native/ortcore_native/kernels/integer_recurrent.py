"""The recurrent product of a quantized LSTM, whose hidden states are quantized at every step.

A sequence's spare state vector holds its codes, and in its last three words, their scale, their
zero point and their sum.
"""

from ortcore_native.kernels.integer_rest import add_one_by_one
from ortcore_native.kernels.integer_tiles import TASK_COLUMNS, Product
from ortcore_native.kernels.quantization import quantized, range_parameters
from ortcore_native.kernels.recurrent import GATE_ALIGNMENT, STATE_VECTORS, Recall, padded
from ortcore_native.language import (
    F32,
    I8,
    I32,
    Builder,
    DType,
    Pointer,
    Routine,
    Span,
    Value,
    maximum,
    minimum,
)

_SCALE, _ZERO, _SUM = -3, -2, -1


def _codes(states: Pointer, row: Value | int, width: Value, dtype: DType) -> Pointer:
    return (states + (row * STATE_VECTORS + 2) * width).cast(dtype)


def _end(states: Pointer, row: Value, width: Value) -> Pointer:
    return states + (row + 1) * STATE_VECTORS * width


def encode(k: Builder, hidden: Value, *, left: DType) -> None:
    """A routine to call with the states and their count. All of them share one scale."""
    states, rows = Pointer.at(k.parameters[0], F32), k.parameters[1]
    width, lanes, moved = padded(hidden, GATE_ALIGNMENT), GATE_ALIGNMENT, -128 * (left == I8)
    low, high = (k.variable(k.constant(0, F32, lanes)) for _ in range(2))
    for row in k.range(rows):
        for at in k.range(0, width, lanes):
            found = (states + (row * STATE_VECTORS * width + at)).load(lanes)
            low.value, high.value = minimum(found, low.value), maximum(found, high.value)
    scale, zero_point = range_parameters(low.value.reduce(minimum), high.value.reduce(maximum))
    for row in k.range(rows):
        total = k.variable(k.constant(0, I32, lanes))
        for at in k.range(0, width, lanes):
            found = (states + (row * STATE_VECTORS * width + at)).load(lanes)
            codes = quantized(found, scale, zero_point, precision=F32).to(I32) + moved
            (_codes(states, row, width, left) + at).store(codes.to(left))
            total.value += Span(at, lanes, hidden - at).masked(codes, 0)
        end = _end(states, row, width)
        end[_SCALE] = scale
        end.cast(I32)[_ZERO], end.cast(I32)[_SUM] = zero_point.to(I32) + moved, total.value.sum()


def recall_columns(
    k: Builder,
    shape: list[Value],
    weights: tuple[Pointer, list[Pointer] | None, Pointer | None],
    totals: Pointer,
    scales: Pointer,
    multiply: Routine,
    *,
    left: DType,
) -> None:
    """As `recurrent.recall_columns`. `weights` are as `integer_matmul.by_weights` takes them.

    `shape` has their padded inner size, and the columns of one direction.
    """
    job, (depth, columns), (panels, rest, zeros) = Recall.given(k), shape, weights
    states, width = Pointer.at(job.states, F32), padded(job.hidden, GATE_ALIGNMENT)
    codes, stride = _codes(states, 0, width, left), width * (STATE_VECTORS * 4 // left.itemsize)
    for task in k.tasks():
        column = (job.first + task * job.step) * TASK_COLUMNS
        first = job.direction * columns + column
        sums = Pointer.at(job.sums, I32) + column * job.rows
        count = k.constant(TASK_COLUMNS)
        product = Product(codes, stride, panels + first * depth, sums, job.rows, count)
        multiply(*product)
        if rest:
            add_one_by_one(k, product, first, rest)
        for row in k.range(job.rows):
            end, line = _end(states, row, width), sums + row * TASK_COLUMNS
            for span in k.spans(TASK_COLUMNS, k.target.lanes):
                exact = line[span] - end.cast(I32)[_ZERO] * (totals + first)[span]
                if zeros is not None:
                    exact -= end.cast(I32)[_SUM] * (zeros + first)[span]
                line.cast(F32)[span] = exact.to(F32) * (end[_SCALE] * (scales + first)[span])
