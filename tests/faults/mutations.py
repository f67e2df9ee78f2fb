"""Loads and runs damaged models. Anything but an answer or one of our errors is a finding.

python -m tests.faults.mutations [--seeds FIRST COUNT] [--providers NAME ...] [--node-cases]
"""

import argparse
import faulthandler
import random
import sys
import threading
import traceback
import warnings

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx.helper import make_node as node

import ortcore
from ortcore.testing import make_model, node_cases

INTEGERS = [-(2**63), -(2**31), -7, -2, -1, 0, 1, 2, 3, 4, 5, 7, 9, 16, 26, 2**31, 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")]
OPERATORS = [schema.name for schema in onnx.defs.get_all_schemas()]

CONTROL_FLOW = """
<ir_version: 10, opset_import: ["": 21, "local": 1]>
control (float[n, 4] x, bool flag) => (float[n, 4] y, float[2, n, 4] trace, float[4] total)
<int64 twice = {2}, float[4] zeros = {0, 0, 0, 0}>
{
    chosen = If(flag) <
        then_branch = yes () => (float[n, 4] a) { a = local.scale <factor = 2.0> (x) },
        else_branch = no () => (float[n, 4] b) { b = Neg(x) }>
    y, trace = Loop(twice, flag, chosen) <
        body = step (int64 i, bool go, float[n, 4] s) => (bool on, float[n, 4] t, float[n, 4] u) {
            on = Identity(go)
            t = Add(s, x)
            u = Relu(t)
        }>
    total = Scan(zeros, x) <num_scan_inputs = 1,
        body = add (float[4] sum, float[4] row) => (float[4] more) { more = Add(sum, row) }>
}
<domain: "local", opset_import: ["": 21]>
scale <factor> (p) => (q) { k = Constant <value_float: float = @factor> () q = Mul(p, k) }
"""
SHAPES = """
<ir_version: 8, opset_import: ["": 13]>
shapes (float[n, 6] x, int64[3] ids) => (float[] y, float[] z, int64[] k)
<int64[1] zero = {0}, int64[1] one = {1}, int64[2] tail = {2, 3}, int64[6] pads = {0,1,0,0,1,0},
 float[4, 2] table = {1, 2, 3, 4, 5, 6, 7, 8}, int64[2] twice = {1, 2}>
{
    shape = Shape(x)
    rows = Slice(shape, zero, one)
    target = Concat <axis = 0> (rows, tail)
    cube = Reshape(x, target)
    padded = Pad(cube, pads)
    turned = Transpose <perm = [0, 2, 1]> (padded)
    left, right = Split <axis = 2> (turned)
    list = SequenceConstruct(left, right)
    y = ConcatFromSequence <axis = 1> (list)
    found = Gather(table, ids)
    tiled = Tile(found, twice)
    ones = ConstantOfShape <value = float[1] {1}> (one)
    sum = Add(tiled, ones)
    z, k = TopK(sum, one)
}
"""


def _ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def _vision():
    nodes = [
        node("Conv", ["x", "w", "b"], ["c"], pads=[1] * 4, strides=[1, 1], group=1),
        node("BatchNormalization", ["c", "b", "b", "b", "b"], ["n"], epsilon=1e-3),
        node("MaxPool", ["n"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Resize", ["p", "", "scales"], ["r"], mode="linear"),
        node("QuantizeLinear", ["r", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["d"]),
        node("ReduceMean", ["d"], ["m"], axes=[2, 3], keepdims=0),
        node("Gemm", ["m", "dense", "b"], ["g"], transB=1),
        node("Softmax", ["g"], ["y"], axis=1),
    ]
    constants = {
        "w": _ones(4, 2, 3, 3),
        "b": _ones(4),
        "scales": np.float32([1, 1, 2, 2]),
        "step": np.float32(0.5),
        "zero": np.uint8(3),
        "dense": _ones(4, 4),
    }
    return make_model(nodes, {"x": (np.float32, [1, 2, 6, 6])}, None, constants, opset=17)


def _text():
    own = {"domain": "com.microsoft"}
    nodes = [
        node("Attention", ["x", "qkv", "bias"], ["a"], num_heads=2, **own),
        node("SkipLayerNormalization", ["a", "x", "g", "g"], ["s"], **own),
        node("BiasGelu", ["s", "g"], ["e"], **own),
        node("LayerNormalization", ["e", "g"], ["n"], axis=-1),
        node("LSTM", ["n", "w", "r"], ["", "h"], hidden_size=2),
        node("Einsum", ["h", "h"], ["y"], equation="abc,adc->bd"),
    ]
    constants = {
        "qkv": _ones(4, 12),
        "bias": _ones(12),
        "g": _ones(4),
        "w": _ones(1, 8, 4),
        "r": _ones(1, 8, 2),
    }
    return make_model(nodes, {"x": (np.float32, ["b", 3, 4])}, None, constants)


def _classic():
    own = {"domain": "ai.onnx.ml"}
    labels = {"classlabels_strings": ["no", "yes"]}
    nodes = [
        node("Add", ["x", "sparse"], ["sum"]),
        node("Scaler", ["sum"], ["s"], offset=[1.0], scale=[2.0], **own),
        node("LinearClassifier", ["s"], ["label", "p"], coefficients=[0.5] * 6, **labels, **own),
        node("ZipMap", ["p"], ["maps"], **labels, **own),
    ]
    model = make_model(nodes, {"x": (np.float32, ["n", 3])}, ["label", "maps"], opset=9)
    values = onnx.helper.make_tensor("sparse", onnx.TensorProto.FLOAT, [1], [2.0])
    indices = onnx.helper.make_tensor("at", onnx.TensorProto.INT64, [1], [1])
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [3]))
    return model


def originals():
    parsed = map(onnx.parser.parse_model, (CONTROL_FLOW, SHAPES))
    return [*parsed, _vision(), _text(), _classic()]


def with_constant_operands(case):
    """A node case whose inputs after the first are initializers, so that mutations reach them."""
    model, feed = onnx.ModelProto.FromString(case.model), dict(case.feed)
    for value in model.graph.input[1:]:
        array = feed[value.name]
        if isinstance(array, np.ndarray) and array.dtype in (np.float32, np.int32, np.int64):
            kind = value.type.tensor_type.elem_type
            tensor = onnx.helper.make_tensor(value.name, kind, array.shape, feed.pop(value.name))
            model.graph.initializer.append(tensor)
    return model, feed


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _messages(inner)


def _scalar(field, rng, words):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type == field.TYPE_STRING:
        return rng.choice(OPERATORS if field.name == "op_type" else words)
    if field.type == field.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 4, 8, 16]))
    return rng.choice(FLOATS if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE) else INTEGERS)


def _change_a_field(model, rng):
    messages = list(_messages(model))
    words = ["", "ghost", *(n for m in messages if isinstance(m, onnx.NodeProto) for n in m.input)]
    kinds = onnx.NodeProto, onnx.AttributeProto, onnx.TensorProto
    message = rng.choices(messages, [6 if isinstance(m, kinds) else 1 for m in messages])[0]
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.85 else message.DESCRIPTOR.fields)
    value, choice = getattr(message, field.name), rng.random()
    if choice < 0.15:
        message.ClearField(field.name)
    elif not field.is_repeated:
        if field.message_type:
            value.SetInParent()
        else:
            setattr(message, field.name, _scalar(field, rng, words))
    elif value and choice < 0.4:
        del value[rng.randrange(len(value))]
    elif field.message_type:
        value.append(rng.choice(value)) if value else value.add()
    elif value and choice < 0.85:
        value[rng.randrange(len(value))] = _scalar(field, rng, words)
    else:
        value.append(_scalar(field, rng, words))


def mutated(original, rng):
    """The model's bytes after a few changes to its fields, or to the bytes themselves."""
    if rng.random() < 0.25:
        data = bytearray(original.SerializeToString())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([1, 1, 1, 1, 0, 9])] = rng.randbytes(1)
        return bytes(data)
    model = onnx.ModelProto.FromString(original.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 3])):
        try:
            _change_a_field(model, rng)
        except ValueError:  # The number does not fit the field.
            continue
    return model.SerializeToString()


def feed_for(model):
    def example(tensor):
        shape = [dim.dim_value or 2 for dim in tensor.shape.dim]
        return np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))

    return {value.name: example(value.type.tensor_type) for value in model.graph.input}


def exercise(data, feed, providers):
    session = ortcore.InferenceSession(data, providers=providers)
    repr((session.get_inputs(), session.get_outputs(), session.get_modelmeta(), session.explain()))
    # A mutated Loop may rightly run for ever.
    options = ortcore.RunOptions()
    timer = threading.Timer(0.5, setattr, (options, "terminate", True))
    timer.start()
    try:
        session.run(None, feed, options)
    finally:
        timer.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 1000])
    parser.add_argument("--providers", nargs="+", default=["NumPyExecutionProvider"])
    parser.add_argument("--node-cases", action="store_true", help="mutate ONNX's node cases")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    faulthandler.enable()
    models = [(model, feed_for(model)) for model in originals()]
    for model, feed in models:
        exercise(model.SerializeToString(), feed, arguments.providers)
    cases = (
        [case for case in node_cases() if len(case.model) < 2000] if arguments.node_cases else []
    )
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
    first, count = arguments.seeds
    ran = refused = findings = 0
    for seed in range(first, first + count):
        rng = random.Random(seed)
        model, feed = with_constant_operands(rng.choice(cases)) if cases else rng.choice(models)
        print(seed, end="\r", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(45, exit=True)
        try:
            exercise(mutated(model, rng), feed, arguments.providers)
            ran += 1
        except ortcore.OrtcoreError:
            refused += 1
        except Exception as error:
            findings += 1
            where = traceback.extract_tb(error.__traceback__)
            frame = next(f for f in reversed(where) if "ortcore" in f.filename)
            print(f"seed {seed}: {frame.filename}:{frame.lineno}: {error!r:.200}", flush=True)
    print(f"{ran} ran, {refused} refused, {findings} findings")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
