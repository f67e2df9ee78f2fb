"""Pools."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Window, attributes, dims
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import assume_finite, forbid
from ortcore_openvino.building.tensor import FLOAT, Tensor, elementwise, is_nan, op, where
from ortcore_openvino.lowerings.windows import CHECK_WINDOW, window_attributes
from ortcore_openvino.table import BYTES, FLOATS, all_of, lowers, only, without

_LARGE_WINDOW = 256


def _check_padding(node: ir.Node) -> str | None:
    given = attributes(node)
    kernel = given["kernel_shape"]
    if any(amount >= size for amount, size in zip(given.get("pads", ()), kernel * 2)):
        return "a window could lie wholly in the padding"
    dilated = max(given.get("dilations") or [1]) > 1
    if dilated and (any(given.get("pads", ())) or given["auto_pad"].startswith("SAME")):
        return "a dilated window could lie wholly in the padding"
    return None


def _check_average(node: ir.Node) -> str | None:
    given = attributes(node)
    is_plain = not any(given.get("pads", ())) and max(given.get("dilations") or [1]) == 1
    if given.get("ceil_mode") and given.get("count_include_pad") and not is_plain:
        return "OpenVINO counts the last window's padding differently"
    return None


def _check_extent(node: ir.Node) -> str | None:
    """OpenVINO's time and memory follow the window, however little of it covers data."""
    given, sizes = attributes(node), (dims(node.inputs[0]) or ())[2:]
    kernel, pads = given["kernel_shape"], given.get("pads", ())
    if math.prod(kernel) < _LARGE_WINDOW:
        return None
    if given.get("ceil_mode") and not (sizes and all(sizes)):
        return "its window is large, and may overhang an input of unknown size"
    if any(pads) or given["auto_pad"].startswith("SAME"):
        return "its window is large, and may lie mostly in the padding"
    return None


_CHECK = all_of(CHECK_WINDOW, _check_padding, _check_extent)


def _pool_attributes(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **geometry: Any
) -> dict[str, Any]:
    rounds_up = bool(ceil_mode) and geometry["auto_pad"] in ("NOTSET", "")
    found = _fitting(x, Window.of(x.dims[2:], kernel_shape, **geometry), rounds_up)
    rounding = "ceil_torch" if rounds_up else "floor"
    return window_attributes(found) | {"kernel": found.kernel, "rounding_type": rounding}


def _fitting(x: Tensor, found: Window, rounds_up: bool) -> Window:
    """The window, less what of it lies past all the data, which OpenVINO would still pay for."""
    kernel, unknown = list(found.kernel), []
    for axis, size in enumerate(x.dims[2:] if found.mode == "explicit" else ()):
        padding = found.before[axis] + found.after[axis]
        excess = found.spans[axis] - padding - (size or 1)
        if size and rounds_up and 0 < excess < found.strides[axis]:
            kernel[axis] = (size + padding - 1) // found.dilations[axis] + 1
        elif excess > 0:
            unknown.append(axis)
    if unknown:  # OpenVINO's answer for a small input varies.
        least = [found.spans[axis] - found.before[axis] - found.after[axis] for axis in unknown]
        too_small = shapes.shape_of(x, [axis + 2 for axis in unknown]) < least
        forbid(too_small, "the window is larger than the input")
    return dataclasses.replace(found, kernel=tuple(kernel))


@lowers("MaxPool", types=FLOATS | BYTES, check=all_of(_CHECK, without(outputs=(1,))))
def max_pool(x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    settings = _pool_attributes(x, **geometry) | {"index_element_type": "i32", "axis": 0}
    result = op("MaxPool", x, **settings)
    if assume_finite(x):
        return result
    # The kernel skips NaN, and starts from the lowest float where it should from minus infinity.
    kinds = op("MaxPool", where(is_nan(x), 2, (x > -math.inf).to(FLOAT)), **settings)
    return where(kinds > 1, math.nan, where(kinds < 1, -math.inf, result))


@lowers("AveragePool", types=FLOATS, check=all_of(_CHECK, _check_average))
def average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    settings = _pool_attributes(x, **geometry)
    settings["exclude-pad"] = settings["rounding_type"] != "floor" or not count_include_pad
    return op("AvgPool", x, opset=16, **settings)


@lowers("LpPool", since=2, types=FLOATS, check=all_of(_CHECK, only(ceil_mode=(0,), p=(1, 2, 3, 4))))
def lp_pool(x: Tensor, *, kernel_shape: Sequence[int], p: int, **given: Any) -> Tensor:
    powers = elementwise("Power", op("Abs", x), p)
    means = average_pool(powers, kernel_shape=kernel_shape, count_include_pad=1, **given)
    return elementwise("Power", means * math.prod(kernel_shape), 1 / p)
