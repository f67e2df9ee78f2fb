"""Recognizing the QuantizeLinear and DequantizeLinear nodes of a statically quantized model."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, attributes, constant, element_type, input_at
from ortcore_native.language import F32, I8, I32, U8
from ortcore_native.lowering.table import MICROSOFT

# Products and quotients of three scales below this, of which the divisor is above its inverse,
# neither overflow nor lose a code.
_LARGEST_SCALE = 2.0**40


class Coding(NamedTuple):
    """A node between integers and float32, whose scales and zero points are tame constants."""

    node: ir.Node
    codes: ir.Value
    # Of no axes, or of one.
    scale: Array
    zero: Array

    @property
    def is_plain(self) -> bool:
        """Whether it has 8-bit codes and one positive scale, as activations do."""
        is_bytes = self.zero.dtype in (U8, I8)
        return is_bytes and not self.scale.ndim and bool(self.scale > 1 / _LARGEST_SCALE)

    def is_along(self, axis: int, rank: int) -> bool:
        """Whether its scales vary along no other axis."""
        return not self.scale.ndim or attributes(self.node).get("axis", 1) in (axis, axis - rank)

    def matches(self, other: "Coding") -> bool:
        if not (self.is_plain and other.is_plain and self.zero.dtype == other.zero.dtype):
            return False
        return bool(self.scale == other.scale and self.zero == other.zero)


def is_linear(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and node.op_type == op_type and node.domain in ("", MICROSOFT)


def _coding(node: ir.Node, codes: ir.Value | None, real: ir.Value | None) -> Coding | None:
    if codes is None or real is None or real.dtype != ir.DataType.FLOAT or codes.dtype is None:
        return None
    scale, given, dtype = constant(node.inputs[1]), attributes(node), element_type(codes)
    if scale is None or scale.dtype != F32 or scale.ndim > 1 or dtype not in (U8, I8, I32):
        return None
    zero = np.zeros(scale.shape, dtype) if input_at(node, 2) is None else constant(node.inputs[2])
    if zero is None or zero.size != scale.size or given.get("block_size") or given.get("precision"):
        return None
    if not (abs(scale) < _LARGEST_SCALE).all():
        return None
    shape = () if scale.size == 1 else scale.shape
    return Coding(node, codes, scale.reshape(shape), zero.reshape(shape))


def dequantization(value: ir.Value | None) -> Coding | None:
    """What computes `value`."""
    node = None if value is None else value.producer()
    if node is None or not is_linear(node, "DequantizeLinear"):
        return None
    return _coding(node, node.inputs[0], value)


def quantization(node: ir.Node | None) -> Coding | None:
    if node is None or not is_linear(node, "QuantizeLinear"):
        return None
    return _coding(node, node.outputs[0], node.inputs[0])
