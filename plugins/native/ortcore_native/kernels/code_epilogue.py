"""An epilogue that reads or writes narrow integers, for which most CPUs have no masks."""

from ortcore_native.kernels.elementwise import Expression, Walk, evaluate
from ortcore_native.language import Builder, DType, Pointer, Span, Value, minimum

# A longer expression is not written out for several registers.
_UNROLLED_STEPS = 6


def epilogue_of_codes(
    k: Builder,
    tensors: list[tuple[Pointer, Value]],
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    varies: tuple[bool, ...],
    dtype: DType,
) -> None:
    """As `elementwise.epilogue`. `varies` tells which inputs differ from row to row.

    It goes down one strip of columns at a time, so that their scales stay in registers. The last
    vector of a row overlaps the one before it.
    """
    address, stride, first_row, rows, column, columns = k.parameters
    (target, target_step), *inputs = tensors

    def fill(start: Value, lanes: int) -> None:
        def read(number: int, row: Value | int) -> Value:
            pointer, step = inputs[number]
            line = pointer + (first_row + row) * step
            return line[Span(column + start, lanes)] if walks[number] == "dense" else line[0]

        fixed = {n: read(n, 0) for n, differs in enumerate(varies) if not differs}
        for row in k.range(rows):
            tile = (Pointer.at(address, dtype) + (row * stride + start)).load(lanes)
            values = [fixed[n] if n in fixed else read(n, row) for n in range(len(inputs))]
            result = evaluate(k, expression, [tile, *values], Span(0, lanes))
            (target + ((first_row + row) * target_step + column + start)).store(result)

    wide = 32 if len(expression) <= _UNROLLED_STEPS else 16
    whole = columns & -wide
    for start in k.range(0, whole, wide):
        fill(start, wide)
    for has_vector in k.either(columns >= 8):
        lanes = 8 if has_vector else 1
        for start in k.range(whole, columns, lanes):
            fill(minimum(start, columns - lanes), lanes)
