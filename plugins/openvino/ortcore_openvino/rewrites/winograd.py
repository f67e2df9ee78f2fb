"""Choosing the convolutions for which Winograd's algorithm is faster."""

import onnx_ir as ir

from ortcore.plugin import attributes, constant, input_at, static_shape
from ortcore_openvino.lowerings.winograd import STEP, transformed_filter
from ortcore_openvino.rewrites.editing import insert, replace

# With fewer channels the transforms cost what the products save.
_MIN_CHANNELS = 128
# With fewer tiles, reading filters four times the size does.
_MIN_TILES = 32
# With more to an image, the transformed tiles would not stay in the cache.
_MAX_TILES_TIMES_CHANNELS = 2**16
_MAX_WASTE = 1.35


def has_suitable_filter(node: ir.Node) -> bool:
    if node.op_type != "Conv" or (w := constant(node.inputs[1])) is None:
        return False
    given = attributes(node)
    return (
        w.shape[2:] == (3, 3)
        and min(w.shape[:2]) >= _MIN_CHANNELS
        and (given["group"], given["auto_pad"]) == (1, "NOTSET")
        and {*given.get("strides", ()), *given.get("dilations", ())} <= {1}
    )


def use_winograd(node: ir.Node) -> bool:
    x, w, shape = node.inputs[0], constant(node.inputs[1]), static_shape(node.outputs[0])
    if w is None or shape is None or static_shape(x) is None or not has_suitable_filter(node):
        return False
    batch, _, rows, columns = shape
    tiles = batch * -(-rows // STEP) * -(-columns // STEP)
    if tiles < _MIN_TILES or tiles * STEP**2 > _MAX_WASTE * batch * rows * columns:
        return False
    if tiles // batch * max(w.shape[:2]) > _MAX_TILES_TIMES_CHANNELS:
        return False
    pads = list(attributes(node).get("pads", [0] * 4))
    operands = [x, transformed_filter(w), input_at(node, 2)]
    replace(node.outputs[0], insert(node, "WinogradConv", operands, pads=pads))
    return True
