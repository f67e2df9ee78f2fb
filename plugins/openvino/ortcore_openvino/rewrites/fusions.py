"""One operator in place of a pattern that the kit's matchers find."""

import onnx_ir as ir

from ortcore.plugin import match_gelu, match_normalization, rank
from ortcore_openvino.rewrites.editing import insert, replace


def fuse_layer_normalization(node: ir.Node) -> bool:
    found = match_normalization(node)
    if found is None or not (count := rank(found.x)):
        return False
    if found.axes != tuple(range(-len(found.axes), 0)):
        return False
    axis = count + found.axes[0]
    replace(found.output, insert(node, "Standardize", [found.x], axis=axis, epsilon=found.epsilon))
    return True


def fuse_gelu(curve: ir.Node) -> bool:
    if (found := match_gelu(curve)) is None:
        return False
    last, mode = found.nodes[-1], found.approximate
    replace(found.output, insert(last, "Gelu", [found.x], named_after=curve, approximate=mode))
    return True
