"""An epilogue for many short rows, such as an image's pixels."""

from collections.abc import Callable

from ortcore_native.kernels.elementwise import Expression, Walk, evaluate, map_row, reader
from ortcore_native.language import (
    Builder,
    DType,
    Pointer,
    Span,
    Value,
    concatenate,
    minimum,
    where,
)

# So many rows in step hide the latency of an activation.
_ROWS = 4


def narrow_epilogue(
    k: Builder,
    tensors: list[tuple[Pointer, Value | None]],
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    dtype: DType,
    lanes: int,
) -> None:
    """As `elementwise.epilogue`, but it takes a vector from each of several rows at once.

    A row stride of None is zero. The last rows and the last vector overlap those before them.
    """
    address, stride, first_row, rows, column, columns = k.parameters
    strided = [(x, k.constant(0) if step is None else step) for x, step in tensors]

    def lines(row: Value) -> list[Pointer]:
        """Of the target, the tile and the other inputs."""
        target, *inputs = (
            pointer + ((first_row + row) * step + (column if walk == "dense" else 0))
            for (pointer, step), walk in zip(strided, ("dense", *walks))
        )
        return [target, Pointer.at(address, dtype) + row * stride, *inputs]

    def readers(inputs: list[Pointer]) -> list[Callable[[Span], Value]]:
        return [reader(k, x, k.constant(0), walk) for x, walk in zip(inputs, ("dense", *walks))]

    with k.when((rows < _ROWS) | (columns < lanes)):
        for row in k.range(rows):
            target, *inputs = lines(row)
            room = where(strided[0][1] == columns, (rows - row) * columns, columns)
            map_row(k, expression, readers(inputs), target, columns, lanes, room)
        k.finish()
    for row in k.range(0, rows, _ROWS):
        group = [lines(minimum(row, rows - _ROWS) + n) for n in range(_ROWS)]
        reads = [readers(inputs) for _, *inputs in group]
        for start in k.range(0, columns, lanes):
            span = Span(minimum(start, columns - lanes), lanes)
            values = [concatenate([read(span).splat(lanes) for read in one]) for one in zip(*reads)]
            results = evaluate(k, expression, values, Span(0, _ROWS * lanes))
            for (target, *_), result in zip(group, results.split(_ROWS)):
                target[span] = result
