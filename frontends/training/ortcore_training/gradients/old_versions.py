"""Writing nodes of opsets 7 to 20 in opset 21, where their definitions changed in between.

ONNX's version converter lacks several of these steps, and fails on operators that it does not know.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported, attributes, is_read
from ortcore_training.gradients.tensor import Tensor


class _OldNode:
    """An upgrade edits `inputs` and `given`, or returns outputs of its own."""

    def __init__(self, node: ir.Node, inputs: Sequence[Tensor | None]) -> None:
        assert inputs[0] is not None
        self.node, self.x, self.version = node, inputs[0], node.version or 0
        self.inputs: list[Any] = list(inputs)
        self.given = attributes(node)

    def rewritten(self, op_type: str = "", count: int = 0) -> list[Tensor]:
        op_type, count = op_type or self.node.op_type, count or len(self.node.outputs)
        return self.x.graph.ops(op_type, count, *self.inputs, **self.given)


_Upgrade = Callable[[_OldNode], Sequence[Tensor] | None]


def upgrade(node: ir.Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor] | None:
    """The node's outputs, or None if it can stay as it is."""
    if node.domain:
        return None
    if node.op_type == "Scan" and (node.version or 0) < 9:
        raise Unsupported("the Scan of opset 8 has no counterpart in later ones")
    since, rewrite = _UPGRADES.get(node.op_type, (0, None))
    if rewrite is None or (node.version or 0) >= since:
        return None
    old = _OldNode(node, inputs)
    return rewrite(old) or old.rewritten()


def _to_inputs(*names: str) -> _Upgrade:
    return lambda old: old.inputs.extend(old.given.pop(name, None) for name in names)


def _to_axes(old: _OldNode) -> None:
    old.inputs.append(old.given.pop("axes", None) or None)


def _clip(old: _OldNode) -> None:
    written = attributes(old.node, defaults=False)
    old.inputs += written.get("min"), written.get("max")
    old.given.clear()


def _split(old: _OldNode) -> None:
    if old.given.get("split"):
        old.inputs.append(old.given["split"])
    old.given.pop("split", None)
    if len(old.inputs) == 1:
        old.given["num_outputs"] = len(old.node.outputs)


def _softmax(old: _OldNode) -> Sequence[Tensor] | None:
    """It used to run over all the axes from `axis` on."""
    axis = old.given["axis"]
    if axis == -1 or (old.x.dims is not None and axis == old.x.rank - 1):
        return None
    return [old.x.op("Flatten", axis=axis).op(old.node.op_type).reshape_like(old.x)]


def _dropout(old: _OldNode) -> Sequence[Tensor]:
    old.given.clear()
    y, mask = old.rewritten(count=2)
    return y, mask if old.version >= 10 else mask.cast_like(y)


def _batch_normalization(old: _OldNode) -> Sequence[Tensor]:
    """It used to train if it had more than one output."""
    if not old.given.pop("spatial", 1):
        raise Unsupported("later opsets have no statistics for each pixel")
    if any(map(is_read, old.node.outputs[3:])):
        raise Unsupported("later opsets do not output the batch's own statistics")
    old.given["training_mode"] = int(len(old.node.outputs) > 1)
    return old.rewritten(count=3 if old.given["training_mode"] else 1)


def _group_normalization(old: _OldNode) -> None:
    """The scale and the bias used to have an entry for each group."""
    channels, groups = old.x.size(1), old.given["num_groups"]
    spread = (x.unsqueeze(1).op("Expand", [groups, channels // groups]) for x in old.inputs[1:])
    old.inputs[1:] = [x.reshape([channels]) for x in spread]


def _resize_by_scales(old: _OldNode) -> Sequence[Tensor]:
    """The nearest pixel used to be found by rounding down to enlarge, and up to shrink."""
    x, mode = old.x, old.given["mode"].replace("bilinear", "linear")
    scales = x.graph.tensor(np.float32(old.given["scales"]) if old.version < 9 else old.inputs[1])
    known = scales.constant
    steps: dict[str, Any] = {"floor": scales}
    if mode == "nearest" and known is None and old.node.op_type == "Resize":
        steps = {"ceil": scales.op("Min", 1), "floor": scales.op("Max", 1)}
    elif mode == "nearest" and known is not None and (known < 1).any():
        steps = {"ceil": np.minimum(known, 1), "floor": np.maximum(known, 1)}
    given = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    for rounding, factors in steps.items():
        x = x.op("Resize", None, factors, nearest_mode=rounding, **given)
    return [x]


def _resize(old: _OldNode) -> Sequence[Tensor] | None:
    if old.version < 11:
        return _resize_by_scales(old)
    old.inputs[1:] = [None if x is None or x.dims == (0,) else x for x in old.inputs[1:]]
    return None


def _fourier(old: _OldNode) -> None:
    length = old.inputs[1] if len(old.inputs) > 1 else None
    old.inputs[1:] = length, np.int64(old.given.pop("axis"))


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"

# By operator, the first version that needs no upgrade, and the upgrade.
_UPGRADES: dict[str, tuple[int, _Upgrade]] = {
    **{f"Reduce{name}": (18, _to_axes) for name in _REDUCTIONS.split()},
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, _to_axes)),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _softmax)),
    "BatchNormalization": (14, _batch_normalization),
    "Clip": (11, _clip),
    "DFT": (20, _fourier),
    "Dropout": (12, _dropout),
    "GridSample": (20, lambda old: old.given.update(mode=old.given["mode"].removeprefix("bi"))),
    "GroupNormalization": (21, _group_normalization),
    "Pad": (11, _to_inputs("pads", "value")),
    "Resize": (13, _resize),
    "RoiAlign": (
        16,
        lambda old: old.given.update(coordinate_transformation_mode="output_half_pixel"),
    ),
    "Scatter": (12, lambda old: old.rewritten("ScatterElements")),
    "Slice": (10, _to_inputs("starts", "ends", "axes")),
    "Split": (18, _split),
    "TopK": (10, lambda old: old.inputs.append([old.given.pop("k")])),
    "Upsample": (11, _resize_by_scales),
}
