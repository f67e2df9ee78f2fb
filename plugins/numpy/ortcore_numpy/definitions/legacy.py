"""Definitions of the operators that the standard dropped, or took up only in a later opset."""

import onnx_ir as ir

from ortcore.plugin import Operator, TensorInfo, tensor_dtype
from ortcore_numpy.definitions.operands import FLOATS, INDICES, common_type, shape_of, shaped


def elementwise(node: ir.Node) -> list[TensorInfo]:
    return [(common_type(node, FLOATS, 0), shape_of(node, 0))]


def memcpy(node: ir.Node) -> list[TensorInfo]:
    return [(tensor_dtype(node.inputs[0]), shape_of(node, 0))]


def crop(node: ir.Node) -> list[TensorInfo]:
    batch, channels, _, _ = shaped(node, 0, None, None, None, None)
    return [(tensor_dtype(node.inputs[0]), (batch, channels, None, None))]


def dynamic_slice(node: ir.Node) -> list[TensorInfo]:
    common_type(node, INDICES, 1, 2, 3)
    shape = shape_of(node, 0)
    return [(tensor_dtype(node.inputs[0]), shape and [None] * len(shape))]


_ELEMENTWISE = (
    "Affine",
    "ImageScaler",
    "MeanVarianceNormalization",
    "ParametricSoftplus",
    "Scale",
    "ScaledTanh",
    "ThresholdedRelu",
)

OPERATORS = (
    *(Operator("", op_type, elementwise, max_inputs=1) for op_type in _ELEMENTWISE),
    Operator("", "MemcpyFromHost", memcpy, max_inputs=1),
    Operator("", "MemcpyToHost", memcpy, max_inputs=1),
    Operator("", "Crop", crop, (0,), ("border",), max_inputs=1),
    Operator("", "DynamicSlice", dynamic_slice, (0, 1, 2), max_inputs=4),
)
