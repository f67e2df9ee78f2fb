import numpy as np
from onnx.helper import make_node

from ortcore.testing import assert_close, make_model, open_session, run_model

OPENVINO, NUMPY = "OpenVINOExecutionProvider", "NumPyExecutionProvider"


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Nodes:
    """Writes a graph as calls: `g.Add("x", 1.0)` adds a node and returns its output's name."""

    def __init__(self):
        self.nodes, self.constants = [], {}

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            number = len(self.nodes)
            names = [f"v{number}_{n}" for n in range(outputs)]
            attributes.setdefault("name", f"{op_type}{number}")
            self.nodes.append(
                make_node(op_type, list(map(self._name, inputs)), names, **attributes)
            )
            return names if outputs > 1 else names[0]

        return add

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        name = f"c{len(self.constants)}"
        self.constants[name] = (
            np.float32(operand) if type(operand) is float else np.asarray(operand)
        )
        return name

    def model(self, inputs, outputs=None, **options):
        return make_model(self.nodes, inputs, outputs, self.constants, **options)


def dynamic(feed):
    """Declarations of the feed's types and ranks."""
    return {name: (array.dtype, [None] * array.ndim) for name, array in feed.items()}


def session_for(model, *, strict=True, **options):
    return open_session(model, [(OPENVINO, options)], strict=strict)


def check(session, model, feed, tolerance=1e-5):
    """Run the session, and compare it with NumPy's run of the graph as written."""
    outputs = session.run(None, feed)
    assert_close(outputs, run_model(model, feed, [NUMPY]), tolerance, tolerance)
    return outputs


def notes(session):
    return " | ".join(note for part in session.explain().partitions for note in part.notes)


def settle(session):
    session._engine.program.settle()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
