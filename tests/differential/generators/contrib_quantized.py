"""ONNX Runtime's quantized operators."""

import ml_dtypes
import numpy as np

from tests.differential.case import REFERENCE
from tests.differential.contrib import (
    MICROSOFT,
    byte_type,
    codes,
    float_type,
    ints,
    ort_node,
    reals,
    scales_of,
    sizes,
)
from tests.differential.registry import generates


@generates("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(draw):
    bits, block, inner = draw.choice([2, 4, 4, 8]), draw.choice([16, 32]), draw.integer(1, 80)
    columns, blocks, dtype = draw.integer(1, 5), -(-inner // block), float_type(draw)
    packed = codes(draw, np.uint8, columns, -(-blocks * bits // 8))
    zeros, groups = draw.maybe(packed), None
    if bits == 4 and draw.chance(0.4):
        zeros = draw.maybe(reals(draw, columns, blocks, dtype=dtype))
        # ONNX Runtime drops packed zero points when there are group indices.
        groups = draw.maybe(ints(draw, blocks, inner)) if inner % block == 0 else None
    return ort_node(
        draw,
        reals(draw, *sizes(draw, draw.integer(1, 2)), inner, dtype=dtype),
        codes(draw, np.uint8, columns, blocks, block * bits // 8),
        scales_of(draw, columns, blocks).astype(dtype),
        zeros,
        groups,
        draw.maybe(reals(draw, columns, dtype=dtype)),
        constant=(5,),
        K=inner,
        N=columns,
        bits=bits,
        block_size=block,
    )


@generates("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(draw):
    rows, length, bits = draw.integer(1, 20), 4 * draw.integer(1, 12), None
    dtype, axes = draw.choice([np.uint8, ml_dtypes.int4, ml_dtypes.uint4]), (0, 1)
    if dtype == np.uint8:
        bits, blocks = draw.choice([2, 4, 8]), (rows, -(-length // 16))
        data = codes(draw, dtype, rows, length * bits // 8)
        zeros = codes(draw, dtype, rows, -(-blocks[1] * bits // 8))
    else:
        axes = draw.integer(0, 1), draw.integer(0, 1)
        blocks = (rows, -(-length // 16)) if axes[1] else (-(-rows // 16), length)
        data, zeros = (ints(draw, 16, *shape).astype(dtype) for shape in ((rows, length), blocks))
    size = data.shape[axes[0]]
    return ort_node(
        draw,
        data,
        ints(draw, size + draw.choice([0, 0, 2]), *draw.shape(1, 2, empty=False), low=-size),
        scales_of(draw, *blocks).astype(float_type(draw)),
        draw.maybe(zeros),
        constant=(0, 2, 3),
        bits=bits,
        block_size=16,
        gather_axis=axes[0],
        quantize_axis=axes[1],
    )


@generates("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=MICROSOFT)
def integer_matmul(draw):
    shape, columns, dtype = sizes(draw, draw.integer(2, 3)), draw.integer(1, 5), byte_type(draw)
    each = draw.choice([(), (1,), (columns,)])
    b, b_scale = codes(draw, dtype, shape[-1], columns), scales_of(draw, *each)
    optional = draw.maybe(codes(draw, dtype, *each)), draw.maybe(reals(draw, columns))
    if draw.op_type == "DynamicQuantizeMatMul":
        return ort_node(draw, reals(draw, *shape), b, b_scale, *optional)
    a, a_zero = codes(draw, np.uint8, *shape), draw.maybe(codes(draw, np.uint8))
    return ort_node(draw, a, b, scales_of(draw), b_scale, a_zero, *optional)


@generates("QGemm", domain=MICROSOFT)
def quantized_gemm(draw):
    (rows, inner, columns), dtype = sizes(draw, 3), byte_type(draw)
    each, flip_a, flip_b = draw.choice([(), (columns,)]), draw.flag(), draw.flag()
    a, b = codes(draw, dtype, rows, inner), codes(draw, np.int8, inner, columns)
    return ort_node(
        draw,
        *(a.T.copy() if flip_a else a, scales_of(draw), codes(draw, dtype)),
        *(b.T.copy() if flip_b else b, scales_of(draw, *each), codes(draw, np.int8, *each)),
        draw.maybe(ints(draw, 999, *draw.choice([(columns,), (rows, columns)]))),
        *draw.choice([(), (scales_of(draw), codes(draw, dtype))]),
        alpha=draw.maybe(0.5),
        transA=flip_a,
        transB=flip_b,
    )


@generates("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(draw):
    (steps, batch, features, hidden), dtype = sizes(draw, 4, 3), byte_type(draw)
    direction = draw.choice(["forward", "reverse", "bidirectional"])
    ways = 2 if direction == "bidirectional" else 1
    each = draw.choice([(ways,), (ways, 4 * hidden)])
    zero = np.full(each, 128 if dtype == np.uint8 else 0, dtype)
    return ort_node(
        draw,
        reals(draw, steps, batch, features),
        *(codes(draw, dtype, ways, size, 4 * hidden) for size in (features, hidden)),
        draw.maybe(reals(draw, ways, 8 * hidden)),
        None,
        *(draw.maybe(reals(draw, ways, batch, hidden)) for _ in range(2)),
        draw.maybe(reals(draw, ways, 3 * hidden)),
        *(scales_of(draw, *each), zero, scales_of(draw, *each), zero),
        constant=(1, 2, 8, 9, 10, 11),
        outputs=3,
        direction=direction,
        hidden_size=hidden,
    )


def _quantized(draw, dtype, *shape):
    return codes(draw, dtype, *shape), scales_of(draw), codes(draw, dtype)


@generates("QLinearAdd", "QLinearMul", "QLinearSigmoid", domain=MICROSOFT)
def qlinear_elementwise(draw):
    dtype, shape = byte_type(draw), draw.shape(1, empty=False)
    other = () if "Sigmoid" in draw.op_type else _quantized(draw, dtype, *draw.broadcastable(shape))
    # ONNX Runtime aborts on a QLinearSigmoid without its optional last input.
    result = scales_of(draw), draw.maybe(codes(draw, dtype), 0.5 if other else 1)
    return ort_node(draw, *_quantized(draw, dtype, *shape), *other, *result)


@generates("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_pool(draw):
    dtype = byte_type(draw)
    x = _quantized(draw, dtype, *draw.shape(3, empty=False))
    return ort_node(draw, *x, scales_of(draw), codes(draw, dtype), channels_last=draw.flag())


@generates("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(draw):
    dtype = byte_type(draw)
    x = _quantized(draw, dtype, *draw.shape(1, empty=False))
    return ort_node(draw, *x, scales_of(draw), codes(draw, dtype), alpha=draw.choice([0.01, 0.3]))


@generates("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(draw):
    dtype, shape = byte_type(draw), sizes(draw, 3)
    # What ONNX Runtime's quantizer gives a softmax.
    result = np.array(1 / 256, np.float32), np.array(np.iinfo(dtype).min, dtype)
    form = {"axis": draw.choice([-1, 1]), "opset": draw.choice([11, 13])}
    case = draw.node(*_quantized(draw, dtype, *shape), *result, slack=4, **form)
    return case.distrust(REFERENCE, "it knows only the standard's operators")


@generates("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(draw):
    dtype = byte_type(draw)
    return ort_node(
        draw,
        *_quantized(draw, dtype, *(size + 2 for size in sizes(draw, 4))),
        scales_of(draw),
        codes(draw, dtype),
        kernel_shape=[2, 3],
        pads=draw.maybe([1, 0, 1, 2]),
        strides=draw.maybe([2, 1]),
        count_include_pad=draw.flag(),
        channels_last=draw.flag(),
    )


@generates("QLinearWhere", domain=MICROSOFT)
def qlinear_where(draw):
    dtype, shape = byte_type(draw), draw.shape(1, empty=False)
    choices = *_quantized(draw, dtype, *shape), *_quantized(draw, dtype, *draw.broadcastable(shape))
    condition = ints(draw, 2, *shape).astype(bool)
    return ort_node(draw, condition, *choices, scales_of(draw), codes(draw, dtype))


@generates("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(draw):
    dtype = byte_type(draw)
    parts = [part for size in sizes(draw, 3) for part in _quantized(draw, dtype, 2, size)]
    return ort_node(draw, scales_of(draw), codes(draw, dtype), *parts, axis=draw.choice([1, -1]))


@generates("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def quantization(draw):
    dtype, axis = draw.choice([np.uint8, np.int8, np.uint16, np.int16]), draw.choice([None, 0, 1])
    each = () if axis is None else (3 + axis,)
    x = reals(draw, 3, 4) if draw.op_type == "QuantizeLinear" else codes(draw, dtype, 3, 4)
    return ort_node(draw, x, scales_of(draw, *each), codes(draw, dtype, *each), axis=axis)
