"""DFT and STFT, for lengths that are fixed, short and made of small factors."""

import numpy as np

from ortcore.plugin import Array, Unsupported
from ortcore_native.kernels import fourier
from ortcore_native.language import F64, I64, DType, computed_in
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import FLOATS, lowers
from ortcore_native.lowering.tensors import Constant, Tensor, View, merged_axes
from ortcore_native.operators.elementwise import of_one_type
from ortcore_native.operators.generators import whole_number
from ortcore_native.operators.movement import product

# Longer signals seldom come in batches, and the kernel's vectors are across the batch.
_MAX_LENGTH = 8192
_MAX_RADIX = 31


def _fixed(size: Dim, name: str) -> int:
    if not isinstance(size, int):
        raise Unsupported(f"its {name} is not fixed", "shape")
    return size


def _checked_length(length: Dim) -> int:
    length = _fixed(length, "length")
    if length < 1:
        raise ValueError("its length must be positive")
    if length > _MAX_LENGTH:
        raise Unsupported(f"its length is above {_MAX_LENGTH}", "shape")
    return length


def _parts(p: Program, x: Tensor) -> Dim:
    if x.rank < 2:
        raise ValueError("the signal must have two axes or more")
    parts = x.shape[-1]
    p.require(sizes.less(0, parts) * sizes.less(parts, 3), "the signal's shape must end in 1 or 2")
    return parts


def _radices(length: int) -> list[int]:
    found = []
    for radix in (4, 2, *range(3, _MAX_RADIX + 1, 2)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    if length > 1:
        raise Unsupported(f"its length has a prime factor above {_MAX_RADIX}", "shape")
    return found


def _roots(length: int, dtype: DType) -> Array:
    """The powers of exp(-2 pi i / length), as pairs. Those on an axis are exact."""
    quarters, rest = np.divmod(4 * np.arange(length), length)
    roots = np.exp(-0.5j * np.pi * rest / length) * np.array([1, -1j, -1, 1j])[quarters]
    return np.stack([roots.real, roots.imag], -1).astype(dtype)


def _transform(
    p: Program, x: View, y: View, length: int, window: View | None = None, *, is_inverse: bool
) -> None:
    """Along the axis before the last. A signal is cut or padded with zeros to `length`."""
    # In float32, a weak bin of a steady frame can round to exactly zero, and a model that takes
    # its phase as atan(imaginary / real), as Kokoro does, would get NaN.
    dtype = computed_in(x.dtype) if is_inverse else F64
    tables = Constant.of(_radices(length), I64), Constant.of(_roots(length, dtype))
    batch, (x_strides, y_strides) = merged_axes(x.shape[:-2], x.strides, y.strides)
    lanes = fourier.signals_per_task(p.target, dtype)
    p.launch(
        fourier.transform,
        batch,
        (x, [*x_strides, *x.strides[-2:]]),
        (y, [*y_strides, *y.strides[-2:]]),
        window,
        [sizes.minimum(x.shape[-2], length), length, y.shape[-2]],
        x.shape[-1],
        *map(p.view, tables),
        tasks=sizes.ceil_div(product(batch), lanes),
        work=product(batch) * length * 32,
        scratch=4 * length * lanes * dtype.itemsize,
        gives_real=y.shape[-1] == 1,
        is_inverse=is_inverse,
    )


def _bins(p: Program, length: int, parts: Dim, onesided: int) -> int:
    if onesided:
        p.same(parts, 1, "a onesided transform needs a real signal")
    return length // 2 + 1 if onesided else length


@lowers("DFT", since=17, until=19, types=FLOATS)
def dft_17(
    p: Program,
    x: Tensor,
    dft_length: Tensor | None = None,
    *,
    axis: int,
    inverse: int,
    onesided: int,
) -> Tensor:
    parts, axis, gives_real = _parts(p, x), x.axis(axis), bool(inverse and onesided)
    if axis == x.rank - 1:
        raise ValueError("axis cannot be the last, which holds the parts of a complex number")
    if gives_real:
        p.same(parts, 2, "a onesided inverse transform needs a complex spectrum")
    usual = 2 * (x.shape[axis] - 1) if gives_real else x.shape[axis]
    length = _checked_length(usual if dft_length is None else whole_number(p, dft_length))
    shape = [*x.shape[:-1], 1 if gives_real else 2]
    shape[axis] = length if inverse else _bins(p, length, parts, onesided)
    y = p.new(shape, x.dtype)
    order = [*range(axis), *range(axis + 1, x.rank - 1), axis, x.rank - 1]
    source, target = (view.transposed(order) for view in (p.view(x), y))
    _transform(p, source, target, length, is_inverse=bool(inverse))
    return y


@lowers("DFT", since=20, types=FLOATS)
def dft(
    p: Program,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    position = -2 if axis is None else _fixed(whole_number(p, axis), "axis")
    return dft_17(p, x, dft_length, axis=position, inverse=inverse, onesided=onesided)


@lowers("STFT", since=17, types=FLOATS)
def stft(
    p: Program,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if x.rank not in (2, 3):
        raise ValueError("the signal must have two or three axes")
    # PyTorch exports real signals without the last axis.
    signal = p.view(p.reshape(x, (*x.shape, 1)) if x.rank == 2 else x)
    (batch, samples, _), parts = signal.shape, _parts(p, signal)
    given = samples if frame_length is None else whole_number(p, frame_length)
    if window is not None:
        of_one_type(x, window)
        p.same(window.rank, 1, "its window is not a vector")
        reason = "its window is not as long as a frame"
        given = window.size if frame_length is None else p.same(given, window.size, reason)
    length, step = _checked_length(given), whole_number(p, frame_step)
    p.require(sizes.less(0, step), "frame_step must be positive")
    spare = p.natural(samples - length, "the signal is shorter than a frame")
    count = sizes.sealed(spare // step, is_natural=True) + 1
    by_signal, by_sample, by_part = signal.strides
    strides = by_signal, sizes.minimum(step, samples) * by_sample, by_sample, by_part
    frames = signal.restrided((batch, count, length, parts), strides)
    y = p.new((batch, count, _bins(p, length, parts, onesided), 2), x.dtype)
    _transform(p, frames, y, length, None if window is None else p.packed(window), is_inverse=False)
    return y
