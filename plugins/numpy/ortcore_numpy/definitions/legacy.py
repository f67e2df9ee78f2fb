"""Definitions of the operators that the standard dropped, or took up only in a later opset."""

import onnx_ir as ir

from ortcore.plugin import TensorInfo, tensor_dtype
from ortcore_numpy.definitions.operands import FLOATS, INDICES, common_type, shape_of, shaped
from ortcore_numpy.table import defines


@defines("Affine", "ImageScaler", "Scale", "MeanVarianceNormalization", domain="", max_inputs=1)
@defines("ParametricSoftplus", "ScaledTanh", "ThresholdedRelu", domain="", max_inputs=1)
def elementwise(node: ir.Node) -> list[TensorInfo]:
    return [(common_type(node, FLOATS, 0), shape_of(node, 0))]


@defines("MemcpyFromHost", "MemcpyToHost", domain="", max_inputs=1)
def memcpy(node: ir.Node) -> list[TensorInfo]:
    return [(tensor_dtype(node.inputs[0]), shape_of(node, 0))]


@defines("Crop", domain="", required_attributes=("border",), max_inputs=1)
def crop(node: ir.Node) -> list[TensorInfo]:
    batch, channels, _, _ = shaped(node, 0, None, None, None, None)
    return [(tensor_dtype(node.inputs[0]), (batch, channels, None, None))]


@defines("DynamicSlice", domain="", required=(0, 1, 2), max_inputs=4)
def dynamic_slice(node: ir.Node) -> list[TensorInfo]:
    common_type(node, INDICES, 1, 2, 3)
    shape = shape_of(node, 0)
    return [(tensor_dtype(node.inputs[0]), shape and [None] * len(shape))]
