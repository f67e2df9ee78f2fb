"""Elementwise chains and copies whose operands are dense down the target's columns.

A task turns one tile of such an operand, in blocks that are transposed in registers.
"""

from ortcore_native.kernels.elementwise import Expression, Walk, map_row, matrix_starts, reader
from ortcore_native.language import Builder, Pointer, Value, concatenate, minimum
from ortcore_native.language.types import bits_type

# A tile has at most the square of this many elements.
TILE_SIDE = 64
TILE_BYTES = 8 * TILE_SIDE**2
# Shuffles are cheapest within each part of a register that has this many bytes.
_PART_BYTES = 16
# Pixels of up to this many channels fill no block, and are shuffled in another way.
MAX_CHANNELS = 4


def _interleaved(a: Value, b: Value, side: int, first: int) -> Value:
    """In each part of `side` lanes: half of them from `first` on, from `a` and `b` in turn."""
    lanes = [part + first + n for part in range(0, a.lanes, side) for n in range(side // 2)]
    return a.shuffle([lane + offset for lane in lanes for offset in (0, a.lanes)], b)


def _transposed_parts(vectors: list[Value]) -> list[Value]:
    side = len(vectors)
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors, vectors[side // 2 :])
        vectors = [_interleaved(a, b, side, first) for a, b in pairs for first in (0, side // 2)]
    return vectors


def transpose_tile(
    k: Builder, source: Pointer, across: Value, target: Pointer, down: Value, tile: list[Value]
) -> None:
    """target[row * down + column] = source[column * across + row]."""
    rows, columns = tile
    height = _PART_BYTES // source.dtype.itemsize
    # Narrow types fill their blocks sooner with one part.
    width = height if height > 4 else k.target.vector_bytes // source.dtype.itemsize
    whole_rows, whole_columns = rows - rows % height, columns - columns % width
    for row in k.range(0, whole_rows, height):
        for column in k.range(0, whole_columns, width):
            loaded = [(source + ((column + n) * across + row)).load(height) for n in range(width)]
            vectors = [concatenate(loaded[n::height]) for n in range(height)]
            for n, vector in enumerate(_transposed_parts(vectors)):
                (target + ((row + n) * down + column)).store(vector)
    # Along each edge, the inner loop is the long one.
    for row in k.range(whole_rows, rows):
        for column in k.range(whole_columns):
            target[row * down + column] = source[column * across + row]
    for column in k.range(whole_columns, columns):
        for row in k.range(rows):
            target[row * down + column] = source[column * across + row]


def _split_pixels(
    k: Builder, source: Pointer, target: Pointer, down: Value, pixels: Value, channels: int
) -> None:
    """target[channel * down + pixel] = source[pixel * channels + channel]."""
    lanes = k.target.vector_bytes // source.dtype.itemsize
    whole = pixels - pixels % lanes
    for width, bounds in ((lanes, (0, whole)), (1, (whole, pixels))):
        for pixel in k.range(*bounds, width):
            mixed = (source + pixel * channels).load(width * channels)
            for channel in range(channels):
                plane = mixed.shuffle(range(channel, mixed.lanes, channels))
                (target + (channel * down + pixel)).store(plane)


def _join_pixels(
    k: Builder, source: Pointer, across: Value, target: Pointer, pixels: Value, channels: int
) -> None:
    """target[pixel * channels + channel] = source[channel * across + pixel]."""
    lanes = k.target.vector_bytes // source.dtype.itemsize
    whole = pixels - pixels % lanes
    for width, bounds in ((lanes, (0, whole)), (1, (whole, pixels))):
        for pixel in k.range(*bounds, width):
            planes = [(source + (n * across + pixel)).load(width) for n in range(channels)]
            joined = concatenate([planes[n % channels] for n in range(MAX_CHANNELS)])
            order = [n * width + lane for lane in range(width) for n in range(channels)]
            (target + pixel * channels).store(joined.shuffle(order))


def transposing(
    k: Builder,
    shape: list[Value],
    largest_tile: list[Value],
    tensors: list[tuple[Pointer, list[Value]]],
    *,
    expression: Expression,
    walks: tuple[Walk, ...],
    turned: tuple[int, ...],
    lanes: int,
    splits: int,
    joins: int,
) -> None:
    """As `elementwise`. The tensors at the positions `turned` are dense down the columns.

    Each of those takes `TILE_BYTES` of scratch memory, unless it is only copied.

    Args:
        splits: zero, or the few rows that there are, which those tensors interleave with no gaps.
        joins: zero, or the few columns that there are, which the target holds with no gaps.
    """

    def turn(
        source: Pointer, step: Value, target: Pointer, pitch: Value, tile: list[Value]
    ) -> None:
        source, target = (pointer.cast(bits_type(source.dtype)) for pointer in (source, target))
        if splits:
            _split_pixels(k, source, target, pitch, tile[1], splits)
        elif joins:
            _join_pixels(k, source, step, target, tile[0], joins)
        else:
            transpose_tile(k, source, step, target, pitch, tile)

    *batch, rows, columns = shape
    height, width = largest_tile
    down, across = (rows + height - 1) // height, (columns + width - 1) // width
    for task in k.tasks():
        row, column = task // across % down * height, task % across * width
        tile = [minimum(rows - row, height), minimum(columns - column, width)]
        starts = matrix_starts(task // across // down, batch, tensors)
        places = [
            (start + (row * strides[-2] + column * strides[-1]), strides[-2], strides[-1])
            for start, (_, strides) in zip(starts, tensors)
        ]
        if not expression:
            (target, target_stride, _), (source, _, step) = places
            turn(source, step, target, target_stride, tile)
            continue
        for slot, position in enumerate(turned):
            source, _, step = places[position]
            staged = (k.scratch() + slot * TILE_BYTES).cast(source.dtype)
            turn(source, step, staged, tile[1], tile)
            places[position] = staged, tile[1], k.constant(1)
        for line in k.range(tile[0]):
            (target, _), *inputs = ((start + line * stride, step) for start, stride, step in places)
            readers = [reader(k, *operand, walk) for operand, walk in zip(inputs, walks)]
            map_row(k, expression, readers, target, tile[1], lanes)
