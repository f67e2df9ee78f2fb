"""Softmax and its logarithm along rows. Both kernels give the same bits."""

from collections.abc import Callable

from ortcore_native.functions import exp_of_nonpositive, log1p
from ortcore_native.kernels.folds import LANES, fold, greatest_number, items, plus, wide_spans
from ortcore_native.language import (
    F16,
    I32,
    I64,
    Builder,
    DType,
    Pointer,
    Span,
    Value,
    computed_in,
    minimum,
    rounded_to,
    where,
)

_HIGHEST_HALF = 65504
_LINE_BYTES = 64


def _peak(k: Builder, row: Pointer, columns: Value, short: int = 0) -> Value:
    """A NaN is skipped here, and reaches every result through the sum."""
    return fold(k, greatest_number, computed_in(row.dtype), columns, row.__getitem__, short)


def _as_stored(x: Value, dtype: DType) -> Value:
    """Rounded as a float16 softmax's definition rounds its powers and their sum, but finite.

    ONNX's own float16 results depend on that.
    """
    return where(x < _HIGHEST_HALF, rounded_to(x, F16), x) if dtype == F16 else x


def _power(shifted: Value, dtype: DType, is_log: bool) -> Value:
    power = exp_of_nonpositive(shifted)
    return power if is_log else _as_stored(power, dtype)


def ones_only(powers: Value) -> Value:
    return where(powers == 1, powers, 0)


def without_ones(powers: Value) -> Value:
    return where(powers == 1, 0, powers)


def log_of_sum(ones: Value, rest: Value) -> Value:
    """The largest powers are 1. Summed apart from the small ones, they cannot swallow them."""
    return log1p(rest + (ones - 1))


def _widest(k: Builder) -> int:
    """Several registers at a time, so that their long chains of operations overlap."""
    return max(4 * k.target.lanes, LANES)


def _write_row(
    k: Builder, source: Pointer, stride: Value, target: Pointer, columns: Value, is_log: bool
) -> None:
    dtype, peak = source.dtype, _peak(k, source, columns)
    keeps_powers = not is_log and dtype == peak.dtype
    ones = k.variable(k.constant(0, I32, LANES))

    def power(span: Span) -> Value:
        return _power(span.masked(source[span] - peak, -1), dtype, is_log)

    def term(span: Span) -> Value:
        # Memory is idle during this pass, and is what the other two wait for.
        for line in range(0, span.lanes, _LINE_BYTES // dtype.itemsize):
            (source + (stride + span.start + line)).prefetch()
            if not keeps_powers:
                (target + (span.start + line)).prefetch()
        found = power(span)
        if keeps_powers:
            target[span] = found
        if not is_log:
            return found
        for part in (found == 1).to(I32).split(span.lanes // LANES):
            ones.value += part
        return without_ones(found)

    total = fold(k, plus, peak.dtype, columns, term, widest=_widest(k))
    if is_log:
        log_sum = log_of_sum(ones.value.to(I64).sum().to(peak.dtype), total)
        for span in k.spans(columns, k.target.lanes):
            target[span] = source[span] - peak - log_sum
    else:
        inverse = 1 / _as_stored(total, dtype)
        for span in k.spans(columns, LANES):
            target[span] = (target[span] if keeps_powers else power(span)) * inverse


def long_rows(
    k: Builder,
    x: Pointer,
    stride: Value,
    y: Pointer,
    shape: list[Value],
    per_task: Value,
    *,
    is_log: bool,
) -> None:
    rows, columns = shape
    for row in items(k, per_task, rows):
        _write_row(k, x + row * stride, stride, y + row * columns, columns, is_log)


def _total(
    k: Builder, powers: Pointer, columns: Value, dtype: DType, is_log: bool, short: int
) -> Value:
    """The inverse of a row's sum, or if `is_log` that sum less 1."""

    def summed(part: Callable[[Value], Value]) -> Value:
        def term(span: Span) -> Value:
            return part(powers[Span(span.start, span.lanes)])

        return fold(k, plus, powers.dtype, columns, term, short)

    if is_log:
        return summed(without_ones) + (summed(ones_only) - 1)
    return 1 / _as_stored(summed(lambda power: power), dtype)


def short_rows(
    k: Builder,
    x: Pointer,
    stride: Value,
    y: Pointer,
    shape: list[Value],
    per_task: Value,
    *,
    is_log: bool,
    short: int,
) -> None:
    """Takes a task's rows through each step together, so that the costly steps fill their vectors.

    Scratch holds three arrays of a task's elements, each with `LANES` to spare. A row's last vector
    runs on into the next row, which is written after it.
    """
    (rows, columns), lanes = shape, short or LANES
    room = per_task * columns + LANES
    shifted, powers, sums = (k.scratch(computed_in(x.dtype)) + n * room for n in range(3))
    for task in k.tasks():
        first = task * per_task
        height = minimum(rows - first, per_task)
        for row in k.range(height):
            source = x + (first + row) * stride
            peak = _peak(k, source, columns, short)
            for span in [Span(0, short, columns)] if short else k.spans(columns, lanes):
                (shifted + row * columns)[Span(span.start, lanes)] = source[span] - peak
        for span in wide_spans(k, height * columns, _widest(k)):
            powers[Span(span.start, span.lanes)] = _power(shifted[span], x.dtype, is_log)
        for row in k.range(height):
            total = _total(k, powers + row * columns, columns, x.dtype, is_log, short)
            for at in [0] if short else k.range(0, columns, lanes):
                (sums + row * columns)[Span(at, lanes)] = total
        for span in k.spans(height * columns, k.target.lanes):
            result = shifted[span] - log1p(sums[span]) if is_log else powers[span] * sums[span]
            (y + first * columns)[span] = result
