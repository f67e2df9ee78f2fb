"""Formats that store each value as a code of its own, which is scaled and perhaps offset."""

import numpy as np

from ortcore.plugin import Array
from ortcore_numpy.gguf.blocks import block_format, scaled, unpacked

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# float4e2m1 doubled, and so used with half the scale.
_TWICE_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def _nibbles(b: Array) -> Array:
    return unpacked(b["q"], 4, 16)


def _five_bits(b: Array) -> Array:
    return _nibbles(b) | unpacked(b["high"], 1) << 4


@block_format("q1_0", 128, d="1 f2", q="16 u1")
def q1_0(b: Array) -> Array:
    return scaled(b["d"], 2 * unpacked(b["q"], 1) - 1)


@block_format("q2_0", 64, d="1 f2", q="16 u1")
def q2_0(b: Array) -> Array:
    return scaled(b["d"], unpacked(b["q"], 2) - 1)


@block_format("q4_0", 32, d="1 f2", q="16 u1")
def q4_0(b: Array) -> Array:
    return scaled(b["d"], _nibbles(b) - 8)


@block_format("q4_1", 32, d="1 f2", m="1 f2", q="16 u1")
def q4_1(b: Array) -> Array:
    return scaled(b["d"], _nibbles(b)) + b["m"]


@block_format("q5_0", 32, d="1 f2", high="4 u1", q="16 u1")
def q5_0(b: Array) -> Array:
    return scaled(b["d"], _five_bits(b) - 16)


@block_format("q5_1", 32, d="1 f2", m="1 f2", high="4 u1", q="16 u1")
def q5_1(b: Array) -> Array:
    return scaled(b["d"], _five_bits(b)) + b["m"]


@block_format("q8_0", 32, d="1 f2", q="32 i1")
@block_format("q8_1", 32, d="1 f2", sums="1 f2", q="32 i1")
@block_format("q8_k", 256, d="1 f4", q="256 i1", sums="16 i2")
def q8(b: Array) -> Array:
    return scaled(b["d"], b["q"])


def _with_minima(b: Array, scales: Array, minima: Array, codes: Array) -> Array:
    offsets = scaled(b["m"], minima).repeat(codes.shape[1] // minima.shape[1], 1)
    return scaled(scaled(b["d"], scales), codes) - offsets


@block_format("q2_k", 256, scales="16 u1", q="64 u1", d="1 f2", m="1 f2")
def q2_k(b: Array) -> Array:
    return _with_minima(b, b["scales"] & 15, b["scales"] >> 4, unpacked(b["q"], 2, 32))


@block_format("q3_k", 256, high="32 u1", q="64 u1", scales="8 u1", scales_high="4 u1", d="1 f2")
def q3_k(b: Array) -> Array:
    scales = unpacked(b["scales"], 4, 8) | unpacked(b["scales_high"], 2, 4) << 4
    codes = unpacked(b["q"], 2, 32) | unpacked(b["high"], 1, 32) << 2
    return scaled(scaled(b["d"], scales - 32), codes - 4)


def _six_bit_pairs(b: Array) -> tuple[Array, Array]:
    """Eight scales and eight minima. The last four of each borrow the first four's top bits."""
    scales, minima, rest = np.split(b["scales"], 3, 1)
    return (
        np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]),
    )


@block_format("q4_k", 256, d="1 f2", m="1 f2", scales="12 u1", q="128 u1")
def q4_k(b: Array) -> Array:
    return _with_minima(b, *_six_bit_pairs(b), unpacked(b["q"], 4, 32))


@block_format("q5_k", 256, d="1 f2", m="1 f2", scales="12 u1", high="32 u1", q="128 u1")
def q5_k(b: Array) -> Array:
    codes = unpacked(b["q"], 4, 32) | unpacked(b["high"], 1, 32) << 4
    return _with_minima(b, *_six_bit_pairs(b), codes)


@block_format("q6_k", 256, q="128 u1", high="64 u1", scales="16 i1", d="1 f2")
def q6_k(b: Array) -> Array:
    codes = unpacked(b["q"], 4, 64) | unpacked(b["high"], 2, 32) << 4
    return scaled(scaled(b["d"], b["scales"]), codes - 32)


@block_format("iq4_nl", 32, d="1 f2", q="16 u1")
def iq4_nl(b: Array) -> Array:
    return scaled(b["d"], _NONLINEAR[_nibbles(b)])


@block_format("iq4_xs", 256, d="1 f2", scales_high="1 u2", scales="4 u1", q="128 u1")
def iq4_xs(b: Array) -> Array:
    scales = unpacked(b["scales"], 4) | unpacked(b["scales_high"], 2) << 4
    return scaled(scaled(b["d"], scales - 32), _NONLINEAR[_nibbles(b)])


def _trits(octets: Array, count: int) -> Array:
    """A byte is a fraction of 256, whose base-3 digits surface as it is multiplied by 3."""
    shifted = octets[:, None, :] * 3 ** np.arange(count, dtype=np.uint8)[:, None]
    return (shifted.astype(np.int16) * 3 >> 8).reshape(len(octets), -1)


@block_format("tq1_0", 256, first="32 u1", second="16 u1", last="4 u1", d="1 f2")
def tq1_0(b: Array) -> Array:
    trits = np.hstack([_trits(b["first"], 5), _trits(b["second"], 5), _trits(b["last"], 4)])
    return scaled(b["d"], trits - 1)


@block_format("tq2_0", 256, q="64 u1", d="1 f2")
def tq2_0(b: Array) -> Array:
    return scaled(b["d"], unpacked(b["q"], 2, 32) - 1)


@block_format("mxfp4", 32, exponent="1 u1", q="16 u1")
def mxfp4(b: Array) -> Array:
    return scaled(np.ldexp(1.0, b["exponent"].astype(np.int32) - 128), _TWICE_FLOAT4[_nibbles(b)])


@block_format("nvfp4", 64, scales="4 u1", q="32 u1")
def nvfp4(b: Array) -> Array:
    """A scale is a float8e4m3 with no sign, and its NaN counts as zero."""
    code = b["scales"].astype(np.int32)
    exponent, mantissa = code >> 3 & 15, code & 7
    half = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 11)
    return scaled(np.where(code == 127, 0, half), _TWICE_FLOAT4[unpacked(b["q"], 4, 8)])
