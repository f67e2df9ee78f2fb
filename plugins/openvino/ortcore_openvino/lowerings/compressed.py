"""Matrix multiplications and look-ups whose weights stay compressed in memory."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array, attributes, constant, dims, input_at
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import assume_finite
from ortcore_openvino.building.choices import MIN_QUANTIZED_WEIGHTS, SEVEN_BITS
from ortcore_openvino.building.numbers import exact
from ortcore_openvino.building.tensor import (
    EXACT_RANGE,
    FLOAT,
    INT,
    Tensor,
    maximum,
    minimum,
    op,
    where,
)
from ortcore_openvino.lowerings.convolution import convolution
from ortcore_openvino.lowerings.matmul import add_bias, matmul
from ortcore_openvino.lowerings.quantization import centred, nibbles
from ortcore_openvino.lowerings.reductions import reduce
from ortcore_openvino.table import (
    FLOATS,
    FUSED,
    MICROSOFT,
    all_of,
    lowers,
    only,
    ranks,
    weights_at,
    without,
)

_ACTIVATION_GROUP = 32


def _floats(codes: Tensor) -> Tensor:
    """A Convert node even for a constant, since that is what OpenVINO keeps compressed."""
    return op("Convert", codes, destination_type="f32")


@lowers("DynamicMatMul", domain=FUSED)
def dynamic_matmul(
    x: Tensor, w: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Where the model quantizes all of `x` with one scale, each row gets its own."""
    codes, columns = w.known(), w.known().shape[1]
    scales = np.broadcast_to(scale.known().astype(FLOAT), [columns])
    zeros = np.broadcast_to(zero.known() if zero else 0, [columns]).astype(FLOAT)
    top = x.state.choices.dynamic_codes
    if not top or codes.size < MIN_QUANTIZED_WEIGHTS or x.rank < 2 or not assume_finite(x):
        return add_bias(matmul(x, x.constant((codes - zeros) * scales)), bias)
    codes, zeros = _signed(codes, zeros)
    low = minimum(reduce("Min", x, [-1]), 0)
    step = maximum((maximum(reduce("Max", x, [-1]), 0) - low) * (1 / top), 1e-30)
    inverse = 1 / step
    # A whole number, so that zero stays exact.
    offset = op("Round", low * inverse, mode="half_to_even")
    rows = _as_bytes(x * inverse - offset)
    multiply = _matmul_by_convolution if top == SEVEN_BITS else _integer_matmul
    sums = multiply(rows, np.ascontiguousarray(codes.T), scales)
    sums = sums + offset * (codes.sum(0, np.int32) * scales)
    result = sums * step
    if zeros.any():
        result = result - reduce("Sum", x, [-1]) * (zeros * scales)
    return result + bias if bias else result


def byte_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None
) -> Tensor | None:
    """(a - a_zero) @ (b - b_zero) on integer kernels, or None where that would not be exact."""
    codes, zeros = b.data, b_zero.data if b_zero else np.zeros(())
    if not a.state.choices.exact_bytes or a.dtype != np.uint8 or a.rank < 2:
        return None
    if codes is None or codes.ndim != 2 or codes.size < MIN_QUANTIZED_WEIGHTS:
        return None
    if zeros is None or zeros.shape not in ((), (1,), codes.shape[1:]):
        return None
    codes, zeros = _signed(codes, zeros.astype(FLOAT))
    totals, positive = (side.sum(0, np.int32) for side in (codes, np.maximum(codes, 0)))
    reach = np.maximum(positive, positive - totals) + np.abs(totals) + np.abs(zeros) * len(codes)
    if 255 * reach.max() > EXACT_RANGE[1]:  # The kernel gives its sums as floats.
        return None
    floats, halves = a.to(FLOAT), np.full(codes.shape[1], 0.5, FLOAT)
    # Without a scale, OpenVINO would not take the weights for quantized ones.
    sums = _integer_matmul(_as_bytes(floats), np.ascontiguousarray(codes.T), halves) * 2
    if a_zero:
        sums = sums - a_zero.to(FLOAT) * totals
    if zeros.any():
        sums = sums - reduce("Sum", centred(a, a_zero), [-1]) * zeros
    return sums


def _signed(codes: Array, zeros: Array) -> tuple[Array, Array]:
    is_unsigned = codes.dtype == np.uint8
    return ((codes ^ 0x80).view(np.int8), zeros - 128) if is_unsigned else (codes, zeros)


def _as_bytes(x: Tensor) -> Tensor:
    """Rounded, in the form that has OpenVINO use integer kernels for the MatMul that follows."""
    return op("FakeQuantize", x, *(0.0, 255.0) * 2, levels=256, auto_broadcast="numpy")


def _integer_matmul(rows: Tensor, codes: Array, scales: Array) -> Tensor:
    weights = _floats(rows.constant(codes, np.int8)) * scales[:, None]
    return matmul(rows, weights, transpose_b=True)


def _matmul_by_convolution(rows: Tensor, codes: Array, scales: Array) -> Tensor:
    """Without VNNI, OpenVINO's integer MatMul is slower than float, unlike its 1x1 convolution."""
    columns, length = codes.shape
    filters = _floats(rows.constant(codes[..., None, None], np.int8)) * scales.reshape(-1, 1, 1, 1)
    window = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0]}

    def convolved(images: Tensor) -> Tensor:
        return op("Convolution", images, filters, auto_pad="explicit", **window)

    if None in rows.dims:
        sums = convolved(shapes.reshape(rows, [-1, length, 1, 1]))
    else:
        # One tall image is faster, but its transposes are free only where shapes are fixed.
        image = shapes.transpose(shapes.reshape(rows, [1, -1, 1, length]), 0, 3, 1, 2)
        sums = shapes.transpose(convolved(image), 0, 2, 3, 1)
    shape = shapes.vector(shapes.shape_of(rows, range(rows.rank - 1)), columns)
    return shapes.reshape(sums, shape)


@lowers("DynamicConv", domain=FUSED)
def dynamic_convolution(
    x: Tensor, w: Tensor, scale: Tensor, zero: Tensor | None = None, **given: Any
) -> Tensor:
    weights = (w.known().astype(FLOAT) - (zero.known() if zero else 0)) * scale.known()
    return convolution(x, x.constant(weights), **given)


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each row."""
    if bits == 8:
        return packed[:, :count]
    return np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)[:, :count]


def _check_blocks(node: ir.Node) -> str | None:
    weights = constant(node.inputs[1])
    return None if weights is not None and weights.size else "its weights are empty or not constant"


_CHECK_NBITS = all_of(
    _check_blocks,
    only(bits=(4, 8), weight_prepacked=(0,)),
    weights_at(2, 3),
    without(inputs=(4,)),
    ranks(1),
)


@lowers("MatMulNBits", domain=MICROSOFT, types=FLOATS, check=_CHECK_NBITS)
def matmul_nbits(
    x: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    blocks = -(-K // block_size)
    packed = b.known().reshape(N, blocks, block_size * bits // 8)
    codes = nibbles(b, packed, [N, blocks, block_size]) if bits == 4 else b.constant(packed)
    if zeros is None:
        offsets = _floats(b.constant(2 ** (bits - 1)))
    elif zeros.is_float:
        offsets = shapes.reshape(zeros, [N, blocks, 1])
    else:
        unpacked = _unpacked(zeros.known().reshape(N, -1), bits, blocks)
        offsets = _floats(b.constant(unpacked[..., None]))
    weights = (_floats(codes) - offsets) * scales.known().reshape(N, blocks, 1)
    if excess := blocks * block_size - K:
        x = op("Pad", x, [0] * x.rank, [*[0] * (x.rank - 1), excess], 0.0, pad_mode="constant")
    if x.state.choices.quantize_for_compressed:
        x.state.properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = _ACTIVATION_GROUP
    result = matmul(x, shapes.reshape(weights, [N, blocks * block_size]), transpose_b=True)
    return add_bias(result, bias)


def _check_table(node: ir.Node) -> str | None:
    given, sizes = attributes(node), dims(node.inputs[0]) or ()
    axes = given.get("gather_axis", 0), given.get("quantize_axis", 1)
    if len(sizes) != 2 or axes[0] not in (0, -2) or axes[1] not in (1, -1):
        return "OpenVINO is used only for the rows of a table that is quantized along them"
    scales = dims(input_at(node, 2)) or ()
    return None if scales[:1] == sizes[:1] else "the table lacks a scale for each row"


@lowers(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    check=all_of(weights_at(0, 2, 3), _check_table, only(bits=(4, 8))),
)
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the rows that are gathered are unpacked. An index out of range gives zeros."""
    data, factors = table.known(), scales.known()
    is_packed, indices = data.dtype == np.uint8, exact(indices)
    rows = shapes.take(table if is_packed else table.constant(data, np.int8), indices).to(FLOAT)
    if is_packed and bits == 4:
        high = op("Floor", rows * (1 / 16))
        pairs = [shapes.unsqueeze(half, rows.rank) for half in (rows - high * 16, high)]
        shape = [*[0] * indices.rank, 2 * data.shape[1]]
        rows = shapes.reshape(shapes.concat(pairs, rows.rank), shape, zero_copies=True)
    width = rows.dims[-1] or 0
    block_of = rows.constant(np.arange(width) // (block_size or width), INT)

    def spread(parameter: Tensor) -> Tensor:
        return shapes.take(shapes.take(parameter, indices).to(FLOAT), block_of, -1)

    if zeros:
        offsets = _unpacked(zeros.known(), bits, factors.shape[1]) if is_packed else zeros.known()
        rows = rows - spread(rows.constant(offsets, np.uint8 if is_packed else np.int8))
    elif is_packed:
        rows = rows - 2 ** (bits - 1)
    valid = shapes.unsqueeze((indices >= -len(data)) & (indices < len(data)), indices.rank)
    return where(valid, rows * spread(scales), 0)
