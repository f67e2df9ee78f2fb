"""Finding the positions of the greatest or the least elements."""

from ortcore_native.kernels.folds import LANES, TASK_COLUMNS, fold, greatest, items, least, share
from ortcore_native.language import (
    F64,
    I32,
    I64,
    U64,
    Builder,
    Pointer,
    Span,
    Value,
    computed_in,
    maximum,
    minimum,
    where,
)

_HIGHEST = 2**63 - 1


def _beats(new: Value, best: Value, is_greatest: bool) -> Value:
    """NaN beats every number."""
    return (new > best if is_greatest else new < best) | ((new != new) & (best == best))


def _scan(
    k: Builder, x: Pointer, span: Span, length: Value, step: Value, is_greatest: bool, is_last: bool
) -> Value:
    """Where the extreme is in each lane, among `length` vectors that lie `step` apart."""
    start = length - 1 if is_last else k.constant(0)
    best, position = k.variable((x + start * step)[span]), k.variable(start.splat(span.lanes))
    for count in k.range(1, length):
        at = start - count if is_last else count
        new = (x + at * step)[span]
        is_better = _beats(new, best.value, is_greatest)
        best.value = where(is_better, new, best.value)
        position.value = where(is_better, at, position.value)
    return position.value


def _is_hit(values: Value, extreme: Value) -> Value:
    return (values == extreme) | (values != values)


def _search(k: Builder, row: Pointer, length: Value, wanted: Value, is_last: bool) -> Value:
    """The start of the first or last whole vector that holds `wanted` or NaN."""
    skipped = k.variable(0)

    def start() -> Value:
        clamped = minimum(skipped.value, length - LANES)
        return length - LANES - clamped if is_last else clamped

    with k.loop() as loop:
        values = row[Span(start(), LANES)]
        loop.end_if(_is_hit(values, wanted).any() | (skipped.value >= length))
        skipped.value += LANES
    return start()


def extreme_in_rows(
    k: Builder,
    x: Pointer,
    stride: Value,
    y: Pointer,
    shape: list[Value],
    per_task: Value,
    *,
    is_greatest: bool,
    is_last: bool,
    short: int,
) -> None:
    """The rows must not be empty."""
    (rows, length), combine = shape, greatest if is_greatest else least
    for row in items(k, per_task, rows):
        source, start = x + row * stride, k.variable(0)
        extreme = fold(k, combine, computed_in(x.dtype), length, source.__getitem__, short)
        if not short:
            with k.when(length > LANES):
                start.value = _search(k, source, length, extreme, is_last)
        span = Span(start.value, short or LANES, minimum(length, LANES))
        is_found = span.masked(_is_hit(source[span], extreme), False)
        lanes = where(is_found, k.constant(range(span.lanes), I32), 0 if is_last else LANES)
        y[row] = start.value + lanes.reduce(maximum if is_last else minimum).to(I64)


def extreme_in_columns(
    k: Builder,
    x: Pointer,
    y: Pointer,
    shape: list[Value],
    per_task: Value,
    *,
    is_greatest: bool,
    is_last: bool,
) -> None:
    """The columns must not be empty."""
    matrices, length, columns = shape
    strips = (columns + TASK_COLUMNS - 1) // TASK_COLUMNS
    for task in k.tasks():
        column = task % strips * TASK_COLUMNS
        for matrix in share(k, task // strips, per_task, matrices):
            source = x + (matrix * length * columns + column)
            for span in k.spans(minimum(columns - column, TASK_COLUMNS), LANES):
                found = _scan(k, source, span, length, columns, is_greatest, is_last)
                (y + (matrix * columns + column))[span] = found


def sort_key(x: Value, is_greatest: bool) -> Value:
    """An int64 that is lower for a better element. NaN is the worst, and the zeros are equal."""
    if x.dtype.kind != "f":
        key = (x ^ 2**63 if x.dtype == U64 else x).to(I64)
        return ~key if is_greatest else key
    bits = (x.to(F64) + 0.0).bits_as(I64)
    key = bits ^ (bits >> 63 & _HIGHEST)
    return where(x != x, _HIGHEST, ~key if is_greatest else key)


class Heap:
    """Keys and their positions, with the worst at the root. Of equal keys, the later is worse."""

    def __init__(self, k: Builder, keys: Pointer, positions: Pointer) -> None:
        self.k, self.keys, self.positions = k, keys, positions

    def _is_worse(self, at: Value, key: Value, position: Value) -> Value:
        own = self.keys[at]
        return (own > key) | ((own == key) & (self.positions[at] > position))

    def sink(self, start: Value, size: Value, key: Value, position: Value) -> None:
        """Put an entry in place of the one at `start`, and restore the order below that."""
        keys, positions, hole = self.keys, self.positions, self.k.variable(start)
        with self.k.loop() as loop:
            left = 2 * hole.value + 1
            loop.end_if(left >= size)
            right = minimum(left + 1, size - 1)
            child = where(self._is_worse(right, keys[left], positions[left]), right, left)
            loop.end_if(~self._is_worse(child, key, position))
            keys[hole.value], positions[hole.value] = keys[child], positions[child]
            hole.value = child
        keys[hole.value], positions[hole.value] = key, position

    def sort(self, size: Value) -> None:
        """Leaves the best position first."""
        for taken in self.k.range(1, size):
            end = size - taken
            key, position = self.keys[end], self.positions[end]
            self.positions[end] = self.positions[0]
            self.sink(self.k.constant(0), end, key, position)


def top(
    k: Builder,
    x: Pointer,
    stride: Value,
    outputs: list[Pointer],
    shape: list[Value],
    per_task: Value,
    *,
    is_greatest: bool,
) -> None:
    """Each row's best `count` values and their positions, in order. Scratch holds as many keys.

    `count` is at least 1, and at most the rows' length.
    """
    (values, positions), (rows, length, count) = outputs, shape
    for row in items(k, per_task, rows):
        source, heap = x + row * stride, Heap(k, k.scratch(I64), positions + row * count)
        for built in k.range(count):
            at = count - 1 - built
            heap.sink(at, count, sort_key(source[at], is_greatest), at)
        for start in k.range(count, length, LANES):
            is_promising = k.variable(start + LANES > length)
            with k.when(~is_promising.value):
                found, worst = source[Span(start, LANES)], source[heap.positions[0]]
                is_promising.value = (~(found <= worst if is_greatest else found >= worst)).any()
            with k.when(is_promising.value):
                for at in k.range(start, minimum(start + LANES, length)):
                    key = sort_key(source[at], is_greatest)
                    with k.when(key < heap.keys[0]):
                        heap.sink(k.constant(0), count, key, at)
        heap.sort(count)
        for at in k.range(count):
            values[row * count + at] = source[heap.positions[at]]
