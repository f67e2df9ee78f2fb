"""Choosing the convolutions for which Winograd's algorithm is faster."""

import onnx_ir as ir

from ortcore.plugin import attributes, constant, input_at, static_shape
from ortcore_openvino.lowerings.winograd import transformed_filter
from ortcore_openvino.rewrites.editing import insert, replace

# With fewer channels the transforms cost more than the multiplications that they save.
_MIN_CHANNELS = 128
# With fewer tiles, reading the larger filters costs more than that.
_MIN_TILES = 32
# With more elements in one image, the transformed tiles would not stay in the cache.
_MAX_TRANSFORMED_ELEMENTS = 36 * 2**16
# The most area that the tiles may cover, as a multiple of the output's.
_MAX_WASTE = 1.35
# Small tiles save less, and so need more channels to pay.
_MIN_CHANNELS_BY_STEP = {4: _MIN_CHANNELS, 2: 256}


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


def use_winograd(node: ir.Node, tile: int) -> bool:
    """With tiles of 4, an outlier's rounding error reaches outputs whose window lacks it."""
    x, w, shape = node.inputs[0], constant(node.inputs[1]), static_shape(node.outputs[0])
    if w is None or shape is None or static_shape(x) is None or not has_suitable_filter(node):
        return False
    steps = (step for step in _MIN_CHANNELS_BY_STEP if step <= tile)
    step = next((step for step in steps if _pays(step, shape, w.shape[:2])), None)
    if step is None:
        return False
    pads = list(attributes(node).get("pads", [0] * 4))
    operands = [x, transformed_filter(w, step), input_at(node, 2)]
    replace(node.outputs[0], insert(node, "WinogradConv", operands, pads=pads))
    return True


def _pays(step: int, output_shape: tuple[int, ...], channels: tuple[int, ...]) -> bool:
    batch, _, rows, columns = output_shape
    tiles = -(-rows // step) * -(-columns // step)
    return (
        min(channels) >= _MIN_CHANNELS_BY_STEP[step]
        and batch * tiles >= _MIN_TILES
        and tiles * step**2 <= _MAX_WASTE * rows * columns
        and tiles * max(channels) * (step + 2) ** 2 <= _MAX_TRANSFORMED_ELEMENTS
    )
