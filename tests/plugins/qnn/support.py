import ast
import subprocess
import sys
import textwrap
import warnings

import numpy as np
from onnx.helper import make_node

import ortcore
from ortcore.testing import make_model

QNN = "QNNExecutionProvider"


def random(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def parse(text):
    """Nodes from lines such as `s = Add x one; y = Softmax s axis=0`. `_` is an absent input."""
    nodes = []
    for output, _, op_type, *words in map(str.split, text.split(";")):
        inputs = [word.strip("_") for word in words if "=" not in word]
        pairs = (word.split("=") for word in words if "=" in word)
        attributes = {name: ast.literal_eval(value) for name, value in pairs}
        nodes.append(make_node(op_type, inputs, [output], **attributes))
    return nodes


def open_qnn(model, *, strict=False, config=None, **options):
    """NumPy stands behind QNN, since it starts sooner than the CPU chain."""
    settings = ortcore.SessionOptions()
    entries = {"session.disable_cpu_ep_fallback": int(strict), **(config or {})}
    for key, value in entries.items():
        settings.add_session_config_entry(key, str(value))
    providers = [(QNN, options)] + ([] if strict else ["NumPyExecutionProvider"])
    return ortcore.InferenceSession(model, settings, providers)


def quietly(function, *arguments, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return function(*arguments, **keywords)


def answer(text, feed, constants=None):
    """The result of the nodes in `text`, which must all run on QNN."""
    session = open_qnn(make_model(parse(text), feed, None, constants), strict=True)
    return session.run(None, feed)[0]


def on_qnn(session):
    """The operators of each QNN partition."""
    parts = session.explain().partitions
    return [[node.op_type for node in part.nodes] for part in parts if part.provider == QNN]


def reasons(session):
    return " ".join(entry.reason for entry in session.explain().declined if entry.provider == QNN)


def small_cnn(seed=0, batch=1):
    nodes = [
        make_node("Conv", ["x", "w1", "b1"], ["c1"], pads=[1] * 4),
        make_node("Relu", ["c1"], ["r1"]),
        make_node("MaxPool", ["r1"], ["p1"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Conv", ["p1", "w2"], ["c2"], pads=[1] * 4),
        make_node("Add", ["c2", "p1"], ["sum"]),
        make_node("GlobalAveragePool", ["sum"], ["mean"]),
        make_node("Flatten", ["mean"], ["features"]),
        make_node("Gemm", ["features", "w3", "b3"], ["y"], transB=1),
    ]
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "w3": (5, 8), "b3": (5,)}
    weights = {name: random(*shape, seed=seed, scale=0.2) for name, shape in shapes.items()}
    ports = {"x": (np.float32, [batch, 3, 8, 8])}, {"y": (np.float32, [batch, 5])}
    return make_model(nodes, *ports, weights)


IMAGE = {"x": random(1, 3, 8, 8)}


def run_python(source, *arguments):
    """The script's last line of output. It must end normally."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if "LIBNATIVE" not in line][-1]
