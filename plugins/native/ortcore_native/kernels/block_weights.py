"""Weights of 2, 4 or 8 bits with a scale for each block: how they are laid out, and read.

A column's codes stay in 32-bit words, the first in the lowest bits. Words, scales and zero points
are each in panels of a few columns, so that a vector has a lane for each column.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ortcore.plugin import Array, release_pages
from ortcore_native.language import F32, I32, DType, Pointer, Value
from ortcore_native.runtime import memory
from ortcore_native.target import Target

# Columns of zeros are added up to a multiple of this, which every tile's width divides.
PADDED_COLUMNS = 64
# Columns are laid out in pieces of about this many elements, which fit a cache.
_PIECE = 2**16


def panel_columns(target: Target) -> int:
    return max(16, 2 * target.lanes)


def in_panels(columns: Array, width: int, dtype: DType, convert: Callable[[Array], Array]) -> Array:
    """`convert` takes some of the rows of `columns`, and gives a row of `dtype` for each."""
    count, length = len(columns), convert(columns[:1]).shape[1]
    padded = -(-count // PADDED_COLUMNS) * PADDED_COLUMNS
    packed = memory.aligned_empty([padded // width, length, width], dtype)
    whole = count // width
    step = max(_PIECE // (length * width), 1)
    for first in range(0, whole, step):
        piece = convert(columns[first * width : min(first + step, whole) * width])
        packed[:whole][first : first + step] = piece.reshape(-1, width, length).swapaxes(1, 2)
    packed[whole:] = 0
    if count % width:
        packed[whole, :, : count % width] = convert(columns[whole * width :]).T
    release_pages([columns])
    return packed


class Strip(NamedTuple):
    """`lanes` neighbouring columns of a panel that is `width` wide."""

    words: Pointer
    scales: Pointer
    # Floats, or int8 that count from the middle code. That is the zero point if there are none.
    zeros: Pointer | None
    lanes: int
    width: int
    bits: int

    def word(self, index: Value) -> Value:
        return (self.words + index * self.width).load(self.lanes)

    def scale(self, block: Value) -> Value:
        return (self.scales + block * self.width).load(self.lanes)

    def zero(self, block: Value) -> Value | None:
        """The zero point, less the middle code."""
        if self.zeros is None:
            return None
        found = (self.zeros + block * self.width).load(self.lanes)
        return found - 2 ** (self.bits - 1) if found.dtype == F32 else found.to(F32)

    def reader(self, index: Value, block: Value) -> Callable[[Value | int], Value]:
        """For one word: the weights that its codes stand for, by their place in the word."""
        word, scale, zero = self.word(index), self.scale(block), self.zero(block)
        if self.zeros is not None and self.zeros.dtype == F32:
            # Taking the middle code from a fraction would round it.
            zero = (self.zeros + block * self.width).load(self.lanes)
        else:
            # With their top bits flipped, the codes are signed and count from the middle.
            word = (word ^ sum(1 << top for top in range(self.bits - 1, 32, self.bits))).to(I32)

        def weights(field: Value | int) -> Value:
            above = 32 - self.bits * (field + 1)
            raised = word << (above.to(word.dtype) if isinstance(above, Value) else above)
            code = (raised >> (32 - self.bits)).to(I32).to(F32)
            return (code if zero is None else code - zero) * scale

        return weights


class Weights:
    """A kernel's view of the operand that `operators.block_weights` passes."""

    def __init__(self, operand: list[Any], bits: int) -> None:
        self._arrays: list[Any] = operand[:3]
        # For each column.
        self.words: Value = operand[3]
        self.blocks: Value = operand[4]
        self.bits, self.width = bits, panel_columns(self.words.code.target)

    def strips(self, column: Value, count: int, lanes: int) -> list[Strip]:
        """`count` vectors from `column`, which must be a multiple of their width."""
        within = column & (self.width - 1)

        def start(array: Pointer, length: Value, offset: int) -> Pointer:
            panels, rest = divmod(offset, self.width)
            first = array + ((column - within) * length + within)
            return first + (length * (panels * self.width) + rest)

        words, scales, zeros = self._arrays
        return [
            Strip(
                start(words, self.words, offset),
                start(scales, self.blocks, offset),
                zeros and start(zeros, self.blocks, offset),
                lanes,
                self.width,
                self.bits,
            )
            for offset in range(0, count * lanes, lanes)
        ]
