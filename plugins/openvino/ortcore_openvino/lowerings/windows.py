"""The attributes that convolutions and pools share."""

from typing import Any

from ortcore.plugin import Window
from ortcore_openvino.network import shapes
from ortcore_openvino.network.tensor import Tensor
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
    if bias is None:
        return x
    return x + shapes.reshape(bias, [1, x.dims[1] or -1, *[1] * (x.rank - 2)])
