"""Formats that store four or eight values as one index into a codebook."""

import functools
import importlib.resources

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.gguf.blocks import block_format, scaled, unpacked


@functools.cache
def _codebook(name: str) -> Array:
    import tomllib

    text = importlib.resources.files("ortcore_numpy.gguf").joinpath("codebooks.toml").read_text()
    book = tomllib.loads(text)[name]
    digits = [list(map(int, row)) for row in book["rows"].split()]
    return np.array(book["levels"], np.float32)[np.array(digits)]


def _rows(name: str, indices: Array) -> Array:
    return _codebook(name)[indices].reshape(len(indices), -1)


def _signs(octets: Array) -> Array:
    return 1 - 2 * unpacked(octets, 1)


def _signs_with_parity(seven_bits: Array) -> Array:
    octets = seven_bits.astype(np.uint8)
    return _signs(octets | (np.bitwise_count(octets) & 1) << 7)


def _signed(b: Array, levels: Array, step: float, values: Array, signs: Array) -> Array:
    return scaled(scaled(b["d"], levels + 0.5) * step, values) * signs


@block_format("iq2_xxs", 256, d="1 f2", pairs="16 u4")
def iq2_xxs(b: Array) -> Array:
    indices, extra = unpacked(b["pairs"][:, 0::2], 8), b["pairs"][:, 1::2]
    signs = _signs_with_parity(unpacked(extra, 7))
    return _signed(b, extra >> 28, 0.25, _rows("iq2_xxs", indices), signs)


@block_format("iq2_xs", 256, d="1 f2", q="32 u2", scales="8 u1")
def iq2_xs(b: Array) -> Array:
    values, signs = _rows("iq2_xs", b["q"] & 511), _signs_with_parity(b["q"] >> 9)
    return _signed(b, unpacked(b["scales"], 4), 0.25, values, signs)


@block_format("iq2_s", 256, d="1 f2", q="32 u1", signs="32 u1", high="8 u1", scales="8 u1")
def iq2_s(b: Array) -> Array:
    values = _rows("iq2_s", b["q"] | unpacked(b["high"], 2) << 8)
    return _signed(b, unpacked(b["scales"], 4), 0.25, values, _signs(b["signs"]))


@block_format("iq3_xxs", 256, d="1 f2", q="64 u1", extra="8 u4")
def iq3_xxs(b: Array) -> Array:
    signs = _signs_with_parity(unpacked(b["extra"], 7))
    return _signed(b, b["extra"] >> 28, 0.5, _rows("iq3_xxs", b["q"]), signs)


@block_format("iq3_s", 256, d="1 f2", q="64 u1", high="8 u1", signs="32 u1", scales="4 u1")
def iq3_s(b: Array) -> Array:
    values = _rows("iq3_s", b["q"] | unpacked(b["high"], 1) << 8)
    return _signed(b, unpacked(b["scales"], 4), 2.0, values, _signs(b["signs"]))


def _shifted_ternary(d: Array, levels: Array, indices: Array, downward: Array) -> Array:
    values = _rows("iq1", indices)
    shifts = np.where(downward, -0.125, 0.125).repeat(values.shape[1] // downward.shape[1], 1)
    return scaled(scaled(d, 2 * levels + 1), values + shifts)


@block_format("iq1_s", 256, d="1 f2", q="32 u1", high="8 u2")
def iq1_s(b: Array) -> Array:
    indices = b["q"] | unpacked(b["high"], 3, count=4) << 8
    return _shifted_ternary(b["d"], b["high"] >> 12 & 7, indices, b["high"] >> 15)


@block_format("iq1_m", 256, q="32 u1", high="16 u1", scales="4 u2")
def iq1_m(b: Array) -> Array:
    """The block's float16 scale is spread over the top four bits of its four scale words."""
    nibbles = b["scales"] >> 12 << np.arange(0, 16, 4)
    d = nibbles.sum(1, keepdims=True).astype(np.uint16).view(np.float16)
    high, levels = unpacked(b["high"], 4), unpacked(b["scales"], 3, count=4)
    return _shifted_ternary(d, levels, b["q"] | (high & 7) << 8, high >> 3)
