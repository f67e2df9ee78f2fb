"""ONNX Runtime's own operators, for which it is the only oracle."""

import ml_dtypes
import numpy as np

from tests.differential.case import REFERENCE
from tests.differential.registry import generates

MICROSOFT = "com.microsoft"


def _node(draw, *inputs, slack=4, opset=None, **named):
    case = draw.node(*inputs, slack=slack, **named)
    if opset:
        case.opsets[""] = opset
    return case.distrust(REFERENCE, "it knows only the standard's operators")


def _real(draw, *shape, dtype=np.float32):
    return draw.random.normal(0, 1, shape).astype(dtype)


def _codes(draw, dtype, *shape):
    # Without VNNI, ONNX Runtime's products of full-range int8 weights saturate.
    low, high = (-64, 64) if dtype == np.int8 else (0, 256)
    return np.asarray(draw.random.integers(low, high, shape), dtype)


def _scale(draw, *shape):
    return np.asarray(draw.random.uniform(0.002, 0.02, shape), np.float32)


def _byte_type(draw):
    return draw.choice([np.uint8, np.int8])


def _float_type(draw):
    return draw.choice([np.float32, np.float32, np.float16])


def _sizes(draw, count, most=5):
    return [draw.integer(1, most) for _ in range(count)]


def _ints(draw, high, *shape, low=0):
    return np.asarray(draw.random.integers(low, high, shape), np.int32)


@generates("Gelu", "BiasGelu", "FastGelu", "QuickGelu", domain=MICROSOFT)
def gelu(draw):
    x = draw.tensor(draw.shape(1, empty=False), special=False)
    has_bias = draw.op_type == "BiasGelu" or (draw.op_type == "FastGelu" and draw.chance())
    alpha = draw.maybe(0.5) if draw.op_type == "QuickGelu" else None
    return _node(draw, x, _real(draw, x.shape[-1]) if has_bias else None, alpha=alpha)


@generates("FusedMatMul", domain=MICROSOFT)
def fused_matmul(draw):
    batch, (rows, inner, columns) = _sizes(draw, draw.integer(0, 2)), _sizes(draw, 3)
    operands, flags = [], {}
    for name, shape in (("A", (rows, inner)), ("B", (inner, columns))):
        flip, move = draw.flag(), draw.flag() if batch else None
        x = _real(draw, *batch, *(shape[::-1] if flip else shape))
        operands.append(np.moveaxis(x, -2, 0).copy() if move else x)
        flags |= {f"trans{name}": flip, f"transBatch{name}": move}
    return _node(draw, *operands, alpha=draw.maybe(0.25), **flags)


@generates("FusedGemm", domain=MICROSOFT)
def fused_gemm(draw):
    rows, inner, columns = _sizes(draw, 3)
    alpha, beta, gamma = (
        {"activation_alpha": 0.3},
        {"activation_beta": 0.6},
        {"activation_gamma": 2.0},
    )
    forms = {
        **{name: {} for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")},
        **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), alpha),
        **dict.fromkeys(("HardSigmoid", "ScaledTanh", "ParametricSoftplus"), alpha | beta),
        "Selu": alpha | gamma,
    }
    name = draw.choice(list(forms))
    operands = (
        _real(draw, rows, inner),
        _real(draw, columns, inner),
        draw.maybe(_real(draw, columns)),
    )
    return _node(draw, *operands, transB=1, alpha=0.5, beta=2.0, activation=name, **forms[name])


@generates("FusedConv", domain=MICROSOFT)
def fused_conv(draw):
    forms = {"Relu": None, "Tanh": None, "Sigmoid": None, "LeakyRelu": [0.1]}
    forms |= {"Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4]}
    name, group, stride = draw.choice(list(forms)), draw.integer(1, 2), draw.integer(1, 2)
    return _node(
        draw,
        _real(draw, 2, 2 * group, 6, 6),
        _real(draw, 4, 2, 3, 3),
        draw.maybe(_real(draw, 4)),
        draw.maybe(_real(draw, 2, 4, 6 // stride, 6 // stride)),
        activation=name,
        activation_params=forms[name],
        group=group,
        strides=[stride] * 2,
        **draw.choice([{"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"}]),
    )


@generates("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization(draw):
    shape, dtype = (*_sizes(draw, 2), 8), _float_type(draw)
    skip = _real(draw, *draw.choice([shape, shape[1:], (1, *shape[1:])]), dtype=dtype)
    count = 1 if "Simplified" in draw.op_type else 2
    optional = [draw.maybe(_real(draw, 8, dtype=dtype)) for _ in range(count)]
    x, gamma = _real(draw, *shape, dtype=dtype), _real(draw, 8, dtype=dtype)
    outputs = draw.choice([1, 4])
    return _node(draw, x, skip, gamma, *optional, outputs=outputs, epsilon=draw.maybe(0.1))


@generates("LayerNormalization", "SimplifiedLayerNormalization")
def early_layer_normalization(draw):
    draw.schema = None
    shape, dtype, axis = (*_sizes(draw, 2), 6), _float_type(draw), draw.choice([1, -1])
    is_full = draw.op_type == "LayerNormalization"
    scale, bias = (_real(draw, *shape[axis:], dtype=dtype) for _ in range(2))
    operands = _real(draw, *shape, dtype=dtype), scale, draw.maybe(bias) if is_full else None
    return _node(draw, *operands, axis=axis, outputs=draw.integer(1, 2 + is_full), opset=13)


@generates("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(draw):
    (batch, length), has_segments = _sizes(draw, 2), draw.chance()
    ids = _ints(draw, 9, batch, length), _ints(draw, 2, batch, length) if has_segments else None
    mask = draw.maybe((np.arange(length) < _ints(draw, 6, batch, 1)).astype(np.int32))
    shapes = [(9, 8), (7, 8), (2, 8) if has_segments else None, (8,), (8,)]
    if draw.op_type == "EmbedLayerNormalization":
        tables = [shape and _real(draw, *shape) for shape in shapes]
        positions = draw.maybe(_ints(draw, 7, draw.choice([1, batch]), length))
        return _node(
            draw, *ids, *tables, mask, positions, outputs=draw.integer(2, 3), constant=range(2, 7)
        )
    dtype = _byte_type(draw)
    tables = [shape and _codes(draw, dtype, *shape) for shape in shapes]
    scales = [shape and _scale(draw) for shape in shapes]
    zeros = [shape and _codes(draw, dtype) for shape in shapes]
    return _node(
        draw, *ids, *tables, mask, *scales, *zeros, outputs=2, constant=range(2, 7), epsilon=1e-5
    )


def _padding_mask(draw, batch, queries, keys, *, starts=True):
    """The first key is never masked: a row with none is all rounding error."""
    raw = _ints(draw, 2, batch, queries, keys)
    raw[..., 0] = 1
    ends = _ints(draw, keys + 1, batch, low=1)
    both = np.concatenate([ends, _ints(draw, 9, batch) % ends]) if starts else ends
    return draw.choice([None, raw, raw[:, 0], ends, both])


def _attention_form(draw):
    return {
        "mask_filter_value": draw.maybe(-3.0, 0.2),
        "scale": draw.maybe(0.7, 0.3),
        "unidirectional": draw.flag(),
    }


@generates("Attention", "QAttention", domain=MICROSOFT)
def attention(draw):
    batch, length, heads, size, features = _sizes(draw, 5, 4)
    past = draw.maybe(_real(draw, 2, batch, heads, draw.integer(0, 3), size))
    keys, width = length + (0 if past is None else past.shape[3]), heads * size
    form = _attention_form(draw) | {"num_heads": heads, "outputs": 1 if past is None else 2}
    mask = _padding_mask(draw, batch, length, keys, starts=not form["unidirectional"])
    if draw.op_type == "QAttention":
        dtype, columns = _byte_type(draw), draw.choice([(), (3 * width,)])
        x, w = (
            _codes(draw, np.uint8, batch, length, features),
            _codes(draw, dtype, features, 3 * width),
        )
        scales = _scale(draw), _scale(draw, *columns)
        zeros = _codes(draw, np.uint8), _codes(draw, dtype, *columns)
        return _node(draw, x, w, _real(draw, 3 * width), *scales, mask, *zeros, past, **form)
    widths = draw.maybe([width, width, 2 * width]) if past is None else None
    total = sum(widths) if widths else 3 * width
    x, w, b = _real(draw, batch, length, features), _real(draw, features, total), _real(draw, total)
    bias = draw.maybe(_real(draw, draw.choice([1, batch]), draw.choice([1, heads]), length, keys))
    bias = bias if past is None else None
    return _node(draw, x, w, b, mask, past, bias, qkv_hidden_sizes=widths, **form)


@generates("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(draw):
    batch, length, heads, size, new = _sizes(draw, 5, 4)
    form = _attention_form(draw) | {"num_heads": heads}
    new = length if form["unidirectional"] else new
    value_size, past, bias, outputs = size, [], None, 1
    if draw.chance(0.2):
        k, v = _real(draw, 2, batch, heads, new, size)
    else:
        if draw.chance():
            past, outputs = _real(draw, 2, batch, heads, draw.integer(0, 3), size), 3
        else:
            value_size, outputs = draw.integer(1, 4), draw.choice([1, 3])
        k, v = _real(draw, batch, new, heads * size), _real(draw, batch, new, heads * value_size)
        bias = draw.maybe(_real(draw, heads * (2 * size + value_size)))
    keys = new + (past.shape[3] if len(past) else 0)
    mask = _padding_mask(draw, batch, length, keys, starts=False)
    added = draw.maybe(_real(draw, 1, heads, length, keys))
    q = _real(draw, batch, length, heads * size)
    return _node(draw, q, k, v, bias, mask, added, *past, outputs=outputs, **form)


@generates("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(draw):
    kv_heads, group, length = _sizes(draw, 3, 3)
    heads, size, dtype = kv_heads * group, 16, _float_type(draw)
    stage = draw.choice(["prompt", "chunk", "token"])
    batch, length = 1 if stage == "chunk" else draw.integer(1, 3), 1 if stage == "token" else length
    past = 0 if stage == "prompt" else draw.integer(1, 4)
    total = past + length
    last = _ints(draw, total, batch, low=0 if stage != "chunk" else total - 1)
    last[0] = total - 1
    cache = _real(draw, 2, batch, kv_heads, draw.choice([past, total + 2]), size, dtype=dtype)
    qkv = [_real(draw, batch, length, n * size, dtype=dtype) for n in (heads, kv_heads, kv_heads)]
    rotary, window = draw.flag(), draw.maybe(2, 0.3)
    angles = _real(draw, 12, 8)
    stage_shown = draw.choice([None, None, 1, 2])
    return _node(
        draw,
        *draw.choice([qkv, [np.concatenate(qkv, 2), None, None]]),
        *(cache if past or draw.chance() else [None, None]),
        last,
        np.int32(total),
        *(f(angles).astype(dtype) if rotary else None for f in (np.cos, np.sin)),
        draw.maybe(_ints(draw, 12, batch, length).astype(np.int64), 0.3 if rotary else 0),
        draw.maybe(_real(draw, 1, heads, length, total, dtype=dtype), 0.3),
        draw.maybe(_real(draw, heads, dtype=dtype), 0.2),
        outputs=4 if stage_shown else 3,
        causal=0 if window is None and draw.chance(0.2) else None,
        do_rotary=rotary,
        kv_num_heads=kv_heads,
        local_window_size=window,
        num_heads=heads,
        qk_output=stage_shown,
        rotary_interleaved=draw.flag(),
        scale=draw.maybe(0.3),
        smooth_softmax=draw.maybe(1, 0.2),
        softcap=draw.maybe(2.0, 0.3),
    )


@generates("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(draw):
    (batch, length, heads), dtype = _sizes(draw, 3), _float_type(draw)
    turned = draw.choice([None, 4, 8])
    shape = draw.choice([(batch, length, heads * 8), (batch, heads, length, 8)])
    positions = _ints(draw, 5, *draw.choice([(1,), (batch, length)])).astype(np.int64)
    cos, sin = _real(draw, 2, 10, (turned or 8) // 2, dtype=dtype)
    form = {"rotary_embedding_dim": turned, "num_heads": heads if turned else draw.maybe(heads)}
    x = _real(draw, *shape, dtype=dtype)
    return _node(draw, x, positions, cos, sin, interleaved=draw.flag(), **form)


@generates("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(draw):
    bits, block, inner = draw.choice([2, 4, 4, 8]), draw.choice([16, 32]), draw.integer(1, 80)
    columns, blocks, dtype = draw.integer(1, 5), -(-inner // block), _float_type(draw)
    packed = _codes(draw, np.uint8, columns, -(-blocks * bits // 8))
    unpacked = _real(draw, columns, blocks, dtype=dtype) if bits == 4 else None
    return _node(
        draw,
        _real(draw, *_sizes(draw, draw.integer(1, 2)), inner, dtype=dtype),
        _codes(draw, np.uint8, columns, blocks, block * bits // 8),
        _scale(draw, columns, blocks).astype(dtype),
        draw.choice([None, packed, unpacked]),
        draw.maybe(_ints(draw, blocks, inner), 0.2 if bits == 4 and inner % block == 0 else 0),
        draw.maybe(_real(draw, columns, dtype=dtype)),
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
        data = _codes(draw, dtype, rows, length * bits // 8)
        zeros = _codes(draw, dtype, rows, -(-blocks[1] * bits // 8))
    else:
        axes = draw.integer(0, 1), draw.integer(0, 1)
        blocks = (rows, -(-length // 16)) if axes[1] else (-(-rows // 16), length)
        data, zeros = (_ints(draw, 16, *shape).astype(dtype) for shape in ((rows, length), blocks))
    size = data.shape[axes[0]]
    return _node(
        draw,
        data,
        _ints(draw, size + draw.choice([0, 0, 2]), *draw.shape(1, 2, empty=False), low=-size),
        _scale(draw, *blocks).astype(_float_type(draw)),
        draw.maybe(zeros),
        constant=(0, 2, 3),
        bits=bits,
        block_size=16,
        gather_axis=axes[0],
        quantize_axis=axes[1],
    )


@generates("DynamicQuantizeMatMul", "MatMulIntegerToFloat", domain=MICROSOFT)
def integer_matmul(draw):
    shape, columns, dtype = _sizes(draw, draw.integer(2, 3)), draw.integer(1, 5), _byte_type(draw)
    each = draw.choice([(), (1,), (columns,)])
    b, b_scale = _codes(draw, dtype, shape[-1], columns), _scale(draw, *each)
    optional = draw.maybe(_codes(draw, dtype, *each)), draw.maybe(_real(draw, columns))
    if draw.op_type == "DynamicQuantizeMatMul":
        return _node(draw, _real(draw, *shape), b, b_scale, *optional)
    a, a_zero = _codes(draw, np.uint8, *shape), draw.maybe(_codes(draw, np.uint8))
    return _node(draw, a, b, _scale(draw), b_scale, a_zero, *optional)


@generates("QGemm", domain=MICROSOFT)
def quantized_gemm(draw):
    (rows, inner, columns), dtype = _sizes(draw, 3), _byte_type(draw)
    each, flip_a, flip_b = draw.choice([(), (columns,)]), draw.flag(), draw.flag()
    a, b = _codes(draw, dtype, rows, inner), _codes(draw, np.int8, inner, columns)
    return _node(
        draw,
        *(a.T.copy() if flip_a else a, _scale(draw), _codes(draw, dtype)),
        *(b.T.copy() if flip_b else b, _scale(draw, *each), _codes(draw, np.int8, *each)),
        draw.maybe(_ints(draw, 999, *draw.choice([(columns,), (rows, columns)]))),
        *draw.choice([(), (_scale(draw), _codes(draw, dtype))]),
        alpha=draw.maybe(0.5),
        transA=flip_a,
        transB=flip_b,
    )


@generates("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(draw):
    (steps, batch, features, hidden), dtype = _sizes(draw, 4, 3), _byte_type(draw)
    direction = draw.choice(["forward", "reverse", "bidirectional"])
    ways = 2 if direction == "bidirectional" else 1
    each = draw.choice([(ways,), (ways, 4 * hidden)])
    zero = np.full(each, 128 if dtype == np.uint8 else 0, dtype)
    return _node(
        draw,
        _real(draw, steps, batch, features),
        *(_codes(draw, dtype, ways, size, 4 * hidden) for size in (features, hidden)),
        draw.maybe(_real(draw, ways, 8 * hidden)),
        None,
        *(draw.maybe(_real(draw, ways, batch, hidden)) for _ in range(2)),
        draw.maybe(_real(draw, ways, 3 * hidden)),
        *(_scale(draw, *each), zero, _scale(draw, *each), zero),
        outputs=3,
        direction=direction,
        hidden_size=hidden,
    )


def _quantized(draw, dtype, *shape):
    return _codes(draw, dtype, *shape), _scale(draw), _codes(draw, dtype)


@generates("QLinearAdd", "QLinearMul", "QLinearSigmoid", domain=MICROSOFT)
def qlinear_elementwise(draw):
    dtype, shape = _byte_type(draw), draw.shape(1, empty=False)
    other = () if "Sigmoid" in draw.op_type else _quantized(draw, dtype, *draw.broadcastable(shape))
    # ONNX Runtime aborts on a QLinearSigmoid without its optional last input.
    result = _scale(draw), draw.maybe(_codes(draw, dtype), 0.5 if other else 1)
    return _node(draw, *_quantized(draw, dtype, *shape), *other, *result)


@generates("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_pool(draw):
    dtype = _byte_type(draw)
    x = _quantized(draw, dtype, *draw.shape(3, empty=False))
    return _node(draw, *x, _scale(draw), _codes(draw, dtype), channels_last=draw.flag())


@generates("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(draw):
    dtype = _byte_type(draw)
    parts = [part for size in _sizes(draw, 3) for part in _quantized(draw, dtype, 2, size)]
    return _node(draw, _scale(draw), _codes(draw, dtype), *parts, axis=draw.choice([1, -1]))


@generates("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def quantization(draw):
    dtype, axis = draw.choice([np.uint8, np.int8, np.uint16, np.int16]), draw.choice([None, 0, 1])
    each = () if axis is None else (3 + axis,)
    x = _real(draw, 3, 4) if draw.op_type == "QuantizeLinear" else _codes(draw, dtype, 3, 4)
    return _node(draw, x, _scale(draw, *each), _codes(draw, dtype, *each), axis=axis)


_LEGACY_FORMS = {
    **dict.fromkeys(("Affine", "ParametricSoftplus", "ScaledTanh"), ({"alpha": 0.5, "beta": 2.0},)),
    "Crop": ({"border": [1, 0, 2, 1]}, {"border": [0, 1, 0, 0], "scale": [2, 3]}),
    "ImageScaler": ({"scale": 0.5, "bias": [1.0, 2.0, 3.0]},),
    "MeanVarianceNormalization": (
        {"across_channels": 0, "normalize_variance": 1},
        {"across_channels": 1, "normalize_variance": 0},
    ),
    "Scale": ({"scale": 3.0},),
    "ThresholdedRelu": ({"alpha": 0.5},),
}


@generates(*_LEGACY_FORMS)
def legacy(draw):
    draw.schema = None
    form = draw.choice(_LEGACY_FORMS[draw.op_type])
    return _node(draw, _real(draw, 2, 3, 4, 5), opset=8, **form)


@generates("DynamicSlice")
def dynamic_slice(draw):
    bounds = _ints(draw, 5, 2, 2, low=-4).astype(np.int64)
    return _node(draw, _real(draw, 3, 4, 5), *bounds, draw.maybe(np.array([2, 0])), opset=9)
