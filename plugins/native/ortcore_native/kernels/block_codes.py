"""Block-quantized weights times activations that are quantized to int8 in the same blocks.

A block's products add up exactly, in integers. The blocks are then scaled and added in order, so no
tiling, thread count or batch changes a result's bits.
"""

from typing import Any

from ortcore_native.kernels.block_weights import Strip, Weights
from ortcore_native.kernels.integer_tiles import Task
from ortcore_native.language import (
    F32,
    I8,
    I32,
    U8,
    Builder,
    Pointer,
    Routine,
    Span,
    Value,
    dot,
    fma,
    maximum,
    minimum,
    rint,
    where,
)

# A block of activations is its codes, and then these words: its scale, the sum of its codes, and
# what the weights' middle code adds to its products, negated.
_SCALE, _SUM, _OFFSET = range(3)
TRAILER_BYTES = 16
# Of products that are written out in a row. Sixteen of 15 by 127 fit 16 bits.
_UNROLLED = 32
_PREFETCH_BYTES = 2048


def _is_signed(k: Builder, bits: int) -> bool:
    """Whether the CPU needs weights to count from the middle code."""
    return bits == 8 and dot.left_type(k.target) == I8


def quantize_rows(
    k: Builder,
    x: Pointer,
    stride: Value,
    inner: Value,
    records: Pointer,
    *,
    bits: int,
    block: int,
) -> None:
    """A task is a row. A block with NaN or infinity gets such a scale, which spoils its results."""
    blocks, lanes, fields = (inner + block - 1) // block, 16, 8 // bits
    # In the order in which a shift and a mask take four codes at a time from a word of weights.
    order = [
        word + byte * fields + field
        for word in range(0, lanes, 4 * fields)
        for field in range(fields)
        for byte in range(4)
    ]

    def quantize(source: Pointer, count: Value | None, record: Pointer) -> None:
        def read(at: Value) -> Value:
            return source[Span(at, lanes, None if count is None else count - at)]

        # As integers, magnitudes keep their order, and NaN is the largest.
        peaks = k.variable(k.constant(0, I32, lanes))
        for at in k.range(0, block, lanes):
            peaks.value = maximum(abs(read(at)).bits_as(I32), peaks.value)
        peak = peaks.value.reduce(maximum).bits_as(F32)
        sums = k.variable(k.constant(0, I32, lanes))
        for at in k.range(0, block, lanes):
            ratio = read(at) / peak
            codes = rint(where(ratio == ratio, ratio, 0.0) * 127.0).to(I32, in_range=True)
            (record + at).store(codes.to(I8).shuffle(order))
            sums.value += codes
        trailer, total = (record + block).cast(F32), sums.value.sum()
        trailer[_SCALE], trailer[_SUM] = peak / 127.0, total.to(F32)
        trailer.cast(I32)[_OFFSET] = total * (0 if _is_signed(k, bits) else -(2 ** (bits - 1)))

    for row in k.tasks():
        for number in k.range(blocks):
            source, count = x + (row * stride + number * block), inner - number * block
            record = records + (row * blocks + number) * (block + TRAILER_BYTES)
            for is_whole in k.either(count >= block):
                quantize(source, None if is_whole else minimum(count, block), record)


def _products(
    k: Builder, records: list[Pointer], strips: list[Strip], word: Value, length: int
) -> list[Value]:
    """For each row and strip, the sum of `length` products, from the weights' `word` on."""
    bits, lanes = strips[0].bits, strips[0].lanes
    # Whole bytes could overflow 16 bits, so their two halves are summed apart.
    is_halved = bits == 8 and dot.sums_pairs(k.target)
    halves = [(0, 15), (4, 15)] if is_halved else [(0, 2**bits - 1)]
    totals: list[Value] = []
    for low, mask in halves:
        sums = [[dot.ByteSum(_UNROLLED // 4) for _ in strips] for _ in records]
        for step in range(length // 4):
            index, field = divmod(step, 8 // bits)
            words = [strip.word(word + index) for strip in strips]
            codes = [(w >> (low + field * bits) & mask * 0x01010101).bits_as(U8) for w in words]
            codes = [c ^ 0x80 for c in codes] if _is_signed(k, bits) else codes
            for record, row in zip(records, sums):
                four = record.cast(I32)[step].splat(lanes).bits_as(I8)
                for code, total in zip(codes, row):
                    total.add(code, four)
        found = [total.total() << low for row in sums for total in row]
        totals = [a + b for a, b in zip(totals, found)] if totals else found
    return totals


def _block_sums(
    k: Builder, records: list[Pointer], strips: list[Strip], number: Value, block: int
) -> list[Value]:
    """For each row and strip, the sum of a block's products, less the middle code's share."""
    first, length = strips[0], min(block, _UNROLLED)
    offsets = [(record + block).cast(I32)[_OFFSET] for record in records]

    def products(at: Value) -> list[Value]:
        word = (number * block + at) >> (32 // first.bits).bit_length() - 1
        ahead = (first.words + word * first.width).cast(U8) + _PREFETCH_BYTES
        for line in range(0, length * first.bits // 8 * first.width, 64):
            (ahead + line).prefetch()
        return _products(k, [record + at for record in records], strips, word, length)

    starts = [offset.splat(first.lanes) for offset in offsets for _ in strips]
    if block == length:
        return [found + start for found, start in zip(products(k.constant(0)), starts)]
    sums = [k.variable(start) for start in starts]
    for at in k.range(0, block, length):
        for total, found in zip(sums, products(at)):
            total.value += found
    return [total.value for total in sums]


def by_codes(
    k: Builder,
    records: Pointer,
    operand: list[Any],
    shape: list[Value],
    finish: Routine,
    *,
    bits: int,
    block: int,
) -> None:
    """`records` are from `quantize_rows`."""
    weights, lanes = Weights(operand, bits), k.target.lanes
    vectors = weights.width // lanes if k.target.registers >= 32 else 2
    size = block + TRAILER_BYTES
    for task in (Task(k, number, shape, F32) for number in k.tasks()):
        for row, height, column in task.tiles(4, vectors * lanes):
            strips = weights.strips(task.column + column, vectors, lanes)
            starts = [records + (task.row + row + r) * weights.blocks * size for r in range(height)]
            cells = [(r, v) for r in range(height) for v in range(vectors)]
            # The totals stay in memory, since the integer sums need the registers.
            places = [task.at(row + r, column + v * lanes) for r, v in cells]
            for place in places:
                place.store(k.constant(0, F32, lanes))
            for number in k.range(weights.blocks):
                (strips[0].scales + (number + 16) * weights.width).prefetch()
                current = [start + number * size for start in starts]
                sums = _block_sums(k, current, strips, number, block)
                factors = [(strip.scale(number), strip.zero(number)) for strip in strips]
                for (r, v), whole, place in zip(cells, sums, places):
                    (scale, zero), trailer = factors[v], (current[r] + block).cast(F32)
                    value = whole.to(F32)
                    if zero is not None:
                        value = fma(-zero, trailer[_SUM], value)
                    place.store(fma(value, scale * trailer[_SCALE], place.load(lanes)))
        task.finish(finish)
