"""DequantizeLinear, and ONNX Runtime's own names for it and for QuantizeLinear."""

from ortcore_training.gradients.table import MICROSOFT, definition
from ortcore_training.gradients.tensor import Tensor, arange


def for_each_element(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, in a shape that broadcasts to that of `x`."""
    if block_size:
        return parameter.op("Gather", arange(x.graph, x.size(axis)) // block_size, axis=axis)
    if parameter.dims in ((), (1,)):
        return parameter.reshape([])
    return parameter.unsqueeze(*range(1, x.rank - axis % x.rank))


@definition("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int, block_size: int, **_: int
) -> Tensor:
    codes = x.cast_like(scale)
    if zero is not None:
        codes = codes - for_each_element(zero.cast_like(scale), x, axis, block_size)
    return codes * for_each_element(scale, x, axis, block_size)


@definition("QuantizeLinear", domain=MICROSOFT)
def standard_quantize(x: Tensor, *parameters: Tensor, axis: int = 1) -> Tensor:
    return x.op("QuantizeLinear", *parameters, axis=axis)


@definition("DequantizeLinear", domain=MICROSOFT)
def standard_dequantize(x: Tensor, *parameters: Tensor, axis: int = 1) -> Tensor:
    return x.op("DequantizeLinear", *parameters, axis=axis)
