"""Correcting the shapes that the onnx package infers, where kernels compute others."""

import math

import numpy as np
import onnx_ir as ir

from ortcore.graph.nodes import constant, dims, input_at
from ortcore.graph.types import Dims, Info


def corrected(node: ir.Node, outputs: list[Info]) -> list[Info]:
    if node.op_type == "Attention":  # The package takes some unknown sizes for zero.
        return [(kind, shape and tuple(size or None for size in shape)) for kind, shape in outputs]
    if node.op_type == "Split" and outputs[0][1] is None and (source := dims(node.inputs[0])):
        # The package gives up on sizes that are not constant, though they change only one axis.
        axis = node.attributes.get_int("axis", 0) % len(source)
        return [(kind, (*source[:axis], None, *source[axis + 1 :])) for kind, _ in outputs]
    correct = _CORRECTIONS.get(node.op_type)
    if correct and (source := dims(node.inputs[0])) and (shape := outputs[0][1]):
        return [(outputs[0][0], correct(node, source, shape))]
    return outputs


def _conv_transpose(node: ir.Node, source: Dims, shape: Dims) -> Dims:
    """The package stops at an output_shape below the input's, and SAME is not size * stride."""
    given, image = node.attributes, source[2:]
    if stated := given.get_ints("output_shape"):
        return (*shape[:2], *stated[-len(image) :])
    if (given.get_string("auto_pad") or "").startswith("SAME"):
        strides = given.get_ints("strides") or [1] * len(image)
        return (*shape[:2], *(size and size * stride for size, stride in zip(image, strides)))
    return shape


def _resize(node: ir.Node, source: Dims, shape: Dims) -> Dims:
    """A size times its scale is a float32, so that 10 * 0.7 is 7. The package makes it 6."""
    operand = constant(input_at(node, 1 if (node.version or 0) < 11 else 2))
    scales = node.attributes.get_floats("scales") if operand is None else operand.ravel().tolist()
    sizes = list(shape)
    for axis, scale in zip(node.attributes.get_ints("axes") or range(len(shape)), scales or ()):
        if (size := source[axis]) is not None and math.isfinite(scale):
            sizes[axis] = int(np.float32(size * scale))
    return tuple(sizes)


_CORRECTIONS = {"ConvTranspose": _conv_transpose, "Resize": _resize, "Upsample": _resize}
