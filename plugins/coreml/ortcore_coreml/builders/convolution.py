"""Convolutions over one to three axes."""

from collections.abc import Sequence
from typing import Any

from ortcore.plugin import Unsupported, Window
from ortcore_coreml.builders.activations import fused_activation
from ortcore_coreml.builders.slicing import pad_with
from ortcore_coreml.builders.table import FLOATS, MICROSOFT, builder, refuse_if
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.tensor import Tensor, op

Ints = Sequence[int] | None


def window_over(
    x: Tensor, kernel: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Window:
    lengths = x.shape[2:]
    try:
        return Window.of(lengths, kernel, auto_pad, pads, strides, dilations)
    except ValueError as error:  # Its way to report bad attributes.
        raise Unsupported(str(error)) from None


def padding(window: Window) -> dict[str, Any]:
    """The window's padding, as MIL's convolutions and pools take it."""
    if window.mode != "explicit":
        return {"pad_type": "same" if window.mode == "same_upper" else "same_lower"}
    amounts = [amount for pair in zip(window.before, window.after) for amount in pair]
    return {"pad_type": "custom", "pad": amounts} if any(amounts) else {"pad_type": "valid"}


def _kernel(weight: Tensor, declared: Ints) -> list[int]:
    kernel = [weight.fixed(axis) for axis in range(weight.rank)][2:]
    refuse_if(declared and list(declared) != kernel, "kernel_shape is not that of its weights")
    return kernel


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x + shapes.per_channel(bias, x) if bias else x


@builder("Conv", types=FLOATS)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    kernel = _kernel(weight, kernel_shape)
    window = window_over(x, kernel, auto_pad, pads, strides, dilations)
    if max(window.dilations) > 1 or x.rank == 5:
        weight.weights("the weights of a dilated or 3-D convolution")
    refuse_if(x.fixed(1) != weight.fixed(1) * group, "its weights do not fit its channels")
    refuse_if(weight.fixed(0) % group, "its groups do not divide its filters")
    has_own_bias = bias is not None and bias.data is not None and weight.data is not None
    result = op(
        "conv",
        x=x,
        weight=weight,
        bias=bias if has_own_bias else None,
        strides=window.strides,
        dilations=window.dilations,
        groups=group,
        **padding(window),
    )
    return result if has_own_bias else _with_bias(result, bias)


@builder("FusedConv", domain=MICROSOFT, types=FLOATS)
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    result = conv(x, weight, bias, **attributes)
    result = result + residual if residual else result
    return fused_activation(result, activation, activation_params)


@builder("ConvTranspose", types=FLOATS)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """The whole result, cropped or extended afterwards: MIL has no output padding."""
    weight.weights("the weights of a transposed convolution")
    refuse_if(x.fixed(1) != weight.fixed(0), "its weights do not fit its channels")
    kernel, is_same = _kernel(weight, kernel_shape), auto_pad.startswith("SAME")
    window = window_over(x, kernel, "VALID" if is_same else auto_pad, pads, strides, dilations)
    extra = list(output_padding or [0] * len(kernel))
    is_misfit = len(extra) != len(kernel) or len(output_shape or kernel) < len(kernel)
    refuse_if(is_misfit, "its output_padding or output_shape does not fit its spatial axes")
    if output_shape or is_same:
        totals = [
            span + more - step for span, more, step in zip(window.spans, extra, window.strides)
        ]
        if output_shape:
            sizes = zip(totals, window.strides, output_shape[-len(kernel) :], strict=True)
            totals = [t + x.fixed(i) * step - size for i, (t, step, size) in enumerate(sizes, 2)]
        refuse_if(is_same and min(totals) < 0, "runtimes differ on a stride beyond the kernel")
        window = window.padded_by([max(t, 0) for t in totals], upper=auto_pad == "SAME_UPPER")
        extra = [more - min(total, 0) for more, total in zip(extra, totals)]
    whole = op(
        "conv_transpose",
        x=x,
        weight=weight,
        strides=window.strides,
        dilations=window.dilations,
        groups=group,
        pad_type="valid",
    )
    amounts = [(-a, more - b) for a, b, more in zip(window.before, window.after, extra)]
    return _with_bias(pad_with(whole, [(0, 0), (0, 0), *amounts], whole.like(0)), bias)
