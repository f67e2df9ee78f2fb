"""MatMulNBits and GatherBlockQuantized, whose weights have a scale for each block."""

import math

import numpy as np
import onnx_ir as ir

from ortcore.contract.errors import Declined
from ortcore.contract.types import Array
from ortcore.graph.nodes import attributes, constant, input_at, rank
from ortcore.kit.operands import check_in_range, check_shape
from ortcore.kit.tracing.arguments import BlockWeights
from ortcore.kit.tracing.expressions import Tensor
from ortcore.kit.tracing.operators.elementwise import add, check_same_type
from ortcore.kit.tracing.operators.matmul import matmul
from ortcore.kit.tracing.operators.movement import concat
from ortcore.kit.tracing.operators.table import FLOATS, MICROSOFT, plain_form, register
from ortcore.kit.tracing.trace import Trace
from ortcore.kit.views import View

_BYTE = np.dtype(np.uint8)
_NIBBLES = ir.DataType.INT4, ir.DataType.UINT4
# The most weights that are dequantized at once.
_MAX_WEIGHTS = 2**27


def _matrix(trace: Trace, name: str, x: Tensor, rows: int, columns: int) -> View:
    if x.size != rows * columns:
        raise Declined(f"{name} has shape {x.shape}, and must have {rows} rows of {columns}")
    return trace.packed(x).reshape(rows, columns)


def _zero_points(trace: Trace, zeros: Tensor | None, scales: View, bits: int) -> View | None:
    if zeros is None:
        return None
    rows, blocks = scales.shape
    columns = -(-blocks * bits // 8) if zeros.dtype == _BYTE else blocks
    return _matrix(trace, "zero_points", zeros, rows, columns)


def _why_not_blocks(node: ir.Node) -> str | None:
    given = attributes(node)
    size = given.get("block_size", 128)
    if given.get("bits", 4) not in (2, 4, 8) or size < 8 or size & (size - 1):
        return "the kernels take 2, 4 or 8 bits, in blocks of 8 or a greater power of two"
    return None


def _why_not_matmul(node: ir.Node) -> str | None:
    groups = input_at(node, 4)
    if groups is not None and constant(groups) is None:
        return "g_idx is not a constant"
    return _why_not_blocks(node) or plain_form(weight_prepacked=0)(node)


@register(
    "MatMulNBits",
    domain=MICROSOFT,
    types={0: FLOATS[:3], 1: [ir.DataType.UINT8], 3: [*FLOATS[:3], ir.DataType.UINT8]},
    check=_why_not_matmul,
)
def matmul_nbits(
    trace: Trace,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Array | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` is the least accuracy allowed, which the input's own type always meets."""
    check_same_type(a, scales, bias)
    if a.shape[-1:] != (K,):
        raise Declined(f"an input of shape {a.shape} does not end with {K=}")
    if bias is not None:
        check_shape("bias", bias, N)
    shape, rows, blocks = (*a.shape[:-1], N), math.prod(a.shape[:-1]), -(-K // block_size)
    if not b.size or not rows:  # No weights stand for a projection that was pruned away.
        y = trace.view(np.zeros((), a.dtype)).broadcast_to(shape)
        return y if bias is None else add(trace, y, bias)
    if groups is not None:
        check_shape("g_idx", groups.ravel()[:K], K)
        check_in_range("g_idx", groups.ravel()[:K], blocks)
    scales = _matrix(trace, "scales", scales, N, blocks)
    weights = BlockWeights(
        _matrix(trace, "B", b, N, blocks * block_size * bits // 8),
        scales,
        _zero_points(trace, zeros, scales, bits),
        2 ** (bits - 1),
        bits,
        block_size,
        K,
        None if groups is None else trace.packed(trace.converted(groups, np.dtype(np.int32))),
    )
    x, row = trace.reshaped(a, rows, K), None if bias is None else trace.packed(bias)
    y = trace.multiply_blocks(x, weights, row) or _by_dequantizing(trace, x, weights, row)
    return trace.reshaped(y, *shape)


def _by_dequantizing(trace: Trace, x: View, weights: BlockWeights, bias: View | None) -> View:
    """For many rows, which repay writing the weights out as floats."""
    step, parts = max(_MAX_WEIGHTS // weights.depth // 256, 1) * 256, []
    for first in range(0, weights.codes.shape[0], step):
        band = slice(first, first + step), ...
        part = weights._replace(
            codes=weights.codes[band],
            scales=weights.scales[band],
            zeros=weights.zeros and weights.zeros[band],
        )
        parts.append(matmul(trace, x, trace.dequantize_blocks(part, None).T, bias and bias[band]))
    return trace.view(parts[0] if len(parts) == 1 else concat(trace, *parts, axis=1))


def _why_not_rows(node: ir.Node) -> str | None:
    given, data = attributes(node), node.inputs[0]
    assert data is not None
    axes = given.get("gather_axis", 0), given.get("quantize_axis", 1)
    if rank(data) != 2 or axes[0] not in (0, -2) or axes[1] not in (1, -1):
        return "the kernel gathers rows of a matrix whose blocks lie along them"
    return _why_not_blocks(node)


def _as_bytes(nibbles: Array) -> Array:
    """Rows of 4-bit integers, two to a byte. Signed ones are raised by 8."""
    codes = (nibbles.astype(np.int8) + 8 * (nibbles.dtype.name == "int4")).astype(_BYTE)
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return codes[:, ::2] | codes[:, 1::2] << 4


def repacks(node: ir.Node, value: ir.Value) -> bool:
    """Whether the value is a constant of a type that the node's kernel changes on the host."""
    is_ours = (node.domain, node.op_type) == (MICROSOFT, "GatherBlockQuantized")
    return is_ours and value.dtype in _NIBBLES and constant(value) is not None


@register(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    types={0: [ir.DataType.UINT8, *_NIBBLES], 2: FLOATS[:3]},
    check=_why_not_rows,
)
def gather_block_quantized(
    trace: Trace,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """By definition, an index out of range gives zeros."""
    check_same_type(data, zeros)
    rows, depth = data.shape
    if data.dtype == _BYTE:
        depth, default_zero = depth * 8 // bits, 2 ** (bits - 1)
    else:
        bits, default_zero = 4, 8 * (data.dtype.name == "int4")
        data = trace.weight(data, arrange=_as_bytes)
        zeros = None if zeros is None else trace.weight(zeros, arrange=_as_bytes)
    scales = _matrix(trace, "scales", scales, rows, -(-depth // block_size))
    zeros = _zero_points(trace, zeros, scales, bits)
    weights = BlockWeights(trace.packed(data), scales, zeros, default_zero, bits, block_size, depth)
    picks = trace.packed(indices).reshape(indices.size)
    return trace.dequantize_blocks(weights, picks).reshape((*indices.shape, depth))
