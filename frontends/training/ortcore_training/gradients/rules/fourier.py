"""The discrete Fourier transform, whose adjoint is the opposite transform, scaled."""

from ortcore.plugin import Unsupported
from ortcore_training.gradients.table import Call, gradient_rule
from ortcore_training.gradients.tensor import Extent, Tensor, as_scalar


def _resized(x: Tensor, axis: int, size: Extent) -> Tensor:
    growth = size - x.size(axis)
    return x.op("Pad", [0, growth], None, [axis]) if growth else x


@gradient_rule("DFT")
def fourier(
    call: Call,
    dy: Tensor,
    x: Tensor,
    length: Tensor | None = None,
    along: Tensor | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Tensor:
    if inverse and onesided:
        raise Unsupported("it is a onesided inverse transform")
    if along is not None and along.constant is None:
        raise Unsupported("its axis is not constant", "shape")
    axis = -2 if along is None or along.constant is None else int(along.constant.item())
    size = x.size(axis)
    if length is not None:
        fixed = length.constant
        size = length.reshape([1]).cast_like(x.shape()) if fixed is None else int(fixed.item())
    spectrum = _resized(dy, axis, size) if onesided else dy
    dx = spectrum.op("DFT", None, along, inverse=1 - inverse)
    dx = dx / as_scalar(size, dx) if inverse else dx * as_scalar(size, dx)
    # A real signal has no imaginary part to differentiate by.
    return _resized(dx, axis, x.size(axis)).slice(-1, 0, x.size(-1))
