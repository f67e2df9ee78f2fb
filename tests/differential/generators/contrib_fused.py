"""ONNX Runtime's fused and legacy operators."""

import numpy as np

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


@generates("Gelu", "BiasGelu", "FastGelu", "QuickGelu", domain=MICROSOFT)
def gelu(draw):
    x = draw.tensor(draw.shape(1, empty=False), special=False)
    has_bias = draw.op_type == "BiasGelu" or (draw.op_type == "FastGelu" and draw.chance())
    alpha = draw.maybe(0.5) if draw.op_type == "QuickGelu" else None
    return ort_node(draw, x, reals(draw, x.shape[-1]) if has_bias else None, alpha=alpha)


@generates("FusedMatMul", domain=MICROSOFT)
def fused_matmul(draw):
    batch, (rows, inner, columns) = sizes(draw, draw.integer(0, 2)), sizes(draw, 3)
    operands, flags = [], {}
    for name, shape in (("A", (rows, inner)), ("B", (inner, columns))):
        flip, move = draw.flag(), draw.flag() if batch else None
        x = reals(draw, *batch, *(shape[::-1] if flip else shape))
        operands.append(np.moveaxis(x, -2, 0).copy() if move else x)
        flags |= {f"trans{name}": flip, f"transBatch{name}": move}
    return ort_node(draw, *operands, alpha=draw.maybe(0.25), **flags)


@generates("CDist", domain=MICROSOFT)
def distances(draw):
    rows, others, features = sizes(draw, 3)
    a, b = reals(draw, rows, features), reals(draw, others, features)
    return ort_node(draw, a, b, metric=draw.choice(["euclidean", "sqeuclidean"]))


@generates("FusedGemm", domain=MICROSOFT)
def fused_gemm(draw):
    rows, inner, columns = sizes(draw, 3)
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
        reals(draw, rows, inner),
        reals(draw, columns, inner),
        draw.maybe(reals(draw, columns)),
    )
    return ort_node(draw, *operands, transB=1, alpha=0.5, beta=2.0, activation=name, **forms[name])


@generates("FusedConv", domain=MICROSOFT)
def fused_conv(draw):
    forms = {"Relu": None, "Tanh": None, "Sigmoid": None, "LeakyRelu": [0.1]}
    forms |= {"Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4]}
    name, group, stride = draw.choice(list(forms)), draw.integer(1, 2), draw.integer(1, 2)
    return ort_node(
        draw,
        reals(draw, 2, 2 * group, 6, 6),
        reals(draw, 4, 2, 3, 3),
        draw.maybe(reals(draw, 4)),
        draw.maybe(reals(draw, 2, 4, 6 // stride, 6 // stride)),
        activation=name,
        activation_params=forms[name],
        group=group,
        strides=[stride] * 2,
        **draw.choice([{"pads": [1] * 4}, {"auto_pad": "SAME_UPPER"}]),
    )


@generates("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization(draw):
    shape, dtype = (*sizes(draw, 2), 8), float_type(draw)
    skip = reals(draw, *draw.choice([shape, shape[1:], (1, *shape[1:])]), dtype=dtype)
    count = 1 if "Simplified" in draw.op_type else 2
    optional = [draw.maybe(reals(draw, 8, dtype=dtype)) for _ in range(count)]
    x, gamma = reals(draw, *shape, dtype=dtype), reals(draw, 8, dtype=dtype)
    outputs = draw.choice([1, 4])
    return ort_node(draw, x, skip, gamma, *optional, outputs=outputs, epsilon=draw.maybe(0.1))


@generates("LayerNormalization", "SimplifiedLayerNormalization")
def early_layer_normalization(draw):
    draw.schema = None
    shape, dtype, axis = (*sizes(draw, 2), 6), float_type(draw), draw.choice([1, -1])
    is_full = draw.op_type == "LayerNormalization"
    scale, bias = (reals(draw, *shape[axis:], dtype=dtype) for _ in range(2))
    operands = reals(draw, *shape, dtype=dtype), scale, draw.maybe(bias) if is_full else None
    return ort_node(draw, *operands, axis=axis, outputs=draw.integer(1, 2 + is_full), opset=13)


@generates("EmbedLayerNormalization", "QEmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(draw):
    (batch, length), has_segments = sizes(draw, 2), draw.chance()
    ids = ints(draw, 9, batch, length), ints(draw, 2, batch, length) if has_segments else None
    mask = draw.maybe((np.arange(length) < ints(draw, 6, batch, 1)).astype(np.int32))
    shapes = [(9, 8), (7, 8), (2, 8) if has_segments else None, (8,), (8,)]
    if draw.op_type == "EmbedLayerNormalization":
        tables = [shape and reals(draw, *shape) for shape in shapes]
        positions = draw.maybe(ints(draw, 7, draw.choice([1, batch]), length))
        return ort_node(
            draw, *ids, *tables, mask, positions, outputs=draw.integer(2, 3), constant=range(2, 7)
        )
    dtype = byte_type(draw)
    tables = [shape and codes(draw, dtype, *shape) for shape in shapes]
    scales = [shape and scales_of(draw) for shape in shapes]
    zeros = [shape and codes(draw, dtype) for shape in shapes]
    return ort_node(
        draw, *ids, *tables, mask, *scales, *zeros, outputs=2, constant=range(2, 7), epsilon=1e-5
    )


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
    return ort_node(draw, reals(draw, 2, 3, 4, 5), opset=8, **form)


@generates("DynamicSlice")
def dynamic_slice(draw):
    bounds = ints(draw, 5, 2, 2, low=-4).astype(np.int64)
    return ort_node(draw, reals(draw, 3, 4, 5), *bounds, draw.maybe(np.array([2, 0])), opset=9)
