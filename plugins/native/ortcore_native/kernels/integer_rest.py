"""The products of the weights that are left out of the panels, lest a sum in 16 bits overflow.

They are listed for each group of columns, in the order of the inner axis. An entry is a uint32
with the weight in its lowest byte, then its column within the group, and then its row.
"""

from collections.abc import Iterator, Sequence

from ortcore_native.kernels.integer_tiles import GROUP, TASK_COLUMNS, TASK_ROWS, Product
from ortcore_native.kernels.transposing import transpose_tile
from ortcore_native.language import I8, I32, I64, U8, Builder, Pointer, Span, Value, dot

COLUMN_SHIFT = 8
ROW_SHIFT = COLUMN_SHIFT + GROUP.bit_length() - 1
MAX_ROWS = 2 ** (32 - ROW_SHIFT)
# With fewer of the left operand's rows, or fewer entries, it does not pay to transpose anything.
FEW_ROWS, _FEW_ENTRIES = 12, 16


def _groups(task: Product, first: Value) -> tuple[Value, Value]:
    return first // GROUP, (first + task.columns + GROUP - 1) // GROUP


def _entries(
    k: Builder, task: Product, first: Value, rest: Sequence[Pointer]
) -> Iterator[tuple[Value, Value, Value]]:
    """Each one's place on the inner axis, its column within the task, and its weight."""
    starts, entries = rest
    for group in k.range(*_groups(task, first)):
        for number in k.range(starts[group], starts[group + 1]):
            entry = entries[number].to(I64)
            column = (entry >> COLUMN_SHIFT & GROUP - 1) + (group * GROUP - first)
            yield entry >> ROW_SHIFT, column, entry.to(I8)


def add_one_by_one(k: Builder, task: Product, first: Value, rest: Sequence[Pointer]) -> None:
    """`first` is the task's column among the panels'. `rest` has the lists' starts and entries."""
    for position, column, weight in _entries(k, task, first, rest):
        factors, results = task.a + position, task.results + column
        for row in k.range(task.rows):
            results[row * TASK_COLUMNS] += factors[row * task.stride].to(I32) * weight.to(I32)


def _add_by_vectors(
    k: Builder, task: Product, depth: Value, first: Value, rest: Sequence[Pointer], room: Pointer
) -> None:
    """With both matrices transposed, so that one instruction takes an entry through many rows."""
    sums, words, lanes = room, room + TASK_ROWS * TASK_COLUMNS, k.target.lanes
    height, width = (task.rows + lanes - 1) & -lanes, k.constant(TASK_COLUMNS)
    transpose_tile(k, task.a.cast(I32), task.stride // 4, words, height, [depth // 4, task.rows])
    transpose_tile(k, task.results, width, sums, height, [task.columns, height])
    for position, column, weight in _entries(k, task, first, rest):
        word = weight.to(U8).to(I32) << (8 * (position & 3)).to(I32)
        weights, factors = word.splat(lanes).bits_as(I8), words + (position >> 2) * height
        for span in (Span(row, lanes) for row in k.range(0, height, lanes)):
            total = dot.ByteSum(1, (sums + column * height)[span])
            total.add(factors[span].bits_as(U8), weights)
            (sums + column * height)[span] = total.total()
    transpose_tile(k, sums, height, task.results, width, [height, task.columns])


def add_rest(
    k: Builder, task: Product, depth: Value, first: Value, rest: Sequence[Pointer], room: Pointer
) -> None:
    """As `add_one_by_one`. `room` is int32, for `TASK_ROWS` rows of results and of codes."""
    start, end = (rest[0][group] for group in _groups(task, first))
    is_many = (task.rows >= FEW_ROWS) & (end - start > _FEW_ENTRIES + depth // 32)
    for by_vectors in k.either(is_many & (task.stride % 4 == 0)):
        if by_vectors:
            _add_by_vectors(k, task, depth, first, rest, room)
        else:
            add_one_by_one(k, task, first, rest)
