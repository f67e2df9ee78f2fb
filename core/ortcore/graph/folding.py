"""Computing at load the nodes whose inputs are all constant."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import OrtcoreError, RuntimeException
from ortcore.contract.text import escape_causes
from ortcore.contract.types import Array
from ortcore.graph import limits
from ortcore.graph.nodes import constant, describe, numpy_dtype, static_shape, tensor_dtype

RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Multinomial", "Bernoulli", "Dropout"),
}
# Their work is not bounded by the sizes of their operands and results.
_COSTLY = (
    "Conv ConvInteger ConvTranspose QLinearConv DeformConv MaxPool AveragePool LpPool RoiAlign "
    "MaxRoiPool Einsum RNN GRU LSTM Attention DFT STFT LRN RegexFullMatch TfIdfVectorizer"
)
# Providers match on DequantizeLinear, and folding it would multiply the weights' size.
_NEVER = {*RANDOM, *_COSTLY.split(), "DequantizeLinear"}
_MATRIX_OPERATORS = frozenset({"MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "Det"})
# Enough for the projections of relative positions, as DeBERTa has in each layer.
_MAX_MATRIX_BYTES = 2**23


class Kernels(Protocol):
    """The last provider's kernels."""

    def knows(self, domain: str, op_type: str) -> bool: ...

    def bind(self, node: ir.Node) -> Callable[..., Any]: ...


def evaluate(kernels: Kernels, node: ir.Node, operands: list[Array | None]) -> list[Array] | None:
    """The node's results, or None for bad operands: it then fails in the runs that reach it.

    Any other failure is a bug, which would go unseen if another provider then took the node.
    """
    try:
        with np.errstate(all="ignore"):
            results = kernels.bind(node)(*operands)
    except RuntimeException:
        raise
    except (OrtcoreError, ArithmeticError, IndexError, ValueError, MemoryError):
        return None
    except Exception as error:
        escape_causes(error)
        raise RuntimeException(
            f"{describe(node)} failed on its constant inputs: {type(error).__name__}: {error}"
        ) from error
    return list(results if isinstance(results, tuple) else [results])[: len(node.outputs)]


class ConstantFolder:
    def __init__(self, kernels: Kernels, weight_bytes: int) -> None:
        self._kernels = kernels
        self._budget = limits.FOLD_TOTAL_BYTES + limits.FOLD_GROWTH * weight_bytes

    def fold(self, node: ir.Node) -> list[Array] | None:
        """The node's outputs, if they can and should be computed now."""
        # CastLike reads only the type of its second input.
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        if any(value is not None and value.const_value is None for value in read):
            return None
        if node.domain or node.op_type in _NEVER or (size := _output_bytes(node)) is None:
            return None
        operands = [constant(value) for value in read]
        if len(read) < len(node.inputs):
            operands.append(np.empty(0, numpy_dtype(node.outputs[0].dtype or 0)))
        operand_bytes = sum(array.nbytes for array in operands if array is not None)
        allowed = max(limits.FOLD_NODE_BYTES, limits.FOLD_GROWTH * operand_bytes)
        if size > min(allowed, self._budget):
            return None
        if node.op_type in _MATRIX_OPERATORS and operand_bytes > _MAX_MATRIX_BYTES:
            return None
        # Strings can grow without their arrays growing.
        if node.op_type == "StringConcat" and _longest(operands) > limits.FOLD_STRING_LENGTH:
            return None
        # Summed in float64, a product hardly depends on the order that this CPU's BLAS takes.
        is_widened = (
            node.op_type in ("MatMul", "Gemm") and node.outputs[0].dtype == ir.DataType.FLOAT
        )
        if is_widened:
            operands = [None if array is None else array.astype(np.float64) for array in operands]
        results = evaluate(self._kernels, node, operands)
        if results is None or not all(isinstance(array, np.ndarray) for array in results):
            return None
        self._budget -= size
        with np.errstate(over="ignore"):
            return [results[0].astype(np.float32)] if is_widened else results


def _output_bytes(node: ir.Node) -> int | None:
    total = 0
    for value in node.outputs:
        shape, dtype = static_shape(value), tensor_dtype(value)
        if shape is None or dtype is None:
            return None
        text = dtype == ir.DataType.STRING
        itemsize = limits.FOLD_STRING_LENGTH if text else numpy_dtype(dtype).itemsize
        total += math.prod(shape) * itemsize
    return total


def _longest(operands: list[Array | None]) -> int:
    return max((len(text) for a in operands if a is not None for text in a.flat), default=0)
