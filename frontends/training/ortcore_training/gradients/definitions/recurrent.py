"""RNN, GRU and LSTM, as a Scan over inputs that one matrix multiplication has projected."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Unsupported
from ortcore_training.gradients.control_flow import scan
from ortcore_training.gradients.definitions.fused import ACTIVATIONS, activated
from ortcore_training.gradients.table import Tensors, definition
from ortcore_training.gradients.tensor import Tensor, arange, concat

_Activation: TypeAlias = Callable[[Tensor], Tensor]


class _Cell(NamedTuple):
    """What one direction's steps share."""

    direction: np.int64
    # Transposed, so that a row of state multiplies it from the left.
    r: Tensor
    r_bias: Tensor
    activations: Sequence[_Activation]
    clipped: _Activation


# From the cell, one step's projected input and the state, to the next state.
_Step: TypeAlias = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class _Layer:
    """The attributes that the three operators have in common."""

    default_activations: tuple[str, ...]
    direction: str
    layout: int
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    hidden_size: int | None = None

    def run(self, step: _Step, x: Tensor, operands: Sequence[Any], initial: Tensors) -> Tensors:
        """The hidden state after every step, then each part of the last state."""
        (w, r), (b, lengths) = operands[:2], (*operands, None, None)[2:4]
        x = x.swap(0, 1) if self.layout else x
        results = []
        for d, activations in enumerate(self._functions()):
            index, hidden, rows = np.int64(d), r.size(2), r.size(1)
            biases = b.op("Gather", index) if b else x.zeros([rows * 2])
            w_bias, r_bias = biases.split(0, [rows, rows])
            cell = _Cell(index, r.op("Gather", index).swap(), r_bias, activations, self._clipped)
            projected = x @ w.op("Gather", index).swap() + w_bias
            state = [
                part.op("Gather", index, axis=self.layout) if part else x.zeros([x.size(1), hidden])
                for part in initial
            ]
            is_reversed = int(d or self.direction == "reverse")
            results.append(
                _steps(functools.partial(step, cell), projected, state, lengths, is_reversed)
            )
        *last, y = zip(*results)
        states = [
            concat([part.unsqueeze(self.layout) for part in parts], self.layout) for parts in last
        ]
        ys = concat([part.unsqueeze(1) for part in y], 1)
        return ys.transpose(2, 0, 1, 3) if self.layout else ys, *states

    def _functions(self) -> list[list[_Activation]]:
        """Each direction's activations. Only those that have an alpha or a beta consume one."""
        count, directions = len(self.default_activations), 1 + (self.direction == "bidirectional")
        supplies = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        spellings = {name.lower(): name for name in ACTIVATIONS}
        functions: list[_Activation] = []
        for written in self.activations or self.default_activations * directions:
            if (name := spellings.get(written.lower())) is None:
                raise Unsupported(f"its activation is {written!r}")
            given: dict[str, Any] = {
                key: next(supplies[key], None) for key in ACTIVATIONS[name] if key in supplies
            }
            functions.append(functools.partial(activated, name=name, **given))
        return [functions[d * count : (d + 1) * count] for d in range(directions)]

    def _clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else x.op("Clip", -self.clip, self.clip)


def _steps(
    step: _Step, projected: Tensor, state: Sequence[Tensor], lengths: Tensor | None, backwards: int
) -> list[Tensor]:
    """The last state, then each hidden state. Past its length a sequence rests and gives zeros."""
    count, scanned = len(state), [projected]
    if lengths is not None:
        lengths = lengths.cast(ir.DataType.INT64).unsqueeze(1)
        scanned.append(arange(projected.graph, projected.size(0)).unsqueeze(1, 2) < lengths)

    def body(*inputs: Tensor) -> list[Tensor]:
        old, (xt, *active) = inputs[:count], inputs[count:]
        new = step(xt, *old)
        if not active:
            return [*new, new[0]]
        return [*map(active[0].where, new, old), active[0].where(new[0])]

    directions = {"scan_input_directions": [backwards] * len(scanned)}
    *last, y = scan(state, scanned, body, **directions, scan_output_directions=[backwards])
    return [*(last if lengths is None else map((lengths > 0).where, last)), y]


@definition("RNN")
def rnn(x: Tensor, *operands: Tensor | None, **given: Any) -> Tensors:
    def step(cell: _Cell, xt: Tensor, h: Tensor) -> Sequence[Tensor]:
        return [cell.activations[0](cell.clipped(xt + h @ cell.r + cell.r_bias))]

    return _Layer(("Tanh",), **given).run(step, x, operands, operands[4:] or [None])


@definition("GRU")
def gru(x: Tensor, *operands: Tensor | None, linear_before_reset: int, **given: Any) -> Tensors:
    def step(cell: _Cell, xt: Tensor, h: Tensor) -> Sequence[Tensor]:
        (f, g), n = cell.activations, h.size(1)
        parts = (part.split(-1, [n * 2, n]) for part in (xt, cell.r, cell.r_bias))
        (x_gates, x_new), (r_gates, r_new), (b_gates, b_new) = parts
        update, reset = f(cell.clipped(x_gates + h @ r_gates + b_gates)).split(1, [n, n])
        recalled = reset * (h @ r_new + b_new) if linear_before_reset else reset * h @ r_new + b_new
        return [(1 - update) * g(cell.clipped(x_new + recalled)) + update * h]

    return _Layer(("Sigmoid", "Tanh"), **given).run(step, x, operands, operands[4:] or [None])


@definition("LSTM")
def lstm(x: Tensor, *operands: Tensor | None, input_forget: int, **given: Any) -> Tensors:
    *initial, peepholes = (*operands[4:], None, None, None)[:3]

    def step(cell: _Cell, xt: Tensor, h: Tensor, c: Tensor) -> Sequence[Tensor]:
        (f, g, squash), n = cell.activations, h.size(1)
        # The gates are stored in the order input, output, forget, cell.
        sums = (xt + h @ cell.r + cell.r_bias).split(1, [n] * 4)
        views = peepholes.op("Gather", cell.direction).split(0, [n] * 3) if peepholes else None

        def gate(k: int, memory: Tensor) -> Tensor:
            return f(cell.clipped(sums[k] + views[k] * memory if views else sums[k]))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(cell.clipped(sums[3]))
        return gate(1, c) * squash(c), c

    return _Layer(("Sigmoid", "Tanh", "Tanh"), **given).run(step, x, operands, initial)
