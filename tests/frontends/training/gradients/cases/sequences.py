"""Attention, recurrent layers, Fourier transforms and control flow."""

import numpy as np
import onnx
from onnx.helper import make_graph, make_node, make_tensor_value_info

from tests.frontends.training.gradients.checking import Case, Fed


def attention(r):
    n, length, keys, size = r.sizes(4)
    q, k, v = r(n, 4, length, size), r(n, 2, keys, size), r(n, 2, keys, 3)
    past = [r(n, 2, 2, size), r(n, 2, 2, 3)]
    blind = r.flags(n, 1, length, keys) & (np.arange(length) > 0)[:, None]
    yield Case("Attention", [q, k, v], {"is_causal": 1, "scale": 0.3}, opset=23)
    yield Case("Attention", [q, k, v, r(length, keys)], {"softcap": 1.5}, opset=23)
    yield Case("Attention", [q, k, v, Fed(blind)], opset=23)
    yield Case("Attention", [q, k, v, None, *past], {"is_causal": 1}, "yyy", opset=23)
    yield Case("Attention", [q, k, v], {"qk_matmul_output_mode": 3}, "y--y", opset=23)
    packed = [r(n, length, 4 * size), r(n, keys, 2 * size), r(n, keys, 6)]
    yield Case("Attention", packed, {"q_num_heads": 4, "kv_num_heads": 2}, opset=23)
    counts = Fed(np.minimum(np.arange(n) + 1, keys - 1))
    operands = [q, k, v, r(length, keys - 1), None, None, counts]
    yield Case("Attention", operands, opset=24, no_peer="it refuses a short mask")
    yield Case("Attention", [q, k, v], {"left_window_size": 1, "right_window_size": 0}, opset=25)
    positions = Fed(abs(r.indices(5, n, length)))
    for interleaved in (0, 1):
        given = {"interleaved": interleaved}
        operands = [r(n, 2, length, 4), r(6, 2), r(6, 2), positions]
        yield Case("RotaryEmbedding", operands, given, opset=23, only=np.float32)
        given = {**given, "num_heads": 2, "rotary_embedding_dim": 4}
        operands = [r(n, length, 12), r(n, length, 2), r(n, length, 2)]
        yield Case("RotaryEmbedding", operands, given, opset=23, only=np.float32)


def recurrent(r):
    length, n, size, hidden = r.sizes(4)
    lengths = Fed(np.int32([length, *r.random.integers(1, length, n - 1)]))

    def operands(gates, directions, states=0):
        rows = gates * hidden
        weights = r(directions, rows, size), r(directions, rows, hidden), r(directions, 2 * rows)
        initial = [lengths, *r(states, directions, n, hidden)] if states else []
        return [r(length, n, size), *(part / 3 for part in weights), *initial]

    one = {"hidden_size": hidden}
    both = {**one, "direction": "bidirectional"}
    yield Case("RNN", operands(1, 1)[:3], one, opset=7)
    given = {**both, "activations": ["LeakyRelu", "Tanh"], "activation_alpha": [0.2]}
    yield Case("RNN", operands(1, 2, 1), given, "yy")
    yield Case("GRU", operands(3, 1), {**one, "direction": "reverse"}, "-y")
    yield Case("GRU", operands(3, 2, 1), {**both, "linear_before_reset": 1}, "yy")
    yield Case("LSTM", operands(4, 1), {**one, "input_forget": 1, "clip": 1.0})
    yield Case("LSTM", [*operands(4, 2, 2), r(2, 3 * hidden)], both, "yyy")
    x, *weights = operands(4, 1)
    turned = [x.swapaxes(0, 1), *weights, None, r(n, 1, hidden)]
    yield Case("LSTM", turned, {**one, "layout": 1}, "yyy", no_peer="it lacks this layout")


def fourier(r):
    n, length = r.sizes(2, least=4)
    yield Case("DFT", [r(n, length, 2)], {"inverse": 1})
    yield Case("DFT", [r(n, length, 1), np.array(length + 2)], {"onesided": 1})
    yield Case("DFT", [r(n, length, 3, 2), np.array(length - 1)], {"axis": 1}, opset=17)
    yield Case("STFT", [r(n, length + 8, 1), np.array(3), r(4)])
    yield Case("STFT", [r(n, length + 8, 1), np.array(2), None, np.array(4)], {"onesided": 0})


def body(inputs, outputs, *nodes):
    """As a function of the floating-point type. A name may end in its own type."""

    def info(name, dtype):
        name, _, own = name.partition(":")
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(own or dtype))
        return make_tensor_value_info(name, kind, () if own else None)

    def graph(dtype):
        steps = [
            make_node(
                op, a.split(), [y], **{k: v(dtype) for k, v in (more[0] if more else {}).items()}
            )
            for op, a, y, *more in nodes
        ]
        sides = ([info(name, dtype) for name in side.split()] for side in (inputs, outputs))
        return make_graph(steps, "body", *sides)

    return graph


def control_flow(r):
    a, b = r.sizes(2)
    c = b + 1
    branches = {
        "then_branch": body("", "t u", ("Mul", "x1 x2", "t"), ("Tanh", "x1", "u")),
        "else_branch": body("", "v w", ("Exp", "x1", "v"), ("Mul", "v x1", "w")),
    }
    for taken in (True, False):
        yield Case("If", [Fed(np.array(taken)), r(a, b), r(b)], branches, "yy", captured=2)
    inner = {
        "then_branch": body("", "t", ("Mul", "state x3", "t")),
        "else_branch": body("", "u", ("Add", "state x3", "u")),
    }
    loop = body(
        "i:int64 going:bool state",
        "again:bool next seen",
        ("Less", "i x4", "is_early"),
        ("If", "is_early", "mixed", inner),
        ("Tanh", "mixed", "next"),
        ("Mul", "next state", "seen"),
        ("Less", "i x5", "again"),
    )
    for trips, outputs in ((9, "yy"), (2, "-y"), (0, "y-")):
        operands = [Fed(np.array(trips)), np.array(True), r(a, b), r(b), np.array(1), np.array(3)]
        yield Case("Loop", operands, {"body": loop}, outputs, captured=3)
    step = body(
        "state row other",
        "next seen",
        ("Mul", "state row", "product"),
        ("Add", "product other", "total"),
        ("Tanh", "total", "next"),
        ("Mul", "next x3", "seen"),
    )
    given = {"body": step, "num_scan_inputs": 2}
    yield Case("Scan", [r(b), r(c, b), r(c, b), r(b)], given, "yy", captured=1)
    given = given | {"scan_input_axes": [1, 0], "scan_input_directions": [0, 1]}
    given |= {"scan_output_axes": [1], "scan_output_directions": [1]}
    yield Case("Scan", [r(b), r(b, c), r(c, b), r(b)], given, "-y", captured=1)


FAMILIES = attention, recurrent, fourier, control_flow
