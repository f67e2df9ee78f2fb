"""Convolutions over one to three axes."""

from collections.abc import Sequence
from typing import Any

from ortcore.plugin import Window
from ortcore_coreml.builders.activations import fused_activation
from ortcore_coreml.builders.slicing import pad_with
from ortcore_coreml.builders.table import FLOATS, MICROSOFT, builder, refuse_if
from ortcore_coreml.mil import shapes
from ortcore_coreml.mil.tensor import Tensor, op

Ints = Sequence[int] | None


def padding(window: Window) -> dict[str, Any]:
    """The window's padding, as MIL's convolutions and pools take it."""
    if window.mode != "explicit":
        return {"pad_type": "same" if window.mode == "same_upper" else "same_lower"}
    amounts = [amount for pair in window.pads for amount in pair]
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
    group: int = 1,
    kernel_shape: Ints = None,
    **geometry: Any,
) -> Tensor:
    window = Window.of(x.shape[2:], _kernel(weight, kernel_shape), **geometry)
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
    group: int,
    kernel_shape: Ints = None,
    **geometry: Any,
) -> Tensor:
    """The whole result, cropped or extended afterwards: MIL has no output padding."""
    weight.weights("the weights of a transposed convolution")
    refuse_if(x.fixed(1) != weight.fixed(0), "its weights do not fit its channels")
    lengths = list(map(x.fixed, range(2, x.rank))) if "output_shape" in geometry else x.shape[2:]
    window = Window.transposed(lengths, _kernel(weight, kernel_shape), **geometry)
    extra = geometry.get("output_padding") or [0] * len(lengths)
    grows = any(sum(pair) + more < 0 for pair, more in zip(window.pads, extra))
    is_same = geometry["auto_pad"].startswith("SAME")
    refuse_if(is_same and grows, "runtimes differ on a stride beyond the kernel")
    whole = op(
        "conv_transpose",
        x=x,
        weight=weight,
        strides=window.strides,
        dilations=window.dilations,
        groups=group,
        pad_type="valid",
    )
    amounts = [(-before, -after) for before, after in window.pads]
    return _with_bias(pad_with(whole, [(0, 0), (0, 0), *amounts], whole.like(0)), bias)
