"""The attributes that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ortcore_openvino.network import shapes
from ortcore_openvino.network.tensor import Tensor, Unsupported
from ortcore_openvino.table import all_of, only, ranks

CHECK_WINDOW = all_of(
    ranks(3, 5), only(auto_pad=("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"))
)


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    # OpenVINO's `auto_pad`, which is "explicit" unless the padding depends on dynamic sizes.
    mode: str = "explicit"

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations)]

    def attributes(self) -> dict[str, Any]:
        return {
            "strides": self.strides,
            "dilations": self.dilations,
            "pads_begin": self.before,
            "pads_end": self.after,
            "auto_pad": self.mode,
        }


def window(
    x: Tensor,
    kernel: Sequence[int | None],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> Window:
    count = x.rank - 2
    sizes = [size or 0 for size in kernel]
    steps, gaps = list(strides or [1] * count), list(dilations or [1] * count)
    amounts = list(pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * count)
    if {len(sizes), len(steps), len(gaps)} != {count} or len(amounts) != 2 * count:
        raise Unsupported("the window's attributes do not match the input's rank")
    if min(*sizes, *steps, *gaps) < 1 or min(amounts) < 0:
        raise Unsupported("the window's sizes must be known and positive")
    found = Window(sizes, steps, gaps, amounts[:count], amounts[count:])
    if not auto_pad.startswith("SAME"):
        return found
    totals = []
    for length, span, step in zip(x.dims[2:], found.spans, steps):
        if length is None and step > 1:
            return Window(sizes, steps, gaps, found.before, found.after, auto_pad.lower())
        totals.append(max(span - ((length or 0) % step or step), 0))
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return Window(sizes, steps, gaps, *((less, more) if auto_pad == "SAME_UPPER" else (more, less)))


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    return x + shapes.reshape(bias, [1, x.dims[1] or -1, *[1] * (x.rank - 2)])
