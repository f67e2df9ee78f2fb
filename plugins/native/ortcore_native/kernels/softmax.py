"""Softmax and its logarithm along rows. Both kernels give the same bits."""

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


def _peak(k: Builder, row: Pointer, columns: Value, short: int = 0) -> Value:
    """A NaN is skipped here, and reaches every result through the sum."""
    return fold(k, greatest_number, computed_in(row.dtype), columns, row.__getitem__, short)


def as_stored(x: Value, dtype: DType) -> Value:
    """Rounded as a float16 softmax's definition rounds its powers and their sum, but finite.

    ONNX's own float16 results depend on that.
    """
    return where(x < _HIGHEST_HALF, rounded_to(x, F16), x) if dtype == F16 else x


def _power(shifted: Value, dtype: DType, is_log: bool) -> Value:
    power = exp_of_nonpositive(shifted)
    return power if is_log else as_stored(power, dtype)


def ones_only(powers: Value) -> Value:
    return where(powers == 1, powers, 0)


def without_ones(powers: Value) -> Value:
    return where(powers == 1, 0, powers)


def _sum_less_one(k: Builder, powers: Pointer, columns: Value, short: int = 0) -> Value:
    """The largest term is 1. Summed apart from the small ones, it cannot swallow them."""

    def read(span: Span) -> Value:
        return powers[Span(span.start, span.lanes)]

    ones = fold(k, plus, powers.dtype, columns, lambda span: ones_only(read(span)), short)
    rest = fold(k, plus, powers.dtype, columns, lambda span: without_ones(read(span)), short)
    return rest + (ones - 1)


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

        def stored_powers(span: Span) -> Value:
            found = _power(source[span] - peak, x.dtype, is_log)
            powers[Span(span.start, span.lanes)] = found
            return found

        if is_log:
            for span in k.spans(columns, LANES):
                stored_powers(span)
            log_sum = log1p(_sum_less_one(k, powers, columns))
            for span in k.spans(columns, LANES):
                target[span] = source[span] - peak - log_sum
        else:
            inverse = 1 / as_stored(fold(k, plus, powers.dtype, columns, stored_powers), x.dtype)
            for span in k.spans(columns, LANES):
                target[span] = powers[span] * inverse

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
        for span in k.spans(height * columns, LANES):
            powers[Span(span.start, LANES)] = _power(shifted[span], x.dtype, is_log)
        for row in k.range(height):
            terms = powers + row * columns
            if is_log:
                total = _sum_less_one(k, terms, columns, short)
            else:
                total = fold(k, plus, terms.dtype, columns, terms.__getitem__, short)
                total = 1 / as_stored(total, x.dtype)
            for at in [0] if short else k.range(0, columns, lanes):
                (sums + row * columns)[Span(at, lanes)] = total
        for span in k.spans(height * columns, LANES):
            result = shifted[span] - log1p(sums[span]) if is_log else powers[span] * sums[span]
            (y + first * columns)[span] = result
