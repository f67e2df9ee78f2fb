"""Softmax and its logarithm along rows. Both kernels give the same bits."""

from collections.abc import Callable, Iterator

from ortcore_native.functions import exp_of_nonpositive, log1p
from ortcore_native.kernels.folds import LANES, fold, greatest_number, items, plus
from ortcore_native.language import (
    F16,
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


def _total(
    k: Builder, powers: Pointer, columns: Value, dtype: DType, is_log: bool, short: int = 0
) -> Value:
    """The inverse of the sum, or if `is_log` the sum less 1."""

    def summed(part: Callable[[Value], Value]) -> Value:
        def term(span: Span) -> Value:
            return part(powers[Span(span.start, span.lanes)])

        return fold(k, plus, powers.dtype, columns, term, short)

    if is_log:
        # The largest term is 1. Summed apart from the small ones, it cannot swallow them.
        return summed(without_ones) + (summed(ones_only) - 1)
    return 1 / _as_stored(summed(lambda power: power), dtype)


def _wide_spans(k: Builder, count: Value) -> Iterator[Span]:
    """Several registers at a time, whose long chains of operations then overlap."""
    wide = 4 * k.target.lanes
    whole = count - count % wide
    for start in k.range(0, whole, wide):
        yield Span(start, wide)
    for span in k.spans(count - whole, k.target.lanes):
        yield span._replace(start=whole + span.start)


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
    """Scratch holds one row, and `LANES` elements to spare."""
    rows, columns = shape
    powers = k.scratch(computed_in(x.dtype))

    def write(source: Pointer, target: Pointer) -> None:
        peak = _peak(k, source, columns)
        for span in _wide_spans(k, columns):
            # Memory is idle during this step, and is what the others wait for.
            for line in range(0, span.lanes, _LINE_BYTES // x.dtype.itemsize):
                (target + (span.start + line)).prefetch()
                (source + (stride + span.start + line)).prefetch()
            powers[Span(span.start, span.lanes)] = _power(source[span] - peak, x.dtype, is_log)
        total = _total(k, powers, columns, x.dtype, is_log)
        total = log1p(total) if is_log else total
        for span in k.spans(columns, k.target.lanes):
            target[span] = source[span] - peak - total if is_log else powers[span] * total

    for row in items(k, per_task, rows):
        write(x + row * stride, y + row * columns)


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
        for span in _wide_spans(k, height * columns):
            powers[Span(span.start, span.lanes)] = _power(shifted[span], x.dtype, is_log)
        for row in k.range(height):
            total = _total(k, powers + row * columns, columns, x.dtype, is_log, short)
            for at in [0] if short else k.range(0, columns, lanes):
                (sums + row * columns)[Span(at, lanes)] = total
        for span in k.spans(height * columns, k.target.lanes):
            result = shifted[span] - log1p(sums[span]) if is_log else powers[span] * sums[span]
            (y + first * columns)[span] = result
