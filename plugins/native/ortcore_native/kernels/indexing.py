"""Reading and writing at indices that come from data. Each index is checked before it is used."""

from collections.abc import Iterator, Sequence

from ortcore_native.kernels.folds import Combine, items
from ortcore_native.language import I64, U64, Builder, Pointer, Span, Value, minimum, where


def _checked(k: Builder, index: Value, length: Value) -> Value:
    """An index, which may count from the end, as a position."""
    index = index.to(I64)
    position = where(index < 0, index + length, index)
    k.fail_if(position.to(U64) >= length.to(U64))
    return position


def _tuple_offset(k: Builder, indices: Pointer, axes: Sequence[Sequence[Value]]) -> Value:
    """`axes` has the length and the stride of each axis that the tuple indexes."""
    offsets = (_checked(k, indices[n], length) * stride for n, (length, stride) in enumerate(axes))
    return sum(offsets, k.constant(0))


def _copy_row(k: Builder, source: Pointer, target: Pointer, width: Value) -> None:
    lanes = k.target.vector_bytes // source.dtype.itemsize
    for is_wide in k.either(width >= lanes):
        if is_wide:
            # The last vector overlaps the one before it, which is quicker than a mask.
            for start in k.range(0, width - lanes, lanes):
                target[Span(start, lanes)] = source[Span(start, lanes)]
            target[Span(width - lanes, lanes)] = source[Span(width - lanes, lanes)]
        else:
            for at in k.range(width):
                target[at] = source[at]


def take_rows(
    k: Builder,
    x: Pointer,
    indices: Pointer,
    y: Pointer,
    axes: list[list[Value]],
    batch_strides: list[Value],
    shape: list[Value],
    per_task: Value,
    *,
    is_single: bool,
) -> None:
    """For each batch and each tuple of indices, copy a dense row, or if `is_single` one element."""
    (batches, count, width), (x_stride, indices_stride) = shape, batch_strides
    first, last = k.task_range[0] * per_task, minimum(k.task_range[1] * per_task, batches * count)
    for batch in k.range(first // count, (last + count - 1) // count):
        table, tuples, start = x + batch * x_stride, indices + batch * indices_stride, batch * count
        for item in k.range(where(first > start, first - start, 0), minimum(last - start, count)):
            source = table + _tuple_offset(k, tuples + item * len(axes), axes)
            if is_single:
                y[start + item] = source[0]
            else:
                _copy_row(k, source, y + (start + item) * width, width)


def put_rows(
    k: Builder,
    updates: Pointer,
    indices: Pointer,
    y: Pointer,
    axes: list[list[Value]],
    shape: list[Value],
    *,
    combine: Combine | None,
) -> None:
    """One task, so that updates of the same row apply in order."""
    count, width = shape
    for item in k.range(count):
        source = updates + item * width
        target = y + _tuple_offset(k, indices + item * len(axes), axes)
        if combine is None:
            _copy_row(k, source, target, width)
        else:
            for span in k.spans(width, k.target.lanes):
                target[span] = combine(target[span], source[span])


def _element_places(
    k: Builder,
    indices: Pointer,
    layout: Sequence[Sequence[Value]],
    per_task: Value,
) -> Iterator[tuple[Value, Value]]:
    """The position of each of this thread's indices, and the offset of the element that it names.

    `layout` has the indices' shape and strides; the data's strides, with 0 for the indexed axis;
    and that axis's length and stride. A task is some rows of indices.
    """
    (*leading, columns), own_strides, strides, axis = layout
    rows = k.constant(1)
    for size in leading:
        rows *= size
    for row in items(k, per_task, rows):
        start, line, rest = k.constant(0), indices, row
        for position in reversed(range(len(leading))):
            size = leading[position]
            index = rest % size if position else rest
            start, line = start + index * strides[position], line + index * own_strides[position]
            rest //= size
        for column in k.range(columns):
            offset = _tuple_offset(k, line + column * own_strides[-1], [axis])
            yield row * columns + column, start + column * strides[-1] + offset


def take_elements(
    k: Builder,
    x: Pointer,
    y: Pointer,
    indices: Pointer,
    layout: list[list[Value]],
    per_task: Value,
) -> None:
    for item, offset in _element_places(k, indices, layout, per_task):
        y[item] = x[offset]


def put_elements(
    k: Builder,
    updates: Pointer,
    y: Pointer,
    indices: Pointer,
    layout: list[list[Value]],
    per_task: Value,
    *,
    combine: Combine | None,
) -> None:
    for item, offset in _element_places(k, indices, layout, per_task):
        y[offset] = updates[item] if combine is None else combine(y[offset], updates[item])


def nonzero_positions(k: Builder, x: Pointer, size: Value, y: Pointer, count: Value) -> None:
    """Where the first `count` elements that are not zero lie, in one task."""
    at, found = k.variable(0), k.variable(0)
    with k.loop() as loop:
        loop.end_if((found.value >= count) | (at.value >= size))
        y[found.value] = at.value
        found.value += (x[at.value] != 0).to(I64)
        at.value += 1
    k.fail_if(found.value < count)
