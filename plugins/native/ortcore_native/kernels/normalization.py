"""Layer and RMS normalization of rows. The variance is the mean of the squared deviations."""

from ortcore_native.kernels.elementwise import Expression, Walk
from ortcore_native.kernels.folds import LANES, Operands, fold, items, line_reader, plus
from ortcore_native.language import Builder, DType, Pointer, Span, Value, sqrt


def normalize(
    k: Builder,
    operands: Operands,
    shape: list[Value],
    per_task: Value,
    epsilon: Value,
    affine: list[Pointer | None],
    outputs: list[Pointer | None],
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    dtype: DType,
    is_centred: bool,
) -> None:
    """Computes in `dtype`. An input that is not a plain dense row is first evaluated into scratch.

    `affine` is the scale and the bias. `outputs` are the result, each row's mean and inverse
    deviation, and the input's values. Any of these may be None.
    """
    (rows, columns), (scale, bias), (y, means, inverses, copy) = shape, affine, outputs
    count = columns.to(dtype)

    def input_row(row: Value) -> Pointer:
        lines = [(x + row * steps[0], steps[1]) for x, steps in operands]
        if not expression and walks == ("dense",) and copy is None:
            return lines[0][0]
        read, staged = line_reader(k, lines, expression, walks), k.scratch(dtype)
        for span in k.spans(columns, k.target.lanes):
            values = read(span)
            staged[Span(span.start, span.lanes)] = values.to(dtype)
            if copy is not None:
                (copy + row * columns)[span] = values
        return staged

    def write(row: Value) -> None:
        x, mean = input_row(row), k.constant(0, dtype)
        if is_centred:
            mean = fold(k, plus, dtype, columns, lambda span: x[span].to(dtype)) / count

        def squares(span: Span) -> Value:
            deviations = x[span].to(dtype) - mean
            return deviations * deviations

        inverse = 1 / sqrt(fold(k, plus, dtype, columns, squares) / count + epsilon.to(dtype))
        for statistics, value in ((means, mean), (inverses, inverse)):
            if statistics is not None:
                statistics[row] = value
        if y is None:
            return
        for span in k.spans(columns, LANES):
            result = (x[span].to(dtype) - mean) * inverse
            result = result if scale is None else result * scale[span].to(dtype)
            result = result if bias is None else result + bias[span].to(dtype)
            (y + row * columns)[span] = result

    for row in items(k, per_task, rows):
        write(row)
