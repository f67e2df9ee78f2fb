"""The attributes that convolutions and pools share."""

from typing import Any

from ortcore.plugin import Window
from ortcore_openvino.building import shapes
from ortcore_openvino.building.tensor import Tensor
from ortcore_openvino.lowerings.matmul import add_bias
from ortcore_openvino.table import all_of, only, ranks

CHECK_WINDOW = all_of(
    ranks(3, 5), only(auto_pad=("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"))
)


def window_attributes(found: Window) -> dict[str, Any]:
    return {
        "strides": found.strides,
        "dilations": found.dilations,
        "pads_begin": found.before,
        "pads_end": found.after,
        "auto_pad": found.mode,
    }


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x` is a convolution's result."""
    x.bias_axis = 1 if follows_convolution(x) else None
    return add_bias(x, bias and shapes.reshape(bias, [1, x.dims[1] or -1, *[1] * (x.rank - 2)]))


def follows_convolution(x: Tensor) -> bool:
    """Whether `x` is a convolution's result, with only fusible constants applied to it."""
    node = x.port.get_node()
    while node.get_type_name() in ("Add", "Multiply"):
        node, other = (operand.get_node() for operand in node.input_values())
        if other.get_type_name() != "Constant":
            return False
    return "Convolution" in node.get_type_name()
