"""Fourier transforms, windows and the mel filter bank."""

from collections.abc import Sequence

import numpy as np

from ortcore.plugin import Array, check_positive, check_shape, checked_axis, numpy_dtype
from ortcore_numpy.arrays import namespace, scalar, widened
from ortcore_numpy.sliding import slide
from ortcore_numpy.table import register


def _from_pairs(x: Array) -> Array:
    """A real or complex signal, from one whose last axis holds the parts of each number."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"the signal's shape must end in 1 or 2, but is {list(x.shape)}")
    parts = namespace(x).ascontiguousarray(widened(x))
    return (parts.view(np.result_type(parts.dtype, 1j)) if x.shape[-1] == 2 else parts)[..., 0]


def _to_pairs(y: Array, like: Array) -> Array:
    parts = [y.real, y.imag] if y.dtype.kind == "c" else [y]
    return namespace(y).stack(parts, -1).astype(like.dtype, copy=False)


def _forward(signal: Array, length: int, axis: int, onesided: int) -> Array:
    if onesided and signal.dtype.kind == "c":
        raise ValueError("a onesided transform needs a real signal")
    fft = namespace(signal).fft
    return (fft.rfft if onesided else fft.fft)(signal, length, axis)


@register("DFT", since=17, until=19)
def dft_17(
    x: Array, dft_length: Array | None = None, *, axis: int, inverse: int, onesided: int
) -> Array:
    signal, fft = _from_pairs(x), namespace(x).fft
    axis = checked_axis(axis, x.ndim)
    if axis == signal.ndim:
        raise ValueError("axis cannot be the last, which holds the parts of a complex number")
    size = x.shape[axis]
    length = 2 * (size - 1) if inverse and onesided else size
    length = length if dft_length is None else scalar(dft_length, "dft_length")
    check_positive(dft_length=length)
    if not inverse:
        return _to_pairs(_forward(signal, length, axis, onesided), x)
    if onesided and signal.dtype.kind != "c":
        raise ValueError("a onesided inverse transform needs a complex spectrum")
    return _to_pairs((fft.irfft if onesided else fft.ifft)(signal, length, axis), x)


@register("DFT", since=20)
def dft(
    x: Array,
    dft_length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    position = -2 if axis is None else scalar(axis, "axis")
    return dft_17(x, dft_length, axis=position, inverse=inverse, onesided=onesided)


@register("STFT", since=17)
def stft(
    x: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    x = x[..., None] if x.ndim == 2 else x  # PyTorch exports real signals without that axis.
    check_shape("signal", x, "batch", "length", "1 or 2")
    length = x.shape[1] if window is None else window.size
    length = length if frame_length is None else scalar(frame_length, "frame_length")
    step = scalar(frame_step, "frame_step")
    check_positive(frame_length=length, frame_step=step)
    frames = slide(x.shape[1:2], (length,), strides=(step,)).patches(_from_pairs(x)).swapaxes(1, 2)
    if window is not None:
        check_shape("window", window, length)
        frames = frames * widened(window)
    return _to_pairs(_forward(frames, length, 2, onesided), x)


def _cosine_sum(size: Array, terms: Sequence[float], periodic: int, datatype: int) -> Array:
    """The window whose value at the angle t is the sum of terms[k] * cos(k * t)."""
    count = scalar(size, "size")
    if count < 0:
        raise ValueError(f"size must be at least 0, not {count}")
    xp = namespace(size)
    angle = 2 * np.pi * xp.arange(count, dtype=np.float64) / (count if periodic else count - 1)
    window = xp.cos(xp.outer(angle, xp.arange(len(terms)))) @ xp.asarray(terms)
    return window.astype(numpy_dtype(datatype))


@register("HannWindow", since=17)
def hann_window(size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosine_sum(size, (0.5, -0.5), periodic, output_datatype)


@register("HammingWindow", since=17)
def hamming_window(
    size: Array,
    *,
    # Version 17's constants. Later versions pass their own defaults.
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Array:
    return _cosine_sum(size, (alpha, -beta), periodic, output_datatype)


@register("BlackmanWindow", since=17)
def blackman_window(size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosine_sum(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@register("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    output_datatype: int = 1,
) -> Array:
    """Triangles whose corners are evenly spaced in mels, each rounded down to a bin."""
    bands, length = scalar(num_mel_bins, "num_mel_bins"), scalar(dft_length, "dft_length")
    rate = scalar(sample_rate, "sample_rate")
    check_positive(num_mel_bins=bands, dft_length=length, sample_rate=rate)
    lower = float(scalar(lower_edge_hertz, "lower_edge_hertz"))
    upper = float(scalar(upper_edge_hertz, "upper_edge_hertz"))
    bins = np.arange(length // 2 + 1)[:, None]
    if not 0 <= lower <= upper or (length + 1) * upper // rate > len(bins):
        raise ValueError(f"the edges {lower} and {upper} must rise from 0 to half of sample_rate")
    # The mel scale is proportional to log(1 + hertz / 700).
    mels = np.linspace(np.log1p(lower / 700), np.log1p(upper / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = np.where(bins == peak, 1, np.maximum(slopes, 0))
    return namespace(num_mel_bins).asarray(weights.astype(numpy_dtype(output_datatype)))
