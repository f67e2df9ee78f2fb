"""Random operands for quantized operators."""

import ml_dtypes
import numpy as np
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.plugins.native.support import random

MICROSOFT = "com.microsoft"


def packed(codes, bits):
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (8 // bits))))
    fields = codes.reshape(len(codes), -1, 8 // bits) << np.arange(0, 8, bits)
    return fields.sum(-1).astype(np.uint8)


class Matrix:
    """Random operands of MatMulNBits, and in `weights`, the float64 matrix they stand for."""

    def __init__(self, inner, columns, bits=4, block=32, zeros=None, dtype=np.float32, code=None):
        rng, blocks = np.random.default_rng(inner), -(-inner // block)
        codes = rng.integers(0, 2**bits, (columns, blocks * block))
        codes = codes if code is None else np.full_like(codes, code)
        scales = random(columns, blocks).astype(dtype)
        points = rng.integers(0, 2**bits, (columns, blocks)) if zeros else 2 ** (bits - 1)
        self.constants = {"b": packed(codes, bits).reshape(columns, blocks, -1), "s": scales}
        if zeros == "packed":
            self.constants["z"] = packed(points, bits)
        elif zeros:
            self.constants["z"] = points = (points + 0.25).astype(dtype)
        centred = codes.reshape(columns, blocks, block) - np.asarray(points, float)[..., None]
        self.weights = (centred * scales[..., None]).reshape(columns, -1)[:, :inner].T
        self.attributes = {"K": inner, "N": columns, "bits": bits, "block_size": block}
        self.dtype, self.inner = dtype, inner

    def node(self, output="y", level=0, extra=()):
        inputs = ["a", "b", "s", "z" if "z" in self.constants else "", *extra]
        given = self.attributes | {"accuracy_level": level}
        return make_node("MatMulNBits", inputs, [output], domain=MICROSOFT, **given)

    def model(self, level):
        inputs = {"a": (self.dtype, [None, self.inner])}
        return make_model([self.node(level=level)], inputs, None, self.constants)


def integers(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def quantized_products():
    """Weights of 4 and of 8 bits in blocks, at both levels of accuracy, and dynamic int8."""
    feed, nodes, constants = {"a": random(7, 70)}, [], {}
    for bits, zeros, level in [(4, None, 4), (8, "packed", 4), (4, "packed", 0)]:
        matrix, suffix = Matrix(70, 40, bits, 32, zeros), f"{bits}_{level}"
        nodes.append(node := matrix.node(f"y{suffix}", level))
        node.input[1:] = [name and name + suffix for name in node.input[1:]]
        constants |= {name + suffix: array for name, array in matrix.constants.items()}
    constants |= {"w": integers(np.uint8, 70, 40), "ws": random(40), "wz": integers(np.uint8, 40)}
    nodes.append(
        make_node("DynamicQuantizeMatMul", ["a", "w", "ws", "wz"], ["y"], domain=MICROSOFT)
    )
    return make_model(nodes, feed, [node.output[0] for node in nodes], constants), feed


class Network:
    """Builds QDQ models. Scales are powers of two, so that small float sums are exact too."""

    def __init__(self, dtype):
        self.dtype, self.nodes, self.constants = dtype, [], {}

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(array)
        return name

    def add(self, op_type, inputs, **attributes):
        self.nodes.append(make_node(op_type, inputs, [name := f"v{len(self.nodes)}"], **attributes))
        return name

    def rounded(self, x, scale=0.25, zero=57):
        parameters = self.constant(np.float32(scale)), self.constant(self.dtype(zero))
        codes = self.add("QuantizeLinear", [x, *parameters])
        return self.add("DequantizeLinear", [codes, *parameters])

    def restored(self, codes, scale):
        return self.add("DequantizeLinear", [self.constant(codes), self.constant(scale)], axis=0)

    def product(self, op_type, x, shape, bias=None, spread=1, **attributes):
        """`x` has the default scale. Each channel's weights have their own."""
        scales = np.float32(2.0 ** -(8 + np.arange(shape[0]) % 3)) * np.float32(spread)
        weights = self.restored(integers(np.int8, *shape) // spread, scales)
        bias = bias or self.restored(integers(np.int8, shape[0]).astype(np.int32), scales / 4)
        return self.add(op_type, [x, weights, bias], **attributes)

    def model(self, feed, outputs):
        return make_model(self.nodes, feed, outputs, self.constants)


def quantized_network():
    """Dense and depthwise convolutions, a residual, a pool, a Concat and a classifier."""
    net, feed = Network(np.uint8), {"x": 4 * random(2, 3, 12, 10)}
    first = net.rounded(net.product("Conv", net.rounded("x"), (40, 3, 3, 3), pads=[1] * 4))
    deep = net.rounded(net.product("Conv", first, (40, 1, 3, 3), group=40, pads=[1] * 4))
    mixed = net.rounded(net.product("Conv", deep, (40, 40, 1, 1), spread=4), 0.5, 128)
    total = net.rounded(net.add("Add", [mixed, first]))
    joined = net.rounded(net.add("Concat", [total, mixed], axis=1))
    peaks = net.rounded(net.add("MaxPool", [joined], kernel_shape=[6, 10], strides=[6, 1]))
    flat = net.rounded(net.add("Flatten", [peaks]))
    return net.model(feed, [joined, net.product("Gemm", flat, (7, 160), transB=1)]), feed
