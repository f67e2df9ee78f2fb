"""RNN, GRU and LSTM, unrolled over their fixed number of steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_qnn.builders.matmul import matmul
from ortcore_qnn.builders.table import builder, require_known
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, Operand, constant

_MAX_STEPS = 128
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}


@dataclass(frozen=True)
class Cell:
    """One direction's recurrence. `fed` is a step's input times its weights, with their bias."""

    net: Net
    weights: Operand
    bias: Operand
    linear_before_reset: bool

    def RNN(self, fed: Operand, h: Operand) -> list[Operand]:
        return [a.tanh(self.net, a.add(self.net, fed, self._recur(h)))]

    def GRU(self, fed: Operand, h: Operand) -> list[Operand]:
        net = self.net
        x_parts, h_parts = _parts(net, fed, 3), _parts(net, self._recur(h), 3)
        update, reset = (a.sigmoid(net, a.add(net, x_parts[i], h_parts[i])) for i in (0, 1))
        if self.linear_before_reset:
            recalled = a.multiply(net, reset, h_parts[2])
        else:
            recalled = _parts(net, self._recur(a.multiply(net, reset, h)), 3)[2]
        new = a.tanh(net, a.add(net, x_parts[2], recalled))
        return [a.add(net, new, a.multiply(net, update, a.subtract(net, h, new)))]

    def LSTM(self, fed: Operand, h: Operand, c: Operand) -> list[Operand]:
        net = self.net
        *gates, new = _parts(net, a.add(net, fed, self._recur(h)), 4)
        admit, emit, keep = (a.sigmoid(net, gate) for gate in gates)
        c = a.add(net, a.multiply(net, keep, c), a.multiply(net, admit, a.tanh(net, new)))
        return [a.multiply(net, emit, a.tanh(net, c)), c]

    def _recur(self, h: Operand) -> Operand:
        return a.add(self.net, matmul(self.net, h, self.weights), self.bias)


def _parts(net: Net, x: Operand, count: int) -> list[Operand]:
    size = x.shape[-1] // count
    return [a.sliced(net, x, {x.rank - 1: range(i * size, (i + 1) * size)}) for i in range(count)]


def _item(net: Net, x: Operand, index: int) -> Operand:
    return net.reshape(a.sliced(net, x, {0: range(index, index + 1)}), x.shape[1:])


def _stack(net: Net, items: Sequence[Operand], axis: int) -> Operand:
    shape = (*items[0].shape[:axis], 1, *items[0].shape[axis:])
    return a.concat(net, [net.reshape(item, shape) for item in items], axis)


def _require_plain(op_type: str, steps: int, peepholes: Any, given: dict[str, Any]) -> None:
    usual = _DEFAULT_ACTIVATIONS[op_type]
    if list(given.get("activations", usual)) not in (usual, usual * 2):
        raise Unsupported("only the default activations are unrolled for QNN")
    if peepholes or "clip" in given or given.get("input_forget"):
        raise Unsupported("peepholes, clipping and coupled gates are not unrolled for QNN")
    if not 0 < steps <= _MAX_STEPS:
        raise Unsupported(f"only 1 to {_MAX_STEPS} steps are unrolled for QNN", "shape")


@builder("RNN", "GRU", "LSTM", since=7)
def recurrent(
    net: Net,
    x: Operand,
    w: Operand,
    r: Operand,
    *optional: Operand | None,
    node: ir.Node,
    **given: Any,
) -> list[Operand]:
    bias, lengths, *initial, peepholes = [*optional, *[None] * (5 - len(optional))][:5]
    require_known("layout", given.get("layout", 0), 0, 1)
    require_known("direction", given["direction"], "forward", "reverse", "bidirectional")
    if any(operand and operand.rank != 3 for operand in (x, w, r, *initial)):
        raise Unsupported("its data, weights and states do not all have 3 axes", "shape")
    batch_first = bool(given.get("layout"))
    if batch_first:
        x, initial = x.transposed(1, 0, 2), [s and s.transposed(1, 0, 2) for s in initial]
    (steps, batch, features), hidden = x.shape, given.get("hidden_size", r.shape[2])
    directions, width = 1 + (given["direction"] == "bidirectional"), _GATES[node.op_type] * hidden
    _require_plain(node.op_type, steps, peepholes, given)
    shapes = [
        (w, (directions, width, features)),
        (r, (directions, width, hidden)),
        (bias, (directions, 2 * width)),
        (lengths, (batch,)),
        *((state, (directions, batch, hidden)) for state in initial),
    ]
    if not r.size or any(operand and operand.shape != shape for operand, shape in shapes):
        raise Unsupported("its weights or states do not fit its data", "shape")
    if lengths is not None:
        net.require(lengths, steps, steps, "has sequences of different lengths")
    bias = bias or constant(np.zeros((directions, 2 * width), FLOAT))
    zeros = constant(np.zeros((directions, batch, hidden), FLOAT))
    sequences, finals = [], []
    for side in range(directions):
        input_bias, own_bias = _parts(net, _item(net, bias, side), 2)
        fed = a.add(net, matmul(net, x, _item(net, w, side).transposed(1, 0)), input_bias)
        cell = Cell(
            net,
            _item(net, r, side).transposed(1, 0),
            own_bias,
            bool(given.get("linear_before_reset")),
        )
        advance: Callable[..., list[Operand]] = getattr(cell, node.op_type)
        state = [_item(net, s or zeros, side) for s in initial[: 1 + (node.op_type == "LSTM")]]
        way = -1 if side or given["direction"] == "reverse" else 1
        outputs = []
        for step in range(steps)[::way]:
            state = advance(_item(net, fed, step), *state)
            outputs.append(state[0])
        sequences.append(_stack(net, outputs[::way], 0))
        finals.append(state)
    y = _stack(net, sequences, 1)
    last = [_stack(net, states, int(batch_first)) for states in zip(*finals)]
    return [y.transposed(2, 0, 1, 3) if batch_first else y, *last]
