"""Linear quantization to and from integers, with each rounding where ONNX defines it."""

import numpy as np

from ortcore.contract.errors import Declined
from ortcore.graph.nodes import numpy_dtype
from ortcore.kit.operands import along, extremes
from ortcore.kit.operator_rules import check_pair, parameter_axis, quantized_type
from ortcore.kit.tracing.expressions import FLOAT32, FLOAT64, Tensor, is_float, wide
from ortcore.kit.tracing.operators.table import register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import Ints


def _aligned(trace: Trace, parameter: Tensor, shape: Ints, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, in a form that broadcasts to a tensor of `shape`."""
    if (at := parameter_axis(parameter.shape, shape, axis, block_size)) is None:
        return trace.scalar(parameter)
    before, length, after = shape[:at], shape[at], shape[at + 1 :]
    if not block_size:
        return trace.reshaped(parameter, length, *[1] * len(after))
    blocks, repeats = parameter.shape[at], min(block_size, length)
    spaced = trace.reshaped(parameter, *before, blocks, 1, *after)
    repeated = spaced.broadcast_to((*before, blocks, repeats, *after))
    return trace.reshaped(repeated, *before, blocks * repeats, *after)[along(at, slice(length))]


def _parameters(
    trace: Trace, x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int
) -> list[Tensor]:
    if zero_point is None:
        zero_point = np.zeros((), np.uint8)
    else:
        check_pair(scale, zero_point)
    return [_aligned(trace, given, x.shape, axis, block_size) for given in (scale, zero_point)]


# `saturate` concerns only float8 and its kin, which are refused.
@register("QuantizeLinear")
def quantize(
    trace: Trace,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = quantized_type(zero_point, output_dtype)
    work = numpy_dtype(precision) if precision else scale.dtype
    if dtype.kind not in "iu" or work.itemsize == 1:
        raise Declined(f"the kernel does not quantize to {dtype} in {work}")
    work = work if is_float(work) else FLOAT64
    scale, zero_point = _parameters(trace, x, scale, zero_point, axis, block_size)
    ratio = trace.apply("{0} / {1}", trace.converted(x, work), trace.converted(scale, work))
    shifted = trace.apply("rint({0}) + W({1})", ratio, zero_point, dtype=wide(work))
    # NaN becomes the lowest value, as on the CPU.
    return trace.apply(
        "pick({0} > {1}, minimum({0}, {2}), {1})", shifted, *extremes(dtype), dtype=dtype
    )


@register("DequantizeLinear")
def dequantize(
    trace: Trace,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = numpy_dtype(output_dtype) if output_dtype else scale.dtype
    scale, zero_point = _parameters(trace, x, scale, zero_point, axis, block_size)
    return trace.apply("(float({0}) - float({1})) * {2}", x, zero_point, scale, dtype=dtype)


@register("DynamicQuantizeLinear")
def quantize_dynamically(trace: Trace, x: Tensor) -> tuple[Tensor, ...]:
    # As in ONNX Runtime, NaN is no part of the range.
    numbers, axes = (
        trace.apply("pick({0} == {0}, {0}, W(0))", x, dtype=FLOAT32),
        tuple(range(x.ndim)),
    )
    low, high = (
        trace.apply(
            f"{side.lower()}imum({{0}}, W(0))", trace.reduce(numbers, axes, side).reshape(())
        )
        for side in ("Min", "Max")
    )
    scale = trace.view(trace.apply("pick({0} == {1}, W(1), ({1} - {0}) / W(255))", low, high))
    zero_point = trace.view(quantize(trace, trace.apply("-{0}", low), scale))
    return quantize(trace, x, scale, zero_point), scale, zero_point
