"""Small models that between them use the main kernels."""

import ml_dtypes
import numpy as np
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.plugins.native.quantized import quantized_network, quantized_products
from tests.plugins.native.support import random
from tests.plugins.native.test_classical import ml, model_of, numbers, svm
from tests.plugins.native.test_fourier import stft
from tests.plugins.native.test_recurrent import layer, operands
from tests.plugins.native.test_trees import forest


def matmuls():
    narrow = random(300, 70).astype(ml_dtypes.bfloat16).astype(np.float32)
    weights = {"w": random(70, 300), "narrow": narrow, "bias": random(70)}
    nodes = [
        make_node("MatMul", ["x", "w"], ["wide"]),
        make_node("MatMul", ["wide", "narrow"], ["product"]),
        make_node("Add", ["product", "bias"], ["y"]),
        make_node("Transpose", ["y"], ["turned"]),
        make_node("MatMul", ["y", "turned"], ["square"]),
        make_node("MatMul", ["row", "w"], ["one"]),
    ]
    feed = {"x": random(13, 70), "row": random(1, 70)}
    return make_model(nodes, feed, ["square", "one"], weights), feed


def fed_weights():
    nodes = [
        make_node("MatMul", ["x", "w"], ["y"]),
        make_node("Gemm", ["y", "w"], ["back"], transB=1),
        make_node("Conv", ["image", "filters"], ["features"]),
        make_node("Mul", ["x", "x"], ["square"]),
        make_node("Sub", ["x", "square"], ["updated"]),
    ]
    images = {"image": random(1, 16, 6, 6), "filters": random(5, 16, 3, 3)}
    feed = {"x": random(100, 70), "w": random(70, 21), **images}
    return make_model(nodes, feed, ["back", "features", "square", "updated"]), feed


def elementary_functions():
    nodes = [
        make_node("Transpose", ["x"], ["turned"]),
        make_node("Gelu", ["turned"], ["gelu"]),
        make_node("Sigmoid", ["x"], ["share"]),
        make_node("Log", ["share"], ["log"]),
        make_node("Tanh", ["log"], ["tanh"]),
        make_node("Exp", ["x"], ["grown"]),
        make_node("Sin", ["angles"], ["sin"]),
        make_node("Floor", ["grown"], ["whole"]),
    ]
    feed = {"x": 2 * random(13, 37), "angles": np.geomspace(1, 1e30, 50, dtype=np.float32)}
    return make_model(nodes, feed, ["gelu", "tanh", "sin", "whole"]), feed


def reductions():
    constants = {"scale": random(70), "first": np.array([0]), "rows": np.array([12, 0, -2])}
    nodes = [
        make_node("LayerNormalization", ["x", "scale"], ["normal"]),
        make_node("Softmax", ["normal"], ["shares"]),
        make_node("ReduceSum", ["shares", "first"], ["sums"]),
        make_node("Gather", ["shares", "rows"], ["chosen"]),
        make_node("ArgMax", ["x"], ["best"], axis=1),
    ]
    feed = {"x": random(13, 70)}
    return make_model(nodes, feed, ["sums", "chosen", "best"], constants), feed


def attention():
    """A causal prompt takes one kernel, and a single query the other."""
    nodes = [
        make_node("Attention", ["q", "k", "v", "mask"], ["many"], is_causal=1),
        make_node("Attention", ["one", "k", "v"], ["few"]),
    ]
    feed = {"q": random(1, 4, 19, 10), "one": random(1, 4, 1, 10), "mask": random(19, 150) > -1}
    feed |= {"k": random(1, 2, 150, 10), "v": random(1, 2, 150, 18)}
    return make_model(nodes, feed, ["many", "few"], opset=23), feed


def convolutions():
    constants = {"w": random(21, 3, 3, 3), "d": random(21, 1, 3, 3), "u": random(21, 5, 3, 2)}
    constants["v"] = random(21, 21, 3, 3)
    nodes = [
        make_node("Conv", ["x", "w"], ["first"], pads=[1] * 4),
        make_node("Conv", ["first", "v"], ["dense"], pads=[1] * 4),
        make_node("Conv", ["dense", "d"], ["deep"], group=21, strides=[2, 2], pads=[1] * 4),
        make_node("ConvTranspose", ["deep", "u"], ["y"], strides=[2, 2]),
    ]
    feed = {"x": random(2, 3, 9, 7)}
    return make_model(nodes, feed, ["y"], constants), feed


def classical():
    given = forest(9, 6, 3, voter="class", votes=2)
    nodes = [
        ml("TreeEnsembleClassifier", "x", "class votes", classlabels_int64s=[1, 2, 3], **given),
        ml("Normalizer", "x", "unit", norm="L2"),
        ml("LinearRegressor", "unit", "line", coefficients=numbers(6)),
        svm([3, 9, 2], "RBF", is_calibrated=True),
    ]
    feed = {"x": random(13, 6)}
    return model_of(nodes, feed, ["class", "votes", "line", "label", "y"]), feed


def recurrent():
    return layer("LSTM", operands("LSTM", 19))


def spectrogram():
    return stft(random(2, 900, 1), random(420), 40)


def pools_and_samplers():
    constants = {"scales": np.float32([1, 1, 1.7, 2]), "pads": np.array([0, 0, 1, 2] * 2)}
    nodes = [
        make_node("Pad", ["x", "pads"], ["padded"], mode="reflect"),
        make_node("MaxPool", ["padded"], ["peaks"], kernel_shape=[3, 3], strides=[2, 2]),
        make_node("AveragePool", ["peaks"], ["means"], kernel_shape=[2, 2], pads=[1, 1, 0, 0]),
        make_node("Resize", ["means", "", "scales"], ["large"], mode="linear"),
        make_node("GridSample", ["large", "grid"], ["y"]),
    ]
    feed = {"x": random(1, 11, 9, 8), "grid": random(1, 4, 5, 2)}
    return make_model(nodes, feed, ["y"], constants), feed


SAMPLES = [
    matmuls,
    fed_weights,
    quantized_products,
    quantized_network,
    elementary_functions,
    reductions,
    attention,
    convolutions,
    classical,
    pools_and_samplers,
    recurrent,
    spectrogram,
]
