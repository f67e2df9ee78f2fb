import numpy as np
from onnx.helper import make_node

from ortcore.testing import make_model, open_session
from tests.plugins.coreml.mac import NAME


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


WEIGHTS = random(4, 4, seed=1)


def layer(rows="rows", weights=WEIGHTS):
    """y = tanh(x @ weights)."""
    nodes = [
        make_node("MatMul", ["x", "w"], ["p"], "product"),
        make_node("Tanh", ["p"], ["y"], "squash"),
    ]
    return make_model(nodes, {"x": (np.float32, [rows, 4])}, None, {"w": weights})


def one_node(op_type, inputs, constants=None, opset=21, **attributes):
    """The node reads the inputs, then the constants."""
    node = make_node(op_type, [*inputs, *(constants or {})], ["y"], "subject", **attributes)
    return make_model([node], inputs, None, constants, opset=opset)


def session(model, strict=True, **options):
    fallback = [] if strict else ["NumPyExecutionProvider"]
    return open_session(model, [(NAME, options), *fallback], strict=strict)


def run(model, feed, **options):
    return session(model, **options).run(None, feed)[0]


def reasons(opened):
    return " | ".join(entry.reason for entry in opened.explain().declined if entry.provider == NAME)
