"""MatMulNBits and GatherBlockQuantized."""

import onnx_ir as ir

from ortcore.plugin import Array, Unsupported
from ortcore_native.kernels import block_floats
from ortcore_native.language import F32, U8
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Dim
from ortcore_native.lowering.table import FLOATS, FUSED, MICROSOFT, NIBBLES, lowers
from ortcore_native.lowering.tensors import Constant, Tensor, View
from ortcore_native.operators.arithmetic import add
from ortcore_native.operators.block_weights import BlockMatrix, by_codes, by_floats
from ortcore_native.operators.matmul import stored_as
from ortcore_native.operators.movement import product
from ortcore_native.operators.quantization import in_bytes

_T = ir.DataType
_FLOATS = FLOATS - {_T.DOUBLE}
_INT8_ACCURACY = 4
# In a longer block, a sum of products could overflow int32.
_MAX_INT8_BLOCK = 2**15


def _check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise Unsupported(f"its codes have {bits} bits, not 2, 4 or 8", "attribute")
    if block_size < 16 or block_size.bit_count() != 1:
        raise ValueError(f"block_size must be a power of two and at least 16, not {block_size}")


def _matrix(x: Tensor, name: str, rows: int, columns: int) -> Array:
    """Exporters disagree on the ranks of packed operands, so only the size is checked."""
    if x.constant is None:
        raise Unsupported(f"its {name} are not constant")
    if x.size != rows * columns:
        raise ValueError(f"it needs {rows * columns} {name}, and has {x.size}")
    return x.constant.reshape(rows, columns)


def _block_matrix(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    shape: tuple[int, int],
    bits: int,
    block: int,
) -> BlockMatrix:
    inner, columns = shape
    blocks = -(-inner // block)
    zero_points = None
    if zeros is not None:
        count = -(-blocks * bits // 8) if zeros.dtype == U8 else blocks
        zero_points = _matrix(zeros, "zero points", columns, count)
    packed = _matrix(codes, "bytes of weights", columns, blocks * block * bits // 8)
    return BlockMatrix(
        packed, _matrix(scales, "scales", columns, blocks), zero_points, inner, bits, block
    )


@lowers(
    "MatMulNBits",
    domain=MICROSOFT,
    types={0: _FLOATS, 1: {_T.UINT8}, 2: _FLOATS, 3: _FLOATS | {_T.UINT8}, 5: _FLOATS},
)
def matmul_nbits(
    p: Program,
    a: Tensor,
    b: Tensor,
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
) -> Tensor:
    _check_format(bits, block_size)
    if groups is not None:
        raise Unsupported("g_idx reorders its blocks")
    if weight_prepacked:
        raise Unsupported("its weights are packed for a GPU", "attribute")
    if min(K, N) < 1 or not a.rank:
        raise ValueError("K, N and the rank of its input must be positive")
    matrix = _block_matrix(b, scales, zeros, (K, N), bits, block_size)
    is_int8 = accuracy_level == _INT8_ACCURACY and block_size <= _MAX_INT8_BLOCK
    result = (by_codes if is_int8 else by_floats)(p, a, matrix)
    if bias is not None:
        result = p.map(add, result, stored_as(p, p.reshape(bias, (N,)), F32))
    return stored_as(p, result, a.dtype)


def _require_shape(p: Program, x: Tensor, shape: list[Dim], name: str) -> None:
    reason = f"the shape of its {name} does not match its data's blocks"
    p.require(x.rank == len(shape), reason)
    for have, wanted in zip(x.shape, shape):
        p.same(have, wanted, reason)


def _table(
    data: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block: int
) -> BlockMatrix | None:
    """The operands as a matrix, if they are constants and its rows are whole blocks."""
    if data.constant is None or scales.constant is None or (zeros and zeros.constant is None):
        return None
    rows, length = data.constant.shape
    length *= 8 // bits if data.dtype == U8 else 1
    if length % block or not data.size:
        return None
    if data.dtype == U8:
        return _block_matrix(data, scales, zeros, (length, rows), bits, block)
    zero_points = None if zeros is None else zeros.constant
    return BlockMatrix.loose(data.constant, scales.constant, zero_points, block)


def _gather_rows(p: Program, table: BlockMatrix, indices: View, y: View) -> None:
    """From the layout that MatMulNBits reads, so that an output layer can share it."""
    p.launch(
        block_floats.gather_columns,
        table.operand(p),
        table.shift,
        [table.columns, table.inner],
        indices,
        y,
        tasks=indices.size,
        work=y.size * 12,
        bits=table.bits,
    )


@lowers(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    types={0: NIBBLES | {_T.UINT8}, 1: {_T.INT32, _T.INT64}, 2: _FLOATS},
)
def gather_block_quantized(
    p: Program,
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
    """By its definition, an index out of range gives zeros."""
    is_packed = data.dtype == U8
    # The other types have a byte for each code.
    stored_bits = bits if is_packed else 8
    _check_format(stored_bits, block_size)
    axis, blocked, last = data.axis(gather_axis), data.axis(quantize_axis), data.rank - 1
    if zeros is not None and zeros.dtype != data.dtype:
        raise ValueError("its data and zero points differ in type")
    if stored_bits < 8 and (blocked != last or axis == last):
        raise Unsupported("its packed axis is gathered, or is not the quantized one", "attribute")
    shape = [*data.shape[:-1], data.shape[-1] * (8 // stored_bits)]
    blocks = sizes.ceil_div(shape[blocked], block_size)
    zero_bytes = sizes.ceil_div(blocks, 8 // stored_bits)
    before, after = shape[:blocked], shape[blocked + 1 :]
    _require_shape(p, scales, [*before, blocks, *after], "scales")
    if zeros is not None:
        _require_shape(p, zeros, [*before, zero_bytes, *after], "zero points")

    positions = p.packed(indices)
    y = p.new((*shape[:axis], *indices.shape, *shape[axis + 1 :]), scales.dtype)
    if (axis, blocked, last) == (0, 1, 1) and (
        table := _table(data, scales, zeros, bits, block_size)
    ):
        _gather_rows(p, table, positions, y)
        return y
    p.launch(
        block_floats.gather_elements,
        [x and p.packed(in_bytes(p, x)) for x in (data, scales, zeros)],
        [indices.size, shape[axis], product(shape[axis + 1 :])],
        [shape[blocked], product(after), block_size, blocks, zero_bytes * (8 // stored_bits)],
        positions,
        y,
        tasks=product(shape[:axis]) * indices.size,
        work=y.size * 64,
        bits=stored_bits,
        middle=2 ** (bits - 1) if is_packed else 0,
    )
    return y


@lowers("MatMulByCodes", domain=FUSED)
def matmul_by_codes(
    p: Program,
    a: Tensor,
    codes: Constant,
    scales: Constant,
    zeros: Constant | None = None,
    bias: Tensor | None = None,
    *,
    inner_axis: int,
    block: int,
) -> Tensor:
    """A product with DequantizeLinear of a matrix. See `rewrites/dequantization.py`."""
    order = (0, 1) if inner_axis else (1, 0)
    weights, factors = (x.array.transpose(order) for x in (codes, scales))
    zero_points = None if zeros is None else zeros.array.transpose(order)
    result = by_floats(p, a, BlockMatrix.loose(weights, factors, zero_points, block))
    return result if bias is None else p.map(add, result, bias)
