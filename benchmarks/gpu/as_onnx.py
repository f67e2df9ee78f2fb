"""A network as an ONNX model, spelled as exporters spell it."""

import math

import numpy as np
from onnx.helper import make_node

from ortcore.testing import make_model


def to_onnx(network, dtype=np.float32):
    writer = _Writer(np.dtype(dtype))
    names = {name: name for name in network.inputs}
    for layer in network.layers:
        weights = (array.astype(dtype, copy=False) for array in layer.weights)
        write = getattr(writer, layer.kind)
        names[layer.output] = write(*map(names.get, layer.inputs), *weights, **layer.settings)
    inputs = {
        name: (dtype if kind == np.float32 else kind, shape)
        for name, (kind, shape) in network.inputs.items()
    }
    outputs = {writer.nodes[-1].output[0]: (dtype, None)}
    return make_model(writer.nodes, inputs, outputs, writer.constants, opset=20)


class _Writer:
    def __init__(self, dtype):
        self.dtype, self.nodes, self.constants = dtype, [], {}

    def node(self, op_type, *operands, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, self.dtype if isinstance(value, float) else None)
        return name

    def add(self, x, y):
        return self.node("Add", x, y)

    def relu(self, x):
        return self.node("Relu", x)

    def gelu(self, x, approximate):
        return self.node("Gelu", x, approximate=approximate)

    def linear(self, x, weight, bias):
        return self.add(self.node("MatMul", x, weight), bias)

    def norm(self, x, gamma, beta):
        return self.node("LayerNormalization", x, gamma, beta)

    def embed(self, ids, table):
        return self.node("Gather", table, ids)

    def positions(self, ids):
        return self.node("Range", 0, self.node("Gather", self.node("Shape", ids), 1), 1)

    def mask(self, flags, causal):
        visible = self.node("Greater", self.node("Unsqueeze", flags, [1, 2]), 0)
        if causal:
            keys = self.positions(flags)
            earlier = self.node("LessOrEqual", keys, self.node("Unsqueeze", keys, [1]))
            visible = self.node("And", visible, earlier)
        return self.node("Where", visible, 0.0, -10000.0)

    def attention(self, q, k, v, mask=None, *, heads, width):
        def split(x, perm):
            return self.node(
                "Transpose", self.node("Reshape", x, [0, 0, heads, width // heads]), perm=perm
            )

        scores = self.node("MatMul", split(q, [0, 2, 1, 3]), split(k, [0, 2, 3, 1]))
        scores = self.node("Div", scores, math.sqrt(width // heads))
        weights = self.node("Softmax", self.add(scores, mask) if mask else scores)
        mixed = self.node("MatMul", weights, split(v, [0, 2, 1, 3]))
        return self.node("Reshape", self.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])

    def conv(self, x, kernel, bias, stride, pad):
        return self.node("Conv", x, kernel, bias, strides=[stride] * 2, pads=[pad] * 4)

    def max_pool(self, x):
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def average(self, x):
        return self.node("Flatten", self.node("GlobalAveragePool", x))

    def tokens(self, patches, first, positions):
        rows = self.node("Transpose", self.node("Reshape", patches, [0, 0, -1]), perm=[0, 2, 1])
        shape = self.node("Concat", self.node("Shape", patches, end=1), [1, 1], axis=0)
        return self.add(
            self.node("Concat", self.node("Expand", first, shape), rows, axis=1), positions
        )

    def first_token(self, x):
        return self.node("Gather", x, 0, axis=1)
