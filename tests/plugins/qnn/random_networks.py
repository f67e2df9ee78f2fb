"""Seeded chains of image operators, since the library fuses neighbours in ways of its own."""

import numpy as np

from ortcore.testing.cases import NodeCase
from tests.plugins.qnn.oracle import cpu_outputs
from tests.plugins.qnn.random_cases import Model
from tests.plugins.qnn.random_nodes import Node, floats, ints, pick

# Stands among a layer's inputs for the result of the layer before.
PREVIOUS = object()


def random_layer(rng, shape):
    channels, size = shape[1], min(pick(rng, 1, 2, 3, 3, 5), *shape[2:])
    pads = [pick(rng, 0, size // 2)] * 4
    window = {"kernel_shape": [size] * 2, "strides": [pick(rng, 1, 1, 2)] * 2, "pads": pads}
    made, vector = pick(rng, 4, 16, 40), floats(rng, [channels, 1, 1])
    dense = floats(rng, [made, channels, size, size], 1 / size / channels**0.5)
    border = [0, 0, *ints(rng, 0, 2, 2), 0, 0, *ints(rng, 0, 2, 2)]
    x, axis = PREVIOUS, pick(rng, 1, 2, 3)
    return pick(
        rng,
        *[Node("Conv", [x, dense, floats(rng, made)], window)] * 2,
        Node(
            "Conv",
            [x, floats(rng, [channels, 1, size, size], 1 / size)],
            window | {"group": channels},
        ),
        Node("ConvTranspose", [x, dense.transpose(1, 0, 2, 3)], window),
        Node("MaxPool", [x], window),
        *[Node("AveragePool", [x], window | {"count_include_pad": pick(rng, 0, 1)})] * 2,
        Node("Pad", [x, border], {"mode": pick(rng, "constant", "constant", "edge")}),
        Node(
            "Slice",
            [
                x,
                [shape[axis] // 3],
                [pick(rng, 99, shape[axis] * 2 // 3 + 1)],
                [axis],
                [pick(rng, 1, 2)],
            ],
        ),
        Node("Concat", [x, x], {"axis": axis}),
        Node("Transpose", [x], {"perm": pick(rng, [0, 1, 3, 2], [0, 2, 1, 3])}),
        Node(pick(rng, "Relu", "HardSwish", "LeakyRelu", "Tanh", "Gelu"), [x]),
        Node(pick(rng, "Add", "Mul", "Sub", "PRelu"), [x, vector]),
        Node("Clip", [x, np.float32(0), np.float32(6)]),
        Node(
            "Resize", [x, None, np.float32([1, 1, 2, 2])], {"mode": pick(rng, "nearest", "linear")}
        ),
        Node("MatMul", [x, floats(rng, [shape[3], 6], shape[3] ** -0.5)]),
    )


def random_network(seed, activations=None, layers=4):
    rng = np.random.default_rng(seed)
    model, story = Model(rng, activations), []
    x = floats(rng, [pick(rng, 1, 1, 2), pick(rng, 1, 3, 8, 32), *ints(rng, 7, 18, 2)])
    last = model.input("x", x)
    for depth in range(layers):
        layer, names = random_layer(rng, x.shape), []
        for at, value in enumerate(layer.inputs):
            if value is PREVIOUS or value is None:
                names.append(last if value else "")
            else:
                names.append(model.weight(f"w{depth}_{at}", np.asarray(value), None))
        story.append(layer.op_type)
        last = model.add(layer.op_type, names, f"y{depth}", **layer.attributes)
        (x,) = cpu_outputs(model.proto([last]), model.feed)
        last = model.rounded(last, x)
    # A step's difference in one quantized layer grows in those after it.
    tolerance = (6e-2 if activations == np.uint8 else 1e-2) * max(1, float(np.abs(x).max()))
    proto = model.proto([last])
    expected = cpu_outputs(proto, model.feed)
    name = f"network-{seed}-{'-'.join(story)}"
    return NodeCase(name, proto.SerializeToString(), model.feed, expected, 0, tolerance)
