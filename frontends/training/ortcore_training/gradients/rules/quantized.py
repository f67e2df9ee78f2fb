"""Quantizing activations, and multiplying by weights that are quantized in blocks."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_training.gradients.definitions.quantized import for_each_element
from ortcore_training.gradients.table import MICROSOFT, Call, Tensors, gradient_rule
from ortcore_training.gradients.tensor import Tensor, concat


@gradient_rule("QuantizeLinear")
def quantize(
    call: Call,
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int,
    block_size: int,
    **_: int,
) -> Tensors:
    """Rounding counts as the identity and saturation does not, as in PyTorch's fake_quantize."""
    dtype = call.y.dtype
    if dtype is None or not dtype.is_integer():
        raise Unsupported("its codes are not integers")
    if call.needs(scale):
        raise Unsupported("its scale varies")
    limits = ml_dtypes.iinfo(dtype.numpy())
    step = for_each_element(scale, x, axis, block_size).cast_like(x)
    codes = (x / step).op("Round")
    if zero is not None:
        codes = codes + for_each_element(zero.cast_like(x), x, axis, block_size)
    return [((codes >= int(limits.min)) & (codes <= int(limits.max))).where(dy.cast_like(x) / step)]


def _cut(matrix: Tensor, columns: int) -> Tensor:
    return matrix if matrix.size(1) == columns else matrix.slice(1, 0, columns)


def _unpacked(packed: Tensor, bits: int, rows: int, columns: int) -> Tensor:
    """A byte for each code. Each row starts in the lowest bits of a byte."""
    packed = packed.reshape([rows, -1, 1])
    if bits < 8:
        shifted = (packed.op("BitShift", n, direction="RIGHT") for n in range(0, 8, bits))
        packed = concat([part.op("BitwiseAnd", 2**bits - 1) for part in shifted], 2)
    return _cut(packed.reshape([rows, -1]), columns)


@gradient_rule("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(
    call: Call,
    dy: Tensor,
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensors:
    """The weights are dequantized when the gradient reaches them, and stay packed in the file."""
    if call.needs(scales) or call.needs(zeros):
        raise Unsupported("only its input and its bias have gradients")
    if weight_prepacked or bits not in (2, 4, 8):
        raise Unsupported("its weights are packed in an unknown way")
    blocks = -(-K // block_size)
    codes, scales = _unpacked(packed, bits, N, blocks * block_size), scales.reshape([N, blocks])
    if zeros is None:
        zeros = a.graph.tensor(np.uint8(2 ** (bits - 1))).op("Expand", [N, blocks])
    elif zeros.dtype == ir.DataType.UINT8:
        zeros = _unpacked(zeros, bits, N, blocks)
    if zeros.dtype == ir.DataType.UINT8 and groups is None:
        # With a row for each block it is no matrix, of which a provider would keep the floats.
        rows = codes.reshape([N * blocks, block_size])
        weights = rows.op("DequantizeLinear", scales.reshape([-1]), zeros.reshape([-1]), axis=0)
        weights = _cut(weights.reshape_like(codes), K)
    else:
        group = groups.slice(0, 0, K) if groups else np.arange(K) // block_size
        offsets = zeros.cast_like(scales).reshape([N, blocks]).op("Gather", group, axis=1)
        weights = (_cut(codes, K).cast_like(scales) - offsets) * scales.op("Gather", group, axis=1)
    return dy @ weights.cast_like(dy), None, None, None, None, bias and dy.sum_to(bias)
