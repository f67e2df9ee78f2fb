"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Unsupported, Window, dims
from ortcore_openvino.building import shapes
from ortcore_openvino.building.tensor import Tensor, op
from ortcore_openvino.lowerings.padding import padded_with
from ortcore_openvino.lowerings.windows import CHECK_WINDOW, window_attributes, with_bias
from ortcore_openvino.table import FLOATS, all_of, lowers

_CHANNEL_BLOCK = 16


def _check_filter(node: ir.Node) -> str | None:
    sizes = dims(node.inputs[3 if node.op_type == "QLinearConv" else 1])
    return "the shape of its filter is not fixed" if sizes and not all(sizes) else None


CHECK_CONVOLUTION = all_of(CHECK_WINDOW, _check_filter)


def _grouped(w: Tensor, group: int, kernel_shape: Sequence[int] | None) -> Tensor:
    sizes = [size or 0 for size in w.dims]
    if group < 1 or sizes[0] % group or list(kernel_shape or sizes[2:]) != sizes[2:]:
        raise Unsupported("its filter does not match `group` or `kernel_shape`")
    return w if group == 1 else shapes.reshape(w, [group, sizes[0] // group, *sizes[1:]])


def _convolve(name: str, x: Tensor, w: Tensor, is_lone: bool, **attributes: Any) -> Tensor:
    """If `is_lone`, the one output channel is computed twice, and the copy is dropped."""
    if not is_lone:
        return op(name, x, w, **attributes)
    outputs_axis = 0 if name == "Convolution" else 1
    return shapes.part(op(name, x, shapes.concat([w, w], outputs_axis), **attributes), 1, 0, 1)


@lowers("Conv", types=FLOATS, check=CHECK_CONVOLUTION)
def convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    found = Window.of(x.dims[2:], w.dims[2:], **geometry)
    # OpenVINO's kernel for a lone channel errs with padding and with dilations.
    is_lone = w.dims[:2] == (1, 1)
    if any(max(sides) >= span for *sides, span in zip(found.before, found.after, found.spans)):
        # Its kernels crash on a window that holds only padding.
        x = padded_with(x, [0, 0, *found.before], [0, 0, *found.after], x.constant(0))
        found = found.unpadded()
    x, w = with_channels(x, (w.dims[1] or 0) * group), _grouped(w, group, kernel_shape)
    if group == 1 and max(found.kernel) == 1 and max(found.strides) > 1:
        # OpenVINO would move the strides of a plain one to the nodes before it, past any padding.
        w = shapes.unsqueeze(w, 0)
    name = "Convolution" if w.rank == x.rank else "GroupConvolution"
    return with_bias(_convolve(name, x, w, is_lone, **window_attributes(found)), bias)


def with_channels(x: Tensor, channels: int) -> Tensor:
    """`x`, with the number of channels stated: OpenVINO's kernels need it to compile."""
    if x.dims[1] is not None:
        return x
    return shapes.reshape(x, [0, channels, *[0] * (x.rank - 2)], zero_copies=True)


def _check_output_size(node: ir.Node) -> str | None:
    if "output_shape" in node.attributes and None in (dims(node.inputs[0]) or ())[2:]:
        return "`output_shape` needs an input of fixed size"
    return None


@lowers("ConvTranspose", types=FLOATS, check=all_of(CHECK_CONVOLUTION, _check_output_size))
def transposed_convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    kernel_shape: Sequence[int] | None = None,
    **geometry: Any,
) -> Tensor:
    found = Window.transposed(x.dims[2:], w.dims[2:], **geometry)
    before, after = found.before, found.after
    attributes = window_attributes(found.with_pads([(max(b, 0), max(a, 0)) for b, a in found.pads]))
    name = "ConvolutionBackpropData" if group == 1 else "GroupConvolutionBackpropData"
    x, w = with_channels(x, w.dims[0] or 0), _grouped(w, group, kernel_shape)
    if (x.dims[1] or 0) % _CHANNEL_BLOCK:
        # The kernel reads whole blocks, whose spare channels may hold NaN. A copy clears them, and
        # keeps its layout, which is ambiguous for one channel, from the input's other readers.
        x = shapes.rearranged("Roll", x, 0, 0)
    # The readers of its result would mistake that layout too.
    is_lone = (group, w.dims[1]) == (1, 1) and None in x.dims
    result = _convolve(name, x, w, is_lone, output_padding=[0] * len(before), **attributes)
    if min(*before, *after) < 0:  # Beyond the positions that any input reaches.
        first, last = ([0, 0, *(max(-amount, 0) for amount in side)] for side in (before, after))
        result = padded_with(result, first, last, x.constant(0))
    return with_bias(result, bias)
