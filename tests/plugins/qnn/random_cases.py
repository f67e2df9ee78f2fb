"""Random nodes as models, plain or quantized, with ONNX Runtime's CPU provider as the oracle."""

import zlib

import numpy as np
from onnx.helper import make_node

from ortcore.testing import make_model
from ortcore.testing.cases import NodeCase
from tests.plugins.qnn.oracle import cpu_outputs, encoding
from tests.plugins.qnn.random_nodes import MAKERS, pick


class Model:
    def __init__(self, rng, activations):
        self.rng, self.activations = rng, activations
        self.nodes, self.feed, self.constants = [], {}, {}

    def add(self, op_type, inputs, output, **attributes):
        self.nodes.append(make_node(op_type, inputs, [output], **attributes))
        return output

    def encoded(self, name, scale, zero_point):
        self.constants |= {f"{name}_scale": scale, f"{name}_zero": zero_point}
        return [f"{name}_scale", f"{name}_zero"]

    def rounded(self, name, array):
        """The value through QuantizeLinear and DequantizeLinear, if the model is quantized."""
        if not self.activations or array.dtype != np.float32:
            return name
        parameters = self.encoded(name, *encoding(array, self.activations))
        stored = self.add("QuantizeLinear", [name, *parameters], f"{name}_stored")
        return self.add("DequantizeLinear", [stored, *parameters], f"{name}_real")

    def input(self, name, array):
        """Half of them come transposed, so that operators meet every order of storage."""
        perm = self.rng.permutation(array.ndim)
        if array.ndim < 2 or self.rng.random() < 0.5:
            self.feed[name] = array
        else:
            self.feed[f"{name}_raw"] = array.transpose(perm).copy()
            self.add("Transpose", [f"{name}_raw"], name, perm=np.argsort(perm).tolist())
        return self.rounded(name, array)

    def weight(self, name, array, channel_axis):
        is_rounded = array.ndim > 1 or (array.ndim == 1 and name == "x1")
        if not (self.activations and array.dtype == np.float32 and is_rounded):
            self.constants[name] = array
            return name
        given = {}
        if channel_axis is not None and self.rng.random() < 0.5:
            others = tuple(axis for axis in range(array.ndim) if axis != channel_axis)
            scale = np.abs(array).max(others, keepdims=True) / np.float32(127)
            zero_point, given = np.zeros(scale.shape, np.int8), {"axis": channel_axis}
        else:
            scale, zero_point = encoding(array, pick(self.rng, np.uint8, np.int8))
        limits = np.iinfo(zero_point.dtype)
        stored = np.clip(np.rint(array / scale) + zero_point, limits.min, limits.max)
        self.constants[f"{name}_stored"] = stored.astype(zero_point.dtype)
        flat = [value.ravel() if given else value for value in (scale, zero_point)]
        inputs = [f"{name}_stored", *self.encoded(name, *flat)]
        return self.add("DequantizeLinear", inputs, name, **given)

    def proto(self, outputs):
        opset = 23 if any(node.op_type == "RMSNormalization" for node in self.nodes) else 21
        return make_model(self.nodes, self.feed, outputs, self.constants, opset=opset)


def channel_axis(node):
    if node.op_type == "Gemm":
        return 1 - node.attributes["transB"]
    return {"Conv": 0, "ConvTranspose": 1, "MatMul": np.ndim(node.inputs[-1]) - 1}.get(node.op_type)


def random_case(family, seed, activations=None):
    rng = np.random.default_rng([zlib.crc32(family.encode()), seed])
    node, model, names = MAKERS[family](rng), Model(rng, activations), []
    for at, value in enumerate(node.inputs):
        if value is None:
            names.append("")
        elif at in node.constant or isinstance(value, list):
            axis = channel_axis(node) if at == 1 else None
            names.append(model.weight(f"x{at}", np.asarray(value), axis))
        else:
            names.append(model.input(f"x{at}", np.asarray(value)))
    outputs = [f"y{at}" for at in range(node.outputs)]
    model.nodes.append(make_node(node.op_type, names, outputs, **node.attributes))
    expected = cpu_outputs(model.proto(outputs), model.feed)
    tolerance = 1e-2 * max(1, np.abs(expected[0], dtype=float).max(initial=0))
    if activations:
        outputs = [model.rounded(name, array) for name, array in zip(outputs, expected)]
        expected = cpu_outputs(model.proto(outputs), model.feed)
        tolerance += 2 * model.constants.get("y0_scale", 0)
    name = f"{family}-{seed}-{np.dtype(activations or np.float32)}-{node.op_type}"
    proto = model.proto(outputs).SerializeToString()
    return NodeCase(name, proto, model.feed, expected, 0, float(tolerance))
